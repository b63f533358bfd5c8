//! Waiting for many sockets at once, and waking those who do.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::time::Instant;

use foldhash::HashMap;
use tasio_control::doorbell;
use tasio_queues::control::{Audience, Reply, Request};
use tasio_queues::{Change, Handle, ReadySet, Shared, WaiterId, Watch};

use crate::attachment::RETRY;
use crate::handles::NO_SOCKET;
use crate::session::{Answer, BRIEF_WAIT, LONG_WAIT};
use crate::{KeptFd, Session, Watchable, lock};

/// Each waiter of a spliced peer costs a descriptor and a mapping. A connection that needs one more is given back.
const MAX_FOREIGN: usize = 4096;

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
    /// This process has no way to it.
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

/// The first few waiters that a connection has woken. Mostly there are no others, and then no lock is needed.
#[derive(Default)]
pub(crate) struct CachedNotifiers([OnceLock<(WaiterId, Arc<Notifier>)>; 4]);

impl CachedNotifiers {
    /// Starts loading what a mark for the latest will write.
    #[inline]
    pub(crate) fn prefetch(&self) {
        if let Some((_, notifier)) = self.0.iter().map_while(OnceLock::get).last() {
            notifier.set.prefetch_to_mark();
        }
    }

    #[inline]
    fn get(&self, waiter: WaiterId) -> Option<&Notifier> {
        self.0.iter().map_while(OnceLock::get).find(|(id, _)| *id == waiter).map(|(_, notifier)| &**notifier)
    }

    fn add(&self, waiter: WaiterId, notifier: Arc<Notifier>) {
        if let Some(cell) = self.0.iter().find(|cell| cell.get().is_none()) {
            let _ = cell.set((waiter, notifier));
        }
    }

    /// Drops them in a forked child. A thread that it lacks may have been filling a cell, and dropping that would panic.
    pub(crate) fn abandon(self) {
        self.0.into_iter().filter(|cell| cell.get().is_none()).for_each(std::mem::forget);
    }
}

struct Parts {
    id: WaiterId,
    audience: Audience,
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
}

/// A ready set and its doorbell.
pub struct Waiter {
    session: Arc<Session>,
    parts: Option<Parts>,
    is_broken: AtomicBool,
    /// How often it has asked to be rung since its doorbell was drained.
    announcements: AtomicU32,
}

impl Session {
    /// A waiter for this audience that follows no socket yet. One that is spare outlasts the service.
    pub fn waiter(self: &Arc<Self>, audience: Audience) -> Option<Waiter> {
        if self.is_abandoned() || self.shuns(audience) {
            return None;
        }
        let take_spare = || {
            let mut spare = lock(&self.waiters.spare);
            spare.iter().rposition(|parts| parts.audience == audience).map(|index| spare.swap_remove(index))
        };
        let mut parts = take_spare();
        // Another thread may take the new one.
        while parts.is_none() && self.fetch_waiter(audience) {
            parts = take_spare();
        }
        Some(Waiter {
            session: self.clone(),
            parts: Some(parts?),
            is_broken: false.into(),
            // Its last user may have left rings in the doorbell.
            announcements: doorbell::RINGS_PER_DRAIN.into(),
        })
    }

    /// Asks the service for a spare waiter. It is true if one has come.
    fn fetch_waiter(&self, audience: Audience) -> bool {
        let has_failed = lock(&self.waiters.failed_at).is_some_and(|then| then.elapsed() < RETRY);
        if has_failed || self.is_sandboxed() || !self.attachment.adapter.has_room() || self.is_overdue() {
            return false;
        }
        let has_come = Arc::new(AtomicBool::new(false));
        let flag = has_come.clone();
        let sequel = move |session: &Arc<Self>, answer| {
            flag.store(session.add_waiter(audience, answer).is_some(), Relaxed)
        };
        if self.ask(&Request::NewWaiter(audience), &[], sequel).is_ok() {
            // The sockets that the service carries cannot go back to the kernel, and so are worth a longer wait.
            self.collect_answers(if self.terms().has_listeners() { LONG_WAIT } else { BRIEF_WAIT });
        }
        *lock(&self.waiters.failed_at) = (!has_come.load(Relaxed)).then(Instant::now);
        has_come.load(Relaxed)
    }

    fn add_waiter(&self, audience: Audience, answer: Answer) -> Option<()> {
        let Ok((Reply::Waiter(id), [set, doorbell, fd, ..])) = answer else { return None };
        let assemble = || {
            let notifier = self.open_notifier(set?, fd?)?;
            Some(Parts { id, audience, notifier, doorbell: self.attachment.adapter.keep(doorbell?).ok()? })
        };
        let Some(parts) = assemble() else {
            let _ = self.attachment.send(&Request::DropWaiter(id), &[]);
            return None;
        };
        self.waiters.known.write().unwrap_or_else(PoisonError::into_inner).insert(id, parts.notifier.clone());
        lock(&self.waiters.spare).push(parts);
        Some(())
    }

    fn open_notifier(&self, set: OwnedFd, fd: OwnedFd) -> Option<Arc<Notifier>> {
        let set = Shared::open(set.as_fd()).ok()?;
        Some(Arc::new(Notifier { set, fd: self.attachment.adapter.keep(fd).ok()? }))
    }

    /// Whether these peers have misused a doorbell, or have kept the process waiting too often.
    pub(crate) fn shuns(&self, audience: Audience) -> bool {
        self.strangers.shuns(audience)
    }

    /// Marks a watch. If it is on the peer of a spliced socket, that socket's `cookie` gives the right to its waiter.
    #[inline]
    pub(crate) fn mark(
        &self,
        cookie: Option<u64>,
        cached: &CachedNotifiers,
        watch: Watch,
        change: Change,
    ) -> Marked {
        if self.is_sandboxed() {
            return Marked::Unreachable;
        }
        if let Some(notifier) = cached.get(watch.waiter) {
            return notifier.mark(watch.handle, change);
        }
        let known = self.known_notifier(watch.waiter);
        let Some(notifier) = known.or_else(|| self.map_foreign_waiter(cookie?, watch.waiter)) else {
            return Marked::Unreachable;
        };
        let marked = notifier.mark(watch.handle, change);
        cached.add(watch.waiter, notifier);
        marked
    }

    fn known_notifier(&self, waiter: WaiterId) -> Option<Arc<Notifier>> {
        // A forked child may find the table locked for good.
        let known = if self.is_abandoned() {
            self.waiters.known.try_read().ok()?
        } else {
            self.waiters.known.read().ok()?
        };
        known.get(&waiter).cloned()
    }

    #[cold]
    fn map_foreign_waiter(&self, cookie: u64, waiter: WaiterId) -> Option<Arc<Notifier>> {
        if self.is_overdue() {
            return None;
        }
        let mut known = self.waiters.known.write().ok()?;
        // One that a connection still keeps holds its descriptor, and so still counts.
        known.retain(|_, notifier| !notifier.set.is_retired() || Arc::strong_count(notifier) > 1);
        let has_room = known.len() < MAX_FOREIGN && self.attachment.adapter.has_room();
        drop(known);
        let sequel = move |session: &Arc<Self>, answer: Answer| {
            if let Ok((_, [Some(set), Some(fd), ..])) = answer
                && let Some(notifier) = session.open_notifier(set, fd)
            {
                session
                    .waiters
                    .known
                    .write()
                    .unwrap_or_else(PoisonError::into_inner)
                    .insert(waiter, notifier);
            }
        };
        has_room.then(|| self.ask(&Request::MapWaiter(cookie, waiter), &[], sequel))?.ok()?;
        self.collect_answers(BRIEF_WAIT);
        self.known_notifier(waiter)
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

    /// Whether it can follow this socket.
    #[inline]
    pub fn suits(&self, socket: Watchable<'_>) -> bool {
        Arc::ptr_eq(&self.session, socket.session()) && self.parts().audience == socket.audience()
    }

    /// Whether a peer has misused its doorbell, which must not be polled again.
    pub fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed)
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
        self.announcements.fetch_add(1, Relaxed);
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

    /// Keeps an edge-triggered doorbell from filling up, after which it would not ring.
    pub(crate) fn silence_if_due(&self) {
        if self.announcements.load(Relaxed) >= doorbell::RINGS_PER_DRAIN {
            self.silence();
        }
    }

    /// Stops the doorbell from being readable.
    pub fn silence(&self) {
        self.announcements.store(0, Relaxed);
        let audience = self.parts().audience;
        if audience == Audience::Trusted {
            doorbell::drain(self.doorbell());
        } else if doorbell::drain_untrusted(self.doorbell()).is_err() && !self.is_broken.swap(true, Relaxed) {
            self.session.strangers.ban(audience);
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if self.is_broken() {
            // Closing the doorbell could block.
            std::mem::forget(self.parts.take());
        } else if !self.session.is_abandoned() {
            lock(&self.session.waiters.spare).extend(self.parts.take());
        }
    }
}
