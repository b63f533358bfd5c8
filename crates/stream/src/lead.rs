//! How far a thread has run ahead of the service.
//!
//! Windows alone do not bound it. When the device is the bottleneck, every connection's whole window would wait in memory.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

/// Enough to keep the service busy until the next reads have finished.
const MAX_BYTES: usize = 8 << 20;

/// What has waited this long stops counting, so that a device which is down does not stop the kernel's clients.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Lead<T> {
    /// The connections that may have bytes waiting, and when each was last given some.
    given: HashMap<T, Instant>,
    /// What was waiting at the last count, and all that has been given since.
    at_most: usize,
}

impl<T: Copy + Eq + Hash> Lead<T> {
    pub(crate) fn new() -> Self {
        Self { given: HashMap::new(), at_most: 0 }
    }

    pub(crate) fn add(&mut self, connection: T, len: usize, now: Instant) {
        self.given.insert(connection, now);
        self.at_most += len;
    }

    /// Whether more may be read. `queued` says how much of a connection's output waits for the service.
    pub(crate) fn is_short(&mut self, now: Instant, mut queued: impl FnMut(T) -> usize) -> bool {
        if self.at_most >= MAX_BYTES {
            self.at_most = 0;
            self.given.retain(|&connection, &mut then| {
                let waiting = if now - then < PATIENCE { queued(connection) } else { 0 };
                self.at_most += waiting;
                waiting != 0
            });
        }
        self.at_most < MAX_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_eight_mebibytes(now: Instant) -> Lead<u8> {
        let mut lead = Lead::new();
        (0..8).for_each(|connection| lead.add(connection, 1 << 20, now));
        lead
    }

    #[test]
    fn reading_stops_until_the_service_has_sent_some() {
        let now = Instant::now();
        let mut lead = with_eight_mebibytes(now);
        assert!(!lead.is_short(now, |_| 1 << 20));
        assert!(lead.is_short(now, |connection| if connection == 5 { 0 } else { 1 << 20 }));
        lead.add(5, 1 << 20, now);
        assert!(!lead.is_short(now, |_| 1 << 20));
    }

    #[test]
    fn a_service_that_sends_nothing_stops_it_only_for_a_while() {
        let now = Instant::now();
        assert!(with_eight_mebibytes(now).is_short(now + PATIENCE, |_| 1 << 20));
    }
}
