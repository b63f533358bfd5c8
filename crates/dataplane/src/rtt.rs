//! The retransmission timeout (RFC 6298).

use std::time::Duration;

use tasio_fastpath::Instant;

use crate::congestion::Path;

/// The timeout before any round trip has been measured.
pub const INITIAL_RTO: Duration = Duration::from_secs(1);

/// Linux's floor on the allowance for variation. It outlasts any peer's delayed ACK.
const MIN_MARGIN: Duration = Duration::from_millis(200);

const MAX_RTO: Duration = Duration::from_secs(120);

/// Covers the delayed ACK of a tasio peer that has few flows, and the fast path's clock, which counts milliseconds.
const PROBE_MARGIN: Duration = Duration::from_millis(3);

/// What congestion control assumes of a path until it has a sample, and the least that it believes.
const ASSUMED_RTT: Duration = Duration::from_millis(10);
const MIN_RTT: Duration = Duration::from_micros(10);

/// The least round trip is forgotten after one or two of these, since the route may have changed.
const MIN_RTT_PERIOD: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct RttEstimate {
    pub(crate) smoothed: Option<Duration>,
    pub(crate) variation: Duration,
    /// The least sample of the last period and of this one, and when this one began.
    least: [Option<Duration>; 2],
    period_began: Instant,
    /// Karn's algorithm: a timeout's doubling lasts until the next sample. Otherwise, on a path that
    /// has slowed beyond the timeout, every segment would be sent again and none ever timed.
    pub(crate) doublings: u8,
}

impl RttEstimate {
    pub(crate) fn update(&mut self, sample: Duration, now: Instant) {
        self.doublings = 0;
        if now - self.period_began >= MIN_RTT_PERIOD {
            (self.least, self.period_began) = ([self.least[1], None], now);
        }
        self.least[1] = Some(sample.min(self.least[1].unwrap_or(sample)));
        (self.smoothed, self.variation) = match self.smoothed {
            None => (Some(sample), sample / 2),
            Some(smoothed) => {
                (Some((smoothed * 7 + sample) / 8), (self.variation * 3 + smoothed.abs_diff(sample)) / 4)
            }
        };
    }

    pub(crate) fn rto(&self) -> Duration {
        let measured = self.smoothed.map(|smoothed| smoothed + (self.variation * 4).max(MIN_MARGIN));
        backed_off(measured.unwrap_or(INITIAL_RTO), self.doublings)
    }

    /// The path, for congestion control. The usual control interval is two round trips.
    pub(crate) fn path(&self, mss: u16, interval: Option<Duration>, now: Instant) -> Path {
        let [least_rtt, smoothed_rtt] = [self.least.into_iter().flatten().min(), self.smoothed]
            .map(|rtt| rtt.unwrap_or(ASSUMED_RTT).max(MIN_RTT));
        Path { now, mss: mss.into(), least_rtt, smoothed_rtt, interval: interval.unwrap_or(smoothed_rtt * 2) }
    }

    /// RFC 8985, 7.2.
    pub(crate) fn probe_timeout(&self) -> Duration {
        self.smoothed.map_or(INITIAL_RTO, |smoothed| smoothed * 2 + PROBE_MARGIN)
    }
}

/// The timeout after `doublings` that have run out.
pub fn backed_off(rto: Duration, doublings: u8) -> Duration {
    (rto * (1 << doublings.min(16))).min(MAX_RTO)
}
