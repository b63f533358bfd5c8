//! The way in for frames and the time, and the way out for frames.

use tasio_fastpath::{FrameSink, Instant, Medium};
use tasio_wire::{Packet, parse};

use crate::flows::TIMERS_PER_TURN;
use crate::timers::Timer;
use crate::{Host, SlowPath};

impl<H: Host> SlowPath<H> {
    /// Moves the clock, which every other call then uses, and does what is due.
    #[inline]
    pub fn handle_time(&mut self, now: Instant) {
        self.now = self.now.max(now);
        self.core.handle_time(self.now, &mut self.host);
        self.hear_first_core();
        for _ in 0..TIMERS_PER_TURN {
            let Some(timer) = self.timers.pop_due(self.now) else { break };
            self.handle_timer(timer);
            self.hear_first_core();
        }
    }

    fn handle_timer(&mut self, timer: Timer) {
        match timer {
            Timer::Handshake(id) => self.handle_handshake_timer(id),
            Timer::Expire(id) => self.remove_tcb(id),
            Timer::Uncork(id) => self.uncork(id),
            Timer::Stall(id) => self.check_stall(id),
            Timer::Exported(id) => self.close_if_unheld(id),
            Timer::Abandoned(id) => self.remove_listener(id),
            Timer::Audit(id) => self.audit_listener(id),
            Timer::Neighbour(ip) => self.handle_neighbour_timer(ip),
            Timer::Redirect(ip) => self.tell_users(ip),
            Timer::Reroute => self.reroute_some(),
            Timer::Announce => self.send_announcements(),
            Timer::TrimArenas => self.trim_arenas(),
            Timer::Review => self.review_cores(),
        }
    }

    /// When [`Self::handle_time`] next has something to do.
    pub fn poll_deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.core.poll_deadline()).min()
    }

    /// Handles up to a burst of received frames.
    pub fn handle_frames(&mut self, frames: &[&[u8]], port: Medium) {
        self.take_frames(frames, port);
        self.hear_first_core();
    }

    pub(crate) fn take_frames(&mut self, frames: &[&[u8]], port: Medium) {
        let own = if port == Medium::Wire { self.keep_own(frames) } else { None };
        for frame in self.core.flows.handle_burst(own.as_deref().unwrap_or(frames), port, &mut self.host) {
            self.handle_exception(frame, port);
        }
    }

    /// A frame that needs more than a fast path.
    pub(crate) fn handle_exception(&mut self, frame: &[u8], port: Medium) {
        self.take_reports();
        match parse(frame) {
            Ok(Packet::Tcp(segment)) if self.core.flows.handle_segment(&segment, port) => {}
            Ok(Packet::Tcp(segment)) => self.handle_segment(&segment, frame, port),
            Ok(Packet::Arp(arp)) => self.handle_arp(&arp),
            Ok(Packet::Ndp(ndp)) => self.handle_ndp(&ndp),
            Ok(Packet::EchoRequest(ping)) => self.handle_ping(&ping),
            Ok(Packet::IcmpError(error)) => self.handle_icmp_error(&error),
            Ok(Packet::Other) | Err(_) => self.drop_frame("other_protocol"),
        }
    }

    /// Writes the next frames for `port` into `sink`, and says how many.
    #[inline]
    pub fn poll_transmit(&mut self, port: Medium, sink: &mut impl FrameSink) -> usize {
        let sent = match port {
            Medium::Wire => self.core.poll_transmit(sink, &mut self.host),
            Medium::Loopback => self.core.flows.poll_transmit(port, sink, &mut self.host),
        };
        self.take_reports();
        sent
    }

    /// Whether anything waits to be sent on `port`.
    #[inline]
    pub fn wants_to_transmit(&self, port: Medium) -> bool {
        match port {
            Medium::Wire => self.core.wants_to_transmit(),
            Medium::Loopback => self.core.flows.wants_to_transmit(port),
        }
    }
}
