//! The actions that the program gives to signals.

use std::ffi::c_int;
use std::ptr;

use libc::sighandler_t;
use tasio_interpose::signal::bit;

/// What the program has asked to happen at a signal.
#[derive(Clone, Copy)]
pub(crate) struct Action {
    pub(crate) handler: sighandler_t,
    pub(crate) flags: c_int,
    /// The signals that are blocked while the handler runs, one bit each.
    pub(crate) mask: u64,
}

/// The part of a set that the kernel uses.
pub(crate) fn bits_of(set: &libc::sigset_t) -> u64 {
    // SAFETY: a set is an array of words, of which the first holds every signal.
    unsafe { ptr::from_ref(set).cast::<u64>().read() }
}

/// The signals that an instruction can raise.
pub(crate) const FAULTS: u64 = bit(libc::SIGSEGV)
    | bit(libc::SIGBUS)
    | bit(libc::SIGILL)
    | bit(libc::SIGFPE)
    | bit(libc::SIGTRAP)
    | bit(libc::SIGSYS);
