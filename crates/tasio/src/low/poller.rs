//! A thread's sockets, and the events that their changes become.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use rustix::net::SocketFlags;
use slab::Slab;
use tasio_client::{Client, Errno, ReadyList, Route};

use super::acceptor::Acceptor;
use super::reactor::{InlineService, Reactor};
use super::stream::{Changes, Stream};
use super::{Event, EventKind, Id, Input, Output, Waker};
use crate::client::client;
use crate::error::first_that_works;
use crate::listening::ListenSocket;
use crate::transport::{self, Transport};

/// The most sockets that one batch covers, so that the first replies need not wait for the last.
const BATCH: usize = 64;

/// A flood of connections cannot keep a listener from closing for longer than this many take.
const MAX_LAST_ACCEPTS: usize = 1 << 16;

enum Socket {
    Listener(Acceptor),
    Stream(Stream),
}

struct Entry {
    socket: Socket,
    serial: u64,
    token: u64,
    told_of_end: bool,
    told_of_failure: bool,
}

impl Entry {
    #[inline]
    fn is(&self, id: Id) -> bool {
        self.serial == id.serial && !matches!(&self.socket, Socket::Stream(stream) if stream.is_closed())
    }
}

/// A set of listeners and connections, which belongs to the thread that made it. A forked child
/// must make its own.
///
/// Dropping it closes them all, and resets those with bytes that still wait for room.
pub struct Poller {
    entries: Slab<Entry>,
    last_serial: u64,
    /// The connections that the program has had in hand since the last poll.
    touched: ReadyList,
    reactor: Reactor,
    client: Arc<Client>,
    /// It comes last, as the sockets need it in order to close.
    service: Option<Box<dyn InlineService>>,
}

impl Poller {
    /// Makes one that uses the machine's service if there is one, and otherwise the kernel.
    pub fn new() -> io::Result<Self> {
        Ok(Self::with(Reactor::new()?, client().clone(), None))
    }

    pub(super) fn with(
        reactor: Reactor,
        client: Arc<Client>,
        service: Option<Box<dyn InlineService>>,
    ) -> Self {
        Self { entries: Slab::new(), last_serial: 0, touched: ReadyList::default(), reactor, client, service }
    }

    /// Listens, for accelerated and ordinary clients alike. Each is an [`EventKind::Incoming`].
    pub fn listen(&mut self, address: impl ToSocketAddrs, token: u64) -> io::Result<Id> {
        self.listen_with(false, address, token)
    }

    /// The same, with `SO_REUSEPORT`. Each thread's poller can then listen at one address, and has a share of
    /// the connections.
    pub fn listen_shared(&mut self, address: impl ToSocketAddrs, token: u64) -> io::Result<Id> {
        self.listen_with(true, address, token)
    }

    fn listen_with(&mut self, reuse_port: bool, address: impl ToSocketAddrs, token: u64) -> io::Result<Id> {
        let socket = first_that_works(address.to_socket_addrs()?, |address| {
            let socket = transport::kernel_socket(address, SocketFlags::NONBLOCK)?;
            rustix::net::sockopt::set_socket_reuseport(&socket, reuse_port)?;
            ListenSocket::bind_for(&self.client, socket, address)
        })?;
        let acceptor = Acceptor::new(socket, &mut self.reactor, self.entries.vacant_key())?;
        Ok(self.insert(Socket::Listener(acceptor), token))
    }

    /// Starts a connection. [`EventKind::Connected`] follows, or [`EventKind::Closed`] with the
    /// reason. A write before then finds no room.
    pub fn connect(&mut self, address: SocketAddr, token: u64) -> io::Result<Id> {
        let socket = transport::kernel_socket(address, SocketFlags::NONBLOCK)?;
        // A pause would hold up every other socket.
        let transport = match transport::route(&self.client, &socket, address, false)? {
            Route::Accelerated(connection) => Transport::Accelerated(connection),
            Route::Kernel(reason) => match rustix::net::connect(&socket, &address) {
                Ok(()) | Err(Errno::INPROGRESS) => {
                    Transport::Kernel(transport::follow(&self.client, socket.into(), reason))
                }
                Err(error) => return Err(error.into()),
            },
            Route::Pause => unreachable!("the call has refused to pause"),
        };
        self.add(Stream::connecting(transport, address), token)
    }

    fn add(&mut self, mut stream: Stream, token: u64) -> io::Result<Id> {
        stream.paced &= self.service.is_none();
        self.reactor.watch(&stream, self.entries.vacant_key()).inspect_err(|_| stream.abort())?;
        Ok(self.insert(Socket::Stream(stream), token))
    }

    fn insert(&mut self, socket: Socket, token: u64) -> Id {
        self.last_serial += 1;
        let serial = self.last_serial;
        let key =
            self.entries.insert(Entry { socket, serial, token, told_of_end: false, told_of_failure: false });
        Id { key, serial }
    }

    /// Replaces `events` with the next batch, which is empty only if `timeout` passes first or a
    /// [`Waker`] or [a descriptor](Self::wake_on) ends the wait.
    pub fn poll(&mut self, events: &mut Vec<Event>, timeout: Option<Duration>) -> io::Result<()> {
        events.clear();
        while let Some(key) = self.touched.pop() {
            if let Some(Entry { socket: Socket::Stream(stream), told_of_failure: false, .. }) =
                self.entries.get_mut(key)
            {
                self.reactor.follow_switch(stream, key);
                if stream.tidy() {
                    self.reactor.ready.push(key);
                }
            }
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            let is_over = self.reactor.poll(self.service.as_deref(), deadline)?;
            // A key that is listed again meanwhile waits for the next batch.
            let newest = self.last_serial;
            for _ in 0..self.reactor.ready.len().min(BATCH) {
                if let Some(key) = self.reactor.ready.pop() {
                    self.examine(key, newest, events);
                }
            }
            if is_over || !events.is_empty() {
                return Ok(());
            }
        }
    }

    #[inline]
    fn examine(&mut self, key: usize, newest: u64, events: &mut Vec<Event>) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        // One that this batch has accepted, under a key that was still listed, has yet to get its token.
        if entry.serial > newest {
            return self.reactor.ready.push(key);
        }
        let id = Id { key, serial: entry.serial };
        let token = entry.token;
        let stream = match &mut entry.socket {
            Socket::Listener(acceptor) => {
                for stream in acceptor.accept(&mut self.reactor) {
                    let kind = EventKind::Incoming;
                    events.extend(self.add(stream, token).map(|id| Event { id, token, kind }));
                }
                return;
            }
            Socket::Stream(stream) if stream.is_closed() => return self.finish_closing(key),
            Socket::Stream(_) if entry.told_of_failure => return,
            Socket::Stream(stream) => stream,
        };
        let changes = stream.refresh();
        self.reactor.follow_switch(stream, key);
        let mut tell = |is_so: bool, kind| events.extend(is_so.then_some(Event { id, token, kind }));
        tell(changes.connected, EventKind::Connected);
        tell(changes.received, EventKind::Received);
        tell(changes.sent, EventKind::Sent);
        if let Some(error) = stream.failure() {
            entry.told_of_failure = true;
            tell(true, EventKind::Closed(Err(error.into())));
        } else if stream.is_finished() && !stream.is_full() && !entry.told_of_end {
            // The program first has its turn with the last bytes, and may fill its output again.
            entry.told_of_end = changes == Changes::default();
            tell(entry.told_of_end, EventKind::Closed(Ok(())));
            if !entry.told_of_end {
                self.reactor.ready.push(key);
            }
        }
    }

    /// A connection's two directions.
    ///
    /// Like every call that takes an [`Id`], it fails with
    /// [`NotConnected`](io::ErrorKind::NotConnected) once the program has closed that socket.
    #[inline]
    pub fn stream(&mut self, id: Id) -> io::Result<(Input<'_>, Output<'_>)> {
        match self.entries.get_mut(id.key).filter(|entry| entry.is(id)) {
            Some(Entry { socket: Socket::Stream(stream), .. }) => {
                self.touched.push(id.key);
                Ok(stream.halves())
            }
            _ => Err(Errno::NOTCONN.into()),
        }
    }

    fn entry(&self, id: Id) -> io::Result<&Entry> {
        Ok(self.entries.get(id.key).filter(|entry| entry.is(id)).ok_or(Errno::NOTCONN)?)
    }

    /// Sets the token of a socket's events, from the next batch on.
    pub fn set_token(&mut self, id: Id, token: u64) -> io::Result<()> {
        self.entry(id)?;
        self.entries[id.key].token = token;
        Ok(())
    }

    /// Says that a connection is for bulk, which the kernel carries faster than a device. A run of small messages then
    /// does not get it taken over. It may still be spliced within the host.
    pub fn expect_bulk(&mut self, id: Id) -> io::Result<()> {
        if let Socket::Stream(Stream { transport: Transport::Kernel(connection), .. }) =
            &self.entry(id)?.socket
        {
            connection.expect_bulk();
        }
        Ok(())
    }

    /// A listener's address, or that of this end of a connection.
    pub fn local_addr(&self, id: Id) -> io::Result<SocketAddr> {
        match &self.entry(id)?.socket {
            Socket::Listener(acceptor) => acceptor.socket.kernel.local_addr(),
            Socket::Stream(stream) => stream.local_addr(),
        }
    }

    /// The address of a connection's other end.
    pub fn peer_addr(&self, id: Id) -> io::Result<SocketAddr> {
        match &self.entry(id)?.socket {
            Socket::Listener(_) => Err(Errno::NOTCONN.into()),
            Socket::Stream(stream) => Ok(stream.peer),
        }
    }

    /// Closes a socket, unless that has been done. No later batch has an event for it.
    ///
    /// Bytes that wait for room are still sent, during later polls. If the peer takes none of them
    /// for a minute, the connection is reset.
    pub fn close(&mut self, id: Id) {
        if self.entry(id).is_ok() {
            self.finish_closing(id.key);
        }
    }

    /// Closes a listener, after accepting the connections that wait there, which [`Self::close`] would reset. Those
    /// have the listener's token, and no [`Incoming`](EventKind::Incoming) event.
    pub fn close_listener(&mut self, id: Id) -> Vec<Id> {
        let mut accepted = Vec::new();
        while let Some(entry) = self.entries.get_mut(id.key).filter(|entry| entry.is(id))
            && let Entry { socket: Socket::Listener(acceptor), token, .. } = entry
        {
            let token = *token;
            let streams = acceptor.accept(&mut self.reactor);
            if streams.is_empty() || accepted.len() >= MAX_LAST_ACCEPTS {
                self.finish_closing(id.key);
            }
            accepted.extend(streams.into_iter().filter_map(|stream| self.add(stream, token).ok()));
        }
        accepted
    }

    /// How many sockets it has, with those that are closed and whose last bytes are still on their way.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it has [none](Self::len). A program that polls until then loses nothing by exiting.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn finish_closing(&mut self, key: usize) {
        if let Socket::Stream(stream) = &mut self.entries[key].socket
            && !stream.close()
        {
            self.reactor.ticking.insert(key);
            self.reactor.follow_switch(stream, key);
            if stream.tidy() {
                self.reactor.ready.push(key);
            }
        } else {
            self.reactor.ticking.remove(&key);
            self.entries.remove(key);
        }
    }

    /// Makes a poll return each time that `fd` becomes readable, until that is closed. It suits an io_uring,
    /// a timer or a pipe.
    pub fn wake_on(&mut self, fd: impl AsFd) -> io::Result<()> {
        self.reactor.wake_on(fd.as_fd())
    }

    /// The means for another thread to end this one's wait.
    pub fn waker(&self) -> Waker {
        self.reactor.waker.clone()
    }
}

impl fmt::Debug for Poller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Poller").field("sockets", &self.entries.len()).finish_non_exhaustive()
    }
}
