//! A heap apart from the program's.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use portable_atomic::AtomicU128;
use rustix::mm::{self, MremapFlags};

/// A cache line, so that two threads' blocks never share one.
const SMALLEST: usize = 64;
/// Blocks up to this size are kept for reuse; larger ones are mappings of their own.
const LARGEST: usize = 256 << 10;
/// The least that is mapped at once. It is a whole number of pages on every platform.
const CHUNK: usize = 64 << 10;
/// The alignment that `mmap` gives on every platform.
const MAP_ALIGNMENT: usize = 4096;
const CLASSES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;

static FREE: [FreeList; CLASSES] = [const { FreeList(AtomicU128::new(0)) }; CLASSES];

/// A global allocator that calls nothing but the kernel and takes no lock.
///
/// With no lock to be caught holding, it works in signal handlers, in `fork` handlers and in the
/// child of a threaded process. Sizes are rounded up to a power of two.
pub struct PrivateAllocator;

/// The header of `blocks` adjacent free blocks. Fresh chunks are split lazily, to leave them untouched.
#[repr(C)]
struct FreeRun {
    next: AtomicUsize,
    blocks: AtomicUsize,
}

/// A stack of runs. The high half counts changes, so a stale `next` is never installed.
#[repr(align(64))]
struct FreeList(AtomicU128);

impl FreeList {
    fn top(head: u128) -> *mut FreeRun {
        ptr::with_exposed_provenance_mut(head as usize)
    }

    fn with_top(head: u128, top: usize) -> u128 {
        (head >> 64).wrapping_add(1) << 64 | top as u128
    }

    /// # Safety
    /// `first` starts `blocks` unused blocks of this list's size, which are never unmapped.
    unsafe fn push(&self, first: *mut u8, blocks: usize) {
        // SAFETY: the block is ours, and is large and aligned enough for the header.
        let run = unsafe { &*first.cast::<FreeRun>() };
        run.blocks.store(blocks, Relaxed);
        let _ = self.0.fetch_update(AcqRel, Acquire, |head| {
            run.next.store(Self::top(head).addr(), Relaxed);
            Some(Self::with_top(head, first.expose_provenance()))
        });
    }

    fn pop(&self) -> Option<(*mut u8, usize)> {
        let popped = self.0.fetch_update(AcqRel, Acquire, |head| {
            // SAFETY: blocks stay mapped. If another thread took this one, the exchange fails.
            let run = unsafe { Self::top(head).as_ref()? };
            Some(Self::with_top(head, run.next.load(Relaxed)))
        });
        let run = Self::top(popped.ok()?);
        // SAFETY: the exchange made the run ours.
        Some((run.cast(), unsafe { (*run).blocks.load(Relaxed) }))
    }
}

/// The first few small blocks. They are all that most processes need, and save those a mapping and its page tables.
#[repr(C, align(256))]
struct FirstBlocks {
    bytes: UnsafeCell<[u8; FirstBlocks::SIZE]>,
    used: AtomicUsize,
}

// SAFETY: each part is handed out once.
unsafe impl Sync for FirstBlocks {}

static FIRST_BLOCKS: FirstBlocks =
    FirstBlocks { bytes: UnsafeCell::new([0; FirstBlocks::SIZE]), used: AtomicUsize::new(0) };

impl FirstBlocks {
    const SIZE: usize = 2048;

    /// A block that is aligned to its size, which is a power of two.
    fn take(&self, size: usize) -> Option<*mut u8> {
        let grown = |used: usize| Some(used.next_multiple_of(size) + size).filter(|&used| used <= Self::SIZE);
        let used =
            (size <= align_of::<Self>()).then(|| self.used.fetch_update(Relaxed, Relaxed, grown))?.ok()?;
        Some(self.bytes.get().cast::<u8>().wrapping_add(used.next_multiple_of(size)))
    }
}

/// The size of the blocks that serve `layout`, and their list.
fn class_of(layout: Layout) -> Option<(usize, &'static FreeList)> {
    let size = layout.size().max(layout.align()).max(SMALLEST);
    (size <= LARGEST).then(|| {
        let size = size.next_power_of_two();
        (size, &FREE[(size / SMALLEST).ilog2() as usize])
    })
}

/// Fresh zeroed memory, or null. Slack mapped for the sake of a large alignment is never touched or freed.
fn map(size: usize, align: usize) -> *mut u8 {
    let slack = if align > MAP_ALIGNMENT { align } else { 0 };
    crate::map_aside(size + slack)
        .or_else(|| crate::reserve::take(size + slack))
        .map_or(ptr::null_mut(), |start| start.map_addr(|start| start.next_multiple_of(align)))
}

// SAFETY: a block is on at most one list or with one caller. Chunks are aligned to their block size.
unsafe impl GlobalAlloc for PrivateAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some((size, list)) = class_of(layout) else { return map(layout.size(), layout.align()) };
        let chunk = size.max(CHUNK);
        let fresh =
            || FIRST_BLOCKS.take(size).map_or_else(|| (map(chunk, size), chunk / size), |block| (block, 1));
        let (block, blocks) = list.pop().unwrap_or_else(fresh);
        if blocks > 1 && !block.is_null() {
            // SAFETY: the rest of the run is unused.
            unsafe { list.push(block.add(size), blocks - 1) };
        }
        block
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on, and the block holds `layout.size()` bytes.
        unsafe {
            let block = self.alloc(layout);
            if !block.is_null() && class_of(layout).is_some() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives back a block that `alloc` made for this layout.
        unsafe {
            match class_of(layout) {
                Some((_, list)) => list.push(block, 1),
                None => drop(mm::munmap(block.cast(), layout.size())),
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises a live block of layout `old`, and a size valid for its alignment.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, old.align());
            match (class_of(old), class_of(new)) {
                (Some((before, _)), Some((after, _))) if before == after => return block,
                (None, None) if old.align() <= MAP_ALIGNMENT => {
                    if let Ok(moved) = mm::mremap(block.cast(), old.size(), size, MremapFlags::empty()) {
                        return moved.cast();
                    }
                }
                _ => {}
            }
            let moved = self.alloc(new);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, old.size().min(size));
                self.dealloc(block, old);
            }
            moved
        }
    }
}
