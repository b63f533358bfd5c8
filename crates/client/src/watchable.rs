//! A connection or a listener, as `poll` and `epoll` see it, and one sleep on several of them.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use smallvec::SmallVec;
use tasio_queues::control::Audience;
use tasio_queues::{Handle, Watch, Watchers};

use crate::{Connection, Listener, Readiness, Session, Splice, Waiter};

/// An accelerated socket that a [`Waiter`] can follow.
#[derive(Clone, Copy)]
pub enum Watchable<'a> {
    /// A connection that the service carries.
    Connection(&'a Connection),
    /// A spliced one. Its [kernel socket](Splice::kernel_interest) must be watched too.
    Splice(&'a Splice),
    /// The service's side of a listening socket.
    Listener(&'a Listener),
}

impl<'a> Watchable<'a> {
    /// The session that holds it.
    #[inline]
    pub fn session(self) -> &'a Arc<Session> {
        match self {
            Self::Connection(connection) => connection.session(),
            Self::Splice(splice) => splice.session(),
            Self::Listener(listener) => listener.session(),
        }
    }

    /// Its name in ready sets.
    #[inline]
    pub fn handle(self) -> Handle {
        match self {
            Self::Connection(connection) => connection.handle(),
            Self::Splice(splice) => splice.handle(),
            Self::Listener(listener) => listener.handle(),
        }
    }

    /// What `poll` would report, of the events in `wanted` and those always reported.
    #[inline(always)]
    pub fn readiness(self, wanted: Readiness) -> Readiness {
        match self {
            Self::Connection(connection) => connection.readiness(wanted),
            Self::Splice(splice) => splice.readiness(wanted),
            Self::Listener(listener) if listener.has_connection() => wanted & Readiness::READABLE,
            Self::Listener(_) => Readiness::empty(),
        }
    }

    /// Who must be able to wake its waiters.
    #[inline]
    pub fn audience(self) -> Audience {
        if let Self::Splice(splice) = self { splice.audience() } else { Audience::Trusted }
    }

    /// Whether the service that carried it has gone, so that it has only its error to give.
    pub fn is_lost(self) -> bool {
        !matches!(self, Self::Splice(_)) && !self.session().is_alive()
    }

    /// Follows a failure to watch the socket. It is true if the kernel will wake the waiter instead.
    pub fn leave_to_kernel(self) -> bool {
        matches!(self, Self::Splice(splice) if splice.leave_to_kernel())
    }

    /// Its table of watches, unless that is no longer this process's to write.
    fn watchers(self) -> Option<Watchers<'a>> {
        match self {
            Self::Connection(connection) => (!connection.is_lost()).then(|| connection.endpoint().watchers()),
            Self::Splice(splice) => (!splice.session().is_abandoned()).then(|| splice.end().watchers()),
            Self::Listener(listener) => {
                listener.session().is_alive().then(|| listener.accept_queue().watchers())
            }
        }
    }
}

impl Waiter {
    /// Starts following a socket, unless too many waiters do already. A lost socket has only its error to give, and
    /// needs no watch for that.
    #[must_use]
    pub fn watch(&self, socket: Watchable<'_>, exclusive: bool) -> bool {
        let watch = Watch { waiter: self.id(), handle: socket.handle(), exclusive };
        socket.watchers().is_none_or(|watchers| watchers.insert(watch))
    }

    /// Stops following a socket.
    pub fn unwatch(&self, socket: Watchable<'_>) {
        if let Some(watchers) = socket.watchers() {
            watchers.remove_if(|watch| watch.waiter == self.id() && watch.handle == socket.handle());
        }
    }
}

/// Spare waiters that follow some sockets for the length of one sleep.
pub struct Sleep {
    waiters: SmallVec<[Waiter; 1]>,
    /// Whether every socket will ring a doorbell, or wake the thread through the kernel.
    pub can_be_woken: bool,
    /// Whether a socket has changed already, and so will not ring.
    pub is_marked: bool,
}

impl Sleep {
    /// Asks to be rung when any of the sockets changes. The caller must then check them once more.
    pub fn begin<'a>(sockets: impl Iterator<Item = Watchable<'a>>) -> Self {
        let mut sleep = Self { waiters: SmallVec::new(), can_be_woken: true, is_marked: false };
        for socket in sockets.filter(|socket| !socket.is_lost()) {
            if !sleep.waiters.iter().any(|waiter| waiter.suits(socket)) {
                sleep.waiters.extend(socket.session().waiter(socket.audience()));
            }
            let is_watched =
                sleep.waiters.iter().any(|waiter| waiter.suits(socket) && waiter.watch(socket, false));
            sleep.can_be_woken &= is_watched || socket.leave_to_kernel();
        }
        for waiter in &sleep.waiters {
            waiter.drain(|_, _| ());
            sleep.is_marked |= !waiter.announce_sleep();
        }
        sleep
    }

    /// The descriptors to sleep on.
    pub fn doorbells(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.waiters.iter().map(Waiter::doorbell)
    }

    /// Stops following the sockets, and gives the waiters back.
    pub fn end<'a>(self, sockets: impl Iterator<Item = Watchable<'a>>, was_rung: bool) {
        for waiter in &self.waiters {
            waiter.cancel_sleep();
            if was_rung {
                waiter.silence();
            }
        }
        for socket in sockets {
            if let Some(waiter) = self.waiters.iter().find(|waiter| waiter.suits(socket)) {
                waiter.unwatch(socket);
            }
        }
        crate::sweep();
    }
}
