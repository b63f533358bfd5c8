//! Hints that start moving a cache line. Any address will do, and off x86-64 they do nothing.

/// Starts loading the line.
#[inline]
pub fn to_read<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Also takes the line from the other CPU's cache, so that a store need not wait for that.
#[inline]
pub fn to_write<T>(address: *const T) {
    // The intrinsic would give a read prefetch, unless the whole crate were built for a newer processor.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and processors without this one run it as a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts loading `count` lines from `start`.
#[inline]
pub fn lines<T>(start: *const T, count: usize) {
    for line in 0..count {
        to_read(start.wrapping_byte_add(line * 64));
    }
}

/// Starts loading every line of a value.
#[inline]
pub fn all_of<T>(value: &T) {
    lines(value, size_of::<T>().div_ceil(64));
}
