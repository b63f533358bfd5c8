//! Which sockets need attention, and whether the thread that gives it is asleep.

use crate::Shareable;
use crate::marks::{Bitmap, Log};
use crate::sync::{AtomicU32, AtomicU64, Ordering, fence, fence_after_update};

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
        self.announce_bell(0);
    }

    /// Like [`Self::announce`], for a consumer that is woken by this one of several bells.
    pub fn announce_bell(&self, bell: u8) {
        self.0.swap(u32::from(bell) + 1, Ordering::Relaxed);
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
        self.claim_bell().is_some()
    }

    /// Like [`Self::claim_after_mark`], and says which bell to ring.
    #[inline]
    pub fn claim_bell(&self) -> Option<u32> {
        self.0.load(Ordering::Relaxed).checked_sub(1)?;
        self.0.swap(0, Ordering::Relaxed).checked_sub(1)
    }
}

const LEAVES: usize = if cfg!(loom) { 2 } else { 1 << 14 };

/// How many marks the log holds.
const ENTRIES: u32 = if cfg!(loom) { 2 } else { 1 << 12 };

/// With this many marks unread, a token is logged only once more, so that a busy socket cannot fill the log.
const BACKLOG: u32 = if cfg!(loom) { 1 } else { ENTRIES / 4 };

/// The tokens that have been marked, in order of arrival, with many writers and one reader.
///
/// A writer adds its token to a log. If the reader is far behind, it also sets the token's bit in a bitmap. A token may
/// come out more than once.
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(64))]
pub struct ReadySet {
    /// Whether the reader must be rung.
    pub sleeper: Sleeper,
    retired: AtomicU32,
    summary: AtomicU64,
    log: Log<{ ENTRIES as usize }>,
    leaves: [AtomicU64; LEAVES],
}

// SAFETY: `repr(C)`, and atomics alone.
unsafe impl Shareable for ReadySet {}

impl ReadySet {
    /// Tokens are below this.
    #[expect(clippy::cast_possible_truncation, reason = "a small constant")]
    pub const CAPACITY: u32 = LEAVES as u32 * 64;

    #[inline]
    fn bitmap(&self) -> Bitmap<'_> {
        Bitmap { summary: &self.summary, leaves: &self.leaves }
    }

    /// Marks a token. Call [`Sleeper::claim_after_mark`] next.
    #[inline]
    pub fn mark(&self, token: u32) {
        if !self.log.try_append(token, BACKLOG) {
            self.mark_slowly(token);
        }
        fence_after_update();
    }

    /// Starts loading what the next mark will write.
    #[inline]
    pub fn prefetch_to_mark(&self) {
        self.log.prefetch_to_append();
    }

    #[cold]
    fn mark_slowly(&self, token: u32) {
        let is_behind = (BACKLOG..=ENTRIES).contains(&self.log.backlog());
        if is_behind || !self.log.append(token) {
            self.bitmap().set(token, || _ = is_behind && self.log.append(token));
        }
    }

    /// Whether nothing is marked.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.log.is_empty() && self.bitmap().is_empty()
    }

    /// Takes the marked tokens, oldest first. `bound` is above every token that the reader has registered, and limits
    /// the scan.
    #[inline]
    pub fn drain(&self, bound: u32, mut visit: impl FnMut(u32)) {
        self.log.drain(bound, &mut visit);
        if !self.bitmap().is_empty() {
            self.bitmap().drain(bound, &mut visit);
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
            let logged = ENTRIES - Log::<{ ENTRIES as usize }>::RELEASE_STEP;
            assert!(tokens[..logged as usize].is_sorted_by(|earlier, later| earlier > later));
        }
    }

    #[test]
    fn a_writer_that_was_stopped_holds_up_no_other() {
        let (set, _fd) = Shared::<ReadySet>::create("test").unwrap();
        for turn in 0..3 * ENTRIES {
            // A writer that wrote its entry long ago resumes, and moves the hint back.
            set.log.set_hint(turn.saturating_sub(turn % 700));
            set.mark(turn);
            assert_eq!(drained(&set), [turn]);
        }
    }

    #[test]
    fn positions_wrap() {
        let (set, _fd) = Shared::<ReadySet>::create("test").unwrap();
        set.log.skip_to(ENTRIES.wrapping_neg());
        for _ in 0..3 * ENTRIES {
            mark_all(&set, [1, 0]);
            assert_eq!(drained(&set), [1, 0]);
        }
    }
}
