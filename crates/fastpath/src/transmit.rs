//! Turns what clients have written into segments, and sends the ACKs that no data carries.

use tasio_queues::{Corrupt, MAX_BACKLOG};
use tasio_wire::{Flags, Mac, Offloads, SackBlock, Seq};

use crate::flow::{Active, Status};
use crate::payload::{self, Written};
use crate::prefetch::prefetch_payload;
use crate::{BURST, FastPath, FlowEvents, FrameSink, Instant, Medium};

/// How many segments a flow sends before the next has a turn.
const QUANTUM: usize = 16;

/// The room that four SACK blocks would take from the payload.
const SACK_ROOM: u32 = 36;

/// What is the same for every segment of one call.
pub(crate) struct Turn {
    pub(crate) mac: Mac,
    pub(crate) timestamp: u32,
    now: Instant,
    offloads: Offloads,
}

/// The next segment of a flow.
#[derive(Clone, Copy)]
pub(crate) enum Plan {
    /// Data, or a FIN, from `Sender::next`.
    Next { len: u32, last: bool, fin: bool },
    /// These numbers, again.
    Again(SackBlock),
    /// An ACK alone.
    Ack,
    /// An ACK up to here, for the bytes that came unmarked, ahead of the echo for the others.
    Unmarked(Seq),
    /// An ACK with an old sequence number, which the peer must answer.
    Probe,
}

impl FastPath {
    /// Writes up to [`BURST`] segments for `medium` into `sink`, and says how many.
    pub fn poll_transmit(&mut self, medium: Medium, sink: &mut impl FrameSink, now: Instant) -> usize {
        let turn = Turn { mac: self.mac, timestamp: self.timestamp(now), now, offloads: sink.offloads() };
        let mut sent = 0;
        while sent < BURST
            && let Some(id) = self.schedule.ready[medium as usize].pop_front()
        {
            self.prefetch_next_turns(medium);
            let Some(mut active) = self.activate(id) else { continue };
            if active.flow.medium() != medium || !active.flow.take(Status::READY) {
                continue;
            }
            let quota = QUANTUM.min(BURST - sent);
            match active.take_turn(sink, quota, &turn) {
                Ok((count, sink_full)) => {
                    sent += count;
                    if sink_full {
                        break;
                    }
                }
                Err(_) => active.notice(FlowEvents::CORRUPT),
            }
        }
        self.counters.segments_sent += sent as u64;
        sent
    }

    /// A flow is fetched some turns ahead, then its streams, and then its payload.
    #[inline]
    fn prefetch_next_turns(&self, medium: Medium) {
        let flow = |ahead| self.flows.get(*self.schedule.ready[medium as usize].get(ahead)?);
        self.schedule.ready[medium as usize].get(10).inspect(|&&id| self.prefetch_flow(id));
        if let Some(flow) = flow(5) {
            flow.prefetch_streams();
        }
        if let Some(flow) = flow(1) {
            prefetch_payload(flow.end.incoming(), flow.sender.next);
        }
    }
}

impl Active<'_> {
    /// Sends up to `quota` segments. Says how many, and whether the sink ran out of room.
    #[inline]
    fn take_turn(
        &mut self,
        sink: &mut impl FrameSink,
        quota: usize,
        turn: &Turn,
    ) -> Result<(usize, bool), Corrupt> {
        let mut sent = 0;
        while sent < quota {
            let Some(mut plan) = self.plan(turn.now)? else {
                self.flow.end.incoming().mark_caught_up();
                return Ok((sent, false));
            };
            let segments = if turn.offloads.checksum {
                self.lengthen(&mut plan, quota - sent, turn.offloads)?
            } else {
                1
            };
            let Some(frame) = (if segments == 1 { sink.next_frame() } else { sink.next_long_frame() }) else {
                self.make_ready();
                return Ok((sent, true));
            };
            match self.carry_out(plan, frame, turn)? {
                Written::Finished(len) => sink.commit(len),
                Written::Unfinished(len) => sink.commit_unfinished(len, self.flow.sender.mss),
            }
            sent += segments;
        }
        self.make_ready();
        Ok((quota, false))
    }

    #[inline]
    fn plan(&mut self, now: Instant) -> Result<Option<Plan>, Corrupt> {
        let status = self.flow.status;
        if (self.flow.duplicate_acks_owed != 0
            || status.intersects(Status::FORCED | Status::REPAIRING | Status::ECHO_CONGESTION))
            && let Some(plan) = self.plan_unusual(now)?
        {
            return Ok(Some(plan));
        }
        let bare = match status {
            _ if status.contains(Status::SEND_PROBE) => Some(Plan::Probe),
            _ if status.contains(Status::ACK_NOW) => Some(Plan::Ack),
            _ => None,
        };
        Ok(self.plan_data(now)?.or(bare))
    }

    #[cold]
    fn plan_unusual(&mut self, now: Instant) -> Result<Option<Plan>, Corrupt> {
        let (receiver, marked) = (&self.flow.receiver, self.rare.marks_to_echo);
        if self.flow.status.contains(Status::ECHO_CONGESTION | Status::COUNTS_MARKS)
            && receiver.next - receiver.acknowledged > marked
        {
            return Ok(Some(Plan::Unmarked(receiver.next - marked)));
        }
        // A duplicate ACK counts as one only if it carries no data (RFC 5681, 2).
        if self.flow.duplicate_acks_owed != 0 {
            return Ok(Some(Plan::Ack));
        }
        Ok(self.next_repair()?.filter(|_| self.is_due(now)).map(Plan::Again))
    }

    /// Whether pacing lets a segment go now. If not, the flow has its next turn when it does.
    #[inline]
    fn is_due(&mut self, now: Instant) -> bool {
        if !self.flow.status.contains(Status::PACED) || self.rare.pacer.next() <= now {
            return true;
        }
        if self.rare.pacer.has_own_rate() {
            self.flow.status.insert(Status::LIMITED);
        }
        self.make_ready_at(self.rare.pacer.next());
        false
    }

    #[inline]
    fn plan_data(&mut self, now: Instant) -> Result<Option<Plan>, Corrupt> {
        let (unsent, finished) = self.unsent()?;
        if unsent == 0 && !finished {
            return Ok(None);
        }
        let (sender, in_flight) = (&self.flow.sender, self.flow.outstanding());
        let wanted = unsent.min(self.largest_payload());
        if in_flight != 0
            && in_flight + wanted > sender.congestion_window.saturating_add(self.departed())
            && !self.flow.status.contains(Status::FORCED)
        {
            self.flow.status.insert(Status::LIMITED);
            return Ok(None);
        }
        // RFC 9293, 3.8.6.2.1: a sliver of window is used only when no ACK is due to widen it.
        let len = wanted.min(sender.window.saturating_sub(in_flight));
        if len < wanted && (in_flight != 0 || len == 0) {
            self.start_timer();
            return Ok(None);
        }
        Ok(self.is_due(now).then_some(Plan::Next {
            len,
            last: len == unsent,
            fin: finished && len == unsent,
        }))
    }

    /// How much has never been sent, and whether a FIN is to follow it.
    #[inline]
    pub(crate) fn unsent(&self) -> Result<(u32, bool), Corrupt> {
        // Once the FIN has gone the end is fixed, whatever the client writes.
        if self.flow.status.contains(Status::FIN_SENT) {
            return Ok((0, false));
        }
        let (pipe, outstanding) = (self.flow.end.incoming(), self.flow.outstanding());
        let finished = pipe.is_finished();
        let backlog = pipe.written().since(self.flow.sender.oldest);
        if (outstanding..=MAX_BACKLOG).contains(&backlog) {
            Ok((backlog - outstanding, finished))
        } else {
            Err(Corrupt("the end of the send stream"))
        }
    }

    #[inline]
    pub(crate) fn largest_payload(&self) -> u32 {
        let sacks = self.flow.status.contains(Status::HAS_GAPS | Status::SACK);
        u32::from(self.flow.sender.mss).saturating_sub(if sacks { SACK_ROOM } else { 0 }).max(1)
    }

    #[inline]
    fn start_timer(&mut self) {
        if !self.flow.status.contains(Status::TIMER_RUNS) {
            self.flow.status.insert(Status::TIMER_RUNS);
            self.notice(FlowEvents::NEEDS_TIMER);
        }
    }

    /// Writes the planned segment into `frame`.
    #[inline]
    fn carry_out(&mut self, plan: Plan, frame: &mut [u8], turn: &Turn) -> Result<Written, Corrupt> {
        let window = self.advertise()?;
        let mut headers = self.headers(window, turn);
        let (mut cursor, len) = match plan {
            Plan::Next { len, last, fin } => self.describe_next(&mut headers, len, last, fin, turn.now),
            Plan::Again(range) => {
                let fin = self.ends_in_fin(range.end);
                headers.seq = range.start;
                headers.flags.set(Flags::FIN, fin);
                (self.note_repair(range, turn.timestamp, turn.now)?, range.end - range.start - u32::from(fin))
            }
            Plan::Ack => {
                if self.flow.duplicate_acks_owed != 0 {
                    self.describe_duplicate(&mut headers);
                }
                headers.seq = self.bare_seq();
                (self.flow.sender.next, 0)
            }
            Plan::Unmarked(ack) => {
                self.describe_unmarked(&mut headers, ack);
                (self.flow.sender.next, 0)
            }
            Plan::Probe => {
                self.flow.status.remove(Status::SEND_PROBE);
                headers.seq = self.flow.sender.unacknowledged - 1;
                (self.flow.sender.next, 0)
            }
        };
        let written =
            payload::write(&headers, self.flow.end.incoming(), &mut cursor, len, frame, turn.offloads)?;
        if matches!(plan, Plan::Next { .. } | Plan::Again(_)) {
            if matches!(plan, Plan::Next { .. }) {
                self.flow.sender.next = cursor;
            }
            self.account_for(len, turn);
        }
        Ok(written)
    }

    /// A segment that takes sequence numbers is going, with `len` bytes of data.
    #[inline]
    fn account_for(&mut self, len: u32, turn: &Turn) {
        if self.flow.status.contains(Status::PACED) {
            self.rare.pacer.charge(len, turn.now);
        }
        self.counters.bytes_sent += u64::from(len);
        self.start_timer();
        // The ACK of a lone segment may be delayed for as long as the retransmission timeout, so
        // it is worth a probe only on a path that is known to lose some.
        if self.flow.outstanding() > self.flow.sender.mss.into()
            || self.flow.status.contains(Status::HAS_REPAIRED)
        {
            self.start_probe_timer();
        }
    }

    /// The number for a segment with no data: the highest sent that the peer's window admits.
    pub(crate) fn bare_seq(&self) -> Seq {
        let sender = &self.flow.sender;
        sender.unacknowledged + self.flow.outstanding().min(sender.window)
    }
}
