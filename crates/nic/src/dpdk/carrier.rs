//! Whether a port's link is up, as last seen.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// One thread updates it, and any may read it.
#[derive(Default)]
pub(super) struct LinkState {
    is_up: AtomicBool,
    times_up: AtomicU64,
}

impl LinkState {
    pub(super) fn set(&self, is_up: bool) {
        if is_up != self.is_up.load(Relaxed) {
            self.times_up.fetch_add(is_up.into(), Relaxed);
            self.is_up.store(is_up, Relaxed);
        }
    }

    /// How often the link has come up, if it is up.
    #[inline]
    pub(super) fn get(&self) -> Option<u64> {
        self.is_up.load(Relaxed).then(|| self.times_up.load(Relaxed))
    }
}
