//! A SYN for a listener: dropped, remembered, or answered with a cookie (RFC 4987, 3.6).

use tasio_fastpath::Medium;
use tasio_wire::{Flags, Headers, Segment};

use super::cookies::{self, Jar, Verdict};
use super::{Handshake, INITIAL_RTO, PeerSyn};
use crate::outbox::Outgoing;
use crate::tcp::{Tcb, TcbId};
use crate::timers::Timer;
use crate::{Host, LOOPBACK_MTU, ListenerId, SlowPath};

impl<H: Host> SlowPath<H> {
    /// Answers a SYN for a listener. No memory of the client's is used until the peer answers back.
    pub(in crate::tcp) fn open_passively(&mut self, listener: ListenerId, syn: &Segment<'_>, port: Medium) {
        let headers = &syn.headers;
        if let Some(reason) = self.objection(listener, headers) {
            return self.drop_frame(reason);
        }
        let Some(charge) = self.charge_handshake(listener) else {
            return self.send_cookie(listener, headers, port);
        };
        let handshake = self.passive_handshake(listener, headers, port, PeerSyn::new(headers));
        let id = self.insert_passive(headers, port, handshake);
        self.listeners.begin_handshake(listener, id, charge);
        self.send_syn(id);
        self.timers.set(Timer::Handshake(id), self.now + INITIAL_RTO);
    }

    /// Why the listener cannot take this connection now, as a reason for dropping a frame.
    fn objection(&self, listener: ListenerId, headers: &Headers) -> Option<&'static str> {
        if self.lets_in(&headers.tuple, self.listeners.account(listener).user) {
            (!self.has_room(listener)).then_some("backlog_full")
        } else {
            Some("denied")
        }
    }

    fn passive_handshake(&self, id: ListenerId, headers: &Headers, port: Medium, peer: PeerSyn) -> Handshake {
        let mtu = if port == Medium::Wire { self.config.mtu } else { LOOPBACK_MTU };
        let handshake =
            self.new_handshake(&headers.tuple, mtu, self.listeners.options(id), self.listeners.account(id));
        Handshake { peer: Some(peer), listener: Some(id), ..handshake }
    }

    fn insert_passive(&mut self, headers: &Headers, port: Medium, handshake: Handshake) -> TcbId {
        let id = self.insert_tcb(Tcb::new(headers.tuple, port, Some(headers.remote_mac), handshake));
        if port == Medium::Wire && self.shares_addresses() {
            self.listeners.set_steered_by_port(headers.tuple.local.port, id, true);
        }
        id
    }

    fn jar(&self) -> Jar<'_> {
        Jar { secret: &self.config.secret, now: self.now }
    }

    fn send_cookie(&mut self, listener: ListenerId, syn: &Headers, port: Medium) {
        let Some(cookie) = self.jar().bake(syn, self.timestamp()) else {
            return self.drop_frame("backlog_full");
        };
        let handshake =
            Handshake { initial: cookie.initial, ..self.passive_handshake(listener, syn, port, cookie.peer) };
        let Headers { tuple, remote_mac, .. } = *syn;
        let answer = handshake.syn(tuple.remote.ip, cookie.timestamp);
        self.core.flows.outbox.push(
            port,
            Outgoing::Segment(Headers { local_mac: self.config.mac, remote_mac, tuple, ..answer }),
        );
        self.listeners.expect_cookies(listener, self.now + cookies::LIFE);
        self.counters.cookies_sent += 1;
    }

    /// Makes a connection from a segment that returns a cookie. Says whether it did return one, in
    /// which case it must not be answered with a reset.
    pub(in crate::tcp) fn redeem_cookie(&mut self, segment: &Segment<'_>, port: Medium) -> bool {
        let headers = &segment.headers;
        if headers.flags & (Flags::SYN | Flags::ACK | Flags::RST) != Flags::ACK {
            return false;
        }
        // Guessing is worth an attacker's while only as long as cookies are accepted at all.
        let expectant = |&id: &ListenerId| self.listeners.expects_cookies(id, self.now);
        let Some(listener) = self.listener_for(&headers.tuple).filter(expectant) else { return false };
        match (self.jar().check(headers), self.objection(listener, headers)) {
            (Verdict::Invalid, _) => return false,
            (Verdict::Early, _) => self.drop_frame("bad_handshake"),
            (Verdict::Valid(_), Some(reason)) => self.drop_frame(reason),
            (Verdict::Valid(peer), None) => {
                // The time of the SYN-ACK is not known, so it counts as repeated and gives no sample.
                let handshake = self.passive_handshake(listener, headers, port, peer);
                let id = self.insert_passive(
                    headers,
                    port,
                    Handshake { initial: headers.ack - 1, retries: 1, ..handshake },
                );
                self.counters.cookies_accepted += 1;
                // `TCP_DEFER_ACCEPT` is passed over, as on Linux: there is nowhere to wait.
                self.establish(id, peer, segment);
            }
        }
        true
    }
}
