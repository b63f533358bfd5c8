//! Sums a payload in the same pass that copies it into a frame.

use std::sync::atomic::AtomicU8;

use super::Sum;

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
    if (64..=super::avx2::MAX_LEN).contains(&source.len()) && is_x86_feature_detected!("avx2") {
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
    super::sum_words(target)
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{__m256i, _mm256_loadu_si256, _mm256_storeu_si256};
    use std::sync::atomic::AtomicU8;

    use crate::checksum::Sum;
    use crate::checksum::avx2::Lanes;

    #[target_feature(enable = "avx2")]
    pub(super) fn copy_and_sum(source: &[AtomicU8], target: &mut [u8]) -> Sum {
        let (blocks, rest) = source.as_chunks::<64>();
        let (places, rest_place) = target.as_chunks_mut::<64>();
        let mut lanes = Lanes::new();
        for (block, place) in blocks.iter().zip(places) {
            let (from, to) = (block.as_ptr().cast::<__m256i>(), place.as_mut_ptr().cast::<__m256i>());
            // SAFETY: both are two vectors long, and these loads and stores need no alignment.
            unsafe {
                let (a, b) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                _mm256_storeu_si256(to, a);
                _mm256_storeu_si256(to.add(1), b);
                lanes.add(a, b);
            }
        }
        // Word by word, since loading what has just been stored would wait for the frame's memory.
        let (words, last) = rest.as_chunks::<8>();
        let (places, last_place) = rest_place.as_chunks_mut::<8>();
        let mut sum = lanes.total();
        for (word, place) in words.iter().zip(places) {
            // SAFETY: `word` is eight bytes long, and an array of bytes needs no alignment.
            let bytes = unsafe { word.as_ptr().cast::<[u8; 8]>().read() };
            *place = bytes;
            sum = sum + Sum::of_word(u64::from_le_bytes(bytes));
        }
        if last.is_empty() { sum } else { sum + super::copy_then_sum(last, last_place) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::Headers;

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
    }
}
