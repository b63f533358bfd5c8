//! The TAS paper's experiments on loss (5.2) and congestion control (5.5), at 10 Gbit/s with a round
//! trip of 100 µs.

use std::time::Duration;

use tasio_queues::Congestion;

use crate::{Cable, Random, Traffic};

/// Each link's bits a second.
pub const RATE: f64 = 10e9;

/// A full frame.
pub const FRAME: usize = 1514;

/// DCTCP's marking threshold at this rate, in frames.
pub const MARK_AT: usize = 65;

/// The paper's incast has four senders.
const SENDERS: u8 = 4;

/// How often a queue's length is noted.
const SAMPLING: Duration = Duration::from_micros(20);

fn marking_switch() -> Cable {
    Cable { rate: Some(RATE), queue: 2 << 20, mark_at: MARK_AT * FRAME, ..Cable::default() }
}

/// Starts flows that never end, a little apart, and lets them settle.
fn saturate(traffic: &mut Traffic, flows: u32, time: Duration) {
    traffic.send_buffer = Some(if flows > 100 { 64 << 10 } else { 256 << 10 });
    for _ in 0..flows {
        traffic.start(usize::MAX);
        traffic.run(time / 4 / flows);
    }
    traffic.run(time / 4);
}

fn bytes_read(traffic: &Traffic) -> Vec<f64> {
    traffic.transfers.iter().map(|transfer| transfer.read as f64).collect()
}

/// What long flows did in a span of time.
#[derive(Debug)]
pub struct Steady {
    /// Bits a second that the receiver read.
    pub goodput: f64,
    /// Jain's index of the flows' shares: 1 if they were equal.
    pub fairness: f64,
    /// The mean length of the switch's queue, in frames.
    pub queue: f64,
    /// How many frames found it full.
    pub overflows: u64,
}

fn observe(traffic: &mut Traffic, time: Duration) -> Steady {
    let (before, refused, mut queue) = (bytes_read(traffic), traffic.network.refused, Queue::default());
    queue.follow(traffic, time);
    let shares: Vec<f64> =
        bytes_read(traffic).iter().zip(before).map(|(after, before)| after - before).collect();
    let (sum, squares) = (shares.iter().sum::<f64>(), shares.iter().map(|share| share * share).sum::<f64>());
    Steady {
        goodput: sum * 8.0 / time.as_secs_f64(),
        fairness: sum * sum / (shares.len() as f64 * squares),
        queue: queue.mean(),
        overflows: traffic.network.refused - refused,
    }
}

/// The length of the receiver's queue, over time.
#[derive(Default)]
struct Queue {
    byte_seconds: f64,
    seconds: f64,
}

impl Queue {
    fn follow(&mut self, traffic: &mut Traffic, mut time: Duration) {
        while !time.is_zero() {
            let step = time.min(SAMPLING);
            traffic.run(step);
            self.byte_seconds += traffic.network.queued(0) * step.as_secs_f64();
            self.seconds += step.as_secs_f64();
            time -= step;
        }
    }

    fn mean(&self) -> f64 {
        self.byte_seconds / self.seconds / FRAME as f64
    }
}

/// A hundred flows on one link, which loses this percentage of their data segments after carrying them.
pub fn loss(congestion: Congestion, percent: f64, time: Duration, seed: u64) -> Steady {
    let cable = Cable { data_lost: percent, ..marking_switch() };
    let mut traffic = Traffic::new(1, cable, seed, |config| config.congestion = congestion);
    saturate(&mut traffic, 100, time);
    observe(&mut traffic, time)
}

/// Flows from four senders to one receiver.
pub fn incast(congestion: Congestion, flows: u32, time: Duration, seed: u64) -> Steady {
    // The jitter of real links keeps senders from locking step. It is too small to reorder.
    let cable = Cable { late: 100.0, lateness: Duration::from_nanos(50), ..marking_switch() };
    let mut traffic = Traffic::new(SENDERS, cable, seed, |config| config.congestion = congestion);
    saturate(&mut traffic, flows, time);
    observe(&mut traffic, time)
}

/// What became of flows that came and went.
#[derive(Debug)]
pub struct Completion {
    /// The mean time from `connect` to the last byte.
    pub mean: Duration,
    /// The mean length of the switch's queue, in frames.
    pub queue: f64,
}

/// The flows' sizes have a Pareto distribution of this shape and mean, in bytes.
const SHAPE: f64 = 1.5;
const MEAN_SIZE: f64 = 300e3;

/// The share of the link that they ask for.
const LOAD: f64 = 0.75;

/// Flows that arrive at random, for `time`, from four senders.
pub fn completion(
    congestion: Congestion,
    interval: Option<Duration>,
    time: Duration,
    seed: u64,
) -> Completion {
    let mut traffic = Traffic::new(SENDERS, marking_switch(), seed, |config| {
        (config.congestion, config.control_interval) = (congestion, interval);
    });
    let (mut random, mut queue, end) = (Random(!seed), Queue::default(), traffic.network.now() + time);
    while traffic.network.now() < end {
        #[expect(clippy::cast_possible_truncation, reason = "a size needs no fraction")]
        traffic.start((MEAN_SIZE * (SHAPE - 1.0) / SHAPE * random.fraction().powf(-1.0 / SHAPE)) as usize);
        let gap = -random.fraction().ln() * MEAN_SIZE * 8.0 / (LOAD * RATE);
        queue.follow(&mut traffic, Duration::from_secs_f64(gap));
    }
    while traffic.transfers.iter().any(|transfer| transfer.took.is_none()) {
        traffic.run(time);
    }
    let total: Duration = traffic.transfers.iter().filter_map(|transfer| transfer.took).sum();
    Completion { mean: total.div_f64(traffic.transfers.len() as f64), queue: queue.mean() }
}
