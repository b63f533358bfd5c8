//! The loop that every thread runs: poll while there is work, spin a little when there is none, and then sleep.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use tasio_dataplane::{LoadSample, Meter};
use tasio_nic::{BURST, Queue};
use tasio_spin::{Spin, Spinner};

use crate::capture::Tap;
use crate::channel::ThreadWaker;
use crate::event_source::EventSource;
use crate::waiters::Waiters;

/// How often the descriptors are polled while a thread is busy, and while it spins.
const BUSY_POLL: Duration = Duration::from_micros(100);
const IDLE_POLL: Duration = Duration::from_micros(15);

/// Room for the events of one `epoll_wait`.
pub(crate) const NO_EVENTS: [MaybeUninit<epoll::Event>; 64] = [MaybeUninit::uninit(); 64];

/// The protocol's clock at `now`, given when it was zero.
#[inline]
pub(crate) fn protocol_time(started: Instant, now: Instant) -> tasio_fastpath::Instant {
    tasio_fastpath::Instant::default() + (now - started)
}

/// What one thread sleeps on, its clock, and the record of its load.
pub(crate) struct WorkerIo {
    pub(crate) tap: Tap,
    /// The means by which other threads end this one's sleep.
    pub(crate) waker: Arc<ThreadWaker>,
    pub(crate) epoll: OwnedFd,
    /// It is missing if nothing depends on the thread's load.
    pub(crate) meter: Option<Meter>,
    /// The zero of the protocol's clock.
    pub(crate) started: Instant,
    pub(crate) now: Instant,
    /// When the descriptors were last polled.
    polled_at: Instant,
}

impl WorkerIo {
    pub(crate) fn new(tap: Tap, started: Instant, meter: Option<Meter>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let waker = ThreadWaker::new()?;
        let io = Self { tap, waker, epoll, meter, started, now: started, polled_at: started };
        io.watch_edges(&*io.waker, EventSource::Waker)?;
        Ok(io)
    }

    /// Reports `fd` for as long as it is readable.
    pub(crate) fn watch(&self, fd: impl AsFd, source: EventSource) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, source.into(), epoll::EventFlags::IN)?)
    }

    /// Reports each write to an eventfd, which therefore need never be read.
    pub(crate) fn watch_edges(&self, fd: impl AsFd, source: EventSource) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, source.into(), epoll::EventFlags::IN | epoll::EventFlags::ET)?)
    }

    /// Reports a queue's descriptors.
    pub(crate) fn watch_queue(&self, queue: &dyn Queue, source: EventSource) -> io::Result<()> {
        queue.descriptors().into_iter().try_for_each(|fd| self.watch(fd, source))
    }

    pub(crate) fn wait<'a>(
        &self,
        room: &'a mut [MaybeUninit<epoll::Event>; 64],
        timeout: Option<Duration>,
    ) -> &'a [epoll::Event] {
        let timeout = timeout.and_then(|time| Timespec::try_from(time).ok());
        epoll::wait(&self.epoll, room, timeout.as_ref()).map_or(&[], |(ready, _)| ready)
    }

    #[inline]
    pub(crate) fn protocol_time(&self) -> tasio_fastpath::Instant {
        protocol_time(self.started, self.now)
    }

    /// Notes the most frames that this pass has taken from one queue.
    #[inline]
    pub(crate) fn note_burst(&mut self, frames: usize) {
        if let Some(meter) = &mut self.meter {
            meter.note_backlog(frames >= BURST, protocol_time(self.started, self.now));
        }
    }

    /// Notes that the pass which began when the clock last moved had work until `now`.
    #[inline]
    fn note_work(&mut self, now: Instant) {
        if let Some(meter) = &mut self.meter {
            meter.note_work(now - self.now, protocol_time(self.started, self.now));
        }
    }

    /// The thread's load, if a tick has ended.
    #[inline]
    pub(crate) fn poll_load(&mut self) -> Option<LoadSample> {
        self.meter.as_mut()?.poll_sample(protocol_time(self.started, self.now))
    }
}

/// A thread of the service.
pub(crate) trait Worker {
    fn io(&mut self) -> &mut WorkerIo;

    fn waiters(&mut self) -> &mut Waiters;

    fn must_stop(&self) -> bool;

    /// One pass over everything that is polled. Returns true if there was work.
    fn pass(&mut self) -> bool;

    /// Does what is due, now that the clock has moved.
    fn handle_time(&mut self, now: tasio_fastpath::Instant);

    /// When that next has something to do.
    fn poll_deadline(&self) -> Option<tasio_fastpath::Instant>;

    /// Handles the descriptors that are ready, and any periodic work.
    fn handle_events(&mut self, events: &[epoll::Event]);

    /// Prepares for a sleep of up to `timeout`, which it may shorten. Returns false if there is work after all.
    fn announce_sleep(&mut self, timeout: &mut Option<Duration>) -> bool;

    /// Undoes as much of that as was done.
    fn cancel_sleep(&mut self);

    /// Lets a client that waits for this CPU have it for a while. Returns true if one did.
    fn lend_cpu(&mut self) -> bool;

    /// Whether the thread follows the wait policy. If not, it never spins.
    fn may_spin(&self) -> bool {
        true
    }

    /// Sleeps, once spinning has found no work.
    fn idle(&mut self) {
        self.sleep(None);
    }

    fn run_until_stopped(&mut self) {
        let mut spinner = Spinner::default();
        let mut wait = None::<Spin>;
        while !self.must_stop() {
            let began = self.io().now;
            if self.pass() {
                if let Some(spin) = wait.take() {
                    spinner.finish(spin, began);
                }
                let now = Instant::now();
                self.io().note_work(now);
                self.advance_clock(now);
                self.poll_events_if_due(BUSY_POLL);
                if std::mem::take(&mut self.waiters().has_notified) {
                    spinner.expect_to_share_cpu();
                }
                continue;
            }
            let spin = wait.get_or_insert(Spin::new(began));
            if !(self.may_spin() && spinner.spin_once(spin, None)) {
                if self.lend_cpu() {
                    self.advance_clock(Instant::now());
                    self.poll_events_if_due(BUSY_POLL);
                } else {
                    self.idle();
                }
                self.waiters().unserved = 0;
                spin.now = self.io().now;
                continue;
            }
            if spinner.yielded_in_vain(spin) && self.lend_cpu() {
                spinner.finish(*spin, spin.now);
                spinner.expect_to_share_cpu();
                *spin = Spin::new(Instant::now());
            }
            if spinner.shares_cpu() {
                self.waiters().unserved = 0;
            }
            self.advance_clock(spin.now);
            self.poll_events_if_due(IDLE_POLL);
        }
    }

    #[inline]
    fn advance_clock(&mut self, now: Instant) {
        self.io().now = now;
        let now = self.io().protocol_time();
        self.handle_time(now);
    }

    #[inline]
    fn poll_events_if_due(&mut self, gap: Duration) {
        let io = self.io();
        if io.now - io.polled_at >= gap {
            io.polled_at = io.now;
            let mut room = NO_EVENTS;
            let ready = io.wait(&mut room, Some(Duration::ZERO));
            self.handle_events(ready);
        }
    }

    fn sleep(&mut self, at_most: Option<Duration>) {
        let tick_end = self.io().meter.as_ref().and_then(Meter::deadline);
        let deadline = self.poll_deadline().into_iter().chain(tick_end).min();
        let mut timeout =
            deadline.map(|deadline| deadline - self.io().protocol_time()).into_iter().chain(at_most).min();
        self.io().waker.sleeper.announce();
        let mut room = NO_EVENTS;
        let ready = self.announce_sleep(&mut timeout).then(|| self.io().wait(&mut room, timeout));
        self.io().waker.sleeper.cancel();
        self.cancel_sleep();
        self.advance_clock(Instant::now());
        let Some(ready) = ready else { return self.poll_events_if_due(IDLE_POLL) };
        self.io().polled_at = self.io().now;
        self.handle_events(ready);
    }
}
