//! The shared memory in which connections live: a table of slots, and the payload behind them.

mod pins;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};

pub use self::pins::{ArenaView, Pin};
use crate::mapping::{HUGE_PAGE, page_size};
use crate::pool::{POOL_END, POOL_START, Pool, Span};
use crate::stream::INLINE_CHUNK;
use crate::sync::{AtomicU32, Line, Ordering, fence, join, split};
use crate::{BufferQuota, Bytes, Corrupt, Endpoint, HighWater, Mapping, Shareable, Stream};

/// How many connections an arena holds.
pub const SLOTS: usize = 256;

/// Where the streams' inline chunks start, after the header. The header and these chunks fill one huge page.
#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
const INLINE_START: u32 = (HUGE_PAGE - SLOTS * 4 * INLINE_CHUNK as usize) as u32;
#[cfg(not(loom))]
const _: () = assert!(size_of::<ArenaHeader>() <= INLINE_START as usize);
const _: () = assert!(INLINE_START as usize + SLOTS * 4 * INLINE_CHUNK as usize <= POOL_START as usize);

/// Names an arena. A service never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ArenaId(pub u32);

/// One of the two ends of a slot, or of a splice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    /// A slot's client, or the end of a splice that was offered first.
    First,
    /// The fast path, or the other end of a splice.
    Second,
}

impl Side {
    /// The other end.
    #[inline]
    pub fn other(self) -> Self {
        match self {
            Self::First => Self::Second,
            Self::Second => Self::First,
        }
    }
}

/// Where a connection lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The arena.
    pub arena: ArenaId,
    /// The slot in it.
    pub slot: u8,
}

impl Place {
    pub(crate) fn encode(self) -> u64 {
        join(self.arena.0, self.slot.into())
    }

    pub(crate) fn decode(word: u64) -> Self {
        let (arena, rest) = split(word);
        let [slot, ..] = rest.to_le_bytes();
        Self { arena: ArenaId(arena), slot }
    }
}

/// One connection. Each side writes the stream of its own index.
#[repr(C)]
pub(crate) struct Slot {
    pub(crate) endpoints: [Endpoint; 2],
    pub(crate) streams: [Stream; 2],
    /// Pads a slot to an odd number of cache lines, which spreads slots over the cache's sets.
    _padding: Line<AtomicU32>,
}

#[repr(C)]
struct ArenaHeader {
    /// Set until the service retires the arena.
    live: Line<AtomicU32>,
    /// If not zero, the largest buffer that the pool is sure to back for every stream.
    largest_buffer: AtomicU32,
    /// How many [`Pin`]s there are, in all processes.
    pins: AtomicU32,
    pool: Pool,
    slots: [Slot; SLOTS],
}

// SAFETY: `repr(C)` throughout, and atomics alone.
unsafe impl Shareable for ArenaHeader {}

/// A mapped arena. It spans about 2.6 GiB of addresses, and takes memory only where it is used.
#[derive(Debug)]
pub struct Arena {
    mapping: Mapping,
    view: ArenaView,
    /// Bounds on the payload that this process will touch, whatever an extent says: inline chunks up to `inline_end`,
    /// and pool chunks in the span `chunks`. They are private, so that no client can widen the service's.
    inline_end: std::sync::atomic::AtomicU32,
    chunks: std::sync::atomic::AtomicU64,
}

impl Arena {
    /// The memory that an arena takes before its first connection: its pool's tables, the pages that
    /// slots fill only in part, and page tables.
    pub const BASE_BYTES: usize = size_of::<Pool>() + (32 << 10);

    /// The memory that a connection takes outside the pool.
    pub const SLOT_BYTES: usize = size_of::<Slot>() + 4 * INLINE_CHUNK as usize;

    fn new(mapping: Mapping) -> Self {
        Self { view: ArenaView::of(&mapping), mapping, inline_end: POOL_END.into(), chunks: 0.into() }
    }

    /// Makes an arena, and the descriptor that grants it.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let (mapping, fd) = Mapping::create("tasio-arena", POOL_END as usize)?;
        let arena = Self::new(mapping);
        arena.header().live.store(1, Ordering::Relaxed);
        Ok((arena, fd))
    }

    /// Gives all the slots their memory at once, in a huge page, if the kernel has one to give.
    pub fn use_huge_page(&self) {
        self.mapping.collapse_start();
    }

    /// Maps an arena that the service granted.
    pub fn open(fd: BorrowedFd<'_>) -> io::Result<Self> {
        Mapping::open(fd, POOL_END as usize).map(Self::new)
    }

    #[inline]
    fn header(&self) -> &ArenaHeader {
        self.mapping.header()
    }

    #[inline]
    pub(crate) fn slot(&self, slot: u8) -> &Slot {
        &self.header().slots[usize::from(slot)]
    }

    /// The memory from which its streams take their chunks.
    #[inline]
    pub fn pool(&self) -> &Pool {
        &self.header().pool
    }

    /// The offset of the two inline chunks of the stream that `writer` writes.
    #[inline]
    pub(crate) fn inline_offset(slot: u8, writer: Side) -> u32 {
        INLINE_START + (u32::from(slot) * 2 + writer as u32) * 2 * INLINE_CHUNK
    }

    #[inline]
    pub(crate) fn payload(&self, span: Span) -> Result<Bytes<'_>, Corrupt> {
        let end = u64::from(span.offset) + u64::from(span.len);
        let is_inline = span.offset >= INLINE_START && end <= self.inline_end.load(Ordering::Relaxed).into();
        let in_chunks = || {
            let (offset, len) = split(self.chunks.load(Ordering::Relaxed));
            span.offset >= offset && end <= u64::from(offset + len)
        };
        let bytes = self.mapping.bytes(span.offset as usize, span.len as usize);
        bytes.filter(|_| is_inline || in_chunks()).ok_or(Corrupt("an extent outside the arena"))
    }

    /// Limits the arena to the slots up to `last`, each with this quota. From now on, this process treats any payload
    /// beyond that as corrupt. `last` must never decrease.
    pub fn set_quota(&self, quota: BufferQuota, last: u8) {
        let slots = u32::from(last) + 1;
        let chunks = self.pool().restrict(quota.chunk, slots * quota.chunks());
        self.header().largest_buffer.store(quota.buffer(), Ordering::Relaxed);
        self.inline_end.store(INLINE_START + slots * 4 * INLINE_CHUNK, Ordering::Relaxed);
        self.chunks.store(join(chunks.offset, chunks.len), Ordering::Relaxed);
    }

    /// The most that any stream may hold, if the arena is under a quota.
    pub fn largest_buffer(&self) -> Option<u32> {
        Some(self.header().largest_buffer.load(Ordering::Relaxed)).filter(|&bytes| bytes != 0)
    }

    /// Empties a slot that nobody holds any more. Like [`Self::retire`], it is memory-safe at any time: payload is only
    /// ever copied, and a remaining holder sees that the [generation](Endpoint::generation) has changed.
    pub fn clear_slot(&self, slot: u8) {
        let Slot { endpoints, streams, .. } = self.slot(slot);
        endpoints.iter().for_each(Endpoint::clear);
        for stream in streams {
            stream.clear(self.pool());
        }
    }

    /// Frees the pages of up to `max` spare chunks above `keep`. Returns whether there may be more.
    pub fn trim(&self, keep: HighWater, max: usize) -> bool {
        let page = u32::try_from(page_size()).unwrap_or(u32::MAX);
        self.pool().trim(keep, max, page, |pages| self.payload(pages).map_or((), Bytes::discard))
    }

    /// Frees an empty arena's pages, also for the processes that still map it. If clients `may_pin` chunks in this
    /// arena, pinned chunks stay until the last pin goes.
    pub fn retire(&self, may_pin: bool) {
        self.header().live.store(0, Ordering::Relaxed);
        // A process that pins a chunk at this moment either sees the store above, or is seen by the load below.
        fence(Ordering::SeqCst);
        if self.has_pins() && may_pin {
            self.trim(HighWater::default(), usize::MAX);
        } else {
            self.discard();
        }
    }

    fn discard(&self) {
        self.mapping.bytes(0, POOL_END as usize).expect("that is the whole arena").discard();
    }

    /// Whether the service has retired the arena, so that it can be unmapped.
    pub fn is_retired(&self) -> bool {
        self.header().live.load(Ordering::Relaxed) == 0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn no_client_can_lead_the_service_beyond_a_quota() {
        let (service, fd) = Arena::create().unwrap();
        let client = Arena::open(std::os::fd::AsFd::as_fd(&fd)).unwrap();
        service.set_quota(BufferQuota::MIN, 0);
        let granted: Vec<_> = std::iter::from_fn(|| client.pool().take_medium()).collect();
        assert_eq!((granted.len(), client.pool().take_large()), (4, None));
        assert!(granted.iter().all(|&chunk| service.payload(chunk).is_ok()));

        client.set_quota(BufferQuota::MIN, u8::MAX);
        let others_inline = Span { offset: Arena::inline_offset(1, Side::First), len: 1 };
        for span in [client.pool().take_medium().unwrap(), others_inline, Span { offset: 0, len: 1 }] {
            assert!(service.payload(span).is_err(), "{span:?}");
        }
    }
}
