//! The generator of requests.

use std::collections::VecDeque;
use std::num::NonZero;
use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Exp;
use serde::{Deserialize, Serialize};

use super::buffered::BufferedNetwork;
use super::network::{Address, Token};
use super::protocols::{Echo, Popularity, Protocol, RequestId, Requester, StoreClient};
use super::tuples::TupleSource;
use super::{Tally, Window, entry, now, report};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Load {
    pub(crate) protocol: Protocol,
    pub(crate) connections: usize,
    /// Further connections, which say nothing more once they are open.
    pub(crate) idle: usize,
    /// How many requests each connection makes as it is opened.
    pub(crate) opening: u64,
    /// How many requests a connection keeps in flight, unless they arrive by themselves.
    pub(crate) depth: u64,
    pub(crate) pace: Pace,
    /// Whether connections that the service carries are used through `tasio-client`, not through sockets.
    pub(crate) direct: bool,
    /// If set, this many processes each make the load, and nothing is pinned.
    pub(crate) crowd: Option<usize>,
}

pub(crate) const ECHO: Load = Load {
    protocol: Protocol::Echo(64),
    connections: 1,
    idle: 0,
    opening: 1,
    depth: 1,
    pace: Pace::Closed,
    direct: false,
    crowd: None,
};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Pace {
    /// Each reply brings the next request.
    Closed,
    /// The same, but a connection is replaced after so many requests.
    Reconnecting(u64),
    /// So many requests a second arrive at random, whatever has become of the earlier ones.
    Open(f64),
    /// Connections are silent until the window, and then each makes one request.
    Once,
}

/// One of the load's connections, including those that replace it when it reconnects.
#[derive(Default)]
struct LoadConnection {
    token: Token,
    sent: u64,
    answered: u64,
    served: bool,
}

struct Generator<'a> {
    net: BufferedNetwork,
    load: Load,
    servers: &'a [Address],
    requester: Box<dyn Requester>,
    flows: Vec<LoadConnection>,
    /// By token. A pipeline's replies come on a connection that was accepted, and are the first flow's.
    owners: Vec<usize>,
    request: Vec<u8>,
    tally: Tally,
}

pub(super) fn run(net: BufferedNetwork, load: Load, servers: &[Address]) -> Result<()> {
    let requester: Box<dyn Requester> = match load.protocol {
        Protocol::Echo(size) => Box::new(Echo(size)),
        Protocol::KeyValue => Box::new(StoreClient(Popularity::new())),
        Protocol::Tuples => Box::new(TupleSource::new()),
    };
    let tally = Tally::default();
    let mut generator =
        Generator { net, load, servers, requester, flows: vec![], owners: vec![], request: vec![], tally };
    report::<()>(())?;
    generator.open_all()?;
    match load.pace {
        Pace::Closed => generator.closed_loop(u64::MAX)?,
        Pace::Reconnecting(requests) => generator.closed_loop(requests)?,
        Pace::Open(rate) => generator.open_loop(rate)?,
        Pace::Once => generator.ask_once()?,
    }
    if load.idle != 0 {
        generator.time_empty_waits()?;
    }
    generator.tally.served = generator.flows.iter().filter(|flow| flow.served).count();
    report::<()>(&generator.tally)?;
    // Closing tens of thousands of connections one by one would only take time.
    std::process::exit(0)
}

impl Generator<'_> {
    fn connect(&mut self, index: usize) -> Result<()> {
        let token = self.net.connect(&self.servers[index % self.servers.len()])?;
        entry(&mut self.flows, index).token = token;
        *entry(&mut self.owners, token) = index;
        Ok(())
    }

    /// Each request has a write of its own, as it would from an independent caller.
    fn ask(&mut self, index: usize) -> Result<()> {
        let flow = &mut self.flows[index];
        self.request.clear();
        self.requester.ask(RequestId { connection: index as u64, sequence: flow.sent }, &mut self.request);
        flow.sent += 1;
        self.net.send(flow.token, &self.request)
    }

    /// Asks until the flow has its depth in flight, or has sent `limit` in all.
    fn top_up(&mut self, index: usize, limit: u64) -> Result<()> {
        let flow = &self.flows[index];
        (flow.sent..limit.min(flow.answered + self.load.depth)).try_for_each(|_| self.ask(index))
    }

    /// Gives the flow, and how many replies it has just had.
    fn collect(&mut self, token: Token) -> Result<(usize, u64)> {
        let index = *entry(&mut self.owners, token);
        let flow = &mut self.flows[index];
        let before = flow.answered;
        let open = self.net.receive(token, |input| {
            ensure!(flow.answered < flow.sent, "a reply came to no request");
            let id = RequestId { connection: index as u64, sequence: flow.answered };
            let length = self.requester.check(id, input)?;
            flow.answered += u64::from(length.is_some());
            Ok(length)
        })?;
        ensure!(open, "the server closed a connection");
        Ok((index, flow.answered - before))
    }

    fn count(&mut self, index: usize, replies: u64) {
        self.tally.received += replies;
        self.flows[index].served |= replies != 0;
    }

    fn open_all(&mut self) -> Result<()> {
        // Few enough that no backlog overflows, and that bulk leaves little on this program's heap.
        let at_once = if self.load.opening > 1 { 4 } else { 128 };
        let total = self.load.connections + self.load.idle;
        let mut finished = 0;
        let mut readable = Vec::new();
        while finished < total {
            for index in self.flows.len()..total.min(finished + at_once) {
                self.connect(index)?;
                self.top_up(index, self.load.opening)?;
            }
            self.net.wait(None, &mut readable)?;
            for &token in &readable {
                let (index, replies) = self.collect(token)?;
                finished += usize::from(replies != 0 && self.flows[index].answered == self.load.opening);
                self.top_up(index, self.load.opening)?;
            }
        }
        Ok(())
    }

    fn closed_loop(&mut self, per_connection: u64) -> Result<()> {
        let limit = |flow: &LoadConnection| (flow.answered / per_connection + 1) * per_connection;
        // With many connections the first requests alone would outlast the warming up.
        (0..self.load.connections).try_for_each(|index| self.top_up(index, limit(&self.flows[index])))?;
        let window: Window = report(())?;
        let mut readable = Vec::new();
        loop {
            self.net.wait(None, &mut readable)?;
            let time = now();
            if time >= window.end {
                return self.await_last_replies(readable);
            }
            for &token in &readable {
                let (index, replies) = self.collect(token)?;
                if window.contains(time) {
                    self.count(index, replies);
                }
                if replies != 0 && self.flows[index].answered.is_multiple_of(per_connection) {
                    self.net.close(token);
                    self.connect(index)?;
                }
                self.top_up(index, limit(&self.flows[index]))?;
            }
        }
    }

    fn ask_once(&mut self) -> Result<()> {
        report::<Window>(())?;
        (0..self.load.connections).try_for_each(|index| self.ask(index))?;
        self.await_last_replies(Vec::new())?;
        for index in 0..self.load.connections {
            self.count(index, 1);
        }
        Ok(())
    }

    /// A connection that has stalled for good is a failure, not a slightly lower rate.
    fn await_last_replies(&mut self, mut readable: Vec<Token>) -> Result<()> {
        let mut in_flight: u64 = self.flows.iter().map(|flow| flow.sent - flow.answered).sum();
        loop {
            for &token in &readable {
                in_flight -= self.collect(token)?.1;
            }
            if in_flight == 0 {
                return Ok(());
            }
            self.net.wait(None, &mut readable)?;
        }
    }

    /// Times each request from when it was due, so that a stall counts against all that it held up.
    /// Those due in the window are waited for, however late their replies.
    fn open_loop(&mut self, rate: f64) -> Result<()> {
        // By default a sleep may last 50 µs longer than was asked for.
        rustix::thread::set_current_timer_slack(NonZero::new(1))?;
        let gaps = Exp::new(rate)?;
        let mut random = SmallRng::seed_from_u64(0);
        // Nanoseconds, to three figures and up to an hour.
        let mut latency = Histogram::<u64>::new_with_max(3_600_000_000_000, 3)?;
        let mut lateness = latency.clone();
        let since = |then: Duration| u64::try_from((now() - then).as_nanos());
        let mut dues = vec![VecDeque::new(); self.load.connections];
        let window: Window = report(())?;
        let mut due = now();
        let mut in_flight = 0;
        let mut readable = Vec::new();
        while due < window.end || in_flight != 0 {
            // Only what was due at the start, so that a generator that falls behind still reads.
            let start = now();
            while due <= start && due < window.end {
                let index = random.random_range(0..dues.len());
                if window.contains(due) {
                    lateness.record(since(due)?)?;
                }
                self.ask(index)?;
                dues[index].push_back(due);
                in_flight += 1;
                due += Duration::from_secs_f64(random.sample(gaps));
            }
            self.net.wait((due < window.end).then(|| due.saturating_sub(now())), &mut readable)?;
            for &token in &readable {
                let (index, replies) = self.collect(token)?;
                in_flight -= replies;
                for due in dues[index].drain(..usize::try_from(replies)?).filter(|&due| window.contains(due))
                {
                    latency.record(since(due)?)?;
                    self.count(index, 1);
                }
            }
        }
        let micros = |times: &Histogram<u64>, quantile| times.value_at_quantile(quantile) as f64 / 1e3;
        for (name, quantile) in [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p999", 0.999)] {
            self.tally.figures.push((format!("latency_{name}_us"), micros(&latency, quantile)));
        }
        self.tally.figures.push(("send_delay_p99_us".into(), micros(&lateness, 0.99)));
        Ok(())
    }

    /// The cost of a wait that finds nothing, with all the idle connections in its set.
    fn time_empty_waits(&mut self) -> Result<()> {
        const WAITS: u32 = 1000;
        let mut readable = Vec::new();
        let time_a_batch = |_| {
            let start = now();
            (0..WAITS).try_for_each(|_| self.net.wait(Some(Duration::ZERO), &mut readable))?;
            Ok((now() - start).as_secs_f64() * 1e9 / f64::from(WAITS))
        };
        let batches = (0..9).map(time_a_batch).collect::<Result<Vec<_>>>()?;
        self.tally.figures.push(("empty_epoll_wait_ns".into(), crate::statistics::median(batches)));
        Ok(())
    }
}
