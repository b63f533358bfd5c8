//! The three-way handshake: SYN-SENT and SYN-RECEIVED (RFC 9293, 3.10.7.3 and 3.10.7.4).

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use tasio_dataplane::mss::{MIN_MSS, mss_for, net_of_options, offered_mss};
use tasio_dataplane::{INITIAL_RTO, NewFlow, TcbId, backed_off};
use tasio_fastpath::{FlowSetup, Medium, SharedRate, SocketBuffers};
use tasio_queues::control::Refusal;
use tasio_queues::{BufferQuota, Change, SocketOption, SocketOptions, State};
use tasio_wire::{Flags, FourTuple, Headers, IpEndpoint, Mac, Segment};

use super::handshake::{Handshake, PeerSyn, WINDOW_SCALE};
use super::tcb::{Phase, Tcb};
use super::{Bound, Tcp};
use crate::accounts::Account;
use crate::arenas::Owner;
use crate::config::LOOPBACK_MTU;
use crate::host::{Host, ListenerId};
use crate::policy::Direction;
use crate::timers::{SocketId, Timer};

/// How often a SYN and a SYN-ACK are sent again, and a next hop asked for: Linux's defaults.
const SYN_RETRIES: u8 = 6;
const SYN_ACK_RETRIES: u8 = 5;
const ARP_RETRIES: u8 = 1;

/// A prepared connection gives up its port after this. A client that has waited this long takes the service for dead.
const MAX_HOLD: Duration = Duration::from_secs(10);

impl<H: Host> Tcp<'_, H> {
    pub(super) fn new_handshake(
        &self,
        tuple: &FourTuple,
        mtu: u16,
        options: &SocketOptions,
        account: &Account,
    ) -> Handshake {
        // No more may be offered than the smallest buffer that the connection could be given.
        let limit = self.env.accounts.policy.limits_of(account.user).memory;
        let quota = limit.map(|_| BufferQuota::MIN.buffer().into());
        let buffer = options.get(SocketOption::ReceiveBuffer).into_iter().chain(quota).min();
        Handshake {
            initial: self.initial_sequence_number(tuple),
            mtu,
            window: buffer.and_then(|bytes| bytes.try_into().ok()).unwrap_or(u16::MAX),
            began: self.env.now(),
            sent: self.env.now(),
            ..Handshake::default()
        }
    }

    fn active_handshake(&self, tuple: &FourTuple, mtu: u16, socket: SocketId) -> Handshake {
        let socket = &self.sockets[socket];
        let options = &socket.end.endpoint().options;
        Handshake { is_held: true, ..self.new_handshake(tuple, mtu, options, socket.account()) }
    }

    /// Prepares a connection to another client of this service.
    pub(crate) fn open_on_loopback(&mut self, socket: SocketId, tuple: FourTuple) {
        let handshake = self.active_handshake(&tuple, LOOPBACK_MTU, socket);
        self.insert_opening(socket, Tcb::new(tuple, Medium::Loopback, Some(Mac::default()), handshake));
    }

    /// Prepares a connection through the device, from `bound` or wherever the route says.
    pub(crate) fn open_on_wire(
        &mut self,
        socket: SocketId,
        bound: Bound,
        remote: IpEndpoint,
    ) -> Result<(), Refusal> {
        let route = self.env.route(remote.ip).ok_or(Refusal::NoRoute)?;
        let source = bound.ip.unwrap_or(route.source);
        if !self.env.owns(source) || source.is_v4() != remote.ip.is_v4() {
            return Err(Refusal::Unsuitable);
        }
        let tuple = self.pick_port(source, bound.port, remote).ok_or(Refusal::Exhausted)?;
        let handshake = self.active_handshake(&tuple, self.env.config.mtu, socket);
        let tcb = Tcb::new(tuple, Medium::Wire, self.use_neighbour(route.next_hop), handshake);
        let tcb = Tcb { next_hop: Some(route.next_hop), ..tcb };
        self.insert_opening(socket, tcb);
        Ok(())
    }

    fn insert_opening(&mut self, socket: SocketId, tcb: Tcb) {
        let endpoint = self.sockets[socket].end.endpoint();
        endpoint.set_addresses(tcb.tuple.local.into(), tcb.tuple.remote.into());
        endpoint.set(State::CONNECTING, true);
        let id = self.insert_tcb(Tcb { socket: Some(socket), ..tcb });
        self.env.set_timer(Timer::Handshake(id), MAX_HOLD);
        self.sockets.attach_tcb(socket, id);
    }

    /// Sends a prepared connection's first SYN.
    pub(crate) fn dial(&mut self, id: TcbId) {
        let now = self.env.now();
        let initial = self.initial_sequence_number(&self.state.tcbs[id].tuple);
        if let Some(handshake) = self.handshake(id).filter(|handshake| handshake.is_held) {
            *handshake = Handshake { is_held: false, initial, began: now, ..*handshake };
            self.send_syn(id);
            self.env.set_timer(Timer::Handshake(id), INITIAL_RTO);
        }
    }

    /// Dials a connection that was prepared, or fails it if the rules or an IPsec policy have come to forbid it since.
    pub(crate) fn dial_prepared(&mut self, socket: SocketId) {
        let Some(id) = self.sockets[socket].opening() else { return };
        let IpEndpoint { ip, port } = self.state.tcbs[id].tuple.remote;
        if self.env.accounts.policy.allows(Direction::Out, ip, port, self.sockets[socket].account().user)
            && !self.env.host.needs_ipsec(IpEndpoint { ip, port })
        {
            self.dial(id);
        } else if self.handshake(id).is_some_and(|handshake| handshake.is_held) {
            self.env.counters.denied += 1;
            self.fail(id, Errno::PERM);
        }
    }

    fn handshake(&mut self, id: TcbId) -> Option<&mut Handshake> {
        if let Phase::Opening(handshake) = &mut self.state.tcbs[id].phase { Some(handshake) } else { None }
    }

    pub(super) fn send_syn(&mut self, id: TcbId) {
        let now = self.env.now();
        let clock = self.timestamp();
        let ip = self.state.tcbs[id].tuple.remote.ip;
        let Some(handshake) = self.handshake(id).filter(|handshake| !handshake.is_held) else { return };
        handshake.sent = now;
        let syn = handshake.syn(ip, clock);
        self.send(id, syn);
    }

    pub(crate) fn handle_handshake_timer(&mut self, id: TcbId) {
        self.recheck_next_hop(id);
        let unresolved = self.state.tcbs[id].remote_mac.is_none();
        let now = self.env.now();
        let options = self.state.tcbs[id].socket.map(|socket| &self.sockets[socket].end.endpoint().options);
        let millis = options.and_then(|options| options.enabled(SocketOption::UserTimeout));
        let timeout = millis.map(Duration::from_millis);
        let deferral = self.deferral(id);
        let Some(handshake) = self.handshake(id) else { return };
        if handshake.is_held {
            return self.fail(id, Errno::TIMEDOUT);
        }
        let max_retries = if handshake.listener.is_some() { SYN_ACK_RETRIES } else { SYN_RETRIES };
        let retries = handshake.retries;
        let waited = now - handshake.began;
        handshake.retries = retries.saturating_add(1);
        if unresolved && retries >= ARP_RETRIES {
            return self.fail(id, Errno::HOSTUNREACH);
        }
        // A deferred connection gets one more SYN-ACK after its time is up, to be accepted by.
        let wait = backed_off(INITIAL_RTO, retries.saturating_add(1));
        let exhausted = retries >= max_retries && (deferral.is_zero() || waited > deferral + wait);
        if exhausted || timeout.is_some_and(|timeout| waited >= timeout) {
            return self.fail(id, Errno::TIMEDOUT);
        }
        self.send_syn(id);
        self.env.set_timer(Timer::Handshake(id), timeout.map_or(wait, |timeout| wait.min(timeout - waited)));
    }

    /// How long `TCP_DEFER_ACCEPT` holds back a connection that has sent no data.
    fn deferral(&mut self, id: TcbId) -> Duration {
        let listener = self.handshake(id).and_then(|handshake| handshake.listener);
        let seconds =
            listener.and_then(|listener| self.listeners.options(listener).get(SocketOption::DeferAccept));
        Duration::from_secs(seconds.unwrap_or(0).min(3600))
    }

    pub(super) fn handle_opening(&mut self, id: TcbId, segment: &Segment<'_>) {
        let Some(&mut Handshake { initial, peer, is_held: false, .. }) = self.handshake(id) else {
            return self.env.drop_frame("no_connection");
        };
        let Headers { flags, ack, .. } = segment.headers;
        if flags.contains(Flags::ACK) && ack != initial + 1 && !(flags.contains(Flags::RST) && peer.is_some())
        {
            self.env.drop_frame("bad_handshake");
            if self.state.tcbs[id].challenges.allows_challenge(self.env.now()) {
                self.refuse(segment, self.state.tcbs[id].medium);
            }
            return;
        }
        match peer {
            None => self.handle_syn_sent(id, segment),
            Some(peer) => self.handle_syn_received(id, peer, segment),
        }
    }

    fn handle_syn_sent(&mut self, id: TcbId, segment: &Segment<'_>) {
        let headers = &segment.headers;
        if headers.flags.contains(Flags::RST | Flags::ACK) {
            return self.fail(id, Errno::CONNREFUSED);
        }
        if headers.flags & (Flags::SYN | Flags::RST) != Flags::SYN {
            return self.env.drop_frame("bad_handshake");
        }
        let peer = PeerSyn::new(headers);
        if headers.flags.contains(Flags::ACK) {
            return self.establish(id, peer, segment);
        }
        // Both ends opened at once (RFC 9293, 3.5).
        if let Some(handshake) = self.handshake(id) {
            handshake.peer = Some(peer);
        }
        self.send_syn(id);
    }

    fn handle_syn_received(&mut self, id: TcbId, peer: PeerSyn, segment: &Segment<'_>) {
        let Headers { flags, seq, .. } = segment.headers;
        let now = self.env.now();
        let deferral = self.deferral(id);
        let Some(handshake) = self.handshake(id) else { return };
        let deferred = segment.seq_len() == 0 && now - handshake.began < deferral;
        let acceptable = if flags.contains(Flags::SYN) {
            seq == peer.initial
        } else {
            seq.is_within(peer.initial + 1, u32::from(handshake.window) + 1)
        };
        if flags.contains(Flags::RST) && seq == peer.initial + 1 {
            self.fail(id, Errno::CONNREFUSED);
        } else if flags.contains(Flags::RST) {
            self.env.drop_frame("bad_handshake");
        } else if !acceptable || flags & (Flags::SYN | Flags::ACK) == Flags::SYN {
            // Our SYN-ACK was lost, or this SYN is a new one, whose sender will reset ours.
            handshake.retries = handshake.retries.max(1);
            if self.state.tcbs[id].challenges.allows_challenge(now) {
                self.send_syn(id);
            }
        } else if !flags.contains(Flags::ACK) {
            self.env.drop_frame("bad_handshake");
        } else if !deferred {
            self.establish(id, peer, segment);
        }
    }

    /// Hands a connection whose SYN `segment` acknowledges to the fast path, and to the program.
    pub(super) fn establish(&mut self, id: TcbId, peer: PeerSyn, segment: &Segment<'_>) {
        let Tcb { tuple, medium, socket: connecting, .. } = self.state.tcbs[id];
        let Some(&mut Handshake { initial, listener, mtu, window, retries, sent, .. }) = self.handshake(id)
        else {
            return;
        };
        let socket = match listener.map(|listener| self.create_accepted(listener, &tuple)) {
            // The peer sends again, as it does for Linux when the queue is full.
            Some(Err(Refusal::Backlog)) => return self.env.drop_frame("backlog_full"),
            Some(Err(_)) => return self.reset(id, Errno::NOMEM),
            Some(Ok(socket)) => socket,
            None => connecting.expect("an active open has a socket"),
        };
        let route_mtu = self.follow_route(id);

        let our_mss = mss_for(mtu.min(route_mtu), tuple.remote.ip);
        let mss = offered_mss(&peer.options, tuple.remote.ip).clamp(MIN_MSS, our_mss);
        let is_syn = segment.headers.flags.contains(Flags::SYN);
        let send_scale = peer.options.window_scale.unwrap_or(0);
        let setup = FlowSetup {
            tuple,
            medium,
            remote_mac: self.state.tcbs[id].remote_mac.unwrap_or(segment.headers.remote_mac),
            buffers: SocketBuffers::Streams(self.sockets[socket].end.reversed()),
            send_next: initial + 1,
            receive_next: peer.initial + 1,
            // A SYN's window is not scaled (RFC 7323, 2.2).
            send_window: u32::from(segment.headers.window) << if is_syn { 0 } else { send_scale },
            receive_window: window.into(),
            send_scale,
            receive_scale: peer.options.window_scale.map_or(0, |_| WINDOW_SCALE),
            mss: net_of_options(mss, peer.options.timestamps.is_some()),
            timestamp: peer.options.timestamps.map(|theirs| theirs.value),
            sack: peer.options.sack_permitted,
            ecn: peer.ecn,
            timestamp_offset: 0,
            avoids_bulk: false,
        };
        let rtt = (retries == 0 && self.deferral(id).is_zero()).then(|| self.env.now() - sent);
        let shared_rate = self.shared_rate(self.sockets[socket].account().user);
        let flow = NewFlow { setup, rtt, mtu: route_mtu, congestion: None, shared_rate };
        self.env.core.install(id, flow, Some(segment), None);
        self.env.timers.cancel(Timer::Handshake(id));
        self.state.tcbs[id].socket = Some(socket);
        self.state.tcbs[id].phase = Phase::Synchronized;
        self.sockets.attach_flow(self.env, socket, id);
        if let Some(listener) = listener {
            self.env.counters.accepted += 1;
            self.listeners.end_handshake(listener, id);
            self.listeners.offer(&mut self.env.host, listener, socket, self.sockets[socket].place);
        } else {
            self.env.counters.connected += 1;
            self.sockets[socket].end.endpoint().set(State::CONNECTING, false);
            self.sockets.signal(self.env, socket, Change::all());
        }
    }

    /// Makes the socket for a connection that a listener is about to offer.
    fn create_accepted(&mut self, id: ListenerId, tuple: &FourTuple) -> Result<SocketId, Refusal> {
        if !self.listeners.has_room(self.env, id) {
            return Err(Refusal::Backlog);
        }
        let owner = Owner::Listener(id);
        let options = Some(self.listeners.options(id));
        let socket = self.sockets.create(self.env, owner, self.listeners.account(id), options)?;
        self.sockets[socket].end.endpoint().set_addresses(tuple.local.into(), tuple.remote.into());
        Ok(socket)
    }

    /// The rate that the flows of this user share, if there is a limit.
    pub(super) fn shared_rate(&mut self, user: u32) -> Option<Arc<SharedRate>> {
        let now = self.env.now();
        let limit = self.env.accounts.policy.limits_of(user).bandwidth?;
        // A rate is forgotten only once its debt has cleared, or closing every flow would cancel that.
        self.state.shared_rates.retain(|_, rate| Arc::strong_count(rate) > 1 || rate.spent_until() > now);
        Some(self.state.shared_rates.entry(user).or_insert_with(|| SharedRate::new(limit, now)).clone())
    }
}
