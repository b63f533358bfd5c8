//! Which addresses are on this host, and the routes to the others.

use std::net::IpAddr;

use ipnet::IpNet;
use tasio_wire::{FourTuple, Ip};

use crate::env::Env;
use crate::host::{Host, Route};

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

    /// The way to `destination` through the device.
    pub(crate) fn route(&mut self, destination: Ip) -> Option<Route> {
        if !destination.is_routable() || self.has_lost_device {
            None
        } else if self.shares_addresses() {
            self.host.route(None, destination)
        } else {
            self.owned_route(destination)
        }
    }

    /// The way for a connection that has its name already.
    pub(crate) fn route_of(&mut self, tuple: &FourTuple) -> Option<Route> {
        if self.shares_addresses() {
            self.host.route(Some(tuple.local.ip), tuple.remote.ip)
        } else {
            self.route(tuple.remote.ip)
        }
    }

    fn owned_route(&self, destination: Ip) -> Option<Route> {
        let next_hop = match self.network_of(destination) {
            // A network of two addresses has no broadcast address (RFC 3021).
            Some(IpNet::V4(net)) if net.prefix_len() < 31 && destination == net.broadcast().into() => {
                return None;
            }
            Some(_) => destination,
            None => (*self.config.gateways.iter().find(|ip| ip.is_ipv4() == destination.is_v4())?).into(),
        };
        Some(Route { source: self.source_towards(next_hop)?, next_hop, mtu: self.config.mtu })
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
