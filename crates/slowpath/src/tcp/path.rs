//! A connection's way to its peer: its next hop, its MTU, and taking up again after an outage.

use std::ops::Range;

use rustix::io::Errno;
use tasio_fastpath::Medium;
use tasio_wire::{Ip, Mac};

use super::{Phase, Tcb, TcbId};
use crate::flows::Order;
use crate::{Host, SlowPath};

impl Tcb {
    fn is_live_on_wire(&self) -> bool {
        self.port == Medium::Wire && !matches!(self.phase, Phase::TimeWait(_))
    }
}

impl<H: Host> SlowPath<H> {
    /// Points a connection at the next hop that its route names now, and gives the route's MTU. With no
    /// route it goes on as it was, which for one that a peer opened is back the way that the SYN came.
    pub(super) fn follow_route(&mut self, id: TcbId) -> u16 {
        let Tcb { tuple, port: Medium::Wire, next_hop, .. } = self.tcbs[id.0] else { return u16::MAX };
        let Some(route) = self.route_of(&tuple) else { return self.config.mtu };
        if next_hop != Some(route.next_hop) && self.neighbours.has_room_for(route.next_hop) {
            self.change_next_hop(id, route.next_hop);
        }
        route.mtu.min(self.config.mtu)
    }

    fn change_next_hop(&mut self, id: TcbId, next_hop: Ip) {
        self.leave_next_hop(id);
        let known = self.use_neighbour(next_hop);
        self.neighbours.add_user(next_hop, id);
        self.tcbs[id.0].next_hop = Some(next_hop);
        known.into_iter().for_each(|mac| self.redirect(id, mac));
    }

    pub(super) fn leave_next_hop(&mut self, id: TcbId) {
        if let Some(next_hop) = self.tcbs[id.0].next_hop.take() {
            self.neighbours.remove_user(next_hop, id);
        }
    }

    /// Looks up the routes of the control blocks at these indices.
    pub(crate) fn reroute(&mut self, indices: Range<usize>) {
        // A peer has no claim on the neighbour table until its handshake is done.
        let has_route = |tcb: &Tcb| tcb.is_live_on_wire() && tcb.socket.is_some();
        for id in indices.map(TcbId) {
            if self.tcbs.get(id.0).is_some_and(has_route) {
                let mtu = self.follow_route(id);
                if let Phase::Synchronized(key) = self.tcbs[id.0].phase {
                    self.order(key, Order::Mtu(mtu));
                }
            }
        }
    }

    /// RFC 1122, 2.3.2.1: trouble in TCP is a reason to check the next hop.
    pub(super) fn doubt_next_hop(&mut self, id: TcbId) {
        self.tcbs[id.0].next_hop.into_iter().for_each(|next_hop| self.doubt_neighbour(next_hop));
    }

    /// A connection's next hop has been found, has moved or is back.
    pub(crate) fn redirect(&mut self, id: TcbId, mac: Mac) {
        let before = self.tcbs[id.0].remote_mac.replace(mac);
        match &self.tcbs[id.0].phase {
            Phase::Opening(handshake) if handshake.listener.is_none() && before != Some(mac) => {
                self.send_syn(id)
            }
            &Phase::Synchronized(key) => self.order(key, Order::NextHop(mac)),
            _ => {}
        }
    }

    /// Every connection speaks at once.
    pub(crate) fn resume_all(&mut self) {
        for id in self.tcb_ids(Tcb::is_live_on_wire) {
            match self.tcbs[id.0].phase {
                Phase::Synchronized(key) => self.order(key, Order::Resume),
                _ => self.send_syn(id),
            }
        }
    }

    pub(crate) fn fail_all_on_wire(&mut self) {
        for id in self.tcb_ids(|tcb| tcb.port == Medium::Wire) {
            self.fail(id, Errno::NETDOWN);
        }
    }

    /// The kernel's addresses have changed. A connection whose address has gone is steered by itself from
    /// now on: should that come back, the kernel would have it before we hear, and would answer with a reset.
    pub fn handle_address_change(&mut self) {
        let is_stranded = |tcb: &Tcb| tcb.is_live_on_wire() && !self.is_here(tcb.tuple.local.ip);
        self.steer_each(self.tcb_ids(is_stranded));
    }

    /// Steers each connection on a port by itself, before the port goes back to the kernel.
    pub(crate) fn steer_flows_on(&mut self, port: u16) {
        let ids = std::iter::from_fn(|| self.listeners.take_steered_by_port(port)).collect();
        self.steer_each(ids);
    }
}
