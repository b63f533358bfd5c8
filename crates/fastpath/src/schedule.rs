//! Which flows have something to do, now or later. An idle flow is in none of these queues.
//!
//! A flag or a time in the flow says that it is queued. An entry may outlive its flow, and is then skipped or
//! stands in, harmlessly, for the next flow of that number.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use crate::flow::{Active, Status};
use crate::{FastPath, FlowEvents, FlowId, Instant, Medium};

/// How long an ACK waits for a reply to carry it: between one and two of these. That outlasts a busy
/// server's event loop, and costs a peer that waits for it far less than Linux's 40 ms.
pub(crate) const ACK_DELAY: Duration = Duration::from_millis(1);

/// With thousands of flows waiting for replies, a reply takes longer, and ACKs of their own would add
/// half again to the load. So the wait grows with their number, until twice it is Linux's.
const ACK_DELAY_PER_FLOW: Duration = Duration::from_micros(2);
const MAX_FLOWS_COUNTED: u32 = 10_000;

type Agenda = BinaryHeap<Reverse<(Instant, FlowId)>>;

#[inline]
fn pop_due(agenda: &mut Agenda, now: Instant) -> Option<(Instant, FlowId)> {
    agenda.peek().filter(|first| first.0.0 <= now)?;
    agenda.pop().map(|first| first.0)
}

#[derive(Default)]
pub(crate) struct Schedule {
    /// For each port, the flows that may have something to send.
    pub(crate) ready: [VecDeque<FlowId>; 2],
    delayed_acks: VecDeque<(Instant, FlowId)>,
    paced: Agenda,
    /// The flows with a segment that is lost unless it arrives by then.
    overtaken: Agenda,
    noticed: VecDeque<FlowId>,
}

impl Schedule {
    /// Makes room for every flow in every queue.
    pub(crate) fn reserve(&mut self, flows: usize) {
        self.ready.iter_mut().for_each(|queue| queue.reserve(flows));
        self.delayed_acks.reserve(flows);
        self.paced.reserve(flows);
        self.overtaken.reserve(flows);
        self.noticed.reserve(flows);
    }
}

impl Active<'_> {
    /// Gives the flow a turn to transmit.
    #[inline]
    pub(crate) fn make_ready(&mut self) {
        if !self.flow.status.contains(Status::READY) {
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
        if !self.flow.status.contains(Status::ACK_DELAYED) {
            self.flow.status.insert(Status::ACK_DELAYED);
            self.flow.status.remove(Status::ACKED_SINCE);
            let waiting =
                u32::try_from(self.schedule.delayed_acks.len()).unwrap_or(u32::MAX).min(MAX_FLOWS_COUNTED);
            self.schedule
                .delayed_acks
                .push_back((now + ACK_DELAY.max(ACK_DELAY_PER_FLOW * waiting), self.id));
        }
    }

    pub(crate) fn make_ready_at(&mut self, when: Instant) {
        if self.rare.turn_at.is_none_or(|turn| when < turn) {
            self.rare.turn_at = Some(when);
            self.schedule.paced.push(Reverse((when, self.id)));
        }
    }

    pub(crate) fn detect_losses_at(&mut self, when: Instant) {
        if self.rare.recovery.timer.is_none() {
            self.rare.recovery.timer = Some(when);
            self.schedule.overtaken.push(Reverse((when, self.id)));
        }
    }

    #[inline]
    pub(crate) fn notice(&mut self, notices: FlowEvents) {
        if self.flow.notices.is_empty() {
            self.schedule.noticed.push_back(self.id);
        }
        self.flow.notices |= notices;
    }

    /// Puts a flow that has just arrived in the queues that it was in where it came from.
    pub(crate) fn requeue(&mut self) {
        if self.flow.take(Status::READY) {
            self.make_ready();
        }
        // If the wait started afresh, a flow that kept moving would never be acknowledged.
        if self.flow.take(Status::ACK_DELAYED) && self.flow.receiver.acknowledged != self.flow.receiver.next {
            self.acknowledge_now();
        }
        self.rare.turn_at.take().into_iter().for_each(|when| self.make_ready_at(when));
        self.rare.recovery.timer.take().into_iter().for_each(|when| self.detect_losses_at(when));
        let notices = std::mem::take(&mut self.flow.notices);
        if !notices.is_empty() {
            self.notice(notices);
        }
    }

    fn handle_ack_delay(&mut self, now: Instant) {
        if self.flow.take(Status::ACK_DELAYED) && self.flow.receiver.acknowledged != self.flow.receiver.next {
            // If an ACK has gone since, what is owed now is younger than the entry.
            if self.flow.status.contains(Status::ACKED_SINCE) {
                self.acknowledge_later(now);
            } else {
                self.acknowledge_now();
            }
        }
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
            if let Some(mut active) = self.activate(id) {
                active.handle_ack_delay(now);
            }
        }
        while let Some((due, id)) = pop_due(&mut self.schedule.paced, now) {
            if let Some(mut active) = self.activate(id).filter(|active| active.rare.turn_at == Some(due)) {
                active.rare.turn_at = None;
                active.make_ready();
            }
        }
        while let Some((due, id)) = pop_due(&mut self.schedule.overtaken, now) {
            if let Some(mut active) =
                self.activate(id).filter(|active| active.rare.recovery.timer == Some(due))
            {
                active.rare.recovery.timer = None;
                active.detect_losses(now);
                active.make_ready();
            }
        }
    }

    /// When [`Self::handle_time`] next has something to do.
    pub fn poll_deadline(&self) -> Option<Instant> {
        let acks = self.schedule.delayed_acks.front().map(|entry| entry.0);
        let heaps = [&self.schedule.paced, &self.schedule.overtaken];
        heaps.into_iter().filter_map(|heap| Some(heap.peek()?.0.0)).chain(acks).min()
    }

    /// Whether a flow waits for a turn to transmit on `medium`.
    pub fn wants_to_transmit(&self, medium: Medium) -> bool {
        !self.schedule.ready[medium as usize].is_empty()
    }

    /// A flow that [`Self::poll_events`] may give after this many others, for a prefetch.
    #[inline]
    pub fn peek_events(&self, ahead: usize) -> Option<FlowId> {
        self.schedule.noticed.get(ahead).copied()
    }

    /// The next flow that the slow path or the client must hear about.
    #[inline]
    pub fn poll_events(&mut self) -> Option<(FlowId, FlowEvents)> {
        loop {
            let id = self.schedule.noticed.pop_front()?;
            if let Some(flow) = self.flows.get_mut(id).filter(|flow| !flow.notices.is_empty()) {
                return Some((id, std::mem::take(&mut flow.notices)));
            }
        }
    }
}
