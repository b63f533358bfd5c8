//! DCTCP's estimate of the share of bytes that meet congestion (RFC 8257, 3.3).

use tasio_fastpath::Feedback;

/// The weight of each new observation: the RFC's g.
const GAIN: f64 = 1.0 / 16.0;

#[derive(Clone)]
pub(super) struct MarkedShare {
    alpha: f64,
    delivered: f64,
    marked: f64,
}

impl Default for MarkedShare {
    /// Until more is known, a mark is as bad as a loss.
    fn default() -> Self {
        Self { alpha: 1.0, delivered: 0.0, marked: 0.0 }
    }
}

impl MarkedShare {
    pub(super) fn count(&mut self, feedback: &Feedback) {
        self.delivered += f64::from(feedback.delivered);
        self.marked += f64::from(feedback.marked);
    }

    /// Ends the observation if it has seen this many bytes, and then returns true if any of them was marked.
    pub(super) fn settle_after(&mut self, bytes: f64) -> bool {
        if self.delivered < bytes {
            return false;
        }
        let share = (std::mem::take(&mut self.marked) / std::mem::take(&mut self.delivered)).min(1.0);
        self.alpha += GAIN * (share - self.alpha);
        share > 0.0
    }

    /// The share of its window or rate that a flow keeps when it is marked.
    pub(super) fn kept(&self) -> f64 {
        1.0 - self.alpha / 2.0
    }
}
