//! The controls that set a rate once in each control interval, as in the TAS paper (3.2): doubling
//! until the first congestion, and then adding a step. A loss halves the rate at once.

use std::num::NonZeroU64;
use std::time::Duration;

use tasio_fastpath::{CongestionSignal, Feedback, Instant, SendLimit};

use super::dctcp::MarkedShare;
use super::timely::Timely;
use super::{INITIAL_SEGMENTS, Path, Step, bounded, whole};

/// The paper's step, 10 Mbit/s, in bytes.
const STEP: f64 = 1_250_000.0;

/// A rate grows only while it is within this factor of what the flow sends.
const HEADROOM: f64 = 1.2;

/// A segment in this many seconds is the least rate.
const MAX_GAP: f64 = 0.1;

/// When ACKs stop, a flow stops too, after this many round trips' worth.
const ROUND_TRIPS_IN_FLIGHT: f64 = 4.0;

#[derive(Clone)]
pub(super) enum Law {
    /// With the last round-trip time, and whether that was shorter than the one before.
    Dctcp(MarkedShare, Duration, bool),
    Timely(Timely),
}

/// Rates are bytes a second.
#[derive(Clone)]
pub(super) struct RateControl {
    law: Law,
    rate: f64,
    /// Below this the rate doubles.
    threshold: f64,
    /// When the interval began, and the new bytes sent since.
    began: Instant,
    sent: f64,
    in_flight: u32,
}

impl RateControl {
    pub(super) fn new(law: Law, window: u32, path: &Path) -> Self {
        let rate = f64::from(window) / path.smoothed_rtt.as_secs_f64();
        Self { law, rate, threshold: f64::INFINITY, began: path.now, sent: 0.0, in_flight: 0 }
    }

    pub(super) fn is_starting(&self) -> bool {
        self.threshold.is_infinite()
    }

    pub(super) fn end_slow_start(&mut self) {
        self.threshold = self.rate;
    }

    pub(super) fn per_round_trip(&self, path: &Path) -> u32 {
        bounded(self.rate * path.smoothed_rtt.as_secs_f64(), path)
    }

    pub(super) fn limit(&self, path: &Path) -> SendLimit {
        let window = f64::from(self.per_round_trip(path)) * ROUND_TRIPS_IN_FLIGHT;
        SendLimit { window: bounded(window, path), rate: NonZeroU64::new(whole(self.rate)) }
    }

    pub(super) fn next_step(&self, path: &Path) -> Instant {
        self.began + path.interval
    }

    pub(super) fn handle_feedback(&mut self, feedback: &Feedback, path: &Path) {
        let in_flight_before = std::mem::replace(&mut self.in_flight, feedback.in_flight);
        self.sent +=
            f64::from(feedback.delivered) + f64::from(feedback.in_flight) - f64::from(in_flight_before);
        match &mut self.law {
            Law::Dctcp(share, last, draining) => {
                share.count(feedback);
                if let Some(rtt) = feedback.rtt {
                    *draining = rtt < std::mem::replace(last, rtt);
                }
            }
            Law::Timely(timely) => timely.latest = feedback.rtt.or(timely.latest),
        }
        match (feedback.signal, &self.law) {
            (Some(CongestionSignal::Loss), _) | (Some(CongestionSignal::Mark), Law::Timely(_)) => {
                self.halve(path)
            }
            _ if path.now >= self.next_step(path) => {
                let step = self.consult(path);
                self.take(step, path);
            }
            _ => {}
        }
    }

    fn consult(&mut self, path: &Path) -> Step {
        match &mut self.law {
            // Marks go on until the queue has drained, and cutting all that time would idle the link.
            Law::Dctcp(share, _, draining) => match (share.settle_after(1.0), draining) {
                (false, _) => Step::Grow(1),
                (true, true) => Step::Hold,
                (true, false) => Step::Keep(share.kept()),
            },
            Law::Timely(timely) => timely.step(self.rate < self.threshold, path),
        }
    }

    /// Ends the interval.
    fn take(&mut self, step: Step, path: &Path) {
        let (mss, elapsed) = (f64::from(path.mss), (path.now - self.began).as_secs_f64());
        let is_used = self.rate * elapsed <= HEADROOM * (self.sent + mss);
        // On a long path the paper's step would be many segments in each round trip.
        let one_step = STEP.min(mss / path.smoothed_rtt.as_secs_f64());
        // An interval shorter than a round trip has not seen the last step's effect, so it takes part of one.
        let part = (elapsed / path.smoothed_rtt.as_secs_f64()).min(1.0);
        match step {
            Step::Grow(_) if is_used && self.rate < self.threshold => {
                self.rate = (self.rate * part.exp2()).min(self.threshold)
            }
            Step::Grow(steps) if is_used => self.rate += f64::from(steps) * one_step * part,
            Step::Grow(_) | Step::Hold => {}
            // A slow flow hears seldom, so a run of bad luck would silence it for long. Its floor
            // varies, or all such flows would send together and be marked together for ever.
            Step::Keep(share) => {
                let floor = one_step * (0.4 + (path.now.0 % 101) as f64 / 250.0);
                self.rate = (self.rate * share.powf(part)).max(floor.min(self.rate));
                self.threshold = self.rate;
            }
        }
        (self.began, self.sent) = (path.now, 0.0);
    }

    fn halve(&mut self, path: &Path) {
        self.rate = (self.rate / 2.0).max(f64::from(path.mss) / MAX_GAP);
        (self.threshold, self.began, self.sent) = (self.rate, path.now, 0.0);
    }

    pub(super) fn handle_timeout(&mut self, path: &Path) {
        self.halve(path);
        self.rate = self.rate.min(f64::from(path.mss) / path.smoothed_rtt.as_secs_f64());
    }

    pub(super) fn handle_restart(&mut self, path: &Path) {
        self.rate = self.rate.min(f64::from(INITIAL_SEGMENTS * path.mss) / path.smoothed_rtt.as_secs_f64());
        (self.began, self.sent) = (path.now, 0.0);
    }
}
