//! One arriving segment of a synchronised connection (RFC 9293, 3.10.7.4).

use std::time::Duration;

use tasio_queues::Corrupt;
use tasio_wire::{Ecn, Flags, Headers, SackBlock, Segment, Seq};

use crate::entry::FlowEntry;
use crate::flow::Status;
use crate::{DropReason, FlowEvents, Instant, Medium, SocketBuffers, autotune};

/// What the fast path made of one segment.
pub(crate) enum Verdict {
    Accepted,
    ToSlowPath,
    Dropped(DropReason),
}

/// After this long idle, a peer's clock may have gone half way round (RFC 7323, 5.5).
const TIMESTAMP_LIFE_MS: u32 = 24 * 24 * 3600 * 1000;

/// The least time between challenge ACKs. Two ends that disagree would otherwise answer each other's ACKs for ever.
/// Window probes and keepalives come further apart than this.
const CHALLENGE_ACK_GAP: Duration = Duration::from_millis(100);

/// With SACK, the most duplicate ACKs for one burst. The first has all the blocks, and the others are in case it is
/// lost.
const MAX_DUPLICATE_ACKS: u8 = 3;

impl From<Corrupt> for DropReason {
    fn from(_: Corrupt) -> Self {
        Self::CorruptStream
    }
}

impl FlowEntry<'_> {
    #[inline]
    pub(crate) fn handle_segment(&mut self, segment: &Segment<'_>, medium: Medium, now: Instant) -> Verdict {
        if medium != self.flow.medium() {
            return Verdict::Dropped(DropReason::WrongMedium);
        }
        // Urgent data is left to the kernel, where there is one.
        let flags = segment.headers.flags;
        if flags.intersects(Flags::SYN | Flags::RST)
            || flags.contains(Flags::URG) && self.flow.buffers.is_taken_over()
        {
            return Verdict::ToSlowPath;
        }
        match self.process_segment(segment, now) {
            Ok(()) => Verdict::Accepted,
            Err(reason) => {
                self.handle_drop(reason, segment, now);
                Verdict::Dropped(reason)
            }
        }
    }

    #[inline]
    fn process_segment(&mut self, segment: &Segment<'_>, now: Instant) -> Result<(), DropReason> {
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
        if flow.has(Status::TIMESTAMPS)
            && let Some(timestamps) = headers.options.timestamps
            && timestamps.value.wrapping_sub(flow.receiver.timestamp).cast_signed() < 0
            && flow.receiver.timestamp != 0
            && now.millis().wrapping_sub(flow.sender.progress_at) < TIMESTAMP_LIFE_MS
        {
            return Err(DropReason::OldTimestamp);
        }
        // A segment at the very edge is let in, so that its ACK counts when the window is shut.
        let next = flow.receiver.next;
        let window = flow.receiver.edge - flow.receiver.next;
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
    fn handle_drop(&mut self, reason: DropReason, segment: &Segment<'_>, now: Instant) {
        let reason = match reason {
            DropReason::Duplicate => {
                self.report_duplicate(segment.headers.seq, segment.seq_len());
                self.take_ack_of_old_segment(segment, now).err().unwrap_or(reason)
            }
            _ => reason,
        };
        match reason {
            DropReason::CorruptStream => self.raise(FlowEvents::CORRUPT),
            DropReason::NoReader => self.raise(FlowEvents::UNWANTED_DATA),
            DropReason::NoAck => {}
            _ if segment.seq_len() != 0 => self.acknowledge_now(),
            _ => self.challenge(now),
        }
    }

    /// Sends a challenge ACK, unless one has just been sent (RFC 5961, 7). The rate limit is per flow, since a shared
    /// one would let a peer infer the other flows' traffic.
    pub(crate) fn challenge(&mut self, now: Instant) {
        if now >= self.cold.next_challenge_at {
            self.cold.next_challenge_at = now + CHALLENGE_ACK_GAP;
            self.acknowledge_now();
        }
    }

    /// Queues a D-SACK block (RFC 2883). A single old byte is a keepalive, and is not reported.
    fn report_duplicate(&mut self, start: Seq, len: u32) {
        if self.flow.has(Status::SACK) && len > 1 {
            self.cold.reassembly.duplicate = Some(SackBlock::new(start, len));
            self.flow.duplicate_acks_owed = self.flow.duplicate_acks_owed.max(1);
        }
    }

    /// Takes a new acknowledgment from a segment whose sequence number is slightly too old. When both windows have
    /// shrunk below what is in flight, every segment is like that, and the flow would otherwise stall.
    fn take_ack_of_old_segment(&mut self, segment: &Segment<'_>, now: Instant) -> Result<(), DropReason> {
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
        if let Some(timestamps) = headers.options.timestamps
            && headers.seq <= self.flow.receiver.acknowledged
        {
            self.flow.receiver.timestamp = timestamps.value;
        }
    }

    /// RFC 3168, 6.1.3.
    #[inline]
    fn note_congestion_mark(&mut self, segment: &Segment<'_>) {
        let headers = &segment.headers;
        let status = self.flow.status;
        if headers.flags.contains(Flags::CWR) && !status.contains(Status::COUNTS_MARKS) {
            self.flow.status.remove(Status::ECHO_CONGESTION);
        }
        if headers.ecn == Ecn::CongestionExperienced && status.contains(Status::ECN) {
            let before = if status.contains(Status::ECHO_CONGESTION) { self.cold.marks_to_echo } else { 0 };
            self.cold.marks_to_echo = before.saturating_add(segment.seq_len());
            self.flow.status.insert(Status::ECHO_CONGESTION);
            self.acknowledge_now();
        }
    }

    #[inline]
    fn handle_payload(&mut self, segment: &Segment<'_>, now: Instant) -> Result<(), DropReason> {
        let seq = segment.headers.seq;
        let receiver = &self.flow.receiver;
        if self.flow.has(Status::FIN_RECEIVED) {
            return Err(DropReason::OutOfWindow);
        }
        let start = seq.max(receiver.next);
        let fresh = &segment.payload[(start - seq) as usize..];
        let data = &fresh[..fresh.len().min((receiver.edge - start) as usize)];
        let fin = segment.headers.flags.contains(Flags::FIN) && data.len() == fresh.len();
        if data.is_empty() && !fin {
            return Err(DropReason::OutOfWindow);
        }
        if !data.is_empty() && self.flow.has(Status::NO_READER) {
            return Err(DropReason::NoReader);
        }
        if start == receiver.next {
            self.receive_in_order(data, fin, segment.headers.flags.contains(Flags::PSH), now)
        } else {
            self.receive_out_of_order(start, data, fin)
        }
    }

    #[inline]
    fn receive_in_order(
        &mut self,
        data: &[u8],
        fin: bool,
        push: bool,
        now: Instant,
    ) -> Result<(), DropReason> {
        self.weigh_segment(length(data), push);
        let has_gaps = self.flow.has(Status::HAS_GAPS);
        let is_end = push || has_gaps;
        let buffer = self.flow.buffers.receive();
        let receiver = &mut self.flow.receiver;
        let start = receiver.cursor;
        let stored = buffer.reserve(receiver.cursor, length(data), has_gaps)?;
        if stored == 0 && !data.is_empty() {
            return Err(DropReason::NoMemory);
        }
        buffer.write(&mut receiver.cursor, &data[..stored as usize])?;
        receiver.next += stored;
        self.counters.bytes_received += u64::from(stored);

        let mut fin = fin && stored == length(data);
        if has_gaps && !fin {
            fin = self.close_gap()?;
        }
        self.flow.buffers.receive().publish(self.flow.receiver.cursor);
        self.raise(if is_end { FlowEvents::READABLE | FlowEvents::PUSHED } else { FlowEvents::READABLE });
        if autotune::is_due(self.flow.receiver.cursor, self.flow.receiver.cursor.since(start)) {
            let rtt = self.cold.recovery.reordering.smoothed_rtt;
            self.cold.receive_meter.tune_receive(self.flow.buffers.receive(), rtt, now);
        }

        // RFC 9293, 3.8.6.3: at least every second full segment, and before the window runs out.
        let receiver = &self.flow.receiver;
        let mss = u32::from(self.flow.sender.mss);
        if fin {
            self.receive_fin();
        } else if receiver.next - receiver.acknowledged > mss || receiver.edge - receiver.next < mss {
            self.acknowledge_now();
        } else {
            self.acknowledge_later(now);
        }
        Ok(())
    }

    /// Advances over the out-of-order data that has become contiguous, and returns whether a FIN follows it.
    #[cold]
    fn close_gap(&mut self) -> Result<bool, Corrupt> {
        let (receiver, reassembly) = (&mut self.flow.receiver, &mut self.cold.reassembly);
        let joined = reassembly.advance(receiver.next) - receiver.next;
        self.flow.buffers.receive().walk(&mut receiver.cursor, joined, |_| ())?;
        receiver.next += joined;
        self.counters.bytes_received += u64::from(joined);
        let fin = reassembly.fin.take_if(|fin| *fin <= receiver.next) == Some(receiver.next);
        self.flow.status.set(Status::HAS_GAPS, !reassembly.is_empty());
        self.flow.buffers.receive().set_has_out_of_order(!reassembly.is_empty());
        // Duplicate ACKs that were still owed would now repeat the new number, and signal a loss that has not happened.
        self.flow.duplicate_acks_owed = (self.flow.has(Status::SACK) && reassembly.has_unreported()).into();
        // RFC 5681, 4.2: the sender is recovering, and waits for this.
        self.acknowledge_now();
        Ok(fin)
    }

    fn receive_fin(&mut self) {
        match &self.flow.buffers {
            SocketBuffers::Streams(end) => {
                let receiver = &mut self.flow.receiver;
                receiver.next += 1;
                receiver.edge = receiver.edge.max(receiver.next);
                end.outgoing().finish();
                self.flow.status.insert(Status::FIN_RECEIVED);
                self.flow.status.remove(Status::HAS_GAPS);
            }
            // The kernel must still see the FIN, so the peer is not told that it has come.
            SocketBuffers::Rings(memory) => {
                memory.handover().set_fin();
                memory.receive_buffer().ring().seal();
            }
        }
        self.raise(FlowEvents::FIN_RECEIVED);
        self.acknowledge_now();
    }

    /// Stores an out-of-order segment at its place in the receive buffer, without publishing it to the client.
    #[cold]
    fn receive_out_of_order(&mut self, start: Seq, data: &[u8], fin: bool) -> Result<(), DropReason> {
        let max = if self.flow.has(Status::SACK) { MAX_DUPLICATE_ACKS } else { u8::MAX };
        self.flow.duplicate_acks_owed = self.flow.duplicate_acks_owed.saturating_add(1).min(max);
        self.make_ready();
        let range = SackBlock::new(start, length(data));
        if !data.is_empty() {
            if !self.cold.reassembly.has_room_for(range) {
                return Err(DropReason::TooManyGaps);
            }
            if self.cold.reassembly.around(range).is_some() {
                self.report_duplicate(start, length(data));
            }
            let buffer = self.flow.buffers.receive();
            let next = self.flow.receiver.next;
            let mut cursor = self.flow.receiver.cursor;
            if buffer.reserve(cursor, range.end - next, self.flow.has(Status::HAS_GAPS))? < range.end - next {
                return Err(DropReason::NoMemory);
            }
            buffer.walk(&mut cursor, start - next, |_| ())?;
            buffer.write(&mut cursor, data)?;
            buffer.set_has_out_of_order(true);
            self.cold.reassembly.insert(range);
        }
        if fin {
            self.cold.reassembly.fin = Some(range.end);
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
