//! Waiting: a spin while that has been paying, then naps, until a deadline or a signal.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::timespec;
use tasio_client::{Connection, Errno, Session};
use tasio_queues::WaitQueue;
use tasio_spin::{Spin, Spinner};

use crate::door::{Outcome, Stop};
use crate::{batch, cancel, kernel, service, signals, thread};

/// How long a read that has part of a large message may wait for more of it.
const REST_OF_MESSAGE: Duration = Duration::from_millis(1);

/// The longest nap. Between naps a thread notices that the service has died or that it is cancelled.
pub(crate) const TICK: Duration = Duration::from_millis(500);

/// The shortest nap of a thread that nobody can wake, because its socket has too many watchers or the
/// process too few descriptors.
pub(crate) const UNWATCHED_TICK: Duration = Duration::from_millis(1);

/// How often a spinning thread looks at the kernel's descriptors.
const KERNEL_GAP: Duration = Duration::from_micros(5);

/// One blocking call's wait.
pub(crate) struct Wait {
    deadline: Option<Instant>,
    /// What a signal does to the call.
    on_signal: Stop,
    spinner: Spinner,
    spin: Spin,
    kernel_due: Instant,
    /// Set for a blocking call in a bulk transfer, which does not spin. It holds how many bytes the call has
    /// room for, if it is a read.
    pub(crate) bulk: Option<u32>,
}

impl Wait {
    /// For `poll` and its kin, which a signal always ends.
    pub(crate) fn new(now: Instant, timeout: Option<Duration>) -> Self {
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        let (on_signal, kernel_due) = (Stop::Error(Errno::INTR), now + KERNEL_GAP);
        Self { deadline, on_signal, spinner: thread::spinner(), spin: Spin::new(now), kernel_due, bulk: None }
    }

    /// For a call on a socket, which is restarted unless the socket has a timeout, in microseconds.
    pub(crate) fn on_socket(timeout: Option<u64>) -> Self {
        let mut wait = Self::new(Instant::now(), timeout.map(Duration::from_micros));
        wait.on_signal = if timeout.is_none() { Stop::Restartable } else { wait.on_signal };
        wait
    }

    pub(crate) fn now(&self) -> Instant {
        self.spin.now
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.deadline.is_some_and(|deadline| self.now() >= deadline)
    }

    /// The nap of a thread that nobody can wake. It lengthens with the wait, as there may be hundreds.
    pub(crate) fn unwatched_tick(&self) -> Duration {
        (self.spin.waited() / 8).clamp(UNWATCHED_TICK, 50 * UNWATCHED_TICK)
    }

    /// Ends the call if a signal or a cancellation asks for that.
    pub(crate) fn check(&self) -> Outcome<()> {
        if signals::interrupted() { Err(self.on_signal) } else { cancel::check() }
    }

    /// What ends the call when a handler that the library has not wrapped interrupts a nap. Such
    /// handlers are libc's own, and ask for restarts.
    pub(crate) fn on_foreign_signal(&self) -> Stop {
        self.on_signal
    }

    /// Lets a moment pass, or says that spinning is over.
    #[inline]
    pub(crate) fn spin(&mut self, session: &Session) -> bool {
        !(self.has_expired() || signals::interrupted() || service::is_confined())
            && self.spinner.turn(&mut self.spin, Some(session.handoff()))
    }

    /// Whether a spin should look at the kernel's descriptors now.
    #[inline]
    pub(crate) fn kernel_is_due(&mut self) -> bool {
        let due = self.now() >= self.kernel_due;
        if due {
            self.kernel_due = self.now() + KERNEL_GAP;
        }
        due
    }

    /// Runs a system call that sleeps for the `timespec` that it is given, which is at most `most`.
    pub(crate) fn nap<T>(&mut self, most: Duration, sleep: impl FnOnce(*mut timespec) -> T) -> T {
        let result = thread::with(|thread| {
            thread.cancellation.napping.store(true, Relaxed);
            let most = if cancel::is_imminent() { UNWATCHED_TICK } else { most };
            let length = self.deadline.map_or(most, |deadline| (deadline - self.now()).min(most));
            thread.nap[0].store(length.as_secs().cast_signed(), Relaxed);
            thread.nap[1].store(length.subsec_nanos().into(), Relaxed);
            if signals::interrupted() {
                thread::cut_nap_short();
            }
            let result = sleep(thread.nap.as_ptr().cast_mut().cast());
            thread.cancellation.napping.store(false, Relaxed);
            result
        });
        self.spin.now = Instant::now();
        result
    }

    /// Waits until one connection is `ready`, and says whether that came before the deadline.
    pub(crate) fn until(
        &mut self,
        connection: &Connection,
        wait_queue: &WaitQueue,
        ready: impl Fn() -> bool,
    ) -> Outcome<bool> {
        loop {
            if ready() {
                return Ok(true);
            }
            if self.bulk.is_none() && self.spin(connection.session()) {
                continue;
            }
            self.check()?;
            if self.has_expired() {
                return Ok(false);
            }
            // Each waking takes the CPU from the service, and in bulk there would be one for every burst.
            let wake_threshold = self.bulk.as_mut().map(std::mem::take).filter(|&bytes| bytes != 0);
            let (word, value) = wait_queue.announce_wake_threshold(wake_threshold.unwrap_or(0));
            if connection.session().check_alive() && !ready() {
                // SAFETY: the word outlives the call, and `nap` gives a valid time.
                let _ = self.nap(wake_threshold.map_or(TICK, |_| REST_OF_MESSAGE), |time| unsafe {
                    kernel::syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, time)
                });
            }
        }
    }

    /// Starts afresh after progress, keeping the deadline.
    pub(crate) fn renew(&mut self) {
        self.spinner.finish(self.spin, self.spin.now);
        self.spin = Spin::new(Instant::now());
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.spinner.finish(self.spin, self.spin.now);
        thread::keep_spinner(self.spinner);
        batch::end();
    }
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
