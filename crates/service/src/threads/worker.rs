//! A fast-path thread beyond the first: poll while there is work, and sleep when there is none.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use tasio_nic::Device;
use tasio_queues::capture::FrameDirection;
use tasio_slowpath::Core;
use tasio_spin::{Spin, Spinner};

use super::Mailbox;
use crate::capture::Tap;
use crate::machine::Wire;
use crate::waiters::Waiters;

/// How often a thread that does not sleep looks at its queue's descriptors and counters.
const LOOK: Duration = Duration::from_millis(5);

/// What an event stands for.
const ALARM: u64 = 0;
const QUEUE: u64 = 1;

pub(super) struct Worker {
    core: Core,
    queue: Box<dyn Device>,
    waiters: Waiters,
    tap: Tap,
    mailbox: Arc<Mailbox>,
    epoll: OwnedFd,
    started: Instant,
    now: Instant,
    looked: Instant,
}

impl Worker {
    /// `started` is the zero of the protocol's clock.
    pub(super) fn new(
        core: Core,
        queue: Box<dyn Device>,
        waiters: Waiters,
        tap: Tap,
        mailbox: Arc<Mailbox>,
        started: Instant,
    ) -> io::Result<Self> {
        let (epoll, readable) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, epoll::EventFlags::IN);
        epoll::add(
            &epoll,
            &*mailbox.alarm,
            epoll::EventData::new_u64(ALARM),
            readable | epoll::EventFlags::ET,
        )?;
        for fd in queue.descriptors() {
            epoll::add(&epoll, fd, epoll::EventData::new_u64(QUEUE), readable)?;
        }
        Ok(Self { core, queue, waiters, tap, mailbox, epoll, started, now: started, looked: started })
    }

    pub(super) fn run(mut self) {
        let (mut spinner, mut wait) = (Spinner::default(), None::<Spin>);
        self.advance_clock(Instant::now());
        while !self.mailbox.must_stop.load(Ordering::Acquire) {
            if self.turn() {
                wait.take().into_iter().for_each(|spin| spinner.finish(spin, self.now));
                let now = Instant::now();
                self.core.handle_work(now - self.now);
                self.advance_clock(now);
                if std::mem::take(&mut self.waiters.roused) {
                    spinner.expect_company();
                }
                continue;
            }
            let spin = wait.get_or_insert(Spin::new(self.now));
            if !spinner.turn(spin, None) {
                self.sleep();
                spin.now = Instant::now();
            }
            self.advance_clock(spin.now);
        }
        while self.transmit() {}
    }

    #[inline]
    fn advance_clock(&mut self, now: Instant) {
        self.now = now;
        self.core.handle_time(self.protocol_time(), &mut self.waiters);
        if now - self.looked >= LOOK {
            self.looked = now;
            self.wait(Some(Duration::ZERO));
            self.waiters.forget();
            self.mailbox
                .counters
                .try_lock()
                .into_iter()
                .for_each(|mut counters| *counters = self.queue.counters());
        }
    }

    fn protocol_time(&self) -> tasio_fastpath::Instant {
        tasio_fastpath::Instant::default() + (self.now - self.started)
    }

    /// Says whether there was work.
    #[inline]
    fn turn(&mut self) -> bool {
        let Self { core, queue, waiters, tap, mailbox, .. } = self;
        tap.refresh();
        let mut worked = mailbox.to_core.receive_all(|parcel| core.handle_mail(parcel, waiters));
        let received = (!core.is_congested()).then(|| {
            queue.receive(&mut |frames| {
                tap.note(frames, FrameDirection::In);
                core.handle_frames(frames, waiters);
            })
        });
        worked |= self.transmit() | received.is_some_and(|count| count != 0);
        self.core.handle_queue(received, self.queue.receive_capacity(), || self.queue.has_drained());
        if self.core.has_mail() {
            self.mailbox.from_core.send_with(|parcel| _ = self.core.poll_mail(parcel));
        }
        self.waiters.ring();
        worked
    }

    #[inline]
    fn transmit(&mut self) -> bool {
        let sent = self.core.wants_to_transmit()
            && 0 != if self.tap.is_on() {
                self.core.poll_transmit(&mut self.tap.before(&mut *self.queue), &mut self.waiters)
            } else {
                self.core.poll_transmit(&mut Wire(&mut *self.queue), &mut self.waiters)
            };
        self.queue.flush();
        sent
    }

    fn sleep(&mut self) {
        let timeout = self.core.poll_deadline().map(|deadline| deadline - self.protocol_time());
        if timeout.is_none_or(|timeout| timeout > 2 * LOOK) {
            self.waiters.forget();
        }
        self.mailbox.alarm.sleeper.announce();
        let has_work = self.mailbox.must_stop.load(Ordering::Acquire)
            || !self.mailbox.to_core.is_empty()
            || self.core.has_mail() && self.mailbox.from_core.has_room()
            || self.core.wants_to_transmit() && self.queue.next_frame().is_some();
        if !has_work && self.queue.prepare_to_sleep() {
            self.wait(timeout);
            self.queue.woke();
        } else if !has_work && self.core.is_congested() {
            // The frames must wait for a thread that may need this CPU.
            std::thread::yield_now();
        }
        self.mailbox.alarm.sleeper.cancel();
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        let (mut events, timeout) =
            ([MaybeUninit::uninit(); 8], timeout.and_then(|time| Timespec::try_from(time).ok()));
        let ready = epoll::wait(&self.epoll, &mut events, timeout.as_ref());
        if ready.is_ok_and(|(ready, _)| ready.iter().any(|event| { event.data }.u64() == QUEUE)) {
            self.queue.handle_readable();
        }
    }
}
