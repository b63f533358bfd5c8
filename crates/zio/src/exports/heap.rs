//! `free` and `realloc`.
//!
//! Both only save work. An allocator that never passes here, such as one linked into the program,
//! faults on what it touches, and the kernel reports what it unmaps or discards.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tasio_interpose::{errno, loader, next};

use super::copies;
use crate::guard::Guard;
use crate::range::{Range, range_at};
use crate::spans::hints;
use crate::sys::pages;
use crate::{engine, policy};

/// Whether one allocator defines all the functions that zIO calls, so that its `malloc_usable_size` can be trusted.
static SIZES_KNOWN: AtomicBool = AtomicBool::new(false);

pub(super) fn start() {
    let agree = loader::are_defined_together(&[c"free", c"malloc", c"realloc", c"malloc_usable_size"]);
    SIZES_KNOWN.store(agree, Relaxed);
}

/// The addresses of `block`, if it is large and may be elided.
#[inline]
unsafe fn elided_block(block: *mut c_void, probe: usize) -> Option<Range> {
    let start = block.expose_provenance();
    if !hints::may_be_elided(&range_at(start, probe)) || block.is_null() || !SIZES_KNOWN.load(Relaxed) {
        return None;
    }
    // SAFETY: the program passed this block.
    let size = unsafe { next!(malloc_usable_size: fn(*mut c_void) -> usize)(block) };
    (size >= policy::threshold()).then_some(start..start + size)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn free(block: *mut c_void) {
    // SAFETY: the program passed this block.
    unsafe { release(block) }
}

/// `realloc` calls this and not `free`, which the program may define itself for another heap.
#[inline(always)]
unsafe fn release(block: *mut c_void) {
    #[inline(never)]
    unsafe fn vacate(block: *mut c_void) {
        // SAFETY: the program passed this block. A span over all of it starts within two pages.
        if let Some(range) = unsafe { elided_block(block, 2 * pages::size()) }
            && let Some(_guard) = Guard::enter()
        {
            engine::vacate(&range);
        }
    }
    // SAFETY: the program passed this block.
    unsafe {
        if hints::any_elided() {
            vacate(block);
        }
        next!(free: fn(*mut c_void))(block);
    }
}

/// Growing an elided block becomes a copy that can be elided, where the allocator's own would fault.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    engine::restore_spans_in_child();
    // SAFETY: the program passed this block, and the new one is larger.
    unsafe {
        let probe = if size >= policy::threshold() { size.min(policy::MAX_COPY) } else { 0 };
        let old = elided_block(block, probe).filter(|old| size > old.len() && hints::may_be_elided(old));
        let next = next!(realloc: fn(*mut c_void, usize) -> *mut c_void);
        let Some(old) = old else { return next(block, size) };
        let allocate = || next!(malloc: fn(usize) -> *mut c_void)(size);
        let may_elide = old.len() <= policy::MAX_COPY && policy::is_eliding();
        let new = if may_elide { errno::preserved(allocate) } else { ptr::null_mut() };
        if new.is_null() {
            // Growing in place needs no room for both blocks.
            engine::give_up(&old);
            return next(block, size);
        }
        copies::large_copy(new, block, old.len(), None);
        release(block);
        new
    }
}
