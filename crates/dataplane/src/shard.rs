//! The flows whose frames come by one of the device's queues.
//!
//! A shard shares no state with any other, and moves from one thread to another as a whole, together with its queue.

use tasio_fastpath::{Instant, Medium};
use tasio_queues::KickSet;
use tasio_wire::{FrameSink, Packet, parse};

use crate::flows::{FlowCounters, Flows, MigratedFlow, Settings};
use crate::frames::{Frames, in_bursts};
use crate::messages::{CONGESTED, FromShard, Instruction, ToShard};
use crate::notifier::Notifier;
use crate::orders::TcbId;

/// Names a queue, and the shard that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueueId(pub u8);

impl QueueId {
    /// Its number, from zero.
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }

    /// The number of its kick set in a client's context. The first is that of the first thread's own flows.
    #[inline]
    pub fn kick_set(self) -> u8 {
        self.0 + 1
    }
}

/// The flows of one queue.
///
/// A pass is [`handle_time`](Self::handle_time), [`handle_messages`](Self::handle_messages),
/// [`handle_kicks`](Self::handle_kicks), [`handle_frames`](Self::handle_frames), [`poll_transmit`](Self::poll_transmit) and
/// [`poll_messages`](Self::poll_messages).
pub struct Shard {
    flows: Flows,
    /// Frames that belong to no flow. One batch of them is with the slow path at a time. A handshake may end
    /// there, and the frames that follow it would otherwise be overtaken by those that come once the flow is here.
    unmatched: Frames,
    awaits_answer: bool,
    overflows: u64,
    detached: Vec<(TcbId, MigratedFlow)>,
}

impl Shard {
    pub(crate) fn new(settings: Settings, queue: QueueId) -> Self {
        let flows = Flows::new(settings, queue.kick_set());
        Self { flows, unmatched: Frames::default(), awaits_answer: false, overflows: 0, detached: Vec::new() }
    }

    /// Moves the clock, which every other call then uses, and does what is due.
    #[inline]
    pub fn handle_time(&mut self, now: Instant, notifier: &mut impl Notifier) {
        self.flows.handle_time(now, notifier);
    }

    /// When [`Self::handle_time`] next has something to do.
    pub fn poll_deadline(&self) -> Option<Instant> {
        self.flows.poll_deadline()
    }

    /// Handles the slow path's messages, and leaves the batch empty.
    pub fn handle_messages(&mut self, batch: &mut ToShard, notifier: &mut impl Notifier) {
        self.flows.now = self.flows.now.max(batch.sent);
        let mut frames = batch.frames.iter_from(0);
        for instruction in batch.instructions.drain(..) {
            match instruction {
                Instruction::Order(tcb, order) => self.flows.handle_order(tcb, order),
                Instruction::Attach(flow) => self.flows.attach(*flow),
                Instruction::Detach(tcb) => {
                    self.flows.handle_flow_events(notifier);
                    self.detached.extend(self.flows.find(tcb).map(|flow| (tcb, self.flows.detach(flow))));
                }
                Instruction::Frame => self.handle_frames(frames.next().as_slice(), notifier),
                Instruction::Send(outgoing) => self.flows.outbox.push(Medium::Wire, *outgoing),
                Instruction::Answered => {
                    self.awaits_answer = false;
                    let waiting = std::mem::take(&mut self.unmatched);
                    in_bursts(waiting.iter_from(0), |burst| self.handle_frames(burst, notifier));
                }
            }
        }
        drop(frames);
        batch.frames.clear();
        self.flows.handle_flow_events(notifier);
    }

    /// Takes a client's kicks, and returns their number.
    #[inline]
    pub fn handle_kicks(&mut self, kicks: KickSet<'_>) -> u32 {
        self.flows.handle_kicks(kicks)
    }

    /// Handles up to a burst of received frames.
    #[inline]
    pub fn handle_frames(&mut self, frames: &[&[u8]], notifier: &mut impl Notifier) {
        for frame in self.flows.handle_burst(frames, Medium::Wire, notifier) {
            let is_taken = matches!(parse(frame), Ok(Packet::Tcp(segment)) if self.flows.handle_segment(&segment, Medium::Wire));
            if !is_taken && !self.unmatched.push(frame) {
                self.overflows += 1;
            }
        }
    }

    /// Whether anything waits to be sent.
    #[inline]
    pub fn wants_to_transmit(&self) -> bool {
        self.flows.wants_to_transmit(Medium::Wire)
    }

    /// Writes the next frames into `sink`, and returns their number.
    #[inline]
    pub fn poll_transmit(
        &mut self,
        sink: &mut (impl FrameSink + ?Sized),
        notifier: &mut impl Notifier,
    ) -> usize {
        self.flows.poll_transmit(Medium::Wire, sink, notifier)
    }

    /// Whether the slow path is so far behind with this shard's reports that it should take no more frames.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.flows.reports.len() >= CONGESTED
    }

    /// Whether [`Self::poll_messages`] would give any.
    #[inline]
    pub fn has_messages(&self) -> bool {
        !self.flows.reports.is_empty()
            || !self.detached.is_empty()
            || !self.awaits_answer && !self.unmatched.is_empty()
    }

    /// Fills an empty batch with the messages for the slow path.
    pub fn poll_messages(&mut self, empty: &mut FromShard) {
        empty.reports.extend(self.flows.reports.drain(..));
        empty.detached.append(&mut self.detached);
        if !self.awaits_answer && !self.unmatched.is_empty() {
            self.awaits_answer = true;
            std::mem::swap(&mut empty.unmatched, &mut self.unmatched);
        }
        empty.sent = self.flows.now;
    }

    /// What it has carried.
    pub fn counters(&self) -> FlowCounters {
        FlowCounters { overflows: self.overflows, ..self.flows.counters() }
    }
}
