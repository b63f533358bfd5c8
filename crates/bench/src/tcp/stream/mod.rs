//! The Atlas paper's experiment: `tasio stream` against nginx, on chunks of video from a disk.

mod catalogue;
mod servers;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use self::catalogue::{ChunkFiles, page_cache};
use self::servers::{Carrier, HttpServer};
use super::rpc::Generators;
use super::testbed::{Path, Role, Side, Testbed};
use super::worker::{CHUNK, Interface, Job, REQUESTS, Task, Viewing};
use super::{Settings, chosen, memory, wait};
use crate::statistics::{median, ratio_cell};

const MIB: f64 = 1_048_576.0;
const GIB: f64 = 1024.0 * MIB;

/// The cached case goes round this many chunks, which is more than any processor's cache holds.
const CACHED_CHUNKS: usize = 2048;

#[derive(Args)]
#[command(mut_arg("seconds", |seconds| seconds.default_value("3")))]
pub(crate) struct Options {
    /// Which to run [default: all].
    #[arg(value_name = "EXPERIMENT")]
    experiments: Vec<Experiment>,
    /// Which servers to compare; ratios are to the first that is run [default: all].
    #[arg(long = "server", value_name = "SERVER", value_delimiter = ',')]
    servers: Vec<HttpServer>,
    /// How clients reach tasio with its service, each in a row of its own [default: all].
    #[arg(long = "path", value_name = "PATH", value_delimiter = ',')]
    carriers: Vec<Carrier>,
    /// A directory on the disk to measure, where the catalogue is made and then removed.
    #[arg(long, value_name = "DIR", default_value = "target")]
    disk: PathBuf,
    /// How many chunks of 300 KB the catalogue has.
    #[arg(long, default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(1..))]
    chunks: u32,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Experiment {
    /// Bytes a second and a CPU-second, with 1,000 connections
    Https,
    /// The same, without TLS
    Http,
    /// What serving 10 GiB adds to the page cache
    Cache,
    /// The memory that 4,000 slow Linux clients take
    Slow,
}

struct Bench {
    options: Options,
    catalogue: ChunkFiles,
}

pub(crate) fn run(mut options: Options) -> Result<()> {
    wait::catch_interruptions()?;
    options.settings.prepare()?;
    let bench = Bench { catalogue: ChunkFiles::new(&options.disk, options.chunks as usize)?, options };
    chosen(&bench.options.experiments).into_iter().try_for_each(|experiment| match experiment {
        Experiment::Https | Experiment::Http => bench.compare(experiment == Experiment::Https),
        Experiment::Cache => bench.page_cache(),
        Experiment::Slow => bench.slow_clients(),
    })
}

impl Bench {
    fn viewing(&self, viewers: usize, tls: bool) -> Viewing {
        let viewers = if self.options.settings.tiny { 20 } else { viewers };
        Viewing { viewers, chunks: self.catalogue.chunks, tls, slow: false, on_kernel: true }
    }

    /// Starts a server, and viewers that have each had one chunk.
    fn start(&self, testbed: &mut Testbed<'_>, server: HttpServer, viewing: Viewing) -> Result<Generators> {
        let address = testbed.address(Side::Server)?;
        tasio_rig::certify(&testbed.file(""), &[&address.tcp()?.ip().to_string()])?;
        let mut command = server.command(testbed, self.catalogue.root(), address.tcp()?, viewing.tls)?;
        testbed.start_server(&mut command, &address)?;
        let job = Job::client(Interface::Sockets, vec![address], Task::Viewers(viewing));
        let mut viewers = Generators::start(testbed, &[&job])?;
        viewers.open_connections(testbed).map(|()| viewers)
    }

    /// Bytes a second, bytes for each second of the server's CPU time, and how much of a CPU the client took.
    fn measure(&self, server: HttpServer, carrier: Carrier, tls: bool) -> Result<[f64; 3]> {
        let mut viewing = self.viewing(1000, tls);
        let length = self.options.settings.seconds;
        viewing.on_kernel = carrier != Carrier::Link;
        if server == HttpServer::NginxCached {
            viewing.chunks = viewing.chunks.min(CACHED_CHUNKS);
        }
        self.catalogue.cache_only(if server == HttpServer::NginxCached { viewing.chunks } else { 0 })?;
        let mut testbed = Testbed::new(&self.options.settings, carrier.path(), server.stack(), true)?;
        let mut viewers = self.start(&mut testbed, server, viewing)?;
        let (tally, [before, after]) = viewers.load(&testbed, length)?;
        viewers.finish(&mut testbed)?;
        testbed.check_accelerated()?;
        let went_round =
            tally.figures.iter().any(|(name, count)| name == REQUESTS && *count > viewing.chunks as f64);
        ensure!(
            !went_round || server != HttpServer::NginxCold || self.options.settings.tiny,
            "nginx came to chunks that it had cached: give more --chunks, or fewer --seconds"
        );
        let [server, client] = [Side::Server, Side::Client].map(|side| after.on(side, &before));
        let (bytes, seconds) = (tally.received as f64, length.as_secs_f64());
        Ok([bytes / seconds, bytes / server, client / seconds])
    }

    fn compare(&self, tls: bool) -> Result<()> {
        let rows_of = |server| {
            let carriers =
                if server == HttpServer::Tasio { chosen(&self.options.carriers) } else { vec![Carrier::Xdp] };
            carriers.into_iter().map(move |carrier| (server, carrier))
        };
        let rows = Vec::from_iter(chosen(&self.options.servers).into_iter().flat_map(rows_of));
        let round = |_| rows.iter().map(|&(server, carrier)| self.measure(server, carrier, tls)).collect();
        let rounds: Vec<Vec<_>> = (0..self.options.settings.rounds).map(round).collect::<Result<_>>()?;
        let scheme = if tls { "HTTPS" } else { "HTTP" };
        println!("| {scheme} | MB/s | Ratio | MB for each CPU-second | Ratio | Client's CPU |");
        println!("|---|---|---|---|---|---|");
        for (index, &(server, carrier)) in rows.iter().enumerate() {
            let middle = |figure: usize| median(rounds.iter().map(|round| round[index][figure]));
            let [rate, efficiency] = [0, 1].map(|figure| {
                let ratios = rounds.iter().map(|round| round[index][figure] / round[0][figure]);
                format!("{:.0} | {}", middle(figure) / 1e6, ratio_cell(ratios))
            });
            println!("| {} | {rate} | {efficiency} | {:.0}% |", server.title(carrier), middle(2) * 100.0);
        }
        println!();
        Ok(())
    }

    fn page_cache(&self) -> Result<()> {
        let wanted = if self.options.settings.tiny { CHUNK as f64 } else { 10.0 * GIB };
        let mut served = 0.0;
        let mut growth = 0.0;
        while served < wanted {
            // Each turn starts by evicting the catalogue, which must not hide what the last one added.
            self.catalogue.cache_only(0)?;
            let before = page_cache()?;
            let [rate, ..] = self.measure(HttpServer::Tasio, Carrier::Link, true)?;
            served += (rate * self.options.settings.seconds.as_secs_f64()).round();
            growth += (page_cache()? - before).max(0.0);
        }
        let share = growth / served * 100.0;
        let [served, growth] = [served / GIB, growth / MIB];
        println!("Serving {served:.1} GiB grew the page cache by {growth:.1} MiB, or {share:.3}%.\n");
        Ok(())
    }

    fn slow_clients(&self) -> Result<()> {
        let viewing = Viewing { slow: true, ..self.viewing(4000, true) };
        let mut testbed = Testbed::new(&self.options.settings, Path::Xdp, HttpServer::Tasio.stack(), true)?;
        // A larger buffer would take in a whole chunk, and the server would never wait.
        testbed.set(Side::Client, "ipv4/tcp_rmem", "4096 131072 131072")?;
        let mut viewers = self.start(&mut testbed, HttpServer::Tasio, viewing)?;
        let length = Duration::from_secs(if self.options.settings.tiny { 1 } else { 16 });
        let mut most = 0.0f64;
        let tally = viewers.load_while(&testbed, length, || {
            most = most.max(memory::bytes_held(&testbed, |role| role != Role::Client)?.values().sum());
            Ok(())
        })?;
        viewers.finish(&mut testbed)?;
        testbed.check_accelerated()?;
        let clients = tally.served;
        let most = most / MIB;
        println!("With {clients} slow clients, the server and the service held at most {most:.0} MiB.\n");
        Ok(())
    }
}
