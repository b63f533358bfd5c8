//! One buffer, on its way into a connection's stream.
//!
//! A splice is told which pieces never change, and makes blobs of those that recur. On any other connection only the
//! chunks of its own arena can go by reference.

use tasio_elision::{Memory, SendTarget, Sink};
use tasio_queues::Blob;

use crate::policy::{self, Sites};
use crate::range::Range;
use crate::spans::Piece;
use crate::stats::{self, Counter};
use crate::{buffers, output};

/// Offers the target what the program would read in `buffer`, and returns how many bytes it took.
///
/// # Safety
/// As the hook's contract says.
pub(super) unsafe fn offer(target: &SendTarget, buffer: &Range) -> usize {
    let sink = if policy::allows(Sites::SEND) { target.sink } else { Sink::Ring };
    let vector = buffers::vector(buffer.start, buffer.len());
    let content = output::view_and_adopt(&[vector], |_| matches!(sink, Sink::Blobs));
    let mut done = 0;
    for piece in content.pieces() {
        // SAFETY: the caller's promise, and the content keeps its originals.
        let count = unsafe { put(target, piece, key_of(piece, sink).unwrap_or(0)) };
        done += count;
        if count < piece.len {
            break;
        }
    }
    if buffer.len() >= policy::threshold() {
        policy::note_work(Sites::SEND, done);
    }
    done
}

/// The name by which this sink could take the piece without a copy.
fn key_of(piece: &Piece, sink: Sink) -> Option<u64> {
    let original = piece.original()?;
    match sink {
        Sink::Arena(arena) => original.offset_in(arena, piece.address).map(u64::from),
        Sink::Blobs => (piece.len >= Blob::MIN_LEN).then(|| original.serial()),
        Sink::Ring => None,
    }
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
