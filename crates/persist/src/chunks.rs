//! The part of the log that input is received into.
//!
//! A chunk counts its users: the lease that it belongs to, and each extent of a record that a checkpoint
//! has yet to pass. Leases are taken and dropped even in signal handlers, so there is no lock.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::{Extent, Log};

pub(crate) const CHUNK: usize = 64 << 10;

pub(crate) struct Chunks {
    start: usize,
    users: Box<[AtomicU32]>,
}

impl Chunks {
    pub(crate) fn new(area: Extent) -> Self {
        Self { start: area.start, users: area.step_by(CHUNK).map(|_| AtomicU32::new(0)).collect() }
    }

    /// The lowest run of free chunks, since pages that have been used before are the cheapest.
    fn take(&self, len: usize) -> Option<Extent> {
        let count = len.div_ceil(CHUNK).max(1);
        let mut first = 0;
        loop {
            let run = self.users.get(first..first + count)?;
            if let Some(busy) = run.iter().rposition(|users| users.load(Relaxed) != 0) {
                first += busy + 1;
                continue;
            }
            let claim = |users: &&AtomicU32| users.compare_exchange(0, 1, Acquire, Relaxed).is_ok();
            let taken = run.iter().take_while(claim).count();
            let extent = self.start + first * CHUNK..self.start + (first + taken) * CHUNK;
            if taken == count {
                return Some(extent);
            }
            self.release(&extent);
            first += taken + 1;
        }
    }

    /// The counts of the chunks that `extent` touches. An extent in the ring touches none.
    fn users_of(&self, extent: &Extent) -> &[AtomicU32] {
        let start = extent.start.saturating_sub(self.start);
        let end = extent.end.saturating_sub(self.start);
        &self.users[start / CHUNK..end.div_ceil(CHUNK)]
    }

    pub(crate) fn retain(&self, extent: &Extent) {
        self.users_of(extent).iter().for_each(|users| _ = users.fetch_add(1, Relaxed));
    }

    pub(crate) fn release(&self, extent: &Extent) {
        self.users_of(extent).iter().for_each(|users| _ = users.fetch_sub(1, Release));
    }
}

/// Room in the log for bytes that may be appended later. Bytes that have been appended must not change.
pub struct Lease {
    log: Arc<Log>,
    pub(crate) extent: Extent,
}

impl Lease {
    /// Takes room for at least `len` bytes, if there is that much in one piece.
    pub fn take(log: &Arc<Log>, len: usize) -> Option<Self> {
        log.chunks.take(len).map(|extent| Self { log: Arc::clone(log), extent })
    }

    /// The room, for a caller that keeps the rule above by itself.
    pub fn memory(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.log.ring.memory.pointer(&self.extent), self.extent.len())
    }

    /// Lends the room to `write`.
    pub fn write<R>(&mut self, write: impl FnOnce(&mut [u8]) -> R) -> R {
        self.log.ring.memory.write(self.extent.clone(), write)
    }

    /// Whether it is part of that log.
    pub fn is_of(&self, log: &Arc<Log>) -> bool {
        Arc::ptr_eq(&self.log, log)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.log.chunks.release(&self.extent);
    }
}
