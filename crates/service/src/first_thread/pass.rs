//! What the first thread adds to the worker loop: the clients, the loopback, the relayed frames and its descriptors.

use std::time::Duration;

use rustix::event::epoll;
use tasio_dataplane::CoreDriver;
use tasio_fastpath::Medium;
use tasio_queues::ClientId;
use tasio_queues::capture::FrameDirection;
use tasio_slowpath::SlowPath;

use super::directives::DRAIN_POLL;
use super::syn_rules::SYN_RULES_GAP;
use super::{LOOPBACK_BURST, Service};
use crate::client::ClientQueues;
use crate::event_source::EventSource;
use crate::machine::Machine;
use crate::takeover::Takeovers;
use crate::waiters::Waiters;
use crate::worker::{NO_EVENTS, Worker, WorkerIo};

/// A handshake or a close takes three trips over the loopback.
const SETTLING_TRIPS: usize = 4;

/// How often the counters are checked for something to warn of.
const REVIEW: Duration = Duration::from_secs(1);

/// How often a service on demand that has no client checks for leases.
const LEASE_GAP: Duration = Duration::from_secs(1);

/// Sleeping to lend the CPU, and being woken, cost about as much as a program spends on this many sockets.
const MIN_MARKS_TO_LEND: u32 = 8;

impl Worker for Service {
    type Driver = SlowPath<Machine>;

    const BUSY_POLL: Duration = Duration::from_micros(100);
    const IDLE_POLL: Duration = Duration::from_micros(15);

    fn parts(&mut self) -> (&mut WorkerIo, &mut Self::Driver) {
        (&mut self.io, &mut self.paths)
    }

    fn waiters(&mut self) -> &mut Waiters {
        &mut self.paths.env.host.waiters
    }

    fn must_stop(&self) -> bool {
        self.stopping
    }

    #[inline]
    fn follow_messages(&mut self) {
        if self.io.peers.is_empty() {
            return;
        }
        if let Some(table) = self.paths.poll_steering()
            && let Some(device) = self.io.device.as_mut().filter(|_| !self.io.is_only_queue)
        {
            // Frames that still come to the wrong queue are passed on.
            device.steer(&table);
        }
        self.send_answers();
    }

    #[inline]
    fn poll_clients(&mut self) -> bool {
        self.take_all_work()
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

    #[inline]
    fn transmit(&mut self) -> bool {
        // This thread's frames and the relayed ones take turns at going first, in case the device is full.
        let own_go_first = self.sends.is_multiple_of(2);
        let mut sent = false;
        for is_own in [own_go_first, !own_go_first] {
            sent |= if is_own {
                self.io.send(&mut self.paths)
            } else {
                self.threads.relay(self.io.device.as_deref_mut(), self.sends / 2)
            };
        }
        self.sends = self.sends.wrapping_add(sent.into());
        self.io.flush();
        sent
    }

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

    /// It does so only while one user is attached, since the sleep could delay another.
    fn lend_cpu(&self) -> bool {
        let has_work = self.paths.env.host.waiters.unserved >= MIN_MARKS_TO_LEND;
        !self.users.are_several()
            && self.polled_queues().any(|queues| queues.context.handoff.lend_cpu(has_work))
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
        let review = self.reviewed.and(self.io.device.as_ref()).map(|_| REVIEW);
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
        !self.threads.have_frames()
            && !self.paths.has_for_kernel()
            && !self.threads.has_failed()
            && self.polled_queues().all(ClientQueues::announce_sleep)
    }

    fn cancel_sleep(&mut self) {
        self.polled_queues().for_each(|queues| queues.context.kicks.sleeper.cancel());
    }

    fn handle_events(&mut self, events: &[epoll::Event]) {
        for event in events {
            match EventSource::from(event.data) {
                EventSource::Directives => self.take_directives(),
                EventSource::ControlListener => self.accept_clients(),
                EventSource::Netlink => self.handle_netlink(),
                EventSource::Firewall => self.handle_firewall(),
                EventSource::Device => self.handle_device(),
                EventSource::Waker => {}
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
        self.stopping |= self.threads.has_failed();
        if self.reviewed.is_some_and(|then| self.io.now - then >= REVIEW) {
            let warning = self.warning().inspect(|warning| tracing::warn!("{warning}"));
            self.reviewed = warning.is_none().then_some(self.io.now);
        }
    }
}

impl Service {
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
