//! One buffer, on its way into a connection's stream.
//!
//! A splice is told which pieces never change, and makes blobs of those that recur. On any other connection only chunks
//! of its own arena can go by reference. Any other original that is sent twice gets a *twin* there, so the many sends that may follow copy nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tasio_elision::{Memory, SendTarget, Sink};
use tasio_queues::{ArenaView, Blob};

use super::chunks::{self, SHARINGS};
use crate::policy::{self, Sites};
use crate::range::{Range, range_at};
use crate::spans::original::{SendHistory, Twin};
use crate::spans::{Content, Original, Piece};
use crate::stats::{self, Counter};
use crate::sys::{copy_bytes, try_lock_briefly};
use crate::{buffers, output};

/// An original has twins in at most this many arenas.
const MAX_TWINS: usize = 4;

/// A target that takes the chunks of an arena.
struct ArenaTarget<'a> {
    target: &'a SendTarget,
    view: ArenaView,
    is_private: bool,
}

fn covers(whole: &Range, part: &Range) -> bool {
    whole.start <= part.start && part.end <= whole.end
}

/// Offers the target what the program would read in `buffer`, and returns how many bytes it took.
///
/// # Safety
/// As the hook's contract says.
pub(super) unsafe fn offer(target: &SendTarget, buffer: &Range) -> usize {
    let sink = if policy::allows(Sites::SEND) { target.sink } else { Sink::Ring };
    let may_refer = !matches!(sink, Sink::Ring);
    let content = output::view_and_adopt(&[buffers::vector(buffer.start, buffer.len())], |_| may_refer);
    // SAFETY: the caller's promise, and the content keeps its originals.
    let taken = put_each(&content, |piece| unsafe {
        match (sink, piece.original()) {
            (Sink::Arena { view, is_private }, Some(original)) => {
                put_or_twin(&ArenaTarget { target, view, is_private }, piece, original)
            }
            (Sink::Blobs, Some(original)) if piece.len >= Blob::MIN_LEN => {
                put(target, piece, original.serial())
            }
            _ => put(target, piece, 0),
        }
    });
    if buffer.len() >= policy::threshold() {
        policy::note_work(Sites::SEND, taken);
    }
    taken
}

/// Stops at the first piece that is not taken whole.
fn put_each(content: &Content, mut put: impl FnMut(&Piece) -> usize) -> usize {
    let mut done = 0;
    for piece in content.pieces() {
        let count = put(piece);
        done += count;
        if count < piece.len {
            break;
        }
    }
    done
}

/// # Safety
/// The target is the hook's, and the piece is readable.
pub(super) unsafe fn put(target: &SendTarget, piece: &Piece, key: u64) -> usize {
    // SAFETY: the caller's promise. The piece keeps its original.
    let taken =
        unsafe { (target.put)(target.writer, Memory { address: piece.address, len: piece.len }, key) };
    if taken.by_reference != 0 {
        stats::add(Counter::ElidedBytes, taken.by_reference);
        stats::add(Counter::ReferencedBytes, taken.by_reference);
    }
    stats::add(Counter::CopiedBytes, taken.len - taken.by_reference);
    taken.len
}

/// # Safety
/// As for [`put`].
unsafe fn put_or_twin(target: &ArenaTarget<'_>, piece: &Piece, original: &Original) -> usize {
    let offset_of = |piece: &Piece| piece.original()?.offset_in(target.view, piece.address);
    // SAFETY: the caller's promise, here and below.
    let put = |piece: &Piece| unsafe { put(target.target, piece, offset_of(piece).unwrap_or(0).into()) };
    let is_foreign = offset_of(piece).is_none();
    // SAFETY: as above.
    let twin = is_foreign.then(|| unsafe { twin_of(original, piece, target) }).flatten();
    let sent = twin.map_or_else(|| put(piece), |twin| put_each(&twin, put));
    // SAFETY: as above.
    unsafe { note_sent(original, piece.address..piece.address + sent, target) };
    sent
}

/// # Safety
/// The target is the hook's.
unsafe fn note_sent(original: &Original, sent: Range, target: &ArenaTarget<'_>) {
    let Some(mut history) = try_lock_briefly(&original.send_history).filter(|_| !sent.is_empty()) else {
        return;
    };
    let before = if history.sent.is_empty() { &sent } else { &history.sent };
    history.sent = before.start.min(sent.start)..before.end.max(sent.end);
    if !target.is_private {
        history.private_arena = None;
    } else if history.private_arena.as_ref().is_none_or(|(arena, _)| arena.view() != target.view) {
        // SAFETY: the caller's promise.
        history.private_arena =
            unsafe { chunks::arena(target.view) }.map(|arena| (arena, SHARINGS.load(Relaxed)));
    }
}

/// The same bytes as `piece` in chunks of the target's arena, if they have been sent before.
///
/// # Safety
/// The target is the hook's.
unsafe fn twin_of(original: &Original, piece: &Piece, target: &ArenaTarget<'_>) -> Option<Content> {
    let view = target.view;
    let wanted = piece.address..piece.address + piece.len;
    let mut history = try_lock_briefly(&original.send_history)?;
    let SendHistory { sent, twins, .. } = &mut *history;
    let fits = |twin: &Twin| twin.view == view && covers(&twin.of, &wanted);
    if !twins.iter().any(fits) {
        twins.retain(|twin| {
            twin.view != view && twin.arena.upgrade().is_some_and(|arena| !arena.is_retired())
        });
        // Other holders of an arena may see only what is sent through it.
        let of = if target.is_private { sent.clone() } else { wanted.clone() };
        let is_worth_it = (policy::min_span()..=policy::MAX_MESSAGE).contains(&of.len());
        if !(is_worth_it && covers(sent, &wanted) && twins.len() < MAX_TWINS) {
            return None;
        }
        // SAFETY: the caller's promise.
        let arena = unsafe { chunks::arena(view) }?;
        let chunks = chunks::take(&arena, of.len())?;
        let mut from = of.start;
        for part in chunks::slice(&chunks, &(0..of.len())).pieces() {
            // SAFETY: the original has been written there, and nobody else has seen the chunk.
            unsafe { copy_bytes(part.address, from, part.len) };
            from += part.len;
        }
        stats::add(Counter::SnapshotBytes, of.len());
        twins.push(Twin { arena: Arc::downgrade(&arena), view, of, chunks });
    }
    let twin = twins.iter().find(|twin| fits(twin))?;
    Some(chunks::slice(&twin.chunks, &range_at(wanted.start - twin.of.start, wanted.len())))
}

/// Room for `len` bytes of a file in the arena to which `last`, the buffer's old content, was sent.
pub(crate) fn substitute_for_file(last: &Original, len: usize) -> Option<Content> {
    let (arena, sharings) = try_lock_briefly(&last.send_history)?.private_arena.clone()?;
    let is_worth_it = (policy::threshold()..=policy::MAX_MESSAGE).contains(&len);
    let chunks = (is_worth_it && sharings == SHARINGS.load(Relaxed)).then(|| chunks::take(&arena, len))??;
    Some(chunks::slice(&chunks, &(0..len)))
}
