//! CUBIC's growth (RFC 9438, 4.2 to 4.7). Windows are in bytes.

use tasio_fastpath::Instant;

use super::Path;

/// The share of the window that a cut keeps: the RFC's β.
pub(super) const KEPT: f64 = 0.7;

/// The RFC's C, in segments for each second cubed.
const STEEPNESS: f64 = 0.4;

/// The growth for each round trip that, with cuts to [`KEPT`], averages what Reno does.
const RENO_FRIENDLY: f64 = 3.0 * (1.0 - KEPT) / (1.0 + KEPT);

#[derive(Clone, Default)]
pub(super) struct Cubic {
    /// W_max: where the curve levels off.
    plateau: f64,
    /// cwnd_prior.
    before_cut: f64,
    epoch: Option<Epoch>,
}

/// The time since a cut.
#[derive(Clone)]
struct Epoch {
    /// How far along the curve the flow is, in seconds from its plateau: t − K.
    along: f64,
    updated: Instant,
    /// W_est.
    reno: f64,
}

impl Cubic {
    pub(super) fn handle_congestion(&mut self, window: f64) {
        // A flow whose share is shrinking gives way sooner (4.7).
        self.plateau = if window < self.plateau { window * (1.0 + KEPT) / 2.0 } else { window };
        self.before_cut = window;
        self.epoch = None;
    }

    /// How much `window` grows for `acknowledged` more bytes.
    pub(super) fn growth(&mut self, window: f64, acknowledged: f64, path: &Path) -> f64 {
        let (mss, rtt) = (f64::from(path.mss), path.smoothed_rtt.as_secs_f64());
        let epoch = self.epoch.get_or_insert_with(|| {
            self.plateau = self.plateau.max(window);
            let along = -((self.plateau - window) / mss / STEEPNESS).cbrt();
            Epoch { along, updated: path.now, reno: window }
        });
        // A flow that its window holds back reports within a round trip. A longer gap is time spent
        // idle, which does not count (5.8).
        epoch.along += (path.now - epoch.updated).as_secs_f64().min(2.0 * rtt);
        epoch.updated = path.now;
        let per_round_trip = if epoch.reno < self.before_cut { RENO_FRIENDLY } else { 1.0 };
        epoch.reno += per_round_trip * mss * acknowledged / window;

        let target =
            (self.plateau + STEEPNESS * mss * (epoch.along + rtt).powi(3)).clamp(window, window * 1.5);
        ((target - window) * (acknowledged / window).min(1.0)).max(epoch.reno - window)
    }
}
