//! TIMELY (Mittal et al., SIGCOMM 2015): a rate that follows the gradient of the round-trip time.

use std::time::Duration;

use super::{Path, Step};

/// Below the first delay the rate always grows, and above the second it always falls. The paper's
/// thresholds are for a rack, so here they count from the least round trip seen.
const LOW_DELAY: Duration = Duration::from_micros(50);
const HIGH_DELAY: Duration = Duration::from_micros(500);

/// The weight of each new difference, and the deepest cut: the paper's α and β.
const GAIN: f64 = 0.125;
const DEEPEST_CUT: f64 = 0.8;

/// After this many steps with no rise in delay, each step counts as many times.
const HYPERACTIVE: u8 = 5;

#[derive(Clone, Default)]
pub(super) struct Timely {
    /// The sample that the next step uses, and the one that the last did.
    pub(super) latest: Option<Duration>,
    previous: Option<Duration>,
    /// The smoothed difference between samples, in seconds.
    difference: f64,
    calm_steps: u8,
}

impl Timely {
    pub(super) fn step(&mut self, starting: bool, path: &Path) -> Step {
        let Some(rtt) = self.latest.take() else { return Step::Hold };
        let previous = self.previous.replace(rtt).unwrap_or(rtt);
        self.difference += GAIN * (rtt.as_secs_f64() - previous.as_secs_f64() - self.difference);
        let delay = rtt.saturating_sub(path.least_rtt);
        let gradient = self.difference / path.least_rtt.as_secs_f64();
        self.calm_steps = if gradient <= 0.0 { self.calm_steps.saturating_add(1) } else { 0 };
        if delay < LOW_DELAY || starting && delay < (LOW_DELAY + HIGH_DELAY) / 2 {
            Step::Grow(1)
        } else if delay > HIGH_DELAY {
            Step::Keep(1.0 - DEEPEST_CUT * (1.0 - (path.least_rtt + HIGH_DELAY).div_duration_f64(rtt)))
        } else if gradient > 0.0 || starting {
            Step::Keep(1.0 - DEEPEST_CUT * gradient.clamp(0.0, 1.0))
        } else {
            Step::Grow(if self.calm_steps >= HYPERACTIVE { HYPERACTIVE } else { 1 })
        }
    }
}
