//! The Internet checksum (RFC 1071).
//!
//! One's-complement addition gives the same bytes in either byte order and at any word width, so
//! everything here adds little-endian words as wide as the machine has, and folds once at the end.

#[cfg(target_arch = "x86_64")]
mod avx2;

use std::ops::Add;
use std::sync::atomic::AtomicU8;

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

/// The sum of a payload that is copied in pieces of any length, for [`crate::Headers::emit_summed`].
#[derive(Clone, Copy, Default)]
pub struct PayloadSum {
    pub(crate) sum: Sum,
    pub(crate) len: usize,
}

impl PayloadSum {
    /// Copies the next piece to its place in `payload`. It is summed as it was copied, even if another
    /// process is changing it.
    ///
    /// # Panics
    /// If it does not fit.
    #[inline]
    pub fn append(&mut self, payload: &mut [u8], piece: &[AtomicU8]) {
        let mut sum = copy_and_sum(piece, &mut payload[self.len..][..piece.len()]).fold();
        // RFC 1071, 2(B): bytes at an odd offset have their sum's bytes swapped.
        if self.len % 2 == 1 {
            sum.reverse();
        }
        self.sum = self.sum + Sum(u16::from_le_bytes(sum).into());
        self.len += piece.len();
    }
}

/// Copies `source` to `target`, which is as long, and returns its sum.
#[inline]
fn copy_and_sum(source: &[AtomicU8], target: &mut [u8]) -> Sum {
    #[cfg(target_arch = "x86_64")]
    if (64..=avx2::MAX_LEN).contains(&source.len()) && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, as was just checked.
        return unsafe { avx2::copy_and_sum(source, target) };
    }
    copy_then_sum(source, target)
}

#[inline(always)]
fn copy_then_sum(source: &[AtomicU8], target: &mut [u8]) -> Sum {
    let len = source.len().min(target.len());
    // SAFETY: both hold `len` bytes, and a `&mut` overlaps nothing.
    unsafe { std::ptr::copy_nonoverlapping(source.as_ptr().cast(), target.as_mut_ptr(), len) };
    sum_words(target)
}

#[cfg(test)]
mod tests {
    use etherparse::checksum::Sum16BitWords;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::Headers;

    fn assert_matches_oracle(bytes: &[u8]) {
        let expected = Sum16BitWords::new().add_slice(bytes).ones_complement().to_be();
        let found = [checksum(bytes), portable_checksum(bytes)];
        assert_eq!(found, [expected; 2], "{} bytes", bytes.len());
    }

    #[test]
    fn carries_survive_at_every_length() {
        for byte in [0x00, 0x01, 0xfe, 0xff] {
            for len in (0..400).chain([9000, 65535]) {
                assert_matches_oracle(&vec![byte; len]);
            }
        }
    }

    fn byte() -> impl Strategy<Value = u8> {
        prop_oneof![any::<u8>(), Just(0xff)]
    }

    proptest! {
        #[test]
        fn a_payload_in_any_pieces_makes_the_frame_that_it_would_whole(pieces in vec(vec(byte(), 0..700), 0..5)) {
            let headers = Headers::default();
            let payload = pieces.concat();
            let mut expected = [&vec![0; headers.size()], &payload[..]].concat();
            let mut frame = vec![0xaa; expected.len()];
            let mut sum = PayloadSum::default();
            for piece in pieces {
                sum.append(&mut frame[headers.size()..], &Vec::from_iter(piece.into_iter().map(AtomicU8::new)));
            }
            prop_assert_eq!(headers.emit_summed(&mut frame, sum), headers.emit(&mut expected, payload.len()));
            prop_assert_eq!(frame, expected);
        }

        #[test]
        fn any_bytes_at_any_alignment_match_the_oracle(
            bytes in vec(any::<u8>(), 32..2000),
            skip in 0..=32_usize,
        ) {
            assert_matches_oracle(&bytes[skip..]);
        }
    }
}
