//! One thread's account of what its spins have cost and saved.
//!
//! A spin that ends in work earns the price of the wake-up that it saved, and every spin pays for the CPU time that it
//! took. A thread spins only while it is in credit. It yields as it spins, which lets any thread that needs the CPU have
//! it, and is the quickest way to an answer if the thread that it waits for is among them.

use std::time::{Duration, Instant};

use rustix::thread::sched_yield;
use tasio_queues::CpuHandoff;

use crate::WaitPolicy;
use crate::quota::{self, Verdict};

/// What a sleep costs in all: the system calls on both sides, two context switches, and waking an idle CPU.
const WAKE_UP: Duration = Duration::from_micros(20);

/// The longest spin. It outlasts a peer's wake-up and its reply, or two threads that both slept could never start again.
const MAX_SPIN: Duration = Duration::from_micros(50);

/// A thread that is out of credit must try again some time, so sleeps earn a little. One that a spin would have been
/// long enough to save earns more. The less that they earn, the less is wasted where spins never pay.
const SHORT_SLEEP_EARNS: Duration = Duration::from_micros(5);
const LONG_SLEEP_EARNS: Duration = Duration::from_micros(1);

/// Enough for a few spins in vain, so that one slow reply does not end a run of quick ones.
const MAX_CREDIT: Duration = MAX_SPIN.saturating_mul(4);

/// How long a thread spins between two yields, and about what a yield costs it.
const YIELD_GAP: Duration = Duration::from_micros(1);

/// A yield has run another thread if it takes twice as long as the quickest, within these bounds.
/// One that runs none takes from 0.3 to 1.4 µs, depending on the kernel's mitigations.
const EMPTY_YIELD: [Duration; 2] = [Duration::from_nanos(1200), Duration::from_nanos(3000)];

/// A yield that takes longer than this has lost a whole time slice to a busy thread. A sleeper
/// would have been let in at once, so spinning stops for a while. That doubles if the next is lost within so many slices' time.
const LOST_SLICE: Duration = Duration::from_micros(1500);
const RECURS_WITHIN: u32 = 8;
const MAX_BAN: Duration = Duration::from_millis(500);

/// What one thread has learnt about its waits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spinner {
    credit: Duration,
    shares_cpu: bool,
    quickest_yield: Option<Duration>,
    /// When spinning may resume, and for how long it was stopped.
    ban: Option<(Instant, Duration)>,
    quota: Option<Verdict>,
}

/// One wait.
#[derive(Clone, Copy, Debug)]
pub struct Spin {
    began: Instant,
    yielded: Instant,
    /// Time spent in yields that ran other threads, which a sleep would not have saved.
    lent: Duration,
    /// What the spin had cost when it was given up, if it has been.
    wasted: Option<Duration>,
    /// When the clock was last read.
    pub now: Instant,
}

impl Spin {
    /// Starts a wait.
    pub fn new(now: Instant) -> Self {
        Self { began: now, yielded: now, lent: Duration::ZERO, wasted: None, now }
    }

    /// How long the wait has lasted.
    pub fn waited(&self) -> Duration {
        self.now - self.began
    }

    /// How much of that was not lent to other threads.
    pub fn spent(&self) -> Duration {
        self.waited().saturating_sub(self.lent)
    }
}

impl Spinner {
    /// Lets a moment pass, or says that it is time to sleep. A client gives its context's `handoff`.
    #[inline]
    pub fn spin_once(&mut self, spin: &mut Spin, handoff: Option<&CpuHandoff>) -> bool {
        if !self.may_spin(spin) {
            spin.wasted = spin.wasted.or(Some(spin.spent()));
            handoff.inspect(|handoff| _ = handoff.wake_service());
            return false;
        }
        if self.shares_cpu || spin.now - spin.yielded >= YIELD_GAP {
            self.hand_over(spin, handoff.map(|handoff| (handoff, false)));
        } else {
            std::hint::spin_loop();
            spin.now = Instant::now();
        }
        true
    }

    #[inline]
    fn may_spin(&mut self, spin: &Spin) -> bool {
        match WaitPolicy::current() {
            WaitPolicy::Auto => {
                self.credit >= MAX_SPIN
                    && spin.wasted.is_none()
                    && spin.spent() < MAX_SPIN
                    && !self.is_banned(spin.now)
                    && self.is_within_quota(spin.now)
            }
            WaitPolicy::Poll => true,
            WaitPolicy::Sleep => false,
        }
    }

    #[inline]
    fn is_banned(&self, now: Instant) -> bool {
        self.ban.is_some_and(|(until, _)| now < until)
    }

    #[inline]
    fn is_within_quota(&mut self, now: Instant) -> bool {
        self.quota.take_if(|verdict| now >= verdict.until);
        self.quota.get_or_insert_with(|| quota::verdict(now)).may_spin
    }

    /// Says that this thread has just woken another, which may be waiting for this CPU.
    #[inline]
    pub fn expect_to_share_cpu(&mut self) {
        self.shares_cpu = true;
    }

    /// Lets the service run now if it shares this CPU, unless yields have been losing whole time slices.
    pub fn give_way(&mut self, now: Instant, handoff: &CpuHandoff) {
        if handoff.is_service_here() && !self.is_banned(now) {
            self.hand_over(&mut Spin::new(now), Some((handoff, true)));
        } else {
            handoff.wake_service();
        }
    }

    /// Whether another thread seems to share this CPU.
    #[inline]
    pub fn shares_cpu(&self) -> bool {
        self.shares_cpu
    }

    /// Whether the last step was a yield that ran no other thread.
    #[inline]
    pub fn yielded_in_vain(&self, spin: &Spin) -> bool {
        !self.shares_cpu && spin.yielded == spin.now
    }

    fn hand_over(&mut self, spin: &mut Spin, handoff: Option<(&CpuHandoff, bool)>) {
        let before = Instant::now();
        match handoff {
            // A thread that wakes mostly takes the CPU at once, and if not, the next step yields to it.
            Some((handoff, is_busy)) => handoff.while_yielding(is_busy, || {
                if !handoff.wake_service() {
                    sched_yield();
                }
            }),
            None => sched_yield(),
        }
        self.note_yield(spin, before, Instant::now());
    }

    fn note_yield(&mut self, spin: &mut Spin, before: Instant, now: Instant) {
        let took = now - before;
        spin.now = now;
        spin.yielded = now;
        let quickest = self.quickest_yield.map_or(took, |quickest| quickest.min(took));
        self.quickest_yield = Some(quickest);
        self.shares_cpu = took > (2 * quickest).clamp(EMPTY_YIELD[0], EMPTY_YIELD[1]);
        // Two idle threads on one CPU lend it to each other, and must still both come to sleep.
        spin.lent += took.saturating_sub(YIELD_GAP);
        if took > LOST_SLICE {
            let recurring = self.ban.filter(|&(until, _)| before - until < RECURS_WITHIN * took);
            let length = recurring.map_or(took, |(_, length)| (2 * length).min(MAX_BAN));
            self.ban = Some((now + length, length));
        }
    }

    /// Settles the account of a wait that has ended at `now`, by spinning or by sleeping.
    #[inline]
    pub fn finish(&mut self, spin: Spin, now: Instant) {
        let spent = Spin { now, ..spin }.spent();
        let (earned, paid) = match spin.wasted {
            None => (WAKE_UP, spent),
            Some(wasted) if spent < MAX_SPIN => (SHORT_SLEEP_EARNS, wasted),
            Some(wasted) => (LONG_SLEEP_EARNS, wasted),
        };
        self.credit = (self.credit + earned).saturating_sub(paid).min(MAX_CREDIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    /// A thread on a virtual clock, with no quota.
    struct Thread {
        spinner: Spinner,
        now: Instant,
    }

    impl Thread {
        fn new() -> Self {
            let now = Instant::now();
            let quota = Some(Verdict { may_spin: true, until: now + Duration::from_secs(3600) });
            Self { spinner: Spinner { quota, ..Spinner::default() }, now }
        }

        /// Waits for work that comes after this many microseconds, with yields that take `each_yield`. Gives how many
        /// times it yielded, and whether it slept.
        fn wait(&mut self, micros: u32, each_yield: Duration) -> (u32, bool) {
            let mut spin = Spin::new(self.now);
            let end = self.now + micros * MICROSECOND;
            let mut yields = 0;
            while spin.now < end && self.spinner.may_spin(&spin) {
                let before = spin.now;
                self.spinner.note_yield(&mut spin, before, before + each_yield);
                yields += 1;
            }
            let sleeps = spin.now < end;
            if sleeps {
                assert!(!self.spinner.spin_once(&mut spin, None));
            }
            self.now = end.max(spin.now);
            self.spinner.finish(spin, self.now);
            (yields, sleeps)
        }

        /// The mean microseconds spun for each of 1,000 waits that follow this pattern, and how many of them slept.
        fn run_alone(&mut self, pattern: &[u32]) -> (u32, usize) {
            let waits = pattern.iter().cycle().take(1000).map(|&micros| self.wait(micros, MICROSECOND));
            let waits = Vec::from_iter(waits);
            (waits.iter().map(|wait| wait.0).sum::<u32>() / 1000, waits.iter().filter(|wait| wait.1).count())
        }
    }

    #[test]
    fn waits_that_are_cheaper_than_a_wake_up_are_spun_whatever_came_before() {
        let mut thread = Thread::new();
        thread.run_alone(&[5000]);
        assert!(thread.run_alone(&[10]).1 < 20);
        assert_eq!(thread.run_alone(&[5, 5, 5, 40]).1, 0);
    }

    #[test]
    fn waits_that_cost_more_than_a_wake_up_waste_little() {
        for pattern in [&[5000][..], &[100], &[60, 200, 30]] {
            let mut thread = Thread::new();
            thread.run_alone(&[1]);
            let (spun, _) = thread.run_alone(pattern);
            assert!(spun <= 5, "{spun} µs for each of {pattern:?}");
        }
    }

    #[test]
    fn time_that_other_threads_used_is_not_charged() {
        let mut thread = Thread::new();
        thread.run_alone(&[1]);
        assert!((0..1000).all(|_| thread.wait(300, 30 * MICROSECOND) == (10, false)));
    }

    #[test]
    fn a_thread_that_loses_whole_time_slices_soon_stops_yielding() {
        let mut thread = Thread::new();
        thread.run_alone(&[1]);
        let yields: u32 = (0..100_000).map(|_| thread.wait(10, 2 * LOST_SLICE).0).sum();
        assert!(yields < 12, "{yields}");
    }

    #[test]
    fn a_shared_cpu_is_told_from_an_empty_yield_however_slow_system_calls_are() {
        let is_shared = |yields: [u64; 3]| {
            let Thread { mut spinner, now } = Thread::new();
            yields.map(|nanos| {
                spinner.note_yield(&mut Spin::new(now), now, now + Duration::from_nanos(nanos));
                spinner.shares_cpu()
            })
        };
        assert_eq!(is_shared([300, 1800, 900]), [false, true, false]);
        assert_eq!(is_shared([5000, 1300, 1800]), [true, false, false]);
    }
}
