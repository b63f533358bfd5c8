//! Whether a kernel connection trades small messages, which are all that a device carries faster than the kernel.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::transfer::SEGMENT;

/// A call of up to this many segments is small, and adds one to the score. A longer one takes one off for each.
const SMALL: usize = 2;

/// The score stops here, and half of that is enough.
const MAX_SCORE: u32 = 64;

#[derive(Default)]
pub(crate) struct MessageScore(AtomicU32);

impl MessageScore {
    #[inline]
    pub(crate) fn note(&self, bytes: usize) {
        let score = self.0.load(Relaxed);
        let segments = bytes.div_ceil(SEGMENT as usize);
        let penalty = u32::try_from(segments).unwrap_or(u32::MAX);
        self.0.store(
            if segments <= SMALL { (score + 1).min(MAX_SCORE) } else { score.saturating_sub(penalty) },
            Relaxed,
        );
    }

    pub(crate) fn are_small(&self) -> bool {
        self.0.load(Relaxed) >= MAX_SCORE / 2
    }

    pub(crate) fn reset(&self) {
        self.0.store(0, Relaxed);
    }
}
