//! Between a flow and its congestion control: feedback goes in, and limits come out.

use std::time::Duration;

use tasio_fastpath::{FlowId, Medium};
use tasio_queues::{Congestion, End, SocketOption, State};

use super::{Flows, TimerKind};
use crate::congestion::{CongestionControl, Path};

/// The initial size of Linux's send buffer over loopback, whose segments are large.
const LOOPBACK_SEND_BUFFER: u32 = 2560 << 10;

/// The least send buffer for a near peer. Linux sends within `write`, and we only once the service has a CPU,
/// so it must take what Linux's buffer and the peer's would together.
const NEAR_SEND_BUFFER: u32 = 512 << 10;
const NEAR: Duration = Duration::from_millis(10);

impl Flows {
    /// The socket's congestion control. One that has chosen none is told the service's.
    pub(super) fn chosen_congestion(&self, end: &End) -> Congestion {
        let options = &end.peer().options;
        options.get(SocketOption::Congestion).and_then(Congestion::from_number).unwrap_or_else(|| {
            options.set_if_unset(SocketOption::Congestion, self.settings.congestion as u64);
            self.settings.congestion
        })
    }

    fn path(&self, flow: FlowId) -> Path {
        self.connections[flow].rtt.path(self.fast.mss(flow), self.settings.control_interval, self.now)
    }

    /// Lets `change` work on a flow's congestion control, and then enforces what that says.
    pub(super) fn control(&mut self, flow: FlowId, change: impl FnOnce(&mut CongestionControl, &Path)) {
        let path = self.path(flow);
        let congestion = &mut self.connections[flow].congestion;
        change(congestion, &path);
        let limit = congestion.limit(&path);
        self.fast.set_limit(flow, limit);
        self.fast.report_at(flow, congestion.next_step(&path));
        self.fast
            .count_marks(flow, matches!(congestion.algorithm(), Congestion::Dctcp | Congestion::DctcpRate));
        self.fast.set_round_trip(flow, path.least_rtt, path.smoothed_rtt);
        self.fast.measure_rtt(flow);

        let least = match self.connections[flow].medium {
            Medium::Loopback => LOOPBACK_SEND_BUFFER,
            Medium::Wire if path.smoothed_rtt < NEAR => NEAR_SEND_BUFFER,
            Medium::Wire => 0,
        };
        if let Some(end) = self.end(flow) {
            end.incoming().raise_limit(limit.window.saturating_mul(2).max(least));
        }
    }

    pub(super) fn handle_feedback(&mut self, flow: FlowId) {
        let feedback = self.fast.take_feedback(flow);
        let rtt = &mut self.connections[flow].rtt;
        let is_first = rtt.smoothed.is_none() && feedback.rtt.is_some();
        if let Some(sample) = feedback.rtt {
            let was_backed_off = rtt.doublings != 0;
            rtt.update(sample, self.now);
            if was_backed_off {
                let rto = rtt.rto();
                self.wait(flow, TimerKind::Retransmit, rto);
            }
        }
        // A round-trip time alone must not ask for the next, or every request would come this way.
        let is_congested = feedback.marked != 0 || feedback.signal.is_some();
        if is_congested || feedback.limited != 0 || feedback.undone || is_first {
            self.control(flow, |congestion, path| congestion.handle_feedback(&feedback, path));
        } else {
            let path = self.path(flow);
            self.connection(flow).congestion.handle_feedback(&feedback, &path);
            self.fast.set_round_trip(flow, path.least_rtt, path.smoothed_rtt);
        }
    }

    /// Follows a change in a socket's options.
    pub(super) fn apply_options(&mut self, flow: FlowId) {
        let Some(end) = self.end(flow) else { return };
        let chosen = self.chosen_congestion(end);
        // Linux resets a peer that sends to a socket shut down both ways.
        if end.incoming().is_finished() && end.peer().state().contains(State::READ_SHUT) {
            self.fast.refuse_data(flow);
        }
        if self.connection(flow).congestion.algorithm() != chosen {
            self.control(flow, |congestion, path| congestion.change_to(chosen, path));
        }
        self.handle_keepalive_timer(flow);
    }
}
