//! Waits that a signal or a cancellation can end, as they would a system call.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::timespec;
use tasio_client::{Caller, Errno, Pacing, Readiness, UNWATCHED_TICK};

use crate::outcome::{Outcome, Stop};
use crate::{cancel, deferred, thread};

/// Called before each sleep, with no epoll set locked.
pub(crate) static BEFORE_SLEEP: OnceLock<fn()> = OnceLock::new();

/// A thread of the program, inside the library.
pub(crate) struct Interruptible;

pub(crate) type Wait = tasio_client::Wait<Interruptible>;
pub(crate) type Call<'a> = tasio_client::Call<'a, Interruptible>;

impl Caller for Interruptible {
    type Stop = Stop;

    #[inline(always)]
    fn with_pacing<R>(work: impl FnOnce(&Pacing) -> R) -> R {
        thread::with(|thread| work(&thread.pacing))
    }

    #[inline(always)]
    fn is_interrupted() -> bool {
        deferred::interrupted()
    }

    fn check(is_restartable: bool) -> Outcome<()> {
        if deferred::interrupted() { Err(on_signal(is_restartable)) } else { cancel::check() }
    }

    fn futex_wait(word: &AtomicU32, value: u32, length: Duration) {
        // SAFETY: the word outlives the call, and the time is valid.
        let _ = sleep(length, |time| unsafe {
            tasio_interpose::syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, time)
        });
    }

    fn poll(socket: BorrowedFd<'_>, wanted: Readiness, length: Duration) {
        let mut entry = libc::pollfd { fd: socket.as_raw_fd(), events: wanted.as_poll(), revents: 0 };
        // SAFETY: the pointers are to one entry and to a valid time.
        let _ = sleep(length, |time| unsafe {
            tasio_interpose::syscall!(SYS_ppoll, &raw mut entry, 1, time, 0, 8)
        });
    }
}

/// What a signal does to a call.
pub(crate) fn on_signal(is_restartable: bool) -> Stop {
    if is_restartable { Stop::Restartable } else { Errno::INTR.into() }
}

/// Runs a system call that sleeps for the `timespec` that it is given. A signal that comes just before shortens that.
pub(crate) fn sleep<T>(length: Duration, call: impl FnOnce(*mut timespec) -> T) -> T {
    if let Some(hook) = BEFORE_SLEEP.get() {
        hook();
    }
    thread::with(|thread| {
        thread.cancellation.is_asleep.store(true, Relaxed);
        let length = if cancel::is_imminent() { length.min(UNWATCHED_TICK) } else { length };
        thread.sleep_time[0].store(length.as_secs().cast_signed(), Relaxed);
        thread.sleep_time[1].store(length.subsec_nanos().into(), Relaxed);
        if deferred::interrupted() {
            thread::cut_sleep_short();
        }
        let result = call(thread.sleep_time.as_ptr().cast_mut().cast());
        thread.cancellation.is_asleep.store(false, Relaxed);
        result
    })
}

/// Whether [`Wait::check`] will explain an `EINTR`. If not, the signal was one of libc's own, which ask for restarts.
pub(crate) fn is_interruption_known() -> bool {
    deferred::interrupted() || cancel::is_requested()
}

/// A timeout in milliseconds, of which a negative one is none.
pub(crate) fn from_millis(timeout: i32) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

/// # Safety
/// `time` is null or valid.
pub(crate) unsafe fn from_timespec(time: *const timespec) -> Result<Option<Duration>, Errno> {
    // SAFETY: the caller vouches for it.
    let Some(time) = (unsafe { time.as_ref() }) else { return Ok(None) };
    match (time.tv_sec.try_into(), time.tv_nsec.try_into()) {
        (Ok(seconds), Ok(nanos @ ..1_000_000_000)) => Ok(Some(Duration::new(seconds, nanos))),
        _ => Err(Errno::INVAL),
    }
}
