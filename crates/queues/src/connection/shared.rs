//! Copying to and from a stream that several processes hold, and switching a stream between that protocol and its
//! locks.

use std::sync::atomic::AtomicU8;

use arrayvec::ArrayVec;

use super::MappedStream;
use crate::pool::POOL_START;
use crate::stream::{INLINE_CHUNK, ReadLease, WriteClaim};
use crate::{Announcement, Arena, Bytes, Corrupt, Cursor, LockGuard, ReadMode, Tail, WriteLimit};

/// A write that has claimed the end of a shared stream. Dropping it adds nothing.
pub struct SharedWrite<'a> {
    arena: &'a Arena,
    claim: WriteClaim<'a>,
}

/// Bytes of a shared stream that are leased to one reader, and do not change. Dropping it without [`Self::settle`]
/// consumes none.
pub struct SharedRead<'a> {
    arena: &'a Arena,
    lease: ReadLease<'a>,
    saved: &'a [AtomicU8],
}

/// The buffer into which a [`SharedRead`] copies the stream's two inline chunks.
#[derive(Default)]
pub struct ReadScratch(ArrayVec<AtomicU8, { 2 * INLINE_CHUNK as usize }>);

impl<'a> MappedStream<'a> {
    /// Has writers use [claims](Self::claim) from now on, in place of the write lock that the caller holds.
    pub fn share_writing(self, lock: LockGuard<'_>) {
        self.begin_shared_writes(self.arena.pool());
        lock.bypass();
    }

    /// Undoes [`Self::share_writing`], unless the service is in [`Self::free_idle_chunk`]. No live process may be
    /// writing.
    pub fn unshare_writing(self) {
        if let Some(guard) = self.write_lock().try_guard_bypass() {
            self.end_shared_writes();
            guard.restore();
        }
    }

    /// Has readers use the read lock again. No process that is alive may be reading.
    pub fn unshare_reading(self) {
        self.end_shared_reads(self.arena.pool());
        self.read_lock().clear();
    }

    /// Claims the end of the stream if it is still as `seen`, which revokes any claim that it had.
    pub fn claim(self, seen: Tail) -> Option<SharedWrite<'a>> {
        Some(SharedWrite { arena: self.arena, claim: self.stream.claim(self.arena.pool(), seen)? })
    }

    /// Leases up to `max` of the bytes that follow the settled read `last`. Returns `None` if another read came first.
    pub fn lease(
        self,
        last: Announcement,
        max: u32,
        mode: ReadMode,
        scratch: &'a mut ReadScratch,
    ) -> Result<Option<SharedRead<'a>>, Corrupt> {
        let saved = &mut scratch.0;
        saved.clear();
        let lease = self.stream.lease(self.arena.pool(), last, max, mode, |run| {
            if run.len as usize > saved.remaining_capacity() {
                return Err(Corrupt("a stream's own chunks"));
            }
            let start = saved.len();
            saved.extend(std::iter::repeat_with(AtomicU8::default).take(run.len as usize));
            self.arena.payload(run)?.copy_into(saved[start..].into());
            Ok(())
        })?;
        Ok(lease.map(|lease| SharedRead { arena: self.arena, lease, saved }))
    }
}

impl SharedWrite<'_> {
    /// Lets `source` fill up to `wanted` bytes, in runs, and returns the total. `source` returns how much of each run
    /// it filled.
    pub fn fill(
        &mut self,
        wanted: u32,
        room: WriteLimit,
        mut source: impl FnMut(Bytes<'_>) -> usize,
    ) -> Result<u32, Corrupt> {
        let arena = self.arena;
        self.claim.fill(wanted, room, |run| Ok(source(arena.payload(run)?).try_into().unwrap_or(run.len)))?;
        Ok(self.claim.len())
    }

    /// Stages the bytes, of which there must be some, and returns the stream's new end. If the claim has been revoked,
    /// it returns a copy of the bytes instead, for the caller to write again.
    pub fn commit(mut self) -> Result<Result<Cursor, Vec<u8>>, Corrupt> {
        if let Some(end) = self.claim.commit() {
            return Ok(Ok(end));
        }
        let mut bytes = vec![0; self.claim.len() as usize];
        let mut done = 0;
        for run in self.claim.runs() {
            done += self.arena.payload(run)?.copy_to(&mut bytes[done..]);
        }
        Ok(Err(bytes))
    }
}

impl SharedRead<'_> {
    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.lease.len() == 0
    }

    /// Passes `sink` the bytes after the first `done`, in runs, until it takes only part of one. Returns the new value
    /// of `done`.
    pub fn deliver(&self, mut done: u32, mut sink: impl FnMut(Bytes<'_>) -> usize) -> Result<u32, Corrupt> {
        let mut saved = self.saved;
        let mut end = 0;
        for &run in self.lease.runs() {
            let copy = (run.offset < POOL_START).then(|| saved.split_off(..run.len as usize)).flatten();
            let bytes = copy.map_or_else(|| self.arena.payload(run), |copy| Ok(copy.into()))?;
            let start = end;
            end += run.len;
            if done < end {
                let taken = sink(bytes.skip((done - start) as usize));
                done = done.saturating_add(taken.try_into().unwrap_or(u32::MAX)).min(end);
            }
            if done < end {
                break;
            }
        }
        Ok(done)
    }

    /// Consumes the first `count` bytes, and returns how many were consumed. If the read has been
    /// [overtaken](crate::Stream::overtake), that is all of the lease.
    pub fn settle(&mut self, count: u32) -> Result<u32, Corrupt> {
        self.lease.settle(count)
    }
}
