//! The lock with which the threads and processes that hold one socket take turns.

use crate::ClientId;
use crate::sync::{AtomicU32, Ordering};

/// A lock that names its holder, so that the service can free it when that client dies.
///
/// What it guards changes by single stores, so a freed lock never exposes half an update. It is
/// held across a copy at most, never across a wait, and the service never waits for it.
#[derive(Default)]
#[repr(C)]
pub struct Lock(AtomicU32);

/// Holds a [`Lock`] until dropped.
pub struct LockGuard<'a>(&'a Lock);

impl Lock {
    /// Takes the lock for `client`, if it is free.
    #[inline]
    pub fn try_lock(&self, client: ClientId) -> Option<LockGuard<'_>> {
        let taken = self.0.compare_exchange(0, client.get(), Ordering::Acquire, Ordering::Relaxed);
        taken.is_ok().then(|| LockGuard(self))
    }

    pub(crate) fn is_held_by(&self, client: ClientId) -> bool {
        self.0.load(Ordering::Acquire) == client.get()
    }

    /// Frees the lock if the dead `client` held it.
    pub fn recover_from(&self, client: ClientId) {
        let _ = self.0.compare_exchange(client.get(), 0, Ordering::AcqRel, Ordering::Relaxed);
    }

    pub(crate) fn clear(&self) {
        self.0.store(0, Ordering::Release);
    }
}

impl Drop for LockGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.clear();
    }
}
