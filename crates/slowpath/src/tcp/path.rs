//! A connection's way to its peer: its next hop, its MTU, ICMP errors, and resuming after an outage.

use rustix::io::Errno;
use tasio_dataplane::{Order, TcbId};
use tasio_fastpath::Medium;
use tasio_wire::{IcmpError, IcmpErrorKind, Ip, Mac};

use super::Tcp;
use super::tcb::{Phase, Tcb};
use crate::host::Host;

impl Tcb {
    fn is_live_on_wire(&self) -> bool {
        self.medium == Medium::Wire && !matches!(self.phase, Phase::TimeWait(..))
    }
}

impl<H: Host> Tcp<'_, H> {
    /// Points a connection at the next hop that its route names, and gives its medium's MTU. With no
    /// route it goes on as it was, which for one that a peer opened is back the way that the SYN came.
    pub(super) fn follow_route(&mut self, id: TcbId) -> u16 {
        let Tcb { tuple, medium: Medium::Wire, next_hop, .. } = self.state.tcbs[id] else { return u16::MAX };
        let Some(route) = self.env.route(tuple.remote.ip) else { return self.env.config.mtu };
        if next_hop != Some(route.next_hop) && self.neighbours.has_room_for(route.next_hop) {
            self.leave_next_hop(id);
            let known = self.use_neighbour(route.next_hop);
            self.neighbours.add_user(route.next_hop, id);
            self.state.tcbs[id].next_hop = Some(route.next_hop);
            if let Some(mac) = known {
                self.redirect(id, mac);
            }
        }
        self.env.config.mtu
    }

    /// A next hop's address if that is known. Otherwise it is asked for.
    pub(super) fn use_neighbour(&mut self, next_hop: Ip) -> Option<Mac> {
        let known = self.neighbours.use_neighbour(self.env, next_hop);
        self.follow_neighbours();
        known
    }

    /// Redirects the connections whose next hops have moved.
    pub(crate) fn follow_neighbours(&mut self) {
        while let Some((id, mac)) = self.neighbours.poll_redirect() {
            self.redirect(id, mac);
        }
    }

    pub(super) fn leave_next_hop(&mut self, id: TcbId) {
        if let Some(next_hop) = self.state.tcbs[id].next_hop.take() {
            self.neighbours.remove_user(next_hop, id);
        }
    }

    /// Has every connection keep to the device's MTU.
    pub(crate) fn follow_mtu(&mut self) {
        for id in self.state.tcbs.ids(Tcb::is_live_on_wire) {
            if let Phase::Synchronized = self.state.tcbs[id].phase {
                self.env.core.order(id, Order::Mtu(self.env.config.mtu));
            }
        }
    }

    /// RFC 1122, 2.3.2.1: trouble in TCP is a reason to check the next hop.
    pub(crate) fn recheck_next_hop(&mut self, id: TcbId) {
        if let Some(next_hop) = self.state.tcbs.get(id).and_then(|tcb| tcb.next_hop) {
            self.neighbours.recheck(self.env, next_hop);
            self.follow_neighbours();
        }
    }

    /// A connection's next hop has been found, has moved or is back.
    fn redirect(&mut self, id: TcbId, mac: Mac) {
        let before = self.state.tcbs[id].remote_mac.replace(mac);
        match &self.state.tcbs[id].phase {
            Phase::Opening(handshake) if handshake.listener.is_none() && before != Some(mac) => {
                self.send_syn(id)
            }
            Phase::Synchronized => self.env.core.order(id, Order::NextHop(mac)),
            _ => {}
        }
    }

    /// Makes every connection send a segment at once.
    pub(crate) fn resume_all(&mut self) {
        for id in self.state.tcbs.ids(Tcb::is_live_on_wire) {
            match self.state.tcbs[id].phase {
                Phase::Synchronized => self.env.core.order(id, Order::Resume),
                _ => self.send_syn(id),
            }
        }
    }

    pub(crate) fn fail_all_on_wire(&mut self) {
        for id in self.state.tcbs.ids(|tcb| tcb.medium == Medium::Wire) {
            self.fail(id, Errno::NETDOWN);
        }
    }

    /// An error counts only if it quotes a number in flight (RFC 5927, 4.1).
    pub(crate) fn handle_icmp_error(&mut self, error: &IcmpError) {
        let found =
            self.state.tcbs.find(&error.tuple).filter(|&id| self.state.tcbs[id].medium == Medium::Wire);
        let Some(id) = found else { return self.env.drop_frame("no_connection") };
        let errno = match error.kind {
            // RFC 1191 and RFC 8201.
            IcmpErrorKind::TooBig { mtu } => {
                let order = Order::TooBig(error.seq, mtu.try_into().unwrap_or(u16::MAX));
                return match self.state.tcbs[id].phase {
                    Phase::Synchronized => self.env.core.order(id, order),
                    _ => self.env.drop_frame("implausible_icmp"),
                };
            }
            IcmpErrorKind::NetworkUnreachable => Errno::NETUNREACH,
            IcmpErrorKind::PortUnreachable => Errno::CONNREFUSED,
            IcmpErrorKind::ProtocolUnreachable => Errno::NOPROTOOPT,
            IcmpErrorKind::ParameterProblem => Errno::PROTO,
            IcmpErrorKind::Prohibited if !error.tuple.remote.ip.is_v4() => Errno::ACCESS,
            IcmpErrorKind::HostUnreachable | IcmpErrorKind::Prohibited | IcmpErrorKind::TimeExceeded => {
                Errno::HOSTUNREACH
            }
        };
        // An open connection rides errors out (RFC 5927, 5.2).
        if matches!(&self.state.tcbs[id].phase, Phase::Opening(handshake) if handshake.initial == error.seq) {
            self.fail(id, errno);
        }
    }
}
