//! Picks what the service needs out of the kernel's messages. Each gives `None` for one of no use to it.

use netlink_packet_core::{NlasIterator, Parseable};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkFlags, LinkHeader};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType, RouteVia,
};
use tasio_nic::netlink::LINK_HEADER_LEN;
use tasio_wire::{Ip, Mac};

use super::{Address, LinkState, Route};

pub(super) struct Neighbour {
    pub(super) interface: u32,
    pub(super) ip: Ip,
    pub(super) mac: Option<Mac>,
}

fn mac(bytes: &[u8]) -> Option<Mac> {
    bytes.try_into().ok().map(Mac).filter(|mac| mac.is_unicast())
}

pub(super) fn address(payload: &[u8]) -> Option<Address> {
    let AddressMessage { header, attributes, .. } = AddressMessage::parse(payload).ok()?;
    let mut local = None;
    let mut address = None;
    for attribute in attributes {
        match attribute {
            AddressAttribute::Local(ip) => local = Some(ip),
            // On a point-to-point link this is the far end's, and there is a `Local` as well.
            AddressAttribute::Address(ip) => address = Some(ip),
            _ => {}
        }
    }
    let is_usable = !header.flags.intersects(AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed);
    let ip = local.or(address)?.into();
    is_usable.then_some(Address { interface: header.index, ip, prefix: header.prefix_len })
}

/// Reads only two attributes: a link has hundreds, and one that a new kernel lengthens must not hide it.
pub(super) fn link(payload: &[u8]) -> Option<(u32, LinkState)> {
    // A bridge announces its ports with the same message types, in a family of its own.
    let header =
        LinkHeader::parse(payload).ok().filter(|header| header.interface_family == AddressFamily::Unspec)?;
    let mut link = LinkState {
        mac: None,
        mtu: 0,
        has_master: false,
        lower: None,
        is_up: header.flags.contains(LinkFlags::Up | LinkFlags::Running),
    };
    for attribute in NlasIterator::new(payload.get(LINK_HEADER_LEN..)?).map_while(Result::ok) {
        match attribute.kind() {
            libc::IFLA_ADDRESS => link.mac = mac(attribute.value()),
            libc::IFLA_MASTER => link.has_master = true,
            libc::IFLA_LINK => link.lower = attribute.value().try_into().ok().map(u32::from_ne_bytes),
            libc::IFLA_MTU => link.mtu = u32::from_ne_bytes(attribute.value().try_into().ok()?),
            _ => {}
        }
    }
    Some((header.index, link))
}

pub(super) fn neighbour(payload: &[u8]) -> Option<Neighbour> {
    let NeighbourMessage { header, attributes, .. } = NeighbourMessage::parse(payload).ok()?;
    let is_ip = matches!(header.family, AddressFamily::Inet | AddressFamily::Inet6);
    if !is_ip || header.flags.contains(NeighbourFlags::Proxy) {
        return None;
    }
    let mut ip = None;
    let mut found = None;
    for attribute in attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => ip = Some(address.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) => ip = Some(address.into()),
            // The kernel includes it only in the states in which it would itself send there.
            NeighbourAttribute::LinkLayerAddress(bytes) => found = mac(&bytes),
            _ => {}
        }
    }

    Some(Neighbour { interface: header.ifindex, ip: ip?, mac: found })
}

/// The MTU is `u32::MAX` where the route sets none.
pub(super) fn route(payload: &[u8], mut source: Option<Ip>, destination: Ip) -> Option<Route> {
    let message =
        RouteMessage::parse(payload).ok().filter(|message| message.header.kind == RouteType::Unicast)?;
    let ip = |address| match address {
        RouteAddress::Inet(ip) => Some(Ip::from(ip)),
        RouteAddress::Inet6(ip) => Some(Ip::from(ip)),
        _ => None,
    };
    let mut interface = None;
    let mut next_hop = destination;
    let mut mtu = u32::MAX;
    for attribute in message.attributes {
        match attribute {
            RouteAttribute::Oif(index) => interface = Some(index),
            RouteAttribute::PrefSource(address) => source = source.or(ip(address)),
            RouteAttribute::Gateway(address) => next_hop = ip(address)?,
            RouteAttribute::Via(RouteVia::Inet6(address)) => next_hop = address.into(),
            RouteAttribute::Via(_) | RouteAttribute::EncapType(_) => return None,
            RouteAttribute::Metrics(metrics) => {
                for metric in metrics {
                    if let RouteMetric::Mtu(limit @ 1..) = metric {
                        mtu = limit;
                    }
                }
            }
            _ => {}
        }
    }
    Some(Route { interface: interface?, source: source?, next_hop, mtu })
}
