//! Which sockets need attention, and whether the thread that gives it is asleep.

use crate::sync::{AtomicU32, AtomicU64, Line, Ordering, fence, fence_after_update, join, split};
use crate::{Shareable, prefetch};

/// The flag that spares producers a system call while their consumer is awake.
///
/// The consumer calls [`announce`](Self::announce), looks for work once more, and only then
/// sleeps. A producer publishes its work, calls [`claim`](Self::claim), and rings if told to. Each
/// has a full fence between its store and its load, so at least one sees the other.
#[derive(Default)]
#[repr(C)]
pub struct Sleeper(AtomicU32);

// SAFETY: one atomic.
unsafe impl Shareable for Sleeper {}

impl Sleeper {
    /// Records that the consumer is about to sleep.
    pub fn announce(&self) {
        self.0.swap(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Records that the consumer is awake.
    pub fn cancel(&self) {
        self.0.swap(0, Ordering::Relaxed);
    }

    /// Whether the caller must ring the doorbell. Of several producers only one is told to.
    #[inline]
    #[must_use]
    pub fn claim(&self) -> bool {
        fence(Ordering::SeqCst);
        self.claim_after_mark()
    }

    /// Like [`Self::claim`], without the fence, since [`ReadySet::mark`] ends in one.
    #[inline]
    #[must_use]
    pub fn claim_after_mark(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0 && self.0.swap(0, Ordering::Relaxed) != 0
    }
}

const LEAVES: usize = if cfg!(loom) { 2 } else { 1 << 14 };

/// How many marks the log holds.
const ENTRIES: u32 = if cfg!(loom) { 2 } else { 1 << 12 };

/// The reader publishes its position once in this many marks, so that it seldom writes the writers' cache line.
const RELEASE_STEP: u32 = if cfg!(loom) { 1 } else { 128 };

/// With this many marks unread, a token is logged only once more, so that a busy socket cannot fill the log.
const BACKLOG: u32 = if cfg!(loom) { 1 } else { ENTRIES / 4 };

/// What the writers of a log share.
#[derive(Default)]
#[repr(C)]
struct LogTail {
    /// No entry before this position is free. It is a hint, which a slow writer may move back.
    next: AtomicU32,
    /// A position that the reader has passed.
    released: AtomicU32,
}

/// The tokens that have been marked, in order of arrival, with many writers and one reader.
///
/// A writer adds its token to a log, with one compare-and-swap. If the reader is far behind, it also sets the
/// token's bit in a two-level bitmap, which cannot overflow. No writer relies on another's finishing what it
/// began. A token may come out more than once.
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(64))]
pub struct ReadySet {
    /// Whether the reader must be rung.
    pub sleeper: Sleeper,
    retired: AtomicU32,
    /// Bit `n` covers the leaves `n`, `n + 64`, and so on.
    summary: AtomicU64,
    tail: Line<LogTail>,
    /// The position of the next entry to read.
    head: Line<AtomicU32>,
    /// Each entry holds one more than its position, and a token.
    log: [AtomicU64; ENTRIES as usize],
    leaves: [AtomicU64; LEAVES],
}

// SAFETY: `repr(C)`, and atomics alone.
unsafe impl Shareable for ReadySet {}

impl ReadySet {
    /// Tokens are below this.
    #[expect(clippy::cast_possible_truncation, reason = "a small constant")]
    pub const CAPACITY: u32 = LEAVES as u32 * 64;

    /// Marks a token. Call [`Sleeper::claim_after_mark`] next.
    #[inline]
    pub fn mark(&self, token: u32) {
        let released = self.tail.released.load(Ordering::Acquire);
        let next = self.tail.next.load(Ordering::Relaxed);
        if next.wrapping_sub(released) >= BACKLOG || !self.try_append(next, token) {
            self.mark_slowly(token);
        }
        fence_after_update();
    }

    /// Starts loading what the next mark will write.
    #[inline]
    pub fn prefetch_to_mark(&self) {
        prefetch::to_write(self.entry(self.tail.next.load(Ordering::Relaxed)));
    }

    #[inline]
    fn entry(&self, position: u32) -> &AtomicU64 {
        &self.log[(position % ENTRIES) as usize]
    }

    /// Writes the entry at a position that is less than a lap ahead of the reader, unless it is written.
    #[inline]
    fn try_append(&self, position: u32, token: u32) -> bool {
        let entry = self.entry(position);
        let end = position.wrapping_add(1);
        prefetch::to_write(entry);
        let old = entry.load(Ordering::Relaxed);
        let is_free = split(old).0 == end.wrapping_sub(ENTRIES) || old == 0 && position < ENTRIES;
        if !is_free
            || entry.compare_exchange(old, join(end, token), Ordering::Release, Ordering::Relaxed).is_err()
        {
            return false;
        }
        self.tail.next.store(end, Ordering::Relaxed);
        true
    }

    /// Looks for the log's end, and writes there if it has room.
    fn append(&self, token: u32) -> bool {
        let released = self.tail.released.load(Ordering::Acquire);
        let hint = self.tail.next.load(Ordering::Relaxed).wrapping_sub(released);
        // A bound on the search keeps a hostile process from making each of the service's marks slow.
        let first = if hint <= ENTRIES { hint } else { 0 };
        let last = ENTRIES.min(first + 2 * RELEASE_STEP);
        let is_logged = (first..last).any(|ahead| self.try_append(released.wrapping_add(ahead), token));
        if !is_logged {
            self.tail.next.store(released.wrapping_add(last), Ordering::Relaxed);
        }
        is_logged
    }

    #[cold]
    fn mark_slowly(&self, token: u32) {
        let released = self.tail.released.load(Ordering::Acquire);
        let backlog = self.tail.next.load(Ordering::Relaxed).wrapping_sub(released);
        let is_behind = (BACKLOG..=ENTRIES).contains(&backlog);
        if !is_behind && self.append(token) {
            return;
        }
        let leaf = token as usize / 64 % LEAVES;
        let bit = 1 << (token % 64);
        if self.leaves[leaf].fetch_or(bit, Ordering::Release) & bit == 0 && is_behind {
            self.append(token);
        }
        self.summary.fetch_or(1 << (leaf % 64), Ordering::Release);
    }

    /// The token at a position, if one has been written there.
    #[inline]
    fn logged_at(&self, position: u32) -> Option<u32> {
        let (end, token) = split(self.entry(position).load(Ordering::Acquire));
        (end == position.wrapping_add(1)).then_some(token)
    }

    /// Whether nothing is marked.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.logged_at(self.head.load(Ordering::Relaxed)).is_none()
            && self.summary.load(Ordering::Relaxed) == 0
    }

    /// Takes the marked tokens, oldest first. `bound` is above every token that the reader has registered, and limits
    /// the scan.
    #[inline]
    pub fn drain(&self, bound: u32, mut visit: impl FnMut(u32)) {
        let first = self.head.load(Ordering::Relaxed);
        let mut head = first;
        let mut next = self.logged_at(head);
        while let Some(token) = next {
            head = head.wrapping_add(1);
            next = self.logged_at(head).filter(|_| head.wrapping_sub(first) < ENTRIES);
            if next != Some(token) && token < bound {
                visit(token);
            }
        }
        if head != first {
            self.head.store(head, Ordering::Relaxed);
            if head / RELEASE_STEP != first / RELEASE_STEP {
                self.tail.released.store(head, Ordering::Release);
            }
        }
        if self.summary.load(Ordering::Relaxed) != 0 {
            self.drain_bitmap(bound, &mut visit);
        }
    }

    #[cold]
    fn drain_bitmap(&self, bound: u32, visit: &mut dyn FnMut(u32)) {
        let leaves = bound.min(Self::CAPACITY).div_ceil(64);
        for first in ones(self.summary.swap(0, Ordering::Acquire)) {
            // A leaf's bit is set before the summary's. So if a leaf reads as empty now, a writer will set the summary
            // again for any later mark.
            let marked = |&leaf: &u32| self.leaves[leaf as usize].load(Ordering::Relaxed) != 0;
            for leaf in (first..leaves).step_by(64).filter(marked) {
                for bit in ones(self.leaves[leaf as usize].swap(0, Ordering::Acquire)) {
                    visit(leaf * 64 + bit);
                }
            }
        }
    }

    /// Records that the reader is gone, so that writers can drop their mappings.
    pub fn retire(&self) {
        self.retired.store(1, Ordering::Relaxed);
    }

    /// Whether the reader is gone.
    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Relaxed) != 0
    }
}

/// The positions of a word's set bits.
fn ones(mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;
    use crate::Shared;

    fn first_of_each(tokens: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let mut seen = HashSet::new();
        tokens.into_iter().filter(|&token| seen.insert(token)).collect()
    }

    fn mark_all(set: &ReadySet, tokens: impl IntoIterator<Item = u32>) {
        for token in tokens {
            set.mark(token);
        }
    }

    fn drained(set: &ReadySet) -> Vec<u32> {
        let mut tokens = Vec::new();
        set.drain(ReadySet::CAPACITY, |token| tokens.push(token));
        assert!(set.is_empty());
        first_of_each(tokens)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn tokens_come_out_in_order_of_arrival(
            batches in prop::collection::vec(prop::collection::vec(0..3000u32, 0..2000), 1..12),
        ) {
            let (set, _fd) = Shared::<ReadySet>::create("test").unwrap();
            for batch in batches {
                mark_all(&set, batch.clone());
                prop_assert_eq!(drained(&set), first_of_each(batch));
            }
        }
    }

    #[test]
    fn busy_sockets_do_not_cost_later_ones_their_order() {
        let (set, _fd) = Shared::<ReadySet>::create("test").unwrap();
        mark_all(&set, (0..10 * ENTRIES).map(|turn| 5 + turn % 2).chain([9, 2, 7]));
        assert_eq!(drained(&set), [5, 6, 9, 2, 7]);
    }

    #[test]
    fn no_token_is_lost_when_the_log_is_full() {
        let (set, _fd) = Shared::<ReadySet>::create("test").unwrap();
        for _ in 0..3 {
            mark_all(&set, (0..3 * ENTRIES).rev());
            let tokens = drained(&set);
            assert_eq!(tokens.len(), 3 * ENTRIES as usize);
            assert!(
                tokens[..(ENTRIES - RELEASE_STEP) as usize].is_sorted_by(|earlier, later| earlier > later)
            );
        }
    }

    #[test]
    fn a_writer_that_was_stopped_holds_up_no_other() {
        let (set, _fd) = Shared::<ReadySet>::create("test").unwrap();
        for turn in 0..3 * ENTRIES {
            // A writer that wrote its entry long ago resumes, and moves the hint back.
            set.tail.next.store(turn.saturating_sub(turn % 700), Ordering::Relaxed);
            set.mark(turn);
            assert_eq!(drained(&set), [turn]);
        }
    }

    #[test]
    fn positions_wrap() {
        let (set, _fd) = Shared::<ReadySet>::create("test").unwrap();
        let start = ENTRIES.wrapping_neg();
        for position in start.wrapping_sub(ENTRIES)..start {
            set.entry(position).store(join(position + 1, 0), Ordering::Relaxed);
        }
        for word in [&*set.head, &set.tail.next, &set.tail.released] {
            word.store(start, Ordering::Relaxed);
        }
        for _ in 0..3 * ENTRIES {
            mark_all(&set, [1, 0]);
            assert_eq!(drained(&set), [1, 0]);
        }
    }
}
