//! The places at which the program has bytes moved, each of which may elide or not.

use std::num::NonZeroUsize;

/// A set of call sites. Those of `memcpy` are told apart by a hash, so two may share a fate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sites(pub(super) u64);

impl Sites {
    pub(super) const NONE: Self = Self(0);
    pub(super) const ALL: Self = Self(u64::MAX);
    /// Writes to tasio's connections, reads from them, and appends under `--persist`.
    pub(crate) const SEND: Self = Self(1);
    pub(crate) const RECEIVE: Self = Self(1 << 1);
    pub(crate) const APPEND: Self = Self(1 << 2);
    const NAMED: u32 = 3;

    /// The call of `memcpy` that returns to this address.
    pub(crate) fn of_copy(return_address: NonZeroUsize) -> Self {
        Self(1 << (Self::NAMED as usize + return_address.get() % (u64::BITS - Self::NAMED) as usize))
    }

    pub(super) fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(super) fn toggled(self, other: Self) -> Self {
        Self(self.0 ^ other.0)
    }

    /// One of the sites, and for the next turn the next one.
    pub(super) fn in_turn(self, turn: u32) -> Option<Self> {
        let mut members = (0..u64::BITS).map(|bit| Self(1 << bit)).filter(|&site| self.contains(site));
        members.nth(turn.checked_rem(self.0.count_ones())? as usize)
    }
}
