//! The Internet checksum (RFC 1071).
//!
//! One's-complement addition gives the same bytes in either byte order and at any word width, so
//! everything here adds little-endian words as wide as the machine has, and folds once at the end.

mod copy;

use std::ops::Add;

pub use copy::PayloadSum;

/// The checksum of `bytes`, as a number in host byte order. It is zero if `bytes` includes a correct checksum field.
#[inline]
pub fn checksum(bytes: &[u8]) -> u16 {
    u16::from_be_bytes(Sum::of(bytes).finish())
}

/// The same as [`checksum`], with no instruction beyond the target's baseline.
pub fn portable_checksum(bytes: &[u8]) -> u16 {
    u16::from_be_bytes(sum_words(bytes).finish())
}

/// A sum not yet folded. Each term is under 2⁶⁰, which leaves room for all the terms of a packet.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sum(u64);

impl Sum {
    /// The sum of bytes that start at an even offset in the checksummed data.
    #[inline(always)]
    pub(crate) fn of(bytes: &[u8]) -> Self {
        #[cfg(target_arch = "x86_64")]
        if bytes.len() >= avx2::MIN_LEN {
            return avx2::sum_if_available(bytes);
        }
        sum_words(bytes)
    }

    /// The sum of a number that is sent in network byte order, or of two 16-bit numbers side by side.
    #[inline(always)]
    pub(crate) fn of_number(number: impl Into<u32>) -> Self {
        Self(number.into().swap_bytes().into())
    }

    #[inline(always)]
    fn of_word(word: u64) -> Self {
        Self((word >> 32) + (word & 0xffff_ffff))
    }

    /// The 16-bit sum, as it is sent.
    #[inline(always)]
    pub(crate) fn fold(self) -> [u8; 2] {
        // Adding a number to its own rotation leaves the end-around-carry sum in the upper half.
        let half = (self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32;
        ((half.wrapping_add(half.rotate_left(16)) >> 16) as u16).to_le_bytes()
    }

    /// The checksum field, as it is sent.
    #[inline(always)]
    pub(crate) fn finish(self) -> [u8; 2] {
        (!u16::from_ne_bytes(self.fold())).to_ne_bytes()
    }

    /// Whether the summed data, checksum field included, is intact.
    #[inline(always)]
    pub(crate) fn is_valid(self) -> bool {
        self.fold() == [0xff; 2]
    }
}

impl Add for Sum {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

#[inline(always)]
fn sum_words(bytes: &[u8]) -> Sum {
    let (words, rest) = bytes.as_chunks::<8>();
    let last = match bytes.last_chunk::<8>() {
        // One load that overlaps the whole words, shifted in two steps so that all 64 bits can go.
        Some(last) => u64::from_le_bytes(*last) >> 8 >> (56 - 8 * rest.len()),
        None => rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    let (mut sum, mut carries) = (last, 0);
    for word in words {
        let carry;
        (sum, carry) = sum.overflowing_add(u64::from_le_bytes(*word));
        carries += u64::from(carry);
    }
    Sum::of_word(sum) + Sum(carries)
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        __m256i, _mm256_add_epi64, _mm256_loadu_si256, _mm256_setzero_si256, _mm256_srli_epi64,
    };

    use super::{Sum, sum_words};

    /// Below this, the call and the final sum across lanes cost more than the vectors save.
    pub(super) const MIN_LEN: usize = 128;

    /// Beyond this, the sum could pass the bound that [`Sum`] states. No packet comes near it.
    pub(super) const MAX_LEN: usize = 1 << 28;

    pub(super) fn sum_if_available(bytes: &[u8]) -> Sum {
        if bytes.len() <= MAX_LEN && is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2, as was just checked.
            unsafe { sum(bytes) }
        } else {
            sum_words(bytes)
        }
    }

    /// Adds whole 64-bit lanes, letting them wrap, and their upper halves apart. The sum of the lower
    /// halves follows from those two, which saves masking every vector.
    pub(super) struct Lanes {
        whole: __m256i,
        upper: __m256i,
    }

    impl Lanes {
        #[inline]
        #[target_feature(enable = "avx2")]
        pub(super) fn new() -> Self {
            Self { whole: _mm256_setzero_si256(), upper: _mm256_setzero_si256() }
        }

        #[inline]
        #[target_feature(enable = "avx2")]
        pub(super) fn add(&mut self, a: __m256i, b: __m256i) {
            self.whole = _mm256_add_epi64(self.whole, _mm256_add_epi64(a, b));
            let uppers = _mm256_add_epi64(_mm256_srli_epi64::<32>(a), _mm256_srli_epi64::<32>(b));
            self.upper = _mm256_add_epi64(self.upper, uppers);
        }

        #[inline(always)]
        pub(super) fn total(self) -> Sum {
            let (whole, upper) = (add_lanes(self.whole), add_lanes(self.upper));
            Sum(whole.wrapping_sub(upper << 32) + upper)
        }
    }

    #[target_feature(enable = "avx2")]
    fn sum(bytes: &[u8]) -> Sum {
        let (blocks, rest) = bytes.as_chunks::<64>();
        let mut lanes = Lanes::new();
        for block in blocks {
            let vectors = block.as_ptr().cast::<__m256i>();
            // SAFETY: `block` is two vectors long, and these loads need no alignment.
            unsafe { lanes.add(_mm256_loadu_si256(vectors), _mm256_loadu_si256(vectors.add(1))) };
        }
        lanes.total() + sum_words(rest)
    }

    #[inline(always)]
    fn add_lanes(vector: __m256i) -> u64 {
        // SAFETY: both types are 32 bytes, and every bit pattern is valid in each.
        let lanes = unsafe { std::mem::transmute::<__m256i, [u64; 4]>(vector) };
        lanes.into_iter().fold(0, u64::wrapping_add)
    }
}

#[cfg(test)]
mod tests {
    use etherparse::checksum::Sum16BitWords;
    use proptest::prelude::*;

    use super::*;

    fn assert_matches_oracle(bytes: &[u8]) {
        let expected = Sum16BitWords::new().add_slice(bytes).ones_complement().to_be();
        assert_eq!(
            (checksum(bytes), portable_checksum(bytes)),
            (expected, expected),
            "{} bytes",
            bytes.len()
        );
    }

    #[test]
    fn carries_survive_at_every_length() {
        for byte in [0x00, 0x01, 0xfe, 0xff] {
            for len in (0..400).chain([9000, 65535]) {
                assert_matches_oracle(&vec![byte; len]);
            }
        }
    }

    proptest! {
        #[test]
        fn any_bytes_at_any_alignment_match_the_oracle(
            bytes in prop::collection::vec(any::<u8>(), 32..2000),
            skip in 0..=32_usize,
        ) {
            assert_matches_oracle(&bytes[skip..]);
        }
    }
}
