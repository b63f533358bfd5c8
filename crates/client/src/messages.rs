//! Whether a kernel connection trades small messages, which are all that a device carries faster than the kernel.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::Direction;
use crate::transfer::SEGMENT;

/// A message of up to this many segments is small, and adds one to the score. A longer one takes one off for each.
const SMALL: u32 = 2;

/// The score stops here, and half of that is enough.
const MAX_SCORE: u32 = 64;

#[derive(Default)]
pub(crate) struct MessageScore {
    score: AtomicU32,
    /// How many bytes have been read of a message that may go on.
    partly_read: AtomicU32,
}

impl MessageScore {
    #[inline]
    pub(crate) fn note(&self, direction: Direction, bytes: usize) {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
        // A reader that keeps up gets a large message one segment at a time.
        let may_go_on = direction == Direction::In && bytes >= SEGMENT / 2;
        let length = if may_go_on { self.partly_read.load(Relaxed).saturating_add(bytes) } else { bytes };
        self.partly_read.store(if may_go_on { length } else { 0 }, Relaxed);
        let score = self.score.load(Relaxed);
        let score = if length <= SMALL * SEGMENT {
            (score + 1).min(MAX_SCORE)
        } else {
            score.saturating_sub(bytes.div_ceil(SEGMENT))
        };
        self.score.store(score, Relaxed);
    }

    pub(crate) fn are_small(&self) -> bool {
        self.score.load(Relaxed) >= MAX_SCORE / 2
    }

    pub(crate) fn reset(&self) {
        self.score.store(0, Relaxed);
        self.partly_read.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_ever_small(request: usize, reads: &[usize]) -> bool {
        let score = MessageScore::default();
        (0..100).any(|_| {
            score.note(Direction::Out, request);
            reads.iter().any(|&bytes| {
                score.note(Direction::In, bytes);
                score.are_small()
            })
        })
    }

    #[test]
    fn a_large_message_is_not_small_for_being_read_in_pieces() {
        assert!(is_ever_small(40, &[1448, 1000]));
        assert!(is_ever_small(40, &[100; 50]));
        assert!(!is_ever_small(40, &[1448; 11]));
        assert!(!is_ever_small(60_000, &[1428; 42]));
    }
}
