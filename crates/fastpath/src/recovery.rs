//! Finds losses: by time (RFC 8985) where the peer sends SACK blocks, and by duplicate ACKs
//! (RFC 6582) where it does not. Also finds out when it was wrong. `repair` sends them again.

use std::time::Duration;

use arrayvec::ArrayVec;
use tasio_wire::{Headers, SackBlock, Seq};

use crate::flow::{Active, Status};
use crate::reordering::Reordering;
use crate::scoreboard::{Arrivals, Scoreboard};
use crate::{CongestionSignal, FlowEvents, Instant};

/// RFC 5681, 3.2.
const DUPLICATES_FOR_LOSS: u16 = 3;

/// A duplicate is reported within two round trips and this of its sending.
const REPORTED_WITHIN: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Recovery {
    pub(crate) scoreboard: Scoreboard,
    pub(crate) reordering: Reordering,
    /// When to look for losses again, if the flow is in the schedule for that.
    pub(crate) timer: Option<Instant>,
    /// The first new number sent after the window was last cut, and when that cut was.
    recover: Seq,
    cut_at: Instant,
    was_for_loss: bool,
    /// SND.UNA when a first repair or probe for it went, and that time: the timeout runs from there.
    pub(crate) rearmed: Option<(Seq, Instant)>,
    /// Whether all before `recover` was given up for lost at once.
    gone_back: bool,
    pub(crate) doubt: Option<Doubt>,
    /// The end of a tail-loss probe that was a retransmission, until it is known what that mended.
    pub(crate) probe: Option<Seq>,
}

/// What could yet show that the last cut was for no loss.
pub(crate) struct Doubt {
    /// The numbers among which something has been sent again, and when that last was.
    pub(crate) resent: SackBlock,
    pub(crate) resent_at: Instant,
    /// The numbers sent again that the peer has not reported as duplicates (RFC 3708).
    pub(crate) unreported: u32,
    /// The first retransmission's timestamp, until an ACK has been compared with it (RFC 3522).
    pub(crate) timestamp: Option<u32>,
}

/// The block of an ACK that reports a duplicate (RFC 2883, 5).
fn reported_duplicate(headers: &Headers) -> Option<SackBlock> {
    let (&first, rest) = headers.options.sack.split_first()?;
    let within = |other: &SackBlock| other.start <= first.start && first.end <= other.end;
    (first.start < first.end && (first.end <= headers.ack || rest.first().is_some_and(within)))
        .then_some(first)
}

impl Active<'_> {
    /// An ACK that has blocks, or that finds the flow recovering. It has covered `newly` more numbers.
    #[cold]
    pub(crate) fn recover(&mut self, headers: &Headers, newly: u32, now: Instant) {
        let (sacks, stamps) =
            (self.flow.status.contains(Status::SACK), self.flow.status.contains(Status::TIMESTAMPS));
        let echo = headers
            .options
            .timestamps
            .map(|both| both.echo)
            .filter(|&echo| stamps && echo != 0 && newly != 0);
        let duplicate = reported_duplicate(headers).filter(|_| sacks);
        if newly != 0 {
            self.flow.status.remove(Status::FORCED);
        }
        let mut arrivals = Arrivals::new(now - self.rare.recovery.reordering.least_rtt);
        self.rare.recovery.scoreboard.advance(self.flow.sender.unacknowledged, &mut arrivals);
        if sacks {
            self.note_blocks(&headers.options.sack, &mut arrivals, now);
        }
        if self.was_needless(duplicate, echo, now) {
            self.undo(now);
        } else if sacks {
            self.rare.recovery.scoreboard.overtake(&arrivals, now);
        }
        self.settle_probe(duplicate, now);
        self.end_recovery_if_done();
        if sacks {
            self.detect_losses(now);
        } else if newly != 0 && self.flow.status.contains(Status::RECOVERING) {
            self.handle_partial_ack(newly);
        }
        // Or a long recovery, cut again for each lost repair, would end at the least window.
        let recovery = &self.rare.recovery;
        if self.flow.status.contains(Status::RECOVERING)
            && now - recovery.cut_at > recovery.reordering.smoothed_rtt * 2
        {
            self.report_growth(newly.min(self.flow.sender.congestion_window / 2), now);
        }
        self.resume_repairs();
    }

    fn note_blocks(&mut self, blocks: &[SackBlock], arrivals: &mut Arrivals, now: Instant) {
        let (unacknowledged, outstanding) = (self.flow.sender.unacknowledged, self.flow.outstanding());
        let recovery = &mut self.rare.recovery;
        let in_flight = |block: &SackBlock| {
            let (start, end) = (block.start - unacknowledged, block.end - unacknowledged);
            0 < start && start < end && end <= outstanding
        };
        // In any other order, one block would seem to fill a hole that another had just made.
        let mut blocks: ArrayVec<_, 4> = blocks.iter().copied().filter(in_flight).collect();
        blocks.sort_unstable_by_key(|block| block.start - unacknowledged);
        blocks.into_iter().for_each(|block| recovery.scoreboard.insert(block, arrivals, now));
        recovery.reordering.seen |= arrivals.reordered && !recovery.gone_back;
        if self.flow.status.contains(Status::TIMING) && recovery.scoreboard.is_held(self.rare.timed.0 - 1) {
            self.finish_timing(now);
        }
    }

    /// Whether the peer has now shown that it lacked nothing of what caused the last cut.
    fn was_needless(&mut self, duplicate: Option<SackBlock>, echo: Option<u32>, now: Instant) -> bool {
        let (recovery, sender) = (&mut self.rare.recovery, &self.flow.sender);
        let (is_over, patience) = (
            !self.flow.status.contains(Status::REDUCED),
            recovery.reordering.smoothed_rtt * 2 + REPORTED_WITHIN,
        );
        recovery.doubt.take_if(|doubt| is_over && now - doubt.resent_at > patience);
        let Some(doubt) = &mut recovery.doubt else { return false };
        let ours =
            duplicate.filter(|block| doubt.resent.start <= block.start && block.end <= doubt.resent.end);
        doubt.unreported = doubt.unreported.saturating_sub(ours.map_or(0, |block| block.end - block.start));
        let echoes_original = echo.is_some_and(|echo| {
            doubt.timestamp.take().is_some_and(|resent| echo.wrapping_sub(resent).cast_signed() < 0)
        });
        if (ours.is_some() || echoes_original) && !recovery.gone_back {
            recovery.reordering.widen(sender.unacknowledged, sender.highest);
        }
        echoes_original || doubt.unreported == 0 && recovery.scoreboard.lost() == 0
    }

    fn undo(&mut self, now: Instant) {
        let (recovery, unacknowledged) = (&mut self.rare.recovery, self.flow.sender.unacknowledged);
        recovery.doubt = None;
        if std::mem::take(&mut recovery.gone_back) {
            recovery.scoreboard.reset(SackBlock { start: unacknowledged, end: unacknowledged });
        }
        recovery.scoreboard.reprieve(now);
        self.flow.status.remove(Status::RECOVERING | Status::REDUCED | Status::FORCED | Status::HAS_REPAIRED);
        self.flow.sender.duplicate_acks = 0;
        // A cut that congestion control has yet to hear of is only withdrawn.
        self.rare.undone |= self.rare.signal.take().is_none();
        self.notice(FlowEvents::FEEDBACK);
    }

    /// RFC 8985, 7.4: a probe that the peer does not report as a duplicate has mended a loss.
    fn settle_probe(&mut self, duplicate: Option<SackBlock>, now: Instant) {
        let (recovery, unacknowledged) = (&mut self.rare.recovery, self.flow.sender.unacknowledged);
        if recovery.probe.take_if(|&mut end| duplicate.is_some_and(|block| block.end == end)).is_some() {
            self.flow.status.remove(Status::HAS_REPAIRED);
        }
        if recovery.probe.take_if(|&mut end| end < unacknowledged).is_some()
            && !self.flow.status.contains(Status::REDUCED)
        {
            self.cut(CongestionSignal::Loss, now);
        }
    }

    fn end_recovery_if_done(&mut self) {
        let (recovery, unacknowledged) = (&mut self.rare.recovery, self.flow.sender.unacknowledged);
        if !self.flow.status.contains(Status::REDUCED) || unacknowledged < recovery.recover {
            return;
        }
        // The ACK that reaches `recover` still echoes the old mark, as CWR went out after it. And
        // after going back, duplicates of it answer only what the peer had (RFC 6582, 3.2).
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
        let (recovery, status) = (&mut self.rare.recovery, self.flow.status);
        let evident = status.contains(Status::RECOVERING)
            || recovery.gone_back
            || recovery.scoreboard.held()
                > u32::from(DUPLICATES_FOR_LOSS - 1) * u32::from(self.flow.sender.mss);
        // A cut answers for all that was sent before it, and for nothing since (RFC 5681, 4.3).
        let (mut found, mut since_cut, (recover, cut_at)) =
            (false, false, (recovery.recover, recovery.cut_at));
        // After a timeout the window is starting from nothing, and a lost repair does not stop that.
        let gone_back = recovery.gone_back;
        let next = recovery.scoreboard.detect_losses(recovery.reordering.window(evident), now, |hole| {
            found = true;
            since_cut |=
                hole.resent.map_or(hole.range.end > recover, |resent| resent.at >= cut_at && !gone_back);
        });
        if found {
            self.start_recovery(since_cut, now);
        }
        if let Some(when) = next {
            self.detect_losses_at(when);
        }
    }

    #[cold]
    pub(crate) fn count_duplicate(&mut self, now: Instant) {
        if self.rare.recovery.gone_back {
            return;
        }
        self.flow.sender.duplicate_acks = self.flow.sender.duplicate_acks.saturating_add(1);
        if self.flow.sender.duplicate_acks == DUPLICATES_FOR_LOSS
            && !self.flow.status.contains(Status::RECOVERING)
        {
            self.start_recovery(self.flow.sender.unacknowledged >= self.rare.recovery.recover, now);
            self.lose_oldest();
        }
        // Each duplicate means that a segment has left the network, so another may enter.
        self.resume_repairs();
    }

    /// RFC 6582, 3.2: an ACK for part of what was in flight shows the next hole.
    fn handle_partial_ack(&mut self, newly: u32) {
        let sender = &mut self.flow.sender;
        let segments = u16::try_from(newly / u32::from(sender.mss)).unwrap_or(u16::MAX);
        sender.duplicate_acks = sender.duplicate_acks.saturating_sub(segments.saturating_sub(1));
        self.lose_oldest();
    }

    fn lose_oldest(&mut self) {
        let (start, len) =
            (self.flow.sender.unacknowledged, self.flow.outstanding().min(self.largest_payload()));
        self.rare.recovery.scoreboard.reset(SackBlock { start, end: start + len });
        self.flow.status.insert(Status::FORCED);
    }

    fn start_recovery(&mut self, since_cut: bool, now: Instant) {
        let (status, gone_back) = (self.flow.status, self.rare.recovery.gone_back);
        // DCTCP's answer to a mark is too mild to stand for a loss as well (RFC 8257, 3.5).
        let is_answered = status.contains(Status::REDUCED)
            && (self.rare.recovery.was_for_loss || gone_back || !status.contains(Status::COUNTS_MARKS));
        if since_cut || !is_answered {
            self.cut(CongestionSignal::Loss, now);
            // Only the last cut can be undone, which tells little when another went just before.
            if !status.contains(Status::RECOVERING) && !gone_back {
                self.start_doubting(now);
            }
        } else if gone_back || status.contains(Status::RECOVERING) {
            return;
        }
        self.rare.recovery.recover = self.flow.sender.highest;
        self.rare.recovery.probe = None;
        self.flow.status.insert(Status::RECOVERING);
        self.force_a_segment(now);
    }

    fn start_doubting(&mut self, now: Instant) {
        let resent =
            SackBlock { start: self.flow.sender.unacknowledged, end: self.flow.sender.unacknowledged };
        self.rare.recovery.doubt = Some(Doubt { resent, resent_at: now, unreported: 0, timestamp: None });
    }

    /// Tells congestion control to slow down. Nothing that is in flight now makes it do so again.
    pub(crate) fn cut(&mut self, signal: CongestionSignal, now: Instant) {
        self.note_cut(now);
        (self.rare.recovery.gone_back, self.rare.recovery.was_for_loss) =
            (false, signal == CongestionSignal::Loss);
        self.rare.signal = self.rare.signal.max(Some(signal));
        self.notice(FlowEvents::FEEDBACK);
    }

    fn note_cut(&mut self, now: Instant) {
        let recovery = &mut self.rare.recovery;
        (recovery.recover, recovery.cut_at, recovery.doubt) = (self.flow.sender.highest, now, None);
        self.flow.status.insert(Status::REDUCED | Status::SEND_CWR);
    }

    /// The retransmission timer has run out, and congestion control has answered that.
    pub(crate) fn time_out(&mut self, now: Instant) {
        let (doubt, again) = (self.rare.recovery.doubt.take(), self.flow.status.contains(Status::BACKED_OFF));
        let was_recovering = self.flow.status.contains(Status::RECOVERING);
        self.note_cut(now);
        self.go_back();
        if again {
            self.rare.recovery.doubt = doubt;
        } else if !was_recovering {
            self.start_doubting(now);
        }
    }

    /// Takes all that is in flight for lost. The peer may have thrown away what it reported (RFC 2018, 8).
    pub(crate) fn go_back(&mut self) {
        let (recovery, sender) = (&mut self.rare.recovery, &mut self.flow.sender);
        recovery.scoreboard.reset(SackBlock { start: sender.unacknowledged, end: sender.highest });
        (recovery.recover, recovery.doubt, recovery.probe) = (sender.highest, None, None);
        recovery.gone_back = !recovery.scoreboard.is_empty();
        sender.duplicate_acks = 0;
        self.flow.status.set(Status::REDUCED, recovery.gone_back);
        self.flow.status.remove(Status::RECOVERING | Status::FORCED);
        self.flow.status.insert(Status::BACKED_OFF);
        self.stop_timing();
        self.resume_repairs();
    }
}
