//! Nodes around one switch, and the clock that they share.

use std::collections::BTreeMap;
use std::time::Duration;

use tasio_fastpath::Instant;

use crate::{Cable, Node, Random};

/// The frames in a node's transmit ring, which it refills once most have gone.
const RING: usize = 32;
const RING_LOW: usize = 8;

/// A node's two links to the switch.
#[derive(Default)]
struct Port {
    /// When the node's own link, and the switch's queue towards it, will have sent what they hold.
    up_until: Instant,
    down_until: Instant,
    /// By their time of arrival, and then in order.
    arriving: BTreeMap<(Instant, u64), Vec<u8>>,
}

/// A seeded network.
pub struct Network {
    /// The services.
    pub nodes: Vec<Node>,
    /// What happens to frames from now on.
    pub cable: Cable,
    /// How many frames the switch has refused.
    pub refused: u64,
    ports: Vec<Port>,
    random: Random,
    carried: u64,
}

impl Network {
    /// Joins nodes by a faultless cable.
    pub fn new(nodes: Vec<Node>, seed: u64) -> Self {
        let ports = nodes.iter().map(|_| Port::default()).collect();
        Self { nodes, cable: Cable::default(), refused: 0, ports, random: Random(seed), carried: 0 }
    }

    /// The time.
    pub fn now(&self) -> Instant {
        self.nodes[0].now
    }

    /// The bytes in the switch's queue towards a node.
    pub fn queued(&self, node: usize) -> f64 {
        (self.ports[node].down_until - self.now()).as_secs_f64() * self.cable.rate.unwrap_or(0.0) / 8.0
    }

    /// Moves to the next thing that happens, or to `limit` if that is sooner.
    pub fn step(&mut self, limit: Instant) {
        (0..self.nodes.len()).for_each(|from| self.transmit(from));
        let events = self.nodes.iter().zip(&self.ports).flat_map(|(node, port)| {
            let arrival = port.arriving.keys().next().map(|key| key.0);
            [arrival, node.deadline(), (!node.sent.is_empty()).then_some(port.up_until)]
        });
        let next = events.flatten().fold(limit, Instant::min).max(self.now());
        for (node, port) in self.nodes.iter_mut().zip(&mut self.ports) {
            node.set_time(next);
            let due = || Some(port.arriving.first_entry().filter(|entry| entry.key().0 <= next)?.remove());
            node.deliver(&Vec::from_iter(std::iter::from_fn(due)));
        }
    }

    /// Lets time pass.
    pub fn wait(&mut self, time: Duration) {
        let until = self.now() + time;
        while self.now() < until {
            self.step(until);
        }
    }

    fn transmit(&mut self, from: usize) {
        loop {
            let (node, port) = (&mut self.nodes[from], &mut self.ports[from]);
            if node.sent.len() < RING_LOW {
                node.fill(RING);
            }
            let is_free = port.up_until <= node.now;
            let Some(frame) = is_free.then(|| node.sent.pop_front()).flatten() else { return };
            port.up_until = node.now + self.cable.sending_time(&frame);
            let is_addressee = |node: &Node| node.paths.config().mac.0 == frame[..6];
            if frame[0] & 1 == 1 {
                (0..self.nodes.len()).filter(|&to| to != from).for_each(|to| self.forward(frame.clone(), to));
            } else if let Some(to) = self.nodes.iter().position(is_addressee) {
                self.forward(frame, to);
            }
        }
    }

    fn forward(&mut self, mut frame: Vec<u8>, to: usize) {
        if !self.cable.admit(&mut frame, self.queued(to)) {
            self.refused += 1;
            return;
        }
        let sent = self.ports[to].down_until.max(self.now()) + self.cable.sending_time(&frame);
        self.ports[to].down_until = sent;
        let polling = self.cable.polling.as_nanos().try_into().unwrap();
        for copy in self.random.percent(self.cable.repeated).then(|| frame.clone()).into_iter().chain([frame])
        {
            if let Some((frame, delay)) = self.cable.carry(copy, &mut self.random) {
                self.carried += 1;
                let arrival = Instant((sent + delay).0.next_multiple_of(polling));
                self.ports[to].arriving.insert((arrival, self.carried), frame);
            }
        }
    }
}
