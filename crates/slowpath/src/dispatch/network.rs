//! What comes from the network: packets that belong to no flow, and changes to the link, addresses and routes.

use tasio_fastpath::Medium;
use tasio_wire::{Ip, Mac, Packet};

use super::SlowPath;
use crate::host::Host;

impl<H: Host> SlowPath<H> {
    pub(super) fn handle_packet(&mut self, packet: &Packet<'_>, frame: &[u8], medium: Medium) {
        match packet {
            Packet::Tcp(segment) => self.tcp().handle_segment(segment, frame, medium),
            Packet::IcmpError(error) => self.tcp().handle_icmp_error(error),
            Packet::Arp(arp) => self.neighbours.handle_arp(&mut self.env, arp),
            Packet::Ndp(ndp) => self.neighbours.handle_ndp(&mut self.env, ndp),
            Packet::EchoRequest(ping) => self.env.handle_ping(ping),
            Packet::Other => self.env.drop_frame("other_protocol"),
        }
        self.run_deferred();
    }

    /// A neighbour is at `mac`.
    pub fn handle_neighbour(&mut self, ip: Ip, mac: Mac) {
        self.neighbours.handle_neighbour(&mut self.env, ip, mac);
        self.run_deferred();
    }

    /// The kernel no longer knows where a neighbour is. Open connections keep to where it last was.
    pub fn handle_lost_neighbour(&mut self, ip: Ip) {
        self.neighbours.handle_lost_neighbour(&mut self.env, ip);
    }

    /// The link is back, and may lead somewhere else. Whatever waited for it is sent at once.
    pub fn handle_link_up(&mut self) {
        self.env.announce_addresses();
        self.tcp().resume_all();
        self.neighbours.handle_link_up(&mut self.env);
        self.run_deferred();
    }

    /// The device has gone for good. Its connections end now, as they could only time out.
    pub fn handle_device_loss(&mut self) {
        self.env.has_lost_device = true;
        self.tcp().fail_all_on_wire();
        self.run_deferred();
    }

    /// The device's MTU has changed, to no more than it was at the start.
    pub fn handle_mtu(&mut self, mtu: u16) {
        if std::mem::replace(&mut self.env.config.mtu, mtu) > mtu {
            self.handle_route_change();
        }
    }

    /// The kernel's routes may have changed. Open connections follow them over the next moments.
    pub fn handle_route_change(&mut self) {
        self.tcp().handle_route_change();
    }

    /// The kernel's addresses have changed.
    pub fn handle_address_change(&mut self) {
        self.tcp().handle_address_change();
        self.run_deferred();
    }
}
