//! Who must be told when a socket changes.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use crate::Handle;
use crate::sync::{AtomicU32, AtomicU64, Ordering, fence, futex_wake_all, join, split};

/// Names a ready set and its doorbell. A service never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WaiterId(pub NonZeroU32);

bitflags::bitflags! {
    /// What may have become possible on a socket.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Change: u8 {
        /// Reading or accepting.
        const READABLE = 1;
        /// Writing.
        const WRITABLE = 2;
    }
}

impl Change {
    /// The ready-set tokens that stand for this change on the socket `handle`.
    #[inline]
    pub fn tokens(self, handle: Handle) -> impl Iterator<Item = u32> {
        (0..2).filter(move |bit| self.bits() >> bit & 1 != 0).map(move |bit| handle.0.wrapping_mul(2) | bit)
    }

    /// The socket and the change that a token stands for.
    #[inline]
    pub fn from_token(token: u32) -> (Handle, Self) {
        (Handle(token / 2), if token & 1 == 0 { Self::READABLE } else { Self::WRITABLE })
    }
}

/// A waiter's registration on a socket, which its process knows as `handle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watch {
    /// Whose ready set to mark.
    pub waiter: WaiterId,
    /// What to mark in it.
    pub handle: Handle,
    /// `EPOLLEXCLUSIVE`: it need not hear of data that has already woken another such waiter.
    pub exclusive: bool,
}

const EXCLUSIVE: u32 = 1 << 31;

impl Watch {
    fn encode(self) -> u64 {
        join(self.waiter.0.get(), self.handle.0 | if self.exclusive { EXCLUSIVE } else { 0 })
    }

    fn decode(word: u64) -> Option<Self> {
        let (waiter, handle) = split(word);
        Some(Self {
            waiter: WaiterId(NonZeroU32::new(waiter)?),
            handle: Handle(handle & !EXCLUSIVE),
            exclusive: handle & EXCLUSIVE != 0,
        })
    }
}

/// A socket's table of watches.
#[derive(Clone, Copy)]
pub struct Watchers<'a> {
    /// No entry at or past this index has been used.
    pub(crate) used: &'a AtomicU32,
    pub(crate) entries: &'a [AtomicU64],
}

impl Watchers<'_> {
    /// Adds a watch, unless the table is full. Only later changes are marked, so the caller must then check the
    /// socket's state.
    #[must_use]
    pub fn insert(self, watch: Watch) -> bool {
        let claim = |entry: &AtomicU64| {
            entry.compare_exchange(0, watch.encode(), Ordering::Relaxed, Ordering::Relaxed).is_ok()
        };
        let Some((count, _)) = (1..).zip(self.entries).find(|(_, entry)| claim(entry)) else { return false };
        self.used.fetch_max(count, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        true
    }

    /// Removes every watch that `unwanted` picks.
    pub fn remove_if(self, mut unwanted: impl FnMut(Watch) -> bool) {
        for entry in self.in_use() {
            let word = entry.load(Ordering::Relaxed);
            if Watch::decode(word).is_some_and(&mut unwanted) {
                let _ = entry.compare_exchange(word, 0, Ordering::Relaxed, Ordering::Relaxed);
            }
        }
    }

    /// Visits the watches, after a change has been published.
    #[inline]
    pub fn for_each(self, visit: impl FnMut(Watch)) {
        fence(Ordering::SeqCst);
        self.watches().for_each(visit);
    }

    #[inline]
    fn watches(&self) -> impl Iterator<Item = Watch> {
        self.in_use().filter_map(|entry| Watch::decode(entry.load(Ordering::Relaxed)))
    }

    /// Calls `mark` for each watch that must hear of a change. `mark` returns whether it woke a sleeper.
    #[inline]
    pub fn notify(self, change: Change, mark: impl FnMut(Watch) -> bool) {
        fence(Ordering::SeqCst);
        self.notify_after_fence(change, mark);
    }

    #[inline]
    pub(crate) fn notify_after_fence(self, change: Change, mut mark: impl FnMut(Watch) -> bool) {
        let mut satisfied = false;
        self.watches().for_each(|watch| {
            if !(satisfied && watch.exclusive) {
                satisfied |= mark(watch) && watch.exclusive && change == Change::READABLE;
            }
        });
    }

    /// Whether nobody is watching.
    pub fn is_empty(self) -> bool {
        self.in_use().all(|entry| entry.load(Ordering::Relaxed) == 0)
    }

    fn in_use(&self) -> impl Iterator<Item = &AtomicU64> {
        self.entries.iter().take(self.used.load(Ordering::Relaxed) as usize)
    }
}

/// A futex on which any number of threads, of any process, wait for one socket alone.
///
/// Its low bit says that someone may be waiting. The next five hold the sleepers' wake threshold, and the rest
/// count wake-ups.
#[derive(Default)]
#[repr(C)]
pub struct WaitQueue(AtomicU32);

impl WaitQueue {
    const WAKE_THRESHOLD: u32 = 0b11_1110;
    const WAKE_THRESHOLD_UNIT: u32 = 32 << 10;

    /// Announces a wait. The caller must check the socket once more, and then sleep while the word has the returned
    /// value.
    pub fn announce(&self) -> (&AtomicU32, u32) {
        self.announce_wake_threshold(0)
    }

    /// Like [`Self::announce`], for a reader that need not be woken in the middle of a message until `bytes` have come.
    /// It must sleep with a short timeout, since the rest may never come.
    pub fn announce_wake_threshold(&self, bytes: u32) -> (&AtomicU32, u32) {
        let own = ((bytes / Self::WAKE_THRESHOLD_UNIT) << 1).min(Self::WAKE_THRESHOLD);
        let announced = |value: u32| {
            let wake_threshold = if value & 1 == 0 { own } else { own.min(value & Self::WAKE_THRESHOLD) };
            value & !Self::WAKE_THRESHOLD | wake_threshold | 1
        };
        let before =
            self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |value| Some(announced(value)));
        fence(Ordering::SeqCst);
        (&self.0, announced(before.unwrap_or_else(|value| value)))
    }

    /// The lowest wake threshold of the sleepers, in bytes.
    #[inline]
    pub(crate) fn wake_threshold(&self) -> u32 {
        ((self.0.load(Ordering::Relaxed) & Self::WAKE_THRESHOLD) >> 1) * Self::WAKE_THRESHOLD_UNIT
    }

    /// Wakes the waiting threads. A full fence must lie between the change and this.
    #[inline]
    pub(crate) fn wake(&self) {
        if self.0.load(Ordering::Relaxed) & 1 != 0 {
            self.0.fetch_add(Self::WAKE_THRESHOLD + 2, Ordering::Release);
            self.0.fetch_and(!(Self::WAKE_THRESHOLD | 1), Ordering::Release);
            futex_wake_all(&self.0);
        }
    }
}
