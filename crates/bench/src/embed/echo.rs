//! Echo between two hosts: two kernels on a veth pair, or two services on a link.

use anyhow::Result;
use clap::ValueEnum;

use super::servers::{self, Server};
use super::tokio::Runner;
use crate::tcp::results::{Figures, Point, REQUEST_RATE, Sample};
use crate::tcp::rpc::{self, Generators, Rpc};
use crate::tcp::testbed::{Path, Side, Stack, Testbed};
use crate::tcp::worker::{Address, Interface, Job, Load, Pace, Protocol, Task};
use crate::tcp::{Settings, name_of, wait};

pub(super) const ROUND_TRIP: &str = "round_trip_us";

/// A row of the table.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Contender {
    /// `tasio::net` against `std::net`, with a thread for each connection
    Std,
    /// `tasio::tokio` against `tokio::net`, on the current-thread runtime
    Tokio,
    /// The same on the multi-threaded runtime
    TokioThreads,
    /// The low-level API, against epoll
    LowLevel,
    /// The work-stealing server with one worker, against epoll
    Server,
    /// The in-process mode on the server's host alone, against epoll
    InProcessServer,
    /// The in-process mode on both hosts, against epoll
    InProcess,
}

/// One thing that is measured.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Setup {
    stack: Stack,
    server: Server,
    client: Interface,
}

impl Contender {
    /// The kernel's setup, and tasio's.
    fn setups(self) -> [Setup; 2] {
        let both = |runner| (Server::OnKernel(runner), Server::OnTasio(runner));
        let (kernel, tasio) = match self {
            Self::Std => both(Runner::ThreadEach),
            Self::Tokio => both(Runner::CurrentThread),
            Self::TokioThreads => both(Runner::MultiThread),
            Self::LowLevel => (Server::Epoll, Server::LowLevel),
            Self::Server => (Server::Epoll, Server::Stealing),
            Self::InProcessServer | Self::InProcess => (Server::Epoll, Server::InProcess),
        };
        let client = if self == Self::InProcess { Interface::InProcess } else { Interface::Direct };
        [
            Setup { stack: Stack::Kernel, server: kernel, client: Interface::Sockets },
            Setup { stack: Stack::Tasio, server: tasio, client },
        ]
    }
}

/// Every setup has a turn in each round, so that the rows can be compared with each other too.
/// One that fails is left out, and the run goes on.
pub(super) fn measure(
    settings: &Settings,
    contenders: &[Contender],
    connections: usize,
    rounds: u8,
) -> Result<Vec<Point>> {
    let mut samples = Vec::<(Setup, Sample)>::new();
    for setup in contenders.iter().flat_map(|contender| contender.setups()) {
        if samples.iter().all(|(known, _)| *known != setup) {
            samples.push((setup, Ok(Vec::new())));
        }
    }
    for _ in 0..rounds {
        for (setup, sample) in &mut samples {
            let Ok(rounds) = sample else { continue };
            let outcome = measure_once(settings, *setup, connections);
            wait::check()?;
            match outcome {
                Ok(figures) => rounds.push(figures),
                Err(error) => {
                    eprintln!("{:?}: {error:#}", setup.server);
                    *sample = Err(format!("{error:#}"));
                }
            }
        }
    }
    let point = |contender: &Contender| {
        let own = samples.iter().filter(|(setup, _)| contender.setups().contains(setup));
        let own = own.map(|(setup, all)| (setup.stack, all.clone()));
        Point::new(Path::Link, &name_of(*contender), own.collect())
    };
    Ok(contenders.iter().map(point).collect())
}

fn measure_once(settings: &Settings, setup: Setup, connections: usize) -> Result<Figures> {
    let new = if setup.server == Server::InProcess { Testbed::unwired } else { Testbed::new };
    let mut testbed = new(settings, Path::Link, setup.stack, true)?;
    if setup.server == Server::InProcess && setup.client != Interface::InProcess {
        testbed.serve_on_link(Side::Client)?;
    }
    let address = testbed.address(Side::Server)?;
    start_server(&mut testbed, setup.server, &address)?;
    let protocol = Protocol::Echo(super::MESSAGE);
    let load = Load { protocol, connections, idle: 0, opening: 1, depth: 1, pace: Pace::Closed };
    let job = Job::client(setup.client, vec![address], Task::Load(load));
    let generators = Generators::start(&mut testbed, [&job])?;
    let mut figures = rpc::measure(&mut testbed, generators, Rpc { load, direct: false, crowd: None })?;
    testbed.check_accelerated()?;
    // Little's law, as each connection always has one request in flight.
    figures.insert(ROUND_TRIP.into(), 1e6 * connections as f64 / figures[REQUEST_RATE]);
    Ok(figures)
}

fn start_server(testbed: &mut Testbed<'_>, server: Server, address: &Address) -> Result<()> {
    let job = serde_json::to_string(&servers::Job { server, address: address.clone() })?;
    let command = if server == Server::InProcess { Testbed::with_own_service } else { Testbed::command };
    let mut command = command(testbed, Side::Server, std::env::current_exe()?);
    testbed.start_server(command.arg("embed-server").arg(job), address)
}
