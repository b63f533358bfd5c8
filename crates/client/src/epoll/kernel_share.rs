//! When a set polls its kernel half, and how much of the caller's array that may fill.

use std::time::Instant;

use crate::BUSY_KERNEL_GAP;

/// Keeping the order between the two halves costs three system calls for each wait. A set that has been busy with
/// accelerated sockets alone for this many stops paying that.
const ORDERED_ROUNDS: u32 = 32;

/// What a set remembers of the kernel's events.
#[derive(Default)]
pub struct KernelShare {
    /// When the kernel's set was last polled, if it was quiet then.
    quiet_at: Option<Instant>,
    activity_seen: u32,
    had_odd_place: bool,
    /// How many waits in a row have given accelerated events alone, with no idle time.
    busy_rounds: u32,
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
        if events != 0 {
            self.busy_rounds = 0;
        }
    }

    /// Notes a wait that is about to return.
    #[inline]
    pub fn note_round(&mut self, was_idle: bool) {
        self.busy_rounds = if was_idle { 0 } else { self.busy_rounds.saturating_add(1) };
    }

    #[inline]
    pub(super) fn is_light(&self) -> bool {
        self.busy_rounds < ORDERED_ROUNDS
    }
}
