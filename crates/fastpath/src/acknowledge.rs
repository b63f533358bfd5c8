//! What a segment's acknowledgment and window mean for the sending half.

use tasio_queues::{Corrupt, MAX_BACKLOG};
use tasio_wire::{Flags, Segment};

use crate::flow::{Active, Status};
use crate::{CongestionSignal, DropReason, FlowEvents, Instant, autotune};

/// A client that follows the window is asked for at least this much that cannot yet be sent.
const SEGMENTS_AHEAD: u32 = 10;

impl Active<'_> {
    #[inline]
    pub(crate) fn handle_ack(&mut self, segment: &Segment<'_>, now: Instant) -> Result<(), DropReason> {
        let (headers, outstanding) = (&segment.headers, self.flow.outstanding());
        let unacknowledged = self.flow.sender.unacknowledged;
        let newly = headers.ack - unacknowledged;
        if newly > outstanding {
            // Reordering brings old ones, but none from further back than we ever have in flight.
            let merely_old = unacknowledged - headers.ack <= MAX_BACKLOG;
            return if merely_old { Ok(()) } else { Err(DropReason::BadAck) };
        }
        self.flow.status.insert(Status::HEARD);
        let was_shut = self.flow.sender.window == 0;
        let window_changed = self.update_window(segment, newly != 0);
        if newly != 0 || outstanding == 0 {
            self.flow.sender.progress_at = now.millis();
        }
        if newly != 0 || window_changed {
            self.show_window();
        }
        if newly != 0 {
            self.advance(newly, now)?;
        }
        if !headers.options.sack.is_empty()
            || self.flow.status.intersects(Status::REPAIRING | Status::REDUCED | Status::FORCED)
        {
            self.recover(headers, newly, now);
        }
        // A peer with SACK that repeats itself without blocks has only been sent something twice.
        if !self.flow.status.contains(Status::SACK)
            && newly == 0
            && outstanding != 0
            && segment.seq_len() == 0
            && !window_changed
            && !was_shut
        {
            self.count_duplicate(now);
        }
        if headers.flags.contains(Flags::ECE) && self.flow.status.contains(Status::ECN) && outstanding != 0 {
            self.handle_echo(newly, now);
        }
        if (newly != 0 || window_changed && was_shut) && self.flow.take(Status::BACKED_OFF) {
            self.notice(FlowEvents::NEEDS_TIMER);
        }
        if (newly != 0 || window_changed) && self.has_more_to_send() {
            self.make_ready();
        }
        Ok(())
    }

    /// Marks slow a flow down at most once in a window of data (RFC 3168, 6.1.2).
    #[cold]
    fn handle_echo(&mut self, newly: u32, now: Instant) {
        self.rare.marked = self.rare.marked.saturating_add(newly);
        self.rare.recovery.doubt = None;
        if !self.flow.status.contains(Status::REDUCED) {
            self.cut(CongestionSignal::Mark, now);
        }
    }

    /// Tells the client how much to keep in its stream. That is more than congestion control allows, since
    /// only a flow that its limit holds back earns a larger one, but no more than the peer will take.
    #[inline]
    pub(crate) fn show_window(&self) {
        let sender = &self.flow.sender;
        let ahead = (sender.congestion_window / 2).max(SEGMENTS_AHEAD * u32::from(sender.mss));
        let window = sender.congestion_window.saturating_add(ahead).min(sender.window);
        self.flow.end.incoming().set_window(window);
    }

    #[inline]
    fn has_more_to_send(&self) -> bool {
        let pipe = self.flow.end.incoming();
        pipe.is_finished() || pipe.written() != self.flow.sender.next
    }

    /// Takes the window from a segment no older than the one that it last came from. A shut
    /// window takes any, or a peer whose numbers have stepped back could never open it.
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
        let covers_fin = self.flow.status.contains(Status::FIN_SENT) && newly == self.flow.outstanding();
        let (pipe, sender, bytes) =
            (self.flow.end.incoming(), &mut self.flow.sender, newly - u32::from(covers_fin));
        // A walk that meets a corrupt extent must leave the cursor in step with the numbers.
        let mut oldest = sender.oldest;
        pipe.release(&mut oldest, bytes)?;
        sender.oldest = oldest;
        // The two may be at one place by different extents, of which the earlier has just been given back.
        if sender.next == oldest {
            sender.next = oldest;
        }
        sender.unacknowledged += newly;
        if pipe.should_wake_writer(sender.oldest) {
            self.notice(FlowEvents::WRITABLE);
        }
        if autotune::is_due(oldest, bytes) {
            self.tune_send_buffer(now);
        }
        if covers_fin {
            self.notice(FlowEvents::FIN_ACKED);
        }
        if self.flow.status.contains(Status::TIMING) && self.rare.timed.0 <= self.flow.sender.unacknowledged {
            self.finish_timing(now);
        }
        if !self.flow.status.contains(Status::RECOVERING) {
            self.flow.sender.duplicate_acks = 0;
            self.report_growth(bytes, now);
        }
        Ok(())
    }

    /// Only a flow that its limit holds back earns a larger one (RFC 7661), so only it reports.
    #[inline]
    pub(crate) fn report_growth(&mut self, bytes: u32, now: Instant) {
        if self.flow.status.contains(Status::LIMITED) {
            let sender = &mut self.flow.sender;
            sender.unreported = sender.unreported.saturating_add(bytes);
            let paced = self.flow.status.contains(Status::PACED);
            if sender.unreported >= sender.congestion_window / 2
                || paced && self.rare.report_at.is_some_and(|due| due <= now)
            {
                self.notice(FlowEvents::FEEDBACK);
            }
        }
    }

    pub(crate) fn finish_timing(&mut self, now: Instant) {
        self.flow.status.remove(Status::TIMING);
        self.rare.rtt = Some(now - self.rare.timed.1);
        self.notice(FlowEvents::FEEDBACK);
    }

    /// The timed segment would give a false sample, so the next new one is timed instead.
    pub(crate) fn stop_timing(&mut self) {
        if self.flow.take(Status::TIMING) {
            self.flow.status.insert(Status::WANTS_RTT);
        }
    }
}
