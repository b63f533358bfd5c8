//! Memory that the kernel also maps.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A page-aligned mapping, unmapped when dropped.
pub(super) struct Region {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Region {}

impl Region {
    pub(super) fn anonymous(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    pub(super) fn shared(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mmap(ptr::null_mut(), len, READ_WRITE, flags, file, offset) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    /// A pointer to `count` values at `offset`.
    ///
    /// # Panics
    /// If they would be misaligned, or not wholly inside the region.
    #[inline]
    pub(super) fn pointer<T>(&self, offset: u64, count: usize) -> NonNull<T> {
        let offset = usize::try_from(offset).unwrap_or(usize::MAX);
        assert!(offset <= self.len && count <= (self.len - offset) / size_of::<T>());
        assert!(offset.is_multiple_of(align_of::<T>()));
        // SAFETY: the offset is inside the mapping, as was just checked.
        unsafe { self.start.add(offset).cast() }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and whatever points into it is dropped with its owner.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
