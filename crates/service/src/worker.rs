//! The loop that every thread runs: poll while there is work, spin a little when there is none, and then sleep.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use tasio_dataplane::{Core, CoreDriver, MessageBatch};
use tasio_fastpath::Medium;
use tasio_nic::Device;
use tasio_queues::capture::FrameDirection;
use tasio_spin::{Spin, Spinner};

use crate::capture::Tap;
use crate::channel::{Channel, ThreadWaker};
use crate::event_source::EventSource;
use crate::waiters::Waiters;

/// Room for the events of one `epoll_wait`.
pub(crate) const NO_EVENTS: [MaybeUninit<epoll::Event>; 64] = [MaybeUninit::uninit(); 64];

/// The protocol's clock at `now`, given when it was zero.
#[inline]
pub(crate) fn protocol_time(started: Instant, now: Instant) -> tasio_fastpath::Instant {
    tasio_fastpath::Instant::default() + (now - started)
}

/// The channels to and from another core's thread.
pub(crate) struct PeerChannels {
    pub(crate) core: usize,
    pub(crate) incoming: Arc<Channel<MessageBatch>>,
    pub(crate) outgoing: Arc<Channel<MessageBatch>>,
}

/// What one thread reads, writes and sleeps on, and its clock.
pub(crate) struct WorkerIo {
    /// The device, or this thread's queue of it.
    pub(crate) device: Option<Box<dyn Device>>,
    /// Whether all threads' frames leave by this thread's queue, where none can overtake another.
    pub(crate) is_only_queue: bool,
    pub(crate) tap: Tap,
    /// The first thread has a peer for each other thread, and they each have it alone.
    pub(crate) peers: Vec<PeerChannels>,
    waker: Option<Arc<ThreadWaker>>,
    pub(crate) epoll: OwnedFd,
    /// The zero of the protocol's clock.
    pub(crate) started: Instant,
    pub(crate) now: Instant,
    /// When the descriptors were last polled.
    polled_at: Instant,
}

impl WorkerIo {
    pub(crate) fn new(device: Option<Box<dyn Device>>, tap: Tap, started: Instant) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for fd in device.iter().flat_map(|device| device.descriptors()) {
            epoll::add(&epoll, fd, EventSource::Device.into(), epoll::EventFlags::IN)?;
        }
        Ok(Self {
            device,
            is_only_queue: false,
            tap,
            peers: Vec::new(),
            waker: None,
            epoll,
            started,
            now: started,
            polled_at: started,
        })
    }

    /// Reports `fd` for as long as it is readable.
    pub(crate) fn watch(&self, fd: impl AsFd, source: EventSource) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, source.into(), epoll::EventFlags::IN)?)
    }

    /// Reports each write to an eventfd, which therefore need never be read.
    pub(crate) fn watch_edges(&self, fd: impl AsFd, source: EventSource) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, source.into(), epoll::EventFlags::IN | epoll::EventFlags::ET)?)
    }

    /// Makes the means by which other threads end this one's sleep.
    pub(crate) fn make_waker(&mut self) -> io::Result<Arc<ThreadWaker>> {
        let waker = ThreadWaker::new()?;
        self.watch_edges(&*waker, EventSource::Waker)?;
        Ok(self.waker.insert(waker).clone())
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
    fn protocol_time(&self) -> tasio_fastpath::Instant {
        protocol_time(self.started, self.now)
    }

    #[inline]
    fn take_messages(&self, driver: &mut impl CoreDriver) -> bool {
        let mut had_any = false;
        for peer in &self.peers {
            had_any |= peer.incoming.receive_all(|batch| driver.handle_messages(peer.core, batch));
        }
        had_any
    }

    /// Takes a burst of frames from the device, and returns their number.
    #[inline]
    fn receive(&mut self, driver: &mut impl CoreDriver) -> usize {
        let Some(device) = &mut self.device else { return 0 };
        device.receive(&mut |frames| {
            self.tap.note(frames, FrameDirection::In);
            driver.handle_frames(frames, Medium::Wire);
        })
    }

    /// Gives the device a burst of the core's frames, without flushing it. Returns true if there were any.
    #[inline]
    pub(crate) fn send(&mut self, driver: &mut impl CoreDriver) -> bool {
        let device = self.device.as_deref_mut().filter(|_| driver.core().wants_to_transmit(Medium::Wire));
        let Some(device) = device else { return false };
        if self.tap.is_on() {
            return driver.poll_transmit(Medium::Wire, &mut self.tap.before(device)) != 0;
        }
        driver.poll_transmit(Medium::Wire, device) != 0
    }

    #[inline]
    pub(crate) fn flush(&mut self) {
        if let Some(device) = &mut self.device {
            device.flush();
        }
    }

    /// Ends a pass that took `received` frames, and sends the other threads their messages. Returns true if any went.
    #[inline]
    fn send_messages(&mut self, driver: &mut impl CoreDriver, received: Option<usize>) -> bool {
        if self.peers.is_empty() {
            return false;
        }
        let capacity = self.device.as_ref().map_or(0, |device| device.receive_capacity());
        let own_queue = self.device.as_mut().filter(|_| !self.is_only_queue);
        driver.handle_queue(received, capacity, || own_queue.is_none_or(|queue| queue.has_drained()));
        let (core, _) = driver.parts();
        let mut sent = false;
        for peer in &self.peers {
            sent |= core.has_messages(peer.core)
                && peer.outgoing.send_with(|batch| _ = core.poll_messages(peer.core, batch));
        }
        sent
    }

    /// Asks the other threads to wake this one. Returns false if messages can be exchanged already.
    fn announce_sleep(&self, core: &Core) -> bool {
        if let Some(waker) = &self.waker {
            waker.sleeper.announce();
        }
        let has_work = |peer: &PeerChannels| {
            !peer.incoming.is_empty() || core.has_messages(peer.core) && peer.outgoing.has_room()
        };
        !self.peers.iter().any(has_work) && !core.router.wants_to_steer()
    }
}

/// A thread that runs a core. The methods with empty defaults are where the first thread adds its control work.
/// Each step of a pass returns true if it had work.
pub(crate) trait Worker {
    type Driver: CoreDriver;

    /// How often the descriptors are polled while the thread is busy, and while it spins.
    const BUSY_POLL: Duration;
    const IDLE_POLL: Duration;

    fn parts(&mut self) -> (&mut WorkerIo, &mut Self::Driver);

    fn waiters(&mut self) -> &mut Waiters;

    fn must_stop(&self) -> bool;

    /// Handles the descriptors that are ready, and any periodic work.
    fn handle_events(&mut self, events: &[epoll::Event]);

    /// Prepares for a sleep of up to `timeout`, which it may shorten. Returns false if there is work after all.
    fn announce_sleep(&mut self, timeout: &mut Option<Duration>) -> bool;

    fn cancel_sleep(&mut self) {}

    /// Does what the other threads' messages call for, before any frame is taken or message sent.
    fn follow_messages(&mut self) {}

    fn poll_clients(&mut self) -> bool {
        false
    }

    fn loop_back(&mut self) -> bool {
        false
    }

    /// Lets a client that waits for this CPU have it for a while. Returns true if one did.
    fn lend_cpu(&self) -> bool {
        false
    }

    #[inline]
    fn transmit(&mut self) -> bool {
        let (io, driver) = self.parts();
        let sent = io.send(driver);
        io.flush();
        sent
    }

    /// Wakes the clients that the pass has notified.
    #[inline]
    fn finish_pass(&mut self) -> bool {
        self.waiters().ring();
        false
    }

    /// Sleeps, once spinning has found no work.
    fn idle(&mut self) {
        self.sleep(None);
    }

    fn run_until_stopped(&mut self) {
        let mut spinner = Spinner::default();
        let mut wait = None::<Spin>;
        while !self.must_stop() {
            let began = self.parts().0.now;
            if self.pass() {
                if let Some(spin) = wait.take() {
                    spinner.finish(spin, began);
                }
                let now = Instant::now();
                self.parts().1.parts().0.handle_work(now - began);
                self.advance_clock(now);
                self.poll_events_if_due(Self::BUSY_POLL);
                if std::mem::take(&mut self.waiters().has_notified) {
                    spinner.expect_to_share_cpu();
                }
                continue;
            }
            let spin = wait.get_or_insert(Spin::new(began));
            if !spinner.spin_once(spin, None) {
                if self.lend_cpu() {
                    self.advance_clock(Instant::now());
                    self.poll_events_if_due(Self::BUSY_POLL);
                } else {
                    self.idle();
                }
                self.waiters().unserved = 0;
                spin.now = self.parts().0.now;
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
            self.poll_events_if_due(Self::IDLE_POLL);
        }
    }

    /// One pass over everything that is polled.
    #[inline]
    fn pass(&mut self) -> bool {
        let (io, driver) = self.parts();
        io.tap.refresh();
        let mut worked = io.take_messages(driver);
        self.follow_messages();
        let mut received = None;
        if !self.parts().1.core().is_congested() {
            worked |= self.poll_clients();
            let (io, driver) = self.parts();
            received = Some(io.receive(driver));
        }
        worked |= received.is_some_and(|count| count != 0);
        worked |= self.loop_back();
        worked |= self.transmit();
        let (io, driver) = self.parts();
        // If a core's report of its load counted as work, there would always be more load to report.
        worked |= io.send_messages(driver, received) && Self::Driver::IS_SLOW_PATH;
        worked |= self.finish_pass();
        worked
    }

    #[inline]
    fn advance_clock(&mut self, now: Instant) {
        let (io, driver) = self.parts();
        io.now = now;
        driver.handle_time(io.protocol_time());
    }

    #[inline]
    fn poll_events_if_due(&mut self, gap: Duration) {
        let (io, _) = self.parts();
        if io.now - io.polled_at >= gap {
            io.polled_at = io.now;
            let mut room = NO_EVENTS;
            let ready = io.wait(&mut room, Some(Duration::ZERO));
            self.handle_events(ready);
        }
    }

    fn sleep(&mut self, at_most: Option<Duration>) {
        let (io, driver) = self.parts();
        let due = driver.poll_deadline().map(|deadline| deadline - io.protocol_time());
        let mut timeout = due.into_iter().chain(at_most).min();
        let is_idle = io.announce_sleep(driver.core()) && self.announce_sleep(&mut timeout);
        let (io, driver) = self.parts();
        let mut room = NO_EVENTS;
        let mut ready: &[epoll::Event] = &[];
        if is_idle && io.device.as_mut().is_none_or(|device| device.prepare_to_sleep()) {
            ready = io.wait(&mut room, timeout);
            if let Some(device) = &mut io.device {
                device.woke();
            }
        } else if driver.core().is_congested() {
            // The work that waits must go to a thread that may need this CPU.
            std::thread::yield_now();
        }
        if let Some(waker) = &io.waker {
            waker.sleeper.cancel();
        }
        self.cancel_sleep();
        let now = Instant::now();
        self.parts().0.polled_at = now;
        self.advance_clock(now);
        self.handle_events(ready);
    }
}
