//! A flow that is being worked on, and how it joins the core's queues.

use std::cmp::Reverse;
use std::time::Duration;

use crate::flow::{ColdState, Flow, Status};
use crate::schedule::Schedule;
use crate::{FastPath, FlowEvents, FlowId, Instant, SegmentCounters};

/// A delayed ACK waits for between one and two of these for a reply to carry it. That outlasts one pass of a busy
/// server's event loop, and delays a peer far less than Linux's 40 ms.
const ACK_DELAY: Duration = Duration::from_millis(1);

/// With thousands of flows waiting, replies take longer, and separate ACKs would add half again to the load. So the
/// delay grows with the number of flows, up to 20 ms.
const ACK_DELAY_PER_FLOW: Duration = Duration::from_micros(2);
const MAX_FLOWS_COUNTED: u32 = 10_000;

/// One flow's hot and cold state, borrowed together with the core's queues and counters.
pub(crate) struct FlowEntry<'a> {
    pub(crate) id: FlowId,
    pub(crate) flow: &'a mut Flow,
    pub(crate) cold: &'a mut ColdState,
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) counters: &'a mut SegmentCounters,
}

impl FastPath {
    #[inline]
    pub(crate) fn entry(&mut self, id: FlowId) -> Option<FlowEntry<'_>> {
        Some(FlowEntry {
            id,
            flow: self.flows.get_mut(id)?,
            cold: self.cold.get_mut(id.index())?,
            schedule: &mut self.schedule,
            counters: &mut self.counters,
        })
    }

    /// Applies `change` to the flow, if it is installed.
    #[inline]
    pub(crate) fn with(&mut self, id: FlowId, change: impl FnOnce(&mut FlowEntry<'_>)) {
        if let Some(mut entry) = self.entry(id) {
            change(&mut entry);
        }
    }
}

impl FlowEntry<'_> {
    /// Queues the flow for transmission.
    #[inline]
    pub(crate) fn make_ready(&mut self) {
        if !self.flow.has(Status::READY) {
            self.flow.status.insert(Status::READY);
            self.schedule.ready[self.flow.medium() as usize].push_back(self.id);
        }
    }

    #[inline]
    pub(crate) fn acknowledge_now(&mut self) {
        self.flow.status.insert(Status::ACK_NOW);
        self.make_ready();
    }

    #[inline]
    pub(crate) fn acknowledge_later(&mut self, now: Instant) {
        if !self.flow.has(Status::ACK_DELAYED) {
            self.flow.status.insert(Status::ACK_DELAYED);
            self.flow.status.remove(Status::ACKED_SINCE);
            let queue = &mut self.schedule.delayed_acks;
            let waiting = u32::try_from(queue.len()).unwrap_or(u32::MAX).min(MAX_FLOWS_COUNTED);
            queue.push_back((now + ACK_DELAY.max(ACK_DELAY_PER_FLOW * waiting), self.id));
        }
    }

    pub(crate) fn make_ready_at(&mut self, when: Instant) {
        if self.cold.pacing_timer.is_none_or(|queued| when < queued) {
            self.cold.pacing_timer = Some(when);
            self.schedule.paced.push(Reverse((when, self.id)));
        }
    }

    pub(crate) fn detect_losses_at(&mut self, when: Instant) {
        if self.cold.recovery.timer.is_none() {
            self.cold.recovery.timer = Some(when);
            self.schedule.reorder_timers.push(Reverse((when, self.id)));
        }
    }

    #[inline]
    pub(crate) fn raise(&mut self, events: FlowEvents) {
        if self.flow.events.is_empty() {
            self.schedule.with_events.push_back(self.id);
        }
        self.flow.events |= events;
    }

    /// Puts a flow that has moved on the same lists that it was on in its last shard.
    pub(crate) fn requeue(&mut self) {
        if self.flow.take(Status::READY) {
            self.make_ready();
        }
        // If the wait started afresh, a flow that kept moving would never be acknowledged.
        if self.flow.take(Status::ACK_DELAYED) && self.flow.receiver.acknowledged != self.flow.receiver.next {
            self.acknowledge_now();
        }
        if let Some(when) = self.cold.pacing_timer.take() {
            self.make_ready_at(when);
        }
        if let Some(when) = self.cold.recovery.timer.take() {
            self.detect_losses_at(when);
        }
        let events = std::mem::take(&mut self.flow.events);
        if !events.is_empty() {
            self.raise(events);
        }
    }

    pub(crate) fn handle_ack_delay(&mut self, now: Instant) {
        if self.flow.take(Status::ACK_DELAYED) && self.flow.receiver.acknowledged != self.flow.receiver.next {
            // If an ACK has gone since, what is owed now is younger than the entry.
            if self.flow.has(Status::ACKED_SINCE) {
                self.acknowledge_later(now);
            } else {
                self.acknowledge_now();
            }
        }
    }
}
