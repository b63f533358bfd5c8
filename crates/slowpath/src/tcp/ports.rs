//! Local ports for outgoing connections.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::RangeInclusive;
use std::sync::Arc;

use tasio_queues::control::Refusal;
use tasio_wire::{FourTuple, Ip, IpEndpoint};

use super::Tcp;
use crate::accounts::{Account, Charge, Resource};
use crate::host::Host;

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// Ports are taken in turn, so the next ones have been unused the longest.
const EPHEMERAL_TRIES: u32 = 2048;
const RESERVED_TRIES: usize = 8;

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
    /// The ports reserved from the kernel, and how many connections use each. A port counts against the user for
    /// whom it was first taken.
    reserved: BTreeMap<u16, (u32, [Charge; 2])>,
    last_reserved: u16,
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

    /// Names a connection from an address whose ports the kernel does not put on the wire. Port 0 asks for any.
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

    /// Names a connection from an address shared with the kernel. Connections to different peers
    /// share a reserved port.
    pub(super) fn pick_reserved_port(
        &mut self,
        ip: Ip,
        remote: IpEndpoint,
        account: &Arc<Account>,
    ) -> Option<FourTuple> {
        let Ports { reserved, last_reserved, .. } = &self.state.ports;
        let in_turn = reserved.range((Excluded(last_reserved), Unbounded)).chain(reserved);
        for port in Vec::from_iter(in_turn.take(RESERVED_TRIES.min(reserved.len())).map(|(&port, _)| port)) {
            self.state.ports.last_reserved = port;
            if let Some(tuple) = self.use_reserved_port(IpEndpoint { ip, port }, remote) {
                return Some(tuple);
            }
        }
        let charge = |resource| self.env.accounts.charge(account, resource, 1);
        let charges = [charge(Resource::Ports)?, charge(Resource::Descriptors)?];
        let port = self.env.host.reserve_port()?;
        self.state.ports.reserved.insert(port, (0, charges));
        self.use_reserved_port(IpEndpoint { ip, port }, remote)
    }

    fn use_reserved_port(&mut self, local: IpEndpoint, remote: IpEndpoint) -> Option<FourTuple> {
        // Counted first, or recycling its last TIME-WAIT would give the port back.
        self.state.ports.reserved.get_mut(&local.port)?.0 += 1;
        if self.vacate(&FourTuple { local, remote }) {
            return Some(FourTuple { local, remote });
        }
        self.release_port(local.port);
        None
    }

    pub(super) fn release_port(&mut self, port: u16) {
        let Some((users, _)) = self.state.ports.reserved.get_mut(&port) else { return };
        *users -= 1;
        if *users == 0 {
            self.state.ports.reserved.remove(&port);
            self.env.host.release_port(port);
        }
    }
}
