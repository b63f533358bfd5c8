//! Writing a stream that several processes hold, any of which may be stopped at any instruction.
//!
//! A writer claims the stream's end, fills the rest of the last extent and then chunks of its own, and commits
//! with a compare-and-swap. Another may revoke the claim at any time. Nothing that the first then does can
//! reach the stream:
//!
//! - The revocation seals the last extent, so no byte is ever published from the rest of it.
//! - The writer is an owner of every chunk that it fills, so none is reused under it.
//! - It changes an extent only from a version that it saw while it had the claim.

use arrayvec::ArrayVec;

use super::{Cursor, EXTENT_LEN, EXTENTS, MAX_ATTEMPTS, MAX_BACKLOG, Stream, TAIL_FLAGS};
use crate::Corrupt;
use crate::pool::{Pool, Span};
use crate::sync::{Ordering, join, split};

/// The most bytes that one claim adds. As many are held back from the largest backlog, for writes whose claim was
/// revoked.
const MAX_SHARED_WRITE: u32 = 1 << 20;

/// The extents that are held back for writes whose claim was revoked.
const RESERVED_EXTENTS: u8 = EXTENTS / 5;

/// The flags beside the staged cursor. The count of revocations makes each claim at one place differ from the last.
const CLAIMED: u64 = 1 << 18;
const SEALED: u64 = 1 << 19;
const REVOCATION: u64 = 1 << 20;
const REVOCATIONS: u64 = TAIL_FLAGS & !(REVOCATION - 1);

/// A snapshot of a shared stream's end, with the state of the claim on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tail(u64);

impl Tail {
    /// Whether a writer is at work there, or was when it stopped.
    pub fn is_claimed(self) -> bool {
        self.0 & CLAIMED != 0
    }

    /// Where the next write goes.
    pub fn cursor(self) -> Cursor {
        Cursor(self.0 & !TAIL_FLAGS)
    }

    fn claimed(self) -> Self {
        if !self.is_claimed() {
            return Self(self.0 | CLAIMED);
        }
        Self(self.0 & !REVOCATIONS | SEALED | self.0.wrapping_add(REVOCATION) & REVOCATIONS)
    }

    /// The index of the first extent that holds no data.
    pub(super) fn next_extent(self) -> u8 {
        self.cursor().extent().wrapping_add((self.cursor().offset() != 0).into())
    }
}

/// How full a shared write may make the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteLimit {
    /// Up to the stream's limit.
    Normal,
    /// Beyond the limit, for bytes that were taken from their source under a claim that was revoked, and cannot be put
    /// back.
    Reserve,
}

/// A write that has claimed the end of a stream. Dropping it adds nothing.
pub(crate) struct WriteClaim<'a> {
    stream: &'a Stream,
    pool: &'a Pool,
    tail: Tail,
    /// The rest of the last extent, unless that cannot be used.
    rest: Option<Span>,
    chunks: ArrayVec<Span, { EXTENTS as usize }>,
    len: u32,
}

impl Stream {
    /// The end of the stream, for its holders to claim.
    pub fn tail(&self) -> Tail {
        Tail(self.writing.staged.load(Ordering::Acquire))
    }

    /// How many bytes a claim on `tail` may add.
    pub fn room_at(&self, tail: Tail, room: WriteLimit) -> u32 {
        let released = self.released();
        self.writing.cached_released.store(released.position(), Ordering::Relaxed);
        let limit = match room {
            WriteLimit::Normal => self.limit().min(MAX_BACKLOG - MAX_SHARED_WRITE),
            WriteLimit::Reserve => MAX_BACKLOG,
        };
        limit.saturating_sub(tail.cursor().since(released)).min(MAX_SHARED_WRITE)
    }

    /// Records that the stream is closing. Whoever claims it from now on must [finish](Self::finish) it instead of
    /// writing.
    pub fn begin_closing(&self) {
        self.writing.closing.store(1, Ordering::Release);
    }

    /// Whether [`Self::begin_closing`] came before the caller's claim.
    pub fn is_closing(&self) -> bool {
        self.writing.closing.load(Ordering::Acquire) != 0
    }

    /// Claims the end if it is still as `seen`, which revokes any claim that it had.
    pub(crate) fn claim<'a>(&'a self, pool: &'a Pool, seen: Tail) -> Option<WriteClaim<'a>> {
        let mut claim = self.claim_without_memory(pool, seen)?;
        let end = seen.cursor();
        // Inline chunks have no reference count, so `try_share` fails for them and they are never written under a
        // claim.
        if end.offset() != 0
            && claim.tail.0 & SEALED == 0
            && let Ok(last) = self.extent(end.extent())
            && last.len > end.offset()
            && pool.try_share(last.offset)
        {
            claim.rest = Some(Span { offset: last.offset + end.offset(), len: last.len - end.offset() });
        }
        // If the claim has been revoked meanwhile, the entry that was just read may belong to a later extent.
        claim.is_current().then_some(claim)
    }

    fn claim_without_memory<'a>(&'a self, pool: &'a Pool, seen: Tail) -> Option<WriteClaim<'a>> {
        let tail = seen.claimed();
        self.writing.staged.compare_exchange(seen.0, tail.0, Ordering::AcqRel, Ordering::Relaxed).ok()?;
        Some(WriteClaim { stream: self, pool, tail, rest: None, chunks: ArrayVec::new(), len: 0 })
    }

    /// If the stream is empty, returns its last chunk to the pool. Its pages are left for the pool to free, since a
    /// stopped holder may still have a reference. The write lock must stay bypassed meanwhile.
    pub(crate) fn free_idle_chunk_shared(&self, pool: &Pool) {
        let seen = self.tail();
        if seen.is_claimed() {
            return;
        }
        let Some(claim) = self.claim_without_memory(pool, seen) else { return };
        let end = seen.cursor();
        // The chunk is given back exactly once. The reader leaves this extent only after a commit, and a writer that
        // revokes this claim changes the extent's version before it commits. So either the replacement below fails and
        // the reader frees the chunk, or it succeeds and the reader finds no chunk there.
        if let Some(chunk) = self.last_chunk()
            && self.released().0 == end.0
            && claim.replace_extent(end.extent(), |_| Span { offset: 0, len: end.offset() }).is_some()
        {
            pool.give_back(chunk.offset);
        }
    }

    /// Readies the stream for claims. The write lock must be held.
    pub(crate) fn begin_shared_writes(&self, pool: &Pool) {
        self.drop_extents_from(pool, self.tail().next_extent());
    }

    /// Readies the stream for the write lock again. No process that is alive may be writing.
    pub(crate) fn end_shared_writes(&self) {
        let tail = self.tail();
        let mut end = tail.cursor();
        if let Ok(last) = self.extent(end.extent())
            && end.offset() != 0
            && (tail.0 & SEALED != 0 || last.len == end.offset())
        {
            self.set_extent(end.extent(), Span { len: end.offset(), ..last });
            end = end.in_next_extent();
        }
        self.writing.appended.store(tail.next_extent().into(), Ordering::Relaxed);
        self.writing.closing.store(0, Ordering::Relaxed);
        self.stage(end);
    }
}

impl WriteClaim<'_> {
    fn is_current(&self) -> bool {
        self.stream.tail() == self.tail
    }

    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    /// Passes runs of memory to `source` until it has filled `wanted` bytes or only part of a run, or the stream is out
    /// of extents or chunks.
    pub(crate) fn fill(
        &mut self,
        wanted: u32,
        room: WriteLimit,
        mut source: impl FnMut(Span) -> Result<u32, Corrupt>,
    ) -> Result<(), Corrupt> {
        let mut rest = self.rest;
        let mut is_starved = false;
        while self.len < wanted {
            let Some(memory) = rest.take().or_else(|| self.take_chunk(wanted, room)) else {
                is_starved = true;
                break;
            };
            let run = Span { len: memory.len.min(wanted - self.len), ..memory };
            let filled = source(run)?.min(run.len);
            self.len += filled;
            if filled == 0
                && let Some(unused) = self.chunks.pop()
            {
                self.pool.give_back(unused.offset);
            }
            if filled < run.len {
                break;
            }
        }
        self.stream.writing.starved.store(is_starved.into(), Ordering::Relaxed);
        Ok(())
    }

    fn take_chunk(&mut self, wanted: u32, room: WriteLimit) -> Option<Span> {
        let released = self.stream.released();
        let in_use = usize::from(self.tail.next_extent().wrapping_sub(released.extent())) + self.chunks.len();
        let allowed = if room == WriteLimit::Normal { EXTENTS - RESERVED_EXTENTS } else { EXTENTS };
        if in_use >= allowed.into() {
            return None;
        }
        let backlog = self.tail.cursor().since(released).saturating_add(wanted);
        let chunk = self.stream.take_chunk(self.pool, backlog)?;
        self.chunks.push(chunk);
        Some(chunk)
    }

    /// The runs that have been filled.
    pub(crate) fn runs(&self) -> impl Iterator<Item = Span> {
        let mut left = self.len;
        self.rest.iter().chain(&self.chunks).map(move |&memory| {
            let len = memory.len.min(left);
            left -= len;
            Span { len, ..memory }
        })
    }

    /// Stages what has been filled, and returns the new end, or `None` if the claim was revoked.
    pub(crate) fn commit(&mut self) -> Option<Cursor> {
        let start = self.tail.cursor();
        let mut end = start;
        if self.rest.is_none() && start.offset() != 0 {
            self.replace_extent(start.extent(), |last| Span { len: start.offset(), ..last })?;
        }
        let mut next = self.tail.next_extent();
        for &chunk in &self.chunks {
            self.replace_extent(next, |_| chunk)?;
            next = next.wrapping_add(1);
        }
        for run in self.runs() {
            self.stream.step(&mut end, run.len).ok()?;
        }
        let staged = &self.stream.writing.staged;
        let committed = end.0 | self.tail.0 & REVOCATIONS;
        staged.compare_exchange(self.tail.0, committed, Ordering::AcqRel, Ordering::Relaxed).ok()?;
        self.chunks.clear();
        Some(end)
    }

    /// Changes an extent, unless the claim has been revoked. The loop is short: only a revoked writer can race with it,
    /// and only once.
    fn replace_extent(&self, index: u8, change: impl Fn(Span) -> Span) -> Option<()> {
        let word = &self.stream.extents[usize::from(index % EXTENTS)];
        for _ in 0..MAX_ATTEMPTS {
            let old = word.load(Ordering::Acquire);
            if !self.is_current() {
                break;
            }
            let (offset, rest) = split(old);
            let extent = change(Span { offset, len: rest & EXTENT_LEN });
            let next_version = (rest | EXTENT_LEN).wrapping_add(1);
            let new = join(extent.offset, next_version | extent.len);
            if word.compare_exchange(old, new, Ordering::AcqRel, Ordering::Relaxed).is_ok() {
                return Some(());
            }
        }
        None
    }
}

impl Drop for WriteClaim<'_> {
    fn drop(&mut self) {
        if self.is_current() {
            let staged = &self.stream.writing.staged;
            let given_up = self.tail.0 & !CLAIMED;
            let _ = staged.compare_exchange(self.tail.0, given_up, Ordering::AcqRel, Ordering::Relaxed);
        }
        for memory in self.rest.iter().chain(&self.chunks) {
            self.pool.give_back(memory.offset);
        }
    }
}
