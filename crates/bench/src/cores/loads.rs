//! The IX paper's three loads (2.6), with their four minutes shortened.

use std::f64::consts::TAU;
use std::time::Duration;

use tasio_sim::Random;

/// How often the noise is drawn anew in one run, and how large a part of the peak it can be.
const DRAWS: f64 = 48.0;
const NOISE: f64 = 0.04;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LoadShape {
    Slope,
    Step,
    Sine,
}

impl LoadShape {
    pub(super) const ALL: [Self; 3] = [Self::Slope, Self::Step, Self::Sine];

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Slope => "Slope",
            Self::Step => "Step",
            Self::Sine => "Sine with noise",
        }
    }

    /// The load as a fraction of its peak, when the fraction `at` of its time has passed.
    pub(super) fn level(self, at: f64) -> f64 {
        let level = match self {
            Self::Slope => 1.0 - (2.0 * at - 1.0).abs(),
            // Up by quarters, and then the whole way at once, in both directions.
            Self::Step => {
                let mut levels = (1..).zip([0.0, 0.25, 0.5, 0.75, 1.0, 0.0, 1.0]);
                levels.find(|&(end, _)| at * 8.0 < f64::from(end)).map_or(0.0, |(_, level)| level)
            }
            Self::Sine => {
                let noise = 2.0 * Random((at * DRAWS).floor().to_bits()).fraction() - 1.0;
                (1.0 - (2.0 * TAU * at).cos()) / 2.0 + NOISE * noise
            }
        };
        level.clamp(0.0, 1.0)
    }
}

/// How things stood at one time.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) time: Duration,
    /// Segments a second since the last sample: those that were due, and those that were received.
    pub(super) offered: f64,
    pub(super) carried: f64,
    pub(super) cores: u8,
}

/// A load's samples.
pub(super) struct Trace {
    pub(super) load: LoadShape,
    pub(super) samples: Vec<Sample>,
    pub(super) migrations: u64,
}

impl Trace {
    pub(super) fn new(load: LoadShape) -> Self {
        Self { load, samples: Vec::new(), migrations: 0 }
    }

    /// Adds a sample, from the segments that have been due and received since the last.
    pub(super) fn note(&mut self, time: Duration, [offered, carried]: [f64; 2], cores: u8) {
        let seconds = (time - self.samples.last().map_or(Duration::ZERO, |last| last.time)).as_secs_f64();
        self.samples.push(Sample { time, offered: offered / seconds, carried: carried / seconds, cores });
    }

    pub(super) fn row(&self) -> String {
        let sum = |figure: fn(&Sample) -> f64| self.samples.iter().map(figure).sum::<f64>();
        let steps = self.samples.windows(2).map(|pair| pair[1].cores.cmp(&pair[0].cores));
        let mut directions: Vec<_> = steps.filter(|step| step.is_ne()).collect();
        directions.dedup();
        format!(
            "| {} | {:.0}% | {:.1} | {} | {} | {} |",
            self.load.title(),
            100.0 * sum(|sample| sample.carried) / sum(|sample| sample.offered),
            sum(|sample| sample.cores.into()) / self.samples.len() as f64,
            self.samples.iter().map(|sample| sample.cores).max().unwrap_or(0),
            directions.len().saturating_sub(1),
            self.migrations,
        )
    }
}
