//! A connection or a listener, as `poll` and `epoll` see it, and one sleep on several of them.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use tasio_queues::{Handle, Watch, Watchers};

use crate::{Connection, Listener, Readiness, Session, Waiter};

/// An accelerated socket that a [`Waiter`] can follow.
#[derive(Clone, Copy)]
pub enum Watchable<'a> {
    /// A connection.
    Connection(&'a Connection),
    /// The service's side of a listening socket.
    Listener(&'a Listener),
}

impl<'a> Watchable<'a> {
    /// The session that holds it.
    #[inline]
    pub fn session(self) -> &'a Arc<Session> {
        match self {
            Self::Connection(connection) => connection.session(),
            Self::Listener(listener) => listener.session(),
        }
    }

    /// Its name in ready sets.
    #[inline]
    pub fn handle(self) -> Handle {
        match self {
            Self::Connection(connection) => connection.handle(),
            Self::Listener(listener) => listener.handle(),
        }
    }

    /// What `poll` would report, of the events in `wanted` and those always reported.
    #[inline(always)]
    pub fn readiness(self, wanted: Readiness) -> Readiness {
        match self {
            Self::Connection(connection) => connection.readiness(wanted),
            Self::Listener(listener) if listener.has_connection() => wanted & Readiness::READABLE,
            Self::Listener(_) => Readiness::empty(),
        }
    }

    /// Its table of watches, unless that is no longer this process's to write.
    fn watchers(self) -> Option<Watchers<'a>> {
        match self {
            Self::Connection(connection) => (!connection.is_lost()).then(|| connection.endpoint().watchers()),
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

/// A spare waiter that follows some sockets for the length of one sleep.
pub struct Sleep {
    waiter: Option<Waiter>,
    /// Whether every socket will ring the doorbell.
    pub can_be_woken: bool,
    /// Whether a socket has changed already, and so will not ring.
    pub is_marked: bool,
}

impl Sleep {
    /// Asks to be rung when any of the sockets changes. The caller must then check them once more.
    pub fn begin<'a>(sockets: impl Iterator<Item = Watchable<'a>>) -> Self {
        let mut live = sockets.filter(|socket| socket.session().is_alive()).peekable();
        let waiter = live.peek().and_then(|socket| socket.session().waiter());
        let mut can_be_woken = true;
        for socket in live {
            can_be_woken &= waiter.as_ref().is_some_and(|waiter| waiter.watch(socket, false));
        }
        let is_marked = waiter.as_ref().is_some_and(|waiter| {
            waiter.drain(|_, _| ());
            !waiter.announce_sleep()
        });
        Self { waiter, can_be_woken, is_marked }
    }

    /// The descriptor to sleep on.
    pub fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        self.waiter.as_ref().map(Waiter::doorbell)
    }

    /// Stops following the sockets, and gives the waiter back.
    pub fn end<'a>(self, sockets: impl Iterator<Item = Watchable<'a>>, was_rung: bool) {
        let Some(waiter) = self.waiter else { return };
        waiter.cancel_sleep();
        if was_rung {
            waiter.silence();
        }
        sockets.for_each(|socket| waiter.unwatch(socket));
    }
}
