//! The memory that a piece of a file is read into, and sent from.

use tasio::low::{Block, Buffer, RawBuffer};

pub(crate) enum PieceBuffer {
    /// For bytes that are encrypted before they are sent. No other process can see or change them meanwhile.
    Private(Buffer),
    /// For bytes that go out as the disk gave them. This process never looks at them, so they can lie where the
    /// fast path sends from.
    Raw(RawBuffer),
}

impl PieceBuffer {
    /// Where the kernel may write while the buffer lasts and is otherwise left alone.
    pub(crate) fn as_mut_ptr(&mut self) -> *mut [u8] {
        match self {
            Self::Private(buffer) => &raw mut **buffer,
            Self::Raw(buffer) => buffer.as_mut_ptr(),
        }
    }

    pub(crate) fn write_at(&mut self, offset: usize, bytes: &[u8]) {
        match self {
            Self::Private(buffer) => buffer[offset..][..bytes.len()].copy_from_slice(bytes),
            Self::Raw(buffer) => buffer.write_at(offset, bytes),
        }
    }

    pub(crate) fn block(&self) -> Block {
        match self {
            Self::Private(buffer) => buffer.block(),
            Self::Raw(buffer) => buffer.block(),
        }
    }
}
