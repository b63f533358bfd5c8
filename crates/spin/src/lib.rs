//! When to spin for work and when to sleep.
//!
//! Waking a sleeper costs 8 to 18 µs, and a spin costs the CPU that it burns. So a thread spins
//! only while its waits have been short, and yields as it spins: if the thread that it waits for
//! shares its CPU, that is the quickest way to let it run.

use std::time::{Duration, Instant};

use rustix::thread::sched_yield;

use tasio_queues::CpuHandoff;

/// The longest spin.
const BUDGET: Duration = Duration::from_micros(120);

/// How often a thread that has its CPU to itself checks that it still does.
const YIELD_GAP: Duration = Duration::from_micros(4);

/// A yield has run another thread if it takes twice as long as the quickest, within these bounds.
/// One that runs none takes from 0.3 to 1.4 µs, depending on the kernel's mitigations.
const EMPTY_YIELD: [Duration; 2] = [Duration::from_nanos(1200), Duration::from_nanos(3000)];

/// A yield that takes longer than this has lost a whole time slice to a busy thread. A sleeper
/// would have been let in at once, so spinning stops for a while, doubled each time that it recurs.
const LOST_SLICE: Duration = Duration::from_micros(1500);
const MAX_BAN: Duration = Duration::from_millis(500);

const MAX_CREDIT: u8 = 8;

/// What one thread has learnt about its waits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spinner {
    /// Short waits earn it, and long ones use it up twice as fast.
    credit: u8,
    shares_cpu: bool,
    quickest_yield: Option<Duration>,
    /// When the thread began its present batch of work, if its owner keeps that.
    pub began_batch: Option<Instant>,
    /// When spinning may resume, and for how long it was stopped.
    ban: Option<(Instant, Duration)>,
}

/// One wait.
#[derive(Clone, Copy, Debug)]
pub struct Spin {
    began: Instant,
    yielded: Instant,
    /// Time spent in yields that ran other threads, which a sleep would not have saved.
    lent: Duration,
    /// When the clock was last read.
    pub now: Instant,
}

impl Spin {
    /// Starts a wait.
    pub fn new(now: Instant) -> Self {
        Self { began: now, yielded: now, lent: Duration::ZERO, now }
    }

    /// How long the wait has lasted.
    pub fn waited(&self) -> Duration {
        self.now - self.began
    }

    fn spent(&self) -> Duration {
        self.waited().saturating_sub(self.lent)
    }
}

impl Spinner {
    /// Lets a moment pass, or says that it is time to sleep. A client gives its context's `handoff`.
    #[inline]
    pub fn spin_once(&mut self, spin: &mut Spin, handoff: Option<&CpuHandoff>) -> bool {
        if !self.may_spin(spin) {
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
    fn may_spin(&self, spin: &Spin) -> bool {
        self.credit != 0 && spin.spent() <= BUDGET && self.ban.is_none_or(|(until, _)| spin.now >= until)
    }

    /// Says that this thread has just woken another, which may be waiting for this CPU.
    #[inline]
    pub fn expect_to_share_cpu(&mut self) {
        self.shares_cpu = true;
    }

    /// Lets the service run now if it shares this CPU, unless yields have been losing whole time slices.
    pub fn give_way(&mut self, now: Instant, handoff: &CpuHandoff) {
        if handoff.is_service_here() && self.ban.is_none_or(|(until, _)| now >= until) {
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
        spin.now = Instant::now();
        spin.yielded = spin.now;
        let took = spin.now - before;
        self.note_yield(took);
        // Two idle threads on one CPU lend it to each other, and must still both come to sleep.
        spin.lent += took.saturating_sub(4 * YIELD_GAP);
        if took > LOST_SLICE {
            let recurring = self.ban.filter(|&(until, length)| before - until < length.min(4 * took));
            let length = recurring.map_or(took, |(_, length)| (2 * length).min(MAX_BAN));
            self.ban = Some((spin.now + length, length));
        }
    }

    fn note_yield(&mut self, took: Duration) {
        let quickest = self.quickest_yield.map_or(took, |quickest| quickest.min(took));
        self.quickest_yield = Some(quickest);
        self.shares_cpu = took > (2 * quickest).clamp(EMPTY_YIELD[0], EMPTY_YIELD[1]);
    }

    /// Learns from a wait that has ended at `now`, by spinning or by sleeping.
    #[inline]
    pub fn finish(&mut self, spin: Spin, now: Instant) {
        let short = Spin { now, ..spin }.spent() <= BUDGET;
        self.credit = if short { (self.credit + 1).min(MAX_CREDIT) } else { self.credit.saturating_sub(2) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spins_after(waits: &[Duration]) -> bool {
        let mut spinner = Spinner::default();
        let now = Instant::now();
        waits.iter().for_each(|&wait| spinner.finish(Spin::new(now), now + wait));
        spinner.spin_once(&mut Spin::new(now), None)
    }

    #[test]
    fn a_shared_cpu_is_told_from_an_empty_yield_however_slow_system_calls_are() {
        let is_shared = |yields: [u64; 3]| {
            let mut spinner = Spinner::default();
            yields.map(|nanos| {
                spinner.note_yield(Duration::from_nanos(nanos));
                spinner.shares_cpu()
            })
        };
        assert_eq!(is_shared([300, 1800, 900]), [false, true, false]);
        assert_eq!(is_shared([5000, 1300, 1800]), [true, false, false]);
    }

    #[test]
    fn a_thread_spins_only_while_its_waits_are_short() {
        let short = BUDGET / 2;
        let long = BUDGET * 2;
        assert!(!spins_after(&[]));
        assert!(spins_after(&[long, short]));
        assert!(spins_after(&[short, short, short, long]));
        assert!(!spins_after(&[[short; 100].as_slice(), &[long; 4]].concat()));
    }
}
