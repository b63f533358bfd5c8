//! The shared memory in which connections live: a table of slots, and the payload behind them.

mod pins;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use serde::{Deserialize, Serialize};

pub use self::pins::{ArenaView, Pin};
use crate::mapping::{HUGE_PAGE, page_size};
use crate::pool::{POOL_END, POOL_START, Pool, Span};
use crate::stream::HOME;
use crate::sync::{AtomicU32, Line, Ordering, fence, join, split};
use crate::{BufferQuota, Bytes, Corrupt, Endpoint, HighWater, Mapping, Shareable, Stream};

/// How many connections an arena holds.
pub const SLOTS: usize = 256;

/// Where the streams' own chunks start, after the header. The two together fill a huge page.
#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
const HOMES: u32 = (HUGE_PAGE - SLOTS * 4 * HOME as usize) as u32;
#[cfg(not(loom))]
const _: () = assert!(size_of::<Header>() <= HOMES as usize);
const _: () = assert!(HOMES as usize + SLOTS * 4 * HOME as usize <= POOL_START as usize);

/// Names an arena. A service never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ArenaId(pub u32);

/// One of a slot's two ends. A client that talks to the fast path is always `First`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    /// The only client, or the connecting one of a spliced pair.
    First,
    /// The fast path, or the accepting client of a spliced pair.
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

/// Where one end of a connection lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The arena.
    pub arena: ArenaId,
    /// The slot in it.
    pub slot: u8,
    /// The end of that slot.
    pub side: Side,
}

impl Place {
    pub(crate) fn encode(self) -> u64 {
        join(self.arena.0, u32::from_le_bytes([self.slot, self.side as u8, 0, 0]))
    }

    pub(crate) fn decode(word: u64) -> Self {
        let (arena, rest) = split(word);
        let [slot, side, ..] = rest.to_le_bytes();
        Self { arena: ArenaId(arena), slot, side: if side == 0 { Side::First } else { Side::Second } }
    }
}

/// One connection. Each side writes the stream of its own index.
#[repr(C)]
pub(crate) struct Slot {
    pub(crate) endpoints: [Endpoint; 2],
    pub(crate) streams: [Stream; 2],
    /// Makes a slot an odd number of cache lines, which spreads slots over the cache.
    _stagger: Line<AtomicU32>,
}

#[repr(C)]
struct Header {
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
unsafe impl Shareable for Header {}

/// A mapped arena. It spans about 2.6 GiB of addresses, and takes memory only where it is used.
#[derive(Debug)]
pub struct Arena {
    mapping: Mapping,
    view: ArenaView,
    /// The payload that this process will touch, whatever an extent says: up to `homes_end`, and
    /// the span `chunks`. These are not shared, so that no client can widen the service's.
    homes_end: std::sync::atomic::AtomicU32,
    chunks: std::sync::atomic::AtomicU64,
}

impl Arena {
    /// The memory that an arena takes before its first connection: its pool's tables, the pages that
    /// slots fill only in part, and page tables.
    pub const BASE_BYTES: usize = size_of::<Pool>() + (32 << 10);

    /// The memory that a connection takes outside the pool.
    pub const SLOT_BYTES: usize = size_of::<Slot>() + 4 * HOME as usize;

    fn new(mapping: Mapping) -> Self {
        Self { view: ArenaView::of(&mapping), mapping, homes_end: POOL_END.into(), chunks: 0.into() }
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
    fn header(&self) -> &Header {
        self.mapping.header()
    }

    #[inline]
    pub(crate) fn slot(&self, slot: u8) -> &Slot {
        &self.header().slots[usize::from(slot)]
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Pool {
        &self.header().pool
    }

    /// The offset of the two chunks that belong to the stream which `writer` writes.
    #[inline]
    pub(crate) fn home(slot: u8, writer: Side) -> u32 {
        HOMES + (u32::from(slot) * 2 + writer as u32) * 2 * HOME
    }

    #[inline]
    pub(crate) fn payload(&self, span: Span) -> Result<Bytes<'_>, Corrupt> {
        let end = u64::from(span.offset) + u64::from(span.len);
        let at_home = span.offset >= HOMES && end <= self.homes_end.load(Ordering::Relaxed).into();
        let in_chunks = || {
            let (offset, len) = split(self.chunks.load(Ordering::Relaxed));
            span.offset >= offset && end <= u64::from(offset + len)
        };
        let bytes = self.mapping.bytes(span.offset as usize, span.len as usize);
        bytes.filter(|_| at_home || in_chunks()).ok_or(Corrupt("an extent outside the arena"))
    }

    /// Confines the arena to the slots up to `last`, each with this quota. Correct clients keep
    /// within that, and to this process any payload beyond it is corrupt. `last` only ever grows.
    pub fn set_quota(&self, quota: BufferQuota, last: u8) {
        let slots = u32::from(last) + 1;
        let chunks = self.pool().restrict(quota.chunk, slots * quota.chunks());
        self.header().largest_buffer.store(quota.buffer(), Ordering::Relaxed);
        self.homes_end.store(HOMES + slots * 4 * HOME, Ordering::Relaxed);
        self.chunks.store(join(chunks.offset, chunks.len), Ordering::Relaxed);
    }

    /// The most that any stream may hold, if the arena is under a quota.
    pub fn largest_buffer(&self) -> Option<u32> {
        Some(self.header().largest_buffer.load(Ordering::Relaxed)).filter(|&bytes| bytes != 0)
    }

    /// Empties a slot that nobody holds any more.
    pub fn clear_slot(&self, slot: u8) {
        self.slot(slot).endpoints.iter().for_each(Endpoint::clear);
        self.slot(slot).streams.iter().for_each(|stream| stream.clear(self.pool()));
    }

    /// The bytes of the pool that streams and pins hold.
    pub fn bytes_in_use(&self) -> u64 {
        self.pool().bytes_taken()
    }

    /// Makes the streams keep their backlogs small for as long as about this many bytes are in use.
    pub fn set_budget(&self, bytes: u64) {
        self.pool().set_budget(bytes);
    }

    /// Whether the arena has been over its budget and is no longer. Its streams must then be
    /// [relieved](Stream::clear_pressure), since a full one does not look for itself.
    pub fn take_end_of_pressure(&self) -> bool {
        self.pool().take_end_of_pressure()
    }

    /// How much of the pool has been needed since this was last asked.
    pub fn take_high_water(&self) -> HighWater {
        self.pool().take_high_water()
    }

    /// Frees the pages of up to `most` spare chunks above `keep`, and says whether there may be more.
    pub fn trim(&self, keep: HighWater, most: usize) -> bool {
        let page = u32::try_from(page_size()).unwrap_or(u32::MAX);
        self.pool().trim(keep, most, page, |pages| self.payload(pages).map_or((), Bytes::discard))
    }

    /// Frees an empty arena's pages, also for the processes that still map it. Pinned chunks stay until
    /// the last pin goes, if it is an arena where a correct client `may_pin` any.
    pub fn retire(&self, may_pin: bool) {
        self.header().live.store(0, Ordering::Relaxed);
        // One who pins a chunk just now either sees that, or is seen here.
        fence(Ordering::SeqCst);
        if self.has_pins() && may_pin {
            self.trim(HighWater::default(), usize::MAX);
        } else {
            self.discard();
        }
    }

    fn discard(&self) {
        self.mapping.bytes(0, POOL_END as usize).into_iter().for_each(Bytes::discard);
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
        let others_home = Span { offset: Arena::home(1, Side::First), len: 1 };
        for span in [client.pool().take_medium().unwrap(), others_home, Span { offset: 0, len: 1 }] {
            assert!(service.payload(span).is_err(), "{span:?}");
        }
    }
}
