//! Keeping a child's new mappings out of the holes that its parent's spans leave.
//!
//! Where the kernel does not report forks, a child inherits no mapping for a span, and could be given fresh zeros
//! at that address. But the kernel searches the address space in a fixed order, and takes the first gap that fits.
//! The decoy is a huge, inaccessible mapping that a child does not inherit either, and spans are made only behind
//! it. So the child's mappings all land in the gap that the decoy leaves.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::range::{Range, intersection, range_at};
use crate::sys::pages;

/// How much a child can map before it first calls into zIO. The kernel would align a whole number of huge pages,
/// and so leave a gap in front.
const SIZE: usize = (128 << 30) + (64 << 10);
/// The sizes of the mappings that fill the gaps in front of the decoy, and the most of each size.
const PLUG_SIZES: [usize; 3] = [1 << 20, 256 << 10, 64 << 10];
const MAX_PLUGS: usize = 32;
/// `MAP_32BIT` searches only here, and so never finds the decoy's gap.
const LOW_WINDOW: Range = 1 << 30..1 << 31;

/// Where the last decoy of this process or its parent began, or zero.
static LAST_START: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
pub(crate) struct Decoy {
    start: usize,
}

impl Decoy {
    /// Maps a decoy, where the last one was if that place is free.
    pub(crate) fn reserve() -> Option<Self> {
        let last_start = LAST_START.load(Relaxed);
        let decoy = Self { start: map_inaccessible(last_start, SIZE)?.start };
        let pages = range_at(decoy.start, SIZE);
        if pages::set_inherited(&pages, false).and_then(|()| pages::set_dumped(&pages, false)).is_err() {
            unmap(&pages);
            return None;
        }
        LAST_START.store(decoy.start, Relaxed);
        if last_start == 0 {
            decoy.plug_gaps_in_front();
        }
        Some(decoy)
    }

    /// The loader leaves gaps between libraries. A buffer that landed in one could never be elided.
    fn plug_gaps_in_front(self) {
        for size in PLUG_SIZES {
            let mut plugs = (0..MAX_PLUGS).map_while(|_| map_inaccessible(0, size));
            if let Some(needless) = plugs.find(|plug| self.shields(plug)) {
                unmap(&needless);
            }
        }
    }

    /// Whether the kernel's search reaches the decoy before `range`. It runs away from the libraries that were
    /// loaded first, which is downwards except in the legacy layout.
    pub(crate) fn shields(self, range: &Range) -> bool {
        let runs_downwards = (&raw const LAST_START).addr() > self.start;
        let is_behind =
            if runs_downwards { range.end <= self.start } else { range.start >= self.start + SIZE };
        is_behind && intersection(range, &LOW_WINDOW).is_empty()
    }

    /// # Safety
    /// This process reserved the decoy, and has not released it yet.
    pub(crate) unsafe fn release(self) {
        unmap(&range_at(self.start, SIZE));
    }
}

/// Whether `mapping` is the decoy, whose advice is not the program's.
pub(super) fn is_decoy(mapping: &Range) -> bool {
    *mapping == range_at(LAST_START.load(Relaxed), SIZE)
}

fn map_inaccessible(hint: usize, size: usize) -> Option<Range> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: without `MAP_FIXED` nothing is replaced.
    let start =
        unsafe { mm::mmap_anonymous(ptr::without_provenance_mut(hint), size, ProtFlags::empty(), flags) };
    Some(range_at(start.ok()?.addr(), size))
}

fn unmap(pages: &Range) {
    // SAFETY: `map_inaccessible` made this mapping, which holds nothing.
    let _ = unsafe { mm::munmap(ptr::without_provenance_mut(pages.start), pages.len()) };
}
