//! The child of a `fork` that bypassed libc.
//!
//! Where the kernel does not report forks, its spans would read as zeros. So they are marked `MADV_DONTFORK`, and
//! it has no mapping there at all. It makes them again from its own copy of the index, at its first fault or its
//! first call into zIO. Until then the [decoy](crate::mappings::decoy) keeps other mappings out of their place.
//!
//! Where the kernel does report forks, the parent fills the child's spans, but cannot put them back in its dumps.

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::range::EVERYTHING;
use crate::spans::{Content, Original, Piece, Space, SpanMap};
use crate::sys::pages;
use crate::sys::raw::BlockedSignals;

/// Whether there may be spans, which such a child would have to see to.
pub(super) static MAY_HAVE_SPANS: AtomicBool = AtomicBool::new(false);

/// Whether this is such a child, and has yet to see to its spans.
#[inline]
pub(super) fn has_parents_spans() -> bool {
    MAY_HAVE_SPANS.load(Relaxed) && SpanMap::get().is_some_and(|map| !map.is_owned())
}

/// Turns the spans in the parent's index into ordinary memory. Returns true if they were holes until now.
#[cold]
pub(super) fn restore(space: fn() -> Option<&'static Space>) -> bool {
    let _signals = BlockedSignals::new();
    let Some(space) = MAY_HAVE_SPANS.swap(false, SeqCst).then(space).flatten() else { return false };
    let mut index = space.index.duplicate();
    let mut rest = EVERYTHING;
    while let Some((start, content)) = index.first_in(&rest) {
        rest.start = start + content.len();
        if space.withholds_spans() {
            map_and_fill(start, &content);
        } else {
            let _ = pages::set_dumped(&(start..rest.start), true);
        }
    }
    space.withholds_spans()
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
