//! How many of a set's sockets are active, and so how often a spinning thread should look.
//!
//! Each look takes the ready set's cache line from whoever marks it, and their next mark waits to get
//! it back. With many sockets active, a short pause costs each little, and lets several marks share that.

use std::time::Duration;

/// A request takes ten times this at least, so the pause is a small part of a lap of the sockets.
const PAUSE_PER_SOCKET: Duration = Duration::from_nanos(40);
const MIN_SOCKETS: u32 = 12;
const MAX_SOCKETS: u32 = 64;

#[derive(Default)]
pub(super) struct Crowd {
    /// How many events have been reported, wrapping.
    reports: u32,
    /// Sixteen times the recent mean of the number between two of one socket's.
    sixteen_laps: u32,
}

impl Crowd {
    /// Notes an event of the socket whose previous one was the `last`.
    #[inline]
    pub(super) fn note(&mut self, last: &mut u32) {
        self.reports = self.reports.wrapping_add(1);
        let lap = self.reports.wrapping_sub(std::mem::replace(last, self.reports));
        self.sixteen_laps = self.sixteen_laps - self.sixteen_laps / 16 + lap.min(2 * MAX_SOCKETS);
    }

    pub(super) fn pause(&self) -> Duration {
        let sockets = self.sixteen_laps / 16;
        if sockets < MIN_SOCKETS { Duration::ZERO } else { PAUSE_PER_SOCKET * sockets.min(MAX_SOCKETS) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_active_sockets_make_a_thread_pause() {
        let mut crowd = Crowd::default();
        let pauses = [50, 1000, 4].map(|sockets| {
            let mut lasts = vec![0; sockets];
            (0..5000).for_each(|turn| crowd.note(&mut lasts[turn % sockets]));
            crowd.pause().as_nanos()
        });
        assert_eq!(pauses, [2000, 2560, 0]);
    }
}
