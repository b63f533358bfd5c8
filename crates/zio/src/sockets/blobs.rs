//! Originals that are the blobs of spliced peers.

use std::sync::{Arc, Mutex, Weak};

use tasio_queues::Blob;

use crate::range::Range;
use crate::spans::{Original, Piece, original};
use crate::sys::try_lock_briefly;

/// The originals that were last made of blobs, so that the parts of a message share one. Each has a lock of its own.
static RECENT: [Mutex<Weak<Original>>; 61] = [const { Mutex::new(Weak::new()) }; _];

/// The `run`, which is in the blob, where it lies.
pub(super) fn borrow(blob: &Blob, run: &Range) -> Option<Piece> {
    let start = blob.bytes().as_ptr().addr();
    let mut recent = try_lock_briefly(&RECENT[start % RECENT.len()])?;
    let original = recent.upgrade().filter(|original| original.start() == start).or_else(|| {
        original::may_borrow(blob.bytes().len())
            .then(|| Original::in_blob(blob.clone()))
            .inspect(|new| *recent = Arc::downgrade(new))
    })?;
    Some(Piece::in_original(original, run.start, run.len()))
}
