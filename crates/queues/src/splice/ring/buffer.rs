//! A ring as one of a flow's socket buffers, where the service is the other end of a splice.
//!
//! The service leaves sent bytes in their ring until they are acknowledged, and acknowledges none that it has not
//! published. So the rings alone always say where the connection stands.

use super::{Extent, OFFSET_SHIFT, OPEN, POSITION, READER_IN_KERNEL, Ring, RingTail};
use crate::sync::{Ordering, fence};
use crate::{Bytes, Cursor, Side, SpliceMemory};

/// The service's view of one ring. Its cursors are bare positions, since an empty ring may start again elsewhere.
#[derive(Clone, Copy)]
pub struct RingBuffer<'a> {
    memory: &'a SpliceMemory,
    writer: Side,
}

#[expect(clippy::cast_possible_truncation, reason = "a cursor's position wraps")]
#[inline]
fn cursor_at(position: u64) -> Cursor {
    Cursor::at(position as u32)
}

impl SpliceMemory {
    /// The client's side of a splice with the service.
    pub const CLIENT: Side = Side::First;

    /// The ring that the service fills from segments.
    #[inline]
    pub fn receive_buffer(&self) -> RingBuffer<'_> {
        RingBuffer { memory: self, writer: Self::CLIENT.other() }
    }

    /// The ring that it sends from.
    #[inline]
    pub fn send_buffer(&self) -> RingBuffer<'_> {
        RingBuffer { memory: self, writer: Self::CLIENT }
    }
}

impl<'a> RingBuffer<'a> {
    /// The shared state.
    #[inline]
    pub fn ring(self) -> &'a Ring {
        self.memory.ring(self.writer)
    }

    /// Switches the reader to the ring, once it has read the `kernel_bytes` that the kernel has received.
    pub fn open(self, kernel_bytes: u64, limit: u32) {
        let ring = self.ring();
        ring.writing.kernel_bytes.store(kernel_bytes, Ordering::Relaxed);
        ring.writing.limit.store(limit, Ordering::Relaxed);

        ring.tail.fetch_or(OPEN, Ordering::AcqRel);
        ring.tail.fetch_and(!READER_IN_KERNEL, Ordering::AcqRel);
    }

    /// The end of what the reader may see.
    #[inline]
    pub fn written(self) -> Cursor {
        cursor_at(self.ring().tail().position())
    }

    /// Where the next read starts.
    #[inline]
    pub fn released(self) -> Cursor {
        cursor_at(self.ring().head())
    }

    /// The backlog at which the writer stops.
    #[inline]
    pub fn limit(self) -> u32 {
        self.ring().limit()
    }

    /// Lets the limit grow to `wanted`.
    pub fn raise_limit(self, wanted: u32) {
        self.ring().writing.limit.store(self.limit().max(wanted), Ordering::Relaxed);
    }

    #[inline]
    fn extent(self, cursor: Cursor, len: u32) -> Extent {
        let tail = self.ring().tail();
        let offset = tail.offset().wrapping_add(cursor.since(cursor_at(tail.position()))) % Ring::CAPACITY;
        Extent { offset, len }
    }

    /// How many of `wanted` bytes fit at `end`. An empty ring starts again, unless bytes lie beyond `end`.
    #[inline]
    pub fn reserve(self, end: Cursor, wanted: u32, has_out_of_order: bool) -> u32 {
        let backlog = end.since(self.released());
        let tail = self.ring().tail();
        if backlog == 0 && !has_out_of_order && tail.offset().saturating_add(wanted) > Ring::SMALL {
            self.move_tail(tail, tail.position(), 0);
        }
        Ring::CAPACITY.saturating_sub(backlog).min(wanted)
    }

    /// An addition leaves the flags alone, and cannot be made to fail by a client that keeps changing them.
    #[inline]
    fn move_tail(self, from: RingTail, position: u64, offset: u32) {
        let word = |position: u64, offset: u32| u64::from(offset) << OFFSET_SHIFT | position & POSITION;
        let change = word(position, offset).wrapping_sub(word(from.position(), from.offset()));
        self.ring().tail.fetch_add(change, Ordering::AcqRel);
    }

    /// Shows the reader the bytes before `end`, even if the ring has been sealed: the peer is told that they arrived.
    #[inline]
    pub fn publish(self, end: Cursor) {
        let tail = self.ring().tail();
        let count = end.since(cursor_at(tail.position()));
        self.move_tail(tail, tail.position() + u64::from(count), self.extent(end, 0).offset);
    }

    /// Visits the runs that make up `count` bytes from `cursor`, which moves past them.
    #[inline]
    pub fn walk(self, cursor: &mut Cursor, count: u32, visit: impl FnMut(Bytes<'a>)) {
        self.memory.runs(self.writer, self.extent(*cursor, count)).for_each(visit);
        *cursor = Cursor::at(cursor.position().wrapping_add(count));
    }

    /// Where the byte at `cursor` is, for a prefetch.
    #[inline]
    pub fn address_of(self, cursor: Cursor) -> *const u8 {
        self.memory
            .runs(self.writer, self.extent(cursor, 1))
            .next()
            .map_or(std::ptr::null(), |run| run.as_ptr())
    }

    /// Consumes `count` bytes from `cursor`, which moves past them. Call [`Ring::should_wake_writer`] next.
    #[inline]
    pub fn release(self, cursor: &mut Cursor, count: u32) {
        self.ring().reading.head.fetch_add(count.into(), Ordering::AcqRel);
        *cursor = Cursor::at(cursor.position().wrapping_add(count));
    }

    /// Seals the ring, takes what it holds from its reader, and gives a copy of that.
    pub fn reclaim(self) -> Vec<u8> {
        let ring = self.ring();
        ring.seal();
        ring.reclaim();
        fence(Ordering::SeqCst);
        let extent = ring.unsent();
        let mut bytes = vec![0; extent.len as usize];
        self.memory.copy_out(self.writer, extent, &mut bytes);
        bytes
    }

    /// Records that the kernel has all that was [reclaimed](Self::reclaim).
    pub fn mark_resent(self) {
        if let Some(mut resend) = self.ring().begin_resend() {
            resend.advance(u32::MAX);
        }
    }
}
