//! Which tasks each mark in a runtime's ready set is for. A [`Driver`] does the waking.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use tasio_client::{
    Audience, Errno, Listener, OwnedConnection, Session, Splice, Waiter, Watchable, hold_off_forks, lock,
};
use tasio_queues::{Change, Handle};
use tokio::runtime;

use super::driver::Driver;
use super::wakers::Wakers;
use crate::accelerated::Accelerated;

/// There is one for each runtime, session and audience, for as long as they have sockets in common. It is locked only
/// while forks are held off.
static REACTORS: Mutex<Vec<Weak<Reactor>>> = Mutex::new(Vec::new());

const KERNEL_EVENTS: EventFlags =
    EventFlags::IN.union(EventFlags::OUT).union(EventFlags::RDHUP).union(EventFlags::ET);

/// One handle on a socket.
struct Entry {
    wakers: Arc<Wakers>,
    /// For a splice: its connection, and that connection's count of switches. The entry can outlast the splice.
    splice: Option<(Arc<OwnedConnection>, u32)>,
}

impl Entry {
    fn with_splice(&self, work: impl FnOnce(&Splice)) {
        if let Some((connection, switches)) = &self.splice {
            connection.with_splice(|splice| (connection.switches() == *switches).then(|| work(splice)));
        }
    }

    /// Whether two entries under one handle are for the same socket.
    fn is_like(&self, other: &Self) -> bool {
        let name = |entry: &Self| {
            entry.splice.as_ref().map(|(connection, switches)| (Arc::as_ptr(connection), *switches))
        };
        name(self) == name(other)
    }
}

pub(super) struct Reactor {
    runtime: runtime::Id,
    audience: Audience,
    pub(super) waiter: Waiter,
    /// An epoll set of the splices' kernel sockets, which still bring their ends and any bytes that are given back.
    pub(super) kernel_sockets: OwnedFd,
    /// By handle. A socket has several if clones of it were given to the runtime.
    sockets: Mutex<Vec<Vec<Entry>>>,
    /// Whether the driver has gone, so that nobody will be woken again.
    stopped: AtomicBool,
}

impl Reactor {
    /// The current runtime's, which is started if need be.
    pub(super) fn current(session: &Arc<Session>, audience: Audience) -> io::Result<Arc<Self>> {
        let runtime = runtime::Handle::current();
        let no_fork = hold_off_forks();
        let mut reactors = lock(&REACTORS);
        let fits = |reactor: &Arc<Self>| {
            reactor.runtime == runtime.id()
                && Arc::ptr_eq(reactor.waiter.session(), session)
                && reactor.audience == audience
                && !reactor.is_stopped()
        };
        if let Some(reactor) = reactors.iter().filter_map(Weak::upgrade).find(fits) {
            return Ok(reactor);
        }
        let lack = || if session.is_alive() { Errno::MFILE } else { Errno::CONNRESET };
        let waiter = session.waiter(audience).ok_or_else(lack)?;
        let reactor = Arc::new(Self {
            runtime: runtime.id(),
            audience,
            waiter,
            kernel_sockets: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            sockets: Mutex::default(),
            stopped: false.into(),
        });
        let driver = Driver::new(reactor.clone())?;
        reactors.retain(|reactor| reactor.strong_count() != 0);
        reactors.push(Arc::downgrade(&reactor));
        drop((reactors, no_fork));
        runtime.spawn(driver);
        Ok(reactor)
    }

    #[inline]
    fn is_stopped(&self) -> bool {
        self.stopped.load(SeqCst)
    }

    /// Stops, if the driver is all that refers to it. It is true if it has stopped.
    pub(super) fn stop_if_unused(self: &Arc<Self>) -> bool {
        let _no_fork = hold_off_forks();
        let _nobody_is_finding_it = lock(&REACTORS);
        self.stopped.fetch_or(Arc::strong_count(self) == 1, SeqCst);
        self.is_stopped()
    }

    /// Stops, and takes the wakers of everyone who must now find that out.
    pub(super) fn stop(&self, woken: &mut Vec<Waker>) {
        self.stopped.store(true, SeqCst);
        for entry in lock(&self.sockets).iter().flatten() {
            entry.with_splice(Splice::give_back);
            entry.wakers.set_watched(false);
            entry.wakers.take(Change::all(), woken);
        }
    }

    /// Takes the marks, and the wakers that they are for.
    pub(super) fn collect(&self, woken: &mut Vec<Waker>) {
        let sockets = lock(&self.sockets);
        self.waiter.drain(|handle, change| {
            for entry in sockets.get(handle.0 as usize).into_iter().flatten() {
                // The peer may be asking for its bytes to be resent, also while no task waits.
                if change.contains(Change::WRITABLE) {
                    entry.with_splice(Splice::tend);
                }
                entry.wakers.take(change, woken);
            }
        });
    }

    /// Takes every waker.
    pub(super) fn collect_all(&self, woken: &mut Vec<Waker>) {
        for entry in lock(&self.sockets).iter().flatten() {
            entry.wakers.take(Change::all(), woken);
        }
    }

    /// Takes the events of the splices' kernel sockets, and the wakers that they are for.
    pub(super) fn collect_kernel_events(&self, woken: &mut Vec<Waker>) {
        const BATCH: usize = 64;
        let mut room = [MaybeUninit::uninit(); BATCH];
        while let Ok((events, _)) = epoll::wait(&self.kernel_sockets, &mut room, Some(&Timespec::default())) {
            let sockets = lock(&self.sockets);
            let indices = events.iter().filter_map(|event| usize::try_from(event.data.u64()).ok());
            for entry in indices.filter_map(|index| sockets.get(index)).flatten() {
                entry.with_splice(Splice::note_kernel_event);
                entry.wakers.take(Change::all(), woken);
            }
            if events.len() < BATCH {
                break;
            }
        }
    }

    /// Has changes to the socket wake the entry's wakers. It is false if the socket has too many watches.
    fn insert(&self, socket: Watchable<'_>, entry: Entry) -> bool {
        let index = socket.handle().0 as usize;
        let mut sockets = lock(&self.sockets);
        if sockets.len() <= index {
            sockets.resize_with(index + 1, Vec::new);
        }
        if !sockets[index].iter().any(|other| other.is_like(&entry)) && !self.waiter.watch(socket, false) {
            return false;
        }
        // A driver that stops after this finds the entry.
        entry.wakers.set_watched(!self.is_stopped());
        sockets[index].push(entry);
        true
    }

    /// Takes out the entry with these wakers, and gives it to `unwatch` if its socket has no other.
    fn remove(&self, handle: Handle, wakers: &Arc<Wakers>, unwatch: impl FnOnce(&Entry)) {
        let mut sockets = lock(&self.sockets);
        let entries = &mut sockets[handle.0 as usize];
        let Some(position) = entries.iter().position(|entry| Arc::ptr_eq(&entry.wakers, wakers)) else {
            return;
        };
        let entry = entries.swap_remove(position);
        if !entries.iter().any(|other| other.is_like(&entry)) {
            unwatch(&entry);
        }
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
    reactor: Arc<Reactor>,
}

impl<S: AsWatchable> Registration<S> {
    /// Registers with the current runtime.
    pub(super) fn new(socket: Arc<S>, wakers: Arc<Wakers>) -> io::Result<Self> {
        let reactor = Reactor::current(socket.watchable().session(), Audience::Trusted)?;
        if !reactor.insert(socket.watchable(), Entry { wakers: wakers.clone(), splice: None }) {
            return Err(io::Error::other("clones of this socket are in too many runtimes"));
        }
        Ok(Self { socket, wakers, reactor })
    }
}

impl<S: AsWatchable> Drop for Registration<S> {
    fn drop(&mut self) {
        let socket = self.socket.watchable();
        self.reactor.remove(socket.handle(), &self.wakers, |_| self.reactor.waiter.unwatch(socket));
    }
}

/// While this lasts, changes to a splice and events on its kernel socket wake the `wakers`.
pub(super) struct SpliceRegistration {
    connection: Arc<OwnedConnection>,
    handle: Handle,
    wakers: Arc<Wakers>,
    reactor: Arc<Reactor>,
}

impl SpliceRegistration {
    /// Registers the splice that `connection` has lent out with the current runtime, if that can be.
    pub(super) fn new(
        connection: &Arc<OwnedConnection>,
        splice: &Splice,
        wakers: &Arc<Wakers>,
    ) -> Option<Self> {
        let reactor = Reactor::current(splice.session(), splice.audience()).ok()?;
        let entry =
            Entry { wakers: wakers.clone(), splice: Some((connection.clone(), connection.switches())) };
        if !reactor.insert(Watchable::Splice(splice), entry) {
            return None;
        }
        let handle = splice.handle();
        let registration = Self { connection: connection.clone(), handle, wakers: wakers.clone(), reactor };
        let set = &registration.reactor.kernel_sockets;
        let data = EventData::new_u64(handle.0.into());
        let added = match epoll::add(set, splice.socket(), data, KERNEL_EVENTS) {
            // A clone has put it there, perhaps for an earlier splice.
            Err(Errno::EXIST) => epoll::modify(set, splice.socket(), data, KERNEL_EVENTS),
            added => added,
        };
        (added.is_ok() && !registration.reactor.is_stopped()).then_some(registration)
    }
}

impl Drop for SpliceRegistration {
    fn drop(&mut self) {
        let Self { connection, reactor, .. } = &*self;
        reactor.remove(self.handle, &self.wakers, |entry| {
            entry.with_splice(|splice| reactor.waiter.unwatch(Watchable::Splice(splice)));
            // A clone may be following a later splice, and can register one only under the lock that is held here.
            let switches = connection.switches();
            if switches.is_multiple_of(2) || entry.splice.as_ref().is_some_and(|&(_, own)| own == switches) {
                let _ = epoll::delete(&reactor.kernel_sockets, connection.socket());
            }
        });
    }
}
