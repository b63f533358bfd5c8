//! Settling everything before a signal ends the process, or before a handler that may be reporting a crash.
//!
//! A core dump reads absent pages as zeros, death leaves logged files short, and a crash handler may do
//! anything: Redis's overwrites all anonymous memory, the stacks of zIO's threads included.
//!
//! | Module | Job |
//! |---|---|
//! | `dispositions` | putting the two handlers below in place, and hiding them from the program |
//! | `suspension` | keeping zIO stopped while one of the program's handlers runs |
//! | `alternate_stack` | a stack on which an overflow of the thread's own can be caught |

pub(crate) mod alternate_stack;
mod dispositions;
mod suspension;

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rustix::process::getpid;
use rustix::thread::{Timespec, gettid, nanosleep};
use tasio_interpose::{borrows_memory, errno};

pub(crate) use self::dispositions::{
    DUMPING, TERMINATING, around_change, catch, is_active, unwrapping, withdraw, wrap,
};
use self::suspension::Suspension;
pub(crate) use self::suspension::is_suspended;
use crate::{engine, persist, raw};

static IS_DYING: AtomicBool = AtomicBool::new(false);

type Handler = unsafe extern "C-unwind" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Stands in front of a handler of the program's. It has that handler's flags, so `info` may mean nothing.
unsafe extern "C-unwind" fn wrapper(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    if engine::restore_spans_in_child() && signal == libc::SIGSEGV {
        return;
    }
    let mut _suspension = None;
    if signal == libc::SIGABRT {
        before_abort();
    } else if is_active() {
        _suspension = Some(Suspension::begin());
    }
    // SAFETY: the address was installed as a handler. One that takes a single argument ignores the rest.
    unsafe { std::mem::transmute::<usize, Handler>(dispositions::handler_of(signal))(signal, info, context) }
}

/// `abort` restores the default action by a way that passes no door, even after a handler has returned. So
/// zIO stays suspended until the thread is seen to have lived.
pub(crate) fn before_abort() {
    if is_active() && !raw::are_signals_blocked() {
        std::mem::forget(Suspension::begin());
    }
}

/// Stands in for a default action that ends the process.
unsafe extern "C-unwind" fn catcher(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    if engine::restore_spans_in_child() && signal == libc::SIGSEGV {
        return;
    }
    // SAFETY: the kernel gave both pointers, and the mask's first word holds every signal.
    let (info, mask) =
        unsafe { (&*info, &mut *(&raw mut (*context.cast::<libc::ucontext_t>()).uc_sigmask).cast::<u64>()) };
    // A namespace's first process ignores the signals that are sent to it.
    let is_fault = dispositions::FAULTS & dispositions::bit(signal) != 0 && info.si_code > 0;
    if !is_fault && getpid().is_init() {
        return;
    }
    // Only a panic raises a signal under one of zIO's locks, and that lock will never be free.
    if !borrows_memory() && !raw::are_signals_blocked() {
        IS_DYING.store(true, SeqCst);
        errno::preserved(|| {
            std::mem::forget(engine::Pause::begin());
            persist::finish();
        });
    }
    // The signal comes again as this handler returns, so a dump has the registers of the interrupted code.
    // That code may have been in `sigsuspend`, whose caller blocks the signal.
    *mask &= !dispositions::bit(signal);
    dispositions::restore_default(signal);
    raise_again(signal, info);
}

fn raise_again(signal: c_int, info: &libc::siginfo_t) {
    let [process, thread, signal] =
        [getpid().as_raw_pid(), gettid().as_raw_pid(), signal].map(|number| number.cast_unsigned() as usize);
    let info = std::ptr::from_ref(info).expose_provenance();
    // SAFETY: the first call only reads `info`. The second needs no room in the queue of signals.
    let _ = unsafe {
        raw::syscall(libc::SYS_rt_tgsigqueueinfo, &[process, thread, signal, info])
            .or_else(|_| raw::syscall(libc::SYS_kill, &[process, signal]))
    };
}

/// Keeps a thread from exiting with its own status while another settles for a fatal signal. The wait is
/// bounded, since a debugger can discard the signal.
pub(crate) fn yield_to_fatal_signal() {
    if IS_DYING.load(SeqCst) {
        let _ = nanosleep(&Timespec { tv_sec: 10, tv_nsec: 0 });
    }
}

/// The other threads' calls and handlers have not come through `fork`.
pub(crate) fn reset_in_child() {
    IS_DYING.store(false, SeqCst);
    dispositions::forget_calls_in_child();
    suspension::forget_in_child();
}
