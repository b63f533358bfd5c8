//! Measuring with this program's own servers and load generators.

use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::cpu_time::CpuTime;
use super::results::{Figures, REQUEST_RATE};
use super::testbed::{Path, ProcessId, Role, Side, TakeOver, Testbed};
use super::wait::sleep_until;
use super::worker::{Address, Interface, Job, Load, Pace, Protocol, STAGES, Tally, Task, Window, now};

/// With more processes than this on a CPU, it would be the scheduler that was measured.
const MAX_PROCESSES: usize = 16;

/// The default policy takes a connection over within this many exchanges.
pub(super) const EXCHANGES_TO_SPLICE: u32 = 100;

/// Measures with servers and load generators that have been started.
pub(crate) fn measure(testbed: &mut Testbed<'_>, mut generators: Generators, load: Load) -> Result<Figures> {
    generators.open_connections(testbed)?;
    let stretch = match load.pace {
        // The 99.9th percentile needs the samples.
        Pace::Open(_) => 2.0,
        // Every connection should have several turns.
        _ => 1.0 + load.connections as f64 / 16_000.0,
    };
    let length = testbed.settings.seconds.mul_f64(stretch);
    let (tally, [before, after]) = generators.load(testbed, length)?;
    generators.finish(testbed)?;
    let mut figures = after.per(before, tally.received as f64, "request");
    figures.insert(REQUEST_RATE.into(), tally.received as f64 / length.as_secs_f64());
    let connections = load.connections * load.crowd.unwrap_or(1);
    figures.insert("share_of_connections_served".into(), tally.served as f64 / connections as f64);
    figures.extend(tally.figures);
    Ok(figures)
}

/// Starts the servers and the load generators, which have yet to connect.
pub(super) fn start(testbed: &mut Testbed<'_>, mut load: Load) -> Result<Generators> {
    // The take-over comes before the window, and every stack is warmed up alike.
    if testbed.path.takes_over() && testbed.take_over == TakeOver::Earned {
        load.opening = u64::from(EXCHANGES_TO_SPLICE) * load.depth;
    }
    let jobs = match load.protocol {
        Protocol::Echo(size) => start_servers(testbed, load, Task::Echo(size))?,
        Protocol::KeyValue => start_servers(testbed, load, Task::Store)?,
        Protocol::Tuples => vec![start_pipeline(testbed, load)?],
    };
    Generators::start(testbed, &Vec::from_iter(&jobs).repeat(load.crowd.unwrap_or(1)))
}

fn start_server(testbed: &mut Testbed<'_>, side: Side, job: &Job) -> Result<()> {
    let server = testbed.start_worker(side, Role::Server, job)?;
    job.listen.last().map_or(Ok(()), |address| testbed.await_server(server, address))
}

/// Returns the load generators' jobs. There is a port for as many connections as a process can have
/// sockets, and a side that uses sockets has a process for each port.
fn start_servers(testbed: &mut Testbed<'_>, load: Load, task: Task) -> Result<Vec<Job>> {
    let total = load.connections + load.idle;
    let fewest = if load.direct && testbed.settings.tiny { 2 } else { 1 };
    // A process can splice sockets up to about a third of its limit. The cap makes a run the same on any machine
    // whose limit is above it.
    let is_spliced = testbed.path == Path::Spliced;
    let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).saturating_sub(256);
    let max_sockets = (descriptors / if is_spliced { 3 } else { 1 }).clamp(1, 16_384);
    let count = total.div_ceil(max_sockets.try_into()?).max(fewest);
    let most = if load.direct { MAX_PROCESSES } else { 1 };
    ensure!(count <= most, "{total} connections need more descriptors: raise `ulimit -Hn`");
    let ports = (0..count).map(|_| testbed.address(Side::Server)).collect::<Result<Vec<_>>>()?;
    let is_direct = |side| load.direct && !testbed.path.takes_over() && testbed.is_accelerated(side);
    let choose = |side| if is_direct(side) { (Interface::Direct, count) } else { (Interface::Sockets, 1) };
    let (server_interface, server_ports) = choose(Side::Server);
    let (interface, client_ports) = choose(Side::Client);
    for listen in ports.chunks(server_ports).map(Vec::from) {
        start_server(testbed, Side::Server, &Job::server(server_interface, listen, task))?;
    }
    let job = |(index, connect): (usize, &[Address])| {
        let connections = (load.connections + index) / (count / client_ports);
        Job::client(interface, connect.into(), Task::Load(Load { connections, ..load }))
    };
    Ok(ports.chunks(client_ports).enumerate().map(job).collect())
}

/// The stages alternate between the sides, so each of a tuple's four hops crosses the path.
fn start_pipeline(testbed: &mut Testbed<'_>, load: Load) -> Result<Job> {
    let side = |index: usize| if index.is_multiple_of(2) { Side::Server } else { Side::Client };
    let ring = (0..=STAGES).map(|index| testbed.address(side(index))).collect::<Result<Vec<_>>>()?;
    let job = |index: usize, task| {
        let (listen, connect) = (vec![ring[index].clone()], vec![ring[(index + 1) % ring.len()].clone()]);
        Job { interface: Interface::Sockets, listen, connect, task }
    };
    for index in 0..STAGES {
        start_server(testbed, side(index), &job(index, Task::Stage(index)))?;
    }
    Ok(job(STAGES, Task::Load(load)))
}

/// Load generators that take [their steps](super::worker) together.
pub(crate) struct Generators {
    members: Vec<ProcessId>,
    steps_taken: usize,
}

impl Generators {
    pub(crate) fn start(testbed: &mut Testbed<'_>, jobs: &[&Job]) -> Result<Self> {
        let members = jobs.iter().map(|job| testbed.start_worker(Side::Client, Role::Client, job));
        let mut generators = Self { members: members.collect::<Result<_>>()?, steps_taken: 0 };
        generators.hear::<()>(testbed, "a load generator to start")?;
        Ok(generators)
    }

    pub(super) fn open_connections(&mut self, testbed: &Testbed<'_>) -> Result<()> {
        self.tell(testbed, ())?;
        self.hear::<()>(testbed, "the connections to open").map(drop)
    }

    /// Warms up and then counts. Returns the sum of the tallies, and the CPU time at the window's ends.
    pub(super) fn load(&mut self, testbed: &Testbed<'_>, length: Duration) -> Result<(Tally, [CpuTime; 2])> {
        let begin = now() + length / 4;
        let window = Window { begin, end: begin + length };
        self.tell(testbed, window)?;
        let cpu_time_at = |time| sleep_until(time).and_then(|()| CpuTime::so_far(testbed));
        let cpu_times = [cpu_time_at(window.begin)?, cpu_time_at(window.end)?];
        let was_sampled = length.is_zero() || cpu_times[1].on(Side::Client, &cpu_times[0]) > 0.0;
        ensure!(was_sampled, "the machine was too busy to sample CPU time in {length:?}; try more --seconds");
        Ok((self.tally(testbed, length)?, cpu_times))
    }

    /// Counts from the start, and calls `look` now and then meanwhile.
    pub(super) fn load_while(
        &mut self,
        testbed: &Testbed<'_>,
        length: Duration,
        mut look: impl FnMut() -> Result<()>,
    ) -> Result<Tally> {
        let window = Window { begin: now(), end: now() + length };
        self.tell(testbed, window)?;
        while now() < window.end {
            look()?;
            sleep_until(now() + Duration::from_millis(100))?;
        }
        self.tally(testbed, length)
    }

    fn tally(&mut self, testbed: &Testbed<'_>, length: Duration) -> Result<Tally> {
        let mut sum = Tally::default();
        for tally in self.hear::<Tally>(testbed, "the last replies")? {
            sum.received += tally.received;
            sum.served += tally.served;
            sum.figures.extend(tally.figures);
        }
        ensure!(sum.received != 0, "nothing was received in {length:?}; try more --seconds");
        Ok(sum)
    }

    /// Lets them exit, which is when tasio's library writes its report.
    pub(super) fn finish(self, testbed: &mut Testbed<'_>) -> Result<()> {
        self.tell(testbed, ())?;
        for &member in self.members.iter().rev() {
            testbed.await_exit(member, Duration::ZERO)?;
            testbed.reap_client()?;
        }
        Ok(())
    }

    fn tell(&self, testbed: &Testbed<'_>, message: impl Serialize) -> Result<()> {
        let line = serde_json::to_string(&message)?;
        Ok(self.members.iter().try_for_each(|&member| testbed.process(member).tell(&line))?)
    }

    fn hear<T: DeserializeOwned>(&mut self, testbed: &Testbed<'_>, what: &str) -> Result<Vec<T>> {
        let step = self.steps_taken;
        self.steps_taken += 1;
        let report_of = |member| {
            let output = testbed.process(member).stdout();
            let line = output.split_inclusive('\n').nth(step).filter(|line| line.ends_with('\n'));
            Ok(line.map(serde_json::from_str).transpose()?)
        };
        self.members.iter().map(|&member| testbed.wait_for(what, || report_of(member))).collect()
    }
}
