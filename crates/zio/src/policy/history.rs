//! Which memory the program touches, so that it gets real copies, and which it keeps copying from.
//!
//! The table has no lock. A race loses at most one note, and none of them decides what a byte is.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use super::{GRANULE, always, min_span};
use crate::range::{Range, Ranges, gaps, intersection};
use crate::sys::pages;

/// A source is adopted at every copy of it whose number is a multiple of this.
const COPIES_TO_ADOPT: u8 = 4;

/// What has been seen of one granule of the program's memory.
struct Granule {
    number: AtomicUsize,
    /// It gets real copies until this time, in milliseconds.
    backed_off_until: AtomicU64,
    back_offs: AtomicU8,
    /// Copies that started here.
    copies: AtomicU8,
}

tasio_interpose::sparse! {
    /// A direct-mapped cache, by address.
    static GRANULES: [Granule; 4096] = [const { Granule::new() }; 4096];
}

impl Granule {
    const fn new() -> Self {
        Self {
            number: AtomicUsize::new(0),
            backed_off_until: AtomicU64::new(0),
            back_offs: AtomicU8::new(0),
            copies: AtomicU8::new(0),
        }
    }

    fn is_backed_off(number: usize, now: u64) -> bool {
        let granule = &GRANULES[number % GRANULES.len()];
        granule.number.load(Relaxed) == number && now < granule.backed_off_until.load(Relaxed)
    }

    fn claim(number: usize) -> &'static Self {
        let granule = &GRANULES[number % GRANULES.len()];
        if granule.number.swap(number, Relaxed) != number {
            granule.backed_off_until.store(0, Relaxed);
            granule.back_offs.store(0, Relaxed);
            granule.copies.store(0, Relaxed);
        }
        granule
    }
}

/// Notes that `range` was needed after all, or cannot be elided. It is left alone for a second, and for twice as
/// long each time, up to a minute.
pub(crate) fn back_off(range: &Range, now: u64) {
    for number in (range.start / GRANULE..range.end.div_ceil(GRANULE)).filter(|_| !always()) {
        let granule = Granule::claim(number);
        let back_offs = granule.back_offs.load(Relaxed);
        granule.backed_off_until.store(now + (1000 << back_offs), Relaxed);
        granule.back_offs.store((back_offs + 1).min(6), Relaxed);
        granule.copies.store(0, Relaxed);
    }
}

/// The stretches of whole pages in `range`, outside its `absent` parts, that are worth making absent too.
pub(crate) fn worth_dropping(range: &Range, absent: &[Range], now: u64) -> Ranges {
    let is_long = |run: &Range| run.len() >= min_span();
    let mut runs = Ranges::new();
    for pages in gaps(range, absent).map(|gap| pages::within(&gap)).filter(is_long) {
        let mut start = pages.start;
        for number in pages.start / GRANULE..pages.end.div_ceil(GRANULE) {
            if Granule::is_backed_off(number, now) {
                let avoided = intersection(&(number * GRANULE..(number + 1) * GRANULE), &pages);
                runs.extend(Some(start..avoided.start).filter(is_long));
                start = avoided.end;
            }
        }
        runs.extend(Some(start..pages.end).filter(is_long));
    }
    runs
}

/// Notes a copy of `source`, and gives the stretches of it that have been copied often enough to adopt them.
pub(crate) fn worth_adopting(source: &Range, absent: &[Range], now: u64) -> Ranges {
    let mut runs = worth_dropping(source, absent, now);
    runs.retain(|pages| {
        let earlier = Granule::claim(pages.start / GRANULE).copies.fetch_add(1, Relaxed);
        always() || earlier % COPIES_TO_ADOPT == COPIES_TO_ADOPT - 1
    });
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_touched_granule_is_left_out_for_a_while() {
        let buffer = GRANULE..9 * GRANULE;
        back_off(&(3 * GRANULE + 5..3 * GRANULE + 6), 0);
        assert_eq!(worth_dropping(&buffer, &[], 999)[..], [GRANULE..3 * GRANULE, 4 * GRANULE..9 * GRANULE]);
        assert_eq!(worth_dropping(&buffer, &[], 1000)[..], [buffer]);
    }

    #[test]
    fn a_source_is_adopted_at_its_fourth_copy() {
        let source = 20 * GRANULE..24 * GRANULE;
        assert_eq!((1..9).find(|_| !worth_adopting(&source, &[], 0).is_empty()), Some(4));
    }
}
