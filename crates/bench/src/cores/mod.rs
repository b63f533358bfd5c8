//! `tasio-bench cores`: whether the number of cores follows the load, and what a background job gets back.

pub(crate) mod consolidation;
pub(crate) mod generator;
mod loads;
mod peer;
mod plot;
pub(crate) mod real;
mod simulated;

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use tasio_sim::Hardware;
use tasio_sim::scaling::{FRAME_COST, throughput};

use self::loads::{LoadShape, Trace};
use self::real::ServiceUnderTest;
use crate::cpus::CPUS;

/// How many times in a run the service is looked at.
const SAMPLES: u32 = 160;

/// One core and two take turns this many times, and the median round is reported.
const ROUNDS: usize = 9;

#[derive(Args)]
pub(crate) struct Options {
    /// Which experiments to run [default: all].
    #[arg(value_name = "EXPERIMENT")]
    experiments: Vec<Experiment>,
    /// Where to write the SVG plots.
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
    /// How long each load lasts.
    #[arg(long, default_value = "20", value_parser = crate::tcp::parse_seconds)]
    seconds: Duration,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Experiment {
    /// The slope, step and noisy sine loads, on two real threads.
    Real,
    /// The same on sixteen simulated cores.
    Simulated,
    /// What two real threads and sixteen simulated cores carry, against one.
    Scaling,
    /// A background job under the consolidation policy.
    Consolidation,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    crate::tcp::wait::catch_interruptions()?;
    std::fs::create_dir_all(&options.out)
        .with_context(|| format!("cannot make {}", options.out.display()))?;
    let length = options.seconds;
    for experiment in crate::tcp::chosen(&options.experiments) {
        match experiment {
            Experiment::Real => follow_on_threads(options)?,
            Experiment::Simulated => {
                let title = format!("Simulated: {} cores, at {:?} a frame", simulated::CORES, FRAME_COST);
                let runs = LoadShape::ALL.map(|load| simulated::run(load, length));
                report(&title, &runs, simulated::CORES, &options.out.join("cores-simulated.svg"))?;
            }
            Experiment::Scaling => compare_with_one(length)?,
            Experiment::Consolidation => {
                let rate = capacity(1, length)? / 2.0;
                println!("\n### A background job, under a load of half of one core's capacity\n");
                consolidation::run(rate, length / 10)?;
            }
        }
    }
    Ok(())
}

/// The key that gives the service this many CPUs.
fn cores_key(cores: usize) -> Result<String> {
    ensure!(CPUS.len() >= 2, "this needs two CPUs");
    Ok(format!("cores = {:?}", &CPUS[..cores]))
}

fn capacity(cores: usize, length: Duration) -> Result<f64> {
    ServiceUnderTest::new(&cores_key(cores)?)?.capacity(length / 10)
}

fn follow_on_threads(options: &Options) -> Result<()> {
    let [one, two] = [capacity(1, options.seconds)?, capacity(2, options.seconds)?];
    let follow = |load| ServiceUnderTest::new(&cores_key(2)?)?.follow(load, one, options.seconds);
    let runs = LoadShape::ALL.into_iter().map(follow).collect::<Result<Vec<_>>>()?;
    let title = "Real threads: 2 cores, up to one core's capacity";
    report(title, &runs, 2, &options.out.join("cores-real.svg"))?;
    let [millions, gain] = [one / 1e6, two / one];
    println!(
        "\nAt most, one core took {millions:.1} million segments a second, and two {gain:.2} times that."
    );
    Ok(())
}

fn compare_with_one(length: Duration) -> Result<()> {
    println!("\n### Against one core\n\n| Service | One core | Several | Ratio |\n|---|---|---|---|");
    let measure = |cores| real::capacity_in_process(&cores_key(cores)?, length / 20);
    let mut rounds = (0..ROUNDS).map(|_| Ok([measure(1)?, measure(2)?])).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(|[one, two], [other_one, other_two]| (two / one).total_cmp(&(other_two / other_one)));
    let [one, two] = rounds[ROUNDS / 2].map(|rate| rate / 1e6);
    println!(
        "| 2 real threads on 2 queues, million segments a second | {one:.1} | {two:.1} | {:.2} |",
        two / one
    );
    let simulate = |cores, queues| throughput(cores, queues, Hardware::at(FRAME_COST)).requests / 1e3;
    let [one, all] = [simulate(NonZeroU8::MIN, 1), simulate(simulated::CORES.try_into()?, simulated::QUEUES)];
    let (cores, queues) = (simulated::CORES, simulated::QUEUES);
    println!(
        "| {cores} simulated cores on {queues} queues, thousand requests a second | {one:.1} | {all:.1} | {:.1} |",
        all / one
    );
    Ok(())
}

fn report(title: &str, runs: &[Trace], cores: u8, file: &Path) -> Result<()> {
    println!("\n### {title}\n\n| Load | Carried | Cores, mean | Most | Turns of direction | Migrations |");
    println!("|---|---|---|---|---|---|");
    for run in runs {
        println!("{}", run.row());
    }
    plot::draw(title, runs, cores, file)
}
