//! An honest program's end of a connection to a [`Peer`](crate::peer::Peer).

use std::time::Duration;

use tasio_queues::State;
use tasio_sim::{Socket, pattern};
use tasio_wire::{Headers, Seq};

use crate::input::trace;
use crate::rig::Rig;

/// More than twice the longest retransmission timeout.
const PATIENCE: Duration = Duration::from_secs(300);

pub(crate) struct Program {
    pub(crate) socket: Socket,
    pub(crate) peer: usize,
    /// The sequence number of the next byte to read.
    next: Seq,
}

impl Program {
    /// Takes over a socket whose handshake has just ended.
    pub(crate) fn new(rig: &mut Rig, socket: Socket, index: usize) -> Self {
        let peer = &mut rig.peers[index];
        (peer.is_called, peer.written, peer.is_finished) = (false, 0, false);
        Self { socket, peer: index, next: peer.initial + 1 }
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.socket.end.endpoint().state().contains(State::ABORTED)
    }

    /// Reads and checks up to `most` bytes, and says how many there were.
    pub(crate) fn read(&mut self, rig: &mut Rig, most: usize) -> usize {
        let data = rig.node.read_some(&self.socket, most);
        trace!("the program reads {}", data.len());
        assert!(data == pattern(self.next.0 as usize, data.len()), "the program read wrong bytes");
        self.next += u32::try_from(data.len()).expect("a stream is short");
        data.len()
    }

    /// Writes as many of its next `most` bytes as there is room for.
    pub(crate) fn write(&self, rig: &mut Rig, most: usize) {
        let peer = &mut rig.peers[self.peer];
        if !peer.is_finished && self.socket.end.outgoing().is_writable() {
            let count = rig.node.write(&self.socket, &pattern(peer.written as usize, most));
            trace!("the program writes {count}");
            peer.written += u32::try_from(count).expect("a stream is short");
        }
    }

    pub(crate) fn shut_down(&self, rig: &mut Rig) {
        trace!("the program shuts down");
        rig.peers[self.peer].is_finished = true;
        rig.node.shut_down(&self.socket);
    }

    pub(crate) fn close(self, rig: &mut Rig) {
        trace!("the program closes");
        rig.peers[self.peer].is_finished = true;
        rig.node.close(&self.socket);
    }

    /// The first of the program's bytes that the service does not know to have arrived.
    pub(crate) fn unacknowledged(&self, rig: &Rig) -> Seq {
        rig.peers[self.peer].service_initial + 1 + self.socket.end.outgoing().released().position()
    }

    /// Checks that the program's bytes get moving again for a peer that turns honest, having lost all
    /// that it had not acknowledged. Only an error that the program is told of may stop them.
    pub(crate) fn assert_recovers(&self, rig: &mut Rig, rounds: usize) {
        trace!("the peer turns honest");
        rig.flush();
        rig.peers[self.peer].received = self.unacknowledged(rig);
        let end = rig.peers[self.peer].service_initial + 1 + rig.peers[self.peer].written;
        // A window counts only from a segment as new as the one that set the last (RFC 9293, 3.10.7.4),
        // and the service's answers say which numbers and timestamps it now expects.
        let mut used = Vec::from_iter(rig.peers[self.peer].sent.iter().map(|&(seq, _)| seq));
        used.retain(|&seq| seq > rig.peers[self.peer].next);
        used.push(rig.peers[self.peer].next - 100_000);
        for seq in used.iter().rev().chain(&used) {
            rig.send_segment(self.peer, Headers { seq: *seq, ..rig.peers[self.peer].ack() }, 0);
            rig.flush();
        }
        for _ in 0..rounds {
            let before = self.unacknowledged(rig);
            if before == end || self.is_aborted() {
                return;
            }
            let moves = |rig: &mut Rig| {
                rig.send(self.peer, 0);
                rig.wait_until(PATIENCE, |rig| rig.peers[self.peer].received > before || self.is_aborted());
                rig.wait(Duration::from_micros(100));
                rig.send(self.peer, 0);
                self.unacknowledged(rig) > before || self.is_aborted()
            };
            // The first try may have had stale numbers, which the service's retransmission puts right.
            assert!(moves(rig) || moves(rig), "the connection is stuck");
        }
    }
}
