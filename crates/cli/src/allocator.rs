//! The system's allocator, with huge pages for the service's large tables.
//!
//! With tens of thousands of flows, TLB misses are a third of the time that a table look-up takes.

use std::alloc::{GlobalAlloc, Layout, System};

/// A table is at least half full, so from this size on a huge page wastes little.
const MIN_LEN: usize = 4 << 20;

struct HugeTables;

#[global_allocator]
static ALLOCATOR: HugeTables = HugeTables;

/// A kernel with no huge pages to give ignores this.
fn advise(block: *mut u8, size: usize) -> *mut u8 {
    if size >= MIN_LEN && !block.is_null() {
        let lead = block.addr() % tasio_queues::system::page_size();
        // SAFETY: the advice changes no byte of the pages that the block lies on.
        unsafe { libc::madvise(block.wrapping_sub(lead).cast(), lead + size, libc::MADV_HUGEPAGE) };
    }
    block
}

// SAFETY: every call goes to the system's allocator, whose answer is given back unchanged.
unsafe impl GlobalAlloc for HugeTables {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on, here and below.
        advise(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        advise(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        advise(unsafe { System.realloc(block, layout, size) }, size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
