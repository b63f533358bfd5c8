//! Whether the host's own traffic depends on an interface. In the zero-copy mode every frame needs one of the service's
//! buffers, so a stopped service would cut that traffic off.

use std::collections::HashMap;
use std::io;

use netlink_packet_core::{NlasIterator, Parseable};
use netlink_packet_route::address::{AddressHeader, AddressScope};
use netlink_packet_route::link::LinkHeader;
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Request};

use super::fault::Fault;
use crate::netlink::{LINK_HEADER_LEN, Requests};

/// Why the zero-copy mode is unsafe on this interface, if it is.
pub(super) fn objection(interface: u32) -> io::Result<Option<Fault>> {
    let mut requests = Requests::open(None)?;
    let mut uses = requests.dump(Request::GetAddress(Default::default()), |it| by_address(interface, it))?;
    uses.extend(requests.dump(Request::GetLink(Default::default()), |it| by_link(interface, it))?);
    uses.extend(requests.dump(Request::GetRoute(Default::default()), |it| by_route(interface, it))?);
    Ok(uses.first().map(|how| {
        Fault::new(
            format!("the host has {how}, and would lose that traffic whenever a zero-copy service stalled"),
            "start the service on an interface of its own, or without `xdp-mode`",
        )
    }))
}

fn by_address(interface: u32, payload: &[u8]) -> Option<&'static str> {
    let header = AddressHeader::parse(payload).ok()?;
    let is_automatic = header.family == AddressFamily::Inet6 && header.scope == AddressScope::Link;
    (header.index == interface && !is_automatic).then_some("an address on it")
}

fn by_link(interface: u32, payload: &[u8]) -> Option<&'static str> {
    let attributes = NlasIterator::new(payload.get(LINK_HEADER_LEN..)?).map_while(Result::ok);
    let attributes = HashMap::<_, _>::from_iter(attributes.map(|it| (it.kind(), it.value().to_vec())));
    if LinkHeader::parse(payload).ok()?.index == interface {
        return attributes.contains_key(&libc::IFLA_MASTER).then_some("it in a bond or a bridge");
    }
    let is_upper = attributes.get(&libc::IFLA_LINK)? == &interface.to_ne_bytes()
        && !attributes.contains_key(&libc::IFLA_LINK_NETNSID);
    is_upper.then_some("a VLAN or another interface on it")
}

fn by_route(interface: u32, payload: &[u8]) -> Option<&'static str> {
    let RouteMessage { header, attributes, .. } = RouteMessage::parse(payload).ok()?;
    let mut leaves_here = false;
    for attribute in attributes {
        match attribute {
            RouteAttribute::Destination(RouteAddress::Inet6(ip)) if ip.is_unicast_link_local() => {
                return None;
            }
            RouteAttribute::Oif(index) => leaves_here |= index == interface,
            RouteAttribute::MultiPath(hops) => {
                leaves_here |= hops.iter().any(|hop| hop.interface_index == interface)
            }
            _ => {}
        }
    }
    (leaves_here && header.kind == RouteType::Unicast).then_some("a route through it")
}
