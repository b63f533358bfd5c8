//! Sequence numbers, which wrap (RFC 9293 section 3.4).

use std::cmp::Ordering;
use std::ops::{Add, AddAssign, Sub};

/// A position in a connection's byte stream, modulo 2³².
///
/// `a < b` means that `b` is less than 2³¹ ahead of `a`. That order is not transitive, so there is no
/// `Ord`, and two numbers exactly 2³¹ apart are unordered: every comparison of them is false.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Seq(pub u32);

impl Seq {
    /// How far this is ahead of `origin`: negative if it is behind.
    #[inline]
    pub fn offset_from(self, origin: Self) -> i32 {
        (self - origin).cast_signed()
    }

    /// Whether this is one of the `len` numbers from `start` on.
    #[inline]
    pub fn is_within(self, start: Self, len: u32) -> bool {
        self - start < len
    }

    /// The later of the two.
    #[inline]
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        if other > self { other } else { self }
    }

    /// The earlier of the two.
    #[inline]
    #[must_use]
    pub fn min(self, other: Self) -> Self {
        if other < self { other } else { self }
    }
}

impl PartialOrd for Seq {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let offset = self.offset_from(*other);
        (offset != i32::MIN).then(|| offset.cmp(&0))
    }
}

impl Add<u32> for Seq {
    type Output = Self;

    #[inline]
    fn add(self, len: u32) -> Self {
        Self(self.0.wrapping_add(len))
    }
}

impl AddAssign<u32> for Seq {
    #[inline]
    fn add_assign(&mut self, len: u32) {
        *self = *self + len;
    }
}

impl Sub<u32> for Seq {
    type Output = Self;

    #[inline]
    fn sub(self, len: u32) -> Self {
        Self(self.0.wrapping_sub(len))
    }
}

/// The distance forward from the right operand to the left.
impl Sub for Seq {
    type Output = u32;

    #[inline]
    fn sub(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn order_and_distance_hold_across_the_wrap(start: u32, ahead in 1..1_u32 << 31) {
            let early = Seq(start);
            let late = Seq(start) + ahead;
            prop_assert!(early < late);
            prop_assert_eq!((early.max(late), late.min(early)), (late, early));
            prop_assert_eq!((late - early, late - ahead), (ahead, early));
            prop_assert_eq!(early.offset_from(late), -ahead.cast_signed());
            prop_assert!(late.is_within(early, ahead + 1) && !late.is_within(early, ahead));
        }
    }

    #[test]
    fn opposite_numbers_are_unordered() {
        assert_eq!(Seq(5).partial_cmp(&(Seq(5) + (1 << 31))), None);
    }
}
