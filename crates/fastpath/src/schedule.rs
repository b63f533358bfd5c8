//! Which flows have something to do, now or later. An idle flow is in none of these queues.
//!
//! A flag or a time in the flow records that it is queued. An entry may outlive its flow. It is then skipped, or
//! harmlessly wakes the next flow with that id.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use crate::{FastPath, FlowEvents, FlowId, Instant, Medium};

type TimerHeap = BinaryHeap<Reverse<(Instant, FlowId)>>;

#[inline]
fn pop_due(timers: &mut TimerHeap, now: Instant) -> Option<(Instant, FlowId)> {
    timers.peek().filter(|first| first.0.0 <= now)?;
    timers.pop().map(|first| first.0)
}

#[derive(Default)]
pub(crate) struct Schedule {
    /// For each medium, the flows that may have something to send.
    pub(crate) ready: [VecDeque<FlowId>; 2],
    pub(crate) delayed_acks: VecDeque<(Instant, FlowId)>,
    pub(crate) paced: TimerHeap,
    /// RACK's reordering timers: each flow has a segment that counts as lost unless it is acknowledged by then.
    pub(crate) reorder_timers: TimerHeap,
    pub(crate) with_events: VecDeque<FlowId>,
}

impl Schedule {
    /// Makes room for every flow in every queue.
    pub(crate) fn reserve(&mut self, flows: usize) {
        for queue in &mut self.ready {
            queue.reserve(flows);
        }
        self.delayed_acks.reserve(flows);
        self.paced.reserve(flows);
        self.reorder_timers.reserve(flows);
        self.with_events.reserve(flows);
    }
}

impl FastPath {
    /// Readies the flows whose delayed ACK, pacing gap or wait for a late segment is over.
    #[inline]
    pub fn handle_time(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.schedule.delayed_acks.front().filter(|(due, _)| *due <= now) {
            self.schedule.delayed_acks.pop_front();
            if let Some(&(_, soon)) = self.schedule.delayed_acks.get(8) {
                self.prefetch_flow(soon);
            }
            self.with(id, |entry| entry.handle_ack_delay(now));
        }
        while let Some((due, id)) = pop_due(&mut self.schedule.paced, now) {
            if let Some(mut entry) = self.entry(id).filter(|entry| entry.cold.pacing_timer == Some(due)) {
                entry.cold.pacing_timer = None;
                entry.make_ready();
            }
        }
        while let Some((due, id)) = pop_due(&mut self.schedule.reorder_timers, now) {
            if let Some(mut entry) = self.entry(id).filter(|entry| entry.cold.recovery.timer == Some(due)) {
                entry.cold.recovery.timer = None;
                entry.detect_losses(now);
                entry.make_ready();
            }
        }
    }

    /// When [`Self::handle_time`] next has something to do.
    pub fn poll_deadline(&self) -> Option<Instant> {
        let acks = self.schedule.delayed_acks.front().map(|entry| entry.0);
        let heaps = [&self.schedule.paced, &self.schedule.reorder_timers];
        heaps.into_iter().filter_map(|heap| Some(heap.peek()?.0.0)).chain(acks).min()
    }

    /// Whether any flow is queued to transmit on `medium`.
    pub fn wants_to_transmit(&self, medium: Medium) -> bool {
        !self.schedule.ready[medium as usize].is_empty()
    }

    /// The flow that is `ahead` places from the front of [`Self::poll_events`]'s queue, for a prefetch.
    #[inline]
    pub fn peek_events(&self, ahead: usize) -> Option<FlowId> {
        self.schedule.with_events.get(ahead).copied()
    }

    /// Takes the next flow that has events, and those events.
    #[inline]
    pub fn poll_events(&mut self) -> Option<(FlowId, FlowEvents)> {
        loop {
            let id = self.schedule.with_events.pop_front()?;
            if let Some(flow) = self.flows.get_mut(id).filter(|flow| !flow.events.is_empty()) {
                return Some((id, std::mem::take(&mut flow.events)));
            }
        }
    }
}
