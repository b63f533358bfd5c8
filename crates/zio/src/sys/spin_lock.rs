//! Locks for short, rare changes, which may be made in a signal handler or just after `fork`.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard};

use rustix::process::getpid;

use super::raw::{self, BlockedSignals};

pub(crate) struct SpinLock<T> {
    /// The id of the holder's process, or zero. A child thus finds the lock free, whoever held it in the parent.
    holder: AtomicI32,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only under the lock.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T: Copy> SpinLock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self { holder: AtomicI32::new(0), value: UnsafeCell::new(value) }
    }

    /// Runs `work` under the lock, with signals blocked. A process whose memory may be its parent's, as after
    /// `vfork`, works on a copy of the value.
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        if tasio_interpose::borrows_memory() {
            // SAFETY: the value is plain data. At worst one of the parent's threads is changing a part of it.
            return work(&mut unsafe { self.value.get().read_volatile() });
        }
        let _signals = BlockedSignals::new();
        let process = getpid().as_raw_nonzero().get();
        let mut attempt = 0;
        while self.holder.swap(process, Acquire) == process {
            raw::yield_cpu(attempt);
            attempt += 1;
        }
        // SAFETY: we hold the lock.
        let result = work(unsafe { &mut *self.value.get() });
        self.holder.store(0, Release);
        result
    }
}

/// Tries for a mutex without ever sleeping, since its holder may be a thread that a fork has left behind.
pub(crate) fn try_lock_briefly<T>(lock: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..100).find_map(|_| lock.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
}
