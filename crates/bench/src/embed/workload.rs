//! The ZygOS paper's workloads: Poisson arrivals on many connections, with its service times.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Exp1;
use serde::Serialize;

/// As many as the paper's clients open.
pub(super) const CONNECTIONS: usize = 2752;

/// Each has a mean of one.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum ServiceTime {
    Exponential,
    /// One request in ten takes 5.5, and the rest 0.5.
    Bimodal1,
    /// One in a thousand takes 500.5, and the rest 0.5.
    Bimodal2,
}

/// Its times are in mean service times.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) due: f64,
    pub(super) work: f64,
    pub(super) connection: usize,
}

/// How workers share the connections.
#[derive(Clone, Copy)]
pub(super) enum Sharing {
    /// One scheduler has all the workers.
    Stealing,
    /// Each worker has a scheduler of its own, and a fixed share of the connections.
    Partitioned,
}

impl Sharing {
    pub(super) const BOTH: [Self; 2] = [Self::Partitioned, Self::Stealing];

    /// Each scheduler's number of workers, and its requests.
    pub(super) fn divide(self, workers: usize, requests: &[Request]) -> Vec<(usize, Vec<Request>)> {
        let share =
            |worker| requests.iter().copied().filter(|one| one.connection % workers == worker).collect();
        match self {
            Self::Stealing => vec![(workers, requests.to_vec())],
            Self::Partitioned => (0..workers).map(|worker| (1, share(worker))).collect(),
        }
    }
}

/// Requests that keep `busy` workers occupied on average, in order of arrival and without end.
pub(super) fn arrivals(times: ServiceTime, busy: f64, seed: u64) -> impl Iterator<Item = Request> {
    let mut random = SmallRng::seed_from_u64(seed);
    let mut due = 0.0;
    std::iter::repeat_with(move || {
        due += random.sample::<f64, _>(Exp1) / busy;
        let work = match times {
            ServiceTime::Exponential => random.sample(Exp1),
            ServiceTime::Bimodal1 if random.random_bool(0.1) => 5.5,
            ServiceTime::Bimodal2 if random.random_bool(0.001) => 500.5,
            ServiceTime::Bimodal1 | ServiceTime::Bimodal2 => 0.5,
        };
        Request { due, work, connection: random.random_range(0..CONNECTIONS) }
    })
}

pub(super) fn percentile(latencies: &mut [f64], percent: usize) -> f64 {
    *latencies.select_nth_unstable_by(latencies.len() * percent / 100, f64::total_cmp).1
}
