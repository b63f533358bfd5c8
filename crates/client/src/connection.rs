//! A connection that the service carries: opening it, its state as `poll` reports it, and ending it.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tasio_elision::Hooks;
use tasio_queues::control::{ConnectionInfo, Refusal, Reply, Request};
use tasio_queues::{Change, Command, End, Endpoint, Handle, Side, SocketOption, SocketOptions, State};

use crate::handles::NO_SOCKET;
use crate::session::Hold;
use crate::waiter::{CachedNotifiers, Marked};
use crate::{Direction, Errno, Fallback, Inheritance, Session};

bitflags::bitflags! {
    /// What `poll` would report. The values are `epoll`'s.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Readiness: u32 {
        /// `EPOLLIN` and `EPOLLRDNORM`.
        const READABLE = 0x1 | 0x40;
        /// `EPOLLOUT` and `EPOLLWRNORM`.
        const WRITABLE = 0x4 | 0x100;
        /// `EPOLLPRI`.
        const URGENT = 0x2;
        /// `EPOLLERR`.
        const ERROR = 0x8;
        /// `EPOLLHUP`.
        const HUNG_UP = 0x10;
        /// `EPOLLRDHUP`.
        const READ_CLOSED = 0x2000;
    }
}

impl Readiness {
    /// The events of a `pollfd`.
    #[inline]
    pub fn from_poll(events: i16) -> Self {
        Self::from_bits_truncate(events.cast_unsigned().into())
    }

    /// The same events, for a `pollfd`.
    #[inline]
    pub fn as_poll(self) -> i16 {
        self.bits().try_into().unwrap_or(0)
    }
}

/// One process's hold on one end of a connection. Dropping it is that process's last `close`.
pub struct Connection {
    pub(crate) hold: Hold,
    pub(crate) end: End,
    pub(crate) generation: u32,
    pub(crate) zio: Option<&'static Hooks>,
    /// For each direction, held by the thread that uses it while its lock is bypassed.
    pub(crate) direction_locks: [Mutex<()>; 2],
    /// How many writes have found no room, wrapping. Each is owed an edge once there is some.
    pub(crate) refused_writes: AtomicU32,
    notifiers: CachedNotifiers,
}

impl Session {
    /// Starts a connection, from the address of the kernel socket `bound` if that is given.
    pub fn connect(
        self: &Arc<Self>,
        to: SocketAddr,
        bound: Option<BorrowedFd<'_>>,
    ) -> Result<Connection, Fallback> {
        match bound.is_none().then(|| self.dial_prepared(to)).flatten() {
            Some(connection) => Ok(connection),
            None => self.place(|handle| Request::Connect(handle, to), bound.as_slice()),
        }
    }

    /// Takes up the connection that an inherited or received kernel socket stands for.
    pub fn adopt(self: &Arc<Self>, socket: BorrowedFd<'_>) -> Result<Connection, Fallback> {
        self.place(Request::Adopt, &[socket])
    }

    fn place(
        self: &Arc<Self>,
        request: impl FnOnce(Handle) -> Request,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Connection, Fallback> {
        let (hold, Reply::Placed(place), _) = self.acquire(request, fds)? else {
            return Err(Fallback::Refused(Refusal::Unknown));
        };
        let end = End::new(self.arena(hold.handle, place.arena)?, place.slot, Side::First);
        Ok(Connection::new(hold, end))
    }
}

impl Connection {
    pub(crate) fn new(hold: Hold, end: End) -> Self {
        hold.list(&end);
        Self {
            generation: end.endpoint().generation(),
            zio: crate::elision::zio_for(&end),
            direction_locks: Default::default(),
            refused_writes: AtomicU32::new(0),
            notifiers: CachedNotifiers::default(),
            hold,
            end,
        }
    }

    /// The session that holds it.
    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.hold.session
    }

    /// Its name in ready sets.
    #[inline]
    pub fn handle(&self) -> Handle {
        self.hold.handle
    }

    /// The state that all its holders share.
    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        self.end.endpoint()
    }

    /// Whether the slot is still this connection's. After an eviction it may be another's, or gone.
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        self.endpoint().generation() == self.generation
    }

    /// What has arrived outlasts the service, but is not for a child that did not inherit it.
    #[inline]
    pub(crate) fn may_read(&self) -> bool {
        self.is_current() && !self.session().abandoned.load(Relaxed)
    }

    /// Whether the service has gone or cut this process off. The shared state is then not ours to write.
    #[inline]
    pub fn is_lost(&self) -> bool {
        !(self.session().is_alive() && self.is_current())
    }

    /// Whether calls fail with `AGAIN` where they would wait.
    #[inline]
    pub fn is_nonblocking(&self) -> bool {
        self.endpoint().state().contains(State::NONBLOCKING)
    }

    /// Sets [`Self::is_nonblocking`], for all of the connection's holders.
    pub fn set_nonblocking(&self, on: bool) {
        if !self.is_lost() {
            self.endpoint().set(State::NONBLOCKING, on);
        }
    }

    pub(crate) fn is_connecting(&self) -> bool {
        self.endpoint().state().contains(State::CONNECTING)
    }

    /// How the handshake went, once it is over. Its end is reported as a change to writability.
    pub fn handshake(&self) -> Option<Result<(), Errno>> {
        let state = self.endpoint().state();
        // A reset that follows the handshake is for the first read or write to report.
        if state.contains(State::REFUSED) || self.is_lost() {
            Some(Err(self.take_error().unwrap_or(Errno::CONNABORTED)))
        } else {
            (!state.contains(State::CONNECTING)).then_some(Ok(()))
        }
    }

    /// How many bytes can be read.
    #[inline]
    pub fn readable(&self) -> u32 {
        self.end.incoming().readable()
    }

    /// How many written bytes the peer has not acknowledged.
    pub fn unacknowledged(&self) -> u32 {
        self.end.unacknowledged()
    }

    /// What Linux's `tcp_poll` would say, of the events in `wanted` and those always reported.
    #[inline(always)]
    pub fn readiness(&self, wanted: Readiness) -> Readiness {
        let endpoint = self.endpoint();
        let incoming = self.end.incoming();
        let outgoing = self.end.outgoing();
        let state = endpoint.state();
        let mut ready = Readiness::empty();
        if state.contains(State::ABORTED) || self.is_lost() {
            ready = Readiness::all().difference(Readiness::URGENT);
            ready.set(Readiness::ERROR, endpoint.has_error() || !state.contains(State::ABORTED));
        } else if !state.contains(State::CONNECTING) {
            if state.contains(State::READ_SHUT) || incoming.is_finished() {
                ready = Readiness::READABLE | Readiness::READ_CLOSED;
                ready.set(Readiness::HUNG_UP, outgoing.is_finished());
            } else if wanted.intersects(Readiness::READABLE) && incoming.readable() >= self.low_water() {
                ready = Readiness::READABLE;
            }
            if wanted.intersects(Readiness::WRITABLE) && (outgoing.is_finished() || outgoing.is_writable()) {
                ready |= Readiness::WRITABLE;
            }
        }
        ready & (wanted | Readiness::ERROR | Readiness::HUNG_UP)
    }

    /// `SO_RCVLOWAT`, within what the stream can hold.
    #[inline]
    pub(crate) fn low_water(&self) -> u32 {
        match self.endpoint().options.get(SocketOption::ReceiveLowWater) {
            None | Some(..=1) => 1,
            Some(bytes) => {
                u32::try_from(bytes).unwrap_or(u32::MAX).min(self.end.incoming().limit().div_ceil(2))
            }
        }
    }

    /// How many bytes a read with this much room could wait for, and not hold up their sender.
    pub(crate) fn wake_threshold_for(&self, room: usize) -> u32 {
        crate::transfer::clamp(room).min(self.end.incoming().limit() / 4)
    }

    /// Whether nothing more will arrive than has.
    pub(crate) fn is_read_closed(&self) -> bool {
        self.readiness(Readiness::READ_CLOSED).contains(Readiness::READ_CLOSED)
    }

    /// `SO_ERROR`. The loss of the service is reported every time, so that it never looks like an end.
    pub fn take_error(&self) -> Option<Errno> {
        let aborted = self.endpoint().state().contains(State::ABORTED) && self.is_current();
        if aborted { self.endpoint().take_error() } else { self.is_lost().then_some(Errno::CONNRESET) }
    }

    /// Whether a reset, a timeout or the loss of the service has ended the connection.
    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        !self.session().check_alive()
            || !self.is_current()
            || self.endpoint().state().contains(State::ABORTED)
    }

    /// Whether the connection is in TCP's CLOSED state, or has yet to leave SYN-SENT.
    pub fn is_unconnected(&self) -> bool {
        let both_finished = self.end.incoming().is_finished() && self.end.outgoing().is_finished();
        both_finished
            || self.is_lost()
            || self.endpoint().state().intersects(State::ABORTED | State::CONNECTING)
    }

    /// Tells the fast path that there is something to read (`READABLE`) or room to write.
    #[inline]
    pub(crate) fn signal_peer(&self, change: Change) {
        self.session().kick(&self.endpoint().flow, change);
    }

    /// Wakes those who wait on this end, in any process. The service wakes any that this process cannot reach.
    pub(crate) fn signal_holders(&self, change: Change) {
        let mut reached = true;
        self.endpoint().signal(change, |watch| {
            let marked = self.session().mark(None, &self.notifiers, watch, change);
            reached &= marked != Marked::Unreachable;
            marked == Marked::Woken
        });
        if !reached {
            self.session().command(Command::WakeHolders(self.handle()));
        }
    }

    /// `shutdown`, for all of the connection's holders.
    pub fn shut_down(&self, read: bool, write: bool) -> Result<(), Errno> {
        let endpoint = self.endpoint();
        let outgoing = self.end.outgoing();
        if self.has_failed() || self.is_unconnected() {
            return Err(Errno::NOTCONN);
        }
        if read {
            endpoint.set(State::READ_SHUT, true);
        }
        if write && !outgoing.is_finished() {
            let access = self.access(Direction::Out)?;
            if access.is_shared() { self.finish_shared() } else { self.finish() }
        }
        if outgoing.is_finished() && endpoint.state().contains(State::READ_SHUT) {
            self.session().command(Command::OptionsChanged(self.handle()));
        }
        self.signal_holders(Change::all());
        Ok(())
    }

    /// Ends the outgoing stream, which nobody is writing.
    pub(crate) fn finish(&self) {
        self.end.outgoing().finish();
        self.signal_peer(Change::READABLE);
    }

    /// Gives a new connection the options of the socket that it was opened on.
    pub(crate) fn inherit_options(&self, options: &SocketOptions) {
        use SocketOption::{Congestion, KeepAlive, ReceiveBuffer, SendBuffer, UserTimeout};
        self.endpoint().options.inherit(options);
        for setting in [SendBuffer, ReceiveBuffer, KeepAlive, UserTimeout, Congestion] {
            if let Some(value) = options.get(setting) {
                self.set_option(setting, Some(value));
            }
        }
    }

    /// Changes an option, for all of the connection's holders.
    pub fn set_option(&self, setting: SocketOption, value: Option<u64>) {
        use SocketOption::{Congestion, KeepAlive, KeepCount, KeepIdle, KeepInterval, UserTimeout};
        if self.is_lost() {
            return;
        }
        self.endpoint().options.set(setting, value);
        match setting {
            SocketOption::SendBuffer | SocketOption::ReceiveBuffer => {
                self.end.apply_buffer_sizes();
                self.signal_peer(Change::WRITABLE);
                self.signal_holders(Change::WRITABLE);
            }
            SocketOption::ReceiveLowWater => {
                self.end.apply_buffer_sizes();
                self.signal_peer(Change::WRITABLE);
                if self.readable() != 0 {
                    self.signal_holders(Change::READABLE);
                }
            }
            // Uncorking and TCP_NODELAY both send what is held back.
            SocketOption::Cork if self.endpoint().options.enabled(setting).is_some() => {}
            SocketOption::Cork | SocketOption::NoDelay => self.flush(),
            KeepAlive | KeepIdle | KeepInterval | KeepCount | Congestion | UserTimeout => {
                self.session().command(Command::OptionsChanged(self.handle()));
            }
            _ => {}
        }
    }

    /// The figures of `TCP_INFO`.
    pub fn info(&self) -> Option<ConnectionInfo> {
        let session = Some(self.session()).filter(|session| !session.is_sandboxed())?;
        let (reply, _) = session.call(&Request::Info(self.handle()), &[]).ok()?;
        if let Reply::Info(_, info) = reply { info } else { None }
    }

    /// Says that `socket`, which stands for this connection, is about to be left to `exec` or sent away.
    pub fn export(&self, socket: BorrowedFd<'_>) -> Result<(), Fallback> {
        if !self.endpoint().state().contains(State::EXPORTED) {
            self.session().call(&Request::Export(self.handle()), &[socket])?;
        }
        self.share();
        Ok(())
    }

    /// Whether no other process can hold the connection.
    pub(crate) fn is_sole_holder(&self) -> bool {
        self.hold.is_unshared() && !self.endpoint().state().contains(State::EXPORTED)
    }

    /// This connection, for a forked child that has abandoned its parent's session. If the child
    /// could not inherit it, it is as if the service had gone.
    ///
    /// # Panics
    /// In any other process, where two values would read one stream.
    pub fn inherit(&self, inheritance: Option<&mut Inheritance>) -> Self {
        assert!(!self.session().is_alive(), "the parent's session has not been abandoned");
        let lost = || Hold { session: self.session().clone(), handle: NO_SOCKET, forks_at_birth: 0 };
        let hold = inheritance.and_then(|inheritance| inheritance.claim(&self.hold)).unwrap_or_else(lost);
        if hold.handle != NO_SOCKET {
            hold.list(&self.end);
        }
        Self {
            hold,
            end: self.end.clone(),
            direction_locks: Default::default(),
            refused_writes: AtomicU32::new(0),
            notifiers: CachedNotifiers::default(),
            ..*self
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.hold.unlist();
    }
}
