//! When a connection is worth taking over.
//!
//! A take-over costs what a hundred calls or more save, and nothing tells how many a connection has left. So a process
//! takes them over early for as long as that pays on the whole. Once it has not, each must first be busy for so long
//! that the cost is small beside what it has taken already.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// After this many calls, a take-over adds less than a tenth to a connection's cost, even if that ends at once.
const CALLS_OF_A_LONG_CONNECTION: u64 = 2048;

/// A budget is a debt in microseconds, which time pays off. Take-overs stop at the first of these, and losses stop
/// counting at the sum of both.
const TOLERATED_DEBT: u64 = 2_048_000;
const LONGEST_PAUSE: u64 = 1_000_000;

/// A call that a take-over lacked to repay its cost adds a hundred times its own time to the debt, so that losses take a
/// hundredth of the time. Each call beyond takes as much away.
const DEBT_PER_CALL: u64 = 250;

/// One kind of take-over, and how this process has fared with it.
pub(crate) struct Budget {
    /// How many calls a connection makes before it is offered.
    pub(crate) calls_before: u64,
    calls_to_repay: u64,
    /// What each one adds to the debt as it begins.
    deposit: u64,
    /// When the debt will have been paid, in microseconds of the coarse clock.
    paid_at: AtomicU64,
}

pub(crate) static SPLICES: Budget = Budget::new(48, 120, 0);

/// A freeze and its thaw cost half a millisecond. So they come as late as the promise of a take-over within 100 exchanges
/// allows, and take an eighth of the time at most.
pub(crate) static FREEZES: Budget = Budget::new(170, 330, 4000);

impl Budget {
    const fn new(calls_before: u64, calls_to_repay: u64, deposit: u64) -> Self {
        Self { calls_before, calls_to_repay, deposit, paid_at: AtomicU64::new(0) }
    }

    /// Whether a connection that has made so many calls may be offered now.
    pub(crate) fn allows(&self, calls: u64, now_millis: u64) -> bool {
        let debt = self.paid_at.load(Relaxed).saturating_sub(1000 * now_millis);
        debt < TOLERATED_DEBT || calls >= CALLS_OF_A_LONG_CONNECTION && debt <= TOLERATED_DEBT + LONGEST_PAUSE
    }

    /// Counts a take-over that is about to begin.
    pub(crate) fn spend(&self, now_millis: u64) {
        self.paid_at.fetch_max(1000 * now_millis, Relaxed);
        self.paid_at.fetch_add(self.deposit, Relaxed);
    }

    /// Counts the close of an offered connection that has had so many calls in all. It does not matter whether its peer
    /// joined, or two processes in debt would each refuse the other's offers, and so keep each other there.
    pub(crate) fn settle(&self, calls: u64, now_millis: u64) {
        let now = 1000 * now_millis;
        let _ = self.paid_at.fetch_update(Relaxed, Relaxed, |paid_at| {
            let owed = paid_at.max(now) + self.calls_to_repay * DEBT_PER_CALL;
            let earned = calls.saturating_sub(self.calls_before).saturating_mul(DEBT_PER_CALL);
            Some(owed.saturating_sub(earned).min(now + TOLERATED_DEBT + LONGEST_PAUSE))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Opens a connection each millisecond for ten seconds, whose numbers of calls follow this pattern. Gives how many
    /// were taken over early.
    fn run(budget: &Budget, pattern: &[u64]) -> usize {
        let connections = (5000..15_000).zip(pattern.iter().cycle());
        let early = connections.filter(|&(now, _)| budget.allows(budget.calls_before, now));
        early.inspect(|&(now, calls)| budget.settle(*calls, now)).count()
    }

    #[test]
    fn take_overs_that_never_pay_become_rare_and_long_connections_still_get_theirs() {
        let budget = Budget::new(48, 120, 0);
        assert!((300..500).contains(&run(&budget, &[50])));
        (0..1000).for_each(|_| budget.settle(0, 15_000));
        assert!(!budget.allows(100, 15_000) && budget.allows(CALLS_OF_A_LONG_CONNECTION, 15_000));
        assert!(budget.allows(100, 16_001));
    }

    #[test]
    fn those_that_pay_make_up_for_those_that_do_not() {
        assert_eq!(run(&Budget::new(48, 120, 0), &[50, 50, 50, 1000]), 10_000);
    }

    #[test]
    fn a_burst_of_freezes_is_followed_by_a_steady_rate_and_a_rest_earns_one_more_burst() {
        let budget = Budget::new(170, 330, 4000);
        let spend_all =
            |now| (0..).take_while(|_| budget.allows(170, now)).inspect(|_| budget.spend(now)).count();
        assert_eq!([5000, 5000, 6000, 1_000_000].map(spend_all), [512, 0, 250, 512]);
    }
}
