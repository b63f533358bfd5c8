//! The atomics that the protocols are built from, swapped for loom's when they are model-checked.

#[cfg(loom)]
pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
#[cfg(not(loom))]
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

/// Wakes every thread that sleeps on this word. In a model nobody sleeps.
pub(crate) fn futex_wake_all(#[cfg_attr(loom, expect(unused_variables))] word: &AtomicU32) {
    #[cfg(not(loom))]
    let _ =
        rustix::thread::futex::wake(word, rustix::thread::futex::Flags::empty(), i32::MAX.cast_unsigned());
}

/// Gives `T` cache lines of its own, so that one side's writes do not slow the other's reads.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Line<T>(T);

impl<T> std::ops::Deref for Line<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Joins two halves into a word that one store can publish.
pub(crate) const fn join(high: u32, low: u32) -> u64 {
    (high as u64) << 32 | low as u64
}

/// The high and low halves of a word.
#[expect(clippy::cast_possible_truncation, reason = "each half is wanted alone")]
pub(crate) const fn split(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

/// Stores each word, with no ordering.
#[inline]
pub(crate) fn store_words<const N: usize>(cells: &[AtomicU64; N], words: [u64; N]) {
    for (cell, word) in cells.iter().zip(words) {
        cell.store(word, Ordering::Relaxed);
    }
}

/// Loads each word once, with no ordering.
#[inline]
pub(crate) fn load_words<const N: usize>(cells: &[AtomicU64; N]) -> [u64; N] {
    cells.each_ref().map(|cell| cell.load(Ordering::Relaxed))
}

/// A full fence that directly follows a read-modify-write, which on x86-64 is one already.
#[inline]
pub(crate) fn fence_after_update() {
    if cfg!(all(target_arch = "x86_64", not(loom))) {
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    } else {
        fence(Ordering::SeqCst);
    }
}
