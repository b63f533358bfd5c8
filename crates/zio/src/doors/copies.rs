//! `memcpy` and its relatives.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use tasio_interpose::next;

use crate::guard::Guard;
use crate::stats::{self, Counter};
use crate::{copy, policy};

type Copy = unsafe extern "C-unwind" fn(*mut c_void, *const c_void, usize) -> *mut c_void;

/// The smallest copy that may be elided, or zero while the library is not at work. A crash handler that
/// tests anonymous memory copies meanwhile, so this is in `.data`, which a file backs.
#[unsafe(link_section = ".data")]
static THRESHOLD: AtomicUsize = AtomicUsize::new(0);
/// libc's `memmove`, which is also its `memcpy` on x86-64.
static REAL: AtomicPtr<()> = AtomicPtr::new(early_copy as *mut ());

pub(super) fn start() {
    let real = next!(memmove: fn(*mut c_void, *const c_void, usize) -> *mut c_void);
    REAL.store(real as *mut (), Relaxed);
    THRESHOLD.store(policy::threshold(), Relaxed);
}

/// Serves the constructors that run before ours. Looking a function up may itself copy, so this reaches
/// libc's copy by a name that has no door.
unsafe extern "C-unwind" fn early_copy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void {
    unsafe extern "C-unwind" {
        fn bcopy(from: *const c_void, to: *mut c_void, len: usize);
    }
    static BCOPY: unsafe extern "C-unwind" fn(*const c_void, *mut c_void, usize) = bcopy;
    // SAFETY: both buffers hold `len` bytes. The read is volatile, or the call would become `memmove`.
    unsafe { (&raw const BCOPY).read_volatile()(from, to, len) };
    to
}

/// A copy that is never elided.
#[inline(always)]
pub(crate) unsafe fn real_copy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void {
    // SAFETY: `REAL` always holds such a function, and the caller answers for the buffers.
    unsafe { std::mem::transmute::<*mut (), Copy>(REAL.load(Relaxed))(to, from, len) }
}

#[inline(never)]
unsafe extern "C-unwind" fn large_copy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void {
    let range = |start: usize| Some(start..start.checked_add(len)?);
    if let (Some(destination), Some(source)) =
        (range(to.expose_provenance()), range(from.expose_provenance()))
        && destination != source
        && let Some(_guard) = Guard::enter()
    {
        // SAFETY: the program passed these buffers.
        if unsafe { copy::try_elide(&destination, &source) } {
            return to;
        }
        stats::add(Counter::CopiedBytes, len);
    }
    // SAFETY: as above.
    unsafe { real_copy(to, from, len) }
}

#[inline(always)]
pub(super) unsafe fn any_copy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void {
    // SAFETY: the caller answers for the buffers.
    unsafe {
        if len < THRESHOLD.load(Relaxed) { real_copy(to, from, len) } else { large_copy(to, from, len) }
    }
}

macro_rules! copy_doors {
    ($($name:ident, $checked:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void {
            /// A sanitizer behind us checks the copy, so it gets the very function that was called.
            #[cold]
            unsafe extern "C-unwind" fn pass_on(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void {
                let next = || next!($name: fn(*mut c_void, *const c_void, usize) -> *mut c_void);
                // SAFETY: the program passed these buffers.
                unsafe { if tasio_interpose::has_started() { next()(to, from, len) } else { early_copy(to, from, len) } }
            }
            // SAFETY: the program passed these buffers.
            unsafe {
                match THRESHOLD.load(Relaxed) {
                    threshold if len < threshold => real_copy(to, from, len),
                    0 => pass_on(to, from, len),
                    _ => large_copy(to, from, len),
                }
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $checked(to: *mut c_void, from: *const c_void, len: usize, room: usize) -> *mut c_void {
            // SAFETY: the program passed these buffers.
            unsafe { if len > room { __chk_fail() } else { $name(to, from, len) } }
        }
    )*};
}

copy_doors! {
    memcpy, __memcpy_chk;
    memmove, __memmove_chk;
}

unsafe extern "C-unwind" {
    /// Reports a buffer overflow and aborts.
    pub(super) fn __chk_fail() -> !;
}
