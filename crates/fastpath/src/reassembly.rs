//! Which bytes have arrived ahead of a gap, and what the peer has yet to be told of them. The bytes
//! themselves are already in the stream.

use tasio_wire::{SackBlock, SackBlocks, Seq};

/// A flood of tiny segments can cost a flow this many notes, and no more.
const MAX_RANGES: usize = 256;

/// A flow has the memory for this many from the start.
const USUAL_RANGES: usize = 8;

/// As many as fit beside timestamps.
const BLOCKS_PER_ACK: usize = 3;

struct Held {
    range: SackBlock,
    reported: bool,
}

pub(crate) struct Reassembly {
    /// Disjoint and not touching, the most recently changed last.
    held: Vec<Held>,
    /// The number of a FIN that came ahead of a gap.
    pub(crate) fin: Option<Seq>,
    /// The latest numbers to arrive twice, until they have been reported (RFC 2883).
    pub(crate) duplicate: Option<SackBlock>,
}

impl Default for Reassembly {
    fn default() -> Self {
        Self { held: Vec::with_capacity(USUAL_RANGES), fin: None, duplicate: None }
    }
}

impl Reassembly {
    /// Whether [`Self::insert`] can take this range. Nothing reported is ever forgotten.
    pub(crate) fn has_room_for(&self, range: SackBlock) -> bool {
        self.held.len() < MAX_RANGES || self.held.iter().any(|held| touch(held.range, range))
    }

    /// Whether all of this range is here.
    pub(crate) fn holds(&self, range: SackBlock) -> bool {
        self.around(range).is_some()
    }

    fn around(&self, range: SackBlock) -> Option<SackBlock> {
        self.held
            .iter()
            .map(|held| held.range)
            .find(|held| held.start <= range.start && range.end <= held.end)
    }

    pub(crate) fn insert(&mut self, mut range: SackBlock) {
        self.held.retain(|&Held { range: held, .. }| {
            let merges = touch(held, range);
            if merges {
                range = SackBlock { start: range.start.min(held.start), end: range.end.max(held.end) };
            }
            !merges
        });
        self.held.push(Held { range, reported: false });
    }

    /// Where the data in order ends, now that it reaches `next`.
    pub(crate) fn advance(&mut self, next: Seq) -> Seq {
        let reached = self.held.extract_if(.., |held| held.range.start <= next);
        let end = reached.fold(next, |end, held| end.max(held.range.end));
        if self.held.is_empty() {
            self.held.shrink_to(USUAL_RANGES);
        }
        end
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty() && self.fin.is_none()
    }

    /// Whether [`Self::report`] has anything to say that it has not said.
    pub(crate) fn has_news(&self) -> bool {
        self.duplicate.is_some() || self.held.iter().any(|held| !held.reported)
    }

    /// The most recently changed ranges (RFC 2018, 4).
    pub(crate) fn latest(&self) -> SackBlocks {
        self.held.iter().rev().map(|held| held.range).collect()
    }

    /// The blocks for an ACK, news first: one burst can change more ranges than one ACK holds.
    pub(crate) fn report(&mut self) -> SackBlocks {
        let duplicate = self.duplicate.take();
        let mut blocks: SackBlocks =
            duplicate.into_iter().chain(duplicate.and_then(|range| self.around(range))).collect();
        for repeating in [false, true] {
            for held in self.held.iter_mut().rev().filter(|held| held.reported == repeating) {
                if blocks.len() == BLOCKS_PER_ACK {
                    break;
                }
                held.reported = true;
                if !blocks.contains(&held.range) {
                    blocks.push(held.range);
                }
            }
        }
        blocks
    }
}

fn touch(one: SackBlock, other: SackBlock) -> bool {
    one.start <= other.end && other.start <= one.end
}
