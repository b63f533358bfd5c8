//! Sealed shared memory, and the only code in this crate that touches it through raw pointers.

use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU8;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

/// A type that can lie in memory which another process writes.
///
/// # Safety
/// The type must be `repr(C)`, aligned to at most a page, and made of atomic integers alone, so
/// that any bytes are a value of it and any concurrent write is allowed.
pub unsafe trait Shareable: Sync {}

/// A whole memfd, mapped shared. Its size is sealed, so no peer can make an access fault.
#[derive(Debug)]
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics and raw copies.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// The size of a huge page, on machines whose ordinary ones are 4 KiB.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

#[cfg(test)]
thread_local! {
    /// A page size for a test to simulate, in place of this machine's.
    pub(crate) static SIMULATED_PAGE_SIZE: std::cell::Cell<Option<usize>> = const { std::cell::Cell::new(None) };
}

/// The unit in which the kernel frees memory. It can be larger than a chunk.
pub(crate) fn page_size() -> usize {
    #[cfg(test)]
    if let Some(size) = SIMULATED_PAGE_SIZE.get() {
        return size;
    }
    crate::system::page_size()
}

/// Maps a file. If its length is a multiple of a huge page, so is its address.
fn map_shared(fd: BorrowedFd<'_>, len: usize) -> io::Result<*mut std::ffi::c_void> {
    let access = MprotectFlags::READ | MprotectFlags::WRITE;
    // After `mlockall(MCL_FUTURE)`, the kernel would fill in every page of a mapping that began accessible.
    if !len.is_multiple_of(HUGE_PAGE) {
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        unsafe {
            let base = mm::mmap(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::SHARED, fd, 0)?;
            mm::mprotect(base, len, access).inspect_err(|_| _ = mm::munmap(base, len))?;
            return Ok(base);
        }
    }
    // SAFETY: the kernel picks the address of `room`, and all that is replaced or unmapped lies within that.
    unsafe {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        let room = mm::mmap_anonymous(ptr::null_mut(), len + HUGE_PAGE, ProtFlags::empty(), flags)?;
        let lead = room.addr().next_multiple_of(HUGE_PAGE) - room.addr();
        let base = room.byte_add(lead);
        mm::mmap(base, len, ProtFlags::empty(), MapFlags::SHARED | MapFlags::FIXED, fd, 0)
            .and_then(|_| mm::mprotect(base, len, access))
            .inspect_err(|_| _ = mm::munmap(room, len + HUGE_PAGE))?;
        // This fails, harmlessly, if there is nothing before `base`.
        let _ = mm::munmap(room, lead);
        let _ = mm::munmap(base.byte_add(len), HUGE_PAGE - lead);
        Ok(base)
    }
}

impl Mapping {
    /// Makes `len` zero bytes, which take memory only once they are touched.
    pub fn create(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        let fd = Self::create_file(name, len)?;
        Ok((Self::open(fd.as_fd(), len)?, fd))
    }

    pub(crate) fn create_file(name: &str, len: usize) -> io::Result<OwnedFd> {
        let fd = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&fd, len as u64)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(fd)
    }

    /// Maps memory that another process made, if it is sealed at exactly `len` bytes.
    pub fn open(fd: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(fd)?.contains(SealFlags::SHRINK);
        if !sealed || usize::try_from(fs::fstat(fd)?.st_size) != Ok(len) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let base = map_shared(fd, len)?;
        // A core dump would otherwise fill in every untouched page.
        // SAFETY: the range is the new mapping, and the advice changes none of its bytes.
        let _ = unsafe { mm::madvise(base, len, Advice::LinuxDontDump) };
        Ok(Self { base: NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    /// Maps the same memory as a mapping that another owner has.
    ///
    /// # Safety
    /// A `Mapping` of `len` bytes is at `address`.
    pub(crate) unsafe fn duplicate(address: usize, len: usize) -> io::Result<Self> {
        // SAFETY: with an old length of zero nothing moves, and the kernel picks the new address.
        let base =
            unsafe { mm::mremap(ptr::with_exposed_provenance_mut(address), 0, len, MremapFlags::MAYMOVE) }?;
        Ok(Self { base: NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    pub(crate) fn address(&self) -> usize {
        self.base.as_ptr().expose_provenance()
    }

    /// Puts the start of the memory in one huge page, if the kernel has one (Linux 6.1).
    pub(crate) fn collapse_start(&self) {
        const MADV_COLLAPSE: i32 = 25;
        // SAFETY: the range is within the mapping, and the advice changes none of its bytes.
        unsafe { libc::madvise(self.base.as_ptr().cast(), self.len.min(HUGE_PAGE), MADV_COLLAPSE) };
    }

    /// The start of the memory, as a `T`.
    ///
    /// # Panics
    /// If the mapping is smaller than a `T`.
    #[inline]
    pub fn header<T: Shareable>(&self) -> &T {
        assert!(size_of::<T>() <= self.len);
        // SAFETY: the mapping is page-aligned and large enough, and any bytes are a `T`.
        unsafe { self.base.cast().as_ref() }
    }

    /// The `T` at this offset, if it is aligned and lies inside.
    #[inline]
    pub(crate) fn at<T: Shareable>(&self, offset: usize) -> Option<&T> {
        let bytes = self.bytes(offset, size_of::<T>()).filter(|_| offset.is_multiple_of(align_of::<T>()))?;
        // SAFETY: the mapping is page-aligned, the range was just checked, and any bytes are a `T`.
        Some(unsafe { bytes.start.cast().as_ref() })
    }

    /// A range of the memory, if it lies inside.
    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> Option<Bytes<'_>> {
        (offset.checked_add(len)? <= self.len).then(|| Bytes {
            // SAFETY: `offset` was just checked against the mapping's length.
            start: unsafe { self.base.add(offset) },
            len,
            mapping: PhantomData,
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows `self`, so none is left.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

/// A `T` in a memfd of its own. It starts as zeros.
pub struct Shared<T>(Mapping, PhantomData<T>);

impl<T: Shareable> Shared<T> {
    /// Makes one, and the descriptor that lets another process map it.
    pub fn create(name: &str) -> io::Result<(Self, OwnedFd)> {
        Mapping::create(name, size_of::<T>()).map(|(mapping, fd)| (Self(mapping, PhantomData), fd))
    }

    /// Maps one that another process made.
    pub fn open(fd: BorrowedFd<'_>) -> io::Result<Self> {
        Mapping::open(fd, size_of::<T>()).map(|mapping| Self(mapping, PhantomData))
    }
}

impl<T: Shareable> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.header()
    }
}

/// Shared payload. It is copied in and out, never lent as plain bytes, since a peer may change it.
#[derive(Clone, Copy, Debug)]
pub struct Bytes<'a> {
    start: NonNull<u8>,
    len: usize,
    mapping: PhantomData<&'a Mapping>,
}

impl<'a> From<&'a [AtomicU8]> for Bytes<'a> {
    fn from(bytes: &'a [AtomicU8]) -> Self {
        Self { start: NonNull::from(bytes).cast(), len: bytes.len(), mapping: PhantomData }
    }
}

impl<'a> Bytes<'a> {
    /// How many bytes there are.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first byte's address, for a system call to read or fill.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The bytes as atomics, for code that copies and checksums them in one pass.
    #[inline]
    pub fn as_atomics(self) -> &'a [AtomicU8] {
        // SAFETY: the range is inside the mapping, and atomics may change under a reference.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.len) }
    }

    /// What is left after the first `count` bytes.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        // SAFETY: `count` is at most the length.
        Self { start: unsafe { self.start.add(count) }, len: self.len - count, ..self }
    }

    /// Copies in as much of `source` as fits, and returns the count.
    #[inline]
    pub fn fill_from(self, source: &[u8]) -> usize {
        let count = self.len.min(source.len());
        // SAFETY: both ranges hold `count` bytes, and safe code can have no reference to ours but as atomics. The
        // copy allows for an overlap, since zIO sends from chunks that a corrupt extent could also lead to.
        unsafe { ptr::copy(source.as_ptr(), self.as_ptr(), count) };
        count
    }

    /// Copies out as much as fits in `target`, and returns the count.
    #[inline]
    pub fn copy_to(self, target: &mut [u8]) -> usize {
        // SAFETY: the layouts are equal, and only initialised bytes are written through the result.
        self.copy_to_uninit(unsafe { &mut *(ptr::from_mut(target) as *mut [MaybeUninit<u8>]) })
    }

    /// Like [`Self::copy_to`], for a buffer that may never have been written.
    #[inline]
    pub fn copy_to_uninit(self, target: &mut [MaybeUninit<u8>]) -> usize {
        let count = self.len.min(target.len());
        // SAFETY: both ranges hold `count` bytes. Another process may be changing ours, which changes only what
        // is copied: each is read through a raw pointer, and any value is a byte.
        unsafe { ptr::copy(self.as_ptr(), target.as_mut_ptr().cast(), count) };
        count
    }

    /// Copies as much as fits into other such bytes.
    pub(crate) fn copy_into(self, target: Bytes<'_>) {
        // SAFETY: both ranges hold that many bytes, which their users expect to change.
        unsafe { ptr::copy(self.as_ptr(), target.as_ptr(), self.len.min(target.len)) };
    }

    /// Frees the pages that lie wholly within these bytes, which then read as zeros in every process. The range is
    /// rounded inwards here, since the kernel would round it outwards and zero a neighbour's bytes.
    pub(crate) fn discard(self) {
        let page = page_size();
        let pages = self.skip(self.as_ptr().addr().next_multiple_of(page) - self.as_ptr().addr());
        let len = pages.len - pages.len % page;
        if len != 0 {
            // SAFETY: the range is within these bytes, whose users all expect them to change.
            let _ = unsafe { mm::madvise(pages.as_ptr().cast(), len, Advice::LinuxRemove) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_cannot_shrink_the_memory() {
        let (_mapping, fd) = Mapping::create("test", 8192).unwrap();
        assert_eq!(fs::ftruncate(&fd, 0), Err(rustix::io::Errno::PERM));
    }

    #[test]
    fn unsealed_or_short_memory_is_refused() {
        let unsealed = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&unsealed, 8192).unwrap();
        assert!(Mapping::open(unsealed.as_fd(), 8192).is_err());
        let (_mapping, short) = Mapping::create("test", 4096).unwrap();
        assert!(Mapping::open(short.as_fd(), 8192).is_err());
    }

    #[test]
    fn ranges_outside_the_mapping_are_refused() {
        let (mapping, _fd) = Mapping::create("test", 4096).unwrap();
        assert!(mapping.bytes(4000, 96).is_some());
        assert!(mapping.bytes(4000, 97).is_none());
        assert!(mapping.bytes(usize::MAX, 2).is_none());
    }
}
