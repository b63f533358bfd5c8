//! How often a process may have a connection taken over on the device.
//!
//! A freeze and its thaw cost about half a millisecond, which takes hundreds of requests to repay, and nothing tells how
//! many a connection has left. This keeps that cost to an eighth of the time, and to a hundredth where connections end too soon.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A freeze and a thaw cost several times what a splice does, and each is a pause.
pub(crate) const MILLIS_OF_A_GOOD_FREEZE: u64 = 1000;

/// One more is allowed after each so many milliseconds, and so many can be saved up.
const GAP: u64 = 4;
const BURST: u64 = 512;

/// A connection that is closed within a second of its take-over counts as so many more.
const WASTED: u64 = 24;

/// A token bucket, kept as the time at which it will be full again.
pub(crate) struct FreezeBudget(AtomicU64);

pub(crate) static FREEZES: FreezeBudget = FreezeBudget(AtomicU64::new(0));

impl FreezeBudget {
    pub(crate) fn allows_one(&self, now: u64) -> bool {
        self.0.load(Relaxed) < now + BURST * GAP
    }

    pub(crate) fn spend(&self, now: u64) {
        self.0.fetch_max(now, Relaxed);
        self.0.fetch_add(GAP, Relaxed);
    }

    pub(crate) fn note_close(&self, frozen_at: u64, now: u64) {
        if now.saturating_sub(frozen_at) < MILLIS_OF_A_GOOD_FREEZE {
            self.0.fetch_max(now, Relaxed);
            self.0.fetch_add(WASTED * GAP, Relaxed);
            self.0.fetch_min(now + BURST * GAP + MILLIS_OF_A_GOOD_FREEZE, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_followed_by_a_steady_rate_and_a_rest_earns_one_more_burst() {
        let budget = FreezeBudget(AtomicU64::new(0));
        let spend_all =
            |now| (0..).take_while(|_| budget.allows_one(now)).inspect(|_| budget.spend(now)).count();
        assert_eq!([5000, 5000, 6000, 1_000_000].map(spend_all), [512, 0, 250, 512]);
        budget.note_close(2_000_000, 2_000_999);
        budget.note_close(2_000_000, 2_001_000);
        assert_eq!(spend_all(2_000_999), 512 - 24);
    }
}
