//! One connection, whoever carries it: what has changed on it, and how it ends.

use std::cell::Cell;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;
use tasio_client::{Errno, OwnedConnection, Readiness, Splice, kernel};
use tasio_queues::SocketOption;

use super::input::{Inbox, Input};
use super::output::{Outbox, Output, Sink};
use crate::transport::{self, Transport};

/// A closed connection whose peer takes none of its bytes for this long is reset.
const LINGER: Duration = Duration::from_secs(60);

/// What a refresh of a connection found.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Changes {
    pub(crate) connected: bool,
    pub(crate) received: bool,
    /// An output that was full has room.
    pub(crate) sent: bool,
}

pub(crate) struct Stream {
    pub(super) transport: Transport,
    pub(crate) peer: SocketAddr,
    inbox: Inbox,
    outbox: Outbox,
    failure: Cell<Option<Errno>>,
    /// Whether a service that is not this thread sends its bytes.
    pub(super) paced: bool,
    has_shut_down: bool,
    /// How many of its connection's switches the reactor has been told of.
    switches: u32,
    /// Once the program has closed it, when the peer last took any bytes, and how many it then had left.
    closed: Option<(Instant, usize)>,
}

impl Stream {
    pub(crate) fn new(transport: Transport, peer: SocketAddr) -> Self {
        let paced = match &transport {
            Transport::Accelerated(_) => true,
            Transport::Kernel(connection) => {
                // The service holds back no reply either.
                let _ = connection.socket().set_nodelay(true);
                false
            }
        };
        Self {
            transport,
            peer,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            failure: Cell::new(None),
            paced,
            has_shut_down: false,
            switches: 0,
            closed: None,
        }
    }

    /// One whose handshake is under way.
    pub(super) fn connecting(transport: Transport, peer: SocketAddr) -> Self {
        let mut stream = Self::new(transport, peer);
        stream.outbox.connecting = true;
        stream
    }

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        match &self.transport {
            Transport::Accelerated(connection) => Ok(transport::addresses(connection, self.peer.is_ipv6()).0),
            Transport::Kernel(connection) => connection.with_socket(std::net::TcpStream::local_addr),
        }
    }

    #[inline]
    pub(crate) fn halves(&mut self) -> (Input<'_>, Output<'_>) {
        let (stream, sink) = match &self.transport {
            Transport::Accelerated(stream) => (Some(stream), Sink::Accelerated(stream, self.paced)),
            Transport::Kernel(connection) => (None, Sink::Kernel(connection)),
        };
        let failure = &self.failure;
        let input = Input { inbox: &mut self.inbox, stream, failure };
        (input, Output { outbox: &mut self.outbox, sink, failure })
    }

    /// The connection, if it has been taken over or returned to the kernel since the last call. Any read or write can
    /// do that, and the reactor must [hear of it](super::reactor::Reactor::watch_splice) before it next sleeps.
    #[inline]
    pub(crate) fn take_switch(&mut self) -> Option<&Arc<OwnedConnection>> {
        let Transport::Kernel(connection) = &self.transport else { return None };
        let switches = connection.switches();
        (std::mem::replace(&mut self.switches, switches) != switches).then_some(connection)
    }

    #[inline]
    pub(crate) fn failure(&self) -> Option<Errno> {
        self.failure.get()
    }

    /// Whether the program waits to hear of room.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.outbox.full
    }

    /// Whether the peer has sent its last byte.
    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        self.inbox.finished
    }

    /// Takes in what has happened. The next change is then reported to the reactor.
    #[inline]
    pub(crate) fn refresh(&mut self) -> Changes {
        let mut changes = Changes::default();
        let before = self.inbox.len();
        if let Err(error) = self.try_refresh(&mut changes) {
            self.failure.set(self.failure.get().or(Some(error)));
        }
        Changes { received: self.inbox.len() > before, ..changes }
    }

    #[inline]
    fn try_refresh(&mut self, changes: &mut Changes) -> Result<(), Errno> {
        if self.outbox.connecting {
            let Some(outcome) = self.handshake() else { return Ok(()) };
            outcome?;
            self.outbox.connecting = false;
            changes.connected = true;
        }
        self.receive()?;
        if self.outbox.full && self.failure.get().is_none() {
            self.halves().1.send_backlog()?;
            changes.sent = self.outbox.backlog.is_empty() && self.is_writable();
            self.outbox.full = !changes.sent;
        }
        if self.outbox.flight.is_some() && self.halves().1.follow_flight() {
            if let Some(flight) = &mut self.outbox.flight {
                flight.note_told();
            }
            changes.sent = true;
        }
        self.shut_down_if_due();
        Ok(())
    }

    fn handshake(&self) -> Option<Result<(), Errno>> {
        match &self.transport {
            Transport::Accelerated(connection) => connection.handshake(),
            Transport::Kernel(connection) => {
                is_writable(connection.socket()).then(|| pending_error(connection))
            }
        }
    }

    #[inline]
    fn receive(&mut self) -> Result<(), Errno> {
        let result = match &self.transport {
            Transport::Accelerated(connection) => {
                // An end is looked for first, since data can only have come before it.
                let end = connection.readiness(Readiness::READ_CLOSED);
                let failure = end.contains(Readiness::ERROR).then(|| connection.take_error()).flatten();
                self.inbox.note_stream(connection.readable() as usize, end.contains(Readiness::READ_CLOSED));
                failure.map_or(Ok(()), Err)
            }
            // A read at the end of the stream would not report a reset that came after it.
            Transport::Kernel(connection) if self.inbox.finished => pending_error(connection),
            Transport::Kernel(connection) => self.inbox.read_from(connection),
        };
        // Once its error has been taken, a connection that was reset looks as if it had ended well.
        self.inbox.finished &= result.is_ok() && self.failure.get().is_none();
        result
    }

    fn is_writable(&self) -> bool {
        match &self.transport {
            Transport::Accelerated(connection) => !connection.readiness(Readiness::WRITABLE).is_empty(),
            Transport::Kernel(connection) => connection
                .with_splice(|splice| !splice.readiness(Readiness::WRITABLE).is_empty())
                .unwrap_or_else(|| is_writable(connection.socket())),
        }
    }

    #[inline]
    fn shut_down_if_due(&mut self) {
        let is_due = self.outbox.finished && !self.has_shut_down && self.outbox.backlog.is_empty();
        if is_due && !self.outbox.connecting && self.failure.get().is_none() {
            self.has_shut_down = true;
            // It fails only on a connection that has ended, which the next refresh finds.
            match &self.transport {
                Transport::Accelerated(connection) => _ = connection.shut_down(false, true),
                Transport::Kernel(connection) => _ = connection.shut_down(Shutdown::Write),
            }
        }
    }

    /// Follows the program's turn. It is true if the caller should [refresh](Self::refresh) without waiting.
    #[inline]
    pub(crate) fn tidy(&mut self) -> bool {
        // Left in the stream, a part could take up the room that the rest of its message needs.
        if self.inbox.holds_part() {
            self.halves().0.empty_stream();
        }
        self.shut_down_if_due();
        let has_room = self.outbox.flight.is_some() && self.halves().1.follow_flight();
        has_room || self.failure.get().is_some() || self.inbox.can_read_on()
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    /// Winds up a connection that the program is done with. It is true if it can be dropped.
    /// If not, it has a turn like any other, and this is called in each and at every tick.
    pub(crate) fn close(&mut self) -> bool {
        self.refresh();
        // Unread bytes would turn the close into a reset, which could overtake the last reply.
        let mut input = self.halves().0;
        input.release(input.len());
        // Only the kernel can tell when the peer is sure of the last bytes, and the close would hand them to it anyway.
        if let Transport::Kernel(connection) = &self.transport
            && self.outbox.backlog.is_empty()
        {
            connection.with_splice(Splice::give_back);
        }
        let now = Instant::now();
        let left = self.outbox.backlog.len() + self.unacknowledged() as usize;
        let moved = self.closed.filter(|&(_, before)| left >= before).map_or(now, |(moved, _)| moved);
        self.closed = Some((moved, left));
        if self.failure.get().is_some() || now - moved > LINGER {
            self.abort();
            return true;
        }
        // So would a request that is still on its way, until the peer has taken in all that was written.
        let is_safe = left == 0 || self.outbox.backlog.is_empty() && self.is_finished();
        self.outbox.finished |= !is_safe;
        is_safe
    }

    fn unacknowledged(&self) -> u32 {
        match &self.transport {
            _ if self.outbox.connecting => 0,
            Transport::Accelerated(connection) => connection.unacknowledged(),
            Transport::Kernel(connection) => kernel::unacknowledged(connection.socket())
                .saturating_add(connection.with_splice(Splice::unsent).unwrap_or(0)),
        }
    }

    /// Makes the drop reset the connection.
    pub(crate) fn abort(&self) {
        self.failure.set(Some(Errno::CONNABORTED));
    }
}

impl Drop for Stream {
    /// A peer must never take a stream that was cut short for a whole one.
    fn drop(&mut self) {
        if self.outbox.backlog.is_empty() && self.failure.get().is_none() {
            return;
        }
        match &self.transport {
            Transport::Accelerated(connection) => connection.set_option(SocketOption::Linger, Some(0)),
            Transport::Kernel(connection) => {
                _ = connection
                    .with_thawed_socket(|socket| sockopt::set_socket_linger(socket, Some(Duration::ZERO)))
            }
        }
    }
}

fn pending_error(connection: &OwnedConnection) -> Result<(), Errno> {
    connection.take_error()?.map_or(Ok(()), Err)
}

/// If it is not, the socket raises an event when it becomes so.
pub(super) fn is_writable(socket: &TcpStream) -> bool {
    let ask = || poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&Timespec::default()));
    rustix::io::retry_on_intr(ask) == Ok(1)
}
