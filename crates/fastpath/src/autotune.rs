//! Growing a flow's buffers with the rate at which they are emptied, as Linux does.
//!
//! A buffer starts small, so a peer or a program that stops reading holds little.

use std::time::Duration;

use tasio_queues::Cursor;

use crate::Instant;
use crate::flow::Active;

/// A buffer is looked at each time that its stream passes a multiple of this many bytes.
const STRIDE: u32 = 32 << 10;

/// A period lasts two round trips and this, which covers the time that a busy program waits for a CPU.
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
    /// How many bytes have been released in the current period, or in one period at the rate since it began.
    fn measure(&mut self, released: Cursor, round_trip: Duration, now: Instant) -> u32 {
        let period = 2 * round_trip + SCHEDULING_DELAY;
        let elapsed = now - self.began;
        let bytes = released.position().wrapping_sub(self.first);
        if elapsed <= period {
            return bytes;
        }
        // A shut window lets nothing arrive, so a slow reader is looked at only after many periods.
        *self = Self { began: now, first: released.position() };
        (u128::from(bytes) * period.as_nanos() / elapsed.as_nanos()).try_into().unwrap_or(bytes)
    }
}

/// Whether a stream that has moved by `bytes` to `cursor` is due for a look.
#[inline]
pub(crate) fn is_due(cursor: Cursor, bytes: u32) -> bool {
    cursor.position() % STRIDE < bytes
}

impl Active<'_> {
    #[cold]
    pub(crate) fn tune_receive_buffer(&mut self, now: Instant) {
        let pipe = self.flow.end.outgoing();
        let round_trip = self.rare.recovery.reordering.smoothed_rtt;
        let read = self.rare.receive_meter.measure(pipe.released(), round_trip, now);
        pipe.raise_limit(read.saturating_mul(RECEIVE_FACTOR));
    }

    #[cold]
    pub(crate) fn tune_send_buffer(&mut self, now: Instant) {
        let round_trip = self.rare.recovery.reordering.smoothed_rtt;
        let acknowledged = self.rare.send_meter.measure(self.flow.sender.oldest, round_trip, now);
        self.flow
            .end
            .incoming()
            .raise_limit(acknowledged.saturating_mul(SEND_FACTOR).min(MAX_TUNED_SEND_BUFFER));
    }
}
