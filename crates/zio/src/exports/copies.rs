//! `memcpy` and its relatives.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tasio_interpose::next;

use crate::guard::Guard;
use crate::policy::Sites;
use crate::stats::{self, Counter};
use crate::sys::libraries::{self, real_copy};
use crate::{copy, policy};

/// The smallest copy that may be elided, or zero while the library is not at work. A crash handler that
/// tests anonymous memory copies meanwhile, so this is in `.data`, which a file backs.
#[unsafe(link_section = ".data")]
static THRESHOLD: AtomicUsize = AtomicUsize::new(0);

pub(super) fn start() {
    libraries::find_memmove();
    THRESHOLD.store(policy::threshold(), Relaxed);
}

#[inline(never)]
pub(super) unsafe extern "C-unwind" fn large_copy(
    to: *mut c_void,
    from: *const c_void,
    len: usize,
    caller: Option<NonZeroUsize>,
) -> *mut c_void {
    let range = |start: usize| Some(start..start.checked_add(len)?);
    if let Some(destination) = range(to.expose_provenance())
        && let Some(source) = range(from.expose_provenance())
        && destination != source
        && let Some(_guard) = Guard::enter()
    {
        // SAFETY: the program passed these buffers.
        if unsafe { copy::try_elide(&destination, &source, caller.map(Sites::of_copy)) } {
            return to;
        }
        stats::add(Counter::CopiedBytes, len);
    }
    // SAFETY: as above.
    unsafe { real_copy(to, from, len) }
}

/// The body of a copy. A small one goes straight to libc's. Any other jumps to `$target`, with the return address as one
/// more argument, which only assembly can give. The instructions in brackets come first, and see to the buffer's room.
macro_rules! dispatch {
    ($target:path, x86_64: [$($x86_64:literal),*], aarch64: [$($aarch64:literal),*]) => {{
        #[cfg(target_arch = "x86_64")]
        std::arch::naked_asm!(
            ".cfi_startproc",
            $($x86_64,)*
            "cmp rdx, qword ptr [rip + {threshold}]", "jae 2f", "jmp qword ptr [rip + {memmove}]",
            "2:", "mov r8, [rsp]", "jmp {target}",
            ".cfi_endproc",
            threshold = sym THRESHOLD, memmove = sym libraries::MEMMOVE, target = sym $target,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::naked_asm!(
            ".cfi_startproc",
            $($aarch64,)*
            "adrp x16, {threshold}", "ldr x16, [x16, :lo12:{threshold}]", "cmp x2, x16", "b.hs 2f",
            "adrp x16, {memmove}", "ldr x16, [x16, :lo12:{memmove}]", "br x16",
            "2:", "mov x4, x30", "b {target}",
            ".cfi_endproc",
            threshold = sym THRESHOLD, memmove = sym libraries::MEMMOVE, target = sym $target,
        );
    }};
}

macro_rules! copy_exports {
    ($($name:ident, $checked:ident;)*) => {$(const _: () = {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void {
            dispatch!(copy_for, x86_64: ["mov rcx, rdx"], aarch64: ["mov x3, x2"])
        }

        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $checked(to: *mut c_void, from: *const c_void, len: usize, room: usize) -> *mut c_void {
            dispatch!(copy_for, x86_64: ["cmp rdx, rcx", "ja 2f"], aarch64: ["cmp x2, x3", "b.hi 2f"])
        }

        unsafe extern "C-unwind" fn copy_for(to: *mut c_void, from: *const c_void, len: usize, room: usize, caller: usize) -> *mut c_void {
            /// A sanitizer that is loaded after zIO checks the copy, so it gets the very function that was called.
            #[cold]
            unsafe extern "C-unwind" fn pass_on(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void {
                let next = || next!($name: fn(*mut c_void, *const c_void, usize) -> *mut c_void);
                // The search for that function may copy too.
                static HAS_SEARCHED: AtomicBool = AtomicBool::new(false);
                static IS_FOUND: AtomicBool = AtomicBool::new(false);
                if tasio_interpose::has_started() && !HAS_SEARCHED.load(Relaxed) && !HAS_SEARCHED.swap(true, Relaxed) {
                    next();
                    IS_FOUND.store(true, Release);
                }
                // SAFETY: the program passed these buffers.
                unsafe { if IS_FOUND.load(Acquire) { next()(to, from, len) } else { real_copy(to, from, len) } }
            }
            // SAFETY: the program passed these buffers.
            unsafe {
                match THRESHOLD.load(Relaxed) {
                    _ if len > room => __chk_fail(),
                    0 => pass_on(to, from, len),
                    _ => large_copy(to, from, len, NonZeroUsize::new(caller)),
                }
            }
        }
    };)*};
}

copy_exports! {
    memcpy, __memcpy_chk;
    memmove, __memmove_chk;
}

unsafe extern "C-unwind" {
    /// Reports a buffer overflow and aborts.
    pub(super) fn __chk_fail() -> !;
}
