//! A host that only opens connections and sends small segments on them, at far less cost than a TCP's.
//!
//! That lets one CPU keep a service's core busy. It needs a cable that loses nothing.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use tasio_wire::{Flags, FourTuple, FrameSink, Headers, Mac, Packet, Seq, parse};

pub(super) const SERVER: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(10, 9, 0, 1)), 80);
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 2);
const FIRST_PORT: u16 = 10_000;

pub(super) const CONNECTIONS: u16 = 256;
pub(super) const PAYLOAD: u32 = 16;

/// The most bytes that a connection has in flight, so that the service's queues never overflow.
const IN_FLIGHT: u16 = 4096;

struct PeerConnection {
    /// The headers of its next segment.
    headers: Headers,
    /// The first number past the server's window, once the handshake is done.
    edge: Option<Seq>,
}

pub(super) struct LoadPeer {
    connections: Vec<PeerConnection>,
    first_port: u16,
    syns_sent: usize,
    next: usize,
    /// Segments that are due and have not been sent.
    owed: f64,
}

impl LoadPeer {
    pub(super) fn new(server: Mac) -> Self {
        Self::with_connections(server, 0..CONNECTIONS)
    }

    /// A peer that has only these of the connections.
    pub(super) fn with_connections(server: Mac, indices: Range<u16>) -> Self {
        let first_port = FIRST_PORT + indices.start;
        let connection = |index| {
            let tuple = FourTuple::new((ADDRESS, FIRST_PORT + index).into(), SERVER);
            let local_mac = Mac([2, 0, 0, 0, 0, 2]);
            let headers =
                Headers { local_mac, remote_mac: server, tuple, flags: Flags::SYN, ..Headers::default() };
            PeerConnection { headers: Headers { window: u16::MAX, ..headers }, edge: None }
        };
        Self { connections: indices.map(connection).collect(), first_port, syns_sent: 0, next: 0, owed: 0.0 }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connections.iter().all(|connection| connection.edge.is_some())
    }

    /// Sends the SYNs that have yet to go.
    pub(super) fn send_syns(&mut self, sink: &mut impl FrameSink) {
        for connection in &self.connections[self.syns_sent..] {
            if connection.edge.is_none() {
                let Some(frame) = sink.next_frame() else { return };
                let len = connection.headers.emit(frame, 0);
                sink.commit(len);
            }
            self.syns_sent += 1;
        }
    }

    /// Has the SYNs that have not been answered sent again.
    pub(super) fn retry_syns(&mut self) {
        self.syns_sent = 0;
    }

    pub(super) fn handle_frame(&mut self, frame: &[u8]) {
        let Ok(Packet::Tcp(segment)) = parse(frame) else { return };
        let Headers { tuple, flags, seq, ack, window, .. } = segment.headers;
        let index = usize::from(tuple.local.port.wrapping_sub(self.first_port));
        let Some(connection) = self.connections.get_mut(index) else { return };
        if flags.contains(Flags::RST) {
            return;
        }
        if flags.contains(Flags::SYN) && connection.edge.is_none() {
            connection.headers = Headers { seq: ack, ack: seq + 1, flags: Flags::ACK, ..connection.headers };
        }
        connection.edge = Some(ack + u32::from(window.min(IN_FLIGHT)));
    }

    /// Adds to the segments that are due. Those beyond a backlog of `most` are given up, as a client would time out.
    pub(super) fn owe(&mut self, segments: f64, most: f64) {
        self.owed = (self.owed + segments).min(most.max(segments + 1.0));
    }

    /// Whether a whole burst is due.
    pub(super) fn is_behind(&self) -> bool {
        self.owed >= tasio_fastpath::BURST as f64
    }

    /// Sends up to a burst of what is due, from each connection in turn. Returns whether any went.
    pub(super) fn send(&mut self, sink: &mut impl FrameSink) -> bool {
        let before = self.owed;
        for _ in 0..tasio_fastpath::BURST {
            let PeerConnection { headers, edge, .. } = &mut self.connections[self.next];
            if edge.is_some_and(|edge| headers.seq + PAYLOAD <= edge) {
                let Some(frame) = (self.owed >= 1.0).then(|| sink.next_frame()).flatten() else { break };
                let len = headers.emit(frame, PAYLOAD as usize);
                sink.commit(len);
                headers.seq += PAYLOAD;
                self.owed -= 1.0;
            }
            self.next = (self.next + 1) % self.connections.len();
        }
        self.owed < before
    }
}
