//! A service on virtual time that may do only so much work in a step, and the peers on its wire.

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use tasio_dataplane::CoreDriver;
use tasio_fastpath::{BURST, FrameQueue, Instant, Medium};
use tasio_queues::ClientId;
use tasio_sim::{FakeHost, Listener, Node, Socket};
use tasio_slowpath::{Config, IpNet, LOOPBACK_MTU};
use tasio_wire::{ArpOperation, ETHERNET_HEADER_LEN, FourTuple, Headers, Packet, parse};

use crate::addresses::{HERE, HERE_MAC, THERE, THERE_MAC};
use crate::input::trace;
use crate::peer::Peer;
use crate::{oracle, packets};

/// More than the buffers of a run can hold, in the smallest segments that it can have.
const MAX_FRAMES: usize = 50_000;

/// How often the service may wake and send nothing, beyond twice a millisecond.
const MAX_IDLE_WAKINGS: u128 = 2000;

pub(crate) struct Rig {
    pub(crate) node: Node,
    pub(crate) peers: Vec<Peer>,
    wire: FrameQueue,
    loopback: FrameQueue,
}

impl Rig {
    /// A service that owns an address of each family, or else shares the kernel's IPv4 address.
    pub(crate) fn new(config: Config, shares: bool) -> Self {
        let (mut config, mut host) = (Config { mac: HERE_MAC, ..config }, FakeHost::default());
        if shares {
            host.address = Some(HERE[0].into());
        } else {
            config.addresses =
                HERE.into_iter().zip([24, 64]).map(|(ip, prefix)| IpNet::new_assert(ip, prefix)).collect();
        }
        Self {
            node: Node::new(config, host),
            peers: Vec::new(),
            wire: FrameQueue::new(BURST, ETHERNET_HEADER_LEN + 1500),
            loopback: FrameQueue::new(4, ETHERNET_HEADER_LEN + usize::from(LOOPBACK_MTU)),
        }
    }

    /// Listens on a port of every address.
    pub(crate) fn listen(&mut self, client: ClientId, port: u16) -> Listener {
        self.node.listen_at(client, (Ipv6Addr::UNSPECIFIED, port).into(), 8)
    }

    /// An address of this family that no peer has yet.
    pub(crate) fn vacant_address(&self, family: usize) -> SocketAddr {
        (THERE[family], 5000 + u16::try_from(self.peers.len()).expect("few peers")).into()
    }

    /// Adds a peer that will call this port, and gives its index.
    pub(crate) fn add_caller(&mut self, family: usize, port: u16) -> usize {
        self.peers.push(Peer::new(FourTuple::new(self.vacant_address(family), (HERE[family], port).into())));
        self.peers.len() - 1
    }

    /// Adds the peer that a socket is connecting to, and gives its index.
    pub(crate) fn add_callee(&mut self, socket: &Socket) -> usize {
        let (local, remote) = socket.end.endpoint().addresses();
        self.peers.push(Peer::new(FourTuple::new(remote, local)));
        self.peers.len() - 1
    }

    /// Plays a peer's part in an honest handshake, whoever began it.
    pub(crate) fn shake_hands(&mut self, peer: usize) {
        self.flush();
        self.send_segment(peer, self.peers[peer].syn(), 0);
        self.flush();
        self.send(peer, 0);
    }

    /// Has a peer send an honest ACK, with its next `len` bytes.
    pub(crate) fn send(&mut self, peer: usize, len: u32) {
        self.send_segment(peer, self.peers[peer].ack(), len);
    }

    pub(crate) fn send_segment(&mut self, peer: usize, headers: Headers, len: u32) {
        self.node.deliver(&[self.peers[peer].frame(headers, len)]);
    }

    /// Lets the service send all that it wants to, and says how many frames that was.
    pub(crate) fn flush(&mut self) -> usize {
        let mut count = 0;
        for turn in 0.. {
            let paths = &mut self.node.paths;
            let core = &paths.env.core;
            if !core.wants_to_transmit(Medium::Wire) && !core.wants_to_transmit(Medium::Loopback) {
                break;
            }
            assert!(turn.max(count) < MAX_FRAMES, "the service never stops transmitting");
            count += paths.poll_transmit(Medium::Loopback, &mut self.loopback);
            paths.handle_frames(&Vec::from_iter(self.loopback.iter()), Medium::Loopback);
            self.loopback.clear();
            count += paths.poll_transmit(Medium::Wire, &mut self.wire);
            let answers = Vec::from_iter(self.wire.iter().filter_map(|frame| carry(frame, &mut self.peers)));
            self.wire.clear();
            self.node.deliver(&answers);
        }
        count
    }

    /// Moves the clock in one jump, as when the service has been kept off its CPU.
    pub(crate) fn jump(&mut self, to: Instant) {
        self.node.now = to;
        trace!("at {:?}", to - Instant::default());
        self.node.paths.handle_time(to);
    }

    pub(crate) fn wait(&mut self, time: Duration) {
        self.wait_until(time, |_| false);
    }

    /// Lets time pass, deadline by deadline. Returns true if `is_done` came true in that `time`.
    pub(crate) fn wait_until(&mut self, time: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let (start, limit, mut idle) = (self.node.now, self.node.now + time, 0);
        self.flush();
        while !is_done(self) {
            if self.node.now == limit {
                return false;
            }
            self.jump(self.node.paths.poll_deadline().map_or(limit, |due| due.clamp(self.node.now, limit)));
            idle += u128::from(self.flush() == 0);
            assert!(idle < MAX_IDLE_WAKINGS + 2 * (self.node.now - start).as_millis(), "the timers spin");
        }
        true
    }

    /// Ends these clients, and checks that all state goes though no peer says another word.
    pub(crate) fn finish(mut self, clients: impl IntoIterator<Item = ClientId>) {
        trace!("the clients end");
        self.peers.iter_mut().for_each(|peer| peer.is_finished = true);
        clients.into_iter().for_each(|client| self.node.paths.remove_client(client));
        // A closed connection can last through two checks half an hour apart, and its neighbour a little longer.
        let ended =
            self.wait_until(Duration::from_secs(3660), |rig| rig.node.paths.poll_deadline().is_none());
        assert!(ended, "an hour after the last client there is {:?}", self.node.paths.inventory());
        self.node.assert_leaves_nothing();
    }
}

/// Checks a frame from the service and hands it to its peer. Gives the answer if it seeks a neighbour.
fn carry(frame: &[u8], peers: &mut [Peer]) -> Option<Vec<u8>> {
    oracle::check_emitted(frame);
    match parse(frame) {
        Ok(Packet::Tcp(segment)) => {
            peers.iter_mut().find(|peer| peer.tuple == segment.headers.tuple)?.receive(&segment);
            None
        }
        Ok(Packet::Arp(arp)) if arp.operation == ArpOperation::Request && arp.target_ip == THERE[0] => {
            let mut reply = frame.to_vec();
            arp.reply(THERE_MAC).emit(&mut reply);
            Some(reply)
        }
        _ => {
            let (asker, target) =
                packets::solicited(frame).filter(|&(_, target)| target == THERE[1].into())?;
            Some(packets::advertisement(asker, target, THERE_MAC))
        }
    }
}
