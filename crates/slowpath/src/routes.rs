//! Which addresses are on this host, and the routes to the others.

use std::net::IpAddr;

use ipnet::IpNet;
use tasio_wire::Ip;

use crate::env::Env;
use crate::host::Host;

/// How a destination is reached through the device.
pub(crate) struct Route {
    /// The owned address to send from.
    pub(crate) source: Ip,
    /// The gateway, or the destination itself.
    pub(crate) next_hop: Ip,
}

impl<H: Host> Env<H> {
    /// Whether the service owns this address.
    pub fn owns(&self, ip: Ip) -> bool {
        self.config.addresses.iter().any(|owned| Ip::from(owned.addr()) == ip)
    }

    pub(crate) fn shares_addresses(&self) -> bool {
        self.config.addresses.is_empty()
    }

    /// Whether this address is on this host, the kernel's or the service's.
    pub fn is_here(&self, ip: Ip) -> bool {
        self.owns(ip) || self.host.is_local(ip)
    }

    /// The way from an owned address to `destination`.
    pub(crate) fn route(&self, destination: Ip) -> Option<Route> {
        if !destination.is_routable() || self.has_lost_device {
            return None;
        }
        let next_hop = match self.network_of(destination) {
            // A network of two addresses has no broadcast address (RFC 3021).
            Some(IpNet::V4(net)) if net.prefix_len() < 31 && destination == net.broadcast().into() => {
                return None;
            }
            Some(_) => destination,
            None => (*self.config.gateways.iter().find(|ip| ip.is_ipv4() == destination.is_v4())?).into(),
        };
        Some(Route { source: self.source_towards(next_hop)?, next_hop })
    }

    /// The first of the owned addresses with the longest prefix that covers `ip`.
    fn network_of(&self, ip: Ip) -> Option<&IpNet> {
        let covering = self.config.addresses.iter().filter(|owned| owned.contains(&IpAddr::from(ip)));
        covering.rev().max_by_key(|owned| owned.prefix_len())
    }

    /// The owned address from which to speak to a neighbour. A gateway may lie in none of our networks.
    pub(crate) fn source_towards(&self, neighbour: Ip) -> Option<Ip> {
        let of_its_family =
            || self.config.addresses.iter().find(|owned| owned.addr().is_ipv4() == neighbour.is_v4());
        self.network_of(neighbour).or_else(of_its_family).map(|owned| owned.addr().into())
    }
}
