//! A thread's spare buffers, by arena and size.
//!
//! A block is cut into buffers of one size, so that the small ones of slow peers do not each keep a block.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tasio_client::{Receipt, lock};
use tasio_queues::{Arena, ArenaView, Pin};

use super::buffer::{Memory, Slot};
use super::{Buffer, RawBuffer};

const SMALLEST: usize = 4 << 10;

/// A block that no buffer has been taken from for this long is given up.
const IDLE: Duration = Duration::from_secs(1);

/// Once a thread's buffers total this many bytes, spare blocks are freed before another is made. Otherwise each free
/// list would stay as large as at its own peak, and there is one for each arena and size. With a budget of 32 MiB, the
/// file server spent a quarter of a CPU on faulting in new pages.
const BUDGET: usize = 96 << 20;

/// This many bytes may be spare, however many are lent.
const SLACK: usize = 16 << 20;

thread_local! {
    static CACHE: Arc<BufferCache> = Arc::default();
}

#[derive(Default)]
pub(super) struct BufferCache {
    spare: Mutex<Vec<FreeList>>,
    lent: AtomicUsize,
    /// The buffers of connections that have been dropped, which the service may still be sending.
    orphans: Mutex<Vec<(Receipt, RawBuffer)>>,
    trimmed: Mutex<Option<Instant>>,
}

struct FreeList {
    /// `None` for memory that the service cannot see.
    arena: Option<ArenaView>,
    len: usize,
    stack: Vec<Slot>,
    /// How many at the bottom of the stack have lain there since the last trim.
    idle: usize,
}

/// A buffer in `arena` if that has room, and otherwise in private memory.
pub(super) fn take(arena: Option<&Arc<Arena>>, len: usize) -> io::Result<RawBuffer> {
    let home = CACHE.with(Arc::clone);
    let len = len.clamp(SMALLEST, Buffer::LARGEST).next_power_of_two();
    let in_arena = |arena: &Arc<Arena>| {
        let fresh = || Pin::take(arena).and_then(Memory::in_arena).ok_or(io::ErrorKind::OutOfMemory.into());
        home.take(Some(arena.view()), len, fresh).ok()
    };
    let slot = arena.and_then(in_arena).map_or_else(|| home.take(None, len, Memory::private), Ok)?;
    home.lent.fetch_add(len, Ordering::Relaxed);
    Ok(RawBuffer { slot: Some(slot), home })
}

/// Gives up what this thread has not needed lately.
pub(super) fn trim(now: Instant) {
    let _ = CACHE.try_with(|buffer_cache| buffer_cache.trim(now));
}

/// Keeps a buffer from reuse until its receipt is settled.
pub(super) fn orphan(receipt: Receipt, buffer: RawBuffer) {
    lock(&buffer.home.clone().orphans).push((receipt, buffer));
}

impl BufferCache {
    fn take(
        &self,
        arena: Option<ArenaView>,
        len: usize,
        fresh: impl FnOnce() -> io::Result<Memory>,
    ) -> io::Result<Slot> {
        if self.with_free_list(arena, len, |list| list.stack.is_empty()) {
            self.settle_orphans();
            self.limit_spare();
        }
        self.with_free_list(arena, len, |list| {
            if list.stack.is_empty() {
                list.stack.extend(fresh()?.divide(len).rev());
            }
            list.idle = list.idle.min(list.stack.len() - 1);
            Ok(list.stack.pop().expect("a block holds at least one"))
        })
    }

    pub(super) fn put_back(&self, slot: Slot) {
        self.lent.fetch_sub(slot.len, Ordering::Relaxed);
        let arena = slot.chunk().map(|chunk| chunk.arena().view());
        self.with_free_list(arena, slot.len, |list| list.stack.push(slot));
    }

    fn with_free_list<T>(
        &self,
        arena: Option<ArenaView>,
        len: usize,
        work: impl FnOnce(&mut FreeList) -> T,
    ) -> T {
        let mut spare = lock(&self.spare);
        let index =
            spare.iter().position(|list| (list.len, list.arena) == (len, arena)).unwrap_or_else(|| {
                spare.push(FreeList { arena, len, stack: Vec::new(), idle: 0 });
                spare.len() - 1
            });
        work(&mut spare[index])
    }

    fn settle_orphans(&self) {
        lock(&self.orphans).retain(|(receipt, _)| !receipt.is_settled());
    }

    fn limit_spare(&self) {
        let mut spare = lock(&self.spare);
        let unlent = BUDGET.saturating_sub(self.lent.load(Ordering::Relaxed));
        if spare.iter().map(|list| list.stack.len() * list.len).sum::<usize>() > unlent.max(SLACK) {
            spare.iter_mut().for_each(|list| list.drop_blocks_among(list.stack.len()));
        }
    }

    fn trim(&self, now: Instant) {
        let mut trimmed = lock(&self.trimmed);
        if trimmed.is_some_and(|then| now < then + IDLE) {
            return;
        }
        *trimmed = Some(now);
        self.settle_orphans();
        lock(&self.spare).retain_mut(|list| {
            list.drop_blocks_among(list.idle);
            list.idle = list.stack.len();
            !list.stack.is_empty()
        });
    }
}

impl FreeList {
    /// Gives up the blocks whose slots all lie among the `oldest`. A block goes whole or not at all, or its other
    /// slots would be lost while one stays in use.
    fn drop_blocks_among(&mut self, oldest: usize) {
        let mut old_bytes = HashMap::new();
        let before = self.stack.len();
        for slot in &self.stack[..oldest] {
            *old_bytes.entry(slot.block_address()).or_insert(0) += slot.len;
        }
        self.stack.retain(|slot| old_bytes.get(&slot.block_address()) != Some(&Buffer::LARGEST));
        self.idle = self.idle.saturating_sub(before - self.stack.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_buffer_given_back_is_the_next_taken() {
        let [first, second] = [(); 2].map(|()| Buffer::take(10_000).unwrap());
        let addresses = [first.as_ptr(), second.as_ptr()];
        assert_eq!((first.len(), addresses[0].addr() % 4096), (16 << 10, 0));
        drop(second);
        drop(first);
        assert_eq!(
            [(); 2].map(|()| Buffer::take(16 << 10).unwrap()).map(|buffer| buffer.as_ptr()),
            addresses
        );
    }

    #[test]
    fn too_much_spare_of_one_size_is_given_up_when_another_is_needed() {
        let buffers = Vec::from_iter((0..500).map(|_| Buffer::take(usize::MAX).unwrap()));
        let blocks = Vec::from_iter(buffers.iter().map(Buffer::block));
        let kept = || blocks.iter().filter(|block| block.memory().is_some()).count() * Buffer::LARGEST;
        drop(buffers);
        assert!(kept() > BUDGET);
        drop(Buffer::take(1));
        assert!(kept() <= BUDGET);
    }

    #[test]
    fn a_block_is_given_up_once_all_of_it_has_been_idle() {
        let kept = Buffer::take(1).unwrap();
        let now = Instant::now();
        let [busy, idle] = [(); 2].map(|()| Buffer::take(usize::MAX).unwrap());
        let blocks = [kept.block(), busy.block(), idle.block()];
        drop((idle, busy));
        for second in 0..3 {
            drop(Buffer::take(usize::MAX));
            trim(now + IDLE * second);
        }
        assert_eq!(blocks.map(|block| block.memory().is_some()), [true, true, false]);
    }
}
