//! Values that every thread changes, kept in many copies so that threads seldom share a cache line.

use super::raw;

const COUNT: usize = 64;

/// Some processors fetch lines in pairs.
#[repr(align(128))]
pub(crate) struct Lane<T>(pub(crate) T);

pub(crate) type Lanes<T> = [Lane<T>; COUNT];

/// A thread's lane is chosen by its stack, since zIO's own threads have no thread-local storage.
#[inline]
fn own_index() -> usize {
    const GOLDEN_RATIO: usize = 0x9e37_79b9_7f4a_7c15;
    (raw::stack_pointer() >> 16).wrapping_mul(GOLDEN_RATIO) >> (usize::BITS - COUNT.ilog2())
}

/// The caller's lane. Another thread may have the same.
#[inline]
pub(crate) fn own<T>(lanes: &Lanes<T>) -> &T {
    &lanes[own_index()].0
}

/// Every lane, starting with the caller's.
#[inline]
pub(crate) fn from_own<T>(lanes: &Lanes<T>) -> impl Iterator<Item = &T> {
    let own = own_index();
    (0..COUNT).map(move |step| &lanes[(own + step) % COUNT].0)
}
