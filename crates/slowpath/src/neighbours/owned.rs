//! ARP, neighbour discovery and ping, for the addresses that the service owns.

use std::time::Duration;

use tasio_dataplane::Outgoing;
use tasio_fastpath::Medium;
use tasio_wire::{Arp, ArpOperation, ETHERNET_HEADER_LEN, EchoRequest, Ip, Mac, Ndp, NdpKind};

use super::Neighbours;
use crate::env::Env;
use crate::host::Host;
use crate::timers::Timer;

/// RFC 5227, 2.3. It is within the limits of RFC 4861, 7.2.6, too.
const ANNOUNCE_INTERVAL: Duration = Duration::from_secs(2);

impl Neighbours {
    pub(crate) fn handle_arp(&mut self, env: &mut Env<impl Host>, arp: &Arp) {
        if env.owns(arp.sender_ip.into()) {
            return env.note_rival(arp.sender_mac);
        }
        self.handle_neighbour(env, arp.sender_ip.into(), arp.sender_mac);
        if arp.operation == ArpOperation::Request && env.owns(arp.target_ip.into()) {
            env.send_arp(&arp.reply(env.config.mac));
        }
    }

    pub(crate) fn handle_ndp(&mut self, env: &mut Env<impl Host>, ndp: &Ndp) {
        match ndp.kind {
            // RFC 4861, 7.2.3.
            NdpKind::Solicitation if env.owns(ndp.target) => {
                if let Some(mac) = ndp.link_address {
                    self.handle_neighbour(env, ndp.source, mac);
                }
                env.send_ndp(&ndp.reply(env.config.mac));
            }
            NdpKind::Solicitation => env.drop_frame("not_for_us"),
            NdpKind::Advertisement { .. } if env.owns(ndp.target) => env.note_rival(ndp.source_mac),
            // RFC 4861, 7.2.5: a proxy's word does not displace a neighbour that still answers.
            NdpKind::Advertisement { solicited, overrides } => {
                let Some(neighbour) = self.table.get(&ndp.target) else { return };
                let known = neighbour.trusted_mac();
                let Some(mac) = ndp.link_address.or(known.filter(|_| solicited)) else { return };
                if overrides || known.is_none_or(|known| known == mac) {
                    self.handle_neighbour(env, ndp.target, mac);
                }
            }
        }
    }
}

impl<H: Host> Env<H> {
    /// Tells the link, now and once more, where the owned addresses are, in case they were elsewhere.
    pub fn announce_addresses(&mut self) {
        if !self.shares_addresses() {
            self.send_announcements();
            self.set_timer(Timer::Announce, ANNOUNCE_INTERVAL);
        }
    }

    pub(crate) fn send_announcements(&mut self) {
        for ip in Vec::from_iter(self.config.addresses.iter().map(|owned| Ip::from(owned.addr()))) {
            match ip.v4() {
                Some(ip) => self.send_arp(&Arp::request(self.config.mac, ip, ip)),
                None => self.send_ndp(&Ndp::announcement(self.config.mac, ip)),
            }
        }
    }

    /// Asks who has `ip`: of one station, or of the link.
    pub(super) fn solicit(&mut self, ip: Ip, station: Option<Mac>) {
        let Some(source) = self.source_towards(ip) else { return };
        match source.v4().zip(ip.v4()) {
            Some((source, target)) => {
                let request = Arp::request(self.config.mac, source, target);
                self.send_arp(&Arp { target_mac: station.unwrap_or_default(), ..request });
            }
            None => self.send_ndp(&Ndp::solicitation(self.config.mac, source, ip, station)),
        }
    }

    /// A station has spoken for an owned address. Some switches send our own frames back.
    fn note_rival(&mut self, mac: Mac) {
        self.drop_frame(if mac == self.config.mac { "not_for_us" } else { "address_conflict" });
    }

    pub(crate) fn handle_ping(&mut self, ping: &EchoRequest<'_>) {
        let mut frame = vec![0; ETHERNET_HEADER_LEN + usize::from(self.config.mtu)];
        match ping.emit_reply(self.config.mac, &mut frame).filter(|_| self.owns(ping.local())) {
            Some(len) => self.send_frame(frame, len),
            None => self.drop_frame("not_for_us"),
        }
    }

    fn send_arp(&mut self, arp: &Arp) {
        let mut frame = vec![0; Arp::FRAME_LEN];
        let len = arp.emit(&mut frame);
        self.send_frame(frame, len);
    }

    fn send_ndp(&mut self, ndp: &Ndp) {
        let mut frame = vec![0; Ndp::FRAME_LEN];
        let len = ndp.emit(&mut frame);
        self.send_frame(frame, len);
    }

    fn send_frame(&mut self, mut frame: Vec<u8>, len: usize) {
        frame.truncate(len);
        self.core.send(Medium::Wire, Outgoing::Frame(frame));
    }
}
