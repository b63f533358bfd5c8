//! Resumes a flow once the link or the next hop is back.

use std::time::Duration;

use tasio_fastpath::FlowId;
use tasio_wire::Mac;

use super::Flows;

/// Resuming restarts the count of timeouts. After a stall this long it does not, so that a link that keeps
/// coming and going cannot keep a dead peer's connection for ever.
const MAX_OUTAGE: Duration = Duration::from_secs(15 * 60);

impl Flows {
    pub(super) fn redirect(&mut self, flow: FlowId, mac: Mac) {
        self.connection(flow).remote_mac = mac;
        self.fast.set_remote_mac(flow, mac);
        self.end_backoff(flow);
    }

    /// Sends a segment at once. That repeats an ACK or a window that the outage swallowed, and draws a reset
    /// from a peer that has restarted meanwhile.
    pub(super) fn resume(&mut self, flow: FlowId) {
        if self.progress(flow).window_shut {
            return self.fast.probe(flow);
        }
        self.end_backoff(flow);
        self.fast.acknowledge(flow);
    }

    /// The silence had a cause that is gone, so the timeouts that it ran up say nothing about the path.
    fn end_backoff(&mut self, flow: FlowId) {
        let progress = self.progress(flow);
        let connection = self.connection(flow);
        let (timeouts, unacknowledged) = connection.timeouts;
        let is_backed_off =
            timeouts != 0 && unacknowledged == progress.unacknowledged && progress.outstanding != 0;
        if is_backed_off && !progress.window_shut && progress.stalled < MAX_OUTAGE {
            connection.retransmitted = 0;
            self.fast.go_back(flow);
            self.start_retransmit_timer(flow);
        }
    }
}
