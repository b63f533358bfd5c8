//! TIME-WAIT: a closed connection's name is kept, so that its stray segments harm no successor.

use std::time::Duration;

use tasio_dataplane::{LastNumbers, TcbId};
use tasio_wire::{Flags, Headers, Segment, Timestamps};

use super::Tcp;
use super::tcb::Phase;
use crate::accounts::Resource;
use crate::host::Host;
use crate::timers::Timer;

/// Twice the maximum segment lifetime, as Linux takes it.
const LENGTH: Duration = Duration::from_secs(60);

/// After this, any peer's timestamp clock has ticked, and protects a successor instead (RFC 6191).
const REUSE_AFTER: Duration = Duration::from_secs(1);

impl<H: Host> Tcp<'_, H> {
    pub(super) fn enter_time_wait(&mut self, id: TcbId, wait: LastNumbers) {
        let tcb = &mut self.state.tcbs[id];
        let account = tcb.socket.map(|socket| self.sockets[socket].account());
        tcb.charge = account.and_then(|account| self.env.accounts.charge(account, Resource::TimeWait, 1));
        self.leave_phase(id);
        self.state.tcbs[id].phase = Phase::TimeWait(wait, self.env.now());
        self.acknowledge_in_time_wait(id, wait);
        // With too many waiting, a connection closes at once, as it does on Linux.
        let length = if self.state.tcbs[id].charge.is_some() { LENGTH } else { Duration::ZERO };
        self.env.set_timer(Timer::Expire(id), length);
    }

    fn acknowledge_in_time_wait(&mut self, id: TcbId, wait: LastNumbers) {
        let mut ack =
            Headers { seq: wait.send_next, ack: wait.receive_next, flags: Flags::ACK, ..Headers::default() };
        ack.options.timestamps = wait.timestamp.map(|echo| Timestamps { value: self.timestamp(), echo });
        self.send(id, ack);
    }

    pub(super) fn handle_time_wait(&mut self, id: TcbId, segment: &Segment<'_>) {
        let Phase::TimeWait(wait, _) = self.state.tcbs[id].phase else { return };
        let headers = &segment.headers;
        let timestamps = headers.options.timestamps.zip(wait.timestamp);
        let age = timestamps.map(|(new, old)| new.value.wrapping_sub(old).cast_signed());
        let is_newer = age.filter(|&age| age != 0).map_or(headers.seq >= wait.receive_next, |age| age > 0);
        if headers.flags & (Flags::SYN | Flags::ACK | Flags::RST) == Flags::SYN && is_newer {
            // RFC 6191, 2.
            let medium = self.state.tcbs[id].medium;
            self.remove_tcb(id);
            self.handle_unmatched(segment, medium);
        } else if headers.flags.contains(Flags::RST) {
            // A peer that was refused above resets our ACK, and must then be let in, as on Linux.
            if headers.seq == wait.receive_next {
                self.remove_tcb(id);
            }
        } else if segment.seq_len() != 0 {
            self.env.drop_frame(if headers.seq < wait.receive_next { "duplicate" } else { "out_of_window" });
            if self.state.tcbs[id].challenges.allows_challenge(self.env.now()) {
                self.acknowledge_in_time_wait(id, wait);
                if headers.flags.contains(Flags::FIN) {
                    self.env.set_timer(Timer::Expire(id), LENGTH);
                }
            }
        }
    }

    /// Ends this connection's TIME-WAIT if an outgoing one may safely take its name.
    pub(super) fn recycle(&mut self, id: TcbId) -> bool {
        let reusable = matches!(
            self.state.tcbs[id].phase,
            Phase::TimeWait(LastNumbers { timestamp: Some(_), .. }, since) if self.env.now() - since >= REUSE_AFTER
        );
        if reusable {
            self.remove_tcb(id);
        }
        reusable
    }
}
