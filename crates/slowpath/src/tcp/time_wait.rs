//! TIME-WAIT: a closed connection's name is kept, so that its stray segments harm no successor.

use std::time::Duration;

use tasio_fastpath::Instant;
use tasio_wire::{Flags, Headers, Segment, Seq, Timestamps};

use super::{Phase, TcbId};
use crate::timers::Timer;
use crate::{Host, Resource, SlowPath};

/// Twice the maximum segment lifetime, as Linux takes it.
const LENGTH: Duration = Duration::from_secs(60);

/// After this, any peer's timestamp clock has ticked, and protects a successor instead (RFC 6191).
const REUSE_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct TimeWait {
    pub(super) send_next: Seq,
    pub(super) receive_next: Seq,
    pub(super) timestamp: Option<u32>,
    pub(super) since: Instant,
}

impl<H: Host> SlowPath<H> {
    pub(super) fn enter_time_wait(&mut self, id: TcbId, wait: TimeWait) {
        let socket = self.tcbs[id.0].socket;
        self.tcbs[id.0].charge =
            socket.and_then(|socket| self.charge(self.socket(socket).account(), Resource::TimeWait, 1));
        self.leave_phase(id);
        self.tcbs[id.0].phase = Phase::TimeWait(wait);
        self.acknowledge_in_time_wait(id, wait);
        // On a listener's port, a new SYN of this name belongs to whoever listens by then.
        if !self.tcbs[id.0].reserved_port {
            self.unsteer_flow(id);
        }
        // With too many waiting, a connection closes at once, as it does on Linux.
        let length = if self.tcbs[id.0].charge.is_some() { LENGTH } else { Duration::ZERO };
        self.timers.set(Timer::Expire(id), self.now + length);
    }

    fn acknowledge_in_time_wait(&mut self, id: TcbId, wait: TimeWait) {
        let mut ack =
            Headers { seq: wait.send_next, ack: wait.receive_next, flags: Flags::ACK, ..Headers::default() };
        ack.options.timestamps = wait.timestamp.map(|echo| Timestamps { value: self.timestamp(), echo });
        self.send(id, ack);
    }

    pub(super) fn handle_time_wait(&mut self, id: TcbId, segment: &Segment<'_>) {
        let (Phase::TimeWait(wait), port) = (&self.tcbs[id.0].phase, self.tcbs[id.0].port) else { return };
        let (wait, headers) = (*wait, &segment.headers);
        let age = headers
            .options
            .timestamps
            .zip(wait.timestamp)
            .map(|(new, old)| new.value.wrapping_sub(old).cast_signed());
        let is_newer = age.filter(|&age| age != 0).map_or(headers.seq >= wait.receive_next, |age| age > 0);
        if headers.flags & (Flags::SYN | Flags::ACK | Flags::RST) == Flags::SYN && is_newer {
            // RFC 6191, 2.
            self.remove_tcb(id);
            self.handle_stranger(segment, port);
        } else if headers.flags.contains(Flags::RST) {
            // A peer that was refused above resets our ACK, and must then be let in, as on Linux.
            if headers.seq == wait.receive_next {
                self.remove_tcb(id);
            }
        } else if segment.seq_len() != 0 {
            self.drop_frame(if headers.seq < wait.receive_next { "duplicate" } else { "out_of_window" });
            if self.tcbs[id.0].challenges.allows_challenge(self.now) {
                self.acknowledge_in_time_wait(id, wait);
                if headers.flags.contains(Flags::FIN) {
                    self.timers.set(Timer::Expire(id), self.now + LENGTH);
                }
            }
        }
    }

    /// Ends this connection's TIME-WAIT if an outgoing one may safely take its name.
    pub(super) fn recycle(&mut self, id: TcbId) -> bool {
        let reusable = matches!(
            self.tcbs[id.0].phase,
            Phase::TimeWait(TimeWait { timestamp: Some(_), since, .. }) if self.now - since >= REUSE_AFTER
        );
        if reusable {
            self.remove_tcb(id);
        }
        reusable
    }
}
