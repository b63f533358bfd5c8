//! Two tables that answer "could this memory matter?" without the lock.
//!
//! Both are indexed by an address's low bits, so a yes may be wrong.

use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU16, AtomicUsize};

use rustix::mm::{self, Advice};

use crate::range::{Range, range_at};
use crate::sys::address_set::AddressSet;

tasio_interpose::sparse! {
    /// The memory that has ever received input, or a copy of some.
    static INPUT: AddressSet<{ 16 << 10 }, 8192> = AddressSet::new();
}

/// Notes that `range` holds input, unless it is too little to be worth remembering.
pub(crate) fn mark_input(range: &Range) {
    if range.len() >= 1024 {
        INPUT.insert(range);
    }
}

/// Whether the middle of `range` has ever held input.
pub(crate) fn is_input(range: &Range) -> bool {
    INPUT.overlaps(&range_at(range.start.midpoint(range.end), 1))
}

const GRAIN: usize = 4096;
const GRAINS: usize = 1 << 20;

/// Counts the spans over each 4 KiB. The kernel wipes it in any child, even one that bypassed libc.
#[repr(C)]
pub(crate) struct SpanMap {
    /// Whether the engine may be entered. In a child that bypassed libc it is the parent's, and may be locked.
    owned: AtomicBool,
    /// The size of all spans together.
    bytes: AtomicUsize,
    counts: [AtomicU16; GRAINS],
}

static SPAN_MAP: AtomicPtr<SpanMap> = AtomicPtr::new(ptr::null_mut());

impl SpanMap {
    /// The map, if zIO has ever been needed in this process.
    #[inline]
    pub(crate) fn get() -> Option<&'static Self> {
        // SAFETY: a published map is never unmapped.
        unsafe { SPAN_MAP.load(SeqCst).as_ref() }
    }

    pub(crate) fn get_or_create() -> Option<&'static Self> {
        Self::get().or_else(|| {
            let size = size_of::<Self>();
            // SAFETY: zeros are a valid map, and the mapping is ours until it is published.
            unsafe {
                let new: *mut std::ffi::c_void = tasio_interpose::map_aside(size)?.cast();
                let _ = mm::madvise(new, size, Advice::LinuxNoHugepage);
                (*new.cast::<Self>()).owned.store(true, Relaxed);
                if mm::madvise(new, size, Advice::LinuxWipeOnFork).is_err()
                    || SPAN_MAP.compare_exchange(ptr::null_mut(), new.cast(), SeqCst, SeqCst).is_err()
                {
                    let _ = mm::munmap(new, size);
                }
            }
            Self::get()
        })
    }

    /// The map, if this process may also enter the engine.
    #[inline]
    pub(crate) fn get_owned() -> Option<&'static Self> {
        Self::get().filter(|map| map.is_owned())
    }

    pub(crate) fn is_owned(&self) -> bool {
        self.owned.load(Relaxed)
    }

    pub(crate) fn set_owned(&self, owned: bool) {
        self.owned.store(owned, Relaxed);
    }

    fn counts(&self, range: &Range) -> impl Iterator<Item = &AtomicU16> {
        (range.start / GRAIN..range.end.div_ceil(GRAIN))
            .take(GRAINS)
            .map(|grain| &self.counts[grain % GRAINS])
    }

    /// Adds `change` for each page. Only the lock's holder calls this.
    pub(crate) fn count(&self, pages: &Range, change: i16) {
        let bytes = isize::from(change) * pages.len().cast_signed();
        self.bytes.store(self.bytes.load(Relaxed).wrapping_add_signed(bytes), Relaxed);
        for count in self.counts(pages) {
            count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed);
        }
    }
}

/// Whether there is any span. Most processes never have one.
#[inline]
pub(crate) fn any_elided() -> bool {
    SpanMap::get().is_some_and(|map| map.bytes.load(Relaxed) != 0)
}

/// False if no span overlaps `range`.
#[inline]
pub(crate) fn may_be_elided(range: &Range) -> bool {
    any_elided() && SpanMap::get().is_some_and(|map| map.counts(range).any(|count| count.load(Relaxed) != 0))
}
