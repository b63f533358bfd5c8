//! `tasio-sim`: runs the experiments, and prints their tables.

use std::time::Duration;

use clap::{Parser, ValueEnum};
use tasio_queues::Congestion;
use tasio_sim::experiments::{Completion, Steady, completion, incast, loss};

/// Simulates the TAS paper's experiments on the real protocol code, at 10 Gbit/s with a 100 µs round trip.
#[derive(Parser)]
#[command(name = "tasio-sim")]
struct Arguments {
    /// Which to run [default: all]
    experiments: Vec<Experiment>,
    /// The simulated time for each figure
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(10..=60_000))]
    milliseconds: u64,
    /// The same seed gives the same figures
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Experiment {
    /// Goodput of 100 flows against the rate of loss
    Loss,
    /// Fairness and queue length against the number of flows
    Incast,
    /// Flow completion time against the control interval
    Interval,
}

fn heading(columns: &[&str]) {
    println!("\n| {} |\n{}|", columns.join(" | "), "|---".repeat(columns.len()));
}

fn sweep_loss(time: Duration, seed: u64) {
    heading(&["Algorithm", "Gbit/s with no loss", "0.1%", "0.5%", "1%", "2%", "5%"]);
    for congestion in Congestion::ALL {
        let goodput = |percent| loss(congestion, percent, time, seed).goodput;
        let lossless = goodput(0.0);
        let costs = [0.1, 0.5, 1.0, 2.0, 5.0]
            .map(|percent| format!("{:.1}%", 100.0 * (1.0 - goodput(percent) / lossless)));
        println!("| `{}` | {:.2} | {} |", congestion.name(), lossless / 1e9, costs.join(" | "));
    }
}

fn sweep_incast(time: Duration, seed: u64) {
    heading(&["Algorithm", "Flows", "Gbit/s", "Jain's index", "Mean queue, frames", "Frames dropped"]);
    for congestion in [Congestion::Dctcp, Congestion::DctcpRate, Congestion::Timely, Congestion::Cubic] {
        for flows in [8, 64, 200, 1000] {
            let Steady { goodput, fairness, queue, overflows } = incast(congestion, flows, time, seed);
            let (name, gigabits) = (congestion.name(), goodput / 1e9);
            println!("| `{name}` | {flows} | {gigabits:.2} | {fairness:.3} | {queue:.0} | {overflows} |");
        }
    }
}

fn sweep_interval(time: Duration, seed: u64) {
    heading(&["Algorithm", "Control interval", "Mean completion, ms", "Mean queue, frames"]);
    let intervals = [25, 50, 100, 200, 400, 800]
        .map(|micros| (Congestion::DctcpRate, Some(Duration::from_micros(micros))));
    let defaults = [(Congestion::Dctcp, None), (Congestion::DctcpRate, None)];
    for (congestion, interval) in defaults.into_iter().chain(intervals) {
        let Completion { mean, queue } = completion(congestion, interval, time, seed);
        let interval = interval.map_or("default".into(), |interval| format!("{} µs", interval.as_micros()));
        println!("| `{}` | {interval} | {:.2} | {queue:.0} |", congestion.name(), mean.as_secs_f64() * 1e3);
    }
}

fn main() {
    let Arguments { experiments, milliseconds, seed } = Arguments::parse();
    let is_chosen = |one: &&Experiment| experiments.is_empty() || experiments.contains(one);
    for experiment in Experiment::value_variants().iter().filter(is_chosen) {
        let sweep = match experiment {
            Experiment::Loss => sweep_loss,
            Experiment::Incast => sweep_incast,
            Experiment::Interval => sweep_interval,
        };
        sweep(Duration::from_millis(milliseconds), seed);
    }
}
