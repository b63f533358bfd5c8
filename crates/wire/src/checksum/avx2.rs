//! The sums with AVX2's instructions.

use std::arch::x86_64::{
    __m256i, _mm256_add_epi64, _mm256_loadu_si256, _mm256_setzero_si256, _mm256_srli_epi64,
    _mm256_storeu_si256,
};
use std::sync::atomic::AtomicU8;

use super::{Sum, copy_then_sum, sum_words};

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
struct Lanes {
    whole: __m256i,
    upper: __m256i,
}

impl Lanes {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new() -> Self {
        Self { whole: _mm256_setzero_si256(), upper: _mm256_setzero_si256() }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn add(&mut self, a: __m256i, b: __m256i) {
        self.whole = _mm256_add_epi64(self.whole, _mm256_add_epi64(a, b));
        let uppers = _mm256_add_epi64(_mm256_srli_epi64::<32>(a), _mm256_srli_epi64::<32>(b));
        self.upper = _mm256_add_epi64(self.upper, uppers);
    }

    #[inline(always)]
    fn total(self) -> Sum {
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

/// Copies `source` to `target`, which is as long, and returns its sum.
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
    if last.is_empty() { sum } else { sum + copy_then_sum(last, last_place) }
}

#[inline(always)]
fn add_lanes(vector: __m256i) -> u64 {
    // SAFETY: both types are 32 bytes, and every bit pattern is valid in each.
    let lanes = unsafe { std::mem::transmute::<__m256i, [u64; 4]>(vector) };
    lanes.into_iter().fold(0, u64::wrapping_add)
}
