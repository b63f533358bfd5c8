//! One run of received bytes, on its way to the program's buffer.

use std::sync::{Arc, Mutex, Weak};

use tasio_elision::Source;
use tasio_queues::Pin;

use super::{blobs, chunks};
use crate::copy::{self, Plan};
use crate::engine;
use crate::mappings::secrets;
use crate::policy::{self, Sites, history};
use crate::range::{Range, Ranges, gaps, intersection, range_at, total};
use crate::spans::{Content, Original, Piece, hints, log_room, original};
use crate::stats::{self, Counter};
use crate::sys::{copy_bytes, pages, raw, try_lock_briefly};

/// The least room that is taken for the runs of a connection, which may be as short as one segment.
const ROOM_FOR_RUNS: usize = 256 << 10;

/// The original that the last run went into, and where that run ended.
static LAST_RUN: Mutex<(Weak<Original>, usize)> = Mutex::new((Weak::new(), 0));

/// Makes the start of `buffer` read as `run`. Returns true if the buffer has spans, or is worth some.
///
/// # Safety
/// As the hook's contract says.
pub(super) unsafe fn deliver(source: Source, run: &Range, buffer: &Range, waiting: usize) -> bool {
    let to = buffer.start..buffer.start + run.len();
    hints::mark_input(&to);
    if buffer.len() >= policy::threshold() {
        policy::note_work(Sites::RECEIVE, run.len());
    }
    let is_allowed = policy::allows(Sites::RECEIVE);
    if !policy::is_eliding() {
        engine::give_up(&range_at(buffer.start, buffer.len().min(policy::MAX_MESSAGE)));
    }
    // SAFETY: the client is reading the run.
    let borrow = || unsafe { copy_into_log(run).or_else(|| is_allowed.then(|| in_place(source, run))?) };
    let may_be_elided = hints::may_be_elided(&to);
    let is_patchable = may_be_elided && !secrets::are_known_in(&to);
    // SAFETY: the buffer is writable.
    if is_patchable.then(borrow).flatten().is_some_and(|piece| unsafe { patch(&to, &piece) }) {
        return true;
    }
    let absent = engine::absent(&to);
    let is_worth_a_span = is_allowed
        && !matches!(source, Source::Ring)
        && waiting >= policy::min_span()
        && buffer.len() >= policy::threshold()
        && to.len() - total(&absent) >= policy::MARGIN
        && engine::may_elide()
        && !pages::on_callers_stack(buffer);
    let mut drops =
        if is_worth_a_span { plan(&to, buffer, waiting, can_borrow(source, run)) } else { Ranges::new() };
    let absent = if is_worth_a_span { engine::absent(&to) } else { absent };
    drops.retain(|pages| absent.iter().all(|part| intersection(part, pages).is_empty()));
    let has_spans = !(absent.is_empty() && drops.is_empty() || secrets::may_be_in(&to, total(&absent)));
    let piece = has_spans.then(borrow).flatten().unwrap_or(Piece::in_program(run.clone()));
    let was_borrowed = is_borrowed(&piece);
    let plan = Plan { source: Content::from(piece), absent, drops, has_adopted: false };
    // SAFETY: the run is readable, and the buffer writable.
    match has_spans.then(|| unsafe { copy::carry_out(plan, &to, run) }).flatten() {
        Some(elided) if was_borrowed => stats::add(Counter::BorrowedBytes, elided),
        Some(_) => {}
        None => {
            // SAFETY: as above.
            unsafe { copy_bytes(to.start, run.start, run.len()) };
            stats::add(Counter::CopiedBytes, if waiting >= policy::min_span() { run.len() } else { 0 });
        }
    }
    has_spans || is_worth_a_span
}

fn can_borrow(source: Source, run: &Range) -> bool {
    match source {
        Source::Arena(arena) => arena.offset_of(run.start).is_some_and(Pin::can_pin),
        Source::Blob(_) => true,
        Source::Ring => false,
    }
}

/// The run where it lies, if nobody can change it there.
///
/// # Safety
/// As the hook's contract says.
unsafe fn in_place(source: Source, run: &Range) -> Option<Piece> {
    // SAFETY: the caller's promise.
    unsafe {
        match source {
            Source::Arena(arena) => chunks::borrow(arena, arena.offset_of(run.start)?, run.len()),
            Source::Blob(blob) => blobs::borrow(&*blob, run),
            Source::Ring => None,
        }
    }
}

/// Copies a run into the log of `--persist`, if that is on offer. The service must not map a client's file, so this
/// is the one copy that such input needs.
///
/// # Safety
/// The run is readable.
#[inline]
unsafe fn copy_into_log(run: &Range) -> Option<Piece> {
    if !log_room::is_on_offer() {
        return None;
    }
    let continued = || {
        let (original, address) =
            try_lock_briefly(&LAST_RUN).and_then(|last| Some((last.0.upgrade()?, last.1)))?;
        original.claim_rest(address, run.len()).then_some((address, original))
    };
    let fresh = || {
        let has_room = original::held() <= policy::MAX_HELD;
        let original = Original::in_log(has_room.then(|| log_room::lease(run.len().max(ROOM_FOR_RUNS)))??);
        Some((original.start(), original))
    };
    let (address, original) = continued().or_else(fresh)?;
    // SAFETY: the caller's promise, and the room is ours.
    unsafe { copy_bytes(address, run.start, run.len()) };
    original.offer_rest(address + run.len());
    if let Some(mut last) = try_lock_briefly(&LAST_RUN) {
        *last = (Arc::downgrade(&original), address + run.len());
    }
    Some(Piece::in_original(original, address, run.len()))
}

/// Makes `to` read as `piece` without the lock, which is the steady state. Returns false unless `to` is a span already.
///
/// # Safety
/// `to` is writable, and as long as the piece.
unsafe fn patch(to: &Range, piece: &Piece) -> bool {
    let now = raw::now();
    let repointed = engine::read_index(|index| index.patch(to, piece, policy::MARGIN, now));
    let Some(repointed) = repointed.flatten() else { return false };
    for end in gaps(to, std::slice::from_ref(&repointed.place)) {
        // SAFETY: the caller's promise, and the piece keeps its chunk.
        unsafe { copy_bytes(end.start, piece.address + (end.start - to.start), end.len()) };
    }
    copy::account(to, repointed.place.len());
    if is_borrowed(piece) {
        stats::add(Counter::BorrowedBytes, repointed.place.len());
    }
    true
}

fn is_borrowed(piece: &Piece) -> bool {
    piece.original().is_some_and(Original::is_borrowed)
}

/// Gives the parts of `to` that are to become spans.
///
/// A buffer that is used again and again is adopted whole, since spans that were made run by run would
/// have a present page between each two. Memory that has never been touched becomes a span at once, which spares
/// the faults of its first use.
fn plan(to: &Range, buffer: &Range, waiting: usize, can_borrow: bool) -> Ranges {
    let now = raw::now();
    let start = |len: usize| range_at(buffer.start, buffer.len().min(len));
    let whole = start(policy::MAX_MESSAGE);
    if history::worth_dropping(&whole, &engine::absent(&whole), now).is_empty() {
        return Ranges::new();
    }
    let is_resident = |pages: &Range| pages::resident(pages) == pages.len();
    let in_use = [whole, start(waiting)].into_iter().find(|range| {
        let pages = pages::within(range);
        gaps(&pages, &engine::absent(&pages)).all(|gap| is_resident(&gap))
    });
    if let Some(range) = in_use {
        engine::consider_adopting(&range);
        return Ranges::new();
    }
    let drops = history::worth_dropping(to, &engine::absent(to), now);
    let check =
        || engine::start_and_step(|steps| (!steps.may_be_secret(to)).then(|| steps.usable(to, &drops)))?;
    (can_borrow && !drops.is_empty()).then(check).flatten().unwrap_or_default()
}
