//! Bytes that nobody can change, in a sealed memfd that any number of processes may map.

use std::fs::File;
use std::io::Write;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::system::page_size;

const SEALS: SealFlags =
    SealFlags::WRITE.union(SealFlags::SHRINK).union(SealFlags::GROW).union(SealFlags::SEAL);

/// The name under which a writer has published a blob. It is random, so only a peer that is told it can ask for the blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BlobId(pub u64);

/// A descriptor that has been found to be a blob's.
#[derive(Clone, Copy)]
pub struct BlobFile<'a> {
    fd: BorrowedFd<'a>,
    /// Its device and inode, which no other blob has while this one lasts.
    pub identity: [u64; 2],
    len: usize,
}

impl<'a> BlobFile<'a> {
    /// Copies `bytes` into a new blob.
    pub fn create(bytes: &[u8]) -> Option<OwnedFd> {
        // A longer write would raise `SIGXFSZ`.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes.len() as u64) {
            return None;
        }
        let mut file =
            File::from(fs::memfd_create("tasio-blob", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).ok()?);
        file.write_all(bytes).ok()?;
        fs::fcntl_add_seals(&file, SEALS).ok()?;
        Some(file.into())
    }

    /// Checks a descriptor from anywhere, and never blocks. A file with holes is refused, since whoever read it would
    /// pay for its pages.
    pub fn check(fd: BorrowedFd<'a>) -> Option<Self> {
        fs::fcntl_get_seals(fd).ok().filter(|seals| seals.contains(SEALS))?;
        let status =
            fs::fstat(fd).ok().filter(|status| status.st_blocks.saturating_mul(512) >= status.st_size)?;
        let len =
            status.st_size.try_into().ok().filter(|len| (Blob::MIN_LEN..=Blob::MAX_LEN).contains(len))?;
        Some(Self { fd, identity: [status.st_dev, status.st_ino], len })
    }

    /// How many bytes the blob has.
    pub fn size(self) -> usize {
        self.len
    }

    /// Maps the blob. One that `is_for_reading` gets its page tables at once.
    pub fn map(self, is_for_reading: bool) -> Option<Blob> {
        let page = page_size();
        let mut flags = MapFlags::PRIVATE | MapFlags::FIXED;
        flags.set(MapFlags::POPULATE, is_for_reading);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address of `room`, and the file replaces only its pages after the first.
        unsafe {
            let room =
                mm::mmap_anonymous(ptr::null_mut(), page + self.len, access, MapFlags::PRIVATE).ok()?;
            let blob = Blob { count: NonNull::new(room.cast())?, page, len: self.len };
            blob.count.write(AtomicUsize::new(1));
            mm::mmap(room.byte_add(page), self.len, ProtFlags::READ, flags, self.fd, 0).ok()?;
            Some(blob)
        }
    }
}

/// A counted mapping of a blob. The count has a page of its own before the bytes, so two libraries with different heaps
/// can share it, and either can drop it with no call into the other.
#[repr(C)]
pub struct Blob {
    count: NonNull<AtomicUsize>,
    page: usize,
    len: usize,
}

// SAFETY: the bytes never change, and the count is atomic.
unsafe impl Send for Blob {}
// SAFETY: as above.
unsafe impl Sync for Blob {}

impl Blob {
    /// The least that a blob holds. Fewer bytes are as quickly copied.
    pub const MIN_LEN: usize = 32 << 10;
    /// The most that one holds.
    pub const MAX_LEN: usize = 16 << 20;

    /// The bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: they are mapped while `self` lasts, and the seals keep them there and unchanged.
        unsafe { std::slice::from_raw_parts(self.count.cast::<u8>().add(self.page).as_ptr(), self.len) }
    }

    fn count(&self) -> &AtomicUsize {
        // SAFETY: it is mapped while `self` lasts.
        unsafe { self.count.as_ref() }
    }
}

impl Clone for Blob {
    fn clone(&self) -> Self {
        self.count().fetch_add(1, Relaxed);
        Self { ..*self }
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        if self.count().fetch_sub(1, AcqRel) == 1 {
            // SAFETY: this was the last holder of the mapping.
            let _ = unsafe { mm::munmap(self.count.as_ptr().cast(), self.page + self.len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::fs::FallocateFlags;
    use rustix::io::Errno;

    use super::*;

    const BYTES: &[u8] = &[7; Blob::MIN_LEN + 5];

    #[test]
    fn a_blob_outlasts_its_descriptor_and_its_first_holder() {
        let first = BlobFile::check(BlobFile::create(BYTES).unwrap().as_fd()).unwrap().map(true).unwrap();
        let second = first.clone();
        drop(first);
        assert!(second.bytes() == BYTES);
    }

    #[test]
    fn no_holder_can_change_a_blob() {
        let fd = BlobFile::create(BYTES).unwrap();
        assert_eq!(rustix::io::pwrite(&fd, b"x", 0), Err(Errno::PERM));
        assert_eq!(fs::ftruncate(&fd, 0), Err(Errno::PERM));
        assert_eq!(
            fs::fallocate(&fd, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 1),
            Err(Errno::PERM)
        );
        // SAFETY: the kernel would pick the address.
        let mapped = unsafe { mm::mmap(ptr::null_mut(), 1, ProtFlags::WRITE, MapFlags::SHARED, &fd, 0) };
        assert_eq!(mapped, Err(Errno::PERM));
    }

    #[test]
    fn a_file_that_is_unsealed_sparse_or_short_is_refused() {
        let new = || File::from(fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap());
        let mut unsealed = new();
        unsealed.write_all(BYTES).unwrap();
        fs::fcntl_add_seals(&unsealed, SEALS - SealFlags::WRITE).unwrap();
        let sparse = new();
        sparse.set_len(1 << 20).unwrap();
        fs::fcntl_add_seals(&sparse, SEALS).unwrap();
        for fd in [unsealed.into(), sparse.into(), BlobFile::create(&[0; 100]).unwrap()] {
            assert!(BlobFile::check(fd.as_fd()).is_none());
        }
    }
}
