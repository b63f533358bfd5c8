//! The two stores of marked tokens, each with many writers and one reader: a log that keeps their order, and a bitmap that
//! cannot overflow. No writer relies on another's finishing what it began.

use crate::prefetch;
use crate::sync::{AtomicU32, AtomicU64, Line, Ordering, join, split};

/// What the writers of a log share.
#[derive(Default)]
#[repr(C)]
struct LogTail {
    /// No entry before this position is free. It is a hint, which a slow writer may move back.
    next: AtomicU32,
    /// A position that the reader has passed.
    released: AtomicU32,
}

/// Up to `N` tokens, in order of arrival. A writer adds one with a single compare-and-swap.
#[repr(C)]
pub(crate) struct Log<const N: usize> {
    tail: Line<LogTail>,
    /// The position of the next entry to read.
    head: Line<AtomicU32>,
    /// Each entry holds one more than its position, and a token.
    entries: [AtomicU64; N],
}

#[cfg(loom)]
impl<const N: usize> Default for Log<N> {
    fn default() -> Self {
        Self { tail: Line::default(), head: Line::default(), entries: [(); N].map(|()| AtomicU64::default()) }
    }
}

impl<const N: usize> Log<N> {
    #[expect(clippy::cast_possible_truncation, reason = "a small constant")]
    pub(crate) const ENTRIES: u32 = N as u32;

    /// The reader publishes its position once in this many marks, so that it seldom writes the writers' cache line.
    pub(crate) const RELEASE_STEP: u32 = if cfg!(loom) { 1 } else { 64 };

    /// About how many tokens are unread.
    #[inline]
    pub(crate) fn backlog(&self) -> u32 {
        let released = self.tail.released.load(Ordering::Acquire);
        self.tail.next.load(Ordering::Relaxed).wrapping_sub(released)
    }

    /// Starts loading what the next append will write.
    #[inline]
    pub(crate) fn prefetch_to_append(&self) {
        prefetch::to_write(self.entry(self.tail.next.load(Ordering::Relaxed)));
    }

    #[inline]
    fn entry(&self, position: u32) -> &AtomicU64 {
        &self.entries[position as usize % N]
    }

    /// Appends a token where the log is thought to end, unless `most` are unread.
    #[inline]
    pub(crate) fn try_append(&self, token: u32, most: u32) -> bool {
        let released = self.tail.released.load(Ordering::Acquire);
        let next = self.tail.next.load(Ordering::Relaxed);
        next.wrapping_sub(released) < most && self.try_write(next, token)
    }

    /// Writes the entry at a position that is less than a lap ahead of the reader, unless it is written.
    #[inline]
    fn try_write(&self, position: u32, token: u32) -> bool {
        let entry = self.entry(position);
        let end = position.wrapping_add(1);
        prefetch::to_write(entry);
        let old = entry.load(Ordering::Relaxed);
        let is_free = split(old).0 == end.wrapping_sub(Self::ENTRIES) || old == 0 && position < Self::ENTRIES;
        if !is_free
            || entry.compare_exchange(old, join(end, token), Ordering::Release, Ordering::Relaxed).is_err()
        {
            return false;
        }
        self.tail.next.store(end, Ordering::Relaxed);
        true
    }

    /// Looks for the log's end, and writes there if it has room.
    pub(crate) fn append(&self, token: u32) -> bool {
        let released = self.tail.released.load(Ordering::Acquire);
        let hint = self.tail.next.load(Ordering::Relaxed).wrapping_sub(released);
        // A bound on the search keeps a hostile process from making each of the service's marks slow.
        let first = if hint <= Self::ENTRIES { hint } else { 0 };
        let last = Self::ENTRIES.min(first + 4 * Self::RELEASE_STEP);
        let is_logged = (first..last).any(|ahead| self.try_write(released.wrapping_add(ahead), token));
        if !is_logged {
            self.tail.next.store(released.wrapping_add(last), Ordering::Relaxed);
        }
        is_logged
    }

    /// The token at a position, if one has been written there.
    #[inline]
    fn logged_at(&self, position: u32) -> Option<u32> {
        let (end, token) = split(self.entry(position).load(Ordering::Acquire));
        (end == position.wrapping_add(1)).then_some(token)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.logged_at(self.head.load(Ordering::Relaxed)).is_none()
    }

    /// Takes the tokens, oldest first, and visits those below `bound`. Returns the positions that it has passed.
    #[inline]
    pub(crate) fn drain(&self, bound: u32, visit: &mut impl FnMut(u32)) -> [u32; 2] {
        let first = self.head.load(Ordering::Relaxed);
        let mut head = first;
        let mut next = self.logged_at(head);
        while let Some(token) = next {
            head = head.wrapping_add(1);
            next = self.logged_at(head).filter(|_| head.wrapping_sub(first) < Self::ENTRIES);
            if next != Some(token) && token < bound {
                visit(token);
            }
        }
        if head != first {
            self.head.store(head, Ordering::Relaxed);
            if head / Self::RELEASE_STEP != first / Self::RELEASE_STEP {
                self.tail.released.store(head, Ordering::Release);
            }
        }
        [first, head]
    }
}

/// A bit for each token, under a summary. The two lie apart, so that a reader need not touch the leaves while there is no mark.
#[derive(Clone, Copy)]
pub(crate) struct Bitmap<'a> {
    /// Bit `n` covers the leaves `n`, `n + 64`, and so on.
    pub(crate) summary: &'a AtomicU64,
    pub(crate) leaves: &'a [AtomicU64],
}

impl Bitmap<'_> {
    /// Sets a token's bit. If it was clear, `on_new` runs before the reader can find it.
    pub(crate) fn set(self, token: u32, on_new: impl FnOnce()) {
        let leaf = token as usize / 64 % self.leaves.len();
        let bit = 1 << (token % 64);
        if self.leaves[leaf].fetch_or(bit, Ordering::Release) & bit == 0 {
            on_new();
        }
        self.summary.fetch_or(1 << (leaf % 64), Ordering::Release);
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.summary.load(Ordering::Relaxed) == 0
    }

    /// Takes the tokens, as far as the leaf that has `bound`.
    #[cold]
    pub(crate) fn drain(self, bound: u32, visit: &mut dyn FnMut(u32)) {
        let leaves = bound.div_ceil(64).min(self.leaves.len().try_into().unwrap_or(u32::MAX));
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
}

/// The positions of a word's set bits.
#[inline]
pub fn ones(mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}

#[cfg(all(test, not(loom)))]
impl<const N: usize> Log<N> {
    /// Moves the hint, as a writer does that was stopped just after it wrote its entry.
    pub(crate) fn set_hint(&self, position: u32) {
        self.tail.next.store(position, Ordering::Relaxed);
    }

    /// Makes an empty log stand where it would after this many tokens.
    pub(crate) fn skip_to(&self, start: u32) {
        for position in start.wrapping_sub(Self::ENTRIES)..start {
            self.entry(position).store(join(position + 1, 0), Ordering::Relaxed);
        }
        for word in [&*self.head, &self.tail.next, &self.tail.released] {
            word.store(start, Ordering::Relaxed);
        }
    }
}
