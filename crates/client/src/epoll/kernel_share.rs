//! When a set polls its kernel half, and how much of the caller's array that may fill.

use std::time::Instant;

use crate::BUSY_KERNEL_GAP;

/// What a set remembers of the kernel's events.
#[derive(Default)]
pub struct KernelShare {
    /// When the kernel's set was last polled, if it was quiet then.
    quiet_at: Option<Instant>,
    activity_seen: u32,
    had_odd_place: bool,
}

impl KernelShare {
    /// Whether to poll the kernel now. `activity` counts the calling thread's system calls that may have made a
    /// descriptor ready, since a thread must always see what it has caused itself.
    #[inline]
    pub fn is_due(&mut self, now: Instant, activity: u32) -> bool {
        std::mem::replace(&mut self.activity_seen, activity) != activity
            || self.quiet_at.is_none_or(|then| now - then >= BUSY_KERNEL_GAP)
    }

    /// The kernel's half of `room` places, while both halves have events. They alternate at an odd place.
    #[inline]
    pub fn half_of(&mut self, room: usize) -> usize {
        self.had_odd_place = !self.had_odd_place;
        (room + usize::from(self.had_odd_place)) / 2
    }

    /// Notes how many events a poll of the kernel has given.
    #[inline]
    pub fn note_poll(&mut self, now: Instant, events: usize) {
        self.quiet_at = (events == 0).then_some(now);
    }
}
