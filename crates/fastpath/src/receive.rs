//! One arriving segment of a synchronised connection (RFC 9293, 3.10.7.4).

use std::time::Duration;

use tasio_queues::Corrupt;
use tasio_wire::{Ecn, Flags, Headers, SackBlock, Segment, Seq};

use crate::flow::{Active, Status};
use crate::{DropReason, FlowEvents, Instant, Medium, autotune};

/// What the fast path made of one segment.
pub(crate) enum Verdict {
    Accepted,
    ToSlowPath,
    Dropped(DropReason),
}

/// After this long idle, a peer's clock may have gone half way round (RFC 7323, 5.5).
const TIMESTAMP_LIFE_MS: u32 = 24 * 24 * 3600 * 1000;

/// Two ends that disagree would otherwise answer each other's ACKs for ever. Window probes and
/// keepalives come further apart than this.
const REFUSAL_GAP: Duration = Duration::from_millis(100);

/// One ACK with blocks says all, and the others are in case it is lost.
const REPORTS_PER_BURST: u8 = 3;

impl From<Corrupt> for DropReason {
    fn from(_: Corrupt) -> Self {
        Self::CorruptStream
    }
}

impl Active<'_> {
    #[inline]
    pub(crate) fn handle_segment(&mut self, segment: &Segment<'_>, medium: Medium, now: Instant) -> Verdict {
        if medium != self.flow.medium() {
            return Verdict::Dropped(DropReason::WrongPort);
        }
        if segment.headers.flags.intersects(Flags::SYN | Flags::RST) {
            return Verdict::ToSlowPath;
        }
        match self.take_segment(segment, now) {
            Ok(()) => Verdict::Accepted,
            Err(reason) => {
                self.answer_refusal(reason, segment, now);
                Verdict::Dropped(reason)
            }
        }
    }

    #[inline]
    fn take_segment(&mut self, segment: &Segment<'_>, now: Instant) -> Result<(), DropReason> {
        self.check_acceptable(segment, now)?;
        self.handle_ack(segment, now)?;
        self.note_timestamp(&segment.headers);
        if segment.seq_len() == 0 {
            return Ok(());
        }
        self.note_congestion_mark(segment);
        self.handle_payload(segment, now)
    }

    #[inline]
    fn check_acceptable(&self, segment: &Segment<'_>, now: Instant) -> Result<(), DropReason> {
        let (headers, flow) = (&segment.headers, &*self.flow);
        if !headers.flags.contains(Flags::ACK) {
            return Err(DropReason::NoAck);
        }
        if let Some(timestamps) =
            headers.options.timestamps.filter(|_| flow.status.contains(Status::TIMESTAMPS))
            && timestamps.value.wrapping_sub(flow.receiver.timestamp).cast_signed() < 0
            && now.millis().wrapping_sub(flow.sender.progress_at) < TIMESTAMP_LIFE_MS
        {
            return Err(DropReason::OldTimestamp);
        }
        // A segment at the very edge is let in, so that its ACK counts when the window is shut.
        let (next, window) = (flow.receiver.next, flow.receiver.edge - flow.receiver.next);
        if headers.seq.is_within(next, window + 1)
            || (next - 1).is_within(headers.seq, segment.seq_len().saturating_sub(1))
        {
            Ok(())
        } else if headers.seq < next {
            Err(DropReason::Duplicate)
        } else {
            Err(DropReason::OutOfWindow)
        }
    }

    #[cold]
    fn answer_refusal(&mut self, reason: DropReason, segment: &Segment<'_>, now: Instant) {
        let reason = match reason {
            DropReason::Duplicate => {
                self.report_duplicate(segment.headers.seq, segment.seq_len());
                self.salvage_ack(segment, now).err().unwrap_or(reason)
            }
            _ => reason,
        };
        match reason {
            DropReason::CorruptStream => self.notice(FlowEvents::CORRUPT),
            DropReason::NoReader => self.notice(FlowEvents::UNWANTED_DATA),
            DropReason::NoAck => {}
            _ if segment.seq_len() != 0 => self.acknowledge_now(),
            _ => self.challenge(now),
        }
    }

    /// Sends an ACK unless one has just gone for a like reason (RFC 5961, 7). The allowance is the
    /// flow's own, since one shared by all would tell a peer about the others.
    pub(crate) fn challenge(&mut self, now: Instant) {
        if now >= self.rare.quiet_until {
            self.rare.quiet_until = now + REFUSAL_GAP;
            self.acknowledge_now();
        }
    }

    /// RFC 2883. One stale byte is a keepalive, and no retransmission.
    fn report_duplicate(&mut self, start: Seq, len: u32) {
        if self.flow.status.contains(Status::SACK) && len > 1 {
            self.rare.reassembly.duplicate = Some(SackBlock { start, end: start + len });
            self.flow.duplicate_acks_owed = self.flow.duplicate_acks_owed.max(1);
        }
    }

    /// Takes a new acknowledgment from a segment that is only just too old. When both windows have
    /// shrunk under what is in flight, all that the two ends send each other is like that.
    fn salvage_ack(&mut self, segment: &Segment<'_>, now: Instant) -> Result<(), DropReason> {
        let (headers, flow) = (&segment.headers, &*self.flow);
        let recent = flow.receiver.next - headers.seq <= u16::MAX.into();
        if recent && headers.ack.is_within(flow.sender.unacknowledged + 1, flow.outstanding()) {
            self.handle_ack(segment, now)?;
        }
        Ok(())
    }

    /// Echo the oldest segment that the next ACK covers (RFC 7323, 4.3).
    #[inline]
    fn note_timestamp(&mut self, headers: &Headers) {
        let receiver = &mut self.flow.receiver;
        if let Some(timestamps) = headers.options.timestamps.filter(|_| headers.seq <= receiver.acknowledged)
        {
            receiver.timestamp = timestamps.value;
        }
    }

    /// RFC 3168, 6.1.3.
    #[inline]
    fn note_congestion_mark(&mut self, segment: &Segment<'_>) {
        let (headers, status) = (&segment.headers, self.flow.status);
        if headers.flags.contains(Flags::CWR) && !status.contains(Status::COUNTS_MARKS) {
            self.flow.status.remove(Status::ECHO_CONGESTION);
        }
        if headers.ecn == Ecn::CongestionExperienced && status.contains(Status::ECN) {
            let before = if status.contains(Status::ECHO_CONGESTION) { self.rare.marks_to_echo } else { 0 };
            self.rare.marks_to_echo = before.saturating_add(segment.seq_len());
            self.flow.status.insert(Status::ECHO_CONGESTION);
            self.acknowledge_now();
        }
    }

    #[inline]
    fn handle_payload(&mut self, segment: &Segment<'_>, now: Instant) -> Result<(), DropReason> {
        let (seq, receiver) = (segment.headers.seq, &self.flow.receiver);
        if self.flow.status.contains(Status::FIN_RECEIVED) {
            return Err(DropReason::OutOfWindow);
        }
        let start = seq.max(receiver.next);
        let fresh = &segment.payload[(start - seq) as usize..];
        let data = &fresh[..fresh.len().min((receiver.edge - start) as usize)];
        let fin = segment.headers.flags.contains(Flags::FIN) && data.len() == fresh.len();
        if data.is_empty() && !fin {
            return Err(DropReason::OutOfWindow);
        }
        if !data.is_empty() && self.flow.status.contains(Status::NO_READER) {
            return Err(DropReason::NoReader);
        }
        if start == receiver.next {
            self.take_in_order(data, fin, segment.headers.flags.contains(Flags::PSH), now)
        } else {
            self.take_early(start, data, fin)
        }
    }

    #[inline]
    fn take_in_order(
        &mut self,
        data: &[u8],
        fin: bool,
        pushed: bool,
        now: Instant,
    ) -> Result<(), DropReason> {
        let is_end = pushed || self.flow.status.contains(Status::HAS_GAPS);
        let (pipe, receiver) = (self.flow.end.outgoing(), &mut self.flow.receiver);
        let start = receiver.cursor;
        let stored = pipe.reserve(receiver.cursor, length(data))?;
        if stored == 0 && !data.is_empty() {
            return Err(DropReason::NoMemory);
        }
        pipe.write(&mut receiver.cursor, &data[..stored as usize])?;
        receiver.next += stored;
        self.counters.bytes_received += u64::from(stored);

        let mut fin = fin && stored == length(data);
        if self.flow.status.contains(Status::HAS_GAPS) && !fin {
            fin = self.close_gap()?;
        }
        self.flow.end.outgoing().publish(self.flow.receiver.cursor);
        self.notice(if is_end { FlowEvents::READABLE | FlowEvents::PUSHED } else { FlowEvents::READABLE });
        if autotune::is_due(self.flow.receiver.cursor, self.flow.receiver.cursor.since(start)) {
            self.tune_receive_buffer(now);
        }

        // RFC 9293, 3.8.6.3: at least every second full segment, and before the window runs out.
        let receiver = &self.flow.receiver;
        let mss = u32::from(self.flow.sender.mss);
        if fin {
            self.take_fin();
        } else if receiver.next - receiver.acknowledged > mss || receiver.edge - receiver.next < mss {
            self.acknowledge_now();
        } else {
            self.acknowledge_later(now);
        }
        Ok(())
    }

    /// Takes in what arrived early and now follows on, and says whether the FIN is next.
    #[cold]
    fn close_gap(&mut self) -> Result<bool, Corrupt> {
        let (receiver, reassembly) = (&mut self.flow.receiver, &mut self.rare.reassembly);
        let joined = reassembly.advance(receiver.next) - receiver.next;
        self.flow.end.outgoing().walk(&mut receiver.cursor, joined, |_| ())?;
        receiver.next += joined;
        self.counters.bytes_received += u64::from(joined);
        let fin = reassembly.fin.take_if(|fin| *fin <= receiver.next) == Some(receiver.next);
        self.flow.status.set(Status::HAS_GAPS, !reassembly.is_empty());
        self.flow.end.outgoing().set_has_out_of_order(!reassembly.is_empty());
        // Sent now, more would repeat the new number, and tell of a loss that has not happened.
        self.flow.duplicate_acks_owed =
            (self.flow.status.contains(Status::SACK) && reassembly.has_news()).into();
        // RFC 5681, 4.2: the sender is recovering, and waits for this.
        self.acknowledge_now();
        Ok(fin)
    }

    fn take_fin(&mut self) {
        let receiver = &mut self.flow.receiver;
        receiver.next += 1;
        receiver.edge = receiver.edge.max(receiver.next);
        self.flow.status.insert(Status::FIN_RECEIVED);
        self.flow.status.remove(Status::HAS_GAPS);
        self.flow.end.outgoing().finish();
        self.notice(FlowEvents::FIN_RECEIVED);
        self.acknowledge_now();
    }

    /// Puts a segment that is ahead of a gap where it will belong, unseen by the client.
    #[cold]
    fn take_early(&mut self, start: Seq, data: &[u8], fin: bool) -> Result<(), DropReason> {
        let most = if self.flow.status.contains(Status::SACK) { REPORTS_PER_BURST } else { u8::MAX };
        self.flow.duplicate_acks_owed = self.flow.duplicate_acks_owed.saturating_add(1).min(most);
        self.make_ready();
        let range = SackBlock { start, end: start + length(data) };
        if !data.is_empty() {
            if !self.rare.reassembly.has_room_for(range) {
                return Err(DropReason::TooManyGaps);
            }
            if self.rare.reassembly.holds(range) {
                self.report_duplicate(start, length(data));
            }
            let (pipe, next, mut cursor) =
                (self.flow.end.outgoing(), self.flow.receiver.next, self.flow.receiver.cursor);
            if pipe.reserve(cursor, range.end - next)? < range.end - next {
                return Err(DropReason::NoMemory);
            }
            pipe.walk(&mut cursor, start - next, |_| ())?;
            pipe.write(&mut cursor, data)?;
            pipe.set_has_out_of_order(true);
            self.rare.reassembly.insert(range);
        }
        if fin {
            self.rare.reassembly.fin = Some(range.end);
        }
        self.flow.status.insert(Status::HAS_GAPS);
        self.counters.out_of_order += 1;
        Ok(())
    }
}

#[expect(clippy::cast_possible_truncation, reason = "an IP packet is under 64 KiB")]
fn length(payload: &[u8]) -> u32 {
    payload.len() as u32
}
