//! Connections that the service carries, straight from `tasio-client`. A process can have more of them than it has
//! descriptors. A spliced connection needs its socket, so there is no such way to those.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use socket2::Socket;
use tasio_client::{
    Client, Connection, Linked, Listener, Listening, PREFETCH_BATCH, ReadMode, Readiness, TICK, Unconnected,
    Uninterrupted, Wait, Waiter, Watchable, prefetch,
};
use tasio_queues::{Change, Handle};

use super::network::{Address, BACKLOG, BATCH, Event, Network, Token};
use super::{entry, sockets};

static CLIENT: Client = Client::new(&Linked);

pub(super) struct Direct {
    /// By handle.
    connections: Vec<Option<Connection>>,
    /// Each with the kernel socket that holds its port.
    listeners: Vec<(Arc<Listener>, Socket)>,
    /// Marks that have been taken from the waiter, and not yet reported.
    marks: VecDeque<(Handle, Change)>,
    waiter: Waiter,
}

impl Direct {
    pub(super) fn new() -> Result<Self> {
        let waiter = CLIENT.session().and_then(|session| session.waiter(tasio_client::Audience::Trusted));
        let waiter =
            waiter.context("no service answers; build tasio and tasio-bench from the same source")?;
        Ok(Self { connections: Vec::new(), listeners: Vec::new(), marks: VecDeque::new(), waiter })
    }

    fn add(&mut self, connection: Connection) -> Result<Token> {
        let handle = connection.handle();
        ensure!(self.waiter.watch(Watchable::Connection(&connection), false), "too many watchers");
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
        let mut wait = Wait::<Uninterrupted>::new(Instant::now(), Some(timeout));
        while !self.waiter.has_marks() && !wait.has_expired() {
            if wait.spin(self.waiter.session()) {
                continue;
            }
            if self.waiter.announce_sleep() {
                let mut doorbell = [PollFd::from_borrowed_fd(self.waiter.doorbell(), PollFlags::IN)];
                wait.sleep(TICK, |length| poll(&mut doorbell, length.try_into().ok().as_ref()))?;
                self.waiter.silence();
            }
            self.waiter.cancel_sleep();
            ensure!(self.waiter.session().check_alive(), "the service has gone");
        }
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
        let listener = Listening::new(&Unconnected::default()).start_accepting(&CLIENT, socket.as_fd());
        let listener = listener.context("the service declined to listen")?;
        ensure!(self.waiter.watch(Watchable::Listener(&listener), false), "too many watchers");
        self.listeners.push((listener, socket));
        Ok(())
    }

    fn connect(&mut self, address: &Address) -> Result<Token> {
        let connection = self.waiter.session().connect(address.tcp()?, None);
        self.add(connection.map_err(|reason| anyhow!("the service declined: {reason:?}"))?)
    }

    fn wait(&mut self, timeout: Option<Duration>, events: &mut Vec<Event>) -> Result<()> {
        if self.marks.is_empty() {
            self.await_marks(timeout.unwrap_or(Duration::MAX))?;
            self.waiter.drain(|handle, change| self.marks.push_back((handle, change)));
        }
        for index in 0..self.listeners.len() {
            while let Some(connection) = CLIENT.accept(&self.listeners[index].0)? {
                self.add(connection)?;
            }
        }
        for first in (0..self.marks.len().min(BATCH)).step_by(PREFETCH_BATCH) {
            let handles = self.marks.range(first..).take(PREFETCH_BATCH);
            prefetch(handles.filter_map(|(handle, _)| {
                self.connections.get(handle.0 as Token)?.as_ref().map(tasio_client::Watchable::Connection)
            }));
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
            self.waiter.unwatch(Watchable::Connection(&connection));
        }
    }
}
