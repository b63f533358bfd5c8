//! The zIO paper's breakdown: large messages on the kernel, on tasio's TCP, with zIO, with both joined, and
//! with persistence.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use socket2::SockRef;

use super::cpu_time::CpuTime;
use super::programs::{redis_rate, run_client};
use super::results::Figures;
use super::testbed::{Path, Side, Stack, Testbed};
use super::{Settings, chosen, folder_on_disk, wait};
use crate::noise::noise;
use crate::statistics::{median, ratio_cell};

const VALUE: usize = 256 << 10;
const MESSAGE: usize = 64 << 10;
const LISTENERS: usize = 100;

const RATE: &str = "rate";
/// Redis's directory, within the testbed's.
const DATA: &str = "data";

#[derive(Args)]
#[command(mut_arg("seconds", |seconds| seconds.default_value("1")))]
pub(crate) struct Options {
    /// Which to run [default: all].
    #[arg(value_name = "EXPERIMENT")]
    experiments: Vec<Experiment>,
    /// A directory on the disk where synced-set keeps its append-only file for a while.
    #[arg(long, value_name = "DIR", default_value = "target")]
    disk: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Experiment {
    /// Redis SET of 256 KiB with an append-only file in memory
    Set,
    /// The same on a disk, with an fsync before each reply
    SyncedSet,
    /// Redis GET of 256 KiB
    Get,
    /// Messages of 64 KiB, each passed on to 100 listeners
    FanOut,
}

/// What the server runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layer {
    Kernel,
    Tcp,
    Zio,
    Joined,
    Persisting,
    PersistingOnKernel,
}

impl Layer {
    fn persists(self) -> bool {
        matches!(self, Self::Persisting | Self::PersistingOnKernel)
    }
}

const LAYERS: [(Layer, &str); 6] = [
    (Layer::Kernel, "Kernel"),
    (Layer::Tcp, "TCP alone"),
    (Layer::Zio, "With zIO"),
    (Layer::Joined, "Joined"),
    (Layer::Persisting, "Joined, persisting"),
    (Layer::PersistingOnKernel, "Kernel's TCP, persisting"),
];

pub(crate) fn run(mut options: Options) -> Result<()> {
    wait::catch_interruptions()?;
    options.settings.prepare()?;
    println!(
        "| Work | Server on | Per second | Times the kernel | Program's CPU, µs each | With both services' |"
    );
    println!("|---|---|---|---|---|---|");
    for experiment in chosen(&options.experiments) {
        let appends = matches!(experiment, Experiment::Set | Experiment::SyncedSet);
        let layers = Vec::from_iter(LAYERS.into_iter().filter(|(layer, _)| appends || !layer.persists()));
        let round = |_| layers.iter().map(|&(layer, _)| measure(&options, experiment, layer)).collect();
        let rounds: Vec<Vec<Figures>> = (0..options.settings.rounds).map(round).collect::<Result<_>>()?;
        for (index, (_, layer)) in layers.iter().enumerate() {
            let ratio = ratio_cell(rounds.iter().map(|round| round[index][RATE] / round[0][RATE]));
            let [rate, program, services] = [RATE, "server_cpu_us_per_message", "service_cpu_us_per_message"]
                .map(|figure| median(rounds.iter().map(|round| round[index][figure])));
            let work = super::name_of(experiment);
            println!("| {work} | {layer} | {rate:.0} | {ratio} | {program:.1} | {:.1} |", program + services);
        }
    }
    Ok(())
}

/// The client has tasio's TCP whenever the server does, and never zIO. A server persists in `data`.
fn command(testbed: &Testbed<'_>, side: Side, layer: Layer, program: impl AsRef<std::ffi::OsStr>) -> Command {
    match (side, layer) {
        (Side::Client, _) | (_, Layer::Kernel | Layer::Tcp) => {
            testbed.program_with(side, &["--no-zio"], program)
        }
        (_, Layer::Zio | Layer::Joined) => {
            let mut command = testbed.program_with(side, &[], program);
            command.envs((layer == Layer::Zio).then_some(("TASIO_ZIO_SOCKETS", "copy")));
            command
        }
        (_, Layer::Persisting) => testbed.program_with(side, &["--persist", DATA], program),
        (_, Layer::PersistingOnKernel) => {
            let mut command = testbed.command(side, &testbed.settings.tasio);
            command.args(["run", "--no-tcp", "--persist", DATA, "--"]).arg(program);
            command
        }
    }
}

fn measure(options: &Options, experiment: Experiment, layer: Layer) -> Result<Figures> {
    let Options { settings, disk, .. } = options;
    // This outlasts the server, which writes there.
    let on_disk = (experiment == Experiment::SyncedSet).then(|| folder_on_disk(disk, "data")).transpose()?;
    let stack =
        if matches!(layer, Layer::Kernel | Layer::PersistingOnKernel) { Stack::Kernel } else { Stack::Tasio };
    let mut testbed = Testbed::new(settings, Path::Link, stack, true)?;
    match &on_disk {
        Some(folder) => symlink(folder, testbed.file(DATA)),
        None => fs::create_dir(testbed.file(DATA)),
    }?;
    let figures = match experiment {
        Experiment::FanOut => fan_out(&mut testbed, layer),
        _ => redis(&mut testbed, layer, experiment),
    }?;
    let has_log = testbed.file(DATA).join(".tasio-log").exists();
    ensure!(has_log == layer.persists(), "the server logged no append: see docs/guide/persistence.md");
    testbed.check_accelerated().map(|()| figures)
}

fn figures(rate: f64, count: f64, [before, after]: [CpuTime; 2]) -> Figures {
    let mut figures = after.per(before, count, "message");
    figures.insert(RATE.into(), rate);
    figures
}

/// Eight clients, and one key. The first run sets it, the second warms up, and the third counts.
fn redis(testbed: &mut Testbed<'_>, layer: Layer, experiment: Experiment) -> Result<Figures> {
    /// The append-only file may be in memory, and takes this many values twice.
    const MAX_SETS: f64 = 2000.0;
    let is_set = experiment != Experiment::Get;
    let sync = if experiment == Experiment::SyncedSet { "always" } else { "everysec" };
    let address = testbed.address(Side::Server)?;
    let (ip, port) = (address.tcp()?.ip(), address.tcp()?.port());
    let log = if is_set { "yes" } else { "no" };
    let flags = format!(
        "--bind {ip} --port {port} --protected-mode no --dir {DATA} --appendonly {log} --appendfsync {sync} \
         --auto-aof-rewrite-percentage 0"
    );
    let mut server = command(testbed, Side::Server, layer, "redis-server");
    testbed.start_server(server.args(["--save", ""]).args(flags.split(' ')), &address)?;
    let test = if is_set { "set" } else { "get" };
    let window = testbed.settings.seconds;
    let mut load = |test: &str, requests: f64| -> Result<Figures> {
        let flags = format!("-h {ip} -p {port} --csv -c 8 -d {VALUE} -t {test} -n {requests}");
        let mut client = command(testbed, Side::Client, layer, "redis-benchmark");
        let (output, times) = run_client(testbed, client.args(flags.split(' ')), window)?;
        Ok(figures(redis_rate(&output)?, requests, times))
    };
    load("set", 8.0)?;
    let requests = (load(test, 200.0)?[RATE] * window.as_secs_f64()).max(50.0).round();
    load(test, if is_set { requests.min(MAX_SETS) } else { requests })
}

fn fan_out(testbed: &mut Testbed<'_>, layer: Layer) -> Result<Figures> {
    let address = testbed.address(Side::Server)?;
    let window = testbed.settings.seconds;
    let program = std::env::current_exe()?;
    let (place, seconds) = (address.tcp()?.to_string(), window.as_secs_f64().to_string());
    let mut server = command(testbed, Side::Server, layer, &program);
    testbed.start_server(server.args(["relay", &place]), &address)?;
    let mut client = command(testbed, Side::Client, layer, &program);
    let (output, times) = run_client(testbed, client.args(["audience", &place, &seconds]), window)?;
    let [count, seconds]: [f64; 2] = serde_json::from_str(&output)?;
    Ok(figures(count / seconds, count, times))
}

/// Passes what the first connection says to all the others, for one audience after another.
pub(crate) fn relay(address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    let mut message = vec![0; MESSAGE];
    loop {
        let mut streams = listener.incoming().take(1 + LISTENERS).collect::<io::Result<Vec<_>>>()?;
        streams.iter().try_for_each(|stream| stream.set_nodelay(true))?;
        while streams[0].read_exact(&mut message).is_ok() {
            streams[1..].iter_mut().try_for_each(|stream| stream.write_all(&message))?;
        }
    }
}

/// Keeps two messages in flight, and prints how many arrived and in how long. Most are dropped unread, so
/// that this program is not the limit.
pub(crate) fn audience(address: SocketAddr, seconds: f64) -> Result<()> {
    let mut streams = (0..=LISTENERS).map(|_| TcpStream::connect(address)).collect::<io::Result<Vec<_>>>()?;
    let (source, listeners) = streams.split_first_mut().context("there is no source")?;
    let messages = [0, 1, 2].map(|seed| noise(MESSAGE, seed));
    let mut room = vec![0; MESSAGE];
    source.set_nodelay(true).and_then(|()| source.write_all(&messages[0]))?;
    let length = Duration::from_secs_f64(seconds);
    let began = Instant::now();
    let mut sent = 1;
    let mut arrived = 0;
    while arrived / LISTENERS < sent {
        let expected = &messages[arrived / LISTENERS % messages.len()];
        if began.elapsed() < length {
            source.write_all(&messages[sent % messages.len()])?;
            sent += 1;
        }
        for listener in &mut *listeners {
            if arrived.is_multiple_of(61) {
                listener.read_exact(&mut room)?;
                ensure!(room == *expected, "a listener got the wrong bytes");
            } else {
                let flags = libc::MSG_TRUNC | libc::MSG_WAITALL;
                let dropped = SockRef::from(&*listener)
                    .recv_with_flags(&mut [std::mem::MaybeUninit::uninit(); MESSAGE], flags)?;
                ensure!(dropped == MESSAGE, "the relay closed a connection");
            }
            arrived += 1;
        }
    }
    println!("[{arrived}, {}]", began.elapsed().as_secs_f64());
    Ok(())
}
