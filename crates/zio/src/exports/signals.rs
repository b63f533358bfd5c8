//! Signal handlers, new threads, alternate signal stacks and `abort`.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use tasio_interpose::{before, errno, exports};

use crate::signals::alternate_stack::{self, ThreadEnd};
use crate::sys::critical;
use crate::{engine, guard, in_flight, signals};

/// Makes a call of `signal` or one of its kin, with a handler that calls the program's.
fn set_handler(signal: c_int, handler: usize, is_one_shot: bool, set: impl FnOnce(usize) -> usize) -> usize {
    let unwrap = signals::unwrapping(signal);
    let handler = signals::wrap(signal, handler, is_one_shot);
    unwrap(signals::around_change(signal, || set(handler)))
}

/// A C11 thread's routine returns an `int`, in the same register.
type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;

struct ThreadStart {
    routine: Routine,
    argument: *mut c_void,
}

unsafe extern "C-unwind" fn run_thread(start: *mut c_void) -> *mut c_void {
    // SAFETY: `create_thread` passed this box.
    let ThreadStart { routine, argument } = *unsafe { Box::from_raw(start.cast::<ThreadStart>()) };
    alternate_stack::provide();
    let _end = ThreadEnd;
    let _abandoned_call = in_flight::End;
    // SAFETY: the program passed both.
    unsafe { routine(argument) }
}

/// A thread cannot be given an alternate stack from outside. So wherever spans might be made later, each
/// thread takes one as it starts, and its creator takes one too.
fn create_thread(start: ThreadStart, create: impl FnOnce(Routine, *mut c_void) -> c_int) -> c_int {
    engine::restore_spans_in_child();
    if !guard::HAS_STARTED.load(Relaxed) || errno::preserved(engine::why_off).is_some() {
        return create(start.routine, start.argument);
    }
    alternate_stack::provide();
    let start = Box::into_raw(Box::new(start));
    let error = create(run_thread, start.cast());
    if error != 0 {
        // SAFETY: no thread has taken the box.
        drop(unsafe { Box::from_raw(start) });
    }
    error
}

exports! {
    fn sigaction | __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int = |_, next| {
        let unwrap = signals::unwrapping(signal);
        let new = new.as_ref().map(|new| {
            let is_one_shot = new.sa_flags & libc::SA_RESETHAND != 0;
            libc::sigaction { sa_sigaction: signals::wrap(signal, new.sa_sigaction, is_one_shot), ..*new }
        });
        let result = signals::around_change(signal, || next(signal, new.as_ref().map_or(ptr::null(), ptr::from_ref), old));
        if let (0, Some(old)) = (result, old.as_mut()) {
            old.sa_sigaction = unwrap(old.sa_sigaction);
        }
        result
    };

    fn signal | bsd_signal | ssignal | sigset(number: c_int, handler: usize) -> usize = |_, next|
        set_handler(number, handler, false, |handler| next(number, handler));

    fn sysv_signal | __sysv_signal(number: c_int, handler: usize) -> usize = |_, next|
        set_handler(number, handler, true, |handler| next(number, handler));

    fn pthread_create(thread: usize, attributes: usize, routine: Routine, argument: *mut c_void) -> c_int = |_, next|
        create_thread(ThreadStart { routine, argument }, |routine, argument| next(thread, attributes, routine, argument));

    fn thrd_create(thread: usize, routine: Routine, argument: *mut c_void) -> c_int = |_, next|
        create_thread(ThreadStart { routine, argument }, |routine, argument| next(thread, routine, argument));

    fn sigaltstack(new: *const libc::stack_t, old: *mut libc::stack_t) -> c_int = |real| {
        let result = real();
        if result == 0 {
            alternate_stack::after_change(old.as_mut());
        }
        result
    };
}

// No handler of zIO's runs if SIGABRT is ignored or, in newer versions of glibc, blocked.
before!(|_| if !critical::on_own_stack() { signals::before_abort() } => abort, __assert_fail);
