//! Two services on a network.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

pub(crate) use tasio_sim::{Cable, Random};
use tasio_sim::{FakeHost, Hardware, Network, Queues};
use tasio_slowpath::{Config, Scaling};

use super::{ALICE, HERE, HERE_MAC, Listener, Node, Socket, THERE, THERE_MAC, seconds};

/// Node 0 is the client, and node 1 the server.
pub(crate) struct Pair(pub(crate) Network);

impl Deref for Pair {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.0
    }
}

impl DerefMut for Pair {
    fn deref_mut(&mut self) -> &mut Network {
        &mut self.0
    }
}

impl Pair {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Network::new(vec![Node::owning(THERE, THERE_MAC), Node::owning(HERE, HERE_MAC)], seed))
    }

    /// Each has this many cores, whose queues never rest. The seed says how each one's device spreads frames.
    pub(crate) fn shuffling(cores: u8, seed: u64) -> Self {
        let mut random = Random(seed);
        let nodes = [(THERE, THERE_MAC), (HERE, HERE_MAC)].map(|(address, mac)| {
            let scaling = Some(Scaling { shuffle: true, ..Scaling::new(cores.try_into().unwrap(), cores) });
            let mut node =
                Node::new(Config { scaling, ..Node::config(address.ip(), mac) }, FakeHost::default());
            let queues = random.pick(&[Queues::One, Queues::Hashed(1), Queues::Following]);
            node.run_on(Hardware { queues, stall: Duration::from_micros(100), seed, ..Hardware::default() });
            node
        });
        Self(Network::new(nodes.into(), seed))
    }

    /// The client's socket and the server's.
    pub(crate) fn connect(&mut self, listener: &Listener) -> [Socket; 2] {
        let (client, limit) = (self.nodes[0].connect(ALICE, HERE).unwrap(), self.now() + seconds(200));
        while self.now() < limit {
            if let Some(server) = self.nodes[1].accept(listener) {
                return [client, server];
            }
            self.step(limit);
        }
        panic!("no connection: {:?}", client.error());
    }
}
