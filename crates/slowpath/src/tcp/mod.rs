//! TCP's state machine (RFC 9293), before and after the time that a connection spends on a core.
//!
//! `open` and `passive` have the handshakes, and `time_wait` has the end. `path` deals with the network
//! between the two ends. `takeover` has the connections that the kernel opens and ends.

mod cookies;
mod handshake;
mod open;
mod passive;
mod path;
mod ports;
mod takeover;
mod tcb;
mod throttle;
mod time_wait;

use std::sync::Arc;

use foldhash::HashMap;
use rustix::io::Errno;
use tasio_dataplane::{Ending, Order, TcbId};
use tasio_fastpath::{Medium, SharedRate};
use tasio_queues::Change;
use tasio_wire::{Flags, FourTuple, Headers, Segment, Seq};

use self::handshake::Handshake;

pub(crate) use self::ports::Bound;
use self::ports::Ports;
pub use self::takeover::ForKernel;
use self::tcb::{Phase, Tcb, TcbTable};
use self::throttle::Throttle;
use crate::env::Env;
use crate::host::Host;
use crate::listeners::Listeners;
use crate::neighbours::Neighbours;
use crate::policy::Policy;
use crate::sockets::Sockets;
use crate::timers::{SocketId, Timer};

/// All that TCP remembers.
#[derive(Default)]
pub(crate) struct Connections {
    tcbs: TcbTable,
    ports: Ports,
    /// The rates of the users who have a limit on bandwidth.
    shared_rates: HashMap<u32, Arc<SharedRate>>,
    resets: Throttle,
}

impl Connections {
    pub(crate) fn len(&self) -> usize {
        self.tcbs.len()
    }

    /// A connection's socket, if the connection still exists and has one.
    pub(crate) fn socket_of(&self, id: TcbId) -> Option<SocketId> {
        self.tcbs.get(id)?.socket
    }

    /// A connection's four-tuple and path, unless it has only been prepared.
    pub(crate) fn name_of(&self, id: TcbId) -> Option<(FourTuple, &'static str)> {
        let Tcb { tuple, medium, phase, .. } = &self.tcbs[id];
        let path = if *medium == Medium::Wire { "device" } else { "loopback" };
        (!matches!(phase, Phase::Opening(Handshake { is_held: true, .. }))).then_some((*tuple, path))
    }

    /// The user whose connection has this name, or whose listener would take it.
    pub(crate) fn user_of(
        &self,
        env: &Env<impl Host>,
        sockets: &Sockets,
        listeners: &Listeners,
        tuple: &FourTuple,
    ) -> Option<u32> {
        let listener = match self.tcbs.find(tuple).map(|id| &self.tcbs[id]) {
            Some(&Tcb { socket: Some(socket), .. }) => return Some(sockets[socket].account().user),
            Some(Tcb { phase: Phase::Opening(handshake), .. }) => handshake.listener,
            Some(tcb) => return tcb.charge.as_ref().map(|charge| charge.account().user),
            None => listeners.listener_for(env, tuple).filter(|_| env.is_here(tuple.local.ip)),
        };
        Some(listeners.account(listener?).user)
    }

    pub(crate) fn set_rates(&self, policy: &Policy) {
        self.shared_rates.iter().for_each(|(&user, rate)| rate.set(policy.limits_of(user).bandwidth));
    }
}

/// The connections, together with the parts of the slow path that their state machine calls.
pub(crate) struct Tcp<'a, H> {
    pub(crate) state: &'a mut Connections,
    pub(crate) env: &'a mut Env<H>,
    pub(crate) sockets: &'a mut Sockets,
    pub(crate) listeners: &'a mut Listeners,
    pub(crate) neighbours: &'a mut Neighbours,
}

impl<H: Host> Tcp<'_, H> {
    /// A segment that its core had no flow for, and the frame that it came in.
    pub(crate) fn handle_segment(&mut self, segment: &Segment<'_>, frame: &[u8], medium: Medium) {
        let tuple = segment.headers.tuple;
        if medium == Medium::Wire && !self.is_for_us(&tuple) {
            return self.env.drop_frame("not_for_us");
        }
        let Some(id) = self.state.tcbs.find(&tuple) else { return self.handle_unmatched(segment, medium) };
        match &self.state.tcbs[id] {
            tcb if tcb.medium != medium => self.env.drop_frame("not_for_us"),
            Tcb { phase: Phase::Opening(_), .. } => self.handle_opening(id, segment),
            // It has raced the handshake's end, or has come by another shard's queue.
            Tcb { phase: Phase::Synchronized, .. } => self.env.forward_frame(id, frame),
            Tcb { phase: Phase::TimeWait(..), .. } => self.handle_time_wait(id, segment),
        }
    }

    /// The wire reaches only the device's addresses, and never from one of this host's own.
    fn is_for_us(&self, tuple: &FourTuple) -> bool {
        let (local, remote) = (tuple.local.ip, tuple.remote.ip);
        self.env.owns(local) && (remote.is_routable() || remote.is_scoped()) && !self.env.is_here(remote)
    }

    /// RFC 9293, 3.10.7.1 and 3.10.7.2: the CLOSED and LISTEN states.
    fn handle_unmatched(&mut self, segment: &Segment<'_>, medium: Medium) {
        let Headers { flags, tuple, .. } = segment.headers;
        if flags & (Flags::SYN | Flags::ACK | Flags::RST | Flags::FIN) == Flags::SYN
            && let Some(listener) = self.listeners.listener_for(self.env, &tuple)
        {
            return self.open_passively(listener, segment, medium);
        }
        if !self.redeem_cookie(segment, medium) {
            self.env.drop_frame("no_connection");
            let mut is_allowed = || self.state.resets.allows_reset(&self.env.config, self.env.now());
            if !flags.contains(Flags::RST) && (medium == Medium::Loopback || is_allowed()) {
                self.refuse(segment, medium);
            }
        }
    }

    /// Answers a segment with a reset that its sender will accept (RFC 9293, 3.5.2).
    fn refuse(&mut self, segment: &Segment<'_>, medium: Medium) {
        let Headers { flags, tuple, remote_mac, seq, ack, .. } = segment.headers;
        if flags.contains(Flags::RST) {
            return;
        }
        let reset = Headers { remote_mac, tuple, ..Headers::default() };
        let reset = if flags.contains(Flags::ACK) {
            Headers { seq: ack, flags: Flags::RST, ..reset }
        } else {
            Headers { ack: seq + segment.seq_len(), flags: Flags::RST | Flags::ACK, ..reset }
        };
        self.env.counters.resets_sent += 1;
        self.env.send_segment(medium, reset);
    }

    /// Sends a segment with no data. The addresses are filled in here.
    fn send(&mut self, id: TcbId, headers: Headers) {
        let Tcb { tuple, medium, remote_mac: Some(remote_mac), .. } = self.state.tcbs[id] else { return };
        self.env.send_segment(medium, Headers { remote_mac, tuple, ..headers });
    }

    fn insert_tcb(&mut self, tcb: Tcb) -> TcbId {
        let id = self.state.tcbs.insert(tcb);
        if let Some(next_hop) = self.state.tcbs[id].next_hop {
            self.neighbours.add_user(next_hop, id);
        }
        id
    }

    /// RFC 9293's ABORT: resets the peer, and gives the program `error`. The connection may be gone already.
    pub(crate) fn reset(&mut self, id: TcbId, error: Errno) {
        let Some(tcb) = self.state.tcbs.get(id) else { return };
        let numbers = match tcb.phase {
            Phase::Opening(ref handshake) => handshake.numbers(),
            Phase::Synchronized => return self.env.core.order(id, Order::Reset(error)),
            Phase::TimeWait(..) => None,
        };
        if let Some((seq, ack)) = numbers {
            self.env.counters.resets_sent += 1;
            self.send(id, Headers { seq, ack, flags: Flags::RST | Flags::ACK, ..Headers::default() });
        }
        self.abort(id, error);
    }

    /// Resets every connection, as the service stops.
    pub(crate) fn reset_all(&mut self) {
        for id in self.state.tcbs.ids(|_| true) {
            self.reset(id, Errno::CONNRESET);
        }
    }

    /// Ends a connection without sending anything, and gives the program `error`.
    fn fail(&mut self, id: TcbId, error: Errno) {
        match self.state.tcbs[id].phase {
            Phase::Synchronized => self.env.core.order(id, Order::Fail(error)),
            _ => self.abort(id, error),
        }
    }

    /// The same for a connection that no core has.
    fn abort(&mut self, id: TcbId, error: Errno) {
        if let Some(socket) = self.state.tcbs[id].socket {
            self.sockets[socket].end.endpoint().abort(error);
            self.sockets.signal(self.env, socket, Change::all());
        }
        self.remove_tcb(id);
    }

    /// A core has reported the end of a connection's flow.
    pub(crate) fn handle_ending(&mut self, id: TcbId, ending: Ending) {
        self.env.counters.resets_sent += u64::from(matches!(ending, Ending::ResetSent(_)));
        self.env.counters.resets_received += u64::from(matches!(ending, Ending::ResetReceived(_)));
        match ending {
            Ending::Closed => self.remove_tcb(id),
            Ending::TimeWait(numbers) => self.enter_time_wait(id, numbers),
            Ending::Failed(error) | Ending::ResetSent(error) | Ending::ResetReceived(error) => {
                self.abort(id, error)
            }
        }
    }

    pub(crate) fn remove_tcb(&mut self, id: TcbId) {
        self.leave_phase(id);
        self.state.tcbs.remove(id);
    }

    /// Gives up the timers, the next hop and the socket: all that TIME-WAIT does without.
    fn leave_phase(&mut self, id: TcbId) {
        self.leave_next_hop(id);
        self.env.timers.cancel(Timer::Handshake(id));
        self.env.timers.cancel(Timer::Expire(id));
        if let Phase::Opening(Handshake { listener: Some(listener), .. }) = self.state.tcbs[id].phase {
            self.listeners.end_handshake(listener, id);
        }
        if let Some(socket) = self.state.tcbs[id].socket.take() {
            self.sockets.detach(self.env, socket);
        }
    }

    fn timestamp(&self) -> u32 {
        self.env.core.fast_path().timestamp(self.env.now())
    }

    /// RFC 6528: a clock that ticks every 64 ns, from a secret start for each four-tuple.
    fn initial_sequence_number(&self, tuple: &FourTuple) -> Seq {
        let ticks = u32::try_from(self.env.now().0 >> 6 & 0xffff_ffff).unwrap_or_default();
        Seq(self.env.config.keyed_hash(tuple)) + ticks
    }
}
