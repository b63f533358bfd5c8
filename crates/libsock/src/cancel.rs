//! `pthread_cancel` of a thread that is inside the library.
//!
//! Cancellation unwinds the stack, which must not happen while a lock is held. So the library's
//! sleeps are not cancellation points. They check here between sleeps instead, and leave first.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};

use tasio_interpose::next;

use crate::outcome::{Outcome, Stop};
use crate::thread;

const DISABLED: c_int = 1;
const DEFERRED: c_int = 0;
const ASYNCHRONOUS: c_int = 1;
const SIGCANCEL: c_int = 32;

/// How many requests have been noted in their target, and perhaps not yet by libc. The target itself
/// cannot be told when libc has one, as it may have ended by then.
static UNDERWAY: AtomicUsize = AtomicUsize::new(0);

/// Runs `pthread_cancel`, and wakes its target if that is asleep inside the library.
///
/// # Safety
/// As `pthread_cancel`.
pub(crate) unsafe fn request(target: libc::pthread_t, real: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: it has no preconditions.
    if target == unsafe { libc::pthread_self() } {
        // This call may not return.
        thread::with(|thread| thread.cancellation.requested.store(true, Relaxed));
        return real();
    }
    UNDERWAY.fetch_add(1, SeqCst);
    let mut clock = 0;
    // SAFETY: the caller vouches for the thread, which lasts at least until it has been cancelled.
    let asleep = unsafe {
        let cancellation = thread::cancellation_of(target);
        cancellation.requested.store(true, SeqCst);
        // A thread that is about to sleep either sees the request, or is seen to be asleep.
        cancellation.is_asleep.load(SeqCst) && libc::pthread_getcpuclockid(target, &mut clock) == 0
    };
    let result = real();
    UNDERWAY.fetch_sub(1, SeqCst);
    if asleep {
        // A thread's clock is named by the complement of its task id.
        let process = rustix::process::getpid().as_raw_pid();
        let task = !(clock >> 3);
        // SAFETY: libc's handler only confirms the cancellation that has just been asked for.
        let _ = unsafe { tasio_interpose::syscall!(SYS_tgkill, process, task, SIGCANCEL) };
    }
    result
}

/// The threads that were making requests have not come through `fork`.
pub(crate) fn reset_in_child() {
    UNDERWAY.store(0, Relaxed);
}

/// Whether this thread has been asked to end, which explains an interrupted sleep.
#[inline(always)]
pub(crate) fn is_requested() -> bool {
    thread::with(|thread| thread.cancellation.requested.load(SeqCst))
}

/// Follows `pthread_setcanceltype`.
pub(crate) fn note_type(kind: c_int) {
    thread::with(|thread| thread.cancels_anywhere.set(kind == ASYNCHRONOUS));
}

/// Keeps a thread that can be cancelled anywhere from being so inside the library, or lets it again.
#[inline(always)]
pub(crate) fn shield(on: bool) {
    if thread::with(|thread| thread.cancels_anywhere.get()) {
        let set_type = next!(pthread_setcanceltype: fn(c_int, *mut c_int) -> c_int);
        // SAFETY: this is its signature. It may unwind, and both callers hold nothing.
        unsafe { set_type(if on { DEFERRED } else { ASYNCHRONOUS }, &mut 0) };
    }
}

#[inline(always)]
pub(crate) fn check() -> Outcome<()> {
    if is_requested() && is_due() { Err(Stop::Cancelled) } else { Ok(()) }
}

#[cold]
fn is_due() -> bool {
    UNDERWAY.load(SeqCst) == 0 && is_enabled()
}

/// Whether a thread that has just said that it is asleep should keep the sleep short.
pub(crate) fn is_imminent() -> bool {
    fence(SeqCst);
    is_requested() && is_enabled()
}

fn is_enabled() -> bool {
    let set_state = next!(pthread_setcancelstate: fn(c_int, *mut c_int) -> c_int);
    let mut state = 0;
    // SAFETY: this is its signature, and the state is put back as it was.
    unsafe {
        set_state(DISABLED, &mut state);
        set_state(state, &mut 0);
    }
    state != DISABLED
}

/// Ends the thread, unless it is ending already and this call came from one of its clean-up handlers.
pub(crate) fn act() {
    thread::with(|thread| thread.cancellation.requested.store(false, Relaxed));
    // SAFETY: this is its signature, and no frame between here and the program has anything to drop.
    unsafe { next!(pthread_testcancel: fn())() }
}
