//! Using the index without the lock, and so without a system call.
//!
//! Blocking signals for the lock costs more than all the rest of an elided copy. So while the lock
//! is free, one thread at a time may read the index with its signals on. Such a read may never
//! end, since a signal handler can interrupt it and fault on a span. The lock's next holder therefore waits
//! only briefly. After that it carries on with a duplicate of the index, and leaves the old one to the
//! reader, which finds at its end that it was evicted and starts again under the lock.

use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr};

use super::index::Index;
use crate::sys::raw;

/// The index while it is open, with [`OCCUPIED`] added during a read, and otherwise null.
static OPEN_INDEX: AtomicPtr<Index> = AtomicPtr::new(ptr::null_mut());
const OCCUPIED: usize = 1;
/// The userfaultfd's number when the index was opened.
static DESCRIPTOR: AtomicI32 = AtomicI32::new(0);
/// How often the lock's holder yields to a reader before evicting it, which comes to about 2 ms.
const MAX_YIELDS: u32 = 70;

/// An index that can be opened to lockless readers. Its owner uses it only while it is closed.
pub(crate) struct SharedIndex(NonNull<Index>);

// SAFETY: it owns an `Index`, which is `Send`.
unsafe impl Send for SharedIndex {}

impl SharedIndex {
    pub(crate) fn new(index: Index) -> Self {
        Self(NonNull::from(Box::leak(Box::new(index))))
    }

    pub(crate) fn open(&mut self, userfault: RawFd) {
        DESCRIPTOR.store(userfault, Relaxed);
        OPEN_INDEX.store(self.0.as_ptr(), Release);
    }

    pub(crate) fn close(&mut self) {
        for yields in 0..MAX_YIELDS {
            if OPEN_INDEX.compare_exchange(self.0.as_ptr(), ptr::null_mut(), Acquire, Relaxed).is_ok() {
                return;
            }
            raw::yield_cpu(yields);
        }
        if OPEN_INDEX.swap(ptr::null_mut(), Acquire).addr() & OCCUPIED != 0 {
            std::mem::forget(std::mem::replace(self, Self::new(self.duplicate())));
        }
    }
}

impl Deref for SharedIndex {
    type Target = Index;

    fn deref(&self) -> &Index {
        // SAFETY: we own the box.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for SharedIndex {
    fn deref_mut(&mut self) -> &mut Index {
        // SAFETY: we own the box, and the index is closed.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for SharedIndex {
    fn drop(&mut self) {
        // SAFETY: we own the box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

pub(crate) enum Attempt<R> {
    Done(R),
    /// The lock is held, or another thread is reading.
    Closed,
    /// What the work changed may or may not have been kept. The lock's holder may still be reading both of
    /// these, so drop them only after taking the lock.
    Evicted(R, SharedIndex),
}

/// Runs `work` on the index and the userfaultfd's number, unless the index is closed.
#[inline]
pub(crate) fn attempt<R>(work: impl FnOnce(&Index, RawFd) -> R) -> Attempt<R> {
    let open = OPEN_INDEX.load(Relaxed);
    let occupied = open.map_addr(|address| address | OCCUPIED);
    let Some(index) = NonNull::new(open).filter(|_| open != occupied) else { return Attempt::Closed };
    if OPEN_INDEX.compare_exchange(open, occupied, Acquire, Relaxed).is_err() {
        return Attempt::Closed;
    }
    // SAFETY: an index with a reader is not changed or freed; it is given up to the reader.
    let result = work(unsafe { index.as_ref() }, DESCRIPTOR.load(Relaxed));
    match OPEN_INDEX.compare_exchange(occupied, open, Release, Relaxed) {
        Ok(_) => Attempt::Done(result),
        Err(_) => Attempt::Evicted(result, SharedIndex(index)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spans::Content;

    #[test]
    fn a_reader_that_does_not_leave_is_left_with_the_old_index() {
        let mut owned = SharedIndex::new(Index::default());
        owned.insert(0..10, Content::vacant(10).into(), 0);
        assert!(matches!(attempt(|_, _| ()), Attempt::Closed));
        owned.open(0);
        assert!(matches!(attempt(|index, _| index.bytes()), Attempt::Done(10)));
        let interrupted = attempt(|index, _| {
            assert!(matches!(attempt(|_, _| ()), Attempt::Closed));
            owned.close();
            owned.remove(&(0..4));
            index.bytes()
        });
        assert!(matches!(interrupted, Attempt::Evicted(10, _)));
        assert_eq!(owned.bytes(), 6);
    }
}
