//! Waiting for many sockets at once, and waking those who do.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::time::Instant;

use foldhash::HashMap;
use tasio_control::doorbell;
use tasio_queues::control::{Reply, Request};
use tasio_queues::{Change, Handle, ReadySet, Shared, WaiterId, Watch};

use crate::attachment::RETRY;
use crate::handles::NO_SOCKET;
use crate::{KeptFd, Session, lock};

/// Each foreign waiter that is woken directly costs a descriptor. The service wakes the rest.
const MAX_FOREIGN: usize = 96;

/// While the table is full, one miss in this many looks for waiters that have gone.
const MISSES_PER_SEARCH: u32 = 64;

/// The means of waking a waiter.
pub(crate) struct Notifier {
    set: Shared<ReadySet>,
    fd: KeptFd,
}

/// What came of marking a waiter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Marked {
    /// It was asleep, and has been rung.
    Woken,
    Awake,
    /// This process has no way to it, so the service must mark it.
    Unreachable,
}

impl Notifier {
    #[inline]
    fn mark(&self, handle: Handle, change: Change) -> Marked {
        change.tokens(handle).for_each(|token| self.set.mark(token));
        if !self.set.sleeper.claim_after_mark() {
            return Marked::Awake;
        }
        doorbell::ring(self.fd.as_fd());
        Marked::Woken
    }
}

/// The first waiter that a connection woke. Mostly there is no other, and then no lock is needed.
pub(crate) type CachedNotifier = OnceLock<(WaiterId, Arc<Notifier>)>;

struct Parts {
    id: WaiterId,
    notifier: Arc<Notifier>,
    doorbell: KeptFd,
}

/// A session's own waiters, and those of its spliced peers.
#[derive(Default)]
pub(crate) struct Waiters {
    known: RwLock<HashMap<WaiterId, Arc<Notifier>>>,
    /// The service frees a waiter only with its client, so they are reused.
    spare: Mutex<Vec<Parts>>,
    /// When a waiter last could not be had.
    failed_at: Mutex<Option<Instant>>,
    misses: Mutex<u32>,
    own: AtomicUsize,
}

/// A ready set and its doorbell.
pub struct Waiter {
    session: Arc<Session>,
    parts: Option<Parts>,
}

impl Session {
    /// A waiter that follows no socket yet.
    pub fn waiter(self: &Arc<Self>) -> Option<Waiter> {
        let spare = self.is_alive().then(|| lock(&self.waiters.spare).pop())?;
        let parts = spare.or_else(|| self.new_waiter())?;
        Some(Waiter { session: self.clone(), parts: Some(parts) })
    }

    fn new_waiter(&self) -> Option<Parts> {
        let adapter = self.attachment.adapter;
        if self.is_sandboxed()
            || !adapter.has_room()
            || lock(&self.waiters.failed_at).is_some_and(|then| then.elapsed() < RETRY)
        {
            return None;
        }
        let parts = self.fetch_waiter();
        *lock(&self.waiters.failed_at) = parts.is_none().then(Instant::now);
        parts
    }

    fn fetch_waiter(&self) -> Option<Parts> {
        let answer = self.call(&Request::NewWaiter, &[]);
        let Ok((Reply::Waiter(id), [set, doorbell, fd])) = answer else { return None };
        let assemble = || {
            let notifier = self.open_notifier(set?, fd?)?;
            Some(Parts { id, notifier, doorbell: self.attachment.adapter.keep(doorbell?).ok()? })
        };
        let Some(parts) = assemble() else {
            let _ = self.call(&Request::DropWaiter(id), &[]);
            return None;
        };
        let notifier = parts.notifier.clone();
        self.waiters.known.write().unwrap_or_else(PoisonError::into_inner).insert(id, notifier);
        self.waiters.own.fetch_add(1, Relaxed);
        Some(parts)
    }

    fn open_notifier(&self, set: OwnedFd, fd: OwnedFd) -> Option<Arc<Notifier>> {
        let set = Shared::open(set.as_fd()).ok()?;
        Some(Arc::new(Notifier { set, fd: self.attachment.adapter.keep(fd).ok()? }))
    }

    /// Marks a watch on our connection `handle`.
    #[inline]
    pub(crate) fn mark(
        &self,
        handle: Handle,
        cached: &CachedNotifier,
        watch: Watch,
        change: Change,
    ) -> Marked {
        if self.is_sandboxed() {
            return Marked::Unreachable;
        }
        if let Some((_, notifier)) = cached.get().filter(|(waiter, _)| *waiter == watch.waiter) {
            return notifier.mark(watch.handle, change);
        }
        let known =
            self.waiters.known.read().unwrap_or_else(PoisonError::into_inner).get(&watch.waiter).cloned();
        let Some(notifier) = known.or_else(|| self.map_foreign_waiter(handle, watch.waiter)) else {
            return Marked::Unreachable;
        };
        let marked = notifier.mark(watch.handle, change);
        let _ = cached.set((watch.waiter, notifier));
        marked
    }

    #[cold]
    fn map_foreign_waiter(&self, handle: Handle, waiter: WaiterId) -> Option<Arc<Notifier>> {
        let known = || self.waiters.known.write().unwrap_or_else(PoisonError::into_inner);
        let is_full = || known().len() >= MAX_FOREIGN + self.waiters.own.load(Relaxed);
        // Searches, and tries after a failure, are spaced out: the service is always there to fall back on.
        let mut misses = lock(&self.waiters.misses);
        if *misses != 0 {
            *misses -= 1;
            return None;
        }
        *misses = MISSES_PER_SEARCH;
        // One that a connection still keeps holds its descriptor, and so still counts.
        known().retain(|_, notifier| !notifier.set.is_retired() || Arc::strong_count(notifier) > 1);
        let answer = (!is_full() && self.attachment.adapter.has_room())
            .then(|| self.call(&Request::MapWaiter(handle, waiter), &[]))?;
        let (_, [set, fd, _]) = answer.ok()?;
        let notifier = self.open_notifier(set?, fd?)?;
        known().insert(waiter, notifier.clone());
        *misses = 0;
        Some(notifier)
    }
}

impl Waiter {
    #[inline]
    fn parts(&self) -> &Parts {
        self.parts.as_ref().expect("the parts go only when the waiter is dropped")
    }

    /// The session that it belongs to.
    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.session
    }

    /// The descriptor that becomes readable when the waiter is rung.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.parts().doorbell.as_fd()
    }

    pub(crate) fn id(&self) -> WaiterId {
        self.parts().id
    }

    /// Whether anything has been marked.
    #[inline]
    pub fn has_marks(&self) -> bool {
        !self.parts().notifier.set.is_empty()
    }

    /// Takes the marks. Each is a hint to look at a socket, and may be stale.
    #[inline]
    pub fn drain(&self, mut visit: impl FnMut(Handle, Change)) {
        self.parts().notifier.set.drain(self.session.handle_bound.load(Relaxed) * 2, |token| {
            let (handle, change) = Change::from_token(token);
            visit(handle, change);
        });
    }

    /// Asks to be rung at the next mark. It is false if there is a mark already.
    #[must_use]
    pub fn announce_sleep(&self) -> bool {
        self.parts().notifier.set.sleeper.announce();
        !self.has_marks()
    }

    /// Asks not to be rung.
    pub fn cancel_sleep(&self) {
        self.parts().notifier.set.sleeper.cancel();
    }

    /// Wakes the threads that spin or sleep on this waiter.
    pub fn wake(&self) {
        self.parts().notifier.mark(NO_SOCKET, Change::READABLE);
    }

    /// Makes the doorbell readable.
    pub fn ring(&self) {
        doorbell::ring(self.parts().notifier.fd.as_fd());
    }

    /// Stops the doorbell from being readable.
    pub fn silence(&self) {
        doorbell::drain(self.doorbell());
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if self.session.is_alive() {
            lock(&self.session.waiters.spare).extend(self.parts.take());
        }
    }
}
