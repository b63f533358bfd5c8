//! The state that a flow keeps for loss recovery.

use std::time::Duration;

use tasio_wire::{SackBlock, Seq};

use crate::Instant;
use crate::scoreboard::Scoreboard;

/// A widened reordering window lasts for this many recoveries.
const PERSISTENCE: u8 = 16;

#[derive(Default)]
pub(crate) struct Recovery {
    pub(crate) scoreboard: Scoreboard,
    pub(crate) reordering: Reordering,
    /// When RACK's reordering timer expires, if it runs.
    pub(crate) timer: Option<Instant>,
    /// SND.MAX when the congestion window was last reduced (RFC 6582's `recover`), and the time of that reduction.
    pub(crate) recover: Seq,
    pub(crate) reduced_at: Instant,
    pub(crate) was_for_loss: bool,
    /// SND.UNA when it was first retransmitted or probed, and the time of that. The retransmission timeout runs from
    /// there.
    pub(crate) rearmed: Option<(Seq, Instant)>,
    /// Whether everything before `recover` was marked lost at once, as after a timeout.
    pub(crate) gone_back: bool,
    pub(crate) undo: Option<UndoState>,
    /// The end of a tail-loss probe that was a retransmission, until it is known whether it repaired a loss.
    pub(crate) probe: Option<Seq>,
}

/// The evidence that can still show the last window reduction to have been spurious.
pub(crate) struct UndoState {
    /// The range that covers every retransmission since the reduction, and the time of the latest.
    pub(crate) resent: SackBlock,
    pub(crate) resent_at: Instant,
    /// How many retransmitted bytes the peer has not reported in a D-SACK (RFC 3708).
    pub(crate) unreported: u32,
    /// The first retransmission's timestamp, until an ACK has been compared with it (RFC 3522).
    pub(crate) timestamp: Option<u32>,
}

/// RACK's reordering window: how long an overtaken segment is waited for (RFC 8985, 6.2, step 4).
#[derive(Default)]
pub(crate) struct Reordering {
    pub(crate) min_rtt: Duration,
    pub(crate) smoothed_rtt: Duration,
    /// Whether this path has ever been seen to reorder.
    pub(crate) seen: bool,
    /// How many quarters of a round trip spurious retransmissions have added to the window.
    widenings: u8,
    recoveries_left: u8,
    /// The window is widened once in a round trip, which ends when this is acknowledged.
    round_end: Seq,
}

impl Reordering {
    /// The reordering window. `is_loss_evident` means that counting duplicate ACKs would already have found a loss.
    pub(crate) fn window(&self, is_loss_evident: bool) -> Duration {
        if is_loss_evident && !self.seen {
            return Duration::ZERO;
        }
        (self.min_rtt / 4 * (1 + u32::from(self.widenings))).min(self.smoothed_rtt)
    }

    /// Widens the window after a spurious retransmission.
    pub(crate) fn widen(&mut self, unacknowledged: Seq, highest: Seq) {
        self.seen = true;
        if !self.round_end.is_within(unacknowledged + 1, highest - unacknowledged) {
            self.round_end = highest;
            self.widenings = self.widenings.saturating_add(1);
            self.recoveries_left = PERSISTENCE;
        }
    }

    pub(crate) fn end_recovery(&mut self) {
        self.recoveries_left = self.recoveries_left.saturating_sub(1);
        if self.recoveries_left == 0 {
            self.widenings = 0;
        }
    }
}
