//! The server's scheduler on virtual time, with more workers than the machine has CPUs.
//!
//! Its queues and its choice of victim are the real code. Finding and taking a task cost nothing.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use serde_json::{Value, json};
use tasio::server::scheduler::Scheduler;

use super::workload::{CONNECTIONS, Request, ServiceTime, Sharing, arrivals, percentile};

const WORKERS: usize = 16;

/// The most that the 99th percentile may be, in mean service times.
const OBJECTIVE: f64 = 10.0;

/// Each request's time from its arrival to its reply.
fn latencies(workers: usize, requests: &[Request]) -> Vec<f64> {
    let scheduler = Scheduler::new(workers);
    let connections = Vec::from_iter((0..CONNECTIONS).map(|_| scheduler.task(RefCell::new(VecDeque::new()))));
    let mut idle = VecDeque::from_iter(0..workers);
    let mut in_hand = vec![None; workers];
    // When each busy worker will finish. The bits of positive floats are in the order of their values.
    let mut endings = BinaryHeap::<Reverse<(u64, usize)>>::new();
    let mut requests = requests.iter().peekable();
    let mut latencies = Vec::new();
    loop {
        let is_first =
            |next: &&Request| endings.peek().is_none_or(|Reverse((end, _))| next.due.to_bits() < *end);
        let now = if let Some(request) = requests.next_if(is_first) {
            connections[request.connection].value.borrow_mut().push_back(request);
            scheduler.wake(&connections[request.connection]);
            request.due
        } else if let Some(Reverse((end, worker))) = endings.pop() {
            if let Some((task, has_more)) = in_hand[worker].take() {
                scheduler.finish(task, has_more);
            }
            idle.push_front(worker);
            f64::from_bits(end)
        } else {
            return latencies;
        };
        while let Some(&worker) = idle.front()
            && let Some(task) = scheduler.take(worker)
        {
            idle.pop_front();
            let request = task.value.borrow_mut().pop_front().expect("a ready connection has a request");
            latencies.push(now + request.work - request.due);
            endings.push(Reverse(((now + request.work).to_bits(), worker)));
            let has_more = !task.value.borrow().is_empty();
            in_hand[worker] = Some((task, has_more));
        }
    }
}

fn tail(sharing: Sharing, times: ServiceTime, load: f64, count: usize, seed: u64) -> f64 {
    let requests = Vec::from_iter(arrivals(times, load * WORKERS as f64, seed).take(count));
    let shares = sharing.divide(WORKERS, &requests);
    let mut all = Vec::from_iter(shares.iter().flat_map(|(workers, requests)| latencies(*workers, requests)));
    assert_eq!(all.len(), count, "the scheduler left requests unanswered");
    percentile(&mut all, 99)
}

/// The highest load that meets the [`OBJECTIVE`], by bisection.
fn highest_load(sharing: Sharing, times: ServiceTime, count: usize) -> f64 {
    let halve = |(met, missed): (f64, f64), _| {
        let load = met.midpoint(missed);
        if tail(sharing, times, load, count, 0) <= OBJECTIVE { (load, missed) } else { (met, load) }
    };
    (0..10).fold((0.0, 1.0), halve).0
}

/// Prints a table, and returns its figures. Each trial has `count` requests.
pub(super) fn run(title: &str, count: usize) -> Value {
    println!("### {title}\n\n| Service times | Partitioned | Stealing |\n|---|---|---|");
    let rows = [ServiceTime::Exponential, ServiceTime::Bimodal1].map(|times| {
        let [partitioned, stealing] = Sharing::BOTH.map(|sharing| highest_load(sharing, times, count));
        println!("| {times:?} | {:.1}% | {:.1}% |", 100.0 * partitioned, 100.0 * stealing);
        json!({ "service_times": times, "partitioned": partitioned, "stealing": stealing })
    });
    println!();
    rows.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stealing_meets_the_objective_at_85_percent_load() {
        for seed in 0..3 {
            let tail = tail(Sharing::Stealing, ServiceTime::Exponential, 0.85, 200_000, seed);
            assert!(tail <= OBJECTIVE, "seed {seed}: {tail}");
        }
    }

    /// In an M/M/1 queue the 99th percentile is ln(100) / (1 - load).
    #[test]
    fn partitioned_queues_agree_with_theory() {
        let tail = tail(Sharing::Partitioned, ServiceTime::Exponential, 0.5, 400_000, 0);
        assert!((tail / (100f64.ln() / 0.5) - 1.0).abs() < 0.05, "{tail}");
    }
}
