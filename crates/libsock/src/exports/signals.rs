//! Installing signal handlers, and cancelling threads.

use std::ffi::c_int;

use libc::sighandler_t;
use tasio_interpose::errno;

use crate::{cancel, signals};

exports! {
    fn sigaction | __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int = |real|
        signals::set_action(signal, new.as_ref().copied()).map_or_else(errno::fail, |replaced| {
            if !old.is_null() {
                old.write(replaced);
            }
            0
        });

    fn signal | bsd_signal | ssignal | sysv_signal | __sysv_signal | sigset(number: c_int, handler: sighandler_t) -> sighandler_t = |real|
        signals::around_legacy(number, real);

    fn siginterrupt(signal: c_int, interrupts: c_int) -> c_int = |real| {
        let result = real();
        signals::wrap_installed(signal);
        result
    };

    fn pthread_cancel(thread: libc::pthread_t) -> c_int = |real|
        errno::preserved(|| cancel::request(thread, real));

    fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int = |real| {
        cancel::note_type(kind);
        real()
    };
}
