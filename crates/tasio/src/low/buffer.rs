//! Memory that a program fills at its leisure, and that a connection then sends from.
//!
//! A [`Buffer`] is lent as a slice, so it is private memory. A [`RawBuffer`] may lie in an arena, which other
//! processes can write, so no slice of it is ever made.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Weak};
use std::{fmt, io, mem, process, slice};

use rustix::mm::{self, MapFlags, ProtFlags};
use tasio_queues::Pin;

use super::buffer_cache::{self, BufferCache};

/// The memory of a block.
pub(super) struct Memory {
    start: NonNull<u8>,
    /// Without a chunk of an arena, it is a mapping of its own.
    chunk: Option<Pin>,
    /// The process that made it. A forked child has no share in the chunk.
    maker: u32,
}

// SAFETY: the mapping belongs to no thread, and its bytes are reached only through slots, which do not overlap.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    pub(super) fn in_arena(chunk: Pin) -> Option<Self> {
        Some(Self { start: NonNull::new(chunk.bytes().as_ptr())?, chunk: Some(chunk), maker: process::id() })
    }

    pub(super) fn private() -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks unused addresses.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), Buffer::LARGEST, access, MapFlags::PRIVATE) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, chunk: None, maker: process::id() })
    }

    /// Cuts it into slots of `len` bytes.
    pub(super) fn divide(self, len: usize) -> impl DoubleEndedIterator<Item = Slot> {
        let memory = Arc::new(self);
        (0..Buffer::LARGEST / len).map(move |index| Slot { memory: memory.clone(), offset: index * len, len })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match self.chunk.take() {
            // An arena that is in use keeps the pages of its spare chunks.
            Some(chunk) if self.maker == process::id() => chunk.discard(),
            Some(chunk) => mem::forget(chunk),
            // SAFETY: `private` made this mapping, and its slots have all gone.
            None => _ = unsafe { mm::munmap(self.start.as_ptr().cast(), Buffer::LARGEST) },
        }
    }
}

/// A part of a block that no other slot overlaps.
pub(super) struct Slot {
    memory: Arc<Memory>,
    offset: usize,
    pub(super) len: usize,
}

impl Slot {
    /// The same for all slots of one block.
    pub(super) fn block_address(&self) -> usize {
        self.memory.start.addr().get()
    }

    pub(super) fn chunk(&self) -> Option<&Pin> {
        self.memory.chunk.as_ref()
    }

    fn start(&self) -> *mut u8 {
        self.memory.start.as_ptr().wrapping_add(self.offset)
    }
}

/// Bytes from [`Output::buffer`](super::Output::buffer), for [`Output::send`](super::Output::send).
///
/// Its address and its length are multiples of 4,096, as direct I/O needs, and it does not move. It starts
/// with whatever this process last put there. A thread reuses its buffers last in, first out, and gives up
/// those that it has not needed for a second or two. No other process can see or change it.
pub struct Buffer(RawBuffer);

impl Buffer {
    /// The most bytes that one has.
    pub const LARGEST: usize = Pin::LEN;

    /// This is the only way to make one, so none lies in an arena.
    pub(super) fn take(len: usize) -> io::Result<Self> {
        buffer_cache::take(None, len).map(Self)
    }

    /// The memory that it is cut from.
    pub fn block(&self) -> Block {
        self.0.block()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_private().expect("a `Buffer` is private memory")
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are in a private mapping, of which a forked child gets a copy. The slot keeps them
        // mapped, and is their only owner.
        unsafe { &mut *self.0.as_mut_ptr() }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Buffer").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Memory from [`Output::raw_buffer`](super::Output::raw_buffer), which [`Output::send_raw`](super::Output::send_raw)
/// sends with no copy. It is aligned and reused as a [`Buffer`] is.
///
/// It may be shared with the service, so it cannot be read, or lent as a slice. It is for bytes that the kernel or a
/// device writes, and that the program only passes on. It starts with stale bytes, perhaps of another connection.
pub struct RawBuffer {
    /// It is taken only by the drop.
    pub(super) slot: Option<Slot>,
    pub(super) home: Arc<BufferCache>,
}

impl RawBuffer {
    fn slot(&self) -> &Slot {
        self.slot.as_ref().expect("it has not been dropped")
    }

    /// The bytes, unless they lie in an arena.
    fn as_private(&self) -> Option<&[u8]> {
        let slot = self.slot();
        // SAFETY: without a chunk the bytes are in a private mapping. The slot keeps them mapped, and is their only owner.
        slot.chunk().is_none().then(|| unsafe { slice::from_raw_parts(slot.start(), slot.len) })
    }

    /// Where a part of the buffer lies.
    ///
    /// # Panics
    /// If `part` is not within the buffer.
    pub(super) fn locate(&self, part: Range<usize>) -> Location<'_> {
        let slot = self.slot();
        assert!(part.start <= part.end && part.end <= slot.len, "{part:?} is not within the buffer");
        match slot.chunk() {
            Some(chunk) => Location::Shared(chunk, slot.offset + part.start..slot.offset + part.end),
            None => Location::Private(&self.as_private().expect("it has no chunk")[part]),
        }
    }

    /// The memory, for a system call or a device to fill. Making a reference of this pointer is undefined behaviour,
    /// since another process may write there. A forked child must not write through it.
    pub fn as_mut_ptr(&mut self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.slot().start(), self.slot().len)
    }

    /// Copies bytes in. In a forked child it does nothing to memory that is still its parent's.
    ///
    /// # Panics
    /// If they do not fit.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) {
        let slot = self.slot();
        assert!(offset <= slot.len && bytes.len() <= slot.len - offset, "the bytes do not fit in the buffer");
        if slot.chunk().is_none() || slot.memory.maker == process::id() {
            // SAFETY: the range is within the slot, which keeps it mapped, and no slice points into it.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), slot.start().add(offset), bytes.len()) };
        }
    }

    /// The memory that it is cut from.
    pub fn block(&self) -> Block {
        Block(Arc::downgrade(&self.slot().memory))
    }
}

/// Where some of a [`RawBuffer`]'s bytes lie.
pub(super) enum Location<'a> {
    Private(&'a [u8]),
    /// In this range of a chunk.
    Shared(&'a Pin, Range<usize>),
}

impl Drop for RawBuffer {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.take() {
            self.home.put_back(slot);
        }
    }
}

impl fmt::Debug for RawBuffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RawBuffer").field("len", &self.slot().len).finish_non_exhaustive()
    }
}

/// Names the memory that [`Buffer`]s are cut from, for a program that registers it with io_uring or a device.
#[derive(Clone, Debug)]
pub struct Block(Weak<Memory>);

impl Block {
    /// Where it is, until it has been given up. Another may then come to have the same addresses.
    pub fn memory(&self) -> Option<NonNull<[u8]>> {
        self.0.upgrade().map(|memory| NonNull::slice_from_raw_parts(memory.start, Buffer::LARGEST))
    }
}
