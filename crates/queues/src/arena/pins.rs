//! Pins: references that a process holds to large chunks, so that their bytes outlast any stream.
//!
//! The service never reclaims a pin, since a process that has disconnected may still be reading the chunk. So the pins
//! of a dead process stay until their arena is retired and unmapped.

use std::sync::Arc;

use super::Arena;
use crate::pool::{LARGE, POOL_END, Pool, Span};
use crate::sync::{Ordering, fence};
use crate::{Bytes, Mapping};

/// The most pins in an arena, which bounds the memory that dead processes can leave pinned.
const MAX_PINS: u32 = 512;

/// Identifies one mapping of an arena to another library in the same process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct ArenaView {
    base: usize,
    /// The time of the mapping, since a later one may get the same address.
    mapped: [i64; 2],
}

impl ArenaView {
    pub(super) fn of(mapping: &Mapping) -> Self {
        let now = crate::system::monotonic_time();
        Self { base: mapping.address(), mapped: [now.as_secs().cast_signed(), now.subsec_nanos().into()] }
    }

    /// The offset in the arena of an address in this mapping.
    pub fn offset_of(self, address: usize) -> Option<u32> {
        address.checked_sub(self.base)?.try_into().ok().filter(|&offset| offset < POOL_END)
    }
}

impl Arena {
    /// Identifies the arena within this process. A [second mapping](Self::map_again) has the same view as the first.
    #[inline]
    pub fn view(&self) -> ArenaView {
        self.view
    }

    /// Maps an arena a second time, for an owner that may outlive the first mapping.
    ///
    /// # Safety
    /// The arena that gave `view` is still mapped.
    pub unsafe fn map_again(view: ArenaView) -> Option<Self> {
        // SAFETY: the caller's promise.
        let mapping = unsafe { Mapping::duplicate(view.base, POOL_END as usize) }.ok()?;
        Some(Self { view, ..Self::new(mapping) })
    }

    /// Whether any chunk is pinned, by a live process or a dead one.
    pub fn has_pins(&self) -> bool {
        self.header().pins.load(Ordering::Relaxed) != 0
    }

    fn count_pin(&self) -> bool {
        let others = self.header().pins.fetch_add(1, Ordering::AcqRel);
        fence(Ordering::SeqCst);
        let is_allowed = others < MAX_PINS && !self.is_retired() && self.largest_buffer().is_none();
        if !is_allowed {
            self.uncount_pin();
        }
        is_allowed
    }

    fn uncount_pin(&self) {
        // Read the flag before the decrement. In the other order, another process could pin a chunk and the service
        // retire the arena between the two, and this would discard that pinned chunk.
        let was_retired = self.is_retired();
        if self.header().pins.fetch_sub(1, Ordering::AcqRel) == 1 && was_retired {
            self.discard();
        }
    }
}

/// A reference to a large chunk. While it lasts, nobody reuses the chunk or frees its pages.
#[derive(Debug)]
pub struct Pin {
    arena: Arc<Arena>,
    chunk: Span,
}

impl Pin {
    /// The size of a chunk.
    pub const LEN: usize = LARGE as usize;

    /// Whether the byte at this offset of an arena is in a chunk that can be pinned.
    pub fn can_pin(offset: u32) -> bool {
        Pool::pinnable_chunk_at(offset).is_some()
    }

    /// Pins the chunk that holds the byte at `offset`, which the caller is reading and has not released.
    pub fn share(arena: &Arc<Arena>, offset: u32) -> Option<Self> {
        let chunk = Pool::pinnable_chunk_at(offset).filter(|_| arena.count_pin())?;
        arena.pool().share(chunk.offset);
        Some(Self { arena: arena.clone(), chunk })
    }

    /// Takes a spare chunk, for the caller to fill.
    pub fn take(arena: &Arc<Arena>) -> Option<Self> {
        if !arena.count_pin() {
            return None;
        }
        let Some(chunk) = arena.pool().take_large() else {
            arena.uncount_pin();
            return None;
        };
        Some(Self { arena: arena.clone(), chunk }).filter(|_| Self::can_pin(chunk.offset))
    }

    /// The arena that it is in.
    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    /// The chunk's offset in the arena.
    pub fn offset(&self) -> u32 {
        self.chunk.offset
    }

    /// Drops the pin, and frees the chunk's pages unless it has another owner.
    pub fn discard(self) {
        if !self.arena.pool().is_shared(self.chunk.offset) {
            self.bytes().discard();
        }
    }

    /// The whole chunk.
    pub fn bytes(&self) -> Bytes<'_> {
        self.arena.mapping.bytes(self.chunk.offset as usize, Self::LEN).expect("the pool lies in the arena")
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.arena.pool().give_back(self.chunk.offset);
        self.arena.uncount_pin();
    }
}
