//! Signal handlers and sets of signals, as the kernel has them.

use std::ffi::{c_int, c_void};

/// A handler that is installed with `SA_SIGINFO`.
pub type Handler = unsafe extern "C-unwind" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Signals 32 and 33, which libc keeps for itself and lets no program block.
pub const LIBC_SIGNALS: u64 = bit(32) | bit(33);

/// The set of one signal. It is empty for a number that is no signal.
#[inline]
pub const fn bit(signal: c_int) -> u64 {
    if matches!(signal, 1..=64) { 1 << (signal - 1) } else { 0 }
}

/// Changes the thread's mask without libc, and gives the one that it had.
#[inline]
pub fn change_mask(how: c_int, signals: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both pointers are to sets of the kernel's size.
    let _ = unsafe { crate::syscall!(SYS_rt_sigprocmask, how, &raw const signals, &raw mut old, 8) };
    old
}
