//! The TAS paper's experiments and some real programs, each against the kernel in the same run.
//!
//! [`experiments`] lists the points. For each round of each, a fresh [`testbed`] is built, and
//! [`rpc`], [`memory`] or [`programs`] measures on it. [`results`] and [`plot`] write it all down.

pub(crate) mod cpu_time;
mod experiments;
mod isolation;
mod memory;
pub(crate) mod plot;
pub(crate) mod programs;
pub(crate) mod results;
pub(crate) mod rpc;
pub(crate) mod servers;
pub(crate) mod stack;
pub(crate) mod stream;
pub(crate) mod testbed;
pub(crate) mod wait;
pub(crate) mod worker;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tasio_rig::Namespace;
use tempfile::TempDir;

use self::experiments::{Case, Experiment, Work};
use self::results::{Figures, Point, Results, Sample};
use self::testbed::{Path, Stack, Testbed};
use self::worker::{Load, Pace};
use crate::statistics::median;

#[derive(Args)]
pub(crate) struct Options {
    /// Which experiments to run [default: all].
    #[arg(value_name = "EXPERIMENT")]
    experiments: Vec<Experiment>,
    /// Which paths to measure [default: all that an experiment has, but for memif].
    #[arg(long = "path", value_name = "PATH", value_delimiter = ',')]
    paths: Vec<Path>,
    /// Measures only the points whose label begins like this, such as `64000` or `echo, 50`.
    #[arg(long, value_name = "LABEL", default_value = "", hide_default_value = true)]
    point: String,
    /// Where to write results.json, and an SVG plot of each experiment.
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

pub(crate) fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number from 0.01 to 600")
}

/// What all measurements of a run have in common.
#[derive(Args)]
pub(crate) struct Settings {
    /// For how long each point is measured in each round; some take a multiple of it.
    #[arg(long, default_value = "0.3", value_parser = parse_seconds)]
    pub(crate) seconds: Duration,
    /// How many turns each point has.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    pub(crate) rounds: u8,
    /// The tasio command, with its libraries beside it [default: beside this program].
    #[arg(long, value_name = "PATH", default_value_os_t = usual_tasio(), hide_default_value = true)]
    tasio: PathBuf,
    /// Runs with a few connections and bytes, and only the ends of each sweep, to test this program.
    #[arg(long, hide = true)]
    tiny: bool,
}

pub(crate) fn usual_tasio() -> PathBuf {
    std::env::current_exe().unwrap_or_default().with_file_name("tasio")
}

impl Settings {
    /// Finds the command, and allows the testbeds' processes all the descriptors that they can have.
    pub(crate) fn prepare(&mut self) -> Result<()> {
        let tasio = self.tasio.display();
        let missing = || format!("cannot find {tasio} (run `cargo build --release`, or give --tasio)");
        self.tasio = self.tasio.canonicalize().with_context(missing)?;
        let limit = getrlimit(Resource::Nofile).maximum;
        Ok(setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit })?)
    }
}

pub(crate) fn run(mut options: Options) -> Result<()> {
    wait::catch_interruptions()?;
    options.settings.prepare()?;
    let settings = &options.settings;
    let plan = plan(&options)?;
    let mut results = Results::new(settings.seconds, settings.rounds, options.out.clone())?;
    let runs_of = |case: &Case| u64::from(case.rounds(settings.rounds)) * case.stacks().len() as u64;
    let runs = plan.iter().flat_map(|(_, cases)| cases).map(runs_of).sum();
    let mut runner = PointRunner { settings, progress: progress_bar(runs)?, peaks: Vec::new() };
    for (experiment, cases) in plan {
        let mut points =
            cases.iter().map(|case| runner.point(experiment, case)).collect::<Result<Vec<_>>>()?;
        if experiment == Experiment::Connections {
            results::add_shares_of_peak(&mut points);
        }
        let (title, shown) = (title_of(experiment), experiment.shown());
        runner.progress.suspend(|| results::print_table(&title, shown, &points));
        plot::draw(&title, shown, &points, &options.out.join(format!("{}.svg", name_of(experiment))))?;
        results.save(name_of(experiment), points)?;
    }
    runner.progress.finish_and_clear();
    results.finish()
}

fn progress_bar(runs: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{elapsed:>4} [{bar:24}] {pos}/{len} {wide_msg}")?;
    Ok(ProgressBar::new(runs).with_style(style.progress_chars("=> ")))
}

/// As it is typed on the command line.
pub(crate) fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Its line in the command's help.
pub(crate) fn title_of(value: impl ValueEnum) -> String {
    value.to_possible_value().and_then(|value| Some(value.get_help()?.to_string())).unwrap_or_default()
}

pub(crate) fn chosen<T: ValueEnum + PartialEq>(named: &[T]) -> Vec<T> {
    T::value_variants().iter().filter(|value| named.is_empty() || named.contains(value)).cloned().collect()
}

/// A folder in the directory that `--disk` names.
fn folder_on_disk(disk: &std::path::Path, what: &str) -> Result<TempDir> {
    let made = disk.canonicalize().and_then(|disk| TempDir::with_prefix_in(format!("tasio-{what}-"), disk));
    made.with_context(|| format!("cannot make the {what} in {} (see --disk)", disk.display()))
}

fn plan(options: &Options) -> Result<Vec<(Experiment, Vec<Case>)>> {
    let mut paths = chosen(&options.paths);
    paths.retain(|path| *path != Path::Memif || options.paths.contains(path));
    if Namespace::new()?.is_none() {
        for path in paths.extract_if(.., |path| !path.is_on_one_host()) {
            eprintln!("skipping the path `{}`: its network namespaces need root", name_of(path));
        }
        eprintln!("without root, the kernel's figures are for this host's loopback and congestion control");
    }
    let cases = |experiment: Experiment| {
        let cases = paths.iter().flat_map(|&path| experiment.cases(path, options.settings.tiny));
        (experiment, Vec::from_iter(cases.filter(|case| case.label.starts_with(&options.point))))
    };
    let plan: Vec<_> =
        chosen(&options.experiments).into_iter().map(cases).filter(|(_, cases)| !cases.is_empty()).collect();
    ensure!(!plan.is_empty(), "none of these experiments has such a point on these paths");
    Ok(plan)
}

/// Measures each setup in each round. One that fails is left out, and the run goes on. Only an interruption ends it.
pub(crate) fn take_turns<T: Copy>(
    setups: &[T],
    rounds: u8,
    progress: &ProgressBar,
    describe: impl Fn(T) -> String,
    mut measure: impl FnMut(T) -> Result<Figures>,
) -> Result<Vec<(T, Sample)>> {
    let mut samples = Vec::from_iter(setups.iter().map(|&setup| (setup, Ok(Vec::new()))));
    for _ in 0..rounds {
        for (setup, sample) in &mut samples {
            progress.set_message(describe(*setup));
            if let Ok(rounds) = sample {
                let outcome = measure(*setup);
                wait::check()?;
                if let Err(error) = outcome.map(|figures| rounds.push(figures)) {
                    progress.suspend(|| eprintln!("{}: {error:#}", describe(*setup)));
                    *sample = Err(format!("{error:#}"));
                }
            }
            progress.inc(1);
        }
    }
    Ok(samples)
}

struct PointRunner<'a> {
    settings: &'a Settings,
    progress: ProgressBar,
    /// The kernel's peak rates, as far as they have been needed.
    peaks: Vec<(Path, Load, f64)>,
}

impl PointRunner<'_> {
    fn point(&mut self, experiment: Experiment, case: &Case) -> Result<Point> {
        let label = format!("{}, {}, {}", name_of(experiment), name_of(case.path), case.label);
        let describe = |stack: Stack| format!("{label}, {}", stack.title());
        let rounds = case.rounds(self.settings.rounds);
        let samples = take_turns(&case.stacks(), rounds, &self.progress.clone(), describe, |stack| {
            self.measure(case.path, stack, case.work)
        })?;
        Ok(Point::new(case.path, &case.label, samples))
    }

    fn measure(&mut self, path: Path, stack: Stack, work: Work) -> Result<Figures> {
        if let Work::Paced(load, share) = work {
            let offered = share * self.kernel_peak(path, load).context("finding the kernel's peak")?;
            let paced = Load { pace: Pace::Open(offered), ..load };
            let mut figures = self.measure(path, stack, Work::Rpc(paced))?;
            figures.insert("offered_per_second".into(), offered);
            return Ok(figures);
        }
        let pinned = !matches!(work, Work::Rpc(Load { crowd: Some(_), .. }));
        let mut testbed = Testbed::new(self.settings, path, stack, pinned)?;
        testbed.take_over = work.take_over();
        let figures = match work {
            Work::Rpc(load) | Work::Paced(load, _) => {
                let generators = rpc::start(&mut testbed, load)?;
                rpc::measure(&mut testbed, generators, load)
            }
            Work::Memory(load) => memory::measure(&mut testbed, load),
            Work::Icecast { listeners } => programs::icecast(&mut testbed, listeners),
            Work::Redis { clients, keep_alive } => programs::redis(&mut testbed, clients, keep_alive),
            Work::Iperf => programs::iperf(&mut testbed),
        }?;
        testbed.check_accelerated()?;
        Ok(figures)
    }

    fn kernel_peak(&mut self, path: Path, load: Load) -> Result<f64> {
        if let Some(&(.., peak)) = self.peaks.iter().find(|known| (known.0, known.1) == (path, load)) {
            return Ok(peak);
        }
        let rounds = 0..self.settings.rounds;
        let rate = |_| Ok(self.measure(path, Stack::Kernel, Work::Rpc(load))?[results::REQUEST_RATE]);
        let peak = median(rounds.map(rate).collect::<Result<Vec<_>>>()?);
        self.peaks.push((path, load, peak));
        Ok(peak)
    }
}
