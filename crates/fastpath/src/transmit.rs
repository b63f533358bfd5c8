//! Turns what clients have written into segments, and sends the ACKs that no data carries.

use tasio_queues::{Corrupt, MAX_BACKLOG};
use tasio_wire::{Flags, FrameSink, Headers, Mac, Offloads, SackBlock, Seq};

use crate::entry::FlowEntry;
use crate::flow::Status;
use crate::offload::{MIN_TO_OFFLOAD, Written, write_frame};
use crate::prefetch::prefetch_payload;
use crate::{BURST, FastPath, FlowEvents, FlowId, Instant, Medium};

/// How many segments a flow sends before the next flow in the queue is served.
const QUANTUM: usize = 16;

/// The room that four SACK blocks would take from the payload.
const SACK_ROOM: u32 = 36;

/// The values that are the same for every segment of one [`FastPath::poll_transmit`].
pub(crate) struct Pass {
    pub(crate) mac: Mac,
    pub(crate) timestamp: u32,
    now: Instant,
    offloads: Offloads,
}

/// The next segment of a flow.
#[derive(Clone, Copy)]
enum Plan {
    /// Data, or a FIN, from `Sender::next`.
    Next { len: u32, last: bool, fin: bool },
    /// A retransmission of this range.
    Retransmit(SackBlock),
    /// An ACK alone.
    Ack,
    /// For DCTCP: an ACK without ECE for the unmarked bytes up to here. One with ECE for the marked bytes follows.
    Unmarked(Seq),
    /// An ACK with an old sequence number, which the peer must answer.
    Probe,
}

impl FastPath {
    /// Writes up to [`BURST`] segments for `medium` into `sink`, and returns how many.
    pub fn poll_transmit(
        &mut self,
        medium: Medium,
        sink: &mut (impl FrameSink + ?Sized),
        now: Instant,
    ) -> usize {
        let pass = Pass { mac: self.mac, timestamp: self.timestamp(now), now, offloads: sink.offloads() };
        let mut sent = 0;
        while sent < BURST
            && let Some(id) = self.schedule.ready[medium as usize].pop_front()
        {
            self.prefetch_queue(medium);
            let Some(mut entry) = self.entry(id) else { continue };
            if entry.flow.medium() != medium || !entry.flow.take(Status::READY) {
                continue;
            }
            let quota = QUANTUM.min(BURST - sent);
            match entry.transmit(sink, quota, &pass) {
                Ok((count, sink_full)) => {
                    sent += count;
                    if sink_full {
                        break;
                    }
                }
                Err(_) => entry.raise(FlowEvents::CORRUPT),
            }
        }
        self.counters.segments_sent += sent as u64;
        sent
    }

    /// The ACK that a flow still owes, for one that is about to be detached for good.
    pub fn last_ack(&mut self, id: FlowId, now: Instant) -> Option<Headers> {
        let pass = Pass { mac: self.mac, timestamp: self.timestamp(now), now, offloads: Offloads::default() };
        let mut entry =
            self.entry(id).filter(|entry| entry.flow.receiver.acknowledged != entry.flow.receiver.next)?;
        let window = entry.advertise().ok()?;
        Some(Headers { seq: entry.acceptable_seq(), ..entry.headers(window, &pass) })
    }

    /// Prefetches in a pipeline: the state of the flow that is far down the queue, the streams of a nearer one, and the
    /// payload of the nearest.
    #[inline]
    fn prefetch_queue(&self, medium: Medium) {
        let queue = &self.schedule.ready[medium as usize];
        let flow = |ahead| self.flows.get(*queue.get(ahead)?);
        if let Some(&id) = queue.get(16) {
            self.prefetch_flow(id);
        }
        if let Some(flow) = flow(9) {
            flow.buffers.prefetch_to_send(flow.sender.next);
        }
        if let Some(flow) = flow(3) {
            prefetch_payload(flow.buffers.send(), flow.sender.next);
        }
    }
}

impl FlowEntry<'_> {
    /// Sends up to `quota` segments. Returns how many it sent, and whether the sink ran out of room.
    #[inline]
    fn transmit(
        &mut self,
        sink: &mut (impl FrameSink + ?Sized),
        quota: usize,
        pass: &Pass,
    ) -> Result<(usize, bool), Corrupt> {
        let mut sent = 0;
        while sent < quota {
            let Some(mut plan) = self.plan(pass.now)? else {
                if let Some(stream) = self.flow.buffers.send().stream() {
                    stream.mark_caught_up();
                }
                return Ok((sent, false));
            };
            let offloads = pass.offloads;
            let segments =
                if offloads.largest_mss != 0 { self.coalesce(&mut plan, quota - sent, offloads)? } else { 1 };
            let Some(frame) = (if segments == 1 { sink.next_frame() } else { sink.next_long_frame() }) else {
                self.make_ready();
                return Ok((sent, true));
            };
            match self.emit(plan, frame, pass)? {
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
            || status.intersects(Status::FORCED | Status::RETRANSMITTING | Status::ECHO_CONGESTION))
            && let Some(plan) = self.plan_unusual(now)?
        {
            return Ok(Some(plan));
        }
        let probe = status.contains(Status::SEND_PROBE).then_some(Plan::Probe);
        let ack = status.contains(Status::ACK_NOW).then_some(Plan::Ack);
        Ok(self.plan_data(now)?.or(probe).or(ack))
    }

    #[cold]
    fn plan_unusual(&mut self, now: Instant) -> Result<Option<Plan>, Corrupt> {
        let receiver = &self.flow.receiver;
        let marked = self.cold.marks_to_echo;
        if self.flow.has(Status::ECHO_CONGESTION | Status::COUNTS_MARKS)
            && receiver.next - receiver.acknowledged > marked
        {
            return Ok(Some(Plan::Unmarked(receiver.next - marked)));
        }
        // A duplicate ACK counts as one only if it carries no data (RFC 5681, 2).
        if self.flow.duplicate_acks_owed != 0 {
            return Ok(Some(Plan::Ack));
        }
        Ok(self.next_retransmission()?.filter(|_| self.is_due(now)).map(Plan::Retransmit))
    }

    /// Whether pacing lets a segment go now. If not, the flow is queued for the time when it will.
    #[inline]
    fn is_due(&mut self, now: Instant) -> bool {
        if !self.flow.has(Status::PACED) || self.cold.pacer.next() <= now {
            return true;
        }
        if self.cold.pacer.has_own_rate() {
            self.flow.status.insert(Status::LIMITED);
        }
        self.make_ready_at(self.cold.pacer.next());
        false
    }

    #[inline]
    fn plan_data(&mut self, now: Instant) -> Result<Option<Plan>, Corrupt> {
        let (unsent, finished) = self.unsent()?;
        if unsent == 0 && !finished {
            return Ok(None);
        }
        let sender = &self.flow.sender;
        let in_flight = self.flow.outstanding();
        let wanted = unsent.min(self.max_payload());
        if in_flight != 0
            && in_flight + wanted > sender.congestion_window.saturating_add(self.left_network())
            && !self.flow.has(Status::FORCED)
        {
            self.flow.status.insert(Status::LIMITED);
            return Ok(None);
        }
        // RFC 9293, 3.8.6.2.1: less than a segment of window is used only when no ACK is on its way to widen it.
        let len = wanted.min(sender.window.saturating_sub(in_flight));
        if len < wanted && (in_flight != 0 || len == 0) {
            self.start_timer();
            return Ok(None);
        }
        let last = len == unsent;
        Ok(self.is_due(now).then_some(Plan::Next { len, last, fin: finished && last }))
    }

    /// Extends a planned segment with those that would follow it, up to `max` in all, for the device to split. Returns
    /// how many segments the plan then has.
    fn coalesce(&self, plan: &mut Plan, max: usize, offloads: Offloads) -> Result<usize, Corrupt> {
        // With any of these flags, consecutive segments differ or each needs a decision of its own.
        const NO_COALESCING: Status = Status::PACED
            .union(Status::FORCED)
            .union(Status::RETRANSMITTING)
            .union(Status::HAS_GAPS)
            .union(Status::SEND_CWR);
        let sender = &self.flow.sender;
        let mss = u32::from(sender.mss);
        let is_full = matches!(*plan, Plan::Next { len, last: false, .. } if len == mss);
        if !is_full
            || !(MIN_TO_OFFLOAD..=offloads.largest_mss.into()).contains(&mss)
            || self.flow.status.intersects(NO_COALESCING)
        {
            return Ok(1);
        }
        let longest = usize::from(offloads.longest_to(self.flow.tuple(self.cold).remote.ip));
        let fits = longest.saturating_sub(Headers::MAX_SIZE).min(max * usize::from(sender.mss));
        let allowed = sender.window.min(sender.congestion_window).saturating_sub(self.flow.outstanding());
        let limit = allowed.min(fits.try_into().unwrap_or(0));
        let (unsent, finished) = self.unsent()?;
        let len = if unsent <= limit { unsent } else { limit - limit % mss };
        if len <= mss {
            return Ok(1);
        }
        *plan = Plan::Next { len, last: len == unsent, fin: finished && len == unsent };
        Ok(len.div_ceil(mss) as usize)
    }

    /// How much has never been sent, and whether a FIN is to follow it.
    #[inline]
    pub(crate) fn unsent(&self) -> Result<(u32, bool), Corrupt> {
        // Once the FIN has gone the end is fixed, whatever the client writes.
        if self.flow.has(Status::FIN_SENT) {
            return Ok((0, false));
        }
        let buffer = self.flow.buffers.send();
        let outstanding = self.flow.outstanding();
        let finished = buffer.is_finished();
        let backlog = buffer.written().since(self.flow.sender.oldest);
        if (outstanding..=MAX_BACKLOG).contains(&backlog) {
            Ok((backlog - outstanding, finished))
        } else {
            Err(Corrupt("the end of the send stream"))
        }
    }

    #[inline]
    pub(crate) fn max_payload(&self) -> u32 {
        let sacks = self.flow.has(Status::HAS_GAPS | Status::SACK);
        u32::from(self.flow.sender.mss).saturating_sub(if sacks { SACK_ROOM } else { 0 }).max(1)
    }

    #[inline]
    fn start_timer(&mut self) {
        if !self.flow.has(Status::TIMER_RUNS) {
            self.flow.status.insert(Status::TIMER_RUNS);
            self.raise(FlowEvents::NEEDS_TIMER);
        }
    }

    /// Writes the planned segment into `frame`.
    #[inline]
    fn emit(&mut self, plan: Plan, frame: &mut [u8], pass: &Pass) -> Result<Written, Corrupt> {
        let window = self.advertise()?;
        let mut headers = self.headers(window, pass);
        let (mut cursor, len) = match plan {
            Plan::Next { len, last, fin } => self.describe_next(&mut headers, len, last, fin, pass.now),
            Plan::Retransmit(range) => {
                let fin = self.ends_in_fin(range.end);
                headers.seq = range.start;
                headers.flags.set(Flags::FIN, fin);
                let timestamp = pass.timestamp.wrapping_add(self.flow.timestamp_offset);
                (self.record_retransmission(range, timestamp, pass.now)?, range.size() - u32::from(fin))
            }
            Plan::Ack => {
                if self.flow.duplicate_acks_owed != 0 {
                    self.describe_duplicate(&mut headers);
                }
                headers.seq = self.acceptable_seq();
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
            write_frame(&headers, self.flow.buffers.send(), &mut cursor, len, frame, pass.offloads)?;
        if let Plan::Next { .. } = plan {
            self.flow.sender.next = cursor;
        }
        if let Plan::Next { .. } | Plan::Retransmit(_) = plan {
            self.account_for(len, pass);
        }
        Ok(written)
    }

    /// Charges a segment of `len` bytes of data, or a FIN, to the pacer and the counters, and starts its timers.
    #[inline]
    fn account_for(&mut self, len: u32, pass: &Pass) {
        if self.flow.has(Status::PACED) {
            self.cold.pacer.charge(len, pass.now);
        }
        self.counters.bytes_sent += u64::from(len);
        self.start_timer();
        // The ACK of a lone segment may be delayed for as long as the retransmission timeout, so
        // it is worth a probe only on a path that is known to lose some.
        if self.flow.outstanding() > self.flow.sender.mss.into() || self.flow.has(Status::HAS_RETRANSMITTED) {
            self.start_probe_timer();
        }
    }

    /// The sequence number for a segment with no data: the highest sent that the peer's window admits.
    pub(crate) fn acceptable_seq(&self) -> Seq {
        let sender = &self.flow.sender;
        sender.unacknowledged + self.flow.outstanding().min(sender.window)
    }
}
