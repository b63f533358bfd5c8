//! A set of addresses that only grows, and needs no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::range::Range;

/// One bit for each `GRAIN` bytes. Addresses that lie `64 * WORDS` grains apart share a bit, so the set may hold
/// more than was put in.
pub(crate) struct AddressSet<const GRAIN: usize, const WORDS: usize>([AtomicU64; WORDS]);

impl<const GRAIN: usize, const WORDS: usize> AddressSet<GRAIN, WORDS> {
    pub(crate) const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; WORDS])
    }

    fn bits(&self, range: &Range) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let grains = (range.start / GRAIN..range.end.div_ceil(GRAIN)).take(64 * WORDS);
        grains.map(|grain| (&self.0[grain / 64 % WORDS], 1 << (grain % 64)))
    }

    pub(crate) fn insert(&self, range: &Range) {
        for (word, bit) in self.bits(range).filter(|(word, bit)| word.load(SeqCst) & bit == 0) {
            word.fetch_or(bit, SeqCst);
        }
    }

    pub(crate) fn overlaps(&self, range: &Range) -> bool {
        self.bits(range).any(|(word, bit)| word.load(SeqCst) & bit != 0)
    }
}
