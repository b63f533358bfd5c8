//! An arena's spare payload memory: lock-free stacks of chunks, in two sizes.
//!
//! A stream's writer takes a chunk, and its reader gives it back. A process that dies in between
//! leaks that chunk until the arena goes. A large chunk can have further owners, and then goes back
//! with the last.

use crate::sync::{AtomicU32, AtomicU64, Line, Ordering, join, split};

/// A run of bytes in an arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) offset: u32,
    pub(crate) len: u32,
}

pub(crate) const MEDIUM: u32 = 16 << 10;
pub(crate) const LARGE: u32 = 256 << 10;
pub(crate) const CHUNKS: u32 = if cfg!(loom) { 2 } else { 1792 };

/// Where the pool's chunks start and end in the arena.
pub(crate) const POOL_START: u32 = 4 << 20;
pub(crate) const POOL_END: u32 = LARGE_START + CHUNKS * LARGE;
const LARGE_START: u32 = POOL_START + CHUNKS * MEDIUM;

/// A hostile peer could make a compare-and-swap fail for ever; honest ones do so a few times.
const ATTEMPTS: usize = 64;

/// The chunks of one size.
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
struct Class {
    /// Stacks, each a count of its changes (against ABA) and its top chunk's index plus one.
    /// Warm chunks still have their pages.
    warm: AtomicU64,
    cold: AtomicU64,
    /// How many chunks have ever been taken.
    used: AtomicU32,
    /// How many of the last chunks may not be taken.
    withheld: AtomicU32,
    below: [AtomicU32; CHUNKS as usize],
}

impl Class {
    fn take(&self) -> Option<u32> {
        self.pop(&self.warm).or_else(|| self.pop(&self.cold)).or_else(|| self.take_unused())
    }

    fn take_unused(&self) -> Option<u32> {
        let available = CHUNKS.saturating_sub(self.withheld.load(Ordering::Relaxed));
        for _ in 0..ATTEMPTS {
            let index = Some(self.used.load(Ordering::Relaxed)).filter(|&used| used < available)?;
            if self.used.compare_exchange(index, index + 1, Ordering::Relaxed, Ordering::Relaxed).is_ok() {
                return Some(index);
            }
        }
        None
    }

    fn pop(&self, stack: &AtomicU64) -> Option<u32> {
        for _ in 0..ATTEMPTS {
            let seen = stack.load(Ordering::Acquire);
            let (changes, top) = split(seen);
            let index = top.checked_sub(1)?;
            let below = self.below.get(index as usize)?.load(Ordering::Relaxed);
            let popped = join(changes.wrapping_add(1), below);
            if stack.compare_exchange(seen, popped, Ordering::AcqRel, Ordering::Relaxed).is_ok() {
                return Some(index);
            }
        }
        None
    }

    fn push(&self, stack: &AtomicU64, index: u32) {
        let Some(below) = self.below.get(index as usize) else { return };
        for _ in 0..ATTEMPTS {
            let seen = stack.load(Ordering::Relaxed);
            let (changes, top) = split(seen);
            below.store(top, Ordering::Relaxed);
            let pushed = join(changes.wrapping_add(1), index + 1);
            if stack.compare_exchange(seen, pushed, Ordering::AcqRel, Ordering::Relaxed).is_ok() {
                return;
            }
        }
    }
}

#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub(crate) struct Pool {
    medium: Line<Class>,
    large: Line<Class>,
    /// How many owners each large chunk has beyond its first.
    shares: [AtomicU32; CHUNKS as usize],
}

impl Pool {
    pub(crate) fn take_medium(&self) -> Option<Span> {
        self.medium.take().map(medium_chunk)
    }

    pub(crate) fn take_large(&self) -> Option<Span> {
        self.large.take().map(large_chunk)
    }

    /// Withholds all but the first `count` chunks of the size `chunk`, and says where those lie.
    pub(crate) fn restrict(&self, chunk: u32, count: u32) -> Span {
        let (kept, other, offset) = match chunk {
            LARGE => (&self.large, &self.medium, LARGE_START),
            _ => (&self.medium, &self.large, POOL_START),
        };
        other.withheld.store(CHUNKS, Ordering::Relaxed);
        kept.withheld.store(CHUNKS - count, Ordering::Relaxed);
        Span { offset, len: count * chunk }
    }

    /// Takes back the chunk at `offset`, if it is one of the pool's.
    pub(crate) fn give_back(&self, offset: u32) {
        if let Some(within) = offset.checked_sub(LARGE_START) {
            if self.shares_of(offset).is_some_and(was_last_owner) {
                self.large.push(&self.large.warm, within / LARGE);
            }
        } else if let Some(within) = offset.checked_sub(POOL_START) {
            self.medium.push(&self.medium.warm, within / MEDIUM);
        }
    }

    fn shares_of(&self, offset: u32) -> Option<&AtomicU32> {
        self.shares.get((offset.checked_sub(LARGE_START)? / LARGE) as usize)
    }

    /// The large chunk in which this offset lies.
    pub(crate) fn large_chunk_at(offset: u32) -> Option<Span> {
        (LARGE_START..POOL_END).contains(&offset).then(|| large_chunk((offset - LARGE_START) / LARGE))
    }

    /// Gives a large chunk one more owner. Only one that has it already may do so.
    pub(crate) fn share(&self, offset: u32) {
        self.shares_of(offset).into_iter().for_each(|shares| _ = shares.fetch_add(1, Ordering::AcqRel));
    }

    pub(crate) fn is_shared(&self, offset: u32) -> bool {
        self.shares_of(offset).is_some_and(|shares| shares.load(Ordering::Acquire) != 0)
    }

    /// Whether this is all of one of the pool's chunks.
    pub(crate) fn is_chunk(span: Span) -> bool {
        span.offset >= POOL_START && span.len == if span.offset >= LARGE_START { LARGE } else { MEDIUM }
    }

    /// A number that changes whenever a chunk is taken or given back.
    pub(crate) fn activity(&self) -> u64 {
        let changes = |class: &Class| {
            let stacks = [&class.warm, &class.cold].map(|stack| split(stack.load(Ordering::Relaxed)).0);
            stacks.into_iter().fold(class.used.load(Ordering::Relaxed), u32::wrapping_add)
        };
        join(changes(&self.medium), changes(&self.large))
    }

    /// Hands up to `most` spare chunks to `discard`, and says whether there were more.
    pub(crate) fn cool(&self, most: usize, mut discard: impl FnMut(Span)) -> bool {
        let classes = [(&self.large, large_chunk as fn(u32) -> Span), (&self.medium, medium_chunk)];
        (0..most).all(|_| {
            classes.iter().any(|(class, chunk)| {
                let Some(index) = class.pop(&class.warm) else { return false };
                discard(chunk(index));
                class.push(&class.cold, index);
                true
            })
        })
    }
}

/// Gives up a share, without a loop that a hostile peer could keep going.
fn was_last_owner(shares: &AtomicU32) -> bool {
    if shares.load(Ordering::Acquire) == 0 {
        return true;
    }
    let was_last = shares.fetch_sub(1, Ordering::AcqRel) == 0;
    if was_last {
        shares.fetch_add(1, Ordering::Relaxed);
    }
    was_last
}

fn medium_chunk(index: u32) -> Span {
    Span { offset: POOL_START + index * MEDIUM, len: MEDIUM }
}

fn large_chunk(index: u32) -> Span {
    Span { offset: LARGE_START + index * LARGE, len: LARGE }
}
