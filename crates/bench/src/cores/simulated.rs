//! The loads on sixteen simulated cores, which run the real fast path, controller and migration.

use std::num::NonZeroU8;
use std::time::Duration;

use tasio_fastpath::{BURST, FrameQueue};
use tasio_sim::scaling::FRAME_COST;
use tasio_sim::{FakeHost, Hardware, Node, Socket};
use tasio_slowpath::{Config, Scaling};
use tasio_wire::Mac;

use super::SAMPLES;
use super::loads::{LoadShape, Trace};
use super::peer::{CONNECTIONS, LoadPeer, SERVER};

pub(super) const CORES: u8 = 16;
pub(super) const QUEUES: u8 = 64;

/// How often frames arrive, and how often the server reads.
const ARRIVALS: Duration = Duration::from_micros(200);
const READS: u32 = 100;

/// The peer waits while any receive queue holds this many frames, as it would on a link.
const RING: usize = 256;

/// The peak is this many cores' worth of segments. Their ACKs take most of the other cores.
const PEAK_CORES: f64 = 11.0;

struct SimulatedHost {
    node: Node,
    peer: LoadPeer,
    cable: FrameQueue,
}

impl SimulatedHost {
    /// Lets the peer send, and the time until it next does pass.
    fn step(&mut self) {
        self.peer.send_syns(&mut self.cable);
        while self.node.backlog() < RING && self.peer.send(&mut self.cable) {}
        self.node.deliver(&self.cable.iter().map(Vec::from).collect::<Vec<_>>());
        self.cable.clear();
        self.node.wait(ARRIVALS);
        for frame in self.node.sent.drain(..) {
            self.peer.handle_frame(&frame);
        }
    }
}

pub(super) fn run(load: LoadShape, length: Duration) -> Trace {
    let mac = Mac([2, 0, 0, 0, 0, 1]);
    let cores = NonZeroU8::new(CORES).unwrap_or(NonZeroU8::MIN);
    // The threshold on delay is two bursts' time.
    let scaling = Scaling { delay: FRAME_COST.mul_f64(2.0 * BURST as f64), ..Scaling::new(cores, QUEUES) };
    let mut node =
        Node::new(Config { scaling: Some(scaling), ..Node::config(SERVER.ip(), mac) }, FakeHost::default());
    node.run_on(Hardware::at(FRAME_COST));
    let listener = node.listen(CONNECTIONS.into());
    let mut sockets = Vec::<Socket>::new();
    let mut machine = SimulatedHost { node, peer: LoadPeer::new(mac), cable: FrameQueue::new(1024, 100) };
    while !machine.peer.is_connected() {
        machine.step();
    }
    machine.node.wait(Duration::from_secs(1));

    let mut run = Trace::new(load);
    let began = machine.node.now;
    let mut steps = 0..;
    let peak = PEAK_CORES / FRAME_COST.as_secs_f64();
    let mut received = 0;
    for sample in 1..=SAMPLES {
        let mut offered = 0.0;
        while machine.node.now - began < length * sample / SAMPLES {
            let at = (machine.node.now - began).div_duration_f64(length);
            let due = peak * load.level(at) * ARRIVALS.as_secs_f64();
            offered += due;
            machine.peer.owe(due, RING as f64);
            machine.step();
            if steps.next().is_some_and(|step: u32| step.is_multiple_of(READS)) {
                sockets.extend(std::iter::from_fn(|| machine.node.accept(&listener)));
                for socket in &sockets {
                    machine.node.read(socket);
                }
            }
        }
        let total = machine.node.paths.fast_counters().segments_received;
        let usage = machine.node.paths.usage();
        let carried = total - std::mem::replace(&mut received, total);
        run.note(machine.node.now - began, [offered, carried as f64], usage.active);
        run.migrations = usage.migrations;
    }
    run
}
