//! The `tasio` crate's experiments.
//!
//! [`echo`] sets each of the crate's interfaces against the kernel, with the [`servers`] here and the
//! testbed and load generator of [`crate::tcp`]. [`stealing`] and [`simulation`] measure the server's
//! scheduler, with no network.

mod echo;
pub(crate) mod servers;
mod simulation;
mod stealing;
mod workload;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use tasio_rig::Namespace;

use self::servers::Contender;
use crate::tcp::results::{self, CPU, RATE, Results};
use crate::tcp::{Settings, chosen, name_of, plot, title_of, wait};

/// The length of a request, and of its reply.
const MESSAGE: usize = 64;

#[derive(Args)]
#[command(mut_arg("rounds", |rounds| rounds.default_value("5")))]
pub(crate) struct Options {
    /// Which experiments to run [default: all].
    #[arg(value_name = "EXPERIMENT")]
    experiments: Vec<Experiment>,
    /// Which servers to measure in `throughput` and `latency` [default: all].
    #[arg(long = "server", value_name = "SERVER", value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// Where to write the figures as JSON, and the SVG plots.
    #[arg(long, value_name = "DIR", default_value = "target/bench/embed")]
    out: PathBuf,
    #[command(flatten)]
    settings: Settings,
    /// One short round of each, which shows that all of it works and little more.
    #[arg(long, conflicts_with_all = ["seconds", "rounds"])]
    quick: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Experiment {
    /// 64-byte echo on 256 connections
    Throughput,
    /// 64-byte echo on one connection
    Latency,
    /// Latency with two real workers at 70% load, and a mean service time of 25 µs
    Stealing,
    /// Simulated: the highest load of 16 workers with a 99th percentile within ten mean service times
    Simulation,
}

pub(crate) fn run(mut options: Options) -> Result<()> {
    let settings = &mut options.settings;
    if options.quick {
        settings.seconds = Duration::from_millis(100);
        settings.rounds = 1;
    }
    wait::catch_interruptions()?;
    let mut results = Results::new(settings.seconds, settings.rounds, options.out.clone())?;
    for experiment in chosen(&options.experiments) {
        let (name, title) = (name_of(experiment), title_of(experiment));
        let save = |figures| fs::write(options.out.join(format!("{name}.json")), format!("{figures:#}\n"));
        let (connections, shown) = match experiment {
            Experiment::Throughput => (256, [RATE, CPU]),
            Experiment::Latency => (1, [(echo::ROUND_TRIP, "mean round trip, µs"), CPU]),
            Experiment::Stealing => {
                // A 99th percentile needs the samples.
                save(stealing::run(&title, 3 * settings.seconds, settings.rounds)?)?;
                continue;
            }
            Experiment::Simulation => {
                save(simulation::run(&title, if options.quick { 20_000 } else { 2_000_000 }))?;
                continue;
            }
        };
        if Namespace::new()?.is_none() {
            ensure!(options.experiments.is_empty(), "`{name}` needs root, for its network namespaces");
            eprintln!("skipping `{name}`: its network namespaces need root");
            continue;
        }
        settings.prepare()?;
        let points = echo::measure(settings, &chosen(&options.contenders), connections)?;
        results::print_table(&title, &shown, &points);
        plot::draw(&title, &shown, &points, &options.out.join(format!("{name}.svg")))?;
        results.save(name, points)?;
    }
    results.finish()
}
