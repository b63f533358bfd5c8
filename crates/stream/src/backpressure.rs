//! Backpressure: a bound on the bytes that a thread has read and the service has yet to send.
//!
//! Windows alone do not bound it. When the device is the bottleneck, every connection's whole window would wait in memory.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

/// Enough to keep the service busy until the next reads have finished.
const MAX_BYTES: usize = 8 << 20;

/// Bytes that have waited this long stop counting, so that a device which is down does not stall the kernel's clients.
const MAX_WAIT: Duration = Duration::from_secs(1);

/// While reading is stopped, the bytes are counted this often. Their fall raises no event.
pub(crate) const RECOUNT_GAP: Duration = Duration::from_millis(1);

pub(crate) struct Backpressure<T> {
    /// The connections that may have bytes waiting, and when each was last given some.
    given: HashMap<T, Instant>,
    /// An upper bound on the waiting bytes: those at the last count, plus all that have been added since.
    at_most: usize,
    /// When they were last counted, if there were too many then.
    stopped_at: Option<Instant>,
}

impl<T: Copy + Eq + Hash> Backpressure<T> {
    pub(crate) fn new() -> Self {
        Self { given: HashMap::new(), at_most: 0, stopped_at: None }
    }

    pub(crate) fn add(&mut self, connection: T, len: usize, now: Instant) {
        self.given.insert(connection, now);
        self.at_most += len;
    }

    /// Whether more may be read. `queued` says how much of a connection's output waits for the service.
    pub(crate) fn allows_read(&mut self, now: Instant, mut queued: impl FnMut(T) -> usize) -> bool {
        if self.at_most >= MAX_BYTES && self.stopped_at.is_none_or(|then| now - then >= RECOUNT_GAP) {
            self.at_most = 0;
            self.given.retain(|&connection, &mut then| {
                let waiting = if now - then < MAX_WAIT { queued(connection) } else { 0 };
                self.at_most += waiting;
                waiting != 0
            });
            self.stopped_at = (self.at_most >= MAX_BYTES).then_some(now);
        }
        !self.is_on()
    }

    /// Whether reading has been stopped.
    pub(crate) fn is_on(&self) -> bool {
        self.stopped_at.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_eight_mebibytes(now: Instant) -> Backpressure<u8> {
        let mut backpressure = Backpressure::new();
        for connection in 0..8 {
            backpressure.add(connection, 1 << 20, now);
        }
        backpressure
    }

    #[test]
    fn reading_stops_until_the_service_has_sent_some() {
        let now = Instant::now();
        let mut backpressure = with_eight_mebibytes(now);
        assert!(!backpressure.allows_read(now, |_| 1 << 20));
        let now = now + RECOUNT_GAP;
        assert!(backpressure.allows_read(now, |connection| if connection == 5 { 0 } else { 1 << 20 }));
        backpressure.add(5, 1 << 20, now);
        assert!(!backpressure.allows_read(now, |_| 1 << 20));
    }

    #[test]
    fn a_service_that_sends_nothing_stops_it_only_for_a_while() {
        let now = Instant::now();
        assert!(with_eight_mebibytes(now).allows_read(now + MAX_WAIT, |_| 1 << 20));
    }
}
