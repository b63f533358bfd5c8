//! Whether the program has other threads.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

unsafe extern "C" {
    /// Not zero while libc has only ever had one thread. The handler does not count in it.
    safe static __libc_single_threaded: AtomicU8;
}

static HAS_UNCOUNTED: AtomicBool = AtomicBool::new(false);

/// Notes a thread made by `clone`.
pub(crate) fn note_uncounted() {
    HAS_UNCOUNTED.store(true, Relaxed);
}

#[inline]
pub(crate) fn is_alone() -> bool {
    __libc_single_threaded.load(Relaxed) != 0 && !HAS_UNCOUNTED.load(Relaxed)
}
