//! The child of a `fork` that bypassed libc, where the kernel does not report forks.
//!
//! Its spans would read as zeros, so they are marked `MADV_DONTFORK` and it has no mapping there at all. It
//! makes them again from its own copy of the index, at its first fault or its first call into zIO.

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::range::EVERYTHING;
use crate::spans::lockless_read::SharedIndex;
use crate::spans::{Content, Original, Piece, SpanMap};
use crate::sys::raw::BlockedSignals;

/// Whether there may be spans that a child does not inherit.
pub(super) static ARE_SPANS_WITHHELD: AtomicBool = AtomicBool::new(false);

/// Whether this is such a child, and has yet to make its spans.
#[inline]
pub(super) fn lacks_spans() -> bool {
    ARE_SPANS_WITHHELD.load(Relaxed) && SpanMap::get().is_some_and(|map| !map.is_owned())
}

/// Makes the spans in the parent's index. Returns false if a signal handler has just done so.
#[cold]
pub(super) fn restore(index: fn() -> Option<&'static SharedIndex>) -> bool {
    let _signals = BlockedSignals::new();
    let Some(index) = ARE_SPANS_WITHHELD.swap(false, SeqCst).then(index).flatten() else { return false };
    let mut rest = EVERYTHING;
    while let Some((start, content)) = index.first_in(&rest) {
        map_and_fill(start, &content);
        rest.start = start + content.len();
    }
    true
}

fn map_and_fill(start: usize, content: &Content) {
    // Shared memory may have changed since the fork. Such a span gets pages that fault, since the next `mmap`
    // could fill a hole with zeros.
    let is_intact = content.pieces().iter().filter_map(Piece::original).all(Original::is_private);
    let access = if is_intact { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::empty() };
    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
    // SAFETY: nothing is replaced, and the child has its own copy of each private original.
    unsafe {
        let mapped =
            mm::mmap_anonymous(ptr::with_exposed_provenance_mut(start), content.len(), access, flags);
        if mapped.is_ok() && is_intact {
            content.copy_out(0..content.len(), start);
        }
    }
}
