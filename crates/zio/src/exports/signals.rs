//! Signal handlers, new threads, alternate signal stacks and `abort`.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use tasio_interpose::{before, errno, next};

use crate::signals::alternate_stack::{self, ThreadEnd};
use crate::signals::{self};
use crate::sys::critical;
use crate::{engine, guard};

/// Exports of `name(signal, new, old)`.
macro_rules! by_action {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
            let next = next!($name: fn(c_int, Option<&libc::sigaction>, *mut libc::sigaction) -> c_int);
            let unwrap = signals::unwrapping(signal);
            // SAFETY: the program's arguments, with a handler that calls the program's.
            unsafe {
                let new = new.as_ref().map(|new| {
                    let is_one_shot = new.sa_flags & libc::SA_RESETHAND != 0;
                    libc::sigaction { sa_sigaction: signals::wrap(signal, new.sa_sigaction, is_one_shot), ..*new }
                });
                let result = signals::around_change(signal, || next(signal, new.as_ref(), old));
                if let (0, Some(old)) = (result, old.as_mut()) {
                    old.sa_sigaction = unwrap(old.sa_sigaction);
                }
                result
            }
        }
    )*};
}

by_action!(sigaction __sigaction);

/// Exports of `name(signal, handler)`.
macro_rules! by_handler {
    (one_shot: $is_one_shot:literal => $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(number: c_int, handler: usize) -> usize {
            let next = next!($name: fn(c_int, usize) -> usize);
            let unwrap = signals::unwrapping(number);
            let handler = signals::wrap(number, handler, $is_one_shot);
            // SAFETY: the program's arguments, with a handler that calls the program's.
            unwrap(signals::around_change(number, || unsafe { next(number, handler) }))
        }
    )*};
}

by_handler!(one_shot: false => signal bsd_signal ssignal sigset);
by_handler!(one_shot: true => sysv_signal __sysv_signal);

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

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_create(
    thread: usize,
    attributes: usize,
    routine: Routine,
    argument: *mut c_void,
) -> c_int {
    let next = next!(pthread_create: fn(usize, usize, Routine, *mut c_void) -> c_int);
    // SAFETY: the program's arguments, or a routine that calls the program's.
    let create = |routine, argument| unsafe { next(thread, attributes, routine, argument) };
    create_thread(ThreadStart { routine, argument }, create)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn thrd_create(thread: usize, routine: Routine, argument: *mut c_void) -> c_int {
    let next = next!(thrd_create: fn(usize, Routine, *mut c_void) -> c_int);
    // SAFETY: as above.
    create_thread(ThreadStart { routine, argument }, |routine, argument| unsafe {
        next(thread, routine, argument)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sigaltstack(new: *const libc::stack_t, old: *mut libc::stack_t) -> c_int {
    // SAFETY: the program's arguments. If the call succeeds, `old` is null or has been filled in.
    unsafe {
        let result = next!(sigaltstack: fn(*const libc::stack_t, *mut libc::stack_t) -> c_int)(new, old);
        if result == 0 {
            alternate_stack::after_change(old.as_mut());
        }
        result
    }
}

// No handler of zIO's runs if SIGABRT is ignored or, in newer versions of glibc, blocked.
before!(|_| if !critical::on_own_stack() { signals::before_abort() } => abort, __assert_fail);
