//! The child of a `fork` that passed no door, where the kernel does not report forks.
//!
//! Its spans would read as zeros, so they are marked `MADV_DONTFORK` and it has no mapping there at all. It
//! makes them again from its own copy of the index, at its first fault or when it first passes a door.

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::ENGINE;
use crate::content::{Content, Piece};
use crate::hints::SpanMap;
use crate::original::Original;
use crate::raw::BlockedSignals;

/// Whether there may be spans that a child does not inherit.
pub(super) static ARE_SPANS_WITHHELD: AtomicBool = AtomicBool::new(false);

/// In such a child, maps and fills the spans, and returns true the first time.
#[inline]
pub(crate) fn restore_spans_in_child() -> bool {
    ARE_SPANS_WITHHELD.load(Relaxed) && SpanMap::get().is_some_and(|map| !map.is_owned()) && restore()
}

#[cold]
fn restore() -> bool {
    let _signals = BlockedSignals::new();
    if !ARE_SPANS_WITHHELD.swap(false, SeqCst) {
        return false;
    }
    // SAFETY: nothing enters the engine in such a child. The skiplist can be read at any point of a change.
    let Some(running) = &unsafe { ENGINE.peek() }.running else { return false };
    let mut rest = 0..usize::MAX;
    while let Some((start, content)) = running.space.index.first_in(&rest) {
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
