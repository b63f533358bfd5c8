//! The ways in which a connection ends. The fast path carries the FINs, and reports.

use std::time::Duration;

use rustix::io::Errno;
use tasio_fastpath::{FlowEvents, FlowId, Medium};
use tasio_queues::Change;
use tasio_wire::{Flags, Headers, Segment, Seq};

use super::{Alarm, Connection, Flows, Report};
use crate::outbox::Outgoing;

/// How long a closed connection waits for its peer's FIN.
const ORPHAN_FIN_WAIT: Duration = Duration::from_secs(60);

/// What a program wrote just before an abrupt close goes out ahead of the reset, as on Linux.
const RESET_DELAY: Duration = Duration::from_micros(200);

/// The values are Linux's, for `TCP_INFO`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Established = 1,
    SynSent = 2,
    FinWait1 = 4,
    FinWait2 = 5,
    TimeWait = 6,
    Closed = 7,
    CloseWait = 8,
    LastAck = 9,
    Closing = 11,
}

impl State {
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

    /// What to report for a connection that has no control block: a spliced one, or a closed one.
    pub(crate) fn without_tcb(spliced: bool, sent_fin: bool, received_fin: bool) -> Self {
        match (spliced, sent_fin, received_fin) {
            (false, ..) | (true, true, true) => Self::Closed,
            (true, true, false) => Self::FinWait2,
            (true, false, true) => Self::CloseWait,
            (true, false, false) => Self::Established,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending {
    Closed,
    /// With SND.NXT, RCV.NXT and the peer's latest timestamp.
    TimeWait {
        send_next: Seq,
        receive_next: Seq,
        timestamp: Option<u32>,
    },
    /// Each of these has the error for the program.
    Failed(Errno),
    ResetSent(Errno),
    ResetReceived(Errno),
}

impl Flows {
    pub(super) fn finish(&mut self, flow: FlowId, ending: Ending) {
        self.report(flow, Report::Ended(ending));
        self.pack(flow);
    }

    pub(super) fn reset(&mut self, flow: FlowId, error: Errno) {
        let (progress, local_mac) = (self.progress(flow), self.fast.mac());
        let Connection { tuple, port, remote_mac, .. } = *self.connection(flow);
        let (seq, ack, flags) = (progress.send_next, progress.receive_next, Flags::RST | Flags::ACK);
        let reset = Headers { local_mac, remote_mac, tuple, seq, ack, flags, ..Headers::default() };
        self.outbox.push(port, Outgoing::Segment(reset));
        self.finish(flow, Ending::ResetSent(error));
    }

    pub(super) fn handle_fins(&mut self, flow: FlowId, notices: FlowEvents) {
        let (progress, connection) = (self.progress(flow), self.connection(flow));
        let events = [FlowEvents::FIN_SENT, FlowEvents::FIN_ACKED, FlowEvents::FIN_RECEIVED];
        connection.state =
            events.into_iter().filter(|&event| notices.contains(event)).fold(connection.state, State::after);
        match connection.state {
            State::Closed => self.finish(flow, Ending::Closed),
            State::TimeWait => {
                let (send_next, receive_next) = (progress.unacknowledged, progress.receive_next);
                self.finish(
                    flow,
                    Ending::TimeWait { send_next, receive_next, timestamp: progress.timestamp },
                );
            }
            State::FinWait2 if connection.orphan.is_some() => self.wait(flow, Alarm::Expire, ORPHAN_FIN_WAIT),
            _ => {}
        }
    }

    /// Handles a segment that a burst gave back, and says whether it was a flow's. That makes it a SYN or a
    /// reset, under the rules of RFC 5961, or one that raced the handshake's end.
    pub(crate) fn handle_segment(&mut self, segment: &Segment<'_>, port: Medium) -> bool {
        let Some(flow) = self.fast.find(&segment.headers.tuple) else { return false };
        if self.fast.handle_segment(flow, segment, port, self.now) {
            return true;
        }
        let (progress, state) = (self.progress(flow), self.connection(flow).state);
        let (headers, next) = (&segment.headers, progress.receive_next);
        // Some stacks give a reset the number of the FIN that came before it.
        let after_fin =
            matches!(state, State::CloseWait | State::LastAck | State::Closing) && headers.seq == next - 1;
        if headers.flags.contains(Flags::RST) && (headers.seq == next || after_fin) {
            let error = if state == State::CloseWait { Errno::PIPE } else { Errno::CONNRESET };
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
        let end = self.end(flow).reversed();
        if end.close_sends_reset() {
            end.outgoing().flush();
            self.wait(flow, Alarm::Reset, RESET_DELAY);
        } else {
            end.outgoing().finish();
            self.fast.refuse_data(flow);
        }
        self.fast.handle_kick(flow, Change::READABLE);
        if self.connection(flow).state == State::FinWait2 {
            self.wait(flow, Alarm::Expire, ORPHAN_FIN_WAIT);
        } else {
            self.handle_orphan_timer(flow);
        }
    }
}
