//! The buffers that hold the bytes which spans stand for.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use rustix::mm;
use tasio_persist::{Lease, Log, Part};
use tasio_queues::{ArenaView, Blob, Pin};

use super::hints::SpanMap;
use super::log_room;
use crate::policy;
use crate::range::{Range, range_at};
use crate::sys::pages;

/// Originals up to this size come from the library's heap.
const SMALL: usize = 16 << 10;
/// The most bytes of idle mappings that are kept for reuse. Fresh pages cost five times what copying into them does.
const POOL_BYTES: usize = 32 << 20;

static HELD: AtomicUsize = AtomicUsize::new(0);
static LAST_SERIAL: AtomicU64 = AtomicU64::new(0);
static POOLED: AtomicUsize = AtomicUsize::new(0);
tasio_interpose::sparse! {
    /// Idle mappings, four size classes to each power of two. Originals are dropped anywhere, even in
    /// signal handlers, so there is no lock.
    static POOL: [[AtomicUsize; 16]; 64] = [const { [const { AtomicUsize::new(0) }; 16] }; 64];
}

/// How many forks lie between the first process and this one.
pub(crate) static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The bytes that live originals take up.
pub(crate) fn held() -> usize {
    HELD.load(Relaxed)
}

/// Whether `len` bytes of shared memory may become an original. The child of a `fork` that bypassed libc makes none.
pub(crate) fn may_borrow(len: usize) -> bool {
    held() + len <= policy::MAX_HELD && SpanMap::get_owned().is_some()
}

/// Memory that is written once, from front to back, and then only read.
pub(crate) struct Original {
    memory: Range,
    kind: Kind,
    /// Zero until [`Self::serial`] is first called.
    serial: AtomicU64,
    /// Where the next input may go, or zero while some is arriving.
    unused_from: AtomicUsize,
}

enum Kind {
    Heap,
    Pooled,
    /// Holds pages taken from the program. A pipe may still refer to them, so they are never reused.
    Adopted,
    /// Lies in the memory that a connection shares with the service.
    Chunk(PinnedChunk),
    /// Is a spliced peer's, and sealed.
    Blob(#[expect(dead_code, reason = "it keeps the mapping")] Blob),
    /// Lies in the log of `--persist`.
    Leased(Lease),
}

/// A chunk of an arena. Only the process that pinned it unpins it.
struct PinnedChunk {
    pin: ManuallyDrop<Pin>,
    generation: u32,
}

impl Drop for PinnedChunk {
    /// A child drops one of its parent's only if a signal handler has forked in the middle of a call.
    fn drop(&mut self) {
        if self.generation == GENERATION.load(Relaxed) && SpanMap::get_owned().is_some() {
            // SAFETY: this is the only drop, and the last use.
            unsafe { ManuallyDrop::drop(&mut self.pin) };
        }
    }
}

impl Original {
    /// Room for `len` bytes, and their address. Large ones start at the same offset in a page as
    /// `like`, since some processors copy ten times slower between offsets that nearly match.
    pub(crate) fn with_room(len: usize, like: usize) -> Option<(Arc<Self>, usize)> {
        if tasio_interpose::is_short_of_memory() {
            return None;
        }
        if len <= SMALL {
            let block = Box::into_raw(Box::<[u8]>::new_uninit_slice(len)).expose_provenance();
            return Some((Self::new(block..block + len, Kind::Heap), block));
        }
        let offset = like % pages::size();
        if let Some(original) = log_room::lease(offset + len).map(Self::in_log) {
            let address = original.start() + offset;
            return Some((original, address));
        }
        let (size, slots) = class_of(offset + len);
        let start = slots.iter().find_map(|slot| take(slot, size)).or_else(|| map(size))?;
        Some((Self::new(start..start + size, Kind::Pooled), start + offset))
    }

    /// Absent pages for the program's own to be moved to.
    pub(crate) fn for_adoption(len: usize) -> Option<Arc<Self>> {
        Some(Self::new(range_at(map(len)?, len), Kind::Adopted))
    }

    pub(crate) fn in_chunk(pin: Pin) -> Arc<Self> {
        let memory = range_at(pin.bytes().as_ptr().expose_provenance(), Pin::LEN);
        let chunk = PinnedChunk { pin: ManuallyDrop::new(pin), generation: GENERATION.load(Relaxed) };
        Self::new(memory, Kind::Chunk(chunk))
    }

    pub(crate) fn in_blob(blob: Blob) -> Arc<Self> {
        Self::new(range_at(blob.bytes().as_ptr().expose_provenance(), blob.bytes().len()), Kind::Blob(blob))
    }

    pub(crate) fn in_log(lease: Lease) -> Arc<Self> {
        Self::new(range_at(lease.memory().expose_provenance(), lease.memory().len()), Kind::Leased(lease))
    }

    pub(crate) fn start(&self) -> usize {
        self.memory.start
    }

    /// A number that no other original of the process has had, or will have. It is never zero.
    pub(crate) fn serial(&self) -> u64 {
        if self.serial.load(Relaxed) == 0 {
            let _ = self.serial.compare_exchange(0, LAST_SERIAL.fetch_add(1, Relaxed) + 1, Relaxed, Relaxed);
        }
        self.serial.load(Relaxed)
    }

    /// The `len` bytes at `address` as a record can point to them, if the original lies in that log.
    pub(crate) fn part_of(&self, log: &Arc<Log>, address: usize, len: usize) -> Option<Part<'_>> {
        let Kind::Leased(lease) = &self.kind else { return None };
        lease.is_of(log).then_some(Part::Leased(lease, range_at(address - self.memory.start, len)))
    }

    /// Whether the child of a `fork` has its own copy, or one that cannot change.
    pub(crate) fn is_private(&self) -> bool {
        matches!(self.kind, Kind::Heap | Kind::Pooled | Kind::Adopted | Kind::Blob(_))
    }

    /// Whether it lies where it was received.
    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.kind, Kind::Chunk(_) | Kind::Blob(_))
    }

    /// Where the byte at `address` is in that arena, if the original is one of its chunks.
    pub(crate) fn offset_in(&self, arena: ArenaView, address: usize) -> Option<u32> {
        let Kind::Chunk(PinnedChunk { pin, .. }) = &self.kind else { return None };
        let within = u32::try_from(address - self.memory.start).ok()?;
        (pin.arena().view() == arena).then(|| pin.offset() + within)
    }

    /// The address of the byte at `offset` in that arena, if it is in this original.
    pub(crate) fn address_of(&self, arena: ArenaView, offset: u32) -> Option<usize> {
        let within = offset.checked_sub(self.offset_in(arena, self.memory.start)?)? as usize;
        (within < self.memory.len()).then(|| self.memory.start + within)
    }

    fn new(memory: Range, kind: Kind) -> Arc<Self> {
        HELD.fetch_add(memory.len(), Relaxed);
        Arc::new(Self { memory, kind, serial: AtomicU64::new(0), unused_from: AtomicUsize::new(0) })
    }

    /// Offers the room from `address` on to the next input. A borrowed original's room is not zIO's to give.
    pub(crate) fn offer_rest(&self, address: usize) {
        if !self.is_borrowed() {
            self.unused_from.store(address, Release);
        }
    }

    /// Takes the room on offer, if it starts at `address` and has `len` bytes.
    pub(crate) fn claim_rest(&self, address: usize, len: usize) -> bool {
        address + len <= self.memory.end
            && self.unused_from.compare_exchange(address, 0, AcqRel, Relaxed).is_ok()
    }
}

impl Drop for Original {
    fn drop(&mut self) {
        let start = self.memory.start;
        let size = self.memory.len();
        HELD.fetch_sub(size, Relaxed);
        match self.kind {
            Kind::Heap => {
                let block = ptr::with_exposed_provenance_mut::<MaybeUninit<u8>>(start);
                // SAFETY: `with_room` made this from such a box.
                let mut block = unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(block, size)) };
                // The heap is never unmapped, and the program may yet turn these bytes into a secret.
                block.fill(MaybeUninit::new(0));
                std::hint::black_box(&block);
            }
            Kind::Pooled if put_in_pool(start, size) => {}
            Kind::Pooled | Kind::Adopted => unmap(start, size),
            Kind::Chunk(_) | Kind::Blob(_) | Kind::Leased(_) => {}
        }
    }
}

fn class_of(len: usize) -> (usize, &'static [AtomicUsize]) {
    let size = len.next_multiple_of(1 << (len.ilog2() - 2));
    let class = 4 * (size / SMALL).ilog2() as usize + (size >> (size.ilog2() - 2)) % 4;
    (size, &POOL[class])
}

fn take(slot: &AtomicUsize, size: usize) -> Option<usize> {
    let start = if slot.load(Relaxed) == 0 { 0 } else { slot.swap(0, Acquire) };
    if start != 0 {
        POOLED.fetch_sub(size, Relaxed);
    }
    (start != 0).then_some(start)
}

fn put_in_pool(start: usize, size: usize) -> bool {
    let put = |slot: &AtomicUsize| slot.compare_exchange(0, start, Release, Relaxed).is_ok();
    let kept = POOLED.fetch_add(size, Relaxed) + size <= POOL_BYTES && class_of(size).1.iter().any(put);
    if !kept {
        POOLED.fetch_sub(size, Relaxed);
    }
    kept
}

/// Gives the idle mappings back to the kernel.
pub(crate) fn empty_pool() {
    for (class, slots) in POOL.iter().enumerate() {
        let size = (SMALL / 4 * (4 + class % 4)) << (class / 4);
        slots.iter().filter_map(|slot| take(slot, size)).for_each(|start| unmap(start, size));
    }
}

/// Originals are left out of core dumps, since old input lingers in them.
fn map(size: usize) -> Option<usize> {
    let start = tasio_interpose::map_aside(size)?.expose_provenance();
    if pages::set_dumped(&range_at(start, size), false).is_err() {
        unmap(start, size);
        return None;
    }
    Some(start)
}

fn unmap(start: usize, size: usize) {
    // SAFETY: `map` made this mapping, and nothing refers to it any more.
    let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(start), size) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_has_a_class_whose_size_the_pool_can_recover() {
        for len in (SMALL + 1..crate::policy::MAX_COPY + 8192).step_by(4093) {
            let (size, slots) = class_of(len);
            let class = POOL.iter().position(|class| ptr::eq(class.as_slice(), slots)).unwrap();
            assert!(len <= size && size <= len + len / 4);
            assert_eq!((SMALL / 4 * (4 + class % 4)) << (class / 4), size);
        }
    }

    #[test]
    fn the_rest_of_an_original_is_claimed_once() {
        let (original, start) = Original::with_room(100_000, 0).unwrap();
        assert!(!original.claim_rest(start, 10));
        original.offer_rest(start + 500);
        assert!(!original.claim_rest(start + 499, 10) && !original.claim_rest(start + 500, 200_000));
        assert!(original.claim_rest(start + 500, 99_500));
        assert!(!original.claim_rest(start + 500, 10));
    }
}
