//! Whether a port's link is up, as last seen.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// One thread updates it, and any may read it.
#[derive(Default)]
pub(super) struct LinkState {
    megabits: AtomicU32,
    times_up: AtomicU64,
}

impl LinkState {
    /// Notes the link's speed in Mbit/s, which is zero while it is down.
    pub(super) fn set(&self, megabits: u32) {
        if megabits != self.megabits() {
            self.times_up.fetch_add((self.megabits() == 0).into(), Relaxed);
            self.megabits.store(megabits, Relaxed);
        }
    }

    #[inline]
    pub(super) fn megabits(&self) -> u32 {
        self.megabits.load(Relaxed)
    }

    /// How often the link has come up, if it is up.
    #[inline]
    pub(super) fn get(&self) -> Option<u64> {
        (self.megabits() != 0).then(|| self.times_up.load(Relaxed))
    }
}
