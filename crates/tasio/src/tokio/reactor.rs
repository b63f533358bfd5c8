//! Which tasks each mark in a runtime's ready set is for. A [`Driver`] does the waking.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use tasio_client::{Errno, Listener, Session, Waiter, Watchable, lock};
use tasio_queues::Change;
use tokio::runtime;

use super::driver::Driver;
use super::wakers::Wakers;
use crate::accelerated::Accelerated;

/// There is one for each runtime and session, for as long as they have sockets in common.
static REACTORS: Mutex<Vec<Weak<Reactor>>> = Mutex::new(Vec::new());

pub(super) struct Reactor {
    runtime: runtime::Id,
    pub(super) waiter: Waiter,
    /// By handle. A socket has several if clones of it were given to the runtime.
    sockets: Mutex<Vec<Vec<Arc<Wakers>>>>,
    /// Whether the driver has gone, so that nobody will be woken again.
    stopped: AtomicBool,
}

impl Reactor {
    /// The current runtime's, which is started if need be.
    pub(super) fn current(session: &Arc<Session>) -> io::Result<Arc<Self>> {
        let runtime = runtime::Handle::current();
        let mut reactors = lock(&REACTORS);
        let fits = |reactor: &Arc<Self>| {
            reactor.runtime == runtime.id()
                && Arc::ptr_eq(reactor.waiter.session(), session)
                && !reactor.is_stopped()
        };
        if let Some(reactor) = reactors.iter().filter_map(Weak::upgrade).find(fits) {
            return Ok(reactor);
        }
        let lack = || if session.is_alive() { Errno::MFILE } else { Errno::CONNRESET };
        let waiter = session.waiter(tasio_client::Audience::Trusted).ok_or_else(lack)?;
        let sockets = Mutex::default();
        let reactor = Arc::new(Self { runtime: runtime.id(), waiter, sockets, stopped: false.into() });
        let driver = Driver::new(reactor.clone())?;
        reactors.retain(|reactor| reactor.strong_count() != 0);
        reactors.push(Arc::downgrade(&reactor));
        drop(reactors);
        runtime.spawn(driver);
        Ok(reactor)
    }

    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.stopped.load(SeqCst)
    }

    /// Stops, if the driver is all that refers to it. It is true if it has stopped.
    pub(super) fn stop_if_unused(self: &Arc<Self>) -> bool {
        let _nobody_is_finding_it = lock(&REACTORS);
        self.stopped.fetch_or(Arc::strong_count(self) == 1, SeqCst);
        self.is_stopped()
    }

    /// Stops, and takes the wakers of everyone who must now find that out.
    pub(super) fn stop(&self, woken: &mut Vec<Waker>) {
        self.stopped.store(true, SeqCst);
        lock(&self.sockets).iter().flatten().for_each(|wakers| wakers.take(Change::all(), woken));
    }

    /// Takes the marks, and the wakers that they are for.
    pub(super) fn collect(&self, woken: &mut Vec<Waker>) {
        let sockets = lock(&self.sockets);
        self.waiter.drain(|handle, change| {
            for wakers in sockets.get(handle.0 as usize).into_iter().flatten() {
                wakers.take(change, woken);
            }
        });
    }
}

/// A socket that a ready set can follow.
pub(super) trait AsWatchable {
    fn watchable(&self) -> Watchable<'_>;
}

impl AsWatchable for Accelerated {
    fn watchable(&self) -> Watchable<'_> {
        Watchable::Connection(&self.connection)
    }
}

impl AsWatchable for Listener {
    fn watchable(&self) -> Watchable<'_> {
        Watchable::Listener(self)
    }
}

/// While this lasts, changes to the socket wake its `wakers`.
pub(super) struct Registration<S: AsWatchable> {
    pub(super) socket: Arc<S>,
    pub(super) wakers: Arc<Wakers>,
    pub(super) reactor: Arc<Reactor>,
}

impl<S: AsWatchable> Registration<S> {
    /// Registers with the current runtime.
    pub(super) fn new(socket: Arc<S>, wakers: Arc<Wakers>) -> io::Result<Self> {
        let reactor = Reactor::current(socket.watchable().session())?;
        let index = socket.watchable().handle().0 as usize;
        let mut sockets = lock(&reactor.sockets);
        if sockets.len() <= index {
            sockets.resize_with(index + 1, Vec::new);
        }
        if sockets[index].is_empty() && !reactor.waiter.watch(socket.watchable(), false) {
            return Err(io::Error::other("clones of this socket are in too many runtimes"));
        }
        sockets[index].push(wakers.clone());
        drop(sockets);
        Ok(Self { socket, wakers, reactor })
    }
}

impl<S: AsWatchable> Drop for Registration<S> {
    fn drop(&mut self) {
        let mut sockets = lock(&self.reactor.sockets);
        let registered = &mut sockets[self.socket.watchable().handle().0 as usize];
        registered.retain(|wakers| !Arc::ptr_eq(wakers, &self.wakers));
        if registered.is_empty() {
            self.reactor.waiter.unwatch(self.socket.watchable());
        }
    }
}
