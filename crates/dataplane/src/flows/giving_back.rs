//! When a flow that was taken over from the kernel goes back: for all that is not small messages on a working path.

use std::time::Duration;

use tasio_fastpath::{FlowEvents, FlowId, Instant, Medium, SocketBuffers};
use tasio_queues::SpliceMemory;

use super::{Flows, TimerKind};
use crate::orders::{Cause, LastState, Report};
use crate::outbox::Outgoing;

/// A flow that has not heard from its peer for this long is idle, or its frames no longer arrive.
const MAX_SILENCE: Duration = Duration::from_secs(1);

/// Silence is looked for at multiples of this time, so that many flows wake their thread once.
const REVIEW_GAP: Duration = Duration::from_millis(500);

impl Flows {
    /// A flow's memory, if it was taken over.
    #[inline]
    pub(super) fn rings(&self, flow: FlowId) -> Option<&SpliceMemory> {
        if let SocketBuffers::Rings(memory) = self.buffers(flow) { Some(memory) } else { None }
    }

    /// Ends a flow, and reports what the kernel needs to go on with it.
    #[cold]
    pub(super) fn give_back(&mut self, flow: FlowId, cause: Cause) {
        if let Some(ack) = self.fast.last_ack(flow, self.now) {
            self.outbox.push(Medium::Wire, Outgoing::Segment(ack));
        }
        let progress = self.progress(flow);
        let has_fin = self.rings(flow).is_some_and(|rings| rings.handover().has_fin());
        let state = LastState {
            cause,
            unacknowledged: progress.unacknowledged,
            outstanding: progress.outstanding,
            send_window: progress.send_window,
            receive_next: progress.receive_next,
            receive_window: progress.receive_window,
            timestamp: progress.timestamp,
            rtt: self.connection(flow).rtt.smoothed,
            has_fin,
        };
        self.report(flow, Report::GivenBack(Box::new(state)));
        self.detach(flow);
    }

    pub(super) fn handle_taken_over_events(&mut self, flow: FlowId, events: FlowEvents) {
        if events.contains(FlowEvents::BULK) {
            self.give_back(flow, Cause::Bulk);
        } else if events.contains(FlowEvents::FIN_RECEIVED) && self.connection(flow).avoids_bulk {
            self.give_back(flow, Cause::Closing);
        } else if events.contains(FlowEvents::FIN_RECEIVED) {
            // An answer may follow, but only the kernel acknowledges the FIN, and the peer will not wait for ever.
            self.wait(flow, TimerKind::Review, MAX_SILENCE);
        }
    }

    /// Gives a flow back if it has fallen silent or half closed, and otherwise sets the time to look again.
    pub(super) fn review(&mut self, flow: FlowId) {
        if !self.connection(flow).avoids_bulk {
            return self.give_back(flow, Cause::Closing);
        } else if self.progress(flow).stalled >= MAX_SILENCE {
            return self.give_back(flow, Cause::Silent);
        }
        let past = (self.now - Instant::default()).as_nanos() % REVIEW_GAP.as_nanos();
        let past = Duration::from_nanos(past.try_into().unwrap_or(0));
        self.wait(flow, TimerKind::Review, REVIEW_GAP - past);
    }
}
