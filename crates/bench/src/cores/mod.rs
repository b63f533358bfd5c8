//! `tasio-bench cores`: whether the number of cores follows the load, and what a background job gets back.

mod consolidation;
mod loads;
mod peer;
mod plot;
mod real;
mod simulated;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use self::loads::{Load, Run};
use self::real::Rig;
use crate::cpus::CPUS;

/// How many times in a run the service is looked at.
const SAMPLES: u32 = 160;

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
    /// One of the programs that the experiments start.
    #[arg(long, hide = true)]
    be: Option<Program>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Experiment {
    /// The slope, step and noisy sine loads, on two real threads.
    Real,
    /// The same on sixteen simulated cores.
    Simulated,
    /// A background job under the consolidation policy.
    Consolidation,
}

#[derive(Clone, Copy, ValueEnum)]
enum Program {
    Reader,
    Job,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    match options.be {
        Some(Program::Reader) => return real::read_for_ever(),
        Some(Program::Job) => return consolidation::work_for_ever(),
        None => crate::tcp::patience::catch_interruptions()?,
    }
    std::fs::create_dir_all(&options.out)
        .with_context(|| format!("cannot make {}", options.out.display()))?;
    let (tasio, length) = (std::env::current_exe()?.with_file_name("tasio"), options.seconds);
    let is_wanted = |one: &&Experiment| options.experiments.is_empty() || options.experiments.contains(one);
    for experiment in Experiment::value_variants().iter().filter(is_wanted) {
        match experiment {
            Experiment::Real => follow_on_threads(&tasio, options)?,
            Experiment::Simulated => {
                let title =
                    format!("Simulated: {} cores, at {:?} a frame", simulated::CORES, simulated::COST);
                let runs = Load::ALL.map(|load| simulated::run(load, length));
                report(&title, &runs, simulated::CORES, &options.out.join("cores-simulated.svg"))?;
            }
            Experiment::Consolidation => {
                let rate = capacity(&tasio, 1, length)? / 2.0;
                println!("\n### A background job, under a load of half of one core's capacity\n");
                consolidation::run(&tasio, rate, length / 10)?;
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

fn capacity(tasio: &Path, cores: usize, length: Duration) -> Result<f64> {
    Rig::new(tasio, &cores_key(cores)?)?.capacity(length / 10)
}

fn follow_on_threads(tasio: &Path, options: &Options) -> Result<()> {
    let [one, two] = [capacity(tasio, 1, options.seconds)?, capacity(tasio, 2, options.seconds)?];
    let follow = |load| Rig::new(tasio, &cores_key(2)?)?.follow(load, one, options.seconds);
    let runs = Load::ALL.into_iter().map(follow).collect::<Result<Vec<_>>>()?;
    report(
        "Real threads: 2 cores, up to one core's capacity",
        &runs,
        2,
        &options.out.join("cores-real.svg"),
    )?;
    println!(
        "\nAt most, one core took {:.1} million segments a second, and two {:.2} times that.",
        one / 1e6,
        two / one
    );
    Ok(())
}

fn report(title: &str, runs: &[Run], cores: u8, file: &Path) -> Result<()> {
    println!("\n### {title}\n\n{}\n{}|", Run::COLUMNS, "|---".repeat(6));
    runs.iter().for_each(|run| println!("{}", run.row()));
    plot::draw(title, runs, cores, file)
}
