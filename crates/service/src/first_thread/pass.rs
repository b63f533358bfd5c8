//! What the first thread does in the worker loop: the workers' news, the clients, its own flows and its descriptors.

use std::time::Duration;

use rustix::event::epoll;
use tasio_dataplane::CoreDriver;
use tasio_fastpath::Medium;
use tasio_queues::ClientId;
use tasio_queues::capture::FrameDirection;
use tasio_spin::WaitPolicy;

use super::directives::DRAIN_POLL;
use super::syn_rules::SYN_RULES_GAP;
use super::{LOOPBACK_BURST, Service};
use crate::client::ClientQueues;
use crate::event_source::EventSource;
use crate::takeover::Takeovers;
use crate::waiters::Waiters;
use crate::worker::{NO_EVENTS, Worker, WorkerIo};

/// A handshake or a close takes three trips over the loopback.
const SETTLING_TRIPS: usize = 4;

/// How often the counters are checked for something to warn of.
const REVIEW: Duration = Duration::from_secs(1);

/// How often a service on demand that has no client checks for leases.
const LEASE_GAP: Duration = Duration::from_secs(1);

impl Worker for Service {
    fn io(&mut self) -> &mut WorkerIo {
        &mut self.io
    }

    fn waiters(&mut self) -> &mut Waiters {
        &mut self.paths.env.host.waiters
    }

    fn must_stop(&self) -> bool {
        self.stopping
    }

    #[inline]
    fn pass(&mut self) -> bool {
        self.io.tap.refresh();
        let mut worked = self.take_news();
        worked |= self.take_all_work();
        worked |= self.receive();
        worked |= self.loop_back();
        worked |= self.transmit();
        worked |= self.finish_pass();
        worked
    }

    #[inline]
    fn handle_time(&mut self, now: tasio_fastpath::Instant) {
        self.paths.handle_time(now);
        if let Some(sample) = self.io.poll_load() {
            self.paths.handle_load(0, sample);
        }
    }

    fn poll_deadline(&self) -> Option<tasio_fastpath::Instant> {
        self.paths.poll_deadline()
    }

    /// It does so only while one user is attached, since the sleep could delay another.
    fn lend_cpu(&mut self) -> bool {
        let has_work = self.waiters().is_worth_lending();
        !self.users.are_several()
            && self.polled_queues().any(|queues| queues.context.handoff.lend_cpu(has_work))
    }

    /// If it never slept, it would take half of some worker's CPU.
    fn may_spin(&self) -> bool {
        self.threads.is_none() || WaitPolicy::current() != WaitPolicy::Poll
    }

    fn idle(&mut self) {
        let is_unused = self.clients.is_empty() && self.paths.inventory().sockets == 0;
        let linger = self.linger.filter(|_| is_unused);
        let left = linger.map(|linger| linger.saturating_sub(self.io.now - self.used_at));
        self.sleep(left.map(|left| left.min(LEASE_GAP)));
        if !is_unused || !self.clients.is_empty() || linger.is_some() && self.control_listener.is_leased() {
            self.used_at = self.io.now;
        } else {
            self.stopping |= left == Some(Duration::ZERO);
        }
    }

    fn announce_sleep(&mut self, timeout: &mut Option<Duration>) -> bool {
        let review = self.reviewed.and(self.config.device.as_ref()).map(|_| REVIEW);
        let routed =
            self.routed.as_ref().and_then(|routed| routed.deadline()).map(|deadline| deadline - self.io.now);
        let takeovers = self
            .takeovers
            .as_ref()
            .and_then(|it| it.deadline(self.io.now))
            .map(|deadline| deadline - self.io.now);
        let syn_rules = self.syn_rules_at.map(|_| SYN_RULES_GAP);
        let limits = [
            *timeout,
            review,
            routed,
            takeovers,
            syn_rules,
            self.drain.map(|_| DRAIN_POLL),
            self.captures.max_sleep(),
        ];
        *timeout = limits.into_iter().flatten().min();
        !self.threads.as_ref().is_some_and(|threads| threads.have_work(self.paths.core()))
            && !self.paths.has_for_kernel()
            && self.polled_queues().all(ClientQueues::announce_sleep)
            && self.device.as_mut().is_none_or(|device| device.prepare_to_sleep())
    }

    fn cancel_sleep(&mut self) {
        self.polled_queues().for_each(|queues| queues.context.sleeper().cancel());
        if let Some(device) = &mut self.device {
            device.woke();
        }
    }

    fn handle_events(&mut self, events: &[epoll::Event]) {
        for event in events {
            match EventSource::from(event.data) {
                EventSource::Directives => self.take_directives(),
                EventSource::ControlListener => self.accept_clients(),
                EventSource::Netlink => self.handle_netlink(),
                EventSource::Firewall => self.handle_firewall(),
                EventSource::Device => self.handle_device(),
                EventSource::Waker | EventSource::Queue(_) => {}
                EventSource::Control(client) => self.handle_request(client),
                EventSource::Wake(client) => self.start_polling(client),
            }
        }
        self.stop_polling_quiet();
        self.follow_allotment();
        self.follow_drain();
        self.end_routed_splices();
        self.with_takeovers(Takeovers::handle_time);
        if self.syn_rules_at.is_some_and(|then| self.io.now - then >= SYN_RULES_GAP) {
            self.update_syn_rules();
        }
        if self.reviewed.is_some_and(|then| self.io.now - then >= REVIEW) {
            let warning = self.warning().inspect(|warning| tracing::warn!("{warning}"));
            self.reviewed = warning.is_none().then_some(self.io.now);
        }
    }
}

/// The steps of a pass. Each returns true if it had work.
impl Service {
    #[inline]
    fn take_news(&mut self) -> bool {
        let Some(threads) = &mut self.threads else { return false };
        let had_any = threads.take_news(&mut self.paths);
        self.stopping |= threads.has_failed;
        // The kernel tells of the carrier of an interface that the device shares.
        if let Some(carrier) = threads.new_carrier.take().filter(|_| self.device.is_none()) {
            self.handle_carrier(carrier);
        }
        self.send_answers();
        had_any
    }

    #[inline]
    fn receive(&mut self) -> bool {
        let Some(device) = &mut self.device else { return false };
        let count = device.receive(&mut |frames| {
            self.io.tap.note(frames, FrameDirection::In);
            self.paths.handle_frames(frames, Medium::Wire);
        });
        self.io.note_burst(count);
        count != 0
    }

    #[inline]
    fn loop_back(&mut self) -> bool {
        if !self.paths.core().wants_to_transmit(Medium::Loopback) {
            return false;
        }
        self.paths.poll_transmit(Medium::Loopback, &mut self.loopback);
        let mut frames = [[].as_slice(); LOOPBACK_BURST];
        let count = frames.iter_mut().zip(self.loopback.iter()).map(|(slot, frame)| *slot = frame).count();
        self.io.tap.note(&frames[..count], FrameDirection::Loopback);
        self.paths.handle_frames(&frames[..count], Medium::Loopback);
        self.loopback.clear();
        true
    }

    /// Sends a burst of frames, or the shards their messages.
    #[inline]
    pub(super) fn transmit(&mut self) -> bool {
        if let Some(threads) = &self.threads {
            return threads.send_messages(&mut self.paths.env.core);
        }
        let device = self.device.as_deref_mut().filter(|_| self.paths.core().wants_to_transmit(Medium::Wire));
        let sent = device.map_or(0, |device| {
            self.io.tap.send(device, |sink| self.paths.poll_transmit(Medium::Wire, sink))
        });
        self.flush();
        sent != 0
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        if let Some(device) = &mut self.device {
            device.flush();
        }
    }

    /// Does what the pass has left to be done, and wakes the clients that it has notified.
    #[inline]
    fn finish_pass(&mut self) -> bool {
        let has_evictions = !self.paths.env.host.to_evict.is_empty();
        while let Some((client, reason)) = self.paths.env.host.to_evict.pop() {
            self.evict(client, reason);
        }
        let has_news = self.paths.has_for_kernel();
        if has_news {
            self.with_takeovers(|_, _| ());
        }
        self.waiters().ring();
        if self.io.tap.is_on() {
            self.captures.deliver(&self.paths);
        }
        has_evictions || has_news
    }

    /// Lets what a request has started take effect on this host.
    pub(super) fn settle(&mut self) {
        (0..SETTLING_TRIPS).all(|_| self.loop_back());
        self.transmit();
        self.waiters().ring();
    }

    /// Removes the clients that have died. The one that is `asking` may know of a death already, and must find
    /// the dead process's sockets closed.
    pub(super) fn reap_clients(&mut self, asking: ClientId) {
        let mut room = NO_EVENTS;
        for event in self.io.wait(&mut room, Some(Duration::ZERO)) {
            let hung_up = { event.flags }.contains(epoll::EventFlags::HUP);
            match EventSource::from(event.data) {
                EventSource::Control(client) if hung_up && client != asking => {
                    self.unless_resting(client, Self::reap)
                }
                // An edge is not reported twice.
                EventSource::Wake(client) => self.start_polling(client),
                EventSource::Directives => self.take_directives(),
                _ => {}
            }
        }
    }
}
