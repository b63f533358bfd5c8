//! The calling thread's `errno`.

use std::ffi::c_int;

/// Reads `errno`.
#[inline]
pub fn get() -> c_int {
    // SAFETY: libc returns the address of this thread's own variable.
    unsafe { *libc::__errno_location() }
}

/// Writes `errno`.
#[inline]
pub fn set(value: c_int) {
    // SAFETY: libc returns the address of this thread's own variable.
    unsafe { *libc::__errno_location() = value }
}

/// Sets `errno`, and gives the -1 that a C function then returns.
#[inline]
pub fn fail<R: From<i8>>(error: rustix::io::Errno) -> R {
    set(error.raw_os_error());
    R::from(-1)
}

/// Runs `work`, and puts `errno` back as it was.
#[inline]
pub fn preserved<R>(work: impl FnOnce() -> R) -> R {
    let saved = get();
    let result = work();
    set(saved);
    result
}
