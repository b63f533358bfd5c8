//! Small services that must bypass libc, and that `rustix` lacks. Nothing here uses thread-local storage.

use std::arch::asm;
use std::ffi::CStr;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::time::{ClockId, Timespec, clock_gettime};
use tasio_interpose::signal::{LIBC_SIGNALS, change_mask};
use tasio_persist::Descriptor;

/// Calls `each` with the first 256 bytes of every line of a file in `/proc` or `/sys`.
pub(crate) fn for_each_line(path: &CStr, mut each: impl FnMut(&[u8])) -> Result<(), Errno> {
    let file = Descriptor::from(fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?);
    let mut buffer = vec![0; 4096];
    let mut line = Vec::with_capacity(256);
    while let count @ 1.. = rustix::io::read(&file, &mut buffer[..])? {
        for part in buffer[..count].split_inclusive(|&byte| byte == b'\n') {
            line.extend_from_slice(&part[..part.len().min(256 - line.len())]);
            if part.ends_with(b"\n") {
                each(&line);
                line.clear();
            }
        }
    }
    Ok(())
}

/// Milliseconds on a cheap monotonic clock.
pub(crate) fn now() -> u64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec.cast_unsigned() * 1000 + time.tv_nsec.cast_unsigned() / 1_000_000
}

/// Nanoseconds on a precise monotonic clock.
pub(crate) fn nanoseconds() -> u64 {
    nanoseconds_on(ClockId::Monotonic)
}

/// The CPU time of all the process's threads, in nanoseconds. It takes a system call.
pub(crate) fn process_time() -> u64 {
    nanoseconds_on(ClockId::ProcessCPUTime)
}

fn nanoseconds_on(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned()
}

/// Lets another thread run. Yielding is quickest, but does not reach one of lower priority.
pub(crate) fn yield_cpu(attempt: u32) {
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
        Self(change_mask(libc::SIG_SETMASK, u64::MAX))
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        change_mask(libc::SIG_SETMASK, self.0);
    }
}

/// Whether the thread may be inside a [`BlockedSignals`], and so may hold a lock.
pub(crate) fn are_signals_blocked() -> bool {
    change_mask(libc::SIG_BLOCK, 0) & LIBC_SIGNALS != 0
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
