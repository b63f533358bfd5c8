//! Programs that send to node 0 from the other nodes, and check each byte as it arrives.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tasio_fastpath::Instant;
use tasio_queues::{Handle, SocketOption};
use tasio_slowpath::Config;
use tasio_wire::Mac;

use crate::{ALICE, Cable, FakeHost, Listener, Network, Node, Socket, pattern};

/// One connection's bytes.
pub struct Transfer {
    /// How many there are.
    pub size: usize,
    /// How many have been read.
    pub read: usize,
    /// When it connected.
    pub began: Instant,
    /// How long it took until the last was read.
    pub took: Option<Duration>,
    written: usize,
}

/// A network, and the transfers on it.
pub struct Traffic {
    /// The network.
    pub network: Network,
    /// Every transfer that has been started.
    pub transfers: Vec<Transfer>,
    /// Each sender's `SO_SNDBUF`.
    pub send_buffer: Option<u64>,
    listener: Listener,
    /// The transfers that have yet to be accepted, by their sender's address.
    unaccepted: HashMap<SocketAddr, usize>,
    /// The open sockets of each node, and their transfers.
    sockets: HashMap<(usize, Handle), (Socket, usize)>,
}

fn address(node: u8) -> SocketAddr {
    (Ipv4Addr::new(10, 0, 0, node + 1), 80).into()
}

impl Traffic {
    /// A receiver and this many senders, whose settings `configure` may change.
    pub fn new(senders: u8, cable: Cable, seed: u64, configure: impl Fn(&mut Config)) -> Self {
        let node = |index: u8| {
            let mut config = Node::config(address(index).ip(), Mac([2, 0, 0, 0, 0, index + 1]));
            configure(&mut config);
            Node::new(config, FakeHost::default())
        };
        let mut network = Network::new((0..=senders).map(node).collect(), seed);
        network.cable = cable;
        let listener = network.nodes[0].listen(4096);
        Self {
            network,
            transfers: Vec::new(),
            send_buffer: None,
            listener,
            unaccepted: HashMap::new(),
            sockets: HashMap::new(),
        }
    }

    /// Connects from the next sender in turn, to send `size` bytes.
    pub fn start(&mut self, size: usize) {
        let (index, began) = (self.transfers.len(), self.network.now());
        let from = 1 + index % (self.network.nodes.len() - 1);
        let socket = self.network.nodes[from].connect(ALICE, address(0)).unwrap();
        if let Some(bytes) = self.send_buffer {
            self.network.nodes[from].set(&socket, SocketOption::SendBuffer, bytes);
        }
        socket.watch();
        self.unaccepted.insert(socket.end.endpoint().addresses().0, index);
        self.sockets.insert((from, socket.handle), (socket, index));
        self.transfers.push(Transfer { size, read: 0, began, took: None, written: 0 });
    }

    /// Lets the network and the programs run.
    pub fn run(&mut self, time: Duration) {
        let until = self.network.now() + time;
        while self.network.now() < until {
            self.network.step(until);
            while let Some(socket) = self.network.nodes[0].accept(&self.listener) {
                let (index, handle) =
                    (self.unaccepted.remove(&socket.end.endpoint().addresses().1).unwrap(), socket.handle);
                socket.watch();
                self.sockets.insert((0, handle), (socket, index));
                self.serve(0, handle);
            }
            for node in 0..self.network.nodes.len() {
                while let Some((watch, _)) = self.network.nodes[node].paths.env.host.marks.pop() {
                    self.serve(node, watch.handle);
                }
            }
        }
    }

    /// Reads or writes all that a socket allows, and closes it after the last byte.
    fn serve(&mut self, at: usize, handle: Handle) {
        let Some((socket, index)) = self.sockets.get(&(at, handle)) else { return };
        let (node, transfer) = (&mut self.network.nodes[at], &mut self.transfers[*index]);
        assert_eq!(socket.error(), None);
        let is_done = if at == 0 {
            let data = node.read(socket);
            assert!(data == pattern(transfer.read, data.len()), "wrong bytes after {}", transfer.read);
            transfer.read += data.len();
            if transfer.read == transfer.size {
                transfer.took.get_or_insert(node.now - transfer.began);
            }
            socket.is_at_end()
        } else {
            while transfer.written < transfer.size && socket.end.outgoing().is_writable() {
                let len = (transfer.size - transfer.written)
                    .min(socket.end.outgoing().limit().div_ceil(3) as usize);
                transfer.written += node.write(socket, &pattern(transfer.written, len));
            }
            transfer.written == transfer.size
        };
        if is_done {
            node.close(socket);
            self.sockets.remove(&(at, handle));
        }
    }
}
