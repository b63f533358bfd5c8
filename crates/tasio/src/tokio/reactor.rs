//! Which tasks each mark in a runtime's ready set is for. A [`Driver`] does the waking.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use tasio_client::{Errno, Listener, Session, Waiter, lock};
use tasio_queues::{Change, Handle, Watchers};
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
        let (runtime, mut reactors) = (runtime::Handle::current(), lock(&REACTORS));
        let fits = |reactor: &Arc<Self>| {
            reactor.runtime == runtime.id()
                && Arc::ptr_eq(reactor.waiter.session(), session)
                && !reactor.is_stopped()
        };
        if let Some(reactor) = reactors.iter().filter_map(Weak::upgrade).find(fits) {
            return Ok(reactor);
        }
        let waiter = session
            .waiter()
            .ok_or_else(|| if session.is_alive() { Errno::MFILE } else { Errno::CONNRESET })?;
        let (sockets, stopped) = Default::default();
        let reactor = Arc::new(Self { runtime: runtime.id(), waiter, sockets, stopped });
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

    /// Stops, if the driver is all that refers to it, and says whether it has.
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
            sockets
                .get(handle.0 as usize)
                .into_iter()
                .flatten()
                .for_each(|wakers| wakers.take(change, woken));
        });
    }
}

/// A socket that a ready set can follow.
pub(super) trait Source {
    fn session(&self) -> &Arc<Session>;
    fn handle(&self) -> Handle;
    /// Its table of watches, unless that is no longer this process's to write.
    fn watchers(&self) -> Option<Watchers<'_>>;
}

impl Source for Accelerated {
    fn session(&self) -> &Arc<Session> {
        self.connection.session()
    }

    fn handle(&self) -> Handle {
        self.connection.handle()
    }

    fn watchers(&self) -> Option<Watchers<'_>> {
        (!self.connection.is_lost()).then(|| self.connection.endpoint().watchers())
    }
}

impl Source for Listener {
    fn session(&self) -> &Arc<Session> {
        self.session()
    }

    fn handle(&self) -> Handle {
        self.handle()
    }

    fn watchers(&self) -> Option<Watchers<'_>> {
        self.session().is_alive().then(|| self.accept_queue().watchers())
    }
}

/// While this lasts, changes to the socket wake its `wakers`.
pub(super) struct Registration<S: Source> {
    pub(super) socket: Arc<S>,
    pub(super) wakers: Arc<Wakers>,
    pub(super) reactor: Arc<Reactor>,
}

impl<S: Source> Registration<S> {
    /// Registers with the current runtime.
    pub(super) fn new(socket: Arc<S>, wakers: Arc<Wakers>) -> io::Result<Self> {
        let (reactor, handle) = (Reactor::current(socket.session())?, socket.handle());
        let (mut sockets, index) = (lock(&reactor.sockets), handle.0 as usize);
        if sockets.len() <= index {
            sockets.resize_with(index + 1, Vec::new);
        }
        let watch = || socket.watchers().is_none_or(|watchers| reactor.waiter.watch(watchers, handle, false));
        if sockets[index].is_empty() && !watch() {
            return Err(io::Error::other("clones of this socket are in too many runtimes"));
        }
        sockets[index].push(wakers.clone());
        drop(sockets);
        Ok(Self { socket, wakers, reactor })
    }
}

impl<S: Source> Drop for Registration<S> {
    fn drop(&mut self) {
        let (handle, mut sockets) = (self.socket.handle(), lock(&self.reactor.sockets));
        let registered = &mut sockets[handle.0 as usize];
        registered.retain(|wakers| !Arc::ptr_eq(wakers, &self.wakers));
        if let Some(watchers) = self.socket.watchers().filter(|_| registered.is_empty()) {
            self.reactor.waiter.unwatch(watchers, handle);
        }
    }
}
