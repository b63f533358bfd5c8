//! TCP's state machine (RFC 9293), around the flows that the fast path runs.
//!
//! `open` has the handshakes. From ESTABLISHED to the last ACK a connection is a core's, in `flows`, and
//! `reports` takes its news. `time_wait` has what follows. `path` and `icmp` deal with the network in between.

mod icmp;
pub(crate) mod mss;
mod names;
mod open;
mod path;
mod ports;
mod reports;
mod rtt;
mod time_wait;

use std::hash::{Hash, Hasher};

use rustix::io::Errno;
use siphasher::sip::SipHasher13;
use tasio_fastpath::Medium;
use tasio_queues::Change;
use tasio_wire::{Flags, FourTuple, Headers, Ip, Mac, Segment, Seq};

pub(crate) use ports::Ports;
pub(crate) use rtt::{RttEstimate, backed_off};

use crate::clients::SocketId;
use crate::flows::{FlowKey, Order};
use crate::outbox::Outgoing;
use crate::throttle::Throttle;
use crate::timers::Timer;
use crate::{Charge, Host, SlowPath, Steering};
use open::Handshake;
use time_wait::TimeWait;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TcbId(usize);

impl TcbId {
    pub(crate) fn index(self) -> usize {
        self.0
    }
}

/// A transmission control block: one TCP connection, from its first SYN to the end of TIME-WAIT.
pub(crate) struct Tcb {
    tuple: FourTuple,
    port: Medium,
    /// Unknown while a SYN waits for its next hop to answer.
    remote_mac: Option<Mac>,
    /// The entry of the neighbour table that this connection uses.
    next_hop: Option<Ip>,
    /// Whether its segments are steered here by its own four-tuple.
    steered: bool,
    /// Whether its local port is one reserved from the kernel.
    reserved_port: bool,
    /// The client's side: absent until a passive open completes, and again in TIME-WAIT.
    socket: Option<SocketId>,
    phase: Phase,
    challenges: Throttle,
    /// For its place in TIME-WAIT.
    charge: Option<Charge>,
}

enum Phase {
    Opening(Handshake),
    Synchronized(FlowKey),
    TimeWait(TimeWait),
}

impl Tcb {
    fn new(tuple: FourTuple, port: Medium, remote_mac: Option<Mac>, handshake: Handshake) -> Self {
        let phase = Phase::Opening(handshake);
        Self {
            tuple,
            port,
            remote_mac,
            next_hop: None,
            steered: false,
            reserved_port: false,
            socket: None,
            phase,
            challenges: Throttle::default(),
            charge: None,
        }
    }
}

/// A hash that nobody can predict without the secret.
pub(crate) fn keyed_hash(secret: &[u8; 16], value: impl Hash) -> u32 {
    let mut hasher = SipHasher13::new_with_key(secret);
    value.hash(&mut hasher);
    u32::try_from(hasher.finish() >> 32).unwrap_or_default()
}

impl<H: Host> SlowPath<H> {
    /// A segment that its core had no flow for, and the frame that it came in.
    pub(crate) fn handle_segment(&mut self, segment: &Segment<'_>, frame: &[u8], port: Medium) {
        let tuple = segment.headers.tuple;
        if port == Medium::Wire && !self.is_for_us(&tuple) {
            return self.drop_frame("not_for_us");
        }
        let Some(&id) = self.by_tuple.get(&tuple) else { return self.handle_stranger(segment, port) };
        match &self.tcbs[id.0] {
            tcb if tcb.port != port => self.drop_frame("not_for_us"),
            Tcb { phase: Phase::Opening(_), .. } => self.handle_opening(id, segment),
            // It has raced the handshake's end.
            &Tcb { phase: Phase::Synchronized(key), .. } => self.return_frame(key, frame),
            Tcb { phase: Phase::TimeWait(_), .. } => self.handle_time_wait(id, segment),
        }
    }

    /// The wire reaches only the device's addresses, and never from one of this host's own.
    fn is_for_us(&self, tuple: &FourTuple) -> bool {
        let (local, remote) = (tuple.local.ip, tuple.remote.ip);
        // A connection outlasts its address, which the kernel drops in an outage if it is IPv6.
        let is_open = || self.by_tuple.contains_key(tuple);
        let shared = || local.is_routable() && (self.host.is_local(local) || is_open());
        (if self.shares_addresses() { shared() } else { self.owns(local) })
            && (remote.is_routable() || remote.is_scoped())
            && !self.is_here(remote)
    }

    /// RFC 9293, 3.10.7.1 and 3.10.7.2: the CLOSED and LISTEN states.
    fn handle_stranger(&mut self, segment: &Segment<'_>, port: Medium) {
        let Headers { flags, tuple, .. } = segment.headers;
        if flags & (Flags::SYN | Flags::ACK | Flags::RST | Flags::FIN) == Flags::SYN {
            if let Some(listener) = self.listener_for(&tuple) {
                return self.open_passively(listener, segment, port);
            }
            // The port has just gone back to the kernel, which will get the SYN's next copy.
            if port == Medium::Wire && self.shares_addresses() {
                return self.drop_frame("no_connection");
            }
        }
        if !self.redeem_cookie(segment, port) {
            self.drop_frame("no_connection");
            if !flags.contains(Flags::RST) && self.allows_reset(port) {
                self.refuse(segment, port);
            }
        }
    }

    /// Answers a segment with a reset that its sender will accept (RFC 9293, 3.5.2).
    fn refuse(&mut self, segment: &Segment<'_>, port: Medium) {
        let Headers { flags, tuple, remote_mac, seq, ack, .. } = segment.headers;
        if flags.contains(Flags::RST) {
            return;
        }
        let reset = Headers { local_mac: self.config.mac, remote_mac, tuple, ..Headers::default() };
        let reset = if flags.contains(Flags::ACK) {
            Headers { seq: ack, flags: Flags::RST, ..reset }
        } else {
            Headers { ack: seq + segment.seq_len(), flags: Flags::RST | Flags::ACK, ..reset }
        };
        self.counters.resets_sent += 1;
        self.core.flows.outbox.push(port, Outgoing::Segment(reset));
    }

    /// Sends a segment with no data. The addresses are filled in here.
    fn send(&mut self, id: TcbId, headers: Headers) {
        let Tcb { tuple, port, remote_mac: Some(remote_mac), .. } = self.tcbs[id.0] else { return };
        let headers = Headers { local_mac: self.config.mac, remote_mac, tuple, ..headers };
        self.core.flows.outbox.push(port, Outgoing::Segment(headers));
    }

    fn insert_tcb(&mut self, tcb: Tcb) -> TcbId {
        let (tuple, next_hop) = (tcb.tuple, tcb.next_hop);
        let id = TcbId(self.tcbs.insert(tcb));
        self.by_tuple.insert(tuple, id);
        next_hop.into_iter().for_each(|next_hop| self.neighbours.add_user(next_hop, id));
        id
    }

    /// RFC 9293's ABORT: resets the peer, and gives the program `error`.
    pub(crate) fn reset(&mut self, id: TcbId, error: Errno) {
        let numbers = match self.tcbs[id.0].phase {
            Phase::Opening(ref handshake) => handshake.numbers(),
            Phase::Synchronized(key) => return self.order(key, Order::Reset(error)),
            Phase::TimeWait(_) => None,
        };
        if let Some((seq, ack)) = numbers {
            self.counters.resets_sent += 1;
            self.send(id, Headers { seq, ack, flags: Flags::RST | Flags::ACK, ..Headers::default() });
        }
        self.abort(id, error);
    }

    /// Resets every connection, as the service stops.
    pub fn reset_all(&mut self) {
        for id in self.tcb_ids(|_| true) {
            self.reset(id, Errno::CONNRESET);
        }
    }

    /// Ends a connection without a word to the peer, and gives the program `error`.
    fn fail(&mut self, id: TcbId, error: Errno) {
        match self.tcbs[id.0].phase {
            Phase::Synchronized(key) => self.order(key, Order::Fail(error)),
            _ => self.abort(id, error),
        }
    }

    /// The same for a connection that no core has.
    fn abort(&mut self, id: TcbId, error: Errno) {
        if let Some(socket) = self.tcbs[id.0].socket {
            self.socket(socket).end.endpoint().abort(error);
            self.signal(socket, Change::all());
        }
        self.remove_tcb(id);
    }

    pub(crate) fn remove_tcb(&mut self, id: TcbId) {
        self.leave_phase(id);
        self.unsteer_flow(id);
        let tcb = self.tcbs.remove(id.0);
        self.by_tuple.remove(&tcb.tuple);
        if tcb.reserved_port {
            self.release_port(tcb.tuple.local.port);
        }
    }

    /// Gives up the timers, the next hop and the socket: all that TIME-WAIT does without.
    fn leave_phase(&mut self, id: TcbId) {
        self.leave_next_hop(id);
        self.timers.cancel(Timer::Handshake(id));
        self.timers.cancel(Timer::Expire(id));
        if let Phase::Opening(Handshake { listener: Some(listener), .. }) = self.tcbs[id.0].phase {
            self.listeners.end_handshake(listener, id);
        }
        self.listeners.set_steered_by_port(self.tcbs[id.0].tuple.local.port, id, false);
        if let Some(socket) = self.tcbs[id.0].socket.take() {
            self.detach(socket);
        }
    }

    fn unsteer_flow(&mut self, id: TcbId) {
        let tcb = &mut self.tcbs[id.0];
        if std::mem::take(&mut tcb.steered) {
            self.host.unsteer(Steering::Flow(tcb.tuple));
        }
    }

    /// Steers connections by their own four-tuples, and resets any for which that fails.
    fn steer_each(&mut self, ids: Vec<TcbId>) {
        for id in ids {
            let tcb = &mut self.tcbs[id.0];
            tcb.steered = tcb.steered || self.host.steer(Steering::Flow(tcb.tuple));
            if !tcb.steered {
                self.reset(id, Errno::CONNABORTED);
            }
        }
    }

    fn tcb_ids(&self, wanted: impl Fn(&Tcb) -> bool) -> Vec<TcbId> {
        self.tcbs.iter().filter(|(_, tcb)| wanted(tcb)).map(|(index, _)| TcbId(index)).collect()
    }

    fn timestamp(&self) -> u32 {
        self.core.flows.fast.timestamp(self.now)
    }

    /// RFC 6528: a clock that ticks every 64 ns, from a secret start for each four-tuple.
    fn initial_sequence_number(&self, tuple: &FourTuple) -> Seq {
        let ticks = u32::try_from(self.now.0 >> 6 & 0xffff_ffff).unwrap_or_default();
        Seq(keyed_hash(&self.config.secret, tuple)) + ticks
    }
}
