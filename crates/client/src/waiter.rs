//! Waiting for many sockets at once, and waking those who do.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tasio_control::doorbell;
use tasio_queues::control::{Reply, Request};
use tasio_queues::{Change, Handle, ReadySet, Shared, WaiterId, Watch, Watchers};

use crate::ledger::NO_SOCKET;
use crate::{Kept, Session, lock};

/// Each foreign waiter that is woken directly costs a descriptor. The service wakes the rest.
const MAX_FOREIGN: usize = 96;

/// While the table is full, one miss in this many looks for waiters that have gone.
const MISSES_PER_SEARCH: u32 = 64;

/// How long a process that could not get a waiter goes without asking again.
const RETRY: Duration = Duration::from_millis(100);

/// The means of waking a waiter.
pub(crate) struct Ringer {
    set: Shared<ReadySet>,
    fd: Kept,
}

impl Ringer {
    /// Says whether the waiter was asleep.
    #[inline]
    fn mark(&self, handle: Handle, change: Change) -> bool {
        change.tokens(handle).for_each(|token| self.set.mark(token));
        let asleep = self.set.sleeper.claim_after_mark();
        if asleep {
            doorbell::ring(self.fd.as_fd());
        }
        asleep
    }
}

/// The first waiter that a connection woke. Mostly there is no other, and then no lock is needed.
pub(crate) type UsualRinger = OnceLock<(WaiterId, Arc<Ringer>)>;

struct Parts {
    id: WaiterId,
    ringer: Arc<Ringer>,
    bell: Kept,
}

/// A session's own waiters, and those of its spliced peers.
#[derive(Default)]
pub(crate) struct Waiters {
    known: RwLock<HashMap<WaiterId, Arc<Ringer>>>,
    /// The service frees a waiter only with its client, so they are reused.
    spare: Mutex<Vec<Parts>>,
    /// When a waiter last could not be had.
    failed_at: Mutex<Option<Instant>>,
    misses: Mutex<u32>,
    own: std::sync::atomic::AtomicUsize,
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
        let keeper = self.attachment.keeper;
        if self.is_confined()
            || !keeper.has_room()
            || lock(&self.waiters.failed_at).is_some_and(|then| then.elapsed() < RETRY)
        {
            return None;
        }
        let parts = self.fetch_waiter();
        *lock(&self.waiters.failed_at) = parts.is_none().then(Instant::now);
        parts
    }

    fn fetch_waiter(&self) -> Option<Parts> {
        let Ok((Reply::Waiter(id), [set, bell, fd])) = self.call(&Request::NewWaiter, &[]) else {
            return None;
        };
        let keeper = self.attachment.keeper;
        let assemble = || {
            let ringer =
                Arc::new(Ringer { set: Shared::open(set?.as_fd()).ok()?, fd: keeper.keep(fd?).ok()? });
            Some(Parts { id, ringer, bell: keeper.keep(bell?).ok()? })
        };
        let Some(parts) = assemble() else {
            let _ = self.call(&Request::DropWaiter(id), &[]);
            return None;
        };
        let ringer = parts.ringer.clone();
        self.waiters.known.write().unwrap_or_else(PoisonError::into_inner).insert(id, ringer);
        self.waiters.own.fetch_add(1, Relaxed);
        Some(parts)
    }

    /// Marks a watch on our connection `handle`, if that can be done from here, and says whether
    /// its waiter was asleep.
    #[inline]
    pub(crate) fn mark(
        &self,
        handle: Handle,
        usual: &UsualRinger,
        watch: Watch,
        change: Change,
    ) -> Option<bool> {
        if self.is_confined() {
            return None;
        }
        if let Some((_, ringer)) = usual.get().filter(|(waiter, _)| *waiter == watch.waiter) {
            return Some(ringer.mark(watch.handle, change));
        }
        let known =
            self.waiters.known.read().unwrap_or_else(PoisonError::into_inner).get(&watch.waiter).cloned();
        let ringer = known.or_else(|| self.learn_of(handle, watch.waiter))?;
        let was_asleep = ringer.mark(watch.handle, change);
        let _ = usual.set((watch.waiter, ringer));
        Some(was_asleep)
    }

    #[cold]
    fn learn_of(&self, handle: Handle, waiter: WaiterId) -> Option<Arc<Ringer>> {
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
        known().retain(|_, ringer| !ringer.set.is_retired() || Arc::strong_count(ringer) > 1);
        let answer = (!is_full() && self.attachment.keeper.has_room())
            .then(|| self.call(&Request::MapWaiter(handle, waiter), &[]))?;
        let Ok((_, [Some(set), Some(fd), _])) = answer else { return None };
        let ringer = Arc::new(Ringer {
            set: Shared::open(set.as_fd()).ok()?,
            fd: self.attachment.keeper.keep(fd).ok()?,
        });
        known().insert(waiter, ringer.clone());
        *misses = 0;
        Some(ringer)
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
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.parts().bell.as_fd()
    }

    /// Starts following a socket, unless too many waiters do already.
    #[must_use]
    pub fn watch(&self, watchers: Watchers<'_>, handle: Handle, exclusive: bool) -> bool {
        watchers.insert(Watch { waiter: self.parts().id, handle, exclusive })
    }

    /// Stops following a socket.
    pub fn unwatch(&self, watchers: Watchers<'_>, handle: Handle) {
        watchers.remove_if(|watch| (watch.waiter, watch.handle) == (self.parts().id, handle));
    }

    /// Whether anything has been marked.
    #[inline]
    pub fn has_news(&self) -> bool {
        !self.parts().ringer.set.is_empty()
    }

    /// Takes the marks. Each is a hint to look at a socket, and may be stale.
    #[inline]
    pub fn drain(&self, mut visit: impl FnMut(Handle, Change)) {
        self.parts().ringer.set.drain(self.session.handle_bound.load(Relaxed) * 2, |token| {
            let (handle, change) = Change::from_token(token);
            visit(handle, change);
        });
    }

    /// Asks to be rung at the next mark, and says whether there is none yet.
    #[must_use]
    pub fn announce_sleep(&self) -> bool {
        self.parts().ringer.set.sleeper.announce();
        !self.has_news()
    }

    /// Asks not to be rung.
    pub fn cancel_sleep(&self) {
        self.parts().ringer.set.sleeper.cancel();
    }

    /// Rouses the threads that spin or sleep on this waiter.
    pub fn rouse(&self) {
        self.parts().ringer.mark(NO_SOCKET, Change::READABLE);
    }

    /// Makes the bell readable.
    pub fn ring(&self) {
        doorbell::ring(self.parts().ringer.fd.as_fd());
    }

    /// Stops the bell from being readable.
    pub fn silence(&self) {
        doorbell::drain(self.bell());
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if self.session.is_alive() {
            lock(&self.session.waiters.spare).extend(self.parts.take());
        }
    }
}
