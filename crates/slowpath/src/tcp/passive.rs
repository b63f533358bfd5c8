//! A SYN for a listener: dropped, remembered, or answered with a cookie (RFC 4987, 3.6).

use tasio_dataplane::{INITIAL_RTO, TcbId};
use tasio_fastpath::Medium;
use tasio_wire::{Flags, Headers, Segment};

use super::Tcp;
use super::cookies::{self, Verdict};
use super::handshake::{Handshake, PeerSyn};
use super::tcb::Tcb;
use crate::config::LOOPBACK_MTU;
use crate::host::{Host, ListenerId};
use crate::timers::Timer;

impl<H: Host> Tcp<'_, H> {
    /// Answers a SYN for a listener. No memory of the client's is used until the peer answers back.
    pub(super) fn open_passively(&mut self, listener: ListenerId, syn: &Segment<'_>, medium: Medium) {
        let headers = &syn.headers;
        if let Some(reason) = self.drop_reason(listener, headers) {
            return self.env.drop_frame(reason);
        }
        let Some(charge) = self.listeners.charge_handshake(self.env, listener) else {
            return self.send_cookie(listener, headers, medium);
        };
        let handshake = self.passive_handshake(listener, headers, medium, PeerSyn::new(headers));
        let id = self.insert_passive(headers, medium, handshake);
        self.listeners.begin_handshake(listener, id, charge);
        self.send_syn(id);
        self.env.set_timer(Timer::Handshake(id), INITIAL_RTO);
    }

    /// Why the listener cannot take this connection now, as a reason for dropping a frame.
    fn drop_reason(&self, listener: ListenerId, headers: &Headers) -> Option<&'static str> {
        if self.env.accounts.policy.lets_in(&headers.tuple, self.listeners.account(listener).user) {
            (!self.listeners.has_room(self.env, listener)).then_some("backlog_full")
        } else {
            Some("denied")
        }
    }

    fn passive_handshake(&self, id: ListenerId, syn: &Headers, medium: Medium, peer: PeerSyn) -> Handshake {
        let mtu = if medium == Medium::Wire { self.env.config.mtu } else { LOOPBACK_MTU };
        let handshake =
            self.new_handshake(&syn.tuple, mtu, self.listeners.options(id), self.listeners.account(id));
        Handshake { peer: Some(peer), listener: Some(id), ..handshake }
    }

    fn insert_passive(&mut self, headers: &Headers, medium: Medium, handshake: Handshake) -> TcbId {
        self.insert_tcb(Tcb::new(headers.tuple, medium, Some(headers.remote_mac), handshake))
    }

    fn send_cookie(&mut self, listener: ListenerId, syn: &Headers, medium: Medium) {
        let Some(cookie) = self.env.make_cookie(syn, self.timestamp()) else {
            return self.env.drop_frame("backlog_full");
        };
        let handshake = self.passive_handshake(listener, syn, medium, cookie.peer);
        let Headers { tuple, remote_mac, .. } = *syn;
        let answer =
            Handshake { initial: cookie.initial, ..handshake }.syn(tuple.remote.ip, cookie.timestamp);
        self.env.send_segment(medium, Headers { remote_mac, tuple, ..answer });
        self.listeners.expect_cookies(listener, self.env.now() + cookies::LIFE);
        self.env.counters.cookies_sent += 1;
    }

    /// Makes a connection from a segment that returns a cookie. Returns true if it did return one, in
    /// which case it must not be answered with a reset.
    pub(super) fn redeem_cookie(&mut self, segment: &Segment<'_>, medium: Medium) -> bool {
        let headers = &segment.headers;
        if headers.flags & (Flags::SYN | Flags::ACK | Flags::RST) != Flags::ACK {
            return false;
        }
        // Guessing is worth an attacker's while only as long as cookies are accepted at all.
        let expectant = |&id: &ListenerId| self.listeners.expects_cookies(id, self.env.now());
        let Some(listener) = self.listeners.listener_for(self.env, &headers.tuple).filter(expectant) else {
            return false;
        };
        match (self.env.check_cookie(headers), self.drop_reason(listener, headers)) {
            (Verdict::Invalid, _) => return false,
            (Verdict::Early, _) => self.env.drop_frame("bad_handshake"),
            (Verdict::Valid(_), Some(reason)) => self.env.drop_frame(reason),
            (Verdict::Valid(peer), None) => {
                // The time of the SYN-ACK is not known, so it counts as repeated and gives no sample.
                let handshake = self.passive_handshake(listener, headers, medium, peer);
                let handshake = Handshake { initial: headers.ack - 1, retries: 1, ..handshake };
                let id = self.insert_passive(headers, medium, handshake);
                self.env.counters.cookies_accepted += 1;
                // `TCP_DEFER_ACCEPT` is passed over, as on Linux: there is nowhere to wait.
                self.establish(id, peer, segment);
            }
        }
        true
    }
}
