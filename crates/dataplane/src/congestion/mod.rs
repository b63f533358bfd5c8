//! Congestion control: from what the fast path saw to the limit that it enforces.
//!
//! It runs only for a flow that its limit holds back or that meets congestion. A `window` is set
//! twice in a round trip and on each signal, and a `rate` once in each control interval.

mod cubic;
mod dctcp;
mod rate;
mod timely;
mod window;

use std::time::Duration;

use tasio_fastpath::{CongestionSignal, Feedback, Instant, SendLimit};
use tasio_queues::{Congestion, MAX_BACKLOG};

use rate::RateControl;
use window::WindowControl;

/// RFC 6928.
const INITIAL_SEGMENTS: u32 = 10;

/// What is known of a flow's path.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) now: Instant,
    pub(crate) mss: u32,
    pub(crate) least_rtt: Duration,
    pub(crate) smoothed_rtt: Duration,
    /// The control interval.
    pub(crate) interval: Duration,
}

/// What a rate's law makes of one control interval.
enum Step {
    /// By this many steps.
    Grow(u8),
    Hold,
    /// This share of the rate.
    Keep(f64),
}

#[derive(Clone)]
enum Control {
    Window(WindowControl),
    Rate(RateControl),
}

/// One flow's congestion control.
pub(crate) struct CongestionControl {
    algorithm: Congestion,
    control: Control,
    /// As it was before the last loss or timeout, which may turn out to be none.
    before: Option<Box<Control>>,
}

impl CongestionControl {
    pub(crate) fn new(algorithm: Congestion, path: &Path) -> Self {
        Self::with_window(algorithm, INITIAL_SEGMENTS * path.mss, path)
    }

    fn with_window(algorithm: Congestion, window: u32, path: &Path) -> Self {
        let by_window = |law| Control::Window(WindowControl::new(law, window));
        let by_rate = |law| Control::Rate(RateControl::new(law, window, path));
        let control = match algorithm {
            Congestion::Cubic => by_window(window::Law::Cubic(Default::default())),
            Congestion::NewReno => by_window(window::Law::NewReno),
            Congestion::Dctcp => by_window(window::Law::Dctcp(Default::default())),
            Congestion::DctcpRate => by_rate(rate::Law::Dctcp(Default::default(), Duration::ZERO, false)),
            Congestion::Timely => by_rate(rate::Law::Timely(Default::default())),
        };
        Self { algorithm, control, before: None }
    }

    pub(crate) fn algorithm(&self) -> Congestion {
        self.algorithm
    }

    /// Carries on with another algorithm. A flow that has met congestion does not get a new slow
    /// start, or a program could escape every cut by changing back and forth.
    pub(crate) fn change_to(&mut self, algorithm: Congestion, path: &Path) {
        let (window, is_starting) = match &self.control {
            Control::Window(control) => (control.window(path), control.is_starting()),
            Control::Rate(control) => (control.per_round_trip(path), control.is_starting()),
        };
        *self = Self::with_window(algorithm, window, path);
        match &mut self.control {
            _ if is_starting => {}
            Control::Window(control) => control.end_slow_start(),
            Control::Rate(control) => control.end_slow_start(),
        }
    }

    pub(crate) fn handle_feedback(&mut self, feedback: &Feedback, path: &Path) {
        if let Some(before) = self.before.take_if(|_| feedback.undone) {
            self.control = *before;
        }
        if feedback.signal == Some(CongestionSignal::Loss) {
            self.remember();
        }
        match &mut self.control {
            Control::Window(control) => control.handle_feedback(feedback, path),
            Control::Rate(control) => control.handle_feedback(feedback, path),
        }
    }

    fn remember(&mut self) {
        match &mut self.before {
            Some(before) => (**before).clone_from(&self.control),
            None => self.before = Some(Box::new(self.control.clone())),
        }
    }

    /// The retransmission timer has run out, with this much in flight, for the first time in a row.
    pub(crate) fn handle_timeout(&mut self, in_flight: u32, path: &Path) {
        self.remember();
        match &mut self.control {
            Control::Window(control) => control.handle_timeout(in_flight, path),
            Control::Rate(control) => control.handle_timeout(path),
        }
    }

    /// The flow starts sending again after more than a retransmission timeout of silence.
    pub(crate) fn handle_restart(&mut self, path: &Path) {
        match &mut self.control {
            Control::Window(control) => control.handle_restart(path),
            Control::Rate(control) => control.handle_restart(path),
        }
    }

    pub(crate) fn limit(&self, path: &Path) -> SendLimit {
        match &self.control {
            Control::Window(control) => SendLimit { window: control.window(path), rate: None },
            Control::Rate(control) => control.limit(path),
        }
    }

    /// When the control interval ends, if there is one.
    pub(crate) fn next_step(&self, path: &Path) -> Option<Instant> {
        match &self.control {
            Control::Window(_) => None,
            Control::Rate(control) => Some(control.next_step(path)),
        }
    }
}

/// A figure in bytes, or in bytes a second, without its fraction.
#[expect(clippy::cast_possible_truncation, reason = "the cast saturates")]
fn whole(figure: f64) -> u64 {
    figure as u64
}

/// A window that a stream can fill, and that lets a segment through.
fn bounded(window: f64, path: &Path) -> u32 {
    u32::try_from(whole(window)).unwrap_or(u32::MAX).min(MAX_BACKLOG).max(path.mss)
}
