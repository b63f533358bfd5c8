//! A connection as one of its ends sees it, and the bytes in its two streams.

mod shared;

use std::ops::Deref;
use std::sync::Arc;

pub use self::shared::{ReadScratch, SharedRead, SharedWrite};
use crate::pool::Span;
use crate::{Arena, Bytes, ClientId, Corrupt, Cursor, Endpoint, MAX_BACKLOG, Side, SocketOption, Stream};

/// The initial size of a receive buffer. It is what Linux's holds for a program that does not read.
const UNTUNED_RECEIVE_BUFFER: u32 = 128 << 10;

/// The size to which a receive buffer can grow, unless the program sets one.
const MAX_RECEIVE_BUFFER: u32 = 2 << 20;

/// The initial size of a send buffer. The service raises it if the round-trip time is short.
const UNTUNED_SEND_BUFFER: u32 = 256 << 10;

/// One end of a connection.
#[derive(Clone, Debug)]
pub struct End {
    arena: Arc<Arena>,
    slot: u8,
    side: Side,
}

impl End {
    /// One side of a slot of the arena.
    pub fn new(arena: Arc<Arena>, slot: u8, side: Side) -> Self {
        Self { arena, slot, side }
    }

    /// The arena that it is in.
    #[inline]
    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    /// The same connection from its other end.
    pub fn reversed(&self) -> Self {
        Self { side: self.side.other(), ..self.clone() }
    }

    /// This end's state.
    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.arena.slot(self.slot).endpoints[self.side as usize]
    }

    /// The other end's state.
    #[inline]
    pub fn peer(&self) -> &Endpoint {
        &self.arena.slot(self.slot).endpoints[self.side.other() as usize]
    }

    /// The stream that this end writes.
    #[inline]
    pub fn outgoing(&self) -> MappedStream<'_> {
        self.stream(self.side)
    }

    /// The stream that this end reads.
    #[inline]
    pub fn incoming(&self) -> MappedStream<'_> {
        self.stream(self.side.other())
    }

    #[inline]
    fn stream(&self, writer: Side) -> MappedStream<'_> {
        let stream = &self.arena.slot(self.slot).streams[writer as usize];
        MappedStream { arena: &self.arena, stream, inline: Arena::inline_offset(self.slot, writer) }
    }

    /// Sizes the two streams from this end's buffer options.
    pub fn apply_buffer_sizes(&self) {
        let capped = |bytes| u32::try_from(bytes).unwrap_or(u32::MAX).min(MAX_BACKLOG);
        let size = |option| self.endpoint().options.get(option).map(capped);
        // A size that the program has set is both the minimum and the maximum.
        let bounds = |option, usual| size(option).map_or(usual, |bytes| (bytes, bytes));
        // As on Linux, the buffer makes room for a low-water mark.
        let for_mark = size(SocketOption::ReceiveLowWater).map_or(0, |bytes| 2 * bytes);
        let untuned = for_mark.clamp(UNTUNED_RECEIVE_BUFFER, MAX_RECEIVE_BUFFER);
        let (min, max) = bounds(SocketOption::ReceiveBuffer, (untuned, MAX_RECEIVE_BUFFER));
        self.incoming().bound_limit(min, max);
        let (min, max) = bounds(SocketOption::SendBuffer, (UNTUNED_SEND_BUFFER, MAX_BACKLOG));
        self.outgoing().bound_limit(min, max);
    }

    /// How many written bytes the peer has yet to acknowledge.
    pub fn unacknowledged(&self) -> u32 {
        let outgoing = self.outgoing();
        let released = outgoing.released();
        outgoing.staged().since(released)
    }

    /// Whether closing this end resets the connection: after unread data (RFC 2525, 2.17), or
    /// when lingering for no time.
    pub fn close_sends_reset(&self) -> bool {
        self.incoming().readable() != 0 || self.endpoint().options.get(SocketOption::Linger) == Some(0)
    }
}

/// A stream together with the memory that its extents refer to.
#[derive(Clone, Copy)]
pub struct MappedStream<'a> {
    arena: &'a Arena,
    stream: &'a Stream,
    inline: u32,
}

impl Deref for MappedStream<'_> {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        self.stream
    }
}

impl<'a> MappedStream<'a> {
    /// The stream, for as long as its arena is borrowed.
    #[inline]
    pub fn stream(self) -> &'a Stream {
        self.stream
    }

    /// Sets [`Stream::limit`] and stops it from growing. The arena's quota caps it.
    pub fn set_limit(self, limit: u32) {
        self.bound_limit(limit, limit);
    }

    /// A quota's memory is reserved already, so under one the limit starts at its maximum.
    fn bound_limit(self, min: u32, max: u32) {
        match self.arena.largest_buffer() {
            Some(quota) => self.stream.bound_limit(max.min(quota), max.min(quota)),
            None => self.stream.bound_limit(min, max),
        }
    }

    /// Reserves memory for up to `wanted` bytes from `end`, and returns for how many. An empty stream always gets some.
    #[inline]
    pub fn reserve(self, end: Cursor, wanted: u32) -> Result<u32, Corrupt> {
        self.stream.reserve(self.arena.pool(), self.inline, end, wanted)
    }

    /// Frees the reserved memory after `end`. Returns how many bytes must still be written to fill its extent, before a
    /// reference can follow.
    pub fn close_extent(self, end: Cursor) -> Result<u32, Corrupt> {
        self.stream.close_extent(self.arena.pool(), end)
    }

    /// Reserves a medium chunk at `end` for a few bytes that a reference may follow, so that they do not take a large
    /// one.
    pub fn open_short_extent(self, end: Cursor) {
        self.stream.open_short_extent(self.arena.pool(), end);
    }

    /// Appends, without copying, the `len` bytes at `offset` in the arena, whose chunk the caller has
    /// [pinned](crate::Pin). `end` must be at the [end of an extent](Self::close_extent), and moves past them.
    pub fn append_reference(self, end: &mut Cursor, offset: u32, len: u32) -> Result<(), Corrupt> {
        self.stream.append_reference(self.arena.pool(), end, Span { offset, len })
    }

    /// Undoes a dead writer's unfinished write, and frees its lock.
    pub fn recover_writing(self, dead: ClientId) {
        self.stream.recover_writing(self.arena.pool(), dead);
    }

    /// The run of at most `max` bytes at `cursor`, which moves past it. The bytes must have been
    /// written or reserved.
    #[inline]
    pub fn next(self, cursor: &mut Cursor, max: u32) -> Result<Bytes<'a>, Corrupt> {
        self.arena.payload(self.stream.step(cursor, max)?)
    }

    /// Where the byte at `cursor` probably is. It is good only for a prefetch.
    #[inline]
    pub fn address_of(self, mut cursor: Cursor) -> *const u8 {
        self.next(&mut cursor, 1).map_or(std::ptr::null(), |bytes| bytes.as_ptr())
    }

    /// Whether the stream's end lies in a whole chunk of the pool.
    pub fn holds_chunk(self) -> bool {
        self.stream.last_chunk().is_some()
    }

    /// Returns to the pool the chunk that an empty stream still holds. If the stream has one writer, its pages are
    /// freed too.
    pub fn free_idle_chunk(self, caller: ClientId) {
        if let Some(_lock) = self.write_lock().try_lock(caller) {
            self.stream.free_idle_chunk(self.arena.pool(), |chunk| {
                self.arena.payload(chunk).map_or((), Bytes::discard)
            });
        } else if let Some(_guard) = self.write_lock().try_guard_bypass() {
            self.stream.free_idle_chunk_shared(self.arena.pool());
        }
    }

    /// Visits the runs that make up `count` bytes from `cursor`, which moves past them.
    #[inline]
    pub fn walk(
        self,
        cursor: &mut Cursor,
        count: u32,
        mut visit: impl FnMut(Bytes<'a>),
    ) -> Result<(), Corrupt> {
        let start = *cursor;
        while cursor.since(start) < count {
            visit(self.next(cursor, count - cursor.since(start))?);
            cursor.check_walk_from(start)?;
        }
        Ok(())
    }

    /// Copies `data` into reserved memory at `cursor`, which moves past it.
    #[inline]
    pub fn write(self, cursor: &mut Cursor, mut data: &[u8]) -> Result<(), Corrupt> {
        let count = u32::try_from(data.len()).unwrap_or(u32::MAX);
        self.walk(cursor, count, |bytes| data = &data[bytes.fill_from(data)..])
    }

    /// Fills `target` with the bytes at `cursor`, which moves past them.
    #[inline]
    pub fn read(self, cursor: &mut Cursor, target: &mut [u8]) -> Result<(), Corrupt> {
        let count = u32::try_from(target.len()).unwrap_or(u32::MAX);
        let mut done = 0;
        self.walk(cursor, count, |bytes| done += bytes.copy_to(&mut target[done..]))
    }

    /// Consumes `count` bytes from `cursor`, which moves past them. Call [`Stream::should_wake_writer`] next.
    #[inline]
    pub fn release(self, cursor: &mut Cursor, count: u32) -> Result<(), Corrupt> {
        self.stream.release(self.arena.pool(), cursor, count)
    }
}
