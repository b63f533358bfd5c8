//! One run of received bytes, on its way to the program's buffer.

use tasio_queues::{ArenaView, Pin};

use super::chunks;
use crate::content::{Content, Piece, copy_bytes};
use crate::copy::{self, Plan};
use crate::engine::{self, Steps};
use crate::mappings::secrets;
use crate::original::Original;
use crate::policy::{self, Cost};
use crate::stats::{self, Counter};
use crate::{Range, Ranges, buffers, gaps, hints, input, pages, persist, raw, total};

/// Makes the start of `buffer` read as `run`, and says whether any of it is a span.
///
/// # Safety
/// As the hook's contract says.
pub(super) unsafe fn deliver(arena: ArenaView, run: &Range, buffer: &Range, waiting: usize) -> bool {
    let to = buffer.start..buffer.start + run.len();
    let offset = arena.offset_of(run.start).filter(|&offset| Pin::can_pin(offset));
    // SAFETY: the client is reading the run.
    let borrow =
        || unsafe { persist::copy_into_log(run).or_else(|| chunks::borrow(arena, offset?, run.len())) };
    input::mark(&[buffers::vector(to.start, to.len())], to.len());
    let may_be_elided = hints::may_be_elided(&to);
    let is_patchable = may_be_elided && !secrets::are_known_in(&to);
    // SAFETY: the buffer is writable.
    if is_patchable.then(borrow).flatten().is_some_and(|piece| unsafe { patch(&to, &piece) }) {
        return true;
    }
    let absent = may_be_elided.then(|| engine::glance(|index| index.covered(&to))).flatten();
    let absent = absent.unwrap_or_default();
    let is_worth_a_span = waiting >= policy::shortest_span()
        && buffer.len() >= policy::threshold()
        && to.len() - total(&absent) >= policy::MARGIN
        && engine::may_elide()
        && !pages::on_callers_stack(buffer)
        && policy::admits(buffer.len().min(policy::LARGEST_MESSAGE));
    let invested = is_worth_a_span
        .then(|| engine::start_and_step(|steps| invest(steps, &to, buffer, waiting, offset.is_some())));
    let (absent, drops) = invested.flatten().unwrap_or((absent, Ranges::new()));
    let has_spans = !(absent.is_empty() && drops.is_empty() || secrets::may_be_in(&to, total(&absent)));
    let piece = has_spans.then(borrow).flatten().unwrap_or(Piece::in_program(run.clone()));
    let (is_borrowed, source) = (is_in_arena(&piece), Content::from(piece));
    // SAFETY: the run is readable, and the buffer writable.
    match has_spans.then(|| unsafe { copy::carry_out(Plan { source, absent, drops }, &to, run) }).flatten() {
        Some(elided) if is_borrowed => note_borrowed(elided),
        Some(_) => {}
        None => {
            // SAFETY: as above.
            unsafe { copy_bytes(to.start, run.start, run.len()) };
            stats::add(Counter::CopiedBytes, if waiting >= policy::shortest_span() { run.len() } else { 0 });
        }
    }
    has_spans || is_worth_a_span
}

/// The steady state, which takes no lock: makes `to` read as `piece`, if it is a span already.
///
/// # Safety
/// `to` is writable, and as long as the piece.
unsafe fn patch(to: &Range, piece: &Piece) -> bool {
    let now = raw::now();
    let Some(Some(shown)) = engine::glance(|index| index.patch(to, piece, policy::MARGIN, now)) else {
        return false;
    };
    for end in gaps(to, std::slice::from_ref(&shown.place)) {
        // SAFETY: the caller's promise, and the piece keeps its chunk.
        unsafe { copy_bytes(end.start, piece.address + (end.start - to.start), end.len()) };
    }
    copy::account(to, shown.place.len(), 0);
    if is_in_arena(piece) {
        note_borrowed(shown.place.len());
    }
    true
}

fn is_in_arena(piece: &Piece) -> bool {
    piece.original().is_some_and(Original::is_in_arena)
}

fn note_borrowed(bytes: usize) {
    policy::charge(Cost::Crossing(bytes));
    stats::add(Counter::BorrowedBytes, bytes);
}

/// Gives the parts of `to` that are in spans, and those that are to become spans.
///
/// A buffer that is used again and again is adopted whole, since spans that were made run by run would
/// have a page between each two. Memory that has never been touched is spared its faults at once.
fn invest(
    steps: &mut Steps<'_>,
    to: &Range,
    buffer: &Range,
    waiting: usize,
    can_borrow: bool,
) -> (Ranges, Ranges) {
    let start = |len: usize| buffer.start..buffer.start + buffer.len().min(len);
    let whole = start(policy::LARGEST_MESSAGE);
    if steps.worth_dropping(&whole, &steps.absent(&whole)).is_empty() {
        return (steps.absent(to), Ranges::new());
    }
    let is_resident = |pages: &Range| pages::resident(pages) == pages.len();
    let in_use = [whole, start(waiting)].into_iter().find(|range| {
        let pages = pages::within(range);
        gaps(&pages, &steps.absent(&pages)).all(|gap| is_resident(&gap))
    });
    policy::charge(Cost::Question);
    if let Some(range) = &in_use {
        steps.consider_adopting(range);
    }
    let absent = steps.absent(to);
    let is_fresh = in_use.is_none() && can_borrow && !steps.may_be_secret(to);
    let drops = if is_fresh { steps.worth_dropping(to, &absent) } else { Ranges::new() };
    (absent, drops)
}
