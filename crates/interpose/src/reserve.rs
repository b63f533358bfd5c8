//! Memory for the heap to fall back on when the kernel refuses it more, since a failed allocation aborts.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const SIZE: usize = 1 << 20;
/// The largest page of any platform. A block may later be unmapped, so no two blocks share a page.
const UNIT: usize = 64 << 10;

struct Reserve(UnsafeCell<[u8; SIZE + UNIT]>);

// SAFETY: each part is handed out once.
unsafe impl Sync for Reserve {}

crate::sparse! {
    static RESERVE: Reserve = Reserve(UnsafeCell::new([0; SIZE + UNIT]));
}
static USED: AtomicUsize = AtomicUsize::new(0);

/// Zeroed, page-aligned memory, if the reserve has that much left.
pub(crate) fn take(size: usize) -> Option<*mut u8> {
    let size = size.checked_next_multiple_of(UNIT)?;
    let grown = |used: usize| used.checked_add(size).filter(|&used| used <= SIZE);
    let offset = USED.fetch_update(Relaxed, Relaxed, grown).ok()?;
    Some(RESERVE.0.get().cast::<u8>().map_addr(|start| start.next_multiple_of(UNIT) + offset))
}

/// Whether the kernel has ever refused this library's heap more memory. If so, the library should
/// finish what it is doing and take on nothing new.
#[inline]
pub fn is_short_of_memory() -> bool {
    USED.load(Relaxed) != 0
}
