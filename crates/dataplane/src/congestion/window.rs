//! The controls that set a window. They share slow start with byte counting (RFC 5681, RFC 3465),
//! and differ in how far they cut and how they grow back.

use tasio_fastpath::{CongestionSignal, Feedback};
use tasio_queues::MAX_BACKLOG;

use super::cubic::{self, Cubic};
use super::dctcp::MarkedShare;
use super::{INITIAL_SEGMENTS, Path, bounded};

#[derive(Clone)]
pub(super) enum Law {
    NewReno,
    Cubic(Cubic),
    Dctcp(MarkedShare),
}

/// Sizes are bytes.
#[derive(Clone)]
pub(super) struct WindowControl {
    law: Law,
    window: f64,
    threshold: f64,
}

impl WindowControl {
    pub(super) fn new(law: Law, window: u32) -> Self {
        Self { law, window: window.into(), threshold: f64::INFINITY }
    }

    pub(super) fn window(&self, path: &Path) -> u32 {
        bounded(self.window, path)
    }

    pub(super) fn is_starting(&self) -> bool {
        self.threshold.is_infinite()
    }

    pub(super) fn end_slow_start(&mut self) {
        self.threshold = self.window;
    }

    pub(super) fn handle_feedback(&mut self, feedback: &Feedback, path: &Path) {
        if let Law::Dctcp(share) = &mut self.law {
            share.count(feedback);
            share.settle_after(self.window);
        }
        if let Some(signal) = feedback.signal {
            self.lower_threshold(signal, feedback.in_flight, path);
            self.window = self.threshold.min(self.window);
            return;
        }
        // An ACK for a great deal that the peer already held must not release a burst of that size.
        let acknowledged = f64::from(feedback.limited).min(self.window);
        let starting = acknowledged.min(self.threshold - self.window).max(0.0);
        self.window += starting;
        let avoiding = acknowledged - starting;
        if avoiding > 0.0 {
            self.window += match &mut self.law {
                Law::Cubic(cubic) => cubic.growth(self.window, avoiding, path),
                Law::NewReno | Law::Dctcp(_) => f64::from(path.mss) * avoiding / self.window,
            };
        }
        self.window = self.window.min(MAX_BACKLOG.into());
    }

    /// A window that was not being used is no measure of the path, so it counts for at most twice
    /// what is in flight. Less would punish a flow for the ACKs that came with the signal.
    fn lower_threshold(&mut self, signal: CongestionSignal, in_flight: u32, path: &Path) {
        let used = self.window.min(f64::from(in_flight.max(INITIAL_SEGMENTS * path.mss / 2)) * 2.0);
        let kept = match (&mut self.law, signal) {
            (Law::Cubic(cubic), _) => {
                cubic.handle_congestion(used);
                cubic::KEPT
            }
            (Law::Dctcp(share), CongestionSignal::Mark) => share.kept(),
            (Law::NewReno | Law::Dctcp(_), _) => 0.5,
        };
        self.threshold = (used * kept).max((2 * path.mss).into());
    }

    pub(super) fn handle_timeout(&mut self, in_flight: u32, path: &Path) {
        // RFC 5681, 3.1: the threshold is lowered once for one segment.
        if self.window(path) == path.mss {
            return;
        }
        self.lower_threshold(CongestionSignal::Loss, in_flight, path);
        self.window = path.mss.into();
        // RFC 9438, 4.8.
        if let Law::Cubic(cubic) = &mut self.law {
            *cubic = Cubic::default();
        }
    }

    /// RFC 5681, 4.1, with the threshold keeping some memory of the window (RFC 7661, 4.4.3).
    pub(super) fn handle_restart(&mut self, path: &Path) {
        self.threshold = self.threshold.max(self.window * 0.75);
        self.window = self.window.min((INITIAL_SEGMENTS * path.mss).into());
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tasio_fastpath::Instant;

    use super::*;

    struct Flow(WindowControl, Path);

    impl Flow {
        fn new(law: Law, window: u32, rtt: Duration) -> Self {
            let path = Path { now: Instant(0), mss: 1000, least_rtt: rtt, smoothed_rtt: rtt, interval: rtt };
            Self(WindowControl::new(law, window), path)
        }

        /// Acknowledges a window, and gives the next in segments.
        fn round(&mut self, marked_percent: u32, signal: Option<CongestionSignal>) -> u32 {
            let window = self.0.window(&self.1);
            let marked = window / 100 * marked_percent;
            self.1.now = self.1.now + self.1.smoothed_rtt;
            let acked = Feedback { delivered: window, limited: window, ..Feedback::default() };
            self.0.handle_feedback(&Feedback { marked, signal, in_flight: window, ..acked }, &self.1);
            self.0.window(&self.1) / 1000
        }

        fn rounds(&mut self, count: u32) -> u32 {
            (0..count).fold(0, |_, _| self.round(0, None))
        }
    }

    const RTT: Duration = Duration::from_millis(100);

    #[test]
    fn new_reno_doubles_until_congestion_and_then_grows_by_a_segment() {
        let mut flow = Flow::new(Law::NewReno, 10_000, RTT);
        let signals = [None, None, Some(CongestionSignal::Mark), None, None];
        assert_eq!(signals.map(|signal| flow.round(0, signal)), [20, 40, 20, 21, 22]);
    }

    #[test]
    fn a_timeout_starts_again_from_one_segment() {
        let mut flow = Flow::new(Law::NewReno, 16_000, RTT);
        flow.0.handle_timeout(16_000, &flow.1);
        assert_eq!([(); 4].map(|()| flow.round(0, None)), [2, 4, 8, 9]);
    }

    #[test]
    fn cubic_returns_to_its_old_window_in_the_time_that_the_rfc_gives() {
        let mut flow = Flow::new(Law::Cubic(Cubic::default()), 1_000_000, RTT);
        assert_eq!(flow.round(0, Some(CongestionSignal::Loss)), 700);
        // K is the cube root of 300 / 0.4, or 9.1 s, and the curve is symmetric about it.
        let windows = [45, 46, 45, 46].map(|count| flow.rounds(count));
        for (window, expected) in windows.into_iter().zip([962, 1000, 1036, 1300]) {
            assert!(window.abs_diff(expected) <= 10, "{windows:?}");
        }
    }

    #[test]
    fn cubic_keeps_up_with_reno_on_a_short_path() {
        let mut flow = Flow::new(Law::Cubic(Cubic::default()), 100_000, Duration::from_micros(100));
        flow.round(0, Some(CongestionSignal::Loss));
        assert_eq!([flow.rounds(40), flow.rounds(17), flow.rounds(20)], [91, 100, 120]);
    }

    #[test]
    fn dctcp_cuts_by_half_the_share_of_marks_and_by_half_for_a_loss() {
        let mut flow = Flow::new(Law::Dctcp(MarkedShare::default()), 100_000, RTT);
        flow.0.end_slow_start();
        let before = (0..200).fold(0, |_, _| flow.round(20, None));
        let after = flow.round(20, Some(CongestionSignal::Mark));
        assert_eq!([before, after, flow.round(0, Some(CongestionSignal::Loss))], [300, 269, 134]);
    }
}
