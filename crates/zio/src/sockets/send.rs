//! One buffer, on its way into a connection's stream.
//!
//! Only chunks of the connection's own arena can go by reference. Any other original that is sent twice
//! gets a *twin* there, so the many sends that may follow copy nothing.

use std::sync::{Arc, Weak};

use smallvec::SmallVec;
use tasio_elision::{Memory, Outlet};
use tasio_queues::{Arena, ArenaView};

use super::chunks::{self, soon};
use crate::content::{Content, Piece, copy_bytes};
use crate::original::Original;
use crate::policy::{self, Cost};
use crate::stats::{self, Counter};
use crate::{Range, engine, hints, pages, raw};

/// An original has twins in at most this many arenas.
const MOST_TWINS: usize = 4;

/// What has become of an original's bytes on tasio's connections.
#[derive(Debug, Default)]
pub(crate) struct Sendings {
    /// From the first address that has been sent to the last. An original is written from front to back,
    /// so all that lies between has been written too.
    sent: Range,
    twins: SmallVec<[Twin; 1]>,
    /// The arena that it last went to, with the count of sharings, if no other process could read that.
    private_arena: Option<(Arc<Arena>, u32)>,
}

#[derive(Debug)]
struct Twin {
    arena: Weak<Arena>,
    view: ArenaView,
    of: Range,
    content: Content,
}

fn covers(whole: &Range, part: &Range) -> bool {
    whole.start <= part.start && part.end <= whole.end
}

/// Offers the outlet what the program would read in `buffer`, and says how much it took.
///
/// # Safety
/// As the hook's contract says.
pub(super) unsafe fn offer(outlet: &Outlet, buffer: &Range) -> usize {
    let mut content = view(buffer);
    if content.has_run_in_program(policy::shortest_span())
        && (policy::threshold()..=policy::LARGEST_MESSAGE).contains(&buffer.len())
        && engine::may_elide()
        && !pages::on_callers_stack(buffer)
        && policy::admits(buffer.len())
    {
        engine::start_and_step(|steps| steps.consider_adopting(buffer));
        content = view(buffer);
    }
    // SAFETY: the caller's promise, and the content keeps its originals.
    put_each(&content, |piece| unsafe { put_or_twin(outlet, piece) })
}

fn view(buffer: &Range) -> Content {
    let (now, plain) = (raw::now(), || Piece::in_program(buffer.clone()).into());
    let look = || {
        engine::glance(|index| {
            let mut content = Content::with_capacity(8);
            index.view(buffer, now, &mut content);
            content
        })
    };
    hints::may_be_elided(buffer).then(look).flatten().unwrap_or_else(plain)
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
/// The outlet is the hook's, and the piece is readable.
pub(super) unsafe fn put(outlet: &Outlet, piece: &Piece) -> usize {
    let offset = piece.original().and_then(|original| original.offset_in(outlet.arena, piece.address));
    // SAFETY: the caller's promise. The piece keeps its chunk pinned.
    let taken = unsafe {
        (outlet.put)(outlet.writer, Memory { address: piece.address, len: piece.len }, offset.unwrap_or(0))
    };
    if taken.by_reference != 0 {
        policy::charge(Cost::Elision { skipped: taken.by_reference, snapshot: 0 });
        policy::charge(Cost::Crossing(taken.by_reference));
        stats::add(Counter::ElidedBytes, taken.by_reference);
        stats::add(Counter::ReferencedBytes, taken.by_reference);
    }
    stats::add(Counter::CopiedBytes, taken.len - taken.by_reference);
    taken.len
}

/// # Safety
/// As for [`put`].
unsafe fn put_or_twin(outlet: &Outlet, piece: &Piece) -> usize {
    // SAFETY: the caller's promise, here and below.
    let put = |piece: &Piece| unsafe { put(outlet, piece) };
    let Some(original) = piece.original() else { return put(piece) };
    let is_foreign = original.offset_in(outlet.arena, piece.address).is_none();
    // SAFETY: as above.
    let twin = is_foreign.then(|| unsafe { twin_of(original, piece, outlet) }).flatten();
    let sent = twin.map_or_else(|| put(piece), |twin| put_each(&twin, put));
    // SAFETY: as above.
    unsafe { note_sent(original, piece.address..piece.address + sent, outlet) };
    sent
}

/// # Safety
/// The outlet is the hook's.
unsafe fn note_sent(original: &Original, sent: Range, outlet: &Outlet) {
    let Some(mut sendings) = soon(&original.sendings).filter(|_| !sent.is_empty()) else { return };
    let before = if sendings.sent.is_empty() { &sent } else { &sendings.sent };
    sendings.sent = before.start.min(sent.start)..before.end.max(sent.end);
    if !outlet.is_private {
        sendings.private_arena = None;
    } else if sendings.private_arena.as_ref().is_none_or(|(arena, _)| arena.view() != outlet.arena) {
        // SAFETY: the caller's promise.
        sendings.private_arena =
            unsafe { chunks::arena(outlet.arena) }.map(|arena| (arena, chunks::sharings()));
    }
}

/// The same bytes as `piece` in chunks of the outlet's arena, if they have been sent before.
///
/// # Safety
/// The outlet is the hook's.
unsafe fn twin_of(original: &Original, piece: &Piece, outlet: &Outlet) -> Option<Content> {
    let view = outlet.arena;
    let (wanted, mut sendings) = (piece.address..piece.address + piece.len, soon(&original.sendings)?);
    let Sendings { sent, twins, .. } = &mut *sendings;
    let fits = |twin: &Twin| twin.view == view && covers(&twin.of, &wanted);
    if !twins.iter().any(fits) {
        twins.retain(|twin| {
            twin.view != view && twin.arena.upgrade().is_some_and(|arena| !arena.is_retired())
        });
        // Other holders of an arena may see only what is sent through it.
        let of = if outlet.is_private { sent.clone() } else { wanted.clone() };
        let is_worth_it = (policy::shortest_span()..=policy::LARGEST_MESSAGE).contains(&of.len());
        if !(is_worth_it && covers(sent, &wanted) && twins.len() < MOST_TWINS) {
            return None;
        }
        // SAFETY: the caller's promise.
        let arena = unsafe { chunks::arena(view) }?;
        let (content, mut from) = (chunks::take(&arena, of.len())?, of.start);
        for part in content.pieces() {
            // SAFETY: the original has been written there, and nobody else has seen the chunk.
            unsafe { copy_bytes(part.address, from, part.len) };
            from += part.len;
        }
        policy::charge(Cost::Copy(of.len()));
        stats::add(Counter::SnapshotBytes, of.len());
        twins.push(Twin { arena: Arc::downgrade(&arena), view, of, content });
    }
    let twin = twins.iter().find(|twin| fits(twin))?;
    Some(twin.content.slice(wanted.start - twin.of.start..wanted.end - twin.of.start).collect())
}

/// Room for `len` bytes of a file in the arena to which `last`, the buffer's old content, was sent.
pub(crate) fn landing_for_file(last: &Piece, len: usize) -> Option<Content> {
    let (arena, sharings) = soon(&last.original()?.sendings)?.private_arena.clone()?;
    let is_worth_it = (policy::threshold()..=policy::LARGEST_MESSAGE).contains(&len);
    (is_worth_it && sharings == chunks::sharings()).then(|| chunks::take(&arena, len))?
}
