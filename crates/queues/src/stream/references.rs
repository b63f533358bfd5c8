//! Zero-copy appends: extents that refer to bytes which already lie in a large chunk of the arena.
//!
//! Such an extent is full from the start, so it can only follow a full one. The reader sees no difference, and drops
//! the stream's reference to the chunk as it would for any other.

use super::{Cursor, EXTENTS, INLINE_CHUNK, Stream};
use crate::pool::{LARGE, Pool, Span};
use crate::sync::Ordering;
use crate::{ClientId, Corrupt};

/// The extents that one reference can take, with the copied bytes on either side, and one to spare.
const PER_REFERENCE: u32 = 4;

impl Stream {
    /// Asks the writer for large chunks, however small the backlog.
    #[inline]
    pub fn prefer_large_chunks(&self) {
        if self.writing.prefers_large.load(Ordering::Relaxed) == 0 {
            self.writing.prefers_large.store(1, Ordering::Relaxed);
        }
    }

    /// Whether a short extent can be added at `end`, and still leave enough extents for large chunks to fill the stream
    /// to its limit. A chunk that cannot be pinned must not be shortened, since those back the streams' limits.
    pub fn has_spare_extents(&self, end: Cursor) -> bool {
        let released = self.released();
        let free = EXTENTS.saturating_sub(end.extent().wrapping_sub(released.extent()));
        let is_kept = |extent: Span| end.offset() != 0 && Pool::is_beyond_pins(extent.offset);
        u32::from(free) > self.normal_limit().saturating_sub(end.since(released)) / LARGE + PER_REFERENCE
            && !self.extent(end.extent()).is_ok_and(is_kept)
    }

    fn is_between_extents(&self, end: Cursor) -> bool {
        let is_used_up = || self.extent(end.extent()).is_ok_and(|extent| extent.len == end.offset());
        match self.appended().wrapping_sub(end.extent()) {
            0 => end.offset() == 0,
            1 => is_used_up(),
            _ => false,
        }
    }

    /// Frees the reserved memory after `end`, and returns how many bytes must still be written to fill its extent.
    pub(crate) fn close_extent(&self, pool: &Pool, end: Cursor) -> Result<u32, Corrupt> {
        let first_unused = end.extent().wrapping_add((end.offset() != 0).into());
        if self.appended().wrapping_sub(first_unused) > EXTENTS {
            return Err(Corrupt("the count of extents"));
        }
        self.drop_extents_from(pool, first_unused);
        Ok(if end.offset() == 0 { 0 } else { self.shorten_extent(end, self.extent(end.extent())?) })
    }

    /// Keeps a few bytes between two references from taking a large chunk.
    pub(crate) fn open_short_extent(&self, pool: &Pool, end: Cursor) {
        if self.is_between_extents(end)
            && self.has_spare_extents(end)
            && let Some(chunk) = pool.take_medium()
        {
            self.append(self.appended(), chunk);
        }
    }

    /// Appends `bytes` at `end`, which must be at the end of an extent, and moves past them. The caller holds a
    /// reference to their chunk.
    pub(crate) fn append_reference(&self, pool: &Pool, end: &mut Cursor, bytes: Span) -> Result<(), Corrupt> {
        let is_in_chunk = |chunk: Span| bytes.len <= chunk.offset + chunk.len - bytes.offset;
        let is_valid =
            bytes.len >= INLINE_CHUNK && Pool::pinnable_chunk_at(bytes.offset).is_some_and(is_in_chunk);
        if !is_valid || !self.is_between_extents(*end) {
            return Err(Corrupt("a reference"));
        }
        pool.share(bytes.offset);
        *end = Cursor::new(end.position().wrapping_add(bytes.len), self.append(self.appended(), bytes), 0);
        self.writing.starved.store(0, Ordering::Relaxed);
        Ok(())
    }

    /// Frees the write lock if `dead` held it. A reference that it had yet to publish is dropped first: the next writer
    /// would take it for reserved memory, and overwrite bytes that others share.
    pub(crate) fn recover_writing(&self, pool: &Pool, dead: ClientId) {
        if self.write_lock().is_held_by(dead) {
            let _ = self.close_extent(pool, self.staged());
            self.write_lock().recover_from(dead);
        }
    }
}
