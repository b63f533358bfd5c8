//! Runs the papers' experiments, and prints each as a Markdown table.
//!
//! The microbenchmarks are in `benches/`; run them with `cargo bench -p tasio-bench`.

mod cores;
mod cpus;
mod embed;
mod noise;
mod statistics;
mod tcp;
mod zio;

use std::net::SocketAddr;
use std::process::ExitCode;

use clap::Parser;

/// tasio's experiments. Build the whole workspace with `--release` first.
#[derive(Parser)]
#[command(name = "tasio-bench")]
enum Command {
    /// Copy elision, on the kernel's sockets. Needs the privilege to use userfaultfd.
    Zio(zio::Options),
    /// TCP, against the kernel's in the same run. The paths between two hosts need root.
    Tcp(tcp::Options),
    /// Redis, PostgreSQL, nginx and memcached under default settings, between users and containers. Needs root.
    Servers(tcp::servers::Options),
    /// Large messages between two hosts, with each layer in turn. Needs root.
    Stack(tcp::stack::Options),
    /// `tasio stream` against nginx, on chunks of video from a disk. Needs root.
    Stream(tcp::stream::Options),
    /// The `tasio` crate: its interfaces against the kernel in the same run, and its scheduler.
    Embed(embed::Options),
    /// The core controller and its policies. All but the simulation need root.
    Cores(cores::Options),
    // The rest are programs that the experiments start.
    #[command(hide = true)]
    TcpWorker { job: String },
    #[command(hide = true)]
    EmbedServer { job: String },
    #[command(hide = true)]
    Relay { address: SocketAddr },
    #[command(hide = true)]
    Audience { address: SocketAddr, seconds: f64 },
    #[command(hide = true)]
    Reader,
    #[command(hide = true)]
    GeneratingService { config: std::path::PathBuf, socket: std::path::PathBuf },
    #[command(hide = true)]
    BackgroundJob,
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("tasio-bench: {error:#}");
    ExitCode::FAILURE
}

fn run() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Zio(options) => zio::run(&options),
        Command::Tcp(options) => tcp::run(options),
        Command::Servers(options) => tcp::servers::run(options),
        Command::Stack(options) => tcp::stack::run(options),
        Command::Stream(options) => tcp::stream::run(options),
        Command::Embed(options) => embed::run(options),
        Command::Cores(options) => cores::run(&options),
        Command::TcpWorker { job } => serde_json::from_str::<tcp::worker::Job>(&job)?.run(),
        Command::EmbedServer { job } => embed::servers::run(&job),
        Command::Relay { address } => tcp::stack::relay(address),
        Command::Audience { address, seconds } => tcp::stack::audience(address, seconds),
        Command::GeneratingService { config, socket } => cores::generator::serve(&config, &socket),
        Command::Reader => cores::real::read_for_ever(),
        Command::BackgroundJob => cores::consolidation::work_for_ever(),
    }
}
