//! Growing a flow's buffers with the rate at which they are emptied, as Linux does.
//!
//! A buffer starts small, so a peer or a program that stops reading holds little.

use std::time::Duration;

use tasio_queues::Cursor;

use crate::Instant;
use crate::buffers::Buffer;

/// A buffer's size is reviewed each time that its stream passes a multiple of this many bytes.
const STRIDE: u32 = 32 << 10;

/// A measuring period lasts two round trips plus this, which covers the time that a busy program waits for a CPU.
const SCHEDULING_DELAY: Duration = Duration::from_millis(50);

/// A peer in slow start doubles its window in each round trip, and needs as much again to repair a loss.
const RECEIVE_FACTOR: u32 = 4;
const SEND_FACTOR: u32 = 2;

/// Beyond this, only the congestion window makes a send buffer grow.
const MAX_TUNED_SEND_BUFFER: u32 = 2 << 20;

/// Counts the bytes that leave a stream in one period.
#[derive(Default)]
pub(crate) struct DrainMeter {
    began: Instant,
    /// The stream's released position when the period began.
    first: u32,
}

impl DrainMeter {
    /// Grows a receive buffer with the rate at which the client reads it.
    #[cold]
    pub(crate) fn tune_receive(&mut self, buffer: Buffer<'_>, rtt: Duration, now: Instant) {
        buffer.raise_limit(self.measure(buffer.released(), rtt, now).saturating_mul(RECEIVE_FACTOR));
    }

    /// Grows a send buffer with the rate at which the peer acknowledges it, which it has up to `oldest`.
    #[cold]
    pub(crate) fn tune_send(&mut self, buffer: Buffer<'_>, oldest: Cursor, rtt: Duration, now: Instant) {
        let wanted = self.measure(oldest, rtt, now).saturating_mul(SEND_FACTOR);
        buffer.raise_limit(wanted.min(MAX_TUNED_SEND_BUFFER));
    }

    /// How many bytes have been released in the current period, or in one period at the rate since it began.
    fn measure(&mut self, released: Cursor, round_trip: Duration, now: Instant) -> u32 {
        let period = 2 * round_trip + SCHEDULING_DELAY;
        let elapsed = now - self.began;
        let bytes = released.position().wrapping_sub(self.first);
        if elapsed <= period {
            return bytes;
        }
        // Nothing arrives while the window is zero, so many periods may have passed with a slow reader.
        *self = Self { began: now, first: released.position() };
        (u128::from(bytes) * period.as_nanos() / elapsed.as_nanos()).try_into().unwrap_or(bytes)
    }
}

/// Whether a stream that has just advanced by `bytes` to `cursor` is due for a review of its size.
#[inline]
pub(crate) fn is_due(cursor: Cursor, bytes: u32) -> bool {
    cursor.position() % STRIDE < bytes
}
