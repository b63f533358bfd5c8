//! A set of flow groups.

use tasio_wire::FlowGroup;

/// A set of flow groups, with a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Groups(u128);

impl Groups {
    /// The empty set.
    pub const NONE: Self = Self(0);
    pub(crate) const ALL: Self = Self(u128::MAX);

    #[inline]
    pub(crate) fn contains(self, group: FlowGroup) -> bool {
        self.0 >> group.index() & 1 != 0
    }

    pub(crate) fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The groups in the set.
    pub fn iter(self) -> impl Iterator<Item = FlowGroup> {
        FlowGroup::all().filter(move |&group| self.contains(group))
    }
}

impl FromIterator<FlowGroup> for Groups {
    fn from_iter<I: IntoIterator<Item = FlowGroup>>(groups: I) -> Self {
        Self(groups.into_iter().fold(0, |bits, group| bits | 1 << group.index()))
    }
}
