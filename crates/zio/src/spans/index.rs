//! The spans of one address space, in a skiplist.
//!
//! Many threads may call the methods that take `&self`: see `lockless_read`. Those change nothing but the pointers to
//! windows, so that the index can be duplicated while one is running. They never wait for a span that another thread is
//! changing, and say that it is [`Busy`].

use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use crossbeam_epoch::{Collector, LocalHandle};
use crossbeam_skiplist::base::SkipList;
use rustix_futex_sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use smallvec::SmallVec;

use super::content::{Content, Piece};
use crate::policy::MAX_PIECES;
use crate::range::{EVERYTHING, Range, Ranges, gaps, intersection, range_at};

/// Bytes from `offset` on, in content that other spans may share.
#[derive(Clone)]
pub struct Window {
    pub(crate) content: Arc<Content>,
    pub(crate) offset: usize,
}

impl From<Content> for Window {
    fn from(content: Content) -> Self {
        Self { content: Arc::new(content), offset: 0 }
    }
}

impl Window {
    /// The content's offsets for `part`, if the window starts at `place`.
    pub(crate) fn offsets(&self, place: &Range, part: &Range) -> Range {
        let start = self.offset + (part.start - place.start);
        start..start + part.len()
    }

    fn slice(&self, place: &Range, part: &Range) -> impl Iterator<Item = Piece> + use<'_> {
        self.content.slice(self.offsets(place, part))
    }
}

/// Absent pages, and what they stand for.
struct Span {
    place: Range,
    /// A box that the span owns while it is in the list. The collector frees nodes late, so a
    /// window in the node itself would keep its originals alive.
    window: AtomicPtr<Window>,
    /// Guards the window among the threads that share the index. It is only ever tried.
    lock: RwLock<()>,
    /// When it was last copied to or from, in milliseconds.
    used: AtomicU64,
}

impl Span {
    fn window(&self) -> &Window {
        // SAFETY: a listed span has a window. The caller has the span's lock or the whole index, or else is
        // duplicating that, and whoever replaces a window keeps it for as long as that may be so.
        unsafe { &*self.window.load(Acquire) }
    }

    fn slice(&self, part: &Range) -> impl Iterator<Item = Piece> + use<'_> {
        self.window().slice(&self.place, part)
    }

    fn replace(&self, window: Window, now: u64) -> Box<Window> {
        self.used.store(now, Relaxed);
        // SAFETY: the span owned this box.
        unsafe { Box::from_raw(self.window.swap(Box::into_raw(Box::new(window)), AcqRel)) }
    }
}

/// The result of [`Index::repoint`] or of a patch. It owns the span's old window, so keep it until nobody can be
/// duplicating the index.
pub struct Repointed {
    /// What now stands for the new bytes.
    pub(crate) place: Range,
    _replaced: Box<Window>,
}

/// The result of [`Index::overwrite`]. It owns old windows as [`Repointed`] does.
#[derive(Default)]
pub(crate) struct Overwritten {
    /// What now stands for the new bytes.
    pub(crate) parts: Ranges,
    /// Those of the parts whose spans have too many pieces, and should be filled.
    pub(crate) fragmented: Ranges,
    replaced: SmallVec<[Box<Window>; 2]>,
}

/// Another thread is changing or filling a span that the call needs. The call has changed nothing.
#[derive(Debug)]
pub struct Busy;

/// Spans that do not overlap, by address.
///
/// Each is keyed by its end, so one search finds the first that reaches past an address. Copying
/// onto a span changes its window, and so the steady state neither inserts nor removes.
pub struct Index {
    spans: SkipList<usize, Span>,
    /// The default collector keeps its handles in thread-locals, and stalls after `fork`.
    epoch: LocalHandle,
    bytes: usize,
    /// The pages that are being filled. Some may be present already, and no longer what their span says.
    filling: Range,
}

// SAFETY: the handle is tied to no thread, only to one user at a time, and no guard outlives a call.
unsafe impl Send for Index {}
// SAFETY: the handle is used only through `&mut self`.
unsafe impl Sync for Index {}

impl Default for Index {
    fn default() -> Self {
        let collector = Collector::new();
        Self { epoch: collector.register(), spans: SkipList::new(collector), bytes: 0, filling: 0..0 }
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        self.remove(&EVERYTHING);
    }
}

impl Index {
    pub(crate) fn len(&self) -> usize {
        self.spans.len()
    }

    /// The size of all spans together.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The spans that overlap `range`, each with the part that does.
    fn overlapping(&self, range: &Range) -> impl Iterator<Item = (&Span, Range)> + use<'_> {
        // SAFETY: nodes are unlinked only through `&mut self`.
        let guard = unsafe { crossbeam_epoch::unprotected() };
        let range = range.clone();
        let first = self.spans.lower_bound(Bound::Excluded(&range.start), guard);
        std::iter::successors(first, move |entry| if *entry.key() < range.end { entry.next() } else { None })
            .map(move |entry| (entry.value(), intersection(&entry.value().place, &range)))
            .take_while(|(_, part)| !part.is_empty())
    }

    fn all(&self) -> impl Iterator<Item = &Span> {
        self.overlapping(&EVERYTHING).map(|(span, _)| span)
    }

    fn is_filling(&self, span: &Span) -> bool {
        !intersection(&span.place, &self.filling).is_empty()
    }

    fn lock_to_read<'a>(&self, span: &'a Span) -> Result<RwLockReadGuard<'a, ()>, Busy> {
        span.lock.try_read().filter(|_| !self.is_filling(span)).ok_or(Busy)
    }

    fn lock_to_write<'a>(&self, span: &'a Span) -> Result<RwLockWriteGuard<'a, ()>, Busy> {
        span.lock.try_write().filter(|_| !self.is_filling(span)).ok_or(Busy)
    }

    /// Keeps other threads from the spans in `pages`, until the next such call.
    pub(crate) fn set_filling(&mut self, pages: Range) {
        self.filling = pages;
    }

    /// Adds a span at `place`, where there is none.
    pub fn insert(&mut self, place: Range, window: Window, now: u64) {
        let guard = self.epoch.pin();
        self.bytes += place.len();
        let window = AtomicPtr::new(Box::into_raw(Box::new(window)));
        let span = Span { place, window, lock: RwLock::new(()), used: now.into() };
        self.spans.insert(span.place.end, span, &guard).release(&guard);
    }

    /// Takes out all that lies in `range`, splitting spans at its ends, and returns it.
    pub fn remove(&mut self, range: &Range) -> Vec<(Range, Window)> {
        let touched: Vec<_> =
            self.overlapping(range).map(|(span, part)| (span.place.clone(), part)).collect();
        let cut = |(place, part): (Range, Range)| {
            let guard = self.epoch.pin();
            let entry = self.spans.remove(&place.end, &guard)?;
            // SAFETY: the span owned this box, and has left the list.
            let window = unsafe { Box::from_raw(entry.value().window.load(Acquire)) };
            let used = entry.value().used.load(Relaxed);
            entry.release(&guard);
            self.bytes -= place.len();
            for rest in gaps(&place, std::slice::from_ref(&part)) {
                let content: Content = window.slice(&place, &rest).collect();
                self.insert(rest, content.into(), used);
            }
            let offset = window.offsets(&place, &part).start;
            Some((part, Window { offset, ..*window }))
        };
        touched.into_iter().filter_map(cut).collect()
    }

    /// The parts of `range` that spans cover.
    pub(crate) fn covered(&self, range: &Range) -> Ranges {
        self.overlapping(range).map(|(_, part)| part).collect()
    }

    /// The first part of `range` that a span covers, and its content.
    pub(crate) fn first_in(&mut self, range: &Range) -> Option<(usize, Content)> {
        self.overlapping(range).next().map(|(span, part)| (part.start, span.slice(&part).collect()))
    }

    /// Appends to `view` what the program would read in `range`. Whatever no original holds is left
    /// to be read in place.
    pub fn view(&self, range: &Range, now: u64, view: &mut Content) -> Result<(), Busy> {
        let mut at = range.start;
        for (span, part) in self.overlapping(range) {
            let _lock = self.lock_to_read(span)?;
            span.used.store(now, Relaxed);
            view.push(Piece::in_program(at..part.start));
            at = part.start;
            for piece in span.slice(&part) {
                let own = at..at + piece.len;
                at = own.end;
                view.push(if piece.original().is_some() { piece } else { Piece::in_program(own) });
            }
        }
        view.push(Piece::in_program(at..range.end));
        Ok(())
    }

    /// Makes the spans in `ranges` stand for the matching bytes of `content`, which belongs at `start`.
    pub(crate) fn overwrite(
        &self,
        ranges: &[Range],
        start: usize,
        content: &Arc<Content>,
        now: u64,
    ) -> Result<Overwritten, Busy> {
        let mut parts = SmallVec::<[(&Span, Range); 4]>::new();
        let mut locks = SmallVec::<[_; 4]>::new();
        for (span, part) in ranges.iter().flat_map(|range| self.overlapping(range)) {
            // Spans may have been joined since the caller found its ranges.
            if parts.last().is_none_or(|&(last, _)| !std::ptr::eq(last, span)) {
                locks.push(self.lock_to_write(span)?);
            }
            parts.push((span, part));
        }
        let mut done = Overwritten::default();
        for (span, part) in parts {
            let window = if part == span.place && !content.has_run_in_program(1) {
                Window { content: Arc::clone(content), offset: part.start - start }
            } else {
                let before = span.place.start..part.start;
                let after = part.end..span.place.end;
                let new = content.slice(part.start - start..part.end - start);
                span.slice(&before).chain(new).chain(span.slice(&after)).collect::<Content>().into()
            };
            done.fragmented.extend((window.content.pieces().len() > MAX_PIECES).then(|| part.clone()));
            done.parts.push(part);
            done.replaced.push(span.replace(window, now));
        }
        Ok(done)
    }

    /// Makes the spans in `range` one window on `content`, which is as long, if they lie side by side
    /// within it and stand for the same pieces. The window then reaches over the range's ends.
    pub(crate) fn unify(&mut self, range: &Range, content: &Arc<Content>, now: u64) {
        let Some(start) = self.overlapping(range).next().map(|(span, _)| span.place.start) else { return };
        let window = Window { content: Arc::clone(content), offset: 0 };
        let mut end = start;
        let same = self.overlapping(range).all(|(span, part)| {
            let adjacent = std::mem::replace(&mut end, part.end) == part.start;
            adjacent && part == span.place && span.slice(&part).eq(window.slice(range, &part))
        });
        if same && !matches!(self.repoint(range, &window, usize::MAX, now), Ok(Some(_))) {
            self.remove(&(start..end));
            self.insert(start..end, Window { offset: start - range.start, ..window }, now);
        }
    }

    /// The one span that overlaps `range`, and the part that does, if that leaves less than `margin` bytes at
    /// either end of the range.
    fn only_overlap(&self, range: &Range, margin: usize) -> Option<(&Span, Range)> {
        let mut spans = self.overlapping(range);
        let (span, part) = spans.next().filter(|_| spans.next().is_none())?;
        (part.start - range.start < margin && range.end - part.end < margin).then_some((span, part))
    }

    /// The same span, if all of it lies within `range`.
    fn only_span(&self, range: &Range, margin: usize) -> Option<&Span> {
        self.only_overlap(range, margin).filter(|(span, part)| *part == span.place).map(|(span, _)| span)
    }

    /// If `range` is one span and two margins, and the span's content reaches over those too: the
    /// span's place, and a window for the whole range.
    pub fn window_on(&self, range: &Range, margin: usize, now: u64) -> Result<Option<(Range, Window)>, Busy> {
        let Some(span) = self.only_span(range, margin) else { return Ok(None) };
        let _lock = self.lock_to_read(span)?;
        span.used.store(now, Relaxed);
        let Window { content, offset } = span.window();
        let offset = offset.checked_sub(span.place.start - range.start);
        let offset = offset.filter(|offset| offset + range.len() <= content.len());
        Ok(offset.map(|offset| (span.place.clone(), Window { content: Arc::clone(content), offset })))
    }

    /// If `range` is one span and two margins, makes the span stand for its part of `window`.
    pub fn repoint(
        &self,
        range: &Range,
        window: &Window,
        margin: usize,
        now: u64,
    ) -> Result<Option<Repointed>, Busy> {
        let Some(span) = self.only_span(range, margin) else { return Ok(None) };
        let _lock = self.lock_to_write(span)?;
        let part =
            Window { content: Arc::clone(&window.content), offset: window.offsets(range, &span.place).start };
        Ok(Some(Repointed { place: span.place.clone(), _replaced: span.replace(part, now) }))
    }

    /// If `range` lies in one span but for two margins, makes that part of the span stand for the same
    /// part of `piece`, which is as long as the range.
    pub(crate) fn patch(
        &self,
        range: &Range,
        piece: &Piece,
        margin: usize,
        now: u64,
    ) -> Result<Option<Repointed>, Busy> {
        let Some((span, part)) = self.only_overlap(range, margin) else { return Ok(None) };
        let _lock = self.lock_to_write(span)?;
        let pieces = span.window().content.pieces().len();
        if pieces >= MAX_PIECES / 2 {
            return Ok(None);
        }
        let mut content = Content::with_capacity(pieces + 2);
        content.extend(span.slice(&(span.place.start..part.start)));
        content.push(piece.with_addresses(range_at(piece.address + (part.start - range.start), part.len())));
        content.extend(span.slice(&(part.end..span.place.end)));
        Ok(Some(Repointed { place: part, _replaced: span.replace(content.into(), now) }))
    }

    /// The span that has gone unused for longest.
    pub(crate) fn oldest(&self) -> Option<Range> {
        self.all().min_by_key(|span| span.used.load(Relaxed)).map(|span| span.place.clone())
    }

    /// The spans last used before `time`.
    pub(crate) fn unused_since(&self, time: u64) -> Ranges {
        self.all().filter(|span| span.used.load(Relaxed) < time).map(|span| span.place.clone()).collect()
    }

    /// Another index of the same spans. No other thread may be in this one, unless it has been evicted.
    pub(crate) fn duplicate(&self) -> Self {
        let mut copy = Self::default();
        for span in self.all() {
            copy.insert(span.place.clone(), span.window().clone(), span.used.load(Relaxed));
        }
        copy
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const SPACE: usize = 200;

    fn holding(bytes: &[u8]) -> Content {
        let start = bytes.as_ptr().expose_provenance();
        let mut content = Content::from(Piece::in_program(start..start + bytes.len()));
        // SAFETY: the slice is readable.
        unsafe { content.snapshot(std::slice::from_ref(&(0..bytes.len()))) }.unwrap();
        content
    }

    /// Each byte of a view, or `None` where it leaves the program's memory to be read.
    fn bytes_of(view: &Content) -> Vec<Option<u8>> {
        let byte = |offset| {
            let mut byte = 0u8;
            let held = view.slice(offset..offset + 1).next()?.original().is_some();
            // SAFETY: the piece is in an original, and the destination is one byte long.
            held.then(|| unsafe { view.copy_out(offset..offset + 1, (&raw mut byte).expose_provenance()) })?;
            Some(byte)
        };
        (0..view.len()).map(byte).collect()
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_index_agrees_with_an_array(steps in prop::collection::vec((0..3, 0..SPACE, 0..SPACE, any::<u8>()), 1..40)) {
            let (mut index, mut model) = (Index::default(), vec![None; SPACE]);
            for (kind, a, b, salt) in steps {
                let range = a.min(b)..a.max(b);
                let bytes: Vec<u8> = (0..=u8::MAX).map(|byte| byte ^ salt).take(range.len()).collect();
                let content = Arc::new(holding(&bytes));
                match kind {
                    0 => for gap in gaps(&range, &index.covered(&range)) {
                        let offset = gap.start - range.start;
                        index.insert(gap, Window { content: content.clone(), offset }, 0);
                    },
                    1 => drop(index.overwrite(std::slice::from_ref(&range), range.start, &content, 0).unwrap()),
                    _ => drop(index.remove(&range)),
                }
                for (old, new) in model[range].iter_mut().zip(bytes) {
                    *old = match kind { 0 => old.or(Some(new)), 1 => old.and(Some(new)), _ => None };
                }
                let mut view = Content::default();
                index.view(&(0..SPACE), 0, &mut view).unwrap();
                prop_assert_eq!(&bytes_of(&view), &model);
                prop_assert_eq!(index.bytes(), model.iter().flatten().count());
            }
        }
    }

    #[test]
    fn a_span_that_is_being_filled_is_busy_and_the_others_are_not() {
        let mut index = Index::default();
        index.insert(0..10, holding(&[1; 10]).into(), 0);
        index.insert(10..20, holding(&[2; 10]).into(), 0);
        index.set_filling(12..14);
        let mut view = Content::default();
        assert!(index.view(&(10..11), 0, &mut Content::default()).is_err());
        assert!(index.overwrite(&[0..5, 5..20], 0, &Arc::new(holding(&[3; 20])), 0).is_err());
        index.view(&(0..10), 0, &mut view).unwrap();
        assert_eq!(bytes_of(&view), [Some(1); 10]);
    }

    #[test]
    fn using_a_span_makes_another_the_oldest() {
        let mut index = Index::default();
        index.insert(0..10, Content::vacant(10).into(), 1);
        index.insert(20..30, Content::vacant(10).into(), 2);
        assert_eq!(index.oldest(), Some(0..10));
        index.view(&(5..6), 3, &mut Content::default()).unwrap();
        assert_eq!(index.oldest(), Some(20..30));
        assert_eq!(index.unused_since(3).first(), Some(&(20..30)));
    }
}
