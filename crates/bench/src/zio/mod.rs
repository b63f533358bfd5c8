//! zIO's experiments: the paper's echo server, and real programs with and without the library.

mod echo;
mod icecast;
mod mongo;
mod redis;
mod server;

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, Subcommand};

use self::server::ServerProcess;
use crate::noise::noise;
use crate::statistics::median;

#[derive(Args)]
pub(crate) struct Options {
    #[command(subcommand)]
    experiment: Experiment,
    /// For how many slices of 50 ms each server is loaded in a round.
    #[arg(long, global = true, default_value_t = 25, value_parser = clap::value_parser!(u16).range(1..))]
    slices: u16,
    /// How often the servers are started afresh. A process's layout in memory changes its speed by up to a tenth.
    #[arg(long, global = true, default_value_t = 6, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The sizes, in KiB, at which Redis, Python and Node are measured.
    #[arg(long, global = true, value_delimiter = ',', default_value = "64,256,1024,4096", value_parser = clap::value_parser!(u16).range(1..))]
    sizes: Vec<u16>,
    /// Splices the connections, both with zIO and without. Otherwise they are the kernel's.
    #[arg(long, global = true)]
    spliced: bool,
}

#[derive(Subcommand)]
enum Experiment {
    /// The echo server at 512 KiB, by copies per message.
    Copies,
    /// The echo server with 5 copies, by message size.
    Size,
    /// The echo server at 512 KiB with 5 copies, by threads.
    Threads,
    /// The echo server at 1 MiB with 5 copies, by how much of each buffer it reads.
    Touched,
    /// Redis GET, by value size.
    RedisGet,
    /// Redis SET with an append-only file, by value size.
    RedisSet,
    /// Redis SET with a replica, by value size.
    RedisReplicate,
    /// Redis holding many 512 KiB values: its digest, its memory, and the pause that BGSAVE's fork takes.
    RedisSave {
        /// How many values.
        #[arg(long, default_value_t = 4096)]
        values: usize,
    },
    /// An echo server on Python's asyncio streams, by message size.
    Asyncio,
    /// An echo server on Node, by message size.
    Node,
    /// Icecast passing a live source on to 100 listeners.
    Icecast,
    /// MongoDB inserting documents of 1 MB.
    Mongo,
    #[command(hide = true)]
    EchoServer(echo::Workload),
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if !matches!(options.experiment, Experiment::EchoServer(_)) && !server::is_spliced() {
        server::isolate_network()?;
        if options.spliced {
            return server::run_again_spliced();
        }
    }
    match options.experiment {
        Experiment::Copies => echo::by_copies(options),
        Experiment::Size => echo::by_size(options),
        Experiment::Threads => echo::by_threads(options),
        Experiment::Touched => echo::by_fraction_touched(options),
        Experiment::RedisGet => options.by_size("GET/s", redis::get),
        Experiment::RedisSet => options.by_size("SET/s", redis::set),
        Experiment::RedisReplicate => options.by_size("SET/s", redis::replicate),
        Experiment::RedisSave { values } => redis::save(values),
        Experiment::Asyncio => options.by_size("MiB/s", echo::asyncio),
        Experiment::Node => options.by_size("MiB/s", echo::node),
        Experiment::Icecast => {
            print_heading("Listeners", "MiB/s", &[]);
            options.compare(&icecast::LISTENERS.to_string(), &icecast::live, None)
        }
        Experiment::Mongo => {
            print_heading("Document", "inserts/s", &[]);
            options.compare("1 MB", &mongo::insert, None)
        }
        Experiment::EchoServer(workload) => echo::serve(workload),
    }
}

/// A running server, and its clients.
struct Trial {
    /// Loads the server for about so long, and returns the rate that it reached.
    load: Box<dyn FnMut(Duration) -> Result<f64>>,
    server: ServerProcess,
    /// Whether the server exits by itself when its clients have gone.
    exits: bool,
}

/// Starts a server, with zIO or without.
type Start<'a> = &'a dyn Fn(bool) -> Result<Trial>;

/// What a server did in one slice.
struct Slice {
    rate: f64,
    /// The same work, for each second of the server's CPU time.
    per_cpu_second: f64,
}

impl Trial {
    fn run_slice(&mut self) -> Result<Slice> {
        const SLICE: Duration = Duration::from_millis(50);
        let used_before = self.server.cpu_time()?;
        let began = Instant::now();
        let rate = (self.load)(SLICE)?;
        let work = rate * began.elapsed().as_secs_f64();
        Ok(Slice { rate, per_cpu_second: work / (self.server.cpu_time()? - used_before) })
    }

    fn finish(self) -> Result<f64> {
        drop(self.load);
        if self.exits { self.server.wait() } else { self.server.terminate() }
    }
}

impl Options {
    /// Prints a row. The servers run side by side and take turns at short slices of load, so that
    /// whatever else the machine is doing slows them alike.
    fn compare(
        &self,
        label: &str,
        start: Start<'_>,
        control: Option<&dyn Fn() -> Result<Trial>>,
    ) -> Result<()> {
        let mut turns = Vec::<Vec<Slice>>::new();
        let mut elided_shares = Vec::new();
        for round in 0..self.rounds {
            // Each server is the first to start, and to have its turn, in half of the rounds.
            let with_zio = usize::from(round % 2);
            let trials =
                [0, 1].map(|place| start(place == with_zio)).into_iter().chain(control.map(|start| start()));
            let mut trials = trials.collect::<Result<Vec<_>>>()?;
            for _ in 0..self.slices {
                let mut turn = trials.iter_mut().map(Trial::run_slice).collect::<Result<Vec<_>>>()?;
                turn.swap(with_zio, 1);
                turns.push(turn);
            }
            elided_shares.push(trials.into_iter().map(Trial::finish).collect::<Result<Vec<_>>>()?[with_zio]);
        }
        let rate = |trial: usize| median(turns.iter().map(|turn| turn[trial].rate));
        let ratio = median(turns.iter().map(|turn| turn[1].rate / turn[0].rate));
        let cpu_ratio = median(turns.iter().map(|turn| turn[1].per_cpu_second / turn[0].per_cpu_second));
        let elided = 100.0 * median(elided_shares);
        print!(
            "| {label} | {:.0} | {:.0} | {ratio:.2}× | {cpu_ratio:.2}× | {elided:.0}% |",
            rate(0),
            rate(1)
        );
        if control.is_some() {
            print!(" {:.0} |", rate(2));
        }
        println!();
        Ok(())
    }

    fn by_size(&self, unit: &str, start: fn(usize, bool) -> Result<Trial>) -> Result<()> {
        print_heading("Size", unit, &[]);
        let mut sizes = self.sizes.iter().map(|&kibibytes| usize::from(kibibytes) << 10);
        sizes.try_for_each(|size| self.compare(&size_label(size), &|zio| start(size, zio), None))
    }
}

/// Starts a Markdown table.
fn print_heading(varied: &str, unit: &str, further: &[&str]) {
    let plain = format!("Without zIO, {unit}");
    let columns = [&[varied, &plain, "With zIO", "Ratio", "For each CPU second", "Elided"], further].concat();
    println!("| {} |\n{}|", columns.join(" | "), "|---".repeat(columns.len()));
}

fn size_label(size: usize) -> String {
    if !size.is_multiple_of(1 << 20) { format!("{} KiB", size >> 10) } else { format!("{} MiB", size >> 20) }
}
