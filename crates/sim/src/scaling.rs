//! How many requests a second a node answers with a given number of cores, when its clients cost nothing.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::num::NonZeroU8;
use std::time::Duration;

use tasio_queues::Handle;
use tasio_slowpath::{Config, Scaling};
use tasio_wire::Mac;

use crate::{ALICE, FakeHost, Hardware, Node, Socket};

/// A simulated core is slow, so that there are few enough frames to simulate.
pub const FRAME_COST: Duration = Duration::from_micros(20);

/// Each core has as much to do as one alone: this many connections, each with one request under way.
const CONNECTIONS_PER_CORE: u32 = 96;

/// How often frames cross the wire, and the programs run.
const STEP: Duration = Duration::from_micros(250);

/// The controller has this long for each core, to take it and even the queues out.
const SETTLING: Duration = Duration::from_millis(70);
const MEASURED: Duration = Duration::from_millis(200);

/// A node whose program sends back whatever it reads.
struct Echo {
    node: Node,
    sockets: HashMap<Handle, Socket>,
    echoed: u64,
}

impl Echo {
    fn add(&mut self, socket: Socket) {
        socket.watch();
        self.echo(&socket);
        self.sockets.insert(socket.handle, socket);
    }

    fn echo(&mut self, socket: &Socket) {
        let message = self.node.read(socket);
        self.echoed += self.node.write(socket, &message) as u64;
    }

    /// Takes frames, lets a step pass, and returns the frames that have left.
    fn step(&mut self, frames: &[Vec<u8>]) -> Vec<Vec<u8>> {
        self.node.deliver(frames);
        for (watch, _) in std::mem::take(&mut self.node.paths.env.host.marks) {
            self.echo(&self.sockets[&watch.handle].clone());
        }
        self.node.wait(STEP);
        self.node.sent.drain(..).collect()
    }
}

/// What a saturated node has done.
#[derive(Debug)]
pub struct Throughput {
    /// Requests answered in each second.
    pub requests: f64,
    /// The share of its time that the idlest core spent on work.
    pub least_busy: f64,
}

/// Saturates a node that has this many cores and queues. The controller starts from one core, as it always does.
pub fn throughput(cores: NonZeroU8, queues: u8, hardware: Hardware) -> Throughput {
    let [here, there] =
        [1, 2].map(|host| (SocketAddr::from(([10, 0, 0, host], 80)), Mac([2, 0, 0, 0, 0, host])));
    let scaling = Some(Scaling::new(cores, queues));
    let mut node = Node::new(Config { scaling, ..Node::config(here.0.ip(), here.1) }, FakeHost::default());
    node.run_on(hardware);
    let connections = CONNECTIONS_PER_CORE * u32::from(cores.get());
    let listener = node.listen(connections);
    let [mut server, mut client] =
        [node, Node::owning(there.0, there.1)].map(|node| Echo { node, sockets: HashMap::new(), echoed: 0 });
    for _ in 0..connections {
        let socket = client.node.connect(ALICE, here.0).unwrap();
        client.node.write(&socket, b"x");
        client.add(socket);
    }
    let mut replies = Vec::new();
    let mut run = |server: &mut Echo, time: Duration| {
        let until = server.node.now + time;
        while server.node.now < until {
            replies = server.step(&client.step(&replies));
            while let Some(socket) = server.node.accept(&listener) {
                server.add(socket);
            }
        }
        server.echoed
    };
    let before = run(&mut server, SETTLING * (u32::from(cores.get()) + 4));
    let requests = (run(&mut server, MEASURED) - before) as f64 / MEASURED.as_secs_f64();
    Throughput { requests, least_busy: server.node.paths.usage().busy.into_iter().fold(1.0, f64::min) }
}
