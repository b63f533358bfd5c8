//! The kernel's addresses, routes and neighbours, for a service that shares an interface with it.

mod conntrack;
mod decode;
mod firewall;
mod ipsec;
mod listeners;
mod namespaces;
mod sockets;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::NetlinkSerializable;
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Request};

use tasio_nic::netlink::{Requests, Socket};
use tasio_wire::{FourTuple, Ip, Mac};

pub(crate) use self::conntrack::Conntrack;
pub(crate) use self::firewall::FirewallWatch;
pub(crate) use self::ipsec::Ipsec;
pub(crate) use self::listeners::KernelListeners;
pub(crate) use self::sockets::{Found, KernelSockets, find_connection};

const TCP: u8 = 6;

/// A request of a kind that the netlink crates lack: its type, and its payload.
#[derive(Clone)]
struct RawMessage(u16, Vec<u8>);

impl NetlinkSerializable for RawMessage {
    fn message_type(&self) -> u16 {
        self.0
    }

    fn buffer_len(&self) -> usize {
        self.1.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.1);
    }
}

type Neighbours = HashMap<(u32, Ip), Mac>;

/// One of the host's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    interface: u32,
    pub(crate) ip: Ip,
    /// The length of its network's prefix, in its own family's bits.
    prefix: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkState {
    pub(crate) mac: Option<Mac>,
    pub(crate) mtu: u32,
    /// Whether it is up and has a carrier.
    pub(crate) is_up: bool,
    /// Whether it is a port of a bond or a bridge.
    pub(crate) has_master: bool,
    /// The interface that it is a VLAN or a macvlan on.
    pub(crate) lower: Option<u32>,
}

/// How the kernel would reach another host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub(crate) interface: u32,
    pub(crate) source: Ip,
    /// The gateway, or the destination itself if that is on the link.
    pub(crate) next_hop: Ip,
    /// The route's MTU, or else the interface's.
    pub(crate) mtu: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NetworkChange {
    /// [`Netlink::addresses`] has changed.
    Addresses,
    /// [`Netlink::route`] may now answer differently.
    Routes,
    /// A neighbour was found or moved or, if it has no `mac`, was forgotten.
    Neighbour { interface: u32, ip: Ip, mac: Option<Mac> },
    /// An interface came or changed or, if it has no `link`, went.
    Link { interface: u32, link: Option<LinkState> },
}

/// A view of the network namespace that it was opened in, as of the last [`poll_changes`](Self::poll_changes).
///
/// Its descriptor is readable when there are changes. It needs no privilege.
pub(crate) struct Netlink {
    events: Socket,
    requests: Requests,
    addresses: Vec<Address>,
    links: HashMap<u32, LinkState>,
    neighbours: Neighbours,
    missed_events: bool,
    /// Kept here so that a call that fails halfway loses none.
    changes: Vec<NetworkChange>,
}

impl Netlink {
    /// Subscribes to changes, and then reads the present state.
    pub(crate) fn open() -> io::Result<Self> {
        let mut netlink = Self {
            events: Socket::subscribe()?,
            requests: Requests::open(None)?,
            addresses: Vec::new(),
            links: HashMap::new(),
            neighbours: HashMap::new(),
            missed_events: true,
            changes: Vec::new(),
        };
        netlink.poll_changes()?;
        Ok(netlink)
    }

    /// The host's usable addresses, on every interface.
    pub(crate) fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    pub(crate) fn link(&self, interface: u32) -> Option<LinkState> {
        self.links.get(&interface).copied()
    }

    /// A neighbour's hardware address, if the kernel knows it.
    pub(crate) fn neighbour(&self, interface: u32, ip: Ip) -> Option<Mac> {
        self.neighbours.get(&(interface, ip)).copied()
    }

    /// Takes in what the kernel has announced, without waiting, and says what changed.
    /// After an error, the next call reads the whole state again.
    pub(crate) fn poll_changes(&mut self) -> io::Result<Vec<NetworkChange>> {
        let mut read_addresses = false;
        let mut has_new_routes = false;
        let is_complete = self.events.read_announcements(|kind, payload| match kind {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                let exists = kind == libc::RTM_NEWNEIGH;
                self.changes.extend(update_neighbour(&mut self.neighbours, exists, payload));
            }
            libc::RTM_NEWLINK | libc::RTM_DELLINK => {
                self.changes.extend(update_link(&mut self.links, kind == libc::RTM_NEWLINK, payload));
            }
            libc::RTM_NEWADDR | libc::RTM_DELADDR => read_addresses = true,
            _ => has_new_routes = true,
        });
        let read_all = std::mem::replace(&mut self.missed_events, true) || !is_complete;
        if read_all {
            self.read_links_and_neighbours()?;
        }
        if read_all || read_addresses {
            let addresses = self.requests.dump(Request::GetAddress(Default::default()), decode::address)?;
            self.changes.extend((addresses != self.addresses).then_some(NetworkChange::Addresses));
            self.addresses = addresses;
        }
        // The kernel removes the IPv4 routes of a lost address or link without announcing it.
        has_new_routes |=
            self.changes.iter().any(|change| !matches!(change, NetworkChange::Neighbour { .. }));
        if read_all || has_new_routes {
            self.changes.push(NetworkChange::Routes);
        }
        self.missed_events = false;
        Ok(std::mem::take(&mut self.changes))
    }

    fn read_links_and_neighbours(&mut self) -> io::Result<()> {
        let links = self.requests.dump(Request::GetLink(Default::default()), decode::link)?;
        let neighbours = self.requests.dump(Request::GetNeighbour(Default::default()), |payload| {
            decode::neighbour(payload).and_then(|entry| Some(((entry.interface, entry.ip), entry.mac?)))
        })?;
        replace(&mut self.links, links, |interface, link| {
            self.changes.push(NetworkChange::Link { interface, link })
        });
        replace(&mut self.neighbours, neighbours, |(interface, ip), mac| {
            self.changes.push(NetworkChange::Neighbour { interface, ip, mac });
        });
        Ok(())
    }

    /// The route of this user's connection, unless its peer is this host, unreachable, or behind a tunnel that the route
    /// itself sets up. If the socket `is_bound`, that is to the connection's address, and otherwise the kernel chooses one.
    pub(crate) fn route(&mut self, tuple: FourTuple, user: u32, is_bound: bool) -> Option<Route> {
        let source = is_bound.then_some(tuple.local.ip);
        let destination = tuple.remote.ip;
        let address = |ip: Ip| match ip.into() {
            IpAddr::V4(ip) => RouteAddress::Inet(ip),
            IpAddr::V6(ip) => RouteAddress::Inet6(ip),
        };
        let mut message = RouteMessage::default();
        message.header.address_family = family_of(destination);
        message.attributes = vec![
            RouteAttribute::Destination(address(destination)),
            RouteAttribute::IpProto(TCP),
            RouteAttribute::Sport(tuple.local.port),
            RouteAttribute::Dport(tuple.remote.port),
            RouteAttribute::Uid(user),
        ];
        message.attributes.extend(source.map(|source| RouteAttribute::Source(address(source))));
        let decode = |payload: &[u8]| decode::route(payload, source, destination);
        let route = self.requests.ask(Request::GetRoute(message), 0, decode).ok()?.pop()?;
        Some(Route { mtu: route.mtu.min(self.link(route.interface)?.mtu), ..route })
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.descriptor.as_fd()
    }
}

fn family_of(ip: Ip) -> AddressFamily {
    if ip.is_v4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn update_neighbour(neighbours: &mut Neighbours, exists: bool, payload: &[u8]) -> Option<NetworkChange> {
    let decode::Neighbour { interface, ip, mac } = decode::neighbour(payload)?;
    let mac = mac.filter(|_| exists);
    set(neighbours, (interface, ip), mac).then_some(NetworkChange::Neighbour { interface, ip, mac })
}

fn update_link(links: &mut HashMap<u32, LinkState>, exists: bool, payload: &[u8]) -> Option<NetworkChange> {
    let (interface, link) = decode::link(payload)?;
    let link = exists.then_some(link);
    set(links, interface, link).then_some(NetworkChange::Link { interface, link })
}

/// Inserts or removes an entry. Returns true if that changed anything.
fn set<K: Eq + Hash, V: Copy + Eq>(table: &mut HashMap<K, V>, key: K, value: Option<V>) -> bool {
    value
        != match value {
            Some(value) => table.insert(key, value),
            None => table.remove(&key),
        }
}

/// Replaces a table's contents, and reports each difference.
fn replace<K: Copy + Eq + Hash, V: Copy + Eq>(
    table: &mut HashMap<K, V>,
    entries: Vec<(K, V)>,
    mut report: impl FnMut(K, Option<V>),
) {
    let mut old = std::mem::replace(table, entries.into_iter().collect());
    for (&key, &value) in table.iter() {
        if old.remove(&key) != Some(value) {
            report(key, Some(value));
        }
    }
    old.into_keys().for_each(|key| report(key, None));
}
