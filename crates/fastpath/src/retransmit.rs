//! Chooses what to retransmit: the holes that `recovery` has marked lost, or a tail-loss probe (RFC 8985, 7).

use tasio_queues::{Corrupt, Cursor};
use tasio_wire::{SackBlock, Seq};

use crate::entry::FlowEntry;
use crate::flow::Status;
use crate::scoreboard::Retransmission;
use crate::{FlowEvents, Instant};

impl FlowEntry<'_> {
    /// Updates the flow's flags and timers after a change to the scoreboard, and queues it for transmission.
    pub(crate) fn resume_retransmitting(&mut self) {
        let recovery = &self.cold.recovery;
        let has_holes = !recovery.scoreboard.is_empty();
        self.flow.status.set(Status::RETRANSMITTING, has_holes || recovery.probe.is_some());
        if has_holes {
            self.start_probe_timer();
        }
        self.make_ready();
    }

    #[inline]
    pub(crate) fn start_probe_timer(&mut self) {
        if self.flow.take(Status::PROBE_TIMER_IDLE) {
            self.raise(FlowEvents::NEEDS_PROBE_TIMER);
        }
    }

    /// Sends a tail-loss probe, because ACKs have stopped and the retransmission timeout is still far off.
    pub(crate) fn probe_tail(&mut self, now: Instant) {
        if self.flow.outstanding() == 0 || self.flow.sender.window == 0 || self.flow.has(Status::BACKED_OFF) {
            return;
        }
        // The peer has reneged: it reported this data in a SACK block, and has not acknowledged it.
        if self.cold.recovery.scoreboard.is_sacked(self.flow.sender.unacknowledged) {
            self.go_back();
        }
        self.force_a_segment(now);
        self.make_ready();
    }

    /// Lets one segment exceed the congestion window. The first such segment for this SND.UNA restarts the
    /// retransmission timeout (RFC 8985, 7.3), and later ones do not.
    pub(crate) fn force_a_segment(&mut self, now: Instant) {
        let rearmed = &mut self.cold.recovery.rearmed;
        let unacknowledged = self.flow.sender.unacknowledged;
        if rearmed.is_none_or(|(before, _)| before != unacknowledged) {
            *rearmed = Some((unacknowledged, now));
        }
        self.flow.status.insert(Status::FORCED);
    }

    /// How much of what is unacknowledged has left the network, by arriving or by being lost.
    #[inline]
    pub(crate) fn left_network(&self) -> u32 {
        // RFC 3042 and RFC 6582: without SACK, each duplicate ACK stands for a segment.
        let counted = u32::from(self.flow.sender.duplicate_acks) * u32::from(self.flow.sender.mss);
        if !self.flow.has(Status::RETRANSMITTING) {
            return counted;
        }
        let scoreboard = &self.cold.recovery.scoreboard;
        counted.saturating_add(scoreboard.sacked() + scoreboard.lost())
    }

    /// The sequence numbers of the next retransmission, if the windows allow one.
    pub(crate) fn next_retransmission(&mut self) -> Result<Option<SackBlock>, Corrupt> {
        let scoreboard = &self.cold.recovery.scoreboard;
        let forced = self.flow.has(Status::FORCED);
        let hole = match scoreboard.first_lost() {
            None if forced => scoreboard.first_hole().or(self.tail()?),
            lost => lost,
        };
        let Some(SackBlock { start, end }) = hole else { return Ok(None) };
        let sender = &self.flow.sender;
        let fin = self.ends_in_fin(end);
        let data = end - start - u32::from(fin);
        let offset = start - sender.unacknowledged;
        let wanted = data.min(self.max_payload());
        let len = wanted.min(sender.window.saturating_sub(offset));
        // Each retransmission counts as a full segment, or a peer could draw hundreds by reporting tiny holes.
        let retransmitted = scoreboard.retransmissions_in_flight().saturating_mul(self.max_payload());
        let in_network = self.flow.outstanding().saturating_sub(self.left_network()).max(retransmitted);
        if !forced && in_network != 0 && in_network + len > sender.congestion_window {
            self.flow.status.insert(Status::LIMITED);
            return Ok(None);
        }
        let fits = len == wanted || offset == 0 && len != 0;
        Ok(fits.then_some(SackBlock::new(start, len + u32::from(fin && len == data))))
    }

    /// The last segment sent, unless new data can be the probe.
    fn tail(&self) -> Result<Option<SackBlock>, Corrupt> {
        let sender = &self.flow.sender;
        let outstanding = self.flow.outstanding();
        let unsent = self.unsent()?.0;
        let last = self.max_payload() + u32::from(self.ends_in_fin(sender.highest));
        let has_new = unsent != 0 && outstanding + unsent.min(self.max_payload()) <= sender.window;
        Ok((outstanding != 0 && !has_new)
            .then(|| SackBlock { start: sender.highest - outstanding.min(last), end: sender.highest }))
    }

    pub(crate) fn ends_in_fin(&self, end: Seq) -> bool {
        self.flow.has(Status::FIN_SENT) && end == self.flow.sender.highest
    }

    /// Records that `range` is being retransmitted with this timestamp, and returns where its data is.
    #[cold]
    pub(crate) fn record_retransmission(
        &mut self,
        range: SackBlock,
        timestamp: u32,
        now: Instant,
    ) -> Result<Cursor, Corrupt> {
        let (recovery, sender) = (&mut self.cold.recovery, &self.flow.sender);
        if recovery.scoreboard.is_empty() {
            recovery.probe = Some(range.end);
        } else if let Some(undo) = &mut recovery.undo {
            undo.unreported = undo.unreported.saturating_add(range.size());
            if undo.resent.size() == 0 && range.start == sender.unacknowledged {
                undo.timestamp = Some(timestamp);
            }
            undo.resent.end = undo.resent.end.max(range.end);
            undo.resent_at = now;
        }
        recovery.scoreboard.resend(range, Retransmission { at: now, before: sender.highest });
        let mut cursor = sender.oldest;
        self.flow.buffers.send().walk(&mut cursor, range.start - sender.unacknowledged, |_| ())?;

        // Karn's rule. Without SACK, the ACK of any later segment waits for this one too.
        if !self.flow.has(Status::SACK) || range.contains(self.cold.timed.0 - 1) {
            self.stop_timing();
        }
        self.flow.status.remove(Status::FORCED);
        self.flow.status.insert(Status::RETRANSMITTING);
        if !self.cold.recovery.scoreboard.is_empty() {
            self.flow.status.insert(Status::HAS_RETRANSMITTED);
        }
        self.cold.retransmissions = self.cold.retransmissions.saturating_add(1);
        self.counters.retransmissions += 1;
        Ok(cursor)
    }
}
