//! The lock on one side of a stream, for the threads of the process that holds the connection and for the service.

use crate::ClientId;
use crate::sync::{AtomicU32, Ordering};

/// The lock's value while it is out of use, because several processes hold the connection.
const BYPASSED: u32 = u32::MAX - 1;

/// A bypassed lock's value while a [`BypassGuard`] exists.
const BYPASS_GUARDED: u32 = u32::MAX - 2;

/// A lock that names its holder, so that the service can free it when that client dies.
///
/// What it guards changes by single stores, so a freed lock never exposes half an update. It is
/// held across a copy at most, never across a wait, and the service never waits for it.
#[derive(Default)]
#[repr(C)]
pub struct Lock(AtomicU32);

/// Holds a [`Lock`] until dropped.
pub struct LockGuard<'a>(&'a Lock);

/// The exclusive right to bring a bypassed [`Lock`] back into use. It does not block readers or writers.
pub(crate) struct BypassGuard<'a>(&'a Lock);

impl Lock {
    /// Takes the lock for `client`, if it is free.
    #[inline]
    pub fn try_lock(&self, client: ClientId) -> Option<LockGuard<'_>> {
        let taken = self.0.compare_exchange(0, client.get(), Ordering::Acquire, Ordering::Relaxed);
        taken.is_ok().then(|| LockGuard(self))
    }

    /// Whether the stream is being used without this lock, which nobody can then take.
    #[inline]
    pub fn is_bypassed(&self) -> bool {
        matches!(self.0.load(Ordering::Acquire), BYPASSED | BYPASS_GUARDED)
    }

    /// Keeps others from restoring the lock, if it is bypassed and nobody else is doing so.
    pub(crate) fn try_guard_bypass(&self) -> Option<BypassGuard<'_>> {
        let taken = self.0.compare_exchange(BYPASSED, BYPASS_GUARDED, Ordering::Acquire, Ordering::Relaxed);
        taken.is_ok().then(|| BypassGuard(self))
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

impl LockGuard<'_> {
    /// Gives up the lock, and takes it out of use.
    pub fn bypass(self) {
        std::mem::ManuallyDrop::new(self).0.0.store(BYPASSED, Ordering::Release);
    }
}

impl Drop for LockGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.clear();
    }
}

impl BypassGuard<'_> {
    /// Brings the lock back into use.
    pub(crate) fn restore(self) {
        std::mem::ManuallyDrop::new(self).0.clear();
    }
}

impl Drop for BypassGuard<'_> {
    fn drop(&mut self) {
        self.0.0.store(BYPASSED, Ordering::Release);
    }
}
