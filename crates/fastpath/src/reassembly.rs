//! The ranges that have arrived out of order, and the SACK blocks that report them. The bytes themselves are already in
//! the receive buffer.

use tasio_wire::{SackBlock, SackBlocks, Seq};

/// The most ranges that a flow tracks, which bounds the cost of a flood of tiny segments.
const MAX_RANGES: usize = 256;

/// Memory for this many ranges is reserved when a flow is installed.
const RESERVED_RANGES: usize = 8;

/// As many SACK blocks as fit beside the timestamps option.
const BLOCKS_PER_ACK: usize = 3;

struct StoredRange {
    range: SackBlock,
    reported: bool,
}

pub(crate) struct Reassembly {
    /// Disjoint and not touching, the most recently changed last.
    stored: Vec<StoredRange>,
    /// The number of a FIN that came ahead of a gap.
    pub(crate) fin: Option<Seq>,
    /// The latest range to arrive twice, until a D-SACK has reported it (RFC 2883).
    pub(crate) duplicate: Option<SackBlock>,
}

impl Default for Reassembly {
    fn default() -> Self {
        Self { stored: Vec::with_capacity(RESERVED_RANGES), fin: None, duplicate: None }
    }
}

impl Reassembly {
    /// Whether [`Self::insert`] can take this range. Nothing reported is ever forgotten.
    pub(crate) fn has_room_for(&self, range: SackBlock) -> bool {
        self.stored.len() < MAX_RANGES || self.stored.iter().any(|stored| touch(stored.range, range))
    }

    /// The stored range that has all of this one.
    pub(crate) fn around(&self, range: SackBlock) -> Option<SackBlock> {
        self.stored.iter().map(|stored| stored.range).find(|stored| stored.covers(range))
    }

    pub(crate) fn insert(&mut self, mut range: SackBlock) {
        self.stored.retain(|&StoredRange { range: stored, .. }| {
            let merges = touch(stored, range);
            if merges {
                range = SackBlock { start: range.start.min(stored.start), end: range.end.max(stored.end) };
            }
            !merges
        });
        self.stored.push(StoredRange { range, reported: false });
    }

    /// Removes the ranges that in-order data up to `next` has reached, and returns the new RCV.NXT.
    pub(crate) fn advance(&mut self, next: Seq) -> Seq {
        let reached = self.stored.extract_if(.., |stored| stored.range.start <= next);
        let end = reached.fold(next, |end, stored| end.max(stored.range.end));
        if self.stored.is_empty() {
            self.stored.shrink_to(RESERVED_RANGES);
        }
        end
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.stored.is_empty() && self.fin.is_none()
    }

    /// Whether [`Self::report`] has anything to say that it has not said.
    pub(crate) fn has_unreported(&self) -> bool {
        self.duplicate.is_some() || self.stored.iter().any(|stored| !stored.reported)
    }

    /// The most recently changed ranges (RFC 2018, 4).
    pub(crate) fn latest(&self) -> SackBlocks {
        self.stored.iter().rev().map(|stored| stored.range).collect()
    }

    /// The SACK blocks for an ACK. Unreported ranges come first, since one burst can change more ranges than an ACK
    /// holds.
    pub(crate) fn report(&mut self) -> SackBlocks {
        let duplicate = self.duplicate.take();
        let mut blocks: SackBlocks =
            duplicate.into_iter().chain(duplicate.and_then(|range| self.around(range))).collect();
        for repeating in [false, true] {
            for stored in self.stored.iter_mut().rev().filter(|stored| stored.reported == repeating) {
                if blocks.len() == BLOCKS_PER_ACK {
                    break;
                }
                stored.reported = true;
                if !blocks.contains(&stored.range) {
                    blocks.push(stored.range);
                }
            }
        }
        blocks
    }
}

fn touch(one: SackBlock, other: SackBlock) -> bool {
    one.start <= other.end && other.start <= one.end
}
