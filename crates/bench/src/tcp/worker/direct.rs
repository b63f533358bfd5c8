//! Connections straight from `tasio-client`, of which a process can have more than it has descriptors.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use socket2::Socket;
use tasio_client::{
    Attachment, Connection, Declined, Errno, Housekeeping, Kept, Listener, ReadMode, Readiness, Session,
    WARM_BATCH, Waiter, warm,
};
use tasio_control::discovery;
use tasio_queues::{Change, Handle};
use tasio_spin::{Spin, Spinner};

use super::network::{Address, BACKLOG, BATCH, Event, Network, Token};
use super::{entry, sockets};

/// Between naps the worker notices that the service has died.
const MAX_SLEEP: Duration = Duration::from_millis(500);

/// No other code in this process could be confused by the client's descriptors.
struct InPlainSight;

impl Housekeeping for InPlainSight {
    fn keep(&self, fd: OwnedFd) -> Result<Kept, Errno> {
        Ok(Box::new(fd))
    }

    fn has_room(&self) -> bool {
        true
    }

    fn with_headroom(&self, work: &mut dyn FnMut()) {
        work();
    }
}

pub(super) struct Direct {
    /// By handle.
    connections: Vec<Option<Connection>>,
    /// Each with the kernel socket that holds its port.
    listeners: Vec<(Listener, Socket)>,
    /// Marks that have been taken from the waiter, and not yet reported.
    marks: VecDeque<(Handle, Change)>,
    waiter: Waiter,
    spinner: Spinner,
}

fn declined(reason: Declined) -> anyhow::Error {
    anyhow!("the service declined: {reason:?}")
}

impl Direct {
    pub(super) fn new() -> Result<Self> {
        let session = Attachment::new(&discovery::candidates(), &InPlainSight).and_then(Session::open);
        let waiter = session.and_then(|session| session.waiter());
        let waiter =
            waiter.context("no service answers; build tasio and tasio-bench from the same source")?;
        let (connections, listeners, marks, spinner) = Default::default();
        Ok(Self { connections, listeners, marks, waiter, spinner })
    }

    fn add(&mut self, connection: Connection) -> Result<Token> {
        let handle = connection.handle();
        ensure!(self.waiter.watch(connection.endpoint().watchers(), handle, false), "too many watchers");
        // Whatever came before the watch left no mark.
        self.marks.push_back((handle, Change::all()));
        *entry(&mut self.connections, handle.0 as Token) = Some(connection);
        Ok(handle.0 as Token)
    }

    /// A mark can outlast its connection, which then has nothing to say.
    fn connection(&self, token: Token) -> io::Result<&Connection> {
        self.connections[token].as_ref().ok_or(io::ErrorKind::WouldBlock.into())
    }

    fn await_marks(&mut self, timeout: Duration) -> Result<()> {
        let mut spin = Spin::new(Instant::now());
        while !self.waiter.has_news() && spin.waited() < timeout {
            if self.spinner.turn(&mut spin, Some(self.waiter.session().handoff())) {
                continue;
            }
            if self.waiter.announce_sleep() {
                let nap = (timeout - spin.waited()).min(MAX_SLEEP).try_into()?;
                poll(&mut [PollFd::from_borrowed_fd(self.waiter.bell(), PollFlags::IN)], Some(&nap))?;
                self.waiter.silence();
            }
            self.waiter.cancel_sleep();
            ensure!(self.waiter.session().check_alive(), "the service has gone");
            spin.now = Instant::now();
        }
        self.spinner.finish(spin, spin.now);
        Ok(())
    }
}

impl Network for Direct {
    fn listen(&mut self, address: &Address) -> Result<()> {
        let (socket, name) = sockets::socket_for(address)?;
        // The address may be the service's alone.
        socket.set_freebind_v4(true)?;
        socket.bind(&name)?;
        socket.listen(BACKLOG)?;
        let listener = self.waiter.session().listen(socket.as_fd()).map_err(declined)?;
        ensure!(
            self.waiter.watch(listener.accept_queue().watchers(), listener.handle(), false),
            "too many watchers"
        );
        listener.attend(true);
        self.listeners.push((listener, socket));
        Ok(())
    }

    fn connect(&mut self, address: &Address) -> Result<Token> {
        self.add(self.waiter.session().connect(address.tcp()?, None).map_err(declined)?)
    }

    fn wait(&mut self, timeout: Option<Duration>, events: &mut Vec<Event>) -> Result<()> {
        if self.marks.is_empty() {
            self.await_marks(timeout.unwrap_or(Duration::MAX))?;
            self.waiter.drain(|handle, change| self.marks.push_back((handle, change)));
        }
        for index in 0..self.listeners.len() {
            while let Some(connection) = self.listeners[index].0.accept().map_err(declined)? {
                self.add(connection)?;
            }
        }
        for first in (0..self.marks.len().min(BATCH)).step_by(WARM_BATCH) {
            let handles = self.marks.range(first..).take(WARM_BATCH);
            warm(handles.filter_map(|(handle, _)| self.connections.get(handle.0 as Token)?.as_ref()));
        }
        for (handle, change) in self.marks.drain(..self.marks.len().min(BATCH)) {
            let token = handle.0 as Token;
            let (readable, writable) = (change.contains(Change::READABLE), change.contains(Change::WRITABLE));
            if matches!(self.connections.get(token), Some(Some(_))) {
                events.push(Event { token, readable, writable });
            }
        }
        Ok(())
    }

    fn read(&mut self, token: Token, room: &mut [u8]) -> io::Result<usize> {
        let connection = self.connection(token)?;
        let mut done = 0;
        let count = connection.receive(room.len(), ReadMode::Take, |run| {
            let count = run.copy_to(&mut room[done..]);
            done += count;
            count
        })?;
        // Marks are edges: what is left behind gets no other.
        if count != 0 && !connection.readiness(Readiness::READABLE).is_empty() {
            self.marks.push_back((connection.handle(), Change::READABLE));
        }
        Ok(count)
    }

    fn write(&mut self, token: Token, mut bytes: &[u8]) -> io::Result<usize> {
        Ok(self.connection(token)?.send(bytes.len(), false, |run| {
            let count = run.fill_from(bytes);
            bytes = &bytes[count..];
            count
        })?)
    }

    fn close(&mut self, token: Token) {
        if let Some(connection) = self.connections[token].take() {
            self.waiter.unwatch(connection.endpoint().watchers(), connection.handle());
        }
    }
}
