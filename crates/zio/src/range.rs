//! Ranges of addresses.

pub(crate) type Range = std::ops::Range<usize>;
/// A few ranges, in rising order.
pub(crate) type Ranges = smallvec::SmallVec<[Range; 4]>;

pub(crate) const EVERYTHING: Range = 0..usize::MAX;

pub(crate) fn range_at(start: usize, len: usize) -> Range {
    start..start.saturating_add(len)
}

/// The part that two ranges share, which may be empty.
pub(crate) fn intersection(a: &Range, b: &Range) -> Range {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// The parts of `whole` outside `parts`, which lie within it in rising order.
pub(crate) fn gaps<'a>(whole: &Range, parts: &'a [Range]) -> impl Iterator<Item = Range> + use<'a> {
    let starts = [whole.start].into_iter().chain(parts.iter().map(|part| part.end));
    let ends = parts.iter().map(|part| part.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty())
}

pub(crate) fn total(ranges: &[Range]) -> usize {
    ranges.iter().map(Range::len).sum()
}
