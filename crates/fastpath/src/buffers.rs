//! A flow's socket buffers: two streams of an arena, or the rings of a splice whose other end is the service.

use std::sync::Arc;

use tasio_queues::prefetch::{lines, to_read};
use tasio_queues::{Bytes, Corrupt, Cursor, End, MappedStream, RingBuffer, SpliceMemory};

/// A ring of the service's grows to no more than this.
const MAX_RING_LIMIT: u32 = 2 << 20;

/// Where a flow's bytes are.
#[derive(Clone)]
pub enum SocketBuffers {
    /// The service's end of a connection that it has opened. Its peer is the program's endpoint.
    Streams(End),
    /// The memory of a connection that it has taken over from the kernel, which also ends it.
    Rings(Arc<SpliceMemory>),
}

impl SocketBuffers {
    /// The buffer that the fast path fills from segments, and the client reads.
    #[inline(always)]
    pub(crate) fn receive(&self) -> Buffer<'_> {
        match self {
            Self::Streams(end) => Buffer::Stream(end.outgoing()),
            Self::Rings(memory) => Buffer::Ring(memory.receive_buffer()),
        }
    }

    /// The buffer that the client writes, and the fast path sends from.
    #[inline(always)]
    pub(crate) fn send(&self) -> Buffer<'_> {
        match self {
            Self::Streams(end) => Buffer::Stream(end.incoming()),
            Self::Rings(memory) => Buffer::Ring(memory.send_buffer()),
        }
    }

    /// Whether the connection has been taken over from the kernel.
    #[inline(always)]
    pub fn is_taken_over(&self) -> bool {
        matches!(self, Self::Rings(_))
    }

    /// Starts loading what a segment needs that has bytes for `end` and acknowledges those at `oldest`.
    #[inline]
    pub(crate) fn prefetch_to_receive(&self, end: Cursor, oldest: Cursor) {
        match self {
            Self::Streams(streams) => {
                streams.outgoing().prefetch_to_write_at(end);
                streams.incoming().prefetch_to_read_at(oldest);
                to_read(streams.peer());
            }
            Self::Rings(memory) => prefetch_rings(memory),
        }
    }

    /// Starts loading what it takes to send the bytes at `next`, with a window.
    #[inline]
    pub(crate) fn prefetch_to_send(&self, next: Cursor) {
        match self {
            Self::Streams(streams) => {
                streams.incoming().prefetch_to_read_at(next);
                streams.outgoing().prefetch_room();
            }
            Self::Rings(memory) => prefetch_rings(memory),
        }
    }
}

/// Starts loading the cursors of both rings, and the client's watches.
#[inline]
fn prefetch_rings(memory: &SpliceMemory) {
    lines(std::ptr::from_ref(memory.end(SpliceMemory::CLIENT)), 8);
}

/// One direction. The methods are those of [`MappedStream`], which documents them.
#[derive(Clone, Copy)]
pub(crate) enum Buffer<'a> {
    Stream(MappedStream<'a>),
    Ring(RingBuffer<'a>),
}

impl<'a> Buffer<'a> {
    /// The stream, for what a ring does without.
    #[inline(always)]
    pub(crate) fn stream(self) -> Option<MappedStream<'a>> {
        if let Self::Stream(stream) = self { Some(stream) } else { None }
    }

    #[inline(always)]
    pub(crate) fn written(self) -> Cursor {
        match self {
            Self::Stream(stream) => stream.written(),
            Self::Ring(ring) => ring.written(),
        }
    }

    #[inline(always)]
    pub(crate) fn released(self) -> Cursor {
        match self {
            Self::Stream(stream) => stream.released(),
            Self::Ring(ring) => ring.released(),
        }
    }

    /// A ring has no end: the kernel sends the FIN.
    #[inline(always)]
    pub(crate) fn is_finished(self) -> bool {
        self.stream().is_some_and(|stream| stream.is_finished())
    }

    #[inline(always)]
    pub(crate) fn limit(self) -> u32 {
        match self {
            Self::Stream(stream) => stream.limit(),
            Self::Ring(ring) => ring.limit(),
        }
    }

    pub(crate) fn raise_limit(self, wanted: u32) {
        match self {
            Self::Stream(stream) => stream.raise_limit(wanted),
            Self::Ring(ring) => ring.raise_limit(wanted.min(MAX_RING_LIMIT)),
        }
    }

    #[inline(always)]
    pub(crate) fn drains_below(self, end: Cursor, mark: u32) -> bool {
        match self {
            Self::Stream(stream) => stream.drains_below(end, mark),
            Self::Ring(ring) => ring.ring().drains_below(mark),
        }
    }

    #[inline(always)]
    pub(crate) fn reserve(self, end: Cursor, wanted: u32, has_out_of_order: bool) -> Result<u32, Corrupt> {
        match self {
            Self::Stream(stream) => stream.reserve(end, wanted),
            Self::Ring(ring) => Ok(ring.reserve(end, wanted, has_out_of_order)),
        }
    }

    pub(crate) fn set_has_out_of_order(self, has: bool) {
        if let Self::Stream(stream) = self {
            stream.set_has_out_of_order(has);
        }
    }

    #[inline(always)]
    pub(crate) fn publish(self, end: Cursor) {
        match self {
            Self::Stream(stream) => stream.publish(end),
            Self::Ring(ring) => ring.publish(end),
        }
    }

    #[inline(always)]
    pub(crate) fn walk(
        self,
        cursor: &mut Cursor,
        count: u32,
        visit: impl FnMut(Bytes<'a>),
    ) -> Result<(), Corrupt> {
        match self {
            Self::Stream(stream) => stream.walk(cursor, count, visit)?,
            Self::Ring(ring) => ring.walk(cursor, count, visit),
        }
        Ok(())
    }

    /// Copies `data` into reserved memory at `cursor`, which moves past it.
    #[inline(always)]
    pub(crate) fn write(self, cursor: &mut Cursor, mut data: &[u8]) -> Result<(), Corrupt> {
        let count = u32::try_from(data.len()).unwrap_or(u32::MAX);
        self.walk(cursor, count, |bytes| data = &data[bytes.fill_from(data)..])
    }

    /// Fills `target` with the bytes at `cursor`, which moves past them.
    #[inline(always)]
    pub(crate) fn read(self, cursor: &mut Cursor, target: &mut [u8]) -> Result<(), Corrupt> {
        let count = u32::try_from(target.len()).unwrap_or(u32::MAX);
        let mut done = 0;
        self.walk(cursor, count, |bytes| done += bytes.copy_to(&mut target[done..]))
    }

    #[inline(always)]
    pub(crate) fn address_of(self, cursor: Cursor) -> *const u8 {
        match self {
            Self::Stream(stream) => stream.address_of(cursor),
            Self::Ring(ring) => ring.address_of(cursor),
        }
    }

    #[inline(always)]
    pub(crate) fn release(self, cursor: &mut Cursor, count: u32) -> Result<(), Corrupt> {
        match self {
            Self::Stream(stream) => stream.release(cursor, count)?,
            Self::Ring(ring) => ring.release(cursor, count),
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn should_wake_writer(self, released: Cursor) -> bool {
        match self {
            Self::Stream(stream) => stream.should_wake_writer(released),
            Self::Ring(ring) => ring.ring().should_wake_writer(),
        }
    }
}
