//! What was measured, as JSON and as Markdown.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::testbed::{Path, Stack};
use crate::cpus::CPUS;
use crate::statistics::Spread;

pub(crate) const REQUEST_RATE: &str = "requests_per_second";
pub(super) const BIT_RATE: &str = "gigabits_per_second";
pub(super) const BYTES_HELD: &str = "bytes";

/// What one round gave, by name.
pub(crate) type Figures = BTreeMap<String, f64>;

/// A figure's name in the JSON, and its title.
pub(crate) type Shown = (&'static str, &'static str);

pub(crate) const RATE: Shown = (REQUEST_RATE, "requests/s");
pub(crate) const CPU: Shown = ("cpu_us_per_request", "CPU µs/request");

/// One stack's figures in each round so far, or why it failed.
pub(crate) type Sample = Result<Vec<Figures>, String>;

type Spreads = BTreeMap<String, Spread>;

#[derive(Serialize)]
pub(crate) struct Results {
    processor: String,
    cpus: usize,
    linux: String,
    seconds: f64,
    rounds: u8,
    experiments: BTreeMap<String, Vec<Point>>,
    #[serde(skip)]
    out: PathBuf,
}

impl Results {
    /// Makes the directory `out`, in which they are saved.
    pub(crate) fn new(window: Duration, rounds: u8, out: PathBuf) -> Result<Self> {
        if cfg!(debug_assertions) {
            eprintln!("this is a debug build, so its figures mean little: use `cargo build --release`");
        }
        fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;
        let read = |file| fs::read_to_string(file).unwrap_or_default();
        let model = |line: &str| Some(line.strip_prefix("model name")?.split_once(": ")?.1.to_owned());
        Ok(Self {
            processor: read("/proc/cpuinfo").lines().find_map(model).unwrap_or_default(),
            cpus: CPUS.len(),
            linux: read("/proc/sys/kernel/osrelease").trim().into(),
            seconds: window.as_secs_f64(),
            rounds,
            experiments: BTreeMap::new(),
            out,
        })
    }

    /// Adds an experiment's points, and writes the JSON again.
    pub(crate) fn save(&mut self, name: String, points: Vec<Point>) -> Result<()> {
        self.experiments.insert(name, points);
        Ok(fs::write(self.out.join("results.json"), serde_json::to_string_pretty(self)? + "\n")?)
    }

    /// Fails if any measurement did.
    pub(crate) fn finish(self) -> Result<()> {
        let failures: usize = self.experiments.values().flatten().map(|point| point.errors.len()).sum();
        ensure!(failures == 0, "{failures} measurements failed; the rest are in {}", self.out.display());
        Ok(())
    }
}

#[derive(Serialize)]
pub(crate) struct Point {
    pub(super) path: Path,
    pub(super) label: String,
    figures: BTreeMap<Stack, Spreads>,
    /// tasio's figure over the kernel's, in each round.
    ratios: Spreads,
    /// The same, over the figure on Unix sockets.
    pub(super) unix_ratios: Spreads,
    /// Why a stack has no figures.
    errors: BTreeMap<Stack, String>,
}

fn summarise(rounds: &[Figures]) -> Spreads {
    let spread = |name: &String| Spread::of(rounds.iter().filter_map(|round| round.get(name).copied()));
    let names = rounds.iter().take(1).flat_map(Figures::keys);
    names.filter_map(|name| Some((name.clone(), spread(name)?))).collect()
}

impl Point {
    pub(crate) fn new(path: Path, label: &str, samples: Vec<(Stack, Sample)>) -> Self {
        let rounds_of = |wanted| {
            samples.iter().filter(move |(stack, _)| *stack == wanted).flat_map(|(_, rounds)| rounds).flatten()
        };
        let divide = |(ours, base): (&Figures, &Figures)| {
            let ratio = |(name, value): (&String, &f64)| {
                Some((name.clone(), value / base.get(name).filter(|&&base| base > 0.0)?))
            };
            ours.iter().filter_map(ratio).collect()
        };
        let ratios_to =
            |base| summarise(&Vec::from_iter(rounds_of(Stack::Tasio).zip(rounds_of(base)).map(divide)));
        let [ratios, unix_ratios] = [Stack::Kernel, Stack::Unix].map(ratios_to);
        let (mut figures, mut errors) = (BTreeMap::new(), BTreeMap::new());
        for (stack, sample) in samples {
            match sample {
                Ok(rounds) => figures.extend([(stack, summarise(&rounds))]),
                Err(error) => errors.extend([(stack, error)]),
            }
        }
        Self { path, label: label.into(), figures, ratios, unix_ratios, errors }
    }

    pub(super) fn figure(&self, stack: Stack, name: &str) -> Option<Spread> {
        self.figures.get(&stack)?.get(name).copied()
    }

    /// Its row in a table, with the columns that [`print_head`] names.
    pub(super) fn row(&self, (name, title): Shown) -> String {
        let figure = |stack| match self.errors.get(&stack) {
            Some(_) => "failed".into(),
            None => cell(self.figure(stack, name), ""),
        };
        let figures = Stack::ALL.map(figure).join(" | ");
        let ratio = cell(self.ratios.get(name).copied(), "×");
        format!("| {} | {} | {title} | {figures} | {ratio} |", self.path.title(), self.label)
    }
}

/// Relates each rate to the best median of the same stack on the same path.
pub(super) fn add_shares_of_peak(points: &mut [Point]) {
    for points in points.chunk_by_mut(|one, next| one.path == next.path) {
        for stack in Stack::ALL {
            let rates = points.iter().filter_map(|point| point.figure(stack, REQUEST_RATE));
            let peak = rates.map(|rate| rate.median).fold(0.0, f64::max);
            for figures in points.iter_mut().filter_map(|point| point.figures.get_mut(&stack)) {
                let Spread { median, least, most } = figures[REQUEST_RATE];
                let share = Spread { median: median / peak, least: least / peak, most: most / peak };
                figures.insert("share_of_peak".into(), share);
            }
        }
    }
}

/// To three figures, which is more than the noise allows.
pub(crate) fn rounded(value: f64) -> String {
    let (value, suffix) = match value {
        999_500.0.. => (value / 1e6, "M"),
        9995.0.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}{suffix}")
}

pub(crate) fn cell(spread: Option<Spread>, unit: &str) -> String {
    let Some(Spread { median, least, most }) = spread else { return "–".into() };
    let range =
        if least == most { String::new() } else { format!(" ({}–{})", rounded(least), rounded(most)) };
    format!("{}{unit}{range}", rounded(median))
}

/// Begins a table whose last columns are these ratios.
pub(super) fn print_head(heading: &str, ratios: &[&str]) {
    let columns = [&["Path", "Work", "Figure"], &Stack::ALL.map(Stack::title), ratios].concat();
    println!("### {heading}\n\n| {} |\n{}|", columns.join(" | "), "|---".repeat(columns.len()));
}

pub(crate) fn print_table(heading: &str, shown: &[Shown], points: &[Point]) {
    print_head(heading, &["Ratio"]);
    for &figure in shown {
        for point in points {
            println!("{}", point.row(figure));
        }
    }
    println!();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn point(path: Path, kernel: &[f64], tasio: Result<&[f64], &str>) -> Point {
        let rounds = |rates: &[f64]| rates.iter().map(|&rate| [(REQUEST_RATE.into(), rate)].into()).collect();
        let samples =
            vec![(Stack::Kernel, Ok(rounds(kernel))), (Stack::Tasio, tasio.map(rounds).map_err(Into::into))];
        Point::new(path, "", samples)
    }

    #[test]
    fn a_ratio_is_taken_within_each_round() {
        let point = point(Path::Link, &[1.0, 2.0, 10.0], Ok(&[8.0, 6.0, 20.0]));
        assert_eq!(point.ratios[REQUEST_RATE], Spread { median: 3.0, least: 2.0, most: 8.0 });
    }

    #[test]
    fn a_failure_gives_no_figure_and_no_ratio() {
        let point = point(Path::Link, &[1.0], Err("no"));
        assert!(point.figure(Stack::Tasio, REQUEST_RATE).is_none() && point.ratios.is_empty());
        assert_eq!(point.errors[&Stack::Tasio], "no");
    }

    #[test]
    fn each_stack_on_each_path_has_its_own_peak() {
        let rates = [(Path::Spliced, 99.0), (Path::Link, 10.0), (Path::Link, 8.0)];
        let mut points = rates.map(|(path, rate)| point(path, &[500.0], Ok(&[rate])));
        add_shares_of_peak(&mut points);
        let shares = points.map(|point| point.figure(Stack::Tasio, "share_of_peak").unwrap().median);
        assert_eq!(shares, [1.0, 1.0, 0.8]);
    }
}
