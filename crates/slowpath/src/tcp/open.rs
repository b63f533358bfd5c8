//! The three-way handshake: SYN-SENT and SYN-RECEIVED (RFC 9293, 3.10.7.3 and 3.10.7.4).

mod cookies;
mod passive;

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use tasio_fastpath::{FlowSetup, Instant, Medium, SharedRate};
use tasio_queues::control::Refusal;
use tasio_queues::{BufferQuota, Change, SocketOption, SocketOptions, State};
use tasio_wire::{
    Flags, FlowGroup, FourTuple, Headers, Ip, IpEndpoint, Mac, Segment, Seq, TcpOptions, Timestamps,
};

use super::mss::{MIN_MSS, mss_for, net_of_options, offered_mss};
use super::rtt::{INITIAL_RTO, backed_off};
use super::{Phase, Tcb, TcbId};
use crate::clients::SocketId;
use crate::flows::FlowKey;
use crate::timers::Timer;
use crate::{Account, Direction, Host, LOOPBACK_MTU, ListenerId, SlowPath, Steering};

/// Enough to advertise the largest buffer.
const WINDOW_SCALE: u8 = 7;

/// How often a SYN and a SYN-ACK are sent again, and a next hop asked for: Linux's defaults.
const SYN_RETRIES: u8 = 6;
const SYN_ACK_RETRIES: u8 = 5;
const ARP_RETRIES: u8 = 1;

/// A prepared connection gives up its port after this. A client that was so slow takes us for dead.
const MAX_HOLD: Duration = Duration::from_secs(10);

/// The flags with which a SYN asks for ECN (RFC 3168, 6.1.1).
const ASKS_FOR_ECN: Flags = Flags::ECE.union(Flags::CWR);

pub(super) struct Handshake {
    /// ISS.
    pub(super) initial: Seq,
    /// Absent in SYN-SENT.
    peer: Option<PeerSyn>,
    /// Absent in an active open.
    pub(super) listener: Option<ListenerId>,
    mtu: u16,
    window: u16,
    /// Whether it was prepared, and its program has yet to ask for the first SYN.
    pub(super) is_held: bool,
    retries: u8,
    began: Instant,
    /// When the latest SYN went.
    sent: Instant,
}

/// What the peer's SYN said.
#[derive(Clone, Copy)]
struct PeerSyn {
    /// IRS.
    initial: Seq,
    options: TcpOptions,
    ecn: bool,
}

impl PeerSyn {
    fn new(headers: &Headers) -> Self {
        let wanted = if headers.flags.contains(Flags::ACK) { Flags::ECE } else { ASKS_FOR_ECN };
        Self { initial: headers.seq, options: headers.options, ecn: headers.flags & ASKS_FOR_ECN == wanted }
    }
}

impl Handshake {
    /// SND.NXT and RCV.NXT, once there is a peer to tell.
    pub(super) fn numbers(&self) -> Option<(Seq, Seq)> {
        self.peer.map(|peer| (self.initial + 1, peer.initial + 1))
    }

    /// A SYN that offers every option, or a SYN-ACK with those that the peer offered.
    fn syn(&self, ip: Ip, clock: u32) -> Headers {
        let mut syn =
            Headers { seq: self.initial, flags: Flags::SYN, window: self.window, ..Headers::default() };
        syn.options.mss = Some(mss_for(self.mtu, ip));
        if let Some(peer) = self.peer {
            syn.ack = peer.initial + 1;
            syn.flags |= if peer.ecn { Flags::ACK | Flags::ECE } else { Flags::ACK };
            syn.options.window_scale = peer.options.window_scale.and(Some(WINDOW_SCALE));
            syn.options.sack_permitted = peer.options.sack_permitted;
            syn.options.timestamps =
                peer.options.timestamps.map(|theirs| Timestamps { value: clock, echo: theirs.value });
        } else {
            // RFC 3168, 6.1.1.1: some paths drop a SYN that asks for ECN, so only the first does.
            syn.flags.set(ASKS_FOR_ECN, self.retries == 0);
            syn.options.window_scale = Some(WINDOW_SCALE);
            syn.options.sack_permitted = true;
            syn.options.timestamps = Some(Timestamps { value: clock, echo: 0 });
        }
        syn
    }
}

impl<H: Host> SlowPath<H> {
    fn new_handshake(
        &self,
        tuple: &FourTuple,
        mtu: u16,
        options: &SocketOptions,
        account: &Account,
    ) -> Handshake {
        // No more may be offered than the smallest buffer that the connection could be given.
        let quota =
            self.config.policy.limits_of(account.user).memory.map(|_| BufferQuota::MIN.buffer().into());
        let buffer = options.get(SocketOption::ReceiveBuffer).into_iter().chain(quota).min();
        Handshake {
            initial: self.initial_sequence_number(tuple),
            peer: None,
            listener: None,
            mtu,
            window: buffer.and_then(|bytes| bytes.try_into().ok()).unwrap_or(u16::MAX),
            is_held: false,
            retries: 0,
            began: self.now,
            sent: self.now,
        }
    }

    fn active_handshake(&self, tuple: &FourTuple, mtu: u16, socket: SocketId) -> Handshake {
        let socket = self.socket(socket);
        Handshake {
            is_held: true,
            ..self.new_handshake(tuple, mtu, &socket.end.endpoint().options, socket.account())
        }
    }

    /// Prepares a connection to another client of this service.
    pub(crate) fn open_on_loopback(&mut self, socket: SocketId, tuple: FourTuple) -> TcbId {
        let handshake = self.active_handshake(&tuple, LOOPBACK_MTU, socket);
        self.insert_opening(socket, Tcb::new(tuple, Medium::Loopback, Some(Mac::default()), handshake))
    }

    /// Prepares a connection through the device, from `bound` or wherever the route says.
    pub(crate) fn open_on_wire(
        &mut self,
        socket: SocketId,
        bound: Option<IpEndpoint>,
        remote: IpEndpoint,
    ) -> Result<TcbId, Refusal> {
        let route = self.route(remote.ip).ok_or(Refusal::NoRoute)?;
        let source = bound
            .filter(|bound| !std::net::IpAddr::from(bound.ip).is_unspecified())
            .map_or(route.source, |bound| bound.ip);
        let shared = self.shares_addresses();
        let tuple = match bound.map_or(0, |bound| bound.port) {
            // The kernel may use a port that is merely bound, and picks routes by source too.
            port if shared && (port != 0 || source != route.source) => return Err(Refusal::Unsuitable),
            _ if shared => self.pick_reserved_port(source, remote, &self.socket(socket).account().clone()),
            _ if !self.owns(source) || source.is_v4() != remote.ip.is_v4() => {
                return Err(Refusal::Unsuitable);
            }
            0 => self.pick_port(source, remote),
            port => Some(FourTuple { local: IpEndpoint { ip: source, port }, remote })
                .filter(|tuple| self.vacate(tuple)),
        };
        let tuple = tuple.ok_or(Refusal::Exhausted)?;
        if shared && !self.host.steer(Steering::Flow(tuple)) {
            self.release_port(tuple.local.port);
            return Err(Refusal::Exhausted);
        }
        let handshake = self.active_handshake(&tuple, route.mtu.min(self.config.mtu), socket);
        let tcb = Tcb::new(tuple, Medium::Wire, self.use_neighbour(route.next_hop), handshake);
        Ok(self.insert_opening(
            socket,
            Tcb { next_hop: Some(route.next_hop), steered: shared, reserved_port: shared, ..tcb },
        ))
    }

    fn insert_opening(&mut self, socket: SocketId, tcb: Tcb) -> TcbId {
        let endpoint = self.socket(socket).end.endpoint();
        endpoint.set_addresses(tcb.tuple.local.into(), tcb.tuple.remote.into());
        endpoint.set(State::CONNECTING, true);
        let id = self.insert_tcb(Tcb { socket: Some(socket), ..tcb });
        self.timers.set(Timer::Handshake(id), self.now + MAX_HOLD);
        id
    }

    /// Sends a prepared connection's first SYN.
    pub(crate) fn dial(&mut self, id: TcbId) {
        let (now, initial) = (self.now, self.initial_sequence_number(&self.tcbs[id.0].tuple));
        if let Some(handshake) = self.handshake(id).filter(|handshake| handshake.is_held) {
            (handshake.is_held, handshake.initial, handshake.began) = (false, initial, now);
            self.send_syn(id);
            self.timers.set(Timer::Handshake(id), now + INITIAL_RTO);
        }
    }

    /// Fails a connection that was prepared, if the rules have come to forbid it since.
    pub(crate) fn dial_if_allowed(&mut self, id: TcbId, user: u32) {
        let IpEndpoint { ip, port } = self.tcbs[id.0].tuple.remote;
        if self.config.policy.allows(Direction::Out, ip, port, user) {
            self.dial(id);
        } else if self.handshake(id).is_some_and(|handshake| handshake.is_held) {
            self.counters.denied += 1;
            self.fail(id, Errno::PERM);
        }
    }

    fn handshake(&mut self, id: TcbId) -> Option<&mut Handshake> {
        match &mut self.tcbs[id.0].phase {
            Phase::Opening(handshake) => Some(handshake),
            _ => None,
        }
    }

    pub(super) fn send_syn(&mut self, id: TcbId) {
        let (now, clock, ip) = (self.now, self.timestamp(), self.tcbs[id.0].tuple.remote.ip);
        let Some(handshake) = self.handshake(id).filter(|handshake| !handshake.is_held) else { return };
        handshake.sent = now;
        let syn = handshake.syn(ip, clock);
        self.send(id, syn);
    }

    fn user_timeout(&self, id: TcbId) -> Option<Duration> {
        let options = &self.socket(self.tcbs[id.0].socket?).end.endpoint().options;
        options.enabled(SocketOption::UserTimeout).map(Duration::from_millis)
    }

    pub(crate) fn handle_handshake_timer(&mut self, id: TcbId) {
        self.doubt_next_hop(id);
        let (unresolved, now) = (self.tcbs[id.0].remote_mac.is_none(), self.now);
        let (patience, deferral) = (self.user_timeout(id), self.deferral(id));
        let Some(handshake) = self.handshake(id) else { return };
        if handshake.is_held {
            return self.fail(id, Errno::TIMEDOUT);
        }
        let most = if handshake.listener.is_some() { SYN_ACK_RETRIES } else { SYN_RETRIES };
        let (retries, waited) = (handshake.retries, now - handshake.began);
        handshake.retries = retries.saturating_add(1);
        if unresolved && retries >= ARP_RETRIES {
            return self.fail(id, Errno::HOSTUNREACH);
        }
        // A deferred connection gets one more SYN-ACK after its time is up, to be accepted by.
        let wait = backed_off(INITIAL_RTO, retries.saturating_add(1));
        let exhausted = retries >= most && (deferral.is_zero() || waited > deferral + wait);
        if exhausted || patience.is_some_and(|patience| waited >= patience) {
            return self.fail(id, Errno::TIMEDOUT);
        }
        self.send_syn(id);
        self.timers
            .set(Timer::Handshake(id), now + patience.map_or(wait, |patience| wait.min(patience - waited)));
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
            return self.drop_frame("no_connection");
        };
        let Headers { flags, ack, .. } = segment.headers;
        if flags.contains(Flags::ACK) && ack != initial + 1 && !(flags.contains(Flags::RST) && peer.is_some())
        {
            self.drop_frame("bad_handshake");
            if self.tcbs[id.0].challenges.allows_challenge(self.now) {
                self.refuse(segment, self.tcbs[id.0].port);
            }
            return;
        }
        match peer {
            None => self.handle_syn_sent(id, segment),
            Some(peer) => self.handle_syn_received(id, peer, segment),
        }
    }

    fn handle_syn_sent(&mut self, id: TcbId, segment: &Segment<'_>) {
        let (headers, acknowledges) = (&segment.headers, segment.headers.flags.contains(Flags::ACK));
        if headers.flags.contains(Flags::RST | Flags::ACK) {
            return self.fail(id, Errno::CONNREFUSED);
        }
        if headers.flags & (Flags::SYN | Flags::RST) != Flags::SYN {
            return self.drop_frame("bad_handshake");
        }
        let peer = PeerSyn::new(headers);
        if acknowledges {
            return self.establish(id, peer, segment);
        }
        // Both ends opened at once (RFC 9293, 3.5).
        self.handshake(id).into_iter().for_each(|handshake| handshake.peer = Some(peer));
        self.send_syn(id);
    }

    fn handle_syn_received(&mut self, id: TcbId, peer: PeerSyn, segment: &Segment<'_>) {
        let (Headers { flags, seq, .. }, now, deferral) = (segment.headers, self.now, self.deferral(id));
        let Some(handshake) = self.handshake(id) else { return };
        let deferred = segment.seq_len() == 0 && now - handshake.began < deferral;
        let acceptable = if flags.contains(Flags::SYN) {
            seq == peer.initial
        } else {
            seq.is_within(peer.initial + 1, u32::from(handshake.window) + 1)
        };
        if flags.contains(Flags::RST) {
            if seq == peer.initial + 1 {
                self.fail(id, Errno::CONNREFUSED)
            } else {
                self.drop_frame("bad_handshake")
            }
        } else if !acceptable || flags & (Flags::SYN | Flags::ACK) == Flags::SYN {
            // Our SYN-ACK was lost, or this SYN is a new one, whose sender will reset ours.
            handshake.retries = handshake.retries.max(1);
            if self.tcbs[id.0].challenges.allows_challenge(now) {
                self.send_syn(id);
            }
        } else if !flags.contains(Flags::ACK) {
            self.drop_frame("bad_handshake");
        } else if !deferred {
            self.establish(id, peer, segment);
        }
    }

    /// Hands a connection whose SYN `segment` acknowledges to the fast path, and to the program.
    fn establish(&mut self, id: TcbId, peer: PeerSyn, segment: &Segment<'_>) {
        let (now, Tcb { tuple, port, socket, .. }) = (self.now, &self.tcbs[id.0]);
        let (tuple, port, connecting) = (*tuple, *port, *socket);
        let Some(&mut Handshake { initial, listener, mtu, window, retries, sent, .. }) = self.handshake(id)
        else {
            return;
        };
        let socket = match listener.map(|listener| self.seat_connection(listener, id, &tuple)) {
            // The peer sends again, as it does for Linux when the queue is full.
            Some(Err(Refusal::Backlog)) => return self.drop_frame("backlog_full"),
            Some(Err(_)) => return self.reset(id, Errno::NOMEM),
            Some(Ok(socket)) => socket,
            None => connecting.expect("an active open has a socket"),
        };
        let route_mtu = self.follow_route(id);

        // A SYN's window is not scaled (RFC 7323, 2.2).
        let their_mss = offered_mss(&peer.options, tuple.remote.ip);
        let is_syn = segment.headers.flags.contains(Flags::SYN);
        let send_scale = peer.options.window_scale.unwrap_or(0);
        let setup = FlowSetup {
            tuple,
            medium: port,
            remote_mac: self.tcbs[id.0].remote_mac.unwrap_or(segment.headers.remote_mac),
            end: self.socket(socket).end.reversed(),
            send_next: initial + 1,
            receive_next: peer.initial + 1,
            send_window: u32::from(segment.headers.window) << if is_syn { 0 } else { send_scale },
            receive_window: window.into(),
            send_scale,
            receive_scale: peer.options.window_scale.map_or(0, |_| WINDOW_SCALE),
            mss: net_of_options(
                their_mss.clamp(MIN_MSS, mss_for(mtu.min(route_mtu), tuple.remote.ip)),
                peer.options.timestamps.is_some(),
            ),
            timestamp: peer.options.timestamps.map(|theirs| theirs.value),
            sack: peer.options.sack_permitted,
            ecn: peer.ecn,
        };
        let rtt = (retries == 0 && self.deferral(id).is_zero()).then(|| now - sent);
        let key = FlowKey { tcb: id, group: (port == Medium::Wire).then(|| FlowGroup::of(&tuple)) };
        let (shared_rate, flows) = (self.shared_rate(socket), &mut self.core.flows);
        let flow = flows.install(key, setup, rtt, route_mtu);
        shared_rate.into_iter().for_each(|rate| flows.fast.share_rate(flow, rate));
        if is_syn {
            flows.fast.acknowledge(flow);
        } else {
            flows.fast.handle_segment(flow, segment, port, now);
        }
        self.send_to_owner(key, flow);
        self.timers.cancel(Timer::Handshake(id));
        (self.tcbs[id.0].socket, self.tcbs[id.0].phase) = (Some(socket), Phase::Synchronized(key));
        self.attach_flow(socket, key);
        if let Some(listener) = listener {
            self.counters.accepted += 1;
            self.listeners.end_handshake(listener, id);
            self.offer(listener, socket);
        } else {
            self.counters.connected += 1;
            self.socket(socket).end.endpoint().set(State::CONNECTING, false);
            self.signal(socket, Change::all());
        }
    }

    /// The rate that the flows of this socket's user share, if there is a limit.
    fn shared_rate(&mut self, socket: SocketId) -> Option<Arc<SharedRate>> {
        let (user, now) = (self.socket(socket).account().user, self.now);
        let limit = self.config.policy.limits_of(user).bandwidth?;
        // A rate is forgotten only once its debt has cleared, or closing every flow would cancel that.
        self.shared_rates.retain(|_, rate| Arc::strong_count(rate) > 1 || rate.spent_until() > now);
        Some(self.shared_rates.entry(user).or_insert_with(|| SharedRate::new(limit, now)).clone())
    }
}
