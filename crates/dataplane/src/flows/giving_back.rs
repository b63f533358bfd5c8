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

/// After its peer's FIN, a flow that is to carry bulk goes back once its rings hold less than this, or stop moving.
const SMALL_BACKLOG: u32 = 16 << 10;
const BACKLOG_POLL: Duration = Duration::from_millis(1);

/// What is kept of a flow that was taken over.
#[derive(Clone, Copy, Default)]
pub(super) struct TakenOver {
    avoids_bulk: bool,
    /// Once the peer's FIN has come: how many bytes had left the rings at the last look, and since when.
    finishing: Option<(u64, Instant)>,
}

impl TakenOver {
    pub(super) fn new(avoids_bulk: bool) -> Self {
        Self { avoids_bulk, finishing: None }
    }
}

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
        let connection = self.connection(flow);
        let state = LastState {
            cause,
            unacknowledged: progress.unacknowledged,
            outstanding: progress.outstanding,
            send_window: progress.send_window,
            receive_next: progress.receive_next,
            receive_window: progress.receive_window,
            timestamp: progress.timestamp,
            rtt: connection.rtt.smoothed,
            has_fin: connection.taken_over.finishing.is_some(),
        };
        self.report(flow, Report::GivenBack(Box::new(state)));
        self.detach(flow);
    }

    pub(super) fn handle_taken_over_events(&mut self, flow: FlowId, events: FlowEvents) {
        let now = self.now;
        if events.contains(FlowEvents::FIN_RECEIVED) {
            self.connection(flow).taken_over.finishing.get_or_insert((0, now));
            self.review(flow);
        } else if events.contains(FlowEvents::BULK) {
            self.give_back(flow, Cause::Bulk);
        }
    }

    /// Gives a flow back if it has ended or fallen silent, and otherwise sets the time to look again.
    pub(super) fn review(&mut self, flow: FlowId) {
        let TakenOver { avoids_bulk, finishing } = self.connection(flow).taken_over;
        match finishing {
            Some(_) if avoids_bulk => self.give_back(flow, Cause::Closing),
            Some(last_look) => self.review_backlog(flow, last_look),
            None if !avoids_bulk => {}
            None if self.progress(flow).stalled >= MAX_SILENCE => self.give_back(flow, Cause::Silent),
            None => {
                let past = (self.now - Instant::default()).as_nanos() % REVIEW_GAP.as_nanos();
                self.wait(flow, TimerKind::Review, REVIEW_GAP - Duration::from_nanos_u128(past));
            }
        }
    }

    fn review_backlog(&mut self, flow: FlowId, (before, since): (u64, Instant)) {
        let Some(memory) = self.rings(flow) else { return };
        let [receive, send] = [memory.receive_buffer().ring(), memory.send_buffer().ring()];
        let moved = receive.consumed().wrapping_add(send.consumed());
        let since = if moved == before { since } else { self.now };
        if receive.held().max(send.held()) < SMALL_BACKLOG || self.now - since >= REVIEW_GAP {
            return self.give_back(flow, Cause::Closing);
        }
        self.connection(flow).taken_over.finishing = Some((moved, since));
        self.wait(flow, TimerKind::Review, BACKLOG_POLL);
    }
}
