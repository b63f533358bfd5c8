//! How many of a set's sockets are active, and so how long a spinning thread waits before it polls.
//!
//! Each poll takes the ready set's cache line from whoever marks it, and their next mark waits to get
//! it back. With many sockets active, a short pause costs each little, and lets several marks share that.

use std::time::Duration;

/// A request takes at least ten times this long, so the pause is a small part of the time to serve every socket once.
const PAUSE_PER_SOCKET: Duration = Duration::from_nanos(40);
const MIN_SOCKETS: u32 = 12;
const MAX_SOCKETS: u32 = 64;

#[derive(Default)]
pub(super) struct PollBackoff {
    /// How many events have been reported, wrapping.
    reports: u32,
    /// Moving average of how many events are reported between two events of the same socket, scaled by 16.
    scaled_gap: u32,
}

impl PollBackoff {
    /// Notes an event. `last` is the value of `reports` at the same socket's previous event, and is updated.
    #[inline]
    pub(super) fn note(&mut self, last: &mut u32) {
        self.reports = self.reports.wrapping_add(1);
        let gap = self.reports.wrapping_sub(std::mem::replace(last, self.reports));
        self.scaled_gap = self.scaled_gap - self.scaled_gap / 16 + gap.min(2 * MAX_SOCKETS);
    }

    pub(super) fn pause(&self) -> Duration {
        let sockets = self.scaled_gap / 16;
        if sockets < MIN_SOCKETS { Duration::ZERO } else { PAUSE_PER_SOCKET * sockets.min(MAX_SOCKETS) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_active_sockets_make_a_thread_pause() {
        let mut backoff = PollBackoff::default();
        let pauses = [50, 1000, 4].map(|sockets| {
            let mut lasts = vec![0; sockets];
            (0..5000).for_each(|turn| backoff.note(&mut lasts[turn % sockets]));
            backoff.pause().as_nanos()
        });
        assert_eq!(pauses, [2000, 2560, 0]);
    }
}
