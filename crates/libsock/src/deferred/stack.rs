//! Running a handler on the stack that `sigaltstack` has set aside.

use std::arch::naked_asm;
use std::ffi::{c_int, c_void};

use libc::{SS_DISABLE, siginfo_t, stack_t};

use tasio_interpose::signal::Handler;

/// The kernel cannot tell that a thread is on such a stack, and would put the next signal's frame over ours.
const SS_AUTODISARM: c_int = 1 << 31;

/// Where a handler's stack starts, unless there is none to switch to, or the thread is on it already.
pub(super) fn top_of(stack: &stack_t) -> Option<usize> {
    let here = std::ptr::from_ref(&std::hint::black_box(0u8)).addr();
    let bottom = stack.ss_sp.expose_provenance();
    let is_usable = stack.ss_size != 0 && stack.ss_flags & (SS_DISABLE | SS_AUTODISARM) == 0;
    (is_usable && here.wrapping_sub(bottom) >= stack.ss_size).then(|| (bottom + stack.ss_size) & !15)
}

/// Calls `handler` with the first three arguments, on the stack that ends at `top`. Cancellation and
/// backtraces can unwind through this.
///
/// # Safety
/// `top` is aligned to 16 bytes, and ends a stack that nothing else is using.
#[unsafe(naked)]
pub(super) unsafe extern "C-unwind" fn call_on(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
    handler: Handler,
    top: usize,
) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, r8",
        "call rcx",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-16]!",
        "mov x29, sp",
        ".cfi_def_cfa x29, 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov sp, x4",
        "blr x3",
        "mov sp, x29",
        "ldp x29, x30, [sp], #16",
        ".cfi_def_cfa sp, 0",
        "ret",
        ".cfi_endproc",
    );
}
