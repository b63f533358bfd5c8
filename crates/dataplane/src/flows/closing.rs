//! The ways in which a connection ends. The fast path carries the FINs, and reports.

use std::time::Duration;

use rustix::io::Errno;
use strum::{FromRepr, IntoStaticStr};
use tasio_fastpath::{FlowEvents, FlowId, FlowInfo, Medium};
use tasio_queues::{Change, End};
use tasio_wire::{Flags, Headers, Segment};

use super::{Connection, Flows, TimerKind};
use crate::orders::{Cause, Ending, LastNumbers, Report};
use crate::outbox::Outgoing;

/// How long a closed connection waits for its peer's FIN.
const ORPHAN_FIN_WAIT: Duration = Duration::from_secs(60);

/// What a program wrote just before an abrupt close goes out ahead of the reset, as on Linux.
const RESET_DELAY: Duration = Duration::from_micros(200);

/// A connection's state. The values are Linux's, for `TCP_INFO`, and `tasio stat` shows the names.
#[expect(missing_docs, reason = "RFC 9293, 3.3.2, defines them")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum TcpState {
    Established = 1,
    SynSent = 2,
    #[strum(serialize = "fin-wait-1")]
    FinWait1 = 4,
    #[strum(serialize = "fin-wait-2")]
    FinWait2 = 5,
    TimeWait = 6,
    Closed = 7,
    CloseWait = 8,
    LastAck = 9,
    Closing = 11,
}

impl TcpState {
    /// RFC 9293, figure 5.
    fn after(self, event: FlowEvents) -> Self {
        match (self, event) {
            (Self::Established, FlowEvents::FIN_SENT) => Self::FinWait1,
            (Self::Established, FlowEvents::FIN_RECEIVED) => Self::CloseWait,
            (Self::FinWait1, FlowEvents::FIN_ACKED) => Self::FinWait2,
            (Self::FinWait1, FlowEvents::FIN_RECEIVED) => Self::Closing,
            (Self::FinWait2, FlowEvents::FIN_RECEIVED) | (Self::Closing, FlowEvents::FIN_ACKED) => {
                Self::TimeWait
            }
            (Self::CloseWait, FlowEvents::FIN_SENT) => Self::LastAck,
            (Self::LastAck, FlowEvents::FIN_ACKED) => Self::Closed,
            _ => self,
        }
    }
}

impl Flows {
    pub(super) fn finish(&mut self, flow: FlowId, ending: Ending) {
        self.report(flow, Report::Ended(ending));
        self.detach(flow);
    }

    pub(super) fn reset(&mut self, flow: FlowId, error: Errno) {
        if self.buffers(flow).is_taken_over() {
            return self.give_back(flow, Cause::Closing);
        }
        let progress = self.progress(flow);
        let local_mac = self.settings.mac;
        let Connection { tuple, medium, remote_mac, .. } = *self.connection(flow);
        let (seq, ack, flags) = (progress.send_next, progress.receive_next, Flags::RST | Flags::ACK);
        let reset = Headers { local_mac, remote_mac, tuple, seq, ack, flags, ..Headers::default() };
        self.outbox.push(medium, Outgoing::Segment(reset));
        self.finish(flow, Ending::ResetSent(error));
    }

    pub(super) fn handle_fins(&mut self, flow: FlowId, events: FlowEvents) {
        let progress = self.progress(flow);
        let connection = self.connection(flow);
        let fins = [FlowEvents::FIN_SENT, FlowEvents::FIN_ACKED, FlowEvents::FIN_RECEIVED];
        connection.state =
            fins.into_iter().filter(|&event| events.contains(event)).fold(connection.state, TcpState::after);
        match connection.state {
            TcpState::Closed => self.finish(flow, Ending::Closed),
            TcpState::TimeWait => {
                let FlowInfo { unacknowledged: send_next, receive_next, timestamp, .. } = progress;
                self.finish(flow, Ending::TimeWait(LastNumbers { send_next, receive_next, timestamp }));
            }
            TcpState::FinWait2 if connection.orphan.is_some() => {
                self.wait(flow, TimerKind::Expire, ORPHAN_FIN_WAIT)
            }
            _ => {}
        }
    }

    /// Handles a segment that the fast path gave back: a SYN or a reset, under the rules of RFC 5961, or one that
    /// raced the end of its handshake. Returns false if the segment belongs to no flow, or is for the kernel.
    pub(crate) fn handle_segment(&mut self, segment: &Segment<'_>, medium: Medium) -> bool {
        let Some(flow) = self.fast.find(&segment.headers.tuple) else { return false };
        if self.fast.handle_segment(flow, segment, medium, self.now) {
            return true;
        } else if self.buffers(flow).is_taken_over() {
            return false;
        }
        let progress = self.progress(flow);
        let state = self.connection(flow).state;
        let headers = &segment.headers;
        let next = progress.receive_next;
        // Some stacks give a reset the number of the FIN that came before it.
        let after_fin = matches!(state, TcpState::CloseWait | TcpState::LastAck | TcpState::Closing)
            && headers.seq == next - 1;
        if headers.flags.contains(Flags::RST) && (headers.seq == next || after_fin) {
            let error = if state == TcpState::CloseWait { Errno::PIPE } else { Errno::CONNRESET };
            self.finish(flow, Ending::ResetReceived(error));
            return true;
        }
        self.report(flow, Report::Dropped("unexpected_syn_or_reset"));
        if !headers.flags.contains(Flags::RST) || headers.seq.is_within(next, progress.receive_window) {
            self.fast.challenge(flow, self.now);
        }
        true
    }

    pub(super) fn close(&mut self, flow: FlowId) {
        let Some(end) = self.end(flow).map(End::reversed) else { return };
        if end.close_sends_reset() {
            end.outgoing().flush();
            self.wait(flow, TimerKind::Reset, RESET_DELAY);
        } else {
            end.outgoing().finish();
            self.fast.refuse_data(flow);
        }
        self.fast.handle_kick(flow, Change::READABLE);
        if self.connection(flow).state == TcpState::FinWait2 {
            self.wait(flow, TimerKind::Expire, ORPHAN_FIN_WAIT);
        } else {
            self.handle_orphan_timer(flow);
        }
    }
}
