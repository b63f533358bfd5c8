//! Memory that a program fills at its leisure, and that a connection then sends from.

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Weak};
use std::{fmt, io, mem, process, slice};

use rustix::mm::{self, MapFlags, ProtFlags};
use tasio_queues::Pin;

use super::shelves::Shelves;

/// The memory of a block.
pub(super) struct Memory {
    start: NonNull<u8>,
    /// Without a chunk of an arena, it is a mapping of its own.
    chunk: Option<Pin>,
    /// The process that made it. A forked child has no share in the chunk.
    maker: u32,
}

// SAFETY: it only owns the bytes, which each `Slot` lends as a `Vec` would.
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
        Ok(Self {
            start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            chunk: None,
            maker: process::id(),
        })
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
    len: usize,
}

impl Slot {
    pub(super) fn len(&self) -> usize {
        self.len
    }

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
/// those that it has not needed for a second or two.
pub struct Buffer {
    /// It is taken only by the drop.
    slot: Option<Slot>,
    home: Arc<Shelves>,
}

impl Buffer {
    /// The most bytes that one has.
    pub const LARGEST: usize = Pin::LEN;

    pub(super) fn new(slot: Slot, home: Arc<Shelves>) -> Self {
        Self { slot: Some(slot), home }
    }

    fn slot(&self) -> &Slot {
        self.slot.as_ref().expect("it has not been dropped")
    }

    pub(super) fn chunk(&self) -> Option<&Pin> {
        self.slot().chunk()
    }

    pub(super) fn home(&self) -> &Arc<Shelves> {
        &self.home
    }

    /// The memory that it is cut from.
    pub fn block(&self) -> Block {
        Block(Arc::downgrade(&self.slot().memory))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the slot keeps these bytes mapped, and is their only owner.
        unsafe { slice::from_raw_parts(self.slot().start(), self.slot().len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. The service reads them only after `Output::send` has taken the buffer.
        unsafe { slice::from_raw_parts_mut(self.slot().start(), self.slot().len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.slot.take().into_iter().for_each(|slot| self.home.put_back(slot));
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Buffer").field("len", &self.len()).finish_non_exhaustive()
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
