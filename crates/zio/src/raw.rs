//! What must bypass libc and `rustix` lacks. Nothing here uses thread-local storage.

use std::arch::asm;
use std::ffi::c_int;
use std::os::fd::{IntoRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::time::{ClockId, Timespec, clock_gettime};
pub(crate) use tasio_interpose::raw::syscall;

/// Splits the kernel's "count or negated error".
pub(crate) fn outcome(result: i64) -> Result<usize, Errno> {
    usize::try_from(result).map_err(|_| i32::try_from(-result).map_or(Errno::INVAL, Errno::from_raw_os_error))
}

/// Closes without passing through any library's door.
pub(crate) fn close(fd: OwnedFd) {
    // SAFETY: we own the descriptor.
    unsafe { rustix::io::close(fd.into_raw_fd()) }
}

/// Milliseconds on a cheap monotonic clock.
pub(crate) fn now() -> u64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec.cast_unsigned() * 1000 + time.tv_nsec.cast_unsigned() / 1_000_000
}

/// Nanoseconds on a precise monotonic clock.
pub(crate) fn nanoseconds() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned()
}

/// Lets another thread run. Yielding is quickest, but does not reach one of lower priority.
pub(crate) fn give_way(attempt: u32) {
    if attempt < 50 {
        rustix::thread::sched_yield();
    } else {
        let _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: 50_000 });
    }
}

/// Blocks every signal, libc's own too, until dropped.
pub(crate) struct BlockedSignals(u64);

impl BlockedSignals {
    pub(crate) fn new() -> Self {
        Self(change_signal_mask(libc::SIG_SETMASK, u64::MAX))
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        change_signal_mask(libc::SIG_SETMASK, self.0);
    }
}

/// Signals 32 and 33, which libc keeps for itself and lets no program block.
pub(crate) const LIBC_SIGNALS: u64 = 0b11 << 31;

/// Whether the thread may be inside a [`BlockedSignals`], and so may hold a lock.
pub(crate) fn are_signals_blocked() -> bool {
    change_signal_mask(libc::SIG_BLOCK, 0) & LIBC_SIGNALS != 0
}

fn change_signal_mask(how: c_int, new: u64) -> u64 {
    let mut old = 0u64;
    let (new, out) = ((&raw const new).expose_provenance(), (&raw mut old).expose_provenance());
    // SAFETY: both masks are as large as the kernel's.
    let _ = unsafe {
        syscall(libc::SYS_rt_sigprocmask, &[how.cast_unsigned() as usize, new, out, size_of::<u64>()])
    };
    old
}

/// An address within the caller's stack frame.
#[inline(always)]
pub(crate) fn stack_pointer() -> usize {
    let marker = 0u8;
    (&raw const marker).addr()
}

/// Runs `work` on the stack that ends at `top`. A panic in it aborts.
///
/// # Safety
/// `top` is aligned to 16 bytes, and ends a stack that is large enough and that nothing else is using.
pub(crate) unsafe fn on_stack(top: usize, mut work: &mut dyn FnMut()) {
    extern "C" fn enter(work: &mut &mut dyn FnMut()) {
        work();
    }
    // SAFETY: the old stack pointer waits in a register that the callee preserves.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov r12, rsp", "mov rsp, {top}", "call {enter}", "mov rsp, r12",
            top = in(reg) top, enter = sym enter, in("rdi") &raw mut work, out("r12") _, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("mov x20, sp", "mov sp, {top}", "bl {enter}", "mov sp, x20",
            top = in(reg) top, enter = sym enter, in("x0") &raw mut work, out("x20") _, clobber_abi("C"));
    }
}
