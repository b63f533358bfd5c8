//! What zIO asks of libc and of the socket library.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use tasio_interpose::{errno, next};

type Memmove = unsafe extern "C-unwind" fn(*mut c_void, *const c_void, usize) -> *mut c_void;

/// libc's `memmove`, which is also its `memcpy` on x86-64.
pub(crate) static MEMMOVE: AtomicPtr<()> = AtomicPtr::new(early_copy as *mut ());
/// Whether the program has made a thread with `clone`, which libc does not count.
pub(crate) static HAS_UNCOUNTED_THREAD: AtomicBool = AtomicBool::new(false);

pub(crate) fn find_memmove() {
    MEMMOVE.store(next!(memmove: fn(*mut c_void, *const c_void, usize) -> *mut c_void) as *mut (), Relaxed);
}

/// Serves the constructors that run before ours. Looking a function up may itself copy, so this reaches
/// libc's copy by a name that zIO does not export.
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
    // SAFETY: `MEMMOVE` always holds such a function, and the caller answers for the buffers.
    unsafe { std::mem::transmute::<*mut (), Memmove>(MEMMOVE.load(Relaxed))(to, from, len) }
}

/// # Safety
/// As `memmove`.
pub(crate) unsafe fn copy_bytes(to: usize, from: usize, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { real_copy(ptr::with_exposed_provenance_mut(to), ptr::with_exposed_provenance(from), len) };
}

/// The calling thread's `pthread_t`, which is the address of libc's record of the thread.
pub(crate) fn this_thread() -> usize {
    // SAFETY: the call has no arguments.
    usize::try_from(unsafe { libc::pthread_self() }).unwrap_or(usize::MAX)
}

/// Whether the program has only ever had one thread. zIO's own do not count.
#[inline]
pub(crate) fn is_single_threaded() -> bool {
    tasio_interpose::is_single_threaded() && !HAS_UNCOUNTED_THREAD.load(Relaxed)
}

/// Whether `fd` is one of tasio's connections.
#[inline]
pub(crate) fn is_accelerated(fd: c_int) -> bool {
    // SAFETY: that is its signature, and without the socket library the answer is -1.
    errno::preserved(|| unsafe { next!(tasio_sock_is_accelerated: fn(c_int) -> c_int)(fd) }) == 1
}

/// Whether a call on such a connection, in this direction, comes to zIO's hooks.
#[inline]
pub(crate) fn is_hooked_socket(fd: c_int, is_read: bool) -> bool {
    // SAFETY: that is its signature, and without the socket library the answer is -1.
    errno::preserved(|| unsafe { next!(tasio_sock_can_elide: fn(c_int, bool) -> c_int)(fd, is_read) }) == 1
}
