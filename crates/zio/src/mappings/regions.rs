//! A set of addresses that only grows, and needs no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::Range;

const REGION: usize = 2 << 20;
const WORDS: usize = 512;

/// One bit for each 2 MiB, which repeats every 64 GiB. So it may hold more than was put in.
pub(crate) struct Regions([AtomicU64; WORDS]);

impl Regions {
    pub(super) const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; WORDS])
    }

    fn bits(&self, range: &Range) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let regions = (range.start / REGION..range.end.div_ceil(REGION)).take(64 * WORDS);
        regions.map(|region| (&self.0[region / 64 % WORDS], 1 << (region % 64)))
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
