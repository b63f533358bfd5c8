//! The kernel's signals and their actions.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use libc::SIG_DFL;
use tasio_interpose::signal::{LIBC_SIGNALS, bit};
use tasio_interpose::syscall;

use crate::policy;

pub(super) static IS_WITHDRAWN: AtomicBool = AtomicBool::new(false);

/// Whether zIO may make system calls for signals, which it stops before a seccomp filter.
pub(super) fn is_active() -> bool {
    policy::is_active() && !IS_WITHDRAWN.load(SeqCst)
}

/// The length of a table that is indexed by signal.
pub(super) const SIGNALS: usize = 65;

/// The signals that an instruction raises, and raises again if their handler returns.
pub(super) const FAULTS: u64 = bit(libc::SIGSEGV) | bit(libc::SIGBUS) | bit(libc::SIGILL) | bit(libc::SIGFPE);
/// The signals whose handlers may be reporting a crash.
pub(super) const CRASHES: u64 = FAULTS | bit(libc::SIGTRAP) | bit(libc::SIGABRT) | bit(libc::SIGSYS);
/// The signals whose default action dumps core.
pub(crate) const DUMPING: u64 = CRASHES | bit(libc::SIGQUIT) | bit(libc::SIGXCPU) | bit(libc::SIGXFSZ);
const STOPPING: u64 = bit(libc::SIGSTOP) | bit(libc::SIGTSTP) | bit(libc::SIGTTIN) | bit(libc::SIGTTOU);
const IGNORED: u64 = bit(libc::SIGCHLD) | bit(libc::SIGCONT) | bit(libc::SIGURG) | bit(libc::SIGWINCH);
/// The signals that a program can catch, and whose default action ends the process.
pub(crate) const TERMINATING: u64 = !(STOPPING | IGNORED | bit(libc::SIGKILL) | LIBC_SIGNALS);

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Action {
    pub(super) handler: usize,
    flags: u64,
    restorer: usize,
    mask: u64,
}

pub(super) fn index(signal: c_int) -> usize {
    signal.cast_unsigned() as usize
}

pub(super) fn members(set: u64) -> impl Iterator<Item = c_int> {
    (1..=64).filter(move |&signal| set & bit(signal) != 0)
}

impl Action {
    pub(super) const DEFAULT: Self = Self { handler: SIG_DFL, flags: 0, restorer: 0, mask: 0 };

    pub(super) fn catching(handler: usize) -> Self {
        #[cfg(target_arch = "x86_64")]
        let (flag, restorer) = {
            #[unsafe(naked)]
            extern "C" fn restorer() {
                std::arch::naked_asm!("mov rax, {}", "syscall", const libc::SYS_rt_sigreturn);
            }
            (linux_raw_sys::general::SA_RESTORER, restorer as extern "C" fn() as usize)
        };
        #[cfg(not(target_arch = "x86_64"))]
        let (flag, restorer) = (0, 0);
        let flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART).cast_unsigned() | flag;
        Self { handler, flags: flags.into(), restorer, mask: !LIBC_SIGNALS }
    }

    pub(super) fn of(signal: c_int) -> Option<Self> {
        let mut action = Self::DEFAULT;
        // SAFETY: the call only fills in such a structure.
        unsafe { syscall!(SYS_rt_sigaction, signal, 0, &raw mut action, size_of::<u64>()) }.ok()?;
        Some(action)
    }

    pub(super) fn install(&self, signal: c_int) {
        // SAFETY: the handler is one of ours, or one that the kernel had for this signal.
        let _ = unsafe { syscall!(SYS_rt_sigaction, signal, ptr::from_ref(self), 0, size_of::<u64>()) };
    }
}
