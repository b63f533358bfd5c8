//! The server's workers on two real CPUs, with requests that come from a schedule.
//!
//! A load generator would need a CPU of its own. So the workers take the requests that are due
//! where they would poll for events, and a request is timed from when it was due.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{hint, io, thread};

use anyhow::Result;
use serde_json::{Value, json};
use tasio::server::scheduler::{Scheduler, Task};
use tasio::server::worker_pool::{Work, WorkerPool};
use tasio_client::lock;

use super::workload::{CONNECTIONS, Request, ServiceTime, Sharing, arrivals, percentile};
use crate::cpus::{CPUS, run_on};
use crate::statistics::Spread;
use crate::tcp::results::cell;
use crate::tcp::wait;

const WORKERS: usize = 2;
const LOAD: f64 = 0.7;
const MEAN: Duration = Duration::from_micros(25);

/// A connection's requests that have arrived.
type Pending = Mutex<VecDeque<Request>>;

struct Schedule {
    requests: Vec<Request>,
    began: Instant,
    /// How many have arrived.
    arrived: Mutex<usize>,
    connections: OnceLock<Vec<Arc<Task<Pending>>>>,
    is_roused: AtomicBool,
    /// In microseconds.
    latencies: Mutex<Vec<f64>>,
    /// Passed when the last is answered.
    end: Barrier,
}

impl Schedule {
    fn due(&self, request: &Request) -> Instant {
        self.began + MEAN.mul_f64(request.due)
    }
}

impl Work for Schedule {
    type Value = Pending;

    fn poll(&self, scheduler: &Scheduler<Pending>, may_wait: bool) -> io::Result<()> {
        let new_task = |_| scheduler.task(Pending::default());
        let connections = self.connections.get_or_init(|| (0..CONNECTIONS).map(new_task).collect());
        let mut arrived = lock(&self.arrived);
        let next = self.requests.get(*arrived).map(|request| self.due(request));
        while may_wait && next.is_none_or(|due| Instant::now() < due) && !self.is_roused.swap(false, SeqCst) {
            hint::spin_loop();
        }
        let now = Instant::now();
        for request in self.requests[*arrived..].iter().take_while(|request| self.due(request) <= now) {
            lock(&connections[request.connection].value).push_back(*request);
            scheduler.wake(&connections[request.connection]);
            *arrived += 1;
        }
        Ok(())
    }

    fn wake(&self) {
        self.is_roused.store(true, SeqCst);
    }

    fn run(&self, pending: &Pending) -> bool {
        let Some(request) = lock(pending).pop_front() else { return false };
        let done = Instant::now() + MEAN.mul_f64(request.work);
        while Instant::now() < done {
            hint::spin_loop();
        }
        let mut latencies = lock(&self.latencies);
        latencies.push(self.due(&request).elapsed().as_secs_f64() * 1e6);
        if latencies.len() == self.requests.len() {
            self.end.wait();
        }
        !lock(pending).is_empty()
    }
}

/// The median and the 99th percentile, in microseconds.
fn measure(sharing: Sharing, requests: &[Request]) -> [f64; 2] {
    let shares = sharing.divide(WORKERS, requests);
    // The threads have this long to start.
    let began = Instant::now() + Duration::from_millis(20);
    let mut pools = Vec::new();
    for (workers, requests) in shares.into_iter().filter(|(_, requests)| !requests.is_empty()) {
        let (arrived, connections, is_roused) = Default::default();
        let latencies = Mutex::new(Vec::with_capacity(requests.len()));
        let end = Barrier::new(2);
        let schedule = Schedule { requests, began, arrived, connections, is_roused, latencies, end };
        pools.push((workers, WorkerPool::new(schedule, workers)));
    }
    thread::scope(|scope| {
        let workers =
            pools.iter().flat_map(|(workers, pool)| (0..*workers).map(move |worker| (pool, worker)));
        for ((pool, worker), &cpu) in workers.zip(CPUS.iter().cycle()) {
            scope.spawn(move || {
                run_on(&[cpu])
                    .unwrap_or_else(|error| eprintln!("cannot keep a worker to CPU {cpu}: {error}"));
                pool.serve(worker)
            });
        }
        for (_, pool) in &pools {
            pool.work.end.wait();
            pool.stop();
        }
    });
    let mut all = Vec::from_iter(pools.iter().flat_map(|(_, pool)| lock(&pool.work.latencies).clone()));
    [50, 99].map(|percent| percentile(&mut all, percent))
}

/// Prints a table, and gives its figures. The two ways of sharing have the same requests in a trial.
pub(super) fn run(title: &str, length: Duration, rounds: u8) -> Result<Value> {
    println!("### {title}\n\n| Service times | Figure, µs | Partitioned | Stealing | Ratio |");
    println!("|---|---|---|---|---|");
    let count = 1 + usize::try_from(length.as_nanos() / MEAN.as_nanos())?;
    let mut rows = Vec::new();
    // A worker that loses its CPU for a few milliseconds sets the 99th percentile of a whole trial. So
    // trials are short and many, except where a single request takes longer than that.
    for (times, trials) in [(ServiceTime::Bimodal1, 10), (ServiceTime::Bimodal2, 1)] {
        let mut samples = Vec::new();
        for seed in 0..usize::from(rounds) * trials {
            let endless = arrivals(times, LOAD * WORKERS as f64, seed as u64);
            let requests = Vec::from_iter(endless.take(count.div_ceil(trials)));
            samples.push(Sharing::BOTH.map(|sharing| measure(sharing, &requests)));
            wait::check()?;
        }
        for (index, figure) in ["p50", "p99"].into_iter().enumerate() {
            let [partitioned, stealing] =
                [0, 1].map(|way| Spread::of(samples.iter().map(|trial| trial[way][index])));
            let ratios = samples.iter().map(|[partitioned, stealing]| stealing[index] / partitioned[index]);
            let ratio = Spread::of(ratios);
            let cells = [cell(partitioned, ""), cell(stealing, ""), cell(ratio, "×")];
            println!("| {times:?} | {figure} | {} |", cells.join(" | "));
            rows.push(json!({
                "service_times": times, "figure": format!("latency_{figure}_us"),
                "partitioned": partitioned, "stealing": stealing, "ratio": ratio,
            }));
        }
    }
    println!();
    Ok(rows.into())
}
