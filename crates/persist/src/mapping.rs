//! The log's file as memory, and making that durable.
//!
//! Each byte has one writer at a time, who hands it to readers through the log's positions or a lease.
//! The other modules keep that rule, and the slices here rely on it.

use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::AtomicU64;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MsyncFlags, ProtFlags};

use crate::Extent;

/// A whole file. The mapping keeps the file open, and so keeps its `flock`.
pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
    /// Whether stores reach the medium once they leave the processor's caches.
    is_dax: bool,
}

// SAFETY: it is plain memory, shared by the rule above.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(
        file: BorrowedFd<'_>,
        len: usize,
        near: usize,
        access: ProtFlags,
        flags: MapFlags,
    ) -> Result<Self, Errno> {
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let start = unsafe { mm::mmap(ptr::without_provenance_mut(near), len, access, flags, file, 0) }?;
        Ok(Self { start: start.cast(), len, is_dax: flags.contains(MapFlags::SYNC) })
    }

    pub(crate) fn for_reading(file: BorrowedFd<'_>, len: usize) -> Result<Self, Errno> {
        Self::new(file, len, 0, ProtFlags::READ, MapFlags::SHARED)
    }

    pub(crate) fn for_writing(file: BorrowedFd<'_>, len: usize, near: usize) -> Result<Self, Errno> {
        let map = |flags| Self::new(file, len, near, ProtFlags::READ | ProtFlags::WRITE, flags);
        // `msync` is right on DAX too, so it serves processors whose caches we cannot flush.
        let dax = cfg!(target_arch = "x86_64").then(|| map(MapFlags::SHARED_VALIDATE | MapFlags::SYNC));
        let mapping = dax.and_then(Result::ok).map_or_else(|| map(MapFlags::SHARED), Ok)?;
        // A child would hold the lock after its parent's death.
        mapping.advise(Advice::LinuxDontFork)?;
        // Read-ahead makes large folios, and one store would then have all of one written.
        mapping.advise(Advice::Random)?;
        Ok(mapping)
    }

    fn advise(&self, advice: Advice) -> Result<(), Errno> {
        // SAFETY: no advice that is given here changes any byte.
        unsafe { mm::madvise(self.start.cast(), self.len, advice) }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn pointer(&self, extent: &Extent) -> *mut u8 {
        assert!(extent.start <= extent.end && extent.end <= self.len);
        self.start.wrapping_add(extent.start)
    }

    pub(crate) fn bytes(&self, extent: Extent) -> &[u8] {
        // SAFETY: the extent is within the mapping, and by the rule nobody is writing to it.
        unsafe { std::slice::from_raw_parts(self.pointer(&extent), extent.len()) }
    }

    /// Lends `write` bytes that the caller is the one writer of.
    pub(crate) fn write<R>(&self, extent: Extent, write: impl FnOnce(&mut [u8]) -> R) -> R {
        // SAFETY: the extent is within the mapping, and by the rule nobody else is using it.
        write(unsafe { std::slice::from_raw_parts_mut(self.pointer(&extent), extent.len()) })
    }

    /// Eight bytes that no crash can tear.
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the word is aligned and within the mapping.
        unsafe { AtomicU64::from_ptr(self.pointer(&(offset..offset + 8)).cast()) }
    }

    /// On DAX, makes the extent durable. Elsewhere the kernel knows what is dirty, and this does nothing.
    pub(crate) fn flush(&self, extent: Extent) {
        if self.is_dax {
            flush_cache_lines(self.bytes(extent));
        }
    }

    /// Makes durable all that has been flushed in the first `len` bytes.
    pub(crate) fn sync(&self, len: usize) -> Result<(), Errno> {
        // SAFETY: this changes no byte.
        if self.is_dax { Ok(()) } else { unsafe { mm::msync(self.start.cast(), len, MsyncFlags::SYNC) } }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no slice outlives it.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}

#[cfg(target_arch = "x86_64")]
fn flush_cache_lines(bytes: &[u8]) {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid_count;
    use std::sync::LazyLock;

    const LINE: usize = 64;
    #[allow(unused_unsafe, reason = "older compilers need it")]
    // SAFETY: every processor that can address persistent memory has this leaf.
    static HAS_CLWB: LazyLock<bool> = LazyLock::new(|| unsafe { __cpuid_count(7, 0) }.ebx & (1 << 24) != 0);
    let range = bytes.as_ptr_range();
    let has_clwb = *HAS_CLWB;
    for line in (range.start.addr() / LINE * LINE..range.end.addr()).step_by(LINE) {
        // SAFETY: the line holds some of the bytes, and neither instruction changes it.
        unsafe {
            if has_clwb {
                asm!("clwb [{}]", in(reg) line, options(nostack, preserves_flags));
            } else {
                asm!("clflush [{}]", in(reg) line, options(nostack, preserves_flags));
            }
        }
    }
    // SAFETY: a fence only waits.
    unsafe { asm!("sfence", options(nostack, preserves_flags)) };
}

#[cfg(not(target_arch = "x86_64"))]
fn flush_cache_lines(_: &[u8]) {
    unreachable!("only x86-64 asks for MAP_SYNC");
}
