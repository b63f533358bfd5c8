//! Local ports for outgoing connections.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;

use tasio_wire::{FourTuple, Ip, IpEndpoint};

use super::Tcp;
use crate::accounts::{Account, Charge, Resource};
use crate::host::Host;

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// Ports are taken in turn, so the next ones have been unused the longest.
const EPHEMERAL_TRIES: u32 = 2048;
const RESERVED_TRIES: usize = 8;

#[derive(Default)]
pub(super) struct Ports {
    /// How many ports have been tried for the destinations that hash to each entry (RFC 6056, 3.3.4).
    tries: [u32; 32],
    /// The ports reserved from the kernel, and how many connections use each.
    reserved: BTreeMap<u16, u32>,
    last_reserved: u16,
    /// A reserved port counts against the user for whom it was first taken.
    charges: BTreeMap<u16, [Charge; 2]>,
}

impl<H: Host> Tcp<'_, H> {
    /// Whether a new connection may take this name. An old enough TIME-WAIT gives it up.
    pub(crate) fn vacate(&mut self, tuple: &FourTuple) -> bool {
        tuple.local != tuple.remote
            && !self.sockets.is_spliced(tuple)
            && self.state.tcbs.find(tuple).is_none_or(|id| self.recycle(id))
    }

    /// Names a connection from an address whose ports the kernel does not put on the wire.
    pub(crate) fn pick_port(&mut self, ip: Ip, remote: IpEndpoint) -> Option<FourTuple> {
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
        let named = |port| FourTuple { local: IpEndpoint { ip, port }, remote };
        let later = self
            .state
            .ports
            .reserved
            .range((Bound::Excluded(self.state.ports.last_reserved), Bound::Unbounded));
        let tries = RESERVED_TRIES.min(self.state.ports.reserved.len());
        let candidates: Vec<u16> =
            later.chain(&self.state.ports.reserved).take(tries).map(|(&port, _)| port).collect();
        for port in candidates {
            // Counted first, or recycling its last TIME-WAIT would give the port back.
            *self.state.ports.reserved.entry(port).or_default() += 1;
            self.state.ports.last_reserved = port;
            if self.vacate(&named(port)) {
                return Some(named(port));
            }
            self.release_port(port);
        }
        let charges = [
            self.env.accounts.charge(account, Resource::Ports, 1)?,
            self.env.accounts.charge(account, Resource::Descriptors, 1)?,
        ];
        let port = self.env.host.reserve_port()?;
        self.state.ports.charges.insert(port, charges);
        self.state.ports.reserved.insert(port, 1);
        if self.vacate(&named(port)) {
            return Some(named(port));
        }
        self.release_port(port);
        None
    }

    pub(super) fn release_port(&mut self, port: u16) {
        let Some(users) = self.state.ports.reserved.get_mut(&port) else { return };
        *users -= 1;
        if *users == 0 {
            self.state.ports.reserved.remove(&port);
            self.state.ports.charges.remove(&port);
            self.env.host.release_port(port);
        }
    }
}
