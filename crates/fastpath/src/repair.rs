//! What to send again: the holes that `recovery` has found, and a probe when ACKs stop (RFC 8985, 7).

use tasio_queues::{Corrupt, Cursor};
use tasio_wire::{SackBlock, Seq};

use crate::flow::{Active, Status};
use crate::scoreboard::Resending;
use crate::{FlowEvents, Instant};

impl Active<'_> {
    /// Follows a change to the scoreboard.
    pub(crate) fn resume_repairs(&mut self) {
        let recovery = &self.rare.recovery;
        let has_holes = !recovery.scoreboard.is_empty();
        self.flow.status.set(Status::REPAIRING, has_holes || recovery.probe.is_some());
        if has_holes {
            self.start_probe_timer();
        }
        self.make_ready();
    }

    #[inline]
    pub(crate) fn start_probe_timer(&mut self) {
        if self.flow.take(Status::PROBE_TIMER_IDLE) {
            self.notice(FlowEvents::NEEDS_PROBE_TIMER);
        }
    }

    /// ACKs have stopped coming, and the retransmission timeout is still far off.
    pub(crate) fn probe_tail(&mut self, now: Instant) {
        if self.flow.outstanding() == 0
            || self.flow.sender.window == 0
            || self.flow.status.contains(Status::BACKED_OFF)
        {
            return;
        }
        // A peer that does not acknowledge what it said that it holds has thrown that away.
        if self.rare.recovery.scoreboard.is_held(self.flow.sender.unacknowledged) {
            self.go_back();
        }
        self.force_a_segment(now);
        self.make_ready();
    }

    /// Lets one segment past the congestion window. The first such gets a whole timeout to be
    /// answered in (RFC 8985, 7.3), and later ones cannot put that off.
    pub(crate) fn force_a_segment(&mut self, now: Instant) {
        let (rearmed, unacknowledged) = (&mut self.rare.recovery.rearmed, self.flow.sender.unacknowledged);
        if rearmed.is_none_or(|(before, _)| before != unacknowledged) {
            *rearmed = Some((unacknowledged, now));
        }
        self.flow.status.insert(Status::FORCED);
    }

    /// How much of what is unacknowledged has left the network, by arriving or by being lost.
    #[inline]
    pub(crate) fn departed(&self) -> u32 {
        // RFC 3042 and RFC 6582: without SACK, each duplicate ACK stands for a segment.
        let counted = u32::from(self.flow.sender.duplicate_acks) * u32::from(self.flow.sender.mss);
        if !self.flow.status.contains(Status::REPAIRING) {
            return counted;
        }
        let scoreboard = &self.rare.recovery.scoreboard;
        counted.saturating_add(scoreboard.held() + scoreboard.lost())
    }

    /// The numbers of the next retransmission, if the windows let one go.
    pub(crate) fn next_repair(&mut self) -> Result<Option<SackBlock>, Corrupt> {
        let (scoreboard, forced) =
            (&self.rare.recovery.scoreboard, self.flow.status.contains(Status::FORCED));
        let hole = match scoreboard.first_lost() {
            None if forced => scoreboard.first_hole().or(self.tail()?),
            lost => lost,
        };
        let Some(SackBlock { start, end }) = hole else { return Ok(None) };
        let (sender, fin) = (&self.flow.sender, self.ends_in_fin(end));
        let (data, offset) = (end - start - u32::from(fin), start - sender.unacknowledged);
        let wanted = data.min(self.largest_payload());
        let len = wanted.min(sender.window.saturating_sub(offset));
        // Each repair counts as a whole segment, or a peer could draw hundreds by reporting tiny holes.
        let repairs =
            self.rare.recovery.scoreboard.repairs_in_flight().saturating_mul(self.largest_payload());
        let in_network = self.flow.outstanding().saturating_sub(self.departed()).max(repairs);
        if !forced && in_network != 0 && in_network + len > sender.congestion_window {
            self.flow.status.insert(Status::LIMITED);
            return Ok(None);
        }
        let fits = len == wanted || offset == 0 && len != 0;
        Ok(fits.then_some(SackBlock { start, end: start + len + u32::from(fin && len == data) }))
    }

    /// The last segment sent, unless new data can be the probe.
    fn tail(&self) -> Result<Option<SackBlock>, Corrupt> {
        let (sender, outstanding) = (&self.flow.sender, self.flow.outstanding());
        let (unsent, last) =
            (self.unsent()?.0, self.largest_payload() + u32::from(self.ends_in_fin(sender.highest)));
        let has_new = unsent != 0 && outstanding + unsent.min(self.largest_payload()) <= sender.window;
        Ok((outstanding != 0 && !has_new)
            .then(|| SackBlock { start: sender.highest - outstanding.min(last), end: sender.highest }))
    }

    pub(crate) fn ends_in_fin(&self, end: Seq) -> bool {
        self.flow.status.contains(Status::FIN_SENT) && end == self.flow.sender.highest
    }

    /// `range` is going again, with this timestamp. Says where its data is.
    #[cold]
    pub(crate) fn note_repair(
        &mut self,
        range: SackBlock,
        timestamp: u32,
        now: Instant,
    ) -> Result<Cursor, Corrupt> {
        let (recovery, sender) = (&mut self.rare.recovery, &self.flow.sender);
        if recovery.scoreboard.is_empty() {
            recovery.probe = Some(range.end);
        } else if let Some(doubt) = &mut recovery.doubt {
            doubt.unreported = doubt.unreported.saturating_add(range.end - range.start);
            if doubt.resent.start == doubt.resent.end && range.start == sender.unacknowledged {
                doubt.timestamp = Some(timestamp);
            }
            (doubt.resent.end, doubt.resent_at) = (doubt.resent.end.max(range.end), now);
        }
        recovery.scoreboard.resend(range, Resending { at: now, before: sender.highest });
        let mut cursor = sender.oldest;
        self.flow.end.incoming().walk(&mut cursor, range.start - sender.unacknowledged, |_| ())?;

        // Karn's rule. Without SACK, the ACK of any later segment waits for this one too.
        if !self.flow.status.contains(Status::SACK)
            || (self.rare.timed.0 - 1).is_within(range.start, range.end - range.start)
        {
            self.stop_timing();
        }
        self.flow.status.remove(Status::FORCED);
        self.flow.status.insert(Status::REPAIRING);
        if !self.rare.recovery.scoreboard.is_empty() {
            self.flow.status.insert(Status::HAS_REPAIRED);
        }
        self.rare.retransmissions = self.rare.retransmissions.saturating_add(1);
        self.counters.retransmissions += 1;
        Ok(cursor)
    }
}
