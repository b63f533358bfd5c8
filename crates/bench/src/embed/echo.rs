//! Echo between two hosts: two kernels on a veth pair, or two services on a link.

use anyhow::Result;
use indicatif::ProgressBar;

use super::servers::Contender;
use crate::tcp::results::{Figures, Point, REQUEST_RATE};
use crate::tcp::rpc::{self, Generators};
use crate::tcp::testbed::{Path, Side, Stack, Testbed};
use crate::tcp::worker::{ECHO, Interface, Job, Load, Protocol, Task};
use crate::tcp::{Settings, name_of, take_turns};

pub(super) const ROUND_TRIP: &str = "round_trip_us";

type Setup = (Contender, Stack);

/// A row's setup on the kernel, and on tasio. The rows that are set against epoll share their first.
fn setups_of(contender: Contender) -> [Setup; 2] {
    let has_twin = matches!(contender, Contender::Std | Contender::Tokio | Contender::TokioThreads);
    [(if has_twin { contender } else { Contender::LowLevel }, Stack::Kernel), (contender, Stack::Tasio)]
}

/// Every setup has a turn in each round, so that the rows can be compared with each other too.
pub(super) fn measure(settings: &Settings, rows: &[Contender], connections: usize) -> Result<Vec<Point>> {
    let mut setups = Vec::new();
    for setup in rows.iter().copied().flat_map(setups_of) {
        if !setups.contains(&setup) {
            setups.push(setup);
        }
    }
    let describe = |(contender, stack): Setup| format!("{}, {}", name_of(contender), stack.title());
    let measure = |setup| measure_once(settings, setup, connections);
    let samples = take_turns(&setups, settings.rounds, &ProgressBar::hidden(), describe, measure)?;
    let point = |&contender: &Contender| {
        let own = samples.iter().filter(|(setup, _)| setups_of(contender).contains(setup));
        let own = own.map(|((_, stack), all)| (*stack, all.clone()));
        Point::new(Path::Link, &name_of(contender), own.collect())
    };
    Ok(rows.iter().map(point).collect())
}

fn measure_once(settings: &Settings, (contender, stack): Setup, connections: usize) -> Result<Figures> {
    let has_own_service = matches!(contender, Contender::InProcessServer | Contender::InProcess);
    let new = if has_own_service { Testbed::unwired } else { Testbed::new };
    let mut testbed = new(settings, Path::Link, stack, true)?;
    if contender == Contender::InProcessServer {
        testbed.serve_on_link(Side::Client)?;
    }
    let address = testbed.address(Side::Server)?;
    let command = if has_own_service { Testbed::with_own_service } else { Testbed::command };
    let mut server = command(&testbed, Side::Server, std::env::current_exe()?);
    server.arg("embed-server").arg(serde_json::to_string(&(contender, stack, &address))?);
    testbed.start_server(&mut server, &address)?;
    let interface = match (contender, stack) {
        (Contender::InProcess, _) => Interface::InProcess,
        (_, Stack::Tasio) => Interface::Direct,
        _ => Interface::Sockets,
    };
    let load = Load { protocol: Protocol::Echo(super::MESSAGE), connections, ..ECHO };
    let job = Job::client(interface, vec![address], Task::Load(load));
    let generators = Generators::start(&mut testbed, &[&job])?;
    let mut figures = rpc::measure(&mut testbed, generators, load)?;
    testbed.check_accelerated()?;
    // Little's law, as each connection always has one request in flight.
    figures.insert(ROUND_TRIP.into(), 1e6 * connections as f64 / figures[REQUEST_RATE]);
    Ok(figures)
}
