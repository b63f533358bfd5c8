//! Which of the numbers in flight the peer lacks, and what is known of each such hole.
//!
//! RACK (RFC 8985) takes a segment for lost a while after one that was sent later has arrived. First
//! sendings go in the order of their numbers, so only a retransmission needs a note of its time, and
//! a flow that loses nothing notes nothing.

use std::time::Duration;

use tasio_wire::{SackBlock, Seq};

use crate::Instant;

/// Blocks that would make more holes are ignored, which only costs needless retransmissions.
const MAX_HOLES: usize = 512;

/// A flow has the memory for this many from the start.
const USUAL_HOLES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    /// Its retransmission is on the way.
    InFlight,
    /// Something that was sent after it arrived at this time.
    Overtaken(Instant),
    Lost,
}

/// When a hole was last sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Resending {
    pub(crate) at: Instant,
    /// The first new number to be sent after it.
    pub(crate) before: Seq,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Hole {
    pub(crate) range: SackBlock,
    pub(crate) resent: Option<Resending>,
    fate: Fate,
}

/// What one ACK shows to have arrived.
pub(crate) struct Arrivals {
    /// A retransmission any later than this is too young to be what arrived (RFC 8985, 6.2).
    resent_by: Instant,
    /// The latest retransmission that has, and where it ends.
    latest: Option<(Resending, Seq)>,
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

    fn overtakes(&self, resent: Resending, end: Seq) -> bool {
        self.latest.is_some_and(|(latest, latest_end)| (resent.at, end) < (latest.at, latest_end))
    }
}

pub(crate) struct Scoreboard {
    /// In order, and within `known`.
    holes: Vec<Hole>,
    /// From SND.UNA to the last number that there is news of. The peer holds all of it but the holes.
    known: SackBlock,
    missing: u32,
    lost: u32,
}

impl Default for Scoreboard {
    fn default() -> Self {
        Self { holes: Vec::with_capacity(USUAL_HOLES), known: SackBlock::default(), missing: 0, lost: 0 }
    }
}

fn len(range: SackBlock) -> u32 {
    range.end - range.start
}

impl Scoreboard {
    pub(crate) fn is_empty(&self) -> bool {
        self.known.start == self.known.end
    }

    /// How many numbers the peer holds beyond a hole.
    pub(crate) fn held(&self) -> u32 {
        len(self.known) - self.missing
    }

    /// How many numbers wait to be sent again.
    pub(crate) fn lost(&self) -> u32 {
        self.lost
    }

    pub(crate) fn repairs_in_flight(&self) -> u32 {
        self.holes.iter().map(|hole| u32::from(hole.fate == Fate::InFlight)).sum()
    }

    /// Whether the peer holds this number.
    pub(crate) fn is_held(&self, seq: Seq) -> bool {
        let contains = |range: SackBlock| seq.is_within(range.start, len(range));
        contains(self.known) && !self.holes.iter().any(|hole| contains(hole.range))
    }

    pub(crate) fn first_hole(&self) -> Option<SackBlock> {
        self.holes.first().map(|hole| hole.range)
    }

    pub(crate) fn first_lost(&self) -> Option<SackBlock> {
        self.holes
            .iter()
            .take_while(|_| self.lost != 0)
            .find(|hole| hole.fate == Fate::Lost)
            .map(|hole| hole.range)
    }

    /// Forgets all, and takes `lost`, which starts at SND.UNA and may be empty, for lost.
    pub(crate) fn reset(&mut self, lost: SackBlock) {
        self.holes.clear();
        self.holes.shrink_to(USUAL_HOLES);
        self.known = SackBlock { start: lost.start, end: lost.start };
        self.missing = 0;
        self.extend(lost.end, Fate::Lost);
        self.lost = len(lost);
    }

    /// Adds a hole from the end of what is known up to `end`, if that is later.
    fn extend(&mut self, end: Seq, fate: Fate) {
        let range = SackBlock { start: self.known.end, end };
        if range.start < range.end {
            self.holes.push(Hole { range, resent: None, fate });
            self.known.end = end;
            self.missing += len(range);
        }
    }

    /// The cumulative ACK has reached `unacknowledged`.
    pub(crate) fn advance(&mut self, unacknowledged: Seq, arrivals: &mut Arrivals) {
        if !self.is_empty() {
            self.fill(SackBlock { start: self.known.start, end: unacknowledged }, arrivals);
            self.known.start = unacknowledged;
        }
        if self.is_empty() || self.known.end < unacknowledged {
            self.reset(SackBlock { start: unacknowledged, end: unacknowledged });
        }
    }

    /// The peer holds `block`, which lies within what is in flight. [`Self::advance`] comes first.
    pub(crate) fn insert(&mut self, block: SackBlock, arrivals: &mut Arrivals, now: Instant) {
        let splits = |hole: &Hole| hole.range.start < block.start && block.start < hole.range.end;
        if self.holes.len() >= MAX_HOLES && (self.known.end < block.start || self.holes.iter().any(splits)) {
            return;
        }
        self.fill(block, arrivals);
        self.extend(block.start, Fate::Overtaken(now));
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
            self.missing -= len(filled);
            self.lost -= if hole.fate == Fate::Lost { len(filled) } else { 0 };
        }
        let rest = [
            Hole { range: SackBlock { end: block.start, ..left.range }, ..left },
            Hole { range: SackBlock { start: block.end, ..right.range }, ..right },
        ];
        self.holes.splice(first..end, rest.into_iter().filter(|hole| hole.range.start < hole.range.end));
    }

    /// Starts the clock on all that was sent before something that has now arrived.
    pub(crate) fn overtake(&mut self, arrivals: &Arrivals, now: Instant) {
        if let Some((latest, _)) = arrivals.latest.filter(|_| self.holes.len() < MAX_HOLES) {
            self.extend(latest.before, Fate::Overtaken(now));
        }
        for hole in self.holes.iter_mut().filter(|hole| hole.fate == Fate::InFlight) {
            if hole.resent.is_some_and(|resent| {
                resent.before < self.known.end || arrivals.overtakes(resent, hole.range.end)
            }) {
                hole.fate = Fate::Overtaken(now);
            }
        }
    }

    /// Takes for lost, and shows to `found`, what has been overtaken for `patience`. Says when more may be.
    pub(crate) fn detect_losses(
        &mut self,
        patience: Duration,
        now: Instant,
        mut found: impl FnMut(&Hole),
    ) -> Option<Instant> {
        let mut next = None;
        for hole in &mut self.holes {
            let Fate::Overtaken(since) = hole.fate else { continue };
            let due = since + patience;
            if due <= now {
                hole.fate = Fate::Lost;
                self.lost += len(hole.range);
                found(hole);
            } else {
                next = Some(due.min(next.unwrap_or(due)));
            }
        }
        next
    }

    /// Gives what was taken for lost, and has not been sent again, more time.
    pub(crate) fn reprieve(&mut self, now: Instant) {
        self.holes
            .iter_mut()
            .filter(|hole| hole.fate == Fate::Lost)
            .for_each(|hole| hole.fate = Fate::Overtaken(now));
        self.lost = 0;
    }

    /// `range` has been sent again. It is the start of a hole, or lies beyond them all.
    pub(crate) fn resend(&mut self, range: SackBlock, resending: Resending) {
        let index = self.holes.partition_point(|hole| hole.range.start < range.start);
        let Some(hole) = self.holes.get_mut(index) else { return };
        self.lost -= if hole.fate == Fate::Lost { len(range) } else { 0 };
        hole.range.start = range.end;
        if hole.range.start == hole.range.end {
            self.holes.remove(index);
        }
        let (sent, crowded) =
            (Hole { range, resent: Some(resending), fate: Fate::InFlight }, self.holes.len() >= MAX_HOLES);
        // Joining it to an older neighbour only delays finding that one lost.
        let joins = |before: &&mut Hole| {
            before.range.end == range.start
                && before.fate != Fate::Lost
                && (crowded || (before.resent, before.fate) == (sent.resent, sent.fate))
        };
        match self.holes[..index].last_mut().filter(joins) {
            Some(before) => {
                *before = Hole { range: SackBlock { start: before.range.start, ..range }, ..sent }
            }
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
            let (held, missing): (Vec<_>, Vec<_>) = (acknowledged..end)
                .partition(|number| blocks.iter().any(|&(start, len)| (start..start + len).contains(number)));
            prop_assert_eq!([scoreboard.held() as usize, scoreboard.lost() as usize], [held.len(), missing.len()]);

            let mut resent = Vec::new();
            while let Some(hole) = scoreboard.first_lost() {
                let range = SackBlock { end: hole.end.min(hole.start + 7), ..hole };
                scoreboard.resend(range, Resending { at: now, before: origin + end });
                resent.extend(range.start - origin..range.end - origin);
            }
            prop_assert_eq!(resent, missing);
            prop_assert_eq!([scoreboard.held() as usize, scoreboard.lost() as usize], [held.len(), 0]);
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
            let resending = Resending { at: Instant(hole.start.0.into()), before: Seq(10_000) };
            scoreboard.resend(SackBlock { end: hole.start + 1, ..hole }, resending);
        }
        assert!(scoreboard.holes.len() <= MAX_HOLES + 1);
    }
}
