//! zIO's two signal handlers.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::process::getpid;
use rustix::thread::{Timespec, gettid, nanosleep};
use tasio_interpose::signal::{Handler, bit};
use tasio_interpose::{borrows_memory, errno, syscall};

use super::action::{Action, FAULTS, SIGNALS, index, is_active};
use super::suspension::{CALLBACKS, Suspension};
use crate::sys::raw;

pub(super) static IS_DYING: AtomicBool = AtomicBool::new(false);
/// The program's handler that each signal's wrapper calls.
pub(super) static HANDLERS: [AtomicUsize; SIGNALS] = [const { AtomicUsize::new(0) }; SIGNALS];

pub(super) static WRAPPER: Handler = wrapper;
pub(super) static CATCHER: Handler = catcher;

/// Restores the spans of a child that lacks them, and returns true if that may have been the signal's cause.
fn mends_fault(signal: c_int) -> bool {
    CALLBACKS.get().is_some_and(|callbacks| (callbacks.restore_spans_in_child)()) && signal == libc::SIGSEGV
}

/// Stands in front of a handler of the program's. It has that handler's flags, so `info` may mean nothing.
unsafe extern "C-unwind" fn wrapper(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    if mends_fault(signal) {
        return;
    }
    let mut _suspension = None;
    if signal == libc::SIGABRT {
        before_abort();
    } else if is_active() {
        _suspension = Suspension::begin();
    }
    let handler = HANDLERS[index(signal)].load(SeqCst);
    // SAFETY: the address was installed as a handler. One that takes a single argument ignores the rest.
    unsafe { std::mem::transmute::<usize, Handler>(handler)(signal, info, context) }
}

/// `abort` restores the default action from inside libc, even after a handler has returned. So zIO stays
/// suspended until the thread is seen to have jumped out of it.
pub(crate) fn before_abort() {
    if is_active() && !raw::are_signals_blocked() {
        std::mem::forget(Suspension::begin());
    }
}

/// Stands in for a default action that ends the process.
unsafe extern "C-unwind" fn catcher(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    if mends_fault(signal) {
        return;
    }
    // SAFETY: the kernel gave this pointer.
    let info = unsafe { &*info };
    // A namespace's first process ignores the signals that are sent to it.
    let is_fault = FAULTS & bit(signal) != 0 && info.si_code > 0;
    if !is_fault && getpid().is_init() {
        return;
    }
    // Only a panic raises a signal under one of zIO's locks, and that lock will never be free.
    if let Some(callbacks) = CALLBACKS.get().filter(|_| !borrows_memory() && !raw::are_signals_blocked()) {
        IS_DYING.store(true, SeqCst);
        errno::preserved(callbacks.before_death);
    }
    // The signal comes again as this handler returns, so a dump has the registers of the interrupted code.
    // That code may have been in `sigsuspend`, whose caller blocks the signal.
    // SAFETY: the kernel gave this pointer too, and the mask's first word holds every signal.
    unsafe { *(&raw mut (*context.cast::<libc::ucontext_t>()).uc_sigmask).cast::<u64>() &= !bit(signal) };
    Action::DEFAULT.install(signal);
    raise_again(signal, info);
}

fn raise_again(signal: c_int, info: &libc::siginfo_t) {
    let process = getpid().as_raw_pid();
    // SAFETY: the first call only reads `info`. The second needs no room in the queue of signals.
    let _ = unsafe {
        syscall!(SYS_rt_tgsigqueueinfo, process, gettid().as_raw_pid(), signal, std::ptr::from_ref(info))
            .or_else(|_| syscall!(SYS_kill, process, signal))
    };
}

/// Keeps a thread from exiting with its own status while another settles for a fatal signal. The wait is
/// bounded, since a debugger can discard the signal.
pub(crate) fn yield_to_fatal_signal() {
    if IS_DYING.load(SeqCst) {
        let _ = nanosleep(&Timespec { tv_sec: 10, tv_nsec: 0 });
    }
}
