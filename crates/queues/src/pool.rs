//! An arena's spare payload memory: chunks of two sizes, and bitmaps of those that are taken.
//!
//! There are enough chunks to fill every stream of the arena at once, so one connection can never take what another has
//! been promised. A chunk takes memory only once it is used. The lowest free one is always taken first, which keeps the
//! used ones few and in cache.
//!
//! A stream's writer takes a chunk, and its reader gives it back. Chunks are reference-counted: one with further owners
//! is freed by the last. Neither step is a retry loop, so another process cannot make it fail or spin. A process that
//! dies as an owner leaks that chunk until the arena is retired.

use crate::sync::{AtomicU32, AtomicU64, Line, Ordering};
use crate::{MAX_BACKLOG, SLOTS};

/// A run of bytes in an arena.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) offset: u32,
    pub(crate) len: u32,
}

pub(crate) const MEDIUM: u32 = 16 << 10;
pub(crate) const LARGE: u32 = 256 << 10;

/// A stream takes medium chunks up to this backlog, and large ones beyond it.
pub(crate) const MEDIUM_BACKLOG: u32 = 8 * MEDIUM;

#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
const STREAMS: u32 = 2 * SLOTS as u32;

/// Only the first large chunks can be pinned or referred to, which leaves the rest to back the streams.
const PINNABLE_CHUNKS: u32 = 1536;

/// A backlog starts anywhere in its first chunk, so each stream needs one chunk more than covers it.
const MEDIUM_CHUNKS: u32 = if cfg!(loom) { 4 } else { STREAMS * (MEDIUM_BACKLOG / MEDIUM + 1) };
const LARGE_CHUNKS: u32 = if cfg!(loom) { 2 } else { STREAMS * (MAX_BACKLOG / LARGE + 1) + PINNABLE_CHUNKS };

/// Where the pool's chunks start and end in the arena.
pub(crate) const POOL_START: u32 = 4 << 20;
pub(crate) const POOL_END: u32 = LARGE_START + LARGE_CHUNKS * LARGE;
const LARGE_START: u32 = POOL_START + MEDIUM_CHUNKS * MEDIUM;

/// The state of 64 neighbouring chunks.
#[derive(Default)]
#[repr(C)]
struct Bitmaps {
    taken: AtomicU64,
    /// The chunks that have been taken since their pages were last freed.
    resident: AtomicU64,
}

#[derive(Default)]
#[repr(C)]
struct ClassLimits {
    /// How many of the last chunks may not be taken.
    withheld: AtomicU32,
    /// One more than the highest index taken since the service last asked.
    high_water: AtomicU32,
}

/// Which of an arena's chunks are taken.
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct Pool {
    bounds: [ClassLimits; 2],
    /// If not zero, the pool is under pressure while this many large chunks are taken.
    pressure_at: AtomicU32,
    /// Whether any stream has lowered its limit since the service last restored them all.
    was_under_pressure: AtomicU32,
    medium: Line<[Bitmaps; MEDIUM_CHUNKS.div_ceil(64) as usize]>,
    large: Line<[Bitmaps; LARGE_CHUNKS.div_ceil(64) as usize]>,
    /// How many owners each chunk has, the medium ones first.
    owners: [AtomicU32; (MEDIUM_CHUNKS + LARGE_CHUNKS) as usize],
}

/// The chunks of one size.
#[derive(Clone, Copy)]
struct SizeClass<'a> {
    start: u32,
    size: u32,
    count: u32,
    bounds: &'a ClassLimits,
    bitmaps: &'a [Bitmaps],
    owners: &'a [AtomicU32],
}

impl SizeClass<'_> {
    fn chunks(self, first: u32, count: u32) -> Span {
        Span { offset: self.start + first * self.size, len: count * self.size }
    }

    /// The lowest index, from `from` on, of a chunk that is not taken.
    #[inline]
    fn next_free(self, from: u32) -> Option<u32> {
        let mut passed = (1u64 << (from % 64)) - 1;
        for (word, bitmaps) in (from / 64..).zip(self.bitmaps.get(from as usize / 64..)?) {
            let taken = bitmaps.taken.load(Ordering::Relaxed) | std::mem::take(&mut passed);
            if taken != u64::MAX {
                return Some(word * 64 + taken.trailing_ones());
            }
        }
        None
    }

    /// Takes the lowest free chunk. The search skips a chunk only while another caller has it, so however many races it
    /// loses, it finds one of the first `n` unless `n` others hold a chunk or are looking for one.
    fn take(self) -> Option<Span> {
        let available = self.count.saturating_sub(self.bounds.withheld.load(Ordering::Relaxed));
        let mut from = 0;
        loop {
            let index = self.next_free(from).filter(|&index| index < available)?;
            let bitmaps = &self.bitmaps[index as usize / 64];
            let bit = 1 << (index % 64);
            if bitmaps.taken.fetch_or(bit, Ordering::Acquire) & bit != 0 {
                from = index + 1;
                continue;
            }
            self.owners[index as usize].store(1, Ordering::Release);
            if bitmaps.resident.load(Ordering::Relaxed) & bit == 0 {
                bitmaps.resident.fetch_or(bit, Ordering::Relaxed);
            }
            if self.bounds.high_water.load(Ordering::Relaxed) <= index {
                self.bounds.high_water.store(index + 1, Ordering::Relaxed);
            }
            return Some(self.chunks(index, 1));
        }
    }

    fn bytes_taken(self) -> u64 {
        let counts = self.bitmaps.iter().map(|bitmaps| bitmaps.taken.load(Ordering::Relaxed).count_ones());
        u64::from(counts.sum::<u32>()) * u64::from(self.size)
    }

    /// Passes `discard` the resident free chunks from index `keep` on, until it returns false. Chunks that share a page
    /// go together, and only when all of them are free. They are marked taken meanwhile, so that nobody writes to them.
    fn trim(self, keep: u32, page: u32, discard: &mut impl FnMut(Span) -> bool) {
        let group = (page / self.size).clamp(1, 64);
        for (word, bitmaps) in (0..).zip(self.bitmaps).skip(keep as usize / 64) {
            if bitmaps.resident.load(Ordering::Relaxed) == 0 {
                continue;
            }
            for first in (word * 64..(word + 1) * 64).step_by(group as usize).filter(|&first| first >= keep) {
                let mask = u64::MAX >> (64 - group) << (first % 64);
                let taken = bitmaps.taken.load(Ordering::Relaxed);
                if bitmaps.resident.load(Ordering::Relaxed) & mask == 0 || taken & mask != 0 {
                    continue;
                }
                let claim =
                    bitmaps.taken.compare_exchange(taken, taken | mask, Ordering::Acquire, Ordering::Relaxed);
                if claim.is_err() {
                    continue;
                }
                let goes_on = discard(self.chunks(first, group));
                bitmaps.resident.fetch_and(!mask, Ordering::Relaxed);
                bitmaps.taken.fetch_and(!mask, Ordering::Release);
                if !goes_on {
                    return;
                }
            }
        }
    }
}

/// For each size of chunk, one more than the highest index that was taken in some period.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HighWater([u32; 2]);

impl HighWater {
    /// The high-water mark of two periods together.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self([0, 1].map(|class| self.0[class].max(other.0[class])))
    }
}

impl Pool {
    #[inline]
    fn medium(&self) -> SizeClass<'_> {
        SizeClass {
            start: POOL_START,
            size: MEDIUM,
            count: MEDIUM_CHUNKS,
            bounds: &self.bounds[0],
            bitmaps: &*self.medium,
            owners: &self.owners[..MEDIUM_CHUNKS as usize],
        }
    }

    #[inline]
    fn large(&self) -> SizeClass<'_> {
        SizeClass {
            start: LARGE_START,
            size: LARGE,
            count: LARGE_CHUNKS,
            bounds: &self.bounds[1],
            bitmaps: &*self.large,
            owners: &self.owners[MEDIUM_CHUNKS as usize..],
        }
    }

    /// The class and the index of the chunk in which this offset lies.
    #[inline]
    fn locate(&self, offset: u32) -> Option<(SizeClass<'_>, usize)> {
        let class = if offset >= LARGE_START { self.large() } else { self.medium() };
        let index = offset.checked_sub(class.start)? / class.size;
        (index < class.count).then_some((class, index as usize))
    }

    pub(crate) fn take_medium(&self) -> Option<Span> {
        self.medium().take()
    }

    pub(crate) fn take_large(&self) -> Option<Span> {
        self.large().take()
    }

    /// How many chunks of this size there are.
    pub(crate) fn count(size: u32) -> u32 {
        if size == LARGE { LARGE_CHUNKS } else { MEDIUM_CHUNKS }
    }

    /// Withholds all but the first `count` chunks of the size `chunk`, and returns where those lie.
    pub(crate) fn restrict(&self, chunk: u32, count: u32) -> Span {
        let (kept, other) =
            if chunk == LARGE { (self.large(), self.medium()) } else { (self.medium(), self.large()) };
        other.bounds.withheld.store(other.count, Ordering::Relaxed);
        kept.bounds.withheld.store(kept.count - count, Ordering::Relaxed);
        kept.chunks(0, count)
    }

    /// Drops one reference to the chunk at `offset`, and frees it with the last. An offset outside the pool is ignored.
    pub(crate) fn give_back(&self, offset: u32) {
        if let Some((class, index)) = self.locate(offset)
            && class.owners[index].fetch_sub(1, Ordering::AcqRel) == 1
        {
            class.bitmaps[index / 64].taken.fetch_and(!(1 << (index % 64)), Ordering::Release);
        }
    }

    /// The chunk in which this offset lies, if it is one that can be pinned.
    pub(crate) fn pinnable_chunk_at(offset: u32) -> Option<Span> {
        let index = offset.checked_sub(LARGE_START)? / LARGE;
        (index < PINNABLE_CHUNKS).then(|| Span { offset: LARGE_START + index * LARGE, len: LARGE })
    }

    /// Whether this offset lies in one of the large chunks that cannot be pinned, and so are always available to
    /// streams.
    pub(crate) fn is_beyond_pins(offset: u32) -> bool {
        offset >= LARGE_START && Self::pinnable_chunk_at(offset).is_none()
    }

    /// Adds a reference to a chunk. The caller must hold one already.
    pub(crate) fn share(&self, offset: u32) {
        if let Some((class, index)) = self.locate(offset) {
            class.owners[index].fetch_add(1, Ordering::AcqRel);
        }
    }

    /// Adds a reference to the chunk at this offset, unless it is free. The caller must then check that the chunk has
    /// not been reused. Only clients call this, since another process can make it retry.
    pub(crate) fn try_share(&self, offset: u32) -> bool {
        self.locate(offset).is_some_and(|(class, index)| {
            let add_one = |owners: u32| owners.checked_add(1).filter(|_| owners != 0);
            class.owners[index].fetch_update(Ordering::AcqRel, Ordering::Acquire, add_one).is_ok()
        })
    }

    pub(crate) fn is_shared(&self, offset: u32) -> bool {
        self.locate(offset).is_some_and(|(class, index)| class.owners[index].load(Ordering::Acquire) > 1)
    }

    /// Whether this is all of one of the pool's chunks.
    pub(crate) fn is_chunk(span: Span) -> bool {
        span.offset >= POOL_START && span.len == if span.offset >= LARGE_START { LARGE } else { MEDIUM }
    }

    /// The bytes in the chunks that streams and pins hold.
    pub fn bytes_taken(&self) -> u64 {
        self.medium().bytes_taken() + self.large().bytes_taken()
    }

    /// Puts the pool under pressure for as long as about this many bytes are taken. Streams then keep small backlogs.
    pub fn set_budget(&self, bytes: u64) {
        let chunks = bytes.saturating_sub(self.medium().bytes_taken()) / u64::from(LARGE);
        self.pressure_at.store(u32::try_from(chunks).unwrap_or(u32::MAX).max(1), Ordering::Relaxed);
    }

    /// Whether streams should keep their backlogs small. Chunks are taken lowest first, so the index of the first free
    /// one estimates how many are taken.
    fn is_under_pressure(&self) -> bool {
        let threshold = self.pressure_at.load(Ordering::Relaxed);
        threshold != 0 && self.large().next_free(0).is_none_or(|index| index >= threshold)
    }

    /// Sets a stream's `flag` to whether the pool is under pressure.
    pub(crate) fn follow_pressure(&self, flag: &AtomicU32) {
        let is_under_pressure = self.is_under_pressure();
        flag.store(is_under_pressure.into(), Ordering::Relaxed);
        if is_under_pressure {
            self.was_under_pressure.store(1, Ordering::Release);
        }
    }

    /// Whether memory pressure has lowered some stream's limit and has ended since the last call. The caller must then
    /// call [`clear_pressure`](crate::Stream::clear_pressure) on each stream, since a full one takes no chunk and so
    /// would not notice.
    pub fn take_end_of_pressure(&self) -> bool {
        !self.is_under_pressure() && self.was_under_pressure.swap(0, Ordering::Acquire) != 0
    }

    /// The high-water mark since the last call.
    pub fn take_high_water(&self) -> HighWater {
        HighWater(self.bounds.each_ref().map(|bounds| bounds.high_water.swap(0, Ordering::Relaxed)))
    }

    /// Passes `discard` up to `max` runs of whole pages from the free chunks above `keep`. Returns whether there may
    /// be more.
    pub(crate) fn trim(&self, keep: HighWater, max: usize, page: u32, mut discard: impl FnMut(Span)) -> bool {
        let mut left = max;
        for (class, keep) in [(self.large(), keep.0[1]), (self.medium(), keep.0[0])] {
            if left != 0 {
                class.trim(keep, page, &mut |pages| {
                    discard(pages);
                    left -= 1;
                    left != 0
                });
            }
        }
        left == 0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::mapping::SIMULATED_PAGE_SIZE;
    use crate::{Arena, ClientId, End, Side};

    #[test]
    fn racing_threads_lose_no_chunk_and_are_never_refused_one() {
        const THREADS: u32 = 4;
        let (arena, _fd) = Arena::create().unwrap();
        let pool = arena.pool();
        pool.restrict(MEDIUM, THREADS);
        std::thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    for _ in 0..200_000 {
                        pool.give_back(pool.take_medium().unwrap().offset);
                    }
                });
            }
        });
        assert_eq!(pool.bytes_taken(), 0);
    }

    #[test]
    fn spare_chunks_keep_their_pages_only_below_the_high_water_mark() {
        let (arena, _fd) = Arena::create().unwrap();
        let pool = arena.pool();
        let chunks = [(); 5].map(|()| pool.take_large().unwrap());
        for chunk in chunks {
            pool.give_back(chunk.offset);
        }
        pool.take_high_water();
        pool.give_back(pool.take_large().unwrap().offset);
        let mut discarded = Vec::new();
        assert!(!pool.trim(pool.take_high_water(), 100, 4096, |pages| discarded.push(pages)));
        assert_eq!(discarded, chunks[1..]);
    }

    /// The first byte of a chunk, which is zero once its pages have been freed.
    fn first_byte(arena: &Arena, chunk: Span) -> u8 {
        let mut byte = [0];
        arena.payload(chunk).unwrap().copy_to(&mut byte);
        byte[0]
    }

    #[test]
    fn a_page_of_several_chunks_is_freed_only_when_all_of_them_are() {
        SIMULATED_PAGE_SIZE.set(Some(64 << 10));
        let (arena, _fd) = Arena::create().unwrap();
        let chunks = [(); 8].map(|()| arena.pool().take_medium().unwrap());
        for (index, chunk) in chunks.into_iter().enumerate() {
            arena.payload(chunk).unwrap().fill_from(&[7]);
            if index != 2 {
                arena.pool().give_back(chunk.offset);
            }
        }
        arena.trim(HighWater::default(), 100);
        assert_eq!(chunks.map(|chunk| first_byte(&arena, chunk)), [7, 7, 7, 7, 0, 0, 0, 0]);
    }

    #[test]
    fn an_idle_stream_never_discards_part_of_a_page() {
        SIMULATED_PAGE_SIZE.set(Some(64 << 10));
        let arena = Arc::new(Arena::create().unwrap().0);
        let end = End::new(arena.clone(), 0, Side::First);
        let (stream, mut cursor) = (end.outgoing(), end.outgoing().staged());
        stream.reserve(cursor, 5000).unwrap();
        stream.write(&mut cursor, &[7; 5000]).unwrap();
        stream.publish(cursor);
        stream.release(&mut stream.released(), 5000).unwrap();
        stream.free_idle_chunk(ClientId::MAX);
        let chunk = arena.pool().medium().chunks(0, 1);
        assert_eq!(first_byte(&arena, chunk), 7);
        arena.trim(HighWater::default(), 100);
        assert_eq!(first_byte(&arena, chunk), 0);
    }
}
