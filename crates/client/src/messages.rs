//! Whether a kernel connection trades small messages, which are all that a device carries faster than the kernel.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use crate::Direction;
use crate::transfer::SEGMENT;

/// A message of up to this many segments is small, and adds one to the score. A longer one takes one off for each.
const SMALL: u32 = 2;

/// The score stops here, and half of that is enough.
const MAX_SCORE: i32 = 64;

/// It falls this far, so that a large message is remembered for about as many calls as repay a take-over. Otherwise a
/// connection that mixes the two kinds would be taken over between its large messages, and given back at each.
const MIN_SCORE: i32 = -512;

#[derive(Default)]
pub(crate) struct MessageScore {
    score: AtomicI32,
    /// How many bytes have been read of a message that may go on.
    partly_read: AtomicU32,
    /// Whether the program has said that large messages will come, whatever has so far.
    expects_bulk: AtomicBool,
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
            score.saturating_sub_unsigned(bytes.div_ceil(SEGMENT)).max(MIN_SCORE)
        };
        self.score.store(score, Relaxed);
    }

    pub(crate) fn are_small(&self) -> bool {
        self.score.load(Relaxed) >= MAX_SCORE / 2 && !self.expects_bulk.load(Relaxed)
    }

    pub(crate) fn expect_bulk(&self) {
        self.expects_bulk.store(true, Relaxed);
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

    #[test]
    fn small_messages_must_outweigh_the_large_ones_among_them() {
        let between_downloads = |exchanges| {
            let score = MessageScore::default();
            score.note(Direction::Out, 300_000);
            (0..exchanges).for_each(|_| {
                [Direction::In, Direction::Out].into_iter().for_each(|way| score.note(way, 100))
            });
            score.are_small()
        };
        assert_eq!([60, 150].map(between_downloads), [false, true]);
    }
}
