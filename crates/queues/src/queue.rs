//! A bounded queue of typed messages, from one process to another.

use std::marker::PhantomData;

use crate::sync::{AtomicU32, AtomicU64, Line, Ordering, load_words, store_words};
use crate::{Corrupt, Shareable};

const CAPACITY: u32 = if cfg!(loom) { 2 } else { 1024 };

/// A value that crosses a [`Queue`] as two words.
pub trait Message: Sized {
    /// The words that stand for this message.
    fn encode(&self) -> [u64; 2];
    /// The message that these words stand for, if any does.
    fn decode(words: [u64; 2]) -> Option<Self>;
}

/// The shared part of a queue. Each side keeps its own index privately, in a [`Producer`] or a [`Consumer`], and only
/// publishes a copy here.
#[repr(C)]
pub struct Queue<T> {
    pushed: Line<AtomicU32>,
    popped: Line<AtomicU32>,
    entries: [[AtomicU64; 2]; CAPACITY as usize],
    message: PhantomData<fn(T) -> T>,
}

// SAFETY: `repr(C)`, and atomics alone.
unsafe impl<T> Shareable for Queue<T> {}

#[cfg(all(test, loom))]
impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            pushed: Line::default(),
            popped: Line::default(),
            entries: Default::default(),
            message: PhantomData,
        }
    }
}

/// The writing side's private state.
#[derive(Debug, Default)]
pub struct Producer {
    pushed: u32,
    cached_popped: u32,
}

impl Producer {
    /// Adds a message, unless the queue is full.
    #[inline]
    #[must_use]
    pub fn push<T: Message>(&mut self, queue: &Queue<T>, message: &T) -> bool {
        if self.pushed.wrapping_sub(self.cached_popped) >= CAPACITY {
            self.cached_popped = queue.popped.load(Ordering::Acquire);
            if self.pushed.wrapping_sub(self.cached_popped) >= CAPACITY {
                return false;
            }
        }
        store_words(&queue.entries[(self.pushed % CAPACITY) as usize], message.encode());
        self.pushed = self.pushed.wrapping_add(1);
        queue.pushed.store(self.pushed, Ordering::Release);
        true
    }
}

/// The reading side's private state.
#[derive(Debug, Default)]
pub struct Consumer {
    popped: u32,
}

impl Consumer {
    /// How many messages wait. Popping no more than this bounds a pass over the queue.
    #[inline]
    pub fn waiting<T>(&self, queue: &Queue<T>) -> Result<u32, Corrupt> {
        let waiting = queue.pushed.load(Ordering::Acquire).wrapping_sub(self.popped);
        if waiting <= CAPACITY { Ok(waiting) } else { Err(Corrupt("a queue's index")) }
    }

    /// Takes the oldest message.
    #[inline]
    pub fn pop<T: Message>(&mut self, queue: &Queue<T>) -> Result<Option<T>, Corrupt> {
        if self.waiting(queue)? == 0 {
            return Ok(None);
        }
        let words = load_words(&queue.entries[(self.popped % CAPACITY) as usize]);
        self.popped = self.popped.wrapping_add(1);
        queue.popped.store(self.popped, Ordering::Release);
        T::decode(words).map(Some).ok_or(Corrupt("a message"))
    }
}
