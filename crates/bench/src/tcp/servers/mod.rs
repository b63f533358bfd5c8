//! Stock servers under tasio's default settings, run as a machine's services are.
//!
//! [`rows`] lists what is measured, and [`loads`] and [`postgres`] measure it with the programs that [`installed`] finds.

mod installed;
mod loads;
mod postgres;
mod rows;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use indicatif::ProgressBar;
use rustix::fs::Mode;
use tasio_rig::Namespace;

use self::loads::SEGMENTS;
use self::postgres::Database;
use self::rows::{Row, Work};
use super::results::{self, Figures, Point, Results};
use super::testbed::{Path, Role, Side, Stack, Testbed};
use super::{Settings, chosen, name_of, progress_bar, take_turns, title_of, wait};
use crate::cpus::CPUS;

/// The most segments that the kernel may send under tasio, as a share of those that it sends alone. It carries the
/// first few dozen requests of every connection.
const MAX_KERNEL_SHARE: f64 = 0.25;

#[derive(Args)]
#[command(mut_arg("seconds", |seconds| seconds.default_value("2")))]
#[command(mut_arg("rounds", |rounds| rounds.default_value("5")))]
pub(crate) struct Options {
    /// Which rows to measure [default: all].
    #[arg(value_name = "ROW")]
    rows: Vec<Row>,
    /// Where the server and its client run [default: all that a row has].
    #[arg(long, value_name = "PLACEMENT", value_delimiter = ',')]
    between: Vec<Placement>,
    /// Where to write results.json.
    #[arg(long, value_name = "DIR", default_value = "target/bench/servers")]
    out: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Placement {
    /// Two unprivileged users on one host
    Users,
    /// Two network namespaces on a bridge, with the service outside them
    Containers,
}

pub(crate) fn run(mut options: Options) -> Result<()> {
    let plan = plan(&options)?;
    ensure!(Namespace::new()?.is_some(), "`servers` needs root, for its users and network namespaces");
    wait::catch_interruptions()?;
    // Other users read the files that are written for them.
    rustix::process::umask(Mode::WGRP | Mode::WOTH);
    options.settings.prepare()?;
    let _copy = installed::share_tasio(&mut options.settings.tasio)?;
    let settings = &options.settings;
    let mut results = Results::new(settings.seconds, settings.rounds, options.out.clone())?;
    let setups: usize = plan.iter().map(|(row, paths)| row.stacks().len() * paths.len()).sum();
    let progress = progress_bar(setups as u64 * u64::from(settings.rounds))?;
    let mut bench = Bench { settings, progress: &progress, database: None };
    let ratios = ["Ratio to the kernel", "Ratio to Unix sockets"];
    progress.suspend(|| results::print_head("Real servers, with default settings", &ratios));
    for (row, paths) in plan {
        let points = paths.into_iter().map(|path| bench.point(row, path)).collect::<Result<Vec<_>>>()?;
        for point in &points {
            let to_unix = results::cell(point.unix_ratios.get(row.shown().0).copied(), "×");
            progress.suspend(|| println!("{} {to_unix} |", point.row(row.shown())));
        }
        results.save(name_of(row), points)?;
    }
    progress.finish_and_clear();
    results.finish()
}

/// The rows to measure, each with its paths. It fails if a program that one of them needs is missing.
fn plan(options: &Options) -> Result<Vec<(Row, Vec<Path>)>> {
    let mut plan = Vec::new();
    for row in chosen(&options.rows) {
        let paths =
            Vec::from_iter(chosen(&options.between).into_iter().filter_map(|placement| match placement {
                Placement::Users => Some(Path::Users),
                Placement::Containers => row.runs_in_containers().then_some(Path::Containers),
            }));
        if paths.is_empty() {
            continue;
        }
        for program in row.work().programs() {
            installed::find(program).with_context(|| format!("cannot measure `{}`", name_of(row)))?;
        }
        plan.push((row, paths));
    }
    ensure!(!plan.is_empty(), "these rows are measured only between users");
    Ok(plan)
}

struct Bench<'a> {
    settings: &'a Settings,
    progress: &'a ProgressBar,
    /// It is made for the first row that needs it.
    database: Option<Database<'a>>,
}

impl<'a> Bench<'a> {
    fn point(&mut self, row: Row, path: Path) -> Result<Point> {
        let describe = |stack: Stack| format!("{}, {}, {}", name_of(row), path.title(), stack.title());
        // The kernel has its turn first. If that fails, a request and its answer are taken to be a segment each.
        let mut segments_alone = 2.0;
        let samples = take_turns(row.stacks(), self.settings.rounds, self.progress, describe, |stack| {
            let figures = self.measure(row, path, stack)?;
            match stack {
                Stack::Kernel => segments_alone = figures[SEGMENTS],
                Stack::Tasio if row.must_be_accelerated() => check_share(figures[SEGMENTS] / segments_alone)?,
                Stack::Tasio | Stack::Unix => {}
            }
            Ok(figures)
        })?;
        Ok(Point::new(path, &title_of(row), samples))
    }

    fn measure(&mut self, row: Row, path: Path, stack: Stack) -> Result<Figures> {
        let testbed = &mut Testbed::new(self.settings, path, stack, false)?;
        if row.has_busy_neighbours() {
            for _ in CPUS.iter() {
                let mut shell = testbed.command(Side::Server, "sh");
                testbed.start(Side::Server, Role::Server, shell.args(["-c", "while true; do :; done"]))?;
            }
        }
        let clients = if self.settings.tiny { row.clients().min(4) } else { row.clients() };
        match row.work() {
            Work::Redis { value_size } => loads::redis(testbed, clients, value_size),
            Work::Postgres { rate } => self.database()?.measure(testbed, clients, rate),
            Work::Nginx { keep_alive } => loads::nginx(testbed, clients, keep_alive),
            Work::Memcached => loads::memcached(testbed, clients),
            Work::ProcessStarts => loads::process_starts(testbed),
        }
    }

    fn database(&mut self) -> Result<&Database<'a>> {
        let database = self.database.take().map_or_else(|| Database::new(self.settings), Ok)?;
        Ok(self.database.insert(database))
    }
}

fn check_share(kernel_share: f64) -> Result<()> {
    ensure!(
        kernel_share <= MAX_KERNEL_SHARE,
        "the kernel carried {:.0}% of the traffic that was meant for tasio; try more --seconds",
        100.0 * kernel_share.min(1.0)
    );
    Ok(())
}
