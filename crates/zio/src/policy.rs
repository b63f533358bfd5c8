//! What is worth eliding.
//!
//! There are two levels. [`AccessHistory`] remembers which memory the program touches, so that it gets real
//! copies. A [`Balance`] weighs all that elision saves against all that it costs, and when it shows a
//! loss zIO rests, for longer each time. Neither applies under the policy `always`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64};

use tasio_interpose::variable;

use crate::range::{Range, Ranges, intersection};
use crate::stats::{self, Counter};
use crate::sys::{pages, raw};

/// Larger copies and reads are left alone.
pub(crate) const MAX_COPY: usize = 64 << 20;
/// No more of a buffer than this is adopted for a socket, or put in an arena.
pub(crate) const MAX_MESSAGE: usize = 16 << 20;
/// The most spans. Each can add two to the 65,530 mappings that a process may have.
pub(crate) const MAX_SPANS: usize = 2048;
/// The most bytes in spans, which is the most that `fork` has to fill.
pub(crate) const MAX_ELIDED: usize = 256 << 20;
/// The most bytes in originals.
pub(crate) const MAX_HELD: usize = 128 << 20;
/// The most pieces in one span, which keeps a gather within `IOV_MAX`.
pub(crate) const MAX_PIECES: usize = 512;
/// Spans that go unused for this many milliseconds are filled.
pub(crate) const MAX_IDLE: u64 = 10_000;
/// A copy needs no lock if each buffer is one span, with fewer than this many bytes outside it at either end.
pub(crate) const MARGIN: usize = 12 << 10;
/// What one fault fills, and the unit in which touches are remembered.
pub(crate) const GRANULE: usize = 64 << 10;

static ALWAYS: AtomicBool = AtomicBool::new(false);
static SHARES_WITH_SOCKETS: AtomicBool = AtomicBool::new(false);

/// Whether the library does more in this process than pass calls on.
#[inline(always)]
pub(crate) fn is_active() -> bool {
    tasio_interpose::is_active(tasio_interpose::report::Section::Zio)
}

pub(crate) fn configure() {
    ALWAYS.store(variable(c"TASIO_ZIO_POLICY") == Some(c"always"), Relaxed);
    SHARES_WITH_SOCKETS.store(variable(c"TASIO_ZIO_SOCKETS") != Some(c"copy"), Relaxed);
}

/// Whether originals may lie in the memory of tasio's connections.
#[inline]
pub(crate) fn shares_with_sockets() -> bool {
    SHARES_WITH_SOCKETS.load(Relaxed)
}

pub(crate) fn always() -> bool {
    ALWAYS.load(Relaxed)
}

/// The smallest copy that is looked at.
pub(crate) fn threshold() -> usize {
    if always() { 16 << 10 } else { 64 << 10 }
}

/// The fewest bytes that are made absent at once.
pub(crate) fn min_span() -> usize {
    threshold() / 2
}

/// Something that elision made the process do, or spared it. Sizes are in bytes.
#[derive(Clone, Copy)]
pub(crate) enum Cost {
    /// A trip through the lock.
    Step,
    /// A read of the index without the lock.
    LocklessRead,
    /// A cheap system call, such as `fstat`.
    SystemCall,
    /// Going through the pieces of some content.
    Pieces(usize),
    /// Starting the handler, and in time ending it.
    Start,
    /// A trip to the handler and back.
    Wakeup,
    /// A copy that the program did not ask for.
    Copy(usize),
    /// A copy that it asked for, of which some was skipped, perhaps for the price of a snapshot.
    Elision { skipped: usize, snapshot: usize },
    /// The further saving when the skipped copy was to or from a connection, whose memory is seldom in cache.
    ColdCopy(usize),
    /// Mapping an arena, and in time unmapping it.
    Mapping,
    /// Making pages absent. Those that were absent already are spared their first fault.
    Drop { resident: usize, absent: usize },
    /// Giving absent pages memory, the program's or a new original's.
    Fill(usize),
}

impl Cost {
    /// Prices from a virtual machine, where page tables are dear; only their ratios matter. Timing
    /// each step instead would count every preemption as a loss.
    fn nanoseconds(self) -> i64 {
        let per_page = |bytes: usize, price: i64| (bytes as u64).cast_signed() * price / 4096;
        // Small buffers are copied from cache to cache.
        let copy = |bytes| per_page(bytes, if bytes < 768 << 10 { 70 } else { 160 });
        match self {
            Self::Step => 1_500,
            Self::LocklessRead => 500,
            Self::SystemCall => 400,
            Self::Pieces(count) => 100 * (count as u64).cast_signed(),
            Self::Start => 200_000,
            Self::Wakeup => 12_000,
            Self::Copy(bytes) => copy(bytes),
            Self::Elision { skipped, snapshot } => copy(snapshot) - copy(skipped),
            Self::ColdCopy(bytes) => -per_page(bytes, 90),
            Self::Mapping => 20_000,
            Self::Drop { resident, absent } => 28_000 + per_page(resident, 400) - per_page(absent, 800),
            Self::Fill(bytes) => 5_000 + per_page(bytes, 900),
        }
    }
}

/// Savings less costs since the last rest, in nanoseconds.
struct Balance {
    net: AtomicI64,
    /// How far below zero the balance may go.
    allowance: AtomicI64,
    /// Copies of input still to be made for real before the first is elided.
    warm_up: AtomicU32,
    resting_until: AtomicU64,
    /// Rests since elision last paid well.
    rests: AtomicU32,
}

impl Balance {
    /// A program that makes only a few large copies never gets a thread.
    const WARM_UP: u32 = 8;
    const MIN_ALLOWANCE: i64 = 3_000_000;
    /// The cap on the balance, so that old savings do not hide new losses for long.
    const MAX_SAVED: i64 = 50_000_000;

    const fn new() -> Self {
        Self {
            net: AtomicI64::new(0),
            allowance: AtomicI64::new(Self::MIN_ALLOWANCE),
            warm_up: AtomicU32::new(Self::WARM_UP),
            resting_until: AtomicU64::new(0),
            rests: AtomicU32::new(0),
        }
    }

    fn admits(&self, len: usize, now: u64) -> bool {
        if now < self.resting_until.load(Relaxed)
            || self.warm_up.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
        {
            return false;
        }
        // The allowance must cover making spans of a chain of such buffers, before any of them has saved anything.
        let enough = Cost::Copy(96 * len).nanoseconds();
        if enough > self.allowance.load(Relaxed) {
            self.allowance.store(enough, Relaxed);
        }
        true
    }

    fn charge(&self, cost: Cost) {
        self.net.fetch_sub(cost.nanoseconds(), Relaxed);
    }

    fn is_overdrawn(&self) -> bool {
        if self.net.load(Relaxed) > Self::MAX_SAVED {
            self.net.store(Self::MAX_SAVED, Relaxed);
            self.rests.store(0, Relaxed);
        }
        self.net.load(Relaxed) < -self.allowance.load(Relaxed)
    }

    /// Rests for 50 times what was lost, and for twice as long each time, up to 1,600 times.
    fn rest(&self, now: u64) {
        let lost = self.net.swap(0, Relaxed).unsigned_abs();
        let factor = 50 << self.rests.fetch_add(1, Relaxed).min(5);
        self.resting_until.store(now + lost * factor / 1_000_000, Relaxed);
        self.allowance.store(Self::MIN_ALLOWANCE, Relaxed);
    }
}

static BALANCE: Balance = Balance::new();

/// Whether to try eliding a copy of `len` bytes of input now.
pub(crate) fn admits(len: usize) -> bool {
    always() || BALANCE.admits(len, raw::now())
}

pub(crate) fn charge(cost: Cost) {
    BALANCE.charge(cost);
}

/// Whether elision has been a loss. If so the caller fills every span, then calls [`rest`].
pub(crate) fn is_losing() -> bool {
    !always() && BALANCE.is_overdrawn()
}

pub(crate) fn rest(now: u64) {
    stats::add(Counter::Backoffs, 1);
    BALANCE.rest(now);
}

/// Starts a child afresh.
pub(crate) fn reset() {
    BALANCE.net.store(0, Relaxed);
    BALANCE.warm_up.store(Balance::WARM_UP, Relaxed);
}

/// What has been seen of one granule of the program's memory.
#[derive(Clone, Copy, Default)]
struct Granule {
    number: usize,
    /// It gets real copies until this time, in milliseconds.
    backed_off_until: u64,
    back_offs: u8,
    /// Snapshots that started here.
    snapshots: u8,
}

/// A direct-mapped cache of [`Granule`]s, by address.
pub(crate) struct AccessHistory(Box<[Granule]>);

impl AccessHistory {
    pub(crate) fn new() -> Self {
        Self(vec![Granule::default(); 4096].into())
    }

    fn granule(&mut self, number: usize) -> &mut Granule {
        let granule = &mut self.0[number % self.0.len()];
        if granule.number != number {
            *granule = Granule { number, ..Granule::default() };
        }
        granule
    }

    /// Notes that `range` was needed after all, or cannot be elided: it is left alone for a second,
    /// and for twice as long each time, up to a minute.
    pub(crate) fn back_off(&mut self, range: &Range, now: u64) {
        for number in (range.start / GRANULE..range.end.div_ceil(GRANULE)).filter(|_| !always()) {
            let granule = self.granule(number);
            granule.backed_off_until = now + (1000 << granule.back_offs);
            granule.back_offs = (granule.back_offs + 1).min(6);
            granule.snapshots = 0;
        }
    }

    /// Adds to `runs` the stretches of whole pages in `range` that are worth making absent.
    pub(crate) fn choose(&mut self, range: &Range, now: u64, runs: &mut Ranges) {
        let pages = pages::within(range);
        let shortest = min_span();
        if pages.len() < shortest {
            return;
        }
        let mut start = pages.start;
        for number in pages.start / GRANULE..pages.end.div_ceil(GRANULE) {
            if now < self.granule(number).backed_off_until {
                let avoided = intersection(&(number * GRANULE..(number + 1) * GRANULE), &pages);
                runs.extend(Some(start..avoided.start).filter(|run| run.len() >= shortest));
                start = avoided.end;
            }
        }
        runs.extend(Some(start..pages.end).filter(|run| run.len() >= shortest));
    }

    /// Notes a snapshot of `pages`, and returns true if there have been enough to adopt them instead.
    pub(crate) fn is_copied_often(&mut self, pages: &Range) -> bool {
        let granule = self.granule(pages.start / GRANULE);
        granule.snapshots = (granule.snapshots + 1) % 4;
        always() || granule.snapshots == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE: usize = 512 << 10;

    /// Loses until the balance rests, and returns for how long it does.
    fn lose(balance: &Balance, now: u64) -> u64 {
        while !balance.is_overdrawn() {
            balance.charge(Cost::Fill(MESSAGE));
        }
        balance.rest(now);
        balance.resting_until.load(Relaxed) - now
    }

    #[test]
    fn the_first_few_copies_are_real() {
        let balance = Balance::new();
        assert_eq!((0..100).position(|_| balance.admits(MESSAGE, 0)), Some(8));
    }

    #[test]
    fn a_loss_brings_a_rest_and_then_another_try() {
        let balance = Balance::new();
        balance.warm_up.store(0, Relaxed);
        let rest = lose(&balance, 1000);
        assert!(!balance.admits(MESSAGE, 1000 + rest - 1));
        assert!(balance.admits(MESSAGE, 1000 + rest));
    }

    #[test]
    fn rests_lengthen_until_elision_pays() {
        let balance = Balance::new();
        let (first, second) = (lose(&balance, 0), lose(&balance, 0));
        assert!(second >= 2 * first);
        balance.charge(Cost::Elision { skipped: 10_000 * MESSAGE, snapshot: 0 });
        assert!(lose(&balance, 0) < second);
    }

    #[test]
    fn a_touched_granule_is_left_out_for_a_while() {
        let (mut history, buffer) = (AccessHistory::new(), GRANULE..9 * GRANULE);
        history.back_off(&(3 * GRANULE + 5..3 * GRANULE + 6), 0);
        let mut chosen = |now| {
            let mut runs = Ranges::new();
            history.choose(&buffer, now, &mut runs);
            runs.to_vec()
        };
        assert_eq!(chosen(999), [GRANULE..3 * GRANULE, 4 * GRANULE..9 * GRANULE]);
        assert_eq!(chosen(1000), std::slice::from_ref(&buffer));
    }
}
