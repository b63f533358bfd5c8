//! Memory that keeps out of the program's way.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{self, MapFlags, ProtFlags};

/// Far below where the kernel puts the mappings that it places itself, and far above `brk`.
const REGION: usize = 0x2000_0000_0000;
/// How far one library's mappings go before they start again from its first address.
const LAP: usize = 1 << 38;
const STEP: usize = 64 << 10;

static CURSOR: AtomicUsize = AtomicUsize::new(0);

/// The size of a page. `rustix` would ask the kernel through `prctl`, or read it from `/proc`.
pub fn page_size() -> usize {
    // SAFETY: it has no preconditions, and only reads what the loader has kept.
    usize::try_from(unsafe { libc::getauxval(libc::AT_PAGESZ) }).unwrap_or(STEP)
}

/// An address to ask for, for a mapping of this size.
///
/// Left to itself the kernel would fill a hole that the program has just made, and is about to map
/// over with `MAP_FIXED`.
pub fn address_aside(size: usize) -> Option<usize> {
    // The library's own address is random, and differs from every other library's.
    let lap = (&raw const CURSOR).addr() / 4096 % 61;
    Some(REGION + lap * LAP + CURSOR.fetch_add(size.checked_next_multiple_of(STEP)?, Relaxed) % LAP)
}

/// Fresh, zeroed, private memory, at an [`address_aside`] unless that is taken.
pub fn map_aside(size: usize) -> Option<*mut u8> {
    let hint = ptr::without_provenance_mut(address_aside(size)?);
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: without `MAP_FIXED` nothing is replaced.
    let start = unsafe { mm::mmap_anonymous(hint, size, access, MapFlags::PRIVATE) };
    start.ok().map(<*mut _>::cast)
}

/// Declares large statics that start as zeros, in a section apart from the small ones. Those then share a few pages,
/// which saves each process a dozen page faults as it starts.
#[macro_export]
macro_rules! sparse {
    ($($static:item)+) => {
        $(#[unsafe(link_section = ".sbss.tasio")] $static)+
    };
}
