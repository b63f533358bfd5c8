//! Memory that is locked, or marked `MADV_DONTDUMP` or `MADV_WIPEONFORK`.
//!
//! That is how programs keep secrets out of swap, dumps and children, and they expect that wiping such memory
//! leaves no copy. So its bytes, and those that are bound for it, never go into an original.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::range::Range;
use crate::sys::{SpinLock, pages};

/// A scan of `smaps` also finds zIO's originals and the arenas of tasio's connections, so there can be many.
const MAX_RANGES: usize = 1024;

/// Ranges that do not touch, in rising order. When there are too many, the nearest two become one.
#[derive(Default)]
pub(crate) struct RangeSet(pub(crate) Vec<Range>);

impl RangeSet {
    pub(super) fn insert(&mut self, new: Range) {
        let first = self.0.partition_point(|range| range.end < new.start);
        let after = self.0.partition_point(|range| range.start <= new.end);
        let joined = self.0.drain(first..after).fold(new, |a, b| a.start.min(b.start)..a.end.max(b.end));
        self.0.insert(first, joined);
        let gap_before = |&index: &usize| self.0[index].start - self.0[index - 1].end;
        if self.0.len() > MAX_RANGES
            && let Some(index) = (1..self.0.len()).min_by_key(gap_before)
        {
            self.0[index - 1].end = self.0.remove(index).end;
        }
    }
}

/// The published set, under a sequence lock whose count is odd during a change.
static SEQUENCE: AtomicUsize = AtomicUsize::new(0);
static LEN: AtomicUsize = AtomicUsize::new(0);
tasio_interpose::sparse! {
    static BOUNDS: [[AtomicUsize; 2]; MAX_RANGES] =
        [const { [const { AtomicUsize::new(0) }; 2] }; MAX_RANGES];
}
static WRITER: SpinLock<()> = SpinLock::new(());

fn published() -> &'static [[AtomicUsize; 2]] {
    &BOUNDS[..LEN.load(SeqCst)]
}

/// Replaces the set. The caller holds the engine's lock while the engine runs, which keeps [`note`] out.
pub(super) fn publish(set: &RangeSet) {
    SEQUENCE.fetch_or(1, SeqCst);
    for ([start, end], range) in BOUNDS.iter().zip(&set.0) {
        start.store(range.start, SeqCst);
        end.store(range.end, SeqCst);
    }
    LEN.store(set.0.len(), SeqCst);
    SEQUENCE.fetch_add(1, SeqCst);
}

/// Adds the pages that `range` touches, until a scan of `smaps` finds them ordinary. The engine must be paused.
pub(crate) fn note(range: &Range) {
    WRITER.with(|()| {
        let known = published().iter().map(|[start, end]| start.load(SeqCst)..end.load(SeqCst));
        let mut set = RangeSet(known.collect());
        set.insert(pages::covering(range));
        publish(&set);
    });
}

/// Whether some of `range` is known to be secret, or the set is changing.
pub(crate) fn are_known_in(range: &Range) -> bool {
    let sequence = SEQUENCE.load(SeqCst);
    let bounds = published();
    let next = bounds.get(bounds.partition_point(|[_, end]| end.load(SeqCst) <= range.start));
    let overlaps = next.is_some_and(|[start, _]| start.load(SeqCst) < range.end);
    overlaps || sequence % 2 == 1 || SEQUENCE.load(SeqCst) != sequence
}

/// Whether some of `buffer` may be secret, when `absent` of its bytes are in spans. Spans are not secret, so
/// the kernel is not asked about a buffer that is all in spans except for its first and last page.
pub(crate) fn may_be_in(buffer: &Range, absent: usize) -> bool {
    are_known_in(buffer) || buffer.len() - absent >= 2 * pages::size() && pages::is_locked(buffer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_that_touch_are_joined() {
        let mut set = RangeSet::default();
        for range in [50..60, 10..20, 30..40, 20..32] {
            set.insert(range);
        }
        assert_eq!(set.0, [10..40, 50..60]);
    }

    #[test]
    fn a_full_set_loses_no_address() {
        let mut set = RangeSet::default();
        let starts = (0..2000).map(|index| index * 7919 % 2000 * 100);
        starts.clone().for_each(|start| set.insert(start..start + 10));
        assert_eq!(set.0.len(), MAX_RANGES);
        for start in starts {
            assert!(set.0.iter().any(|range| range.start <= start && start + 10 <= range.end));
        }
    }
}
