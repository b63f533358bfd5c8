//! The SACK scoreboard: the holes in what the peer has received, and the state of each.
//!
//! RACK (RFC 8985) marks a segment lost some time after a later one has arrived. First transmissions go in sequence
//! order, so only a retransmission's time must be recorded, and a flow without loss records nothing.

use std::time::Duration;

use tasio_wire::{SackBlock, Seq};

use crate::Instant;

/// Blocks that would make more holes are ignored, which only costs needless retransmissions.
const MAX_HOLES: usize = 512;

/// Memory for this many holes is reserved when a flow is installed.
const RESERVED_HOLES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HoleState {
    /// Its retransmission is on the way.
    InFlight,
    /// Something that was sent after it arrived at this time.
    Overtaken(Instant),
    Lost,
}

/// A hole's latest retransmission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Retransmission {
    pub(crate) at: Instant,
    /// SND.MAX at that time.
    pub(crate) before: Seq,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Hole {
    pub(crate) range: SackBlock,
    pub(crate) resent: Option<Retransmission>,
    state: HoleState,
}

/// What one ACK shows to have arrived.
pub(crate) struct Arrivals {
    /// An ACK cannot be for a retransmission later than this, which is less than a round trip old (RFC 8985, 6.2).
    resent_by: Instant,
    /// The latest retransmission that has arrived, and where it ends.
    latest: Option<(Retransmission, Seq)>,
    /// Whether a hole was filled without being sent again.
    pub(crate) reordered: bool,
}

impl Arrivals {
    pub(crate) fn new(resent_by: Instant) -> Self {
        Self { resent_by, latest: None, reordered: false }
    }

    fn note(&mut self, hole: &Hole, end: Seq) {
        match hole.resent {
            None => self.reordered = true,
            Some(resent) if resent.at <= self.resent_by && !self.overtakes(resent, end) => {
                self.latest = Some((resent, end));
            }
            Some(_) => {}
        }
    }

    fn overtakes(&self, resent: Retransmission, end: Seq) -> bool {
        self.latest.is_some_and(|(latest, latest_end)| (resent.at, end) < (latest.at, latest_end))
    }
}

pub(crate) struct Scoreboard {
    /// In order, and within `known`.
    holes: Vec<Hole>,
    /// From SND.UNA to the highest sequence number that is SACKed or in a hole. The peer has all of it but the holes.
    known: SackBlock,
    missing: u32,
    lost: u32,
}

impl Default for Scoreboard {
    fn default() -> Self {
        Self { holes: Vec::with_capacity(RESERVED_HOLES), known: SackBlock::default(), missing: 0, lost: 0 }
    }
}

impl Scoreboard {
    pub(crate) fn is_empty(&self) -> bool {
        self.known.start == self.known.end
    }

    /// How many bytes are SACKed.
    pub(crate) fn sacked(&self) -> u32 {
        self.known.size() - self.missing
    }

    /// How many bytes are marked lost and wait to be retransmitted.
    pub(crate) fn lost(&self) -> u32 {
        self.lost
    }

    pub(crate) fn retransmissions_in_flight(&self) -> u32 {
        self.holes.iter().map(|hole| u32::from(hole.state == HoleState::InFlight)).sum()
    }

    /// Whether this sequence number is SACKed.
    pub(crate) fn is_sacked(&self, seq: Seq) -> bool {
        self.known.contains(seq) && !self.holes.iter().any(|hole| hole.range.contains(seq))
    }

    pub(crate) fn first_hole(&self) -> Option<SackBlock> {
        self.holes.first().map(|hole| hole.range)
    }

    pub(crate) fn first_lost(&self) -> Option<SackBlock> {
        if self.lost == 0 {
            return None;
        }
        self.holes.iter().find(|hole| hole.state == HoleState::Lost).map(|hole| hole.range)
    }

    /// Clears the scoreboard, and marks `lost` as lost. That range starts at SND.UNA and may be empty.
    pub(crate) fn reset(&mut self, lost: SackBlock) {
        self.holes.clear();
        self.holes.shrink_to(RESERVED_HOLES);
        self.known = SackBlock::new(lost.start, 0);
        self.missing = 0;
        self.extend(lost.end, HoleState::Lost);
        self.lost = lost.size();
    }

    /// Adds a hole from the end of what is known up to `end`, if that is later.
    fn extend(&mut self, end: Seq, state: HoleState) {
        let range = SackBlock { start: self.known.end, end };
        if range.start < range.end {
            self.holes.push(Hole { range, resent: None, state });
            self.known.end = end;
            self.missing += range.size();
        }
    }

    /// The cumulative ACK has reached `unacknowledged`.
    pub(crate) fn advance(&mut self, unacknowledged: Seq, arrivals: &mut Arrivals) {
        if !self.is_empty() {
            self.fill(SackBlock { start: self.known.start, end: unacknowledged }, arrivals);
            self.known.start = unacknowledged;
        }
        if self.is_empty() || self.known.end < unacknowledged {
            self.reset(SackBlock::new(unacknowledged, 0));
        }
    }

    /// The peer holds `block`, which lies within what is in flight. [`Self::advance`] comes first.
    pub(crate) fn insert(&mut self, block: SackBlock, arrivals: &mut Arrivals, now: Instant) {
        let splits = |hole: &Hole| hole.range.start < block.start && block.start < hole.range.end;
        if self.holes.len() >= MAX_HOLES && (self.known.end < block.start || self.holes.iter().any(splits)) {
            return;
        }
        self.fill(block, arrivals);
        self.extend(block.start, HoleState::Overtaken(now));
        self.known.end = self.known.end.max(block.end);
    }

    fn fill(&mut self, block: SackBlock, arrivals: &mut Arrivals) {
        let first = self.holes.partition_point(|hole| hole.range.end <= block.start);
        let end = self.holes.partition_point(|hole| hole.range.start < block.end);
        let touched = self.holes.get(first..end).unwrap_or_default();
        let (Some(&left), Some(&right)) = (touched.first(), touched.last()) else { return };
        for hole in touched {
            let filled =
                SackBlock { start: hole.range.start.max(block.start), end: hole.range.end.min(block.end) };
            arrivals.note(hole, filled.end);
            self.missing -= filled.size();
            self.lost -= if hole.state == HoleState::Lost { filled.size() } else { 0 };
        }
        let rest = [
            Hole { range: SackBlock { end: block.start, ..left.range }, ..left },
            Hole { range: SackBlock { start: block.end, ..right.range }, ..right },
        ];
        self.holes.splice(first..end, rest.into_iter().filter(|hole| hole.range.start < hole.range.end));
    }

    /// Starts the reordering window for every hole that was sent before something that has now arrived.
    pub(crate) fn overtake(&mut self, arrivals: &Arrivals, now: Instant) {
        if let Some((latest, _)) = arrivals.latest.filter(|_| self.holes.len() < MAX_HOLES) {
            self.extend(latest.before, HoleState::Overtaken(now));
        }
        for hole in self.holes.iter_mut().filter(|hole| hole.state == HoleState::InFlight) {
            if hole.resent.is_some_and(|resent| {
                resent.before < self.known.end || arrivals.overtakes(resent, hole.range.end)
            }) {
                hole.state = HoleState::Overtaken(now);
            }
        }
    }

    /// Marks as lost each hole that has been overtaken for `max_wait`, and passes it to `found`. Returns when the next
    /// hole will be due.
    pub(crate) fn detect_losses(
        &mut self,
        max_wait: Duration,
        now: Instant,
        mut found: impl FnMut(&Hole),
    ) -> Option<Instant> {
        let mut next = None;
        for hole in &mut self.holes {
            let HoleState::Overtaken(since) = hole.state else { continue };
            let due = since + max_wait;
            if due <= now {
                hole.state = HoleState::Lost;
                self.lost += hole.range.size();
                found(hole);
            } else {
                next = Some(due.min(next.unwrap_or(due)));
            }
        }
        next
    }

    /// Restarts the reordering window of the holes that are marked lost and have not been retransmitted.
    pub(crate) fn undo_losses(&mut self, now: Instant) {
        for hole in self.holes.iter_mut().filter(|hole| hole.state == HoleState::Lost) {
            hole.state = HoleState::Overtaken(now);
        }
        self.lost = 0;
    }

    /// `range` has been sent again. It is the start of a hole, or lies beyond them all.
    pub(crate) fn resend(&mut self, range: SackBlock, retransmission: Retransmission) {
        let index = self.holes.partition_point(|hole| hole.range.start < range.start);
        let Some(hole) = self.holes.get_mut(index) else { return };
        self.lost -= if hole.state == HoleState::Lost { range.size() } else { 0 };
        hole.range.start = range.end;
        if hole.range.start == hole.range.end {
            self.holes.remove(index);
        }
        let sent = Hole { range, resent: Some(retransmission), state: HoleState::InFlight };
        let crowded = self.holes.len() >= MAX_HOLES;
        // Joining it to an older neighbour only delays finding that one lost.
        let joins = |before: &&mut Hole| {
            before.range.end == range.start
                && before.state != HoleState::Lost
                && (crowded || (before.resent, before.state) == (sent.resent, sent.state))
        };
        match self.holes[..index].last_mut().filter(joins) {
            Some(before) => *before = Hole { range: SackBlock { end: range.end, ..before.range }, ..sent },
            None => self.holes.insert(index, sent),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn what_no_block_covers_is_sent_again_once(
            origin: u32,
            acknowledged in 0..100_u32,
            blocks in prop::collection::vec((1..200_u32, 1..20_u32), 1..20),
        ) {
            let (origin, now, mut scoreboard) = (Seq(origin), Instant(0), Scoreboard::default());
            let arrivals = &mut Arrivals::new(now);
            scoreboard.advance(origin, arrivals);
            for &(start, len) in &blocks {
                scoreboard.insert(SackBlock { start: origin + start, end: origin + start + len }, arrivals, now);
                scoreboard.detect_losses(Duration::ZERO, now, |_| ());
            }
            scoreboard.advance(origin + acknowledged, arrivals);
            let end = blocks.iter().map(|(start, len)| start + len).max().unwrap();
            let (sacked, missing): (Vec<_>, Vec<_>) = (acknowledged..end)
                .partition(|number| blocks.iter().any(|&(start, len)| (start..start + len).contains(number)));
            prop_assert_eq!([scoreboard.sacked() as usize, scoreboard.lost() as usize], [sacked.len(), missing.len()]);

            let mut resent = Vec::new();
            while let Some(hole) = scoreboard.first_lost() {
                let range = SackBlock { end: hole.end.min(hole.start + 7), ..hole };
                scoreboard.resend(range, Retransmission { at: now, before: origin + end });
                resent.extend(range.start - origin..range.end - origin);
            }
            prop_assert_eq!(resent, missing);
            prop_assert_eq!([scoreboard.sacked() as usize, scoreboard.lost() as usize], [sacked.len(), 0]);
        }
    }

    #[test]
    fn a_peer_cannot_make_holes_without_end() {
        let (mut scoreboard, arrivals) = (Scoreboard::default(), &mut Arrivals::new(Instant(0)));
        scoreboard.reset(SackBlock { start: Seq(0), end: Seq(5000) });
        for start in (1..10_000).step_by(2) {
            scoreboard.insert(SackBlock { start: Seq(start), end: Seq(start + 1) }, arrivals, Instant(0));
        }
        while let Some(hole) = scoreboard.first_lost() {
            let retransmission = Retransmission { at: Instant(hole.start.0.into()), before: Seq(10_000) };
            scoreboard.resend(SackBlock { end: hole.start + 1, ..hole }, retransmission);
        }
        assert!(scoreboard.holes.len() <= MAX_HOLES + 1);
    }
}
