//! Waiting: a spin while that has been paying, then sleeps, until a deadline or an interruption.

use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use rustix::thread::futex;
use tasio_queues::WaitQueue;
use tasio_spin::{Spin, Spinner, WaitPolicy};

use crate::{Connection, Errno, Pacing, Readiness, Session};

/// The longest sleep. Between sleeps a thread notices that a service has gone or come.
pub const TICK: Duration = Duration::from_millis(500);

/// The shortest sleep of a thread that nobody can wake, because its socket has too many watchers or the process too
/// few descriptors.
pub const UNWATCHED_TICK: Duration = Duration::from_millis(1);

/// How much of its own time a thread spins between two polls of the kernel's descriptors.
pub const SPINNING_KERNEL_GAP: Duration = Duration::from_micros(5);

/// How often it polls them while they are quiet and accelerated sockets keep it busy.
pub const BUSY_KERNEL_GAP: Duration = Duration::from_micros(30);

/// How often a thread that never sleeps does the checks that others do between sleeps.
pub(crate) const POLLING_TICK: Duration = Duration::from_millis(1);

/// How long a read that has part of a large message may wait for more of it.
const REST_OF_MESSAGE: Duration = Duration::from_millis(1);

/// The threads of one adapter: where their state is kept, and what can interrupt them.
pub trait Caller {
    /// Why a call ended without a result.
    type Stop: From<Errno>;

    /// Lends out the calling thread's [`Pacing`].
    fn with_pacing<R>(work: impl FnOnce(&Pacing) -> R) -> R;

    /// Whether a signal waits to be handled.
    #[inline]
    fn is_interrupted() -> bool {
        false
    }

    /// Ends the call if a signal or a cancellation asks for that.
    #[inline]
    fn check(_is_restartable: bool) -> Result<(), Self::Stop> {
        Ok(())
    }

    /// Sleeps while a futex in shared memory has this value, for at most `length`.
    fn futex_wait(word: &AtomicU32, value: u32, length: Duration) {
        let _ = futex::wait(word, futex::Flags::empty(), value, length.try_into().ok().as_ref());
    }

    /// Sleeps until a kernel socket is ready, for at most `length`.
    fn poll(socket: BorrowedFd<'_>, wanted: Readiness, length: Duration) {
        crate::kernel::readiness(socket, wanted, &length.try_into().unwrap_or_default());
    }
}

/// The caller in a program that links this crate. Nothing interrupts its calls.
pub struct Uninterrupted;

impl Caller for Uninterrupted {
    type Stop = Errno;

    #[inline]
    fn with_pacing<R>(work: impl FnOnce(&Pacing) -> R) -> R {
        thread_local! {
            static PACING: Pacing = const { Pacing::new() };
        }
        PACING.with(work)
    }
}

/// One blocking call's wait. Dropping it teaches the thread how long its waits are.
pub struct Wait<C: Caller> {
    deadline: Option<Instant>,
    /// Whether the call starts again after a handler that has `SA_RESTART`.
    pub is_restartable: bool,
    spinner: Spinner,
    spin: Spin,
    /// What the spin will have cost when it next polls the kernel's descriptors.
    kernel_due: Duration,
    /// When the present round of spinning began, under [`WaitPolicy::Poll`]. The sleep that follows it takes no time.
    polling_since: Option<Instant>,
    caller: PhantomData<C>,
}

impl<C: Caller> Wait<C> {
    /// For `poll` and its kin, which a signal always ends.
    #[inline]
    pub fn new(now: Instant, timeout: Option<Duration>) -> Self {
        Self {
            deadline: timeout.and_then(|timeout| now.checked_add(timeout)),
            is_restartable: false,
            spinner: C::with_pacing(Pacing::spinner),
            spin: Spin::new(now),
            kernel_due: SPINNING_KERNEL_GAP,
            polling_since: None,
            caller: PhantomData,
        }
    }

    /// For a call on a socket, which can be restarted after a signal unless the socket has a timeout.
    pub fn on_socket(timeout_micros: Option<u64>) -> Self {
        let mut wait = Self::new(Instant::now(), timeout_micros.map(Duration::from_micros));
        wait.is_restartable = timeout_micros.is_none();
        wait
    }

    /// When the clock was last read.
    #[inline]
    pub fn now(&self) -> Instant {
        self.spin.now
    }

    /// Reads the clock, after time has passed elsewhere.
    #[inline]
    pub fn update_clock(&mut self) {
        self.spin.now = Instant::now();
    }

    /// Whether the deadline had come by [`Self::now`].
    #[inline]
    pub fn has_expired(&self) -> bool {
        self.deadline.is_some_and(|deadline| self.now() >= deadline)
    }

    /// Ends the call if a signal or a cancellation asks for that.
    pub fn check(&self) -> Result<(), C::Stop> {
        C::check(self.is_restartable)
    }

    /// Like [`Self::check`], and fails with `AGAIN` if the deadline has come.
    pub(crate) fn check_time(&self) -> Result<(), C::Stop> {
        self.check()?;
        if self.has_expired() { Err(Errno::AGAIN.into()) } else { Ok(()) }
    }

    /// How long it had lasted by [`Self::now`].
    pub fn waited(&self) -> Duration {
        self.spin.waited()
    }

    /// The longest sleep. That of a thread which nobody can wake is short, but grows with the wait, as there may be
    /// hundreds of such threads.
    pub fn tick(&self, can_be_woken: bool) -> Duration {
        if can_be_woken { TICK } else { (self.spin.waited() / 8).clamp(UNWATCHED_TICK, 50 * UNWATCHED_TICK) }
    }

    /// Lets a moment pass. It is false once spinning is over.
    #[inline]
    pub fn spin(&mut self, session: &Session) -> bool {
        !(self.has_expired() || C::is_interrupted() || session.is_sandboxed() || self.is_round_over())
            && self.spinner.spin_once(&mut self.spin, Some(session.handoff()))
    }

    #[inline]
    fn is_round_over(&mut self) -> bool {
        WaitPolicy::current() == WaitPolicy::Poll
            && self.spin.now - *self.polling_since.get_or_insert(self.spin.now) >= POLLING_TICK
    }

    /// Whether a spin should poll the kernel's descriptors now.
    #[inline]
    pub fn kernel_is_due(&mut self) -> bool {
        let is_due = self.spin.spent() >= self.kernel_due;
        if is_due {
            self.kernel_due = self.spin.spent() + SPINNING_KERNEL_GAP;
        }
        is_due
    }

    /// Runs a call that sleeps for the time that it is given, which is `most` or what is left before the deadline.
    pub fn sleep<T>(&mut self, most: Duration, call: impl FnOnce(Duration) -> T) -> T {
        let most = if self.polling_since.take().is_some() { Duration::ZERO } else { most };
        let result = call(self.deadline.map_or(most, |deadline| (deadline - self.now()).min(most)));
        self.update_clock();
        result
    }

    /// Sleeps with nothing to wake the thread but an interruption.
    pub fn pause(&mut self, most: Duration) {
        self.sleep_on_futex(&AtomicU32::new(0), 0, most);
    }

    pub(crate) fn sleep_on_futex(&mut self, word: &AtomicU32, value: u32, most: Duration) {
        self.sleep(most, |length| {
            // With no time left the kernel would still sleep, for the thread's timer slack.
            if !length.is_zero() {
                C::futex_wait(word, value, length);
            }
        });
    }

    /// Waits until one connection is `ready`. The error is `AGAIN` if the deadline comes first. A call in a bulk
    /// transfer does not spin, and gives how many bytes are worth its first wake-up.
    pub fn until(
        &mut self,
        connection: &Connection,
        wait_queue: &WaitQueue,
        mut bulk_threshold: Option<u32>,
        ready: impl Fn() -> bool,
    ) -> Result<(), C::Stop> {
        while !ready() {
            if bulk_threshold.is_none() && self.spin(connection.session()) {
                continue;
            }
            self.check_time()?;
            // Each wake-up takes the CPU from the service, and in bulk there would be one for every burst.
            let threshold = bulk_threshold.as_mut().map_or(0, std::mem::take);
            let (word, value) = wait_queue.announce_wake_threshold(threshold);
            if connection.session().check_alive() && !ready() {
                let most = if threshold == 0 { TICK } else { REST_OF_MESSAGE };
                self.sleep_on_futex(word, value, most);
            }
        }
        Ok(())
    }

    /// Starts afresh after progress, keeping the deadline.
    pub(crate) fn renew(&mut self) {
        self.spinner.finish(self.spin, self.spin.now);
        self.spin = Spin::new(Instant::now());
        self.kernel_due = SPINNING_KERNEL_GAP;
    }
}

impl<C: Caller> Drop for Wait<C> {
    fn drop(&mut self) {
        self.spinner.finish(self.spin, self.spin.now);
        C::with_pacing(|pacing| {
            pacing.set_spinner(self.spinner);
            pacing.end_batch();
        });
    }
}
