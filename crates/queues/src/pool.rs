//! An arena's spare payload memory: chunks of two sizes, and bitmaps of those that are taken.
//!
//! There are enough chunks to fill every stream of the arena at once, so one connection can never take
//! what another has been promised. Only those in use take memory, and the lowest free one is always
//! taken first, which keeps them few and in cache.
//!
//! A stream's writer takes a chunk, and its reader gives it back. A chunk can have further owners, and
//! then goes back with the last. Neither step retries, so no rival can make one fail or keep it going. A
//! process that dies as an owner leaks that chunk until the arena goes.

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
    /// Those that have been taken since their pages were last freed.
    resident: AtomicU64,
}

#[derive(Default)]
#[repr(C)]
struct Bounds {
    /// How many of the last chunks may not be taken.
    withheld: AtomicU32,
    /// One more than the highest index taken since the service last asked.
    high_water: AtomicU32,
}

#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub(crate) struct Pool {
    bounds: [Bounds; 2],
    /// If not zero, the pool is under pressure while this many large chunks are taken.
    pressure_at: AtomicU32,
    /// Whether a stream has been found under pressure since the service last relieved them.
    was_under_pressure: AtomicU32,
    medium: Line<[Bitmaps; MEDIUM_CHUNKS.div_ceil(64) as usize]>,
    large: Line<[Bitmaps; LARGE_CHUNKS.div_ceil(64) as usize]>,
    /// How many owners each chunk has, the medium ones first.
    owners: [AtomicU32; (MEDIUM_CHUNKS + LARGE_CHUNKS) as usize],
}

/// The chunks of one size.
#[derive(Clone, Copy)]
struct Class<'a> {
    start: u32,
    size: u32,
    count: u32,
    bounds: &'a Bounds,
    bitmaps: &'a [Bitmaps],
    owners: &'a [AtomicU32],
}

impl Class<'_> {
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

    /// The search passes a chunk only while another has it. So it finds one of the first `n` unless `n`
    /// others have a chunk or are looking for one, however many races it loses.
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

    fn taken(self) -> u32 {
        self.bitmaps.iter().map(|bitmaps| bitmaps.taken.load(Ordering::Relaxed).count_ones()).sum()
    }

    /// Hands `discard` the free chunks from index `keep` on that have pages, until it says to stop. Chunks
    /// that share a page go together, and only when all of them are free.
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

/// How many of the first chunks of each size an arena has had a use for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HighWater([u32; 2]);

impl HighWater {
    /// The mark for two periods together.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self([0, 1].map(|class| self.0[class].max(other.0[class])))
    }
}

impl Pool {
    #[inline]
    fn medium(&self) -> Class<'_> {
        Class {
            start: POOL_START,
            size: MEDIUM,
            count: MEDIUM_CHUNKS,
            bounds: &self.bounds[0],
            bitmaps: &*self.medium,
            owners: &self.owners[..MEDIUM_CHUNKS as usize],
        }
    }

    #[inline]
    fn large(&self) -> Class<'_> {
        Class {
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
    fn locate(&self, offset: u32) -> Option<(Class<'_>, usize)> {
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

    /// Withholds all but the first `count` chunks of the size `chunk`, and says where those lie.
    pub(crate) fn restrict(&self, chunk: u32, count: u32) -> Span {
        let (kept, other) =
            if chunk == LARGE { (self.large(), self.medium()) } else { (self.medium(), self.large()) };
        other.bounds.withheld.store(other.count, Ordering::Relaxed);
        kept.bounds.withheld.store(kept.count - count, Ordering::Relaxed);
        kept.chunks(0, count)
    }

    /// Gives up one owner's share of the chunk at `offset`, if it is one of the pool's.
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

    /// Whether this offset lies in one of the large chunks that are kept for filling streams.
    pub(crate) fn is_beyond_pins(offset: u32) -> bool {
        offset >= LARGE_START && Self::pinnable_chunk_at(offset).is_none()
    }

    /// Gives a chunk one more owner. Only one that has it already may do so.
    pub(crate) fn share(&self, offset: u32) {
        if let Some((class, index)) = self.locate(offset) {
            class.owners[index].fetch_add(1, Ordering::AcqRel);
        }
    }

    /// Gives the chunk in which this offset lies one more owner, if it has any. Whose it is by now is for the
    /// caller to check afterwards. Only clients call this, since a rival can make it try again.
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

    /// The bytes in the chunks that are taken.
    pub(crate) fn bytes_taken(&self) -> u64 {
        [self.medium(), self.large()]
            .iter()
            .map(|class| u64::from(class.taken()) * u64::from(class.size))
            .sum()
    }

    /// Puts the pool under pressure for as long as about this many bytes are taken.
    pub(crate) fn set_budget(&self, bytes: u64) {
        let in_medium_chunks = u64::from(self.medium().taken()) * u64::from(MEDIUM);
        let chunks = bytes.saturating_sub(in_medium_chunks) / u64::from(LARGE);
        self.pressure_at.store(u32::try_from(chunks).unwrap_or(u32::MAX).max(1), Ordering::Relaxed);
    }

    /// Whether streams should keep their backlogs small. Chunks are taken in order, so the first that is
    /// free tells how many are not.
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

    /// Whether a pressure that some stream has followed is over. Each is reported once.
    pub(crate) fn take_end_of_pressure(&self) -> bool {
        !self.is_under_pressure() && self.was_under_pressure.swap(0, Ordering::Acquire) != 0
    }

    /// The mark since this was last asked.
    pub(crate) fn take_high_water(&self) -> HighWater {
        HighWater(self.bounds.each_ref().map(|bounds| bounds.high_water.swap(0, Ordering::Relaxed)))
    }

    /// Hands `discard` up to `most` runs of whole pages from the free chunks above `keep`, and says whether
    /// there may be more.
    pub(crate) fn trim(
        &self,
        keep: HighWater,
        most: usize,
        page: u32,
        mut discard: impl FnMut(Span),
    ) -> bool {
        let mut left = most;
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
    use crate::mapping::PRETENDED_PAGE;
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
        PRETENDED_PAGE.set(Some(64 << 10));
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
        PRETENDED_PAGE.set(Some(64 << 10));
        let arena = Arc::new(Arena::create().unwrap().0);
        let end = End::new(arena.clone(), 0, Side::First);
        let (pipe, mut cursor) = (end.outgoing(), end.outgoing().staged());
        pipe.reserve(cursor, 5000).unwrap();
        pipe.write(&mut cursor, &[7; 5000]).unwrap();
        pipe.publish(cursor);
        pipe.release(&mut pipe.released(), 5000).unwrap();
        pipe.free_idle_chunk(ClientId::MAX);
        let chunk = arena.pool().medium().chunks(0, 1);
        assert_eq!(first_byte(&arena, chunk), 7);
        arena.trim(HighWater::default(), 100);
        assert_eq!(first_byte(&arena, chunk), 0);
    }
}
