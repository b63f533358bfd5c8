//! Loss detection: by RACK (RFC 8985) if the peer sends SACK blocks, and by duplicate ACKs (RFC 6582) if not. It also
//! detects spurious retransmissions, and undoes their window reduction.

use std::time::Duration;

use arrayvec::ArrayVec;
use tasio_wire::{Headers, SackBlock};

use crate::entry::FlowEntry;
use crate::flow::Status;
use crate::recovery_state::{Recovery, UndoState};
use crate::scoreboard::Arrivals;
use crate::{CongestionSignal, FlowEvents, Instant};

/// RFC 5681, 3.2.
const DUPLICATES_FOR_LOSS: u16 = 3;

/// A D-SACK is expected within two round trips plus this of the retransmission that it reports.
const DSACK_WAIT: Duration = Duration::from_millis(200);

/// An ACK's D-SACK block, if it has one (RFC 2883, 5).
fn dsack_block(headers: &Headers) -> Option<SackBlock> {
    let (&first, rest) = headers.options.sack.split_first()?;
    let is_old = first.end <= headers.ack || rest.first().is_some_and(|second| second.covers(first));
    (first.start < first.end && is_old).then_some(first)
}

impl FlowEntry<'_> {
    /// Handles an ACK that has SACK blocks or comes during recovery. It has advanced SND.UNA by `newly`.
    #[cold]
    pub(crate) fn recover(&mut self, headers: &Headers, newly: u32, now: Instant) {
        let sacks = self.flow.has(Status::SACK);
        let timestamps = headers.options.timestamps.filter(|_| self.flow.has(Status::TIMESTAMPS));
        let echo = timestamps.map(|option| option.echo).filter(|&echo| echo != 0 && newly != 0);
        let duplicate = dsack_block(headers).filter(|_| sacks);
        if newly != 0 {
            self.flow.status.remove(Status::FORCED);
        }
        let mut arrivals = Arrivals::new(now - self.cold.recovery.reordering.min_rtt);
        self.cold.recovery.scoreboard.advance(self.flow.sender.unacknowledged, &mut arrivals);
        if sacks {
            self.note_blocks(&headers.options.sack, &mut arrivals, now);
        }
        if self.is_spurious(duplicate, echo, now) {
            self.undo(now);
        } else if sacks {
            self.cold.recovery.scoreboard.overtake(&arrivals, now);
        }
        self.finish_probe(duplicate, now);
        self.end_recovery_if_done();
        if sacks {
            self.detect_losses(now);
        } else if newly != 0 && self.flow.has(Status::RECOVERING) {
            self.handle_partial_ack(newly);
        }
        // The window may grow during a long recovery. Otherwise each lost retransmission would reduce it again, down to
        // the minimum.
        let Recovery { reduced_at, reordering, .. } = &self.cold.recovery;
        if self.flow.has(Status::RECOVERING) && now - *reduced_at > reordering.smoothed_rtt * 2 {
            self.report_growth(newly.min(self.flow.sender.congestion_window / 2), now);
        }
        self.resume_retransmitting();
    }

    fn note_blocks(&mut self, blocks: &[SackBlock], arrivals: &mut Arrivals, now: Instant) {
        let unacknowledged = self.flow.sender.unacknowledged;
        let outstanding = self.flow.outstanding();
        let recovery = &mut self.cold.recovery;
        let in_flight = |block: &SackBlock| {
            let (start, end) = (block.start - unacknowledged, block.end - unacknowledged);
            0 < start && start < end && end <= outstanding
        };
        // In any other order, one block would seem to fill a hole that another had just made.
        let mut blocks: ArrayVec<_, 4> = blocks.iter().copied().filter(in_flight).collect();
        blocks.sort_unstable_by_key(|block| block.start - unacknowledged);
        for block in blocks {
            recovery.scoreboard.insert(block, arrivals, now);
        }
        recovery.reordering.seen |= arrivals.reordered && !recovery.gone_back;
        if self.flow.has(Status::TIMING) && recovery.scoreboard.is_sacked(self.cold.timed.0 - 1) {
            self.finish_timing(now);
        }
    }

    /// Whether this ACK shows that the last reduction was spurious: by D-SACKs for every retransmission, or by echoing
    /// the timestamp of the original.
    fn is_spurious(&mut self, duplicate: Option<SackBlock>, echo: Option<u32>, now: Instant) -> bool {
        let (recovery, sender) = (&mut self.cold.recovery, &self.flow.sender);
        let is_over = !self.flow.has(Status::REDUCED);
        let max_wait = recovery.reordering.smoothed_rtt * 2 + DSACK_WAIT;
        recovery.undo.take_if(|undo| is_over && now - undo.resent_at > max_wait);
        let Some(undo) = &mut recovery.undo else { return false };
        let ours = duplicate.filter(|&block| undo.resent.covers(block));
        undo.unreported = undo.unreported.saturating_sub(ours.map_or(0, SackBlock::size));
        let echoes_original = echo.is_some_and(|echo| {
            undo.timestamp.take().is_some_and(|resent| echo.wrapping_sub(resent).cast_signed() < 0)
        });
        if (ours.is_some() || echoes_original) && !recovery.gone_back {
            recovery.reordering.widen(sender.unacknowledged, sender.highest);
        }
        echoes_original || undo.unreported == 0 && recovery.scoreboard.lost() == 0
    }

    fn undo(&mut self, now: Instant) {
        let recovery = &mut self.cold.recovery;
        let unacknowledged = self.flow.sender.unacknowledged;
        recovery.undo = None;
        if std::mem::take(&mut recovery.gone_back) {
            recovery.scoreboard.reset(SackBlock::new(unacknowledged, 0));
        }
        recovery.scoreboard.undo_losses(now);
        let undone = Status::RECOVERING | Status::REDUCED | Status::FORCED | Status::HAS_RETRANSMITTED;
        self.flow.status.remove(undone);
        self.flow.sender.duplicate_acks = 0;
        // A reduction that has not been reported yet is withdrawn, and needs no undo.
        self.cold.undone |= self.cold.signal.take().is_none();
        self.raise(FlowEvents::FEEDBACK);
    }

    /// RFC 8985, 7.4: a tail-loss probe that is acknowledged without a D-SACK has repaired a real loss.
    fn finish_probe(&mut self, duplicate: Option<SackBlock>, now: Instant) {
        let recovery = &mut self.cold.recovery;
        let unacknowledged = self.flow.sender.unacknowledged;
        if recovery.probe.take_if(|&mut end| duplicate.is_some_and(|block| block.end == end)).is_some() {
            self.flow.status.remove(Status::HAS_RETRANSMITTED);
        }
        let has_repaired = recovery.probe.take_if(|&mut end| end < unacknowledged).is_some();
        if has_repaired && !self.flow.has(Status::REDUCED) {
            self.reduce_window(CongestionSignal::Loss, now);
        }
    }

    fn end_recovery_if_done(&mut self) {
        let recovery = &mut self.cold.recovery;
        let unacknowledged = self.flow.sender.unacknowledged;
        if !self.flow.has(Status::REDUCED) || unacknowledged < recovery.recover {
            return;
        }
        // The reduction ends only with an ACK beyond `recover`. The ACK of `recover` itself still echoes the old ECN
        // mark, since CWR went out later, and after a timeout its duplicates only answer needless retransmissions (RFC
        // 6582, 3.2).
        if unacknowledged > recovery.recover {
            self.flow.status.remove(Status::REDUCED);
            recovery.gone_back = false;
        }
        if self.flow.take(Status::RECOVERING) {
            self.flow.sender.duplicate_acks = 0;
            recovery.reordering.end_recovery();
        }
    }

    /// RFC 8985, 6.2, step 5.
    pub(crate) fn detect_losses(&mut self, now: Instant) {
        let recovery = &mut self.cold.recovery;
        let threshold = u32::from(DUPLICATES_FOR_LOSS - 1) * u32::from(self.flow.sender.mss);
        let is_loss_evident = self.flow.has(Status::RECOVERING)
            || recovery.gone_back
            || recovery.scoreboard.sacked() > threshold;
        // One reduction covers the loss of everything that was sent before it, and of nothing sent since (RFC 5681,
        // 4.3).
        let mut since_reduction = false;
        let Recovery { recover, reduced_at, gone_back, .. } = *recovery;
        let mut found = false;
        let window = recovery.reordering.window(is_loss_evident);
        let next = recovery.scoreboard.detect_losses(window, now, |hole| {
            found = true;
            // After a timeout the window is at its minimum already, so a lost retransmission does not reduce it again.
            since_reduction |=
                hole.resent.map_or(hole.range.end > recover, |resent| resent.at >= reduced_at && !gone_back);
        });
        if found {
            self.start_recovery(since_reduction, now);
        }
        if let Some(when) = next {
            self.detect_losses_at(when);
        }
    }

    #[cold]
    pub(crate) fn count_duplicate(&mut self, now: Instant) {
        if self.cold.recovery.gone_back {
            return;
        }
        self.flow.sender.duplicate_acks = self.flow.sender.duplicate_acks.saturating_add(1);
        if self.flow.sender.duplicate_acks == DUPLICATES_FOR_LOSS && !self.flow.has(Status::RECOVERING) {
            self.start_recovery(self.flow.sender.unacknowledged >= self.cold.recovery.recover, now);
            self.lose_oldest();
        }
        // Each duplicate means that a segment has left the network, so another may enter.
        self.resume_retransmitting();
    }

    /// RFC 6582, 3.2: an ACK for part of what was in flight shows the next hole.
    fn handle_partial_ack(&mut self, newly: u32) {
        let sender = &mut self.flow.sender;
        let segments = u16::try_from(newly / u32::from(sender.mss)).unwrap_or(u16::MAX);
        sender.duplicate_acks = sender.duplicate_acks.saturating_sub(segments.saturating_sub(1));
        self.lose_oldest();
    }

    fn lose_oldest(&mut self) {
        let len = self.flow.outstanding().min(self.max_payload());
        self.cold.recovery.scoreboard.reset(SackBlock::new(self.flow.sender.unacknowledged, len));
        self.flow.status.insert(Status::FORCED);
    }

    fn start_recovery(&mut self, since_reduction: bool, now: Instant) {
        let status = self.flow.status;
        let gone_back = self.cold.recovery.gone_back;
        // DCTCP's reduction for an ECN mark is too small to cover a loss as well (RFC 8257, 3.5).
        let is_answered = status.contains(Status::REDUCED)
            && (self.cold.recovery.was_for_loss || gone_back || !status.contains(Status::COUNTS_MARKS));
        if since_reduction || !is_answered {
            self.reduce_window(CongestionSignal::Loss, now);
            // Only the last reduction can be undone, which is of little use when another came just before it.
            if !status.contains(Status::RECOVERING) && !gone_back {
                self.init_undo(now);
            }
        } else if gone_back || status.contains(Status::RECOVERING) {
            return;
        }
        self.cold.recovery.recover = self.flow.sender.highest;
        self.cold.recovery.probe = None;
        self.flow.status.insert(Status::RECOVERING);
        self.force_a_segment(now);
    }

    fn init_undo(&mut self, now: Instant) {
        let resent = SackBlock::new(self.flow.sender.unacknowledged, 0);
        self.cold.recovery.undo = Some(UndoState { resent, resent_at: now, unreported: 0, timestamp: None });
    }

    /// Tells congestion control to slow down. No segment that is in flight now will cause a further reduction.
    pub(crate) fn reduce_window(&mut self, signal: CongestionSignal, now: Instant) {
        self.record_reduction(now);
        self.cold.recovery.gone_back = false;
        self.cold.recovery.was_for_loss = signal == CongestionSignal::Loss;
        self.cold.signal = self.cold.signal.max(Some(signal));
        self.raise(FlowEvents::FEEDBACK);
    }

    fn record_reduction(&mut self, now: Instant) {
        let recovery = &mut self.cold.recovery;
        recovery.recover = self.flow.sender.highest;
        recovery.reduced_at = now;
        recovery.undo = None;
        self.flow.status.insert(Status::REDUCED | Status::SEND_CWR);
    }

    /// Handles a retransmission timeout, for which congestion control has already reduced the window.
    pub(crate) fn time_out(&mut self, now: Instant) {
        let undo = self.cold.recovery.undo.take();
        let again = self.flow.has(Status::BACKED_OFF);
        let was_recovering = self.flow.has(Status::RECOVERING);
        self.record_reduction(now);
        self.go_back();
        if again {
            self.cold.recovery.undo = undo;
        } else if !was_recovering {
            self.init_undo(now);
        }
    }

    /// Marks everything in flight as lost. The peer may have discarded data that it reported in SACK blocks (RFC 2018,
    /// 8).
    pub(crate) fn go_back(&mut self) {
        let (recovery, sender) = (&mut self.cold.recovery, &mut self.flow.sender);
        recovery.scoreboard.reset(SackBlock { start: sender.unacknowledged, end: sender.highest });
        recovery.recover = sender.highest;
        recovery.undo = None;
        recovery.probe = None;
        recovery.gone_back = !recovery.scoreboard.is_empty();
        sender.duplicate_acks = 0;
        self.flow.status.set(Status::REDUCED, recovery.gone_back);
        self.flow.status.remove(Status::RECOVERING | Status::FORCED);
        self.flow.status.insert(Status::BACKED_OFF);
        self.stop_timing();
        self.resume_retransmitting();
    }
}
