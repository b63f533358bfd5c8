//! Fills in the headers of an outgoing segment, and updates the flow's state to match them.

use tasio_queues::{Corrupt, Cursor, MAX_BACKLOG};
use tasio_wire::{Ecn, Flags, Headers, Seq, TcpOptions, Timestamps};

use crate::entry::FlowEntry;
use crate::flow::Status;
use crate::transmit::Pass;
use crate::{FlowEvents, Instant};

impl FlowEntry<'_> {
    #[inline]
    pub(crate) fn describe_next(
        &mut self,
        headers: &mut Headers,
        len: u32,
        last: bool,
        fin: bool,
        now: Instant,
    ) -> (Cursor, u32) {
        let end = self.flow.sender.highest + len + u32::from(fin);
        headers.seq = self.flow.sender.highest;
        headers.flags.set(Flags::PSH, last && len != 0);
        self.weigh_segment(len, last);
        if self.flow.outstanding() == 0 {
            self.flow.sender.progress_at = now.millis();
        }
        self.flow.sender.highest = end;
        self.flow.status.remove(Status::FORCED);
        // Only new data is ECN-capable (RFC 3168, 6.1.5) or timed (Karn's rule).
        if self.flow.has(Status::ECN) {
            headers.ecn = Ecn::Capable0;
            headers.flags.set(Flags::CWR, self.flow.take(Status::SEND_CWR));
        }
        if self.flow.has(Status::WANTS_RTT) && !self.cold.pacer.is_in_pair() {
            self.flow.status.remove(Status::WANTS_RTT);
            self.flow.status.insert(Status::TIMING);
            self.cold.timed = (end, now);
        }
        if fin {
            headers.flags.insert(Flags::FIN);
            self.flow.status.insert(Status::FIN_SENT);
            self.raise(FlowEvents::FIN_SENT);
        }
        (self.flow.sender.next, len)
    }

    #[cold]
    pub(crate) fn describe_duplicate(&mut self, headers: &mut Headers) {
        self.flow.duplicate_acks_owed -= 1;
        if self.flow.has(Status::SACK) {
            headers.options.sack = self.cold.reassembly.report();
            self.flow.duplicate_acks_owed =
                self.flow.duplicate_acks_owed.max(self.cold.reassembly.has_unreported().into());
        }
    }

    /// DCTCP counts marked bytes and not which they were, so two ACKs are enough for any burst.
    #[cold]
    pub(crate) fn describe_unmarked(&mut self, headers: &mut Headers, ack: Seq) {
        let receiver = &mut self.flow.receiver;
        receiver.acknowledged = ack;
        headers.window = u16::try_from((receiver.edge - ack) >> self.flow.receive_scale).unwrap_or(u16::MAX);
        headers.seq = self.acceptable_seq();
        headers.ack = ack;
        headers.flags = Flags::ACK;
        self.flow.status.insert(Status::ACK_NOW | Status::ECHO_CONGESTION);
    }

    /// The headers common to every segment. Sending them settles any ACK that is owed.
    #[inline]
    pub(crate) fn headers(&mut self, window: u16, pass: &Pass) -> Headers {
        self.flow.status.remove(Status::ACK_NOW);
        self.flow.status.insert(Status::ACKED_SINCE);
        self.flow.receiver.acknowledged = self.flow.receiver.next;
        let status = self.flow.status;
        if status.contains(Status::COUNTS_MARKS) {
            self.flow.status.remove(Status::ECHO_CONGESTION);
        }
        let flow = &*self.flow;
        let mut options = TcpOptions::default();
        if status.contains(Status::TIMESTAMPS) {
            let value = pass.timestamp.wrapping_add(flow.timestamp_offset);
            options.timestamps = Some(Timestamps { value, echo: flow.receiver.timestamp });
        }
        if status.contains(Status::HAS_GAPS | Status::SACK) {
            options.sack = self.cold.reassembly.latest();
        }
        let flags =
            if status.contains(Status::ECHO_CONGESTION) { Flags::ACK | Flags::ECE } else { Flags::ACK };
        Headers {
            local_mac: pass.mac,
            remote_mac: flow.remote_mac,
            tuple: flow.tuple(self.cold),
            ack: flow.receiver.next,
            flags,
            window,
            options,
            ..Headers::default()
        }
    }

    /// Whether the receive buffer is under half full. If not, the client is asked for a kick once it is.
    #[inline]
    pub(crate) fn has_receive_room(&self) -> bool {
        let buffer = self.flow.buffers.receive();
        buffer.drains_below(self.flow.receiver.cursor, buffer.limit().div_ceil(2))
    }

    /// Moves the window's edge as far as the client's reading allows, and returns the window field.
    #[inline]
    pub(crate) fn advertise(&mut self) -> Result<u16, Corrupt> {
        let has_room = self.has_receive_room();
        self.flow.status.set(Status::AWAITS_ROOM, !has_room);
        let is_counted = self.flow.duplicate_acks_owed != 0 && !self.flow.has(Status::SACK);
        let buffer = self.flow.buffers.receive();
        let receiver = &mut self.flow.receiver;
        let scale = self.flow.receive_scale;
        let backlog = receiver.cursor.since(buffer.released());
        if backlog > MAX_BACKLOG {
            return Err(Corrupt("the start of the receive stream"));
        }
        let free = buffer.limit().saturating_sub(backlog).min(u32::from(u16::MAX) << scale);
        // RFC 9293, 3.8.6.2.2: a small window opens only by whole segments. Without SACK, duplicate ACKs must keep the
        // same window, or the peer would not count them as duplicates.
        let step = if has_room { 0 } else { self.flow.sender.mss.into() };
        if free >= (receiver.edge - receiver.next) + step && !is_counted {
            receiver.edge = receiver.next + free;
        }
        Ok(u16::try_from((receiver.edge - receiver.next) >> scale).unwrap_or(u16::MAX))
    }
}
