//! Local ports for outgoing connections.

use std::net::Ipv4Addr;

use std::ops::RangeInclusive;

use tasio_queues::control::Refusal;
use tasio_wire::{FourTuple, Ip, IpEndpoint};

use super::Tcp;

use crate::host::Host;

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// Ports are taken in turn, so the next ones have been unused the longest.
const EPHEMERAL_TRIES: u32 = 2048;

/// What a connecting socket has been bound to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bound {
    pub(crate) ip: Option<Ip>,
    /// Zero if it has none.
    pub(crate) port: u16,
}

#[derive(Default)]
pub(super) struct Ports {
    /// How many ports have been tried for the destinations that hash to each entry (RFC 6056, 3.3.4).
    tries: [u32; 32],
}

impl<H: Host> Tcp<'_, H> {
    /// Whether a new connection may take this name. An old enough TIME-WAIT gives it up.
    fn vacate(&mut self, tuple: &FourTuple) -> bool {
        tuple.local != tuple.remote && self.state.tcbs.find(tuple).is_none_or(|id| self.recycle(id))
    }

    /// Names a connection to another client of this service.
    pub(crate) fn name_on_loopback(&mut self, bound: Bound, peer: IpEndpoint) -> Result<FourTuple, Refusal> {
        let is_loopback = peer.ip.v4().is_some_and(|ip| ip.is_loopback());
        let ip = bound.ip.unwrap_or(if is_loopback { Ipv4Addr::LOCALHOST.into() } else { peer.ip });
        if !self.env.is_here(ip) || ip.is_v4() != peer.ip.is_v4() {
            return Err(Refusal::Unsuitable);
        }
        self.pick_port(ip, bound.port, peer).ok_or(Refusal::Exhausted)
    }

    /// Names a connection. Port 0 asks for any.
    pub(super) fn pick_port(&mut self, ip: Ip, port: u16, remote: IpEndpoint) -> Option<FourTuple> {
        if port != 0 {
            return Some(FourTuple { local: IpEndpoint { ip, port }, remote })
                .filter(|tuple| self.vacate(tuple));
        }
        let start = self.env.config.keyed_hash((ip, remote));
        let count = u32::from(EPHEMERAL.end() - EPHEMERAL.start()) + 1;
        (0..EPHEMERAL_TRIES).find_map(|_| {
            let tried = &mut self.state.ports.tries[start as usize % 32];
            *tried = tried.wrapping_add(1);
            let port = EPHEMERAL.start() + u16::try_from(start.wrapping_add(*tried) % count).ok()?;
            let tuple = FourTuple { local: IpEndpoint { ip, port }, remote };
            (!self.listeners.has_port(port) && self.vacate(&tuple)).then_some(tuple)
        })
    }
}
