//! What a segment's acknowledgment and window mean for the sending half.

use tasio_queues::{Corrupt, MAX_BACKLOG};
use tasio_wire::{Flags, Segment};

use crate::entry::FlowEntry;
use crate::flow::Status;
use crate::{CongestionSignal, DropReason, FlowEvents, Instant, autotune};

/// A client that sizes its writes by the window is asked to queue at least this many segments beyond the congestion
/// window.
const SEGMENTS_AHEAD: u32 = 10;

impl FlowEntry<'_> {
    #[inline]
    pub(crate) fn handle_ack(&mut self, segment: &Segment<'_>, now: Instant) -> Result<(), DropReason> {
        let headers = &segment.headers;
        let outstanding = self.flow.outstanding();
        let unacknowledged = self.flow.sender.unacknowledged;
        let newly = headers.ack - unacknowledged;
        if newly > outstanding {
            // Reordering brings old ACKs, but none older than the most that is ever in flight.
            let merely_old = unacknowledged - headers.ack <= MAX_BACKLOG;
            return if merely_old { Ok(()) } else { Err(DropReason::BadAck) };
        }
        self.flow.status.insert(Status::ACK_SEEN);
        let was_shut = self.flow.sender.window == 0;
        let window_changed = self.update_window(segment, newly != 0);
        if newly != 0 || outstanding == 0 {
            self.flow.sender.progress_at = now.millis();
        }
        if newly != 0 || window_changed {
            self.publish_send_window();
        }
        if newly != 0 {
            self.advance(newly, now)?;
        }
        if !headers.options.sack.is_empty()
            || self.flow.status.intersects(Status::RETRANSMITTING | Status::REDUCED | Status::FORCED)
        {
            self.recover(headers, newly, now);
        }
        // With SACK, a duplicate ACK without blocks only means that the peer received something twice.
        if !self.flow.has(Status::SACK)
            && newly == 0
            && outstanding != 0
            && segment.seq_len() == 0
            && !window_changed
            && !was_shut
        {
            self.count_duplicate(now);
        }
        if headers.flags.contains(Flags::ECE) && self.flow.has(Status::ECN) && outstanding != 0 {
            self.handle_echo(newly, now);
        }
        if (newly != 0 || window_changed && was_shut) && self.flow.take(Status::BACKED_OFF) {
            self.raise(FlowEvents::NEEDS_TIMER);
        }
        if (newly != 0 || window_changed) && self.has_more_to_send() {
            self.make_ready();
        }
        Ok(())
    }

    /// Marks slow a flow down at most once in a window of data (RFC 3168, 6.1.2).
    #[cold]
    fn handle_echo(&mut self, newly: u32, now: Instant) {
        self.cold.marked = self.cold.marked.saturating_add(newly);
        self.cold.recovery.undo = None;
        if !self.flow.has(Status::REDUCED) {
            self.reduce_window(CongestionSignal::Mark, now);
        }
    }

    /// Tells the client how many bytes to keep in its send buffer. That is more than the congestion window, which grows
    /// only while it is the limit, but no more than the peer's window.
    #[inline]
    pub(crate) fn publish_send_window(&self) {
        let sender = &self.flow.sender;
        let ahead = (sender.congestion_window / 2).max(SEGMENTS_AHEAD * u32::from(sender.mss));
        let window = sender.congestion_window.saturating_add(ahead).min(sender.window);
        if let Some(stream) = self.flow.buffers.send().stream() {
            stream.set_window(window);
        }
    }

    #[inline]
    fn has_more_to_send(&self) -> bool {
        let buffer = self.flow.buffers.send();
        buffer.is_finished() || buffer.written() != self.flow.sender.next
    }

    /// Takes the peer's window from a segment that is no older than the last to set it, and returns whether it changed.
    /// A zero window is updated by any segment, or a peer whose sequence numbers have stepped back could never open it.
    #[inline]
    fn update_window(&mut self, segment: &Segment<'_>, advances: bool) -> bool {
        let (headers, sender) = (&segment.headers, &mut self.flow.sender);
        if !advances && headers.seq < sender.window_seq && sender.window != 0 {
            return false;
        }
        sender.window_seq = headers.seq;
        let window = u32::from(headers.window) << self.flow.send_scale;
        std::mem::replace(&mut sender.window, window) != window
    }

    #[inline]
    fn advance(&mut self, newly: u32, now: Instant) -> Result<(), Corrupt> {
        let covers_fin = self.flow.has(Status::FIN_SENT) && newly == self.flow.outstanding();
        let buffer = self.flow.buffers.send();
        let sender = &mut self.flow.sender;
        let bytes = newly - u32::from(covers_fin);
        // A walk that meets a corrupt extent must leave the cursor in step with the numbers.
        let mut oldest = sender.oldest;
        buffer.release(&mut oldest, bytes)?;
        sender.oldest = oldest;
        // The two cursors may name the same byte through different extents, and the earlier extent has just been freed.
        if sender.next == oldest {
            sender.next = oldest;
        }
        sender.unacknowledged += newly;
        if buffer.should_wake_writer(sender.oldest) {
            self.raise(FlowEvents::WRITABLE);
        }
        if autotune::is_due(oldest, bytes) {
            let rtt = self.cold.recovery.reordering.smoothed_rtt;
            self.cold.send_meter.tune_send(self.flow.buffers.send(), oldest, rtt, now);
        }
        if covers_fin {
            self.raise(FlowEvents::FIN_ACKED);
        }
        if self.flow.has(Status::TIMING) && self.cold.timed.0 <= self.flow.sender.unacknowledged {
            self.finish_timing(now);
        }
        if !self.flow.has(Status::RECOVERING) {
            self.flow.sender.duplicate_acks = 0;
            self.report_growth(bytes, now);
        }
        Ok(())
    }

    /// Reports acknowledged bytes to congestion control, but only while its limit holds the flow back (RFC 7661).
    #[inline]
    pub(crate) fn report_growth(&mut self, bytes: u32, now: Instant) {
        if self.flow.has(Status::LIMITED) {
            let paced = self.flow.has(Status::PACED);
            let sender = &mut self.flow.sender;
            sender.unreported = sender.unreported.saturating_add(bytes);
            if sender.unreported >= sender.congestion_window / 2
                || paced && self.cold.report_at.is_some_and(|due| due <= now)
            {
                self.raise(FlowEvents::FEEDBACK);
            }
        }
    }

    pub(crate) fn finish_timing(&mut self, now: Instant) {
        self.flow.status.remove(Status::TIMING);
        self.cold.rtt = Some(now - self.cold.timed.1);
        self.raise(FlowEvents::FEEDBACK);
    }

    /// The timed segment would give a false sample, so the next new one is timed instead.
    pub(crate) fn stop_timing(&mut self) {
        if self.flow.take(Status::TIMING) {
            self.flow.status.insert(Status::WANTS_RTT);
        }
    }
}
