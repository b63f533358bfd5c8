//! Addresses, from a MAC up to the four-tuple that names a connection.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// An Ethernet address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Every station on the link.
    pub const BROADCAST: Self = Self([0xff; 6]);

    /// Whether this names one station.
    pub fn is_unicast(self) -> bool {
        self.0[0] & 1 == 0 && self != Self::default()
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

/// An IPv6 address, or an IPv4 address in its mapped form (`::ffff:a.b.c.d`).
///
/// Unlike [`IpAddr`] it has one layout, so flows of both families compare and hash without a branch.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Ip(pub [u8; 16]);

impl Ip {
    /// The IPv4 address, if this is one.
    #[inline]
    pub fn v4(self) -> Option<Ipv4Addr> {
        let [prefix @ .., a, b, c, d] = self.0;
        (prefix == [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff]).then_some(Ipv4Addr::new(a, b, c, d))
    }

    /// Whether this is an IPv4 address.
    #[inline]
    pub fn is_v4(self) -> bool {
        self.v4().is_some()
    }

    /// Whether this can name a single host, whatever the network's prefix.
    pub fn is_unicast(self) -> bool {
        let ip = IpAddr::from(self);
        !(ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST)
    }

    /// Whether this is an IPv6 address that means nothing without its interface.
    pub fn is_scoped(self) -> bool {
        Ipv6Addr::from(self.0).is_unicast_link_local()
    }

    /// Whether this can be an end of a connection between hosts, with no interface named.
    pub fn is_routable(self) -> bool {
        self.is_unicast() && !self.is_scoped() && !IpAddr::from(self).is_loopback()
    }

    /// The group to which solicitations for this IPv6 address are sent (RFC 4291, 2.7.1).
    #[must_use]
    pub fn solicited_node(self) -> Self {
        let [.., a, b, c] = self.0;
        Self([0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c])
    }
}

impl From<Ipv4Addr> for Ip {
    #[inline]
    fn from(address: Ipv4Addr) -> Self {
        Self(address.to_ipv6_mapped().octets())
    }
}

impl From<Ipv6Addr> for Ip {
    #[inline]
    fn from(address: Ipv6Addr) -> Self {
        Self(address.octets())
    }
}

impl From<IpAddr> for Ip {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => address.into(),
            IpAddr::V6(address) => address.into(),
        }
    }
}

impl From<Ip> for IpAddr {
    fn from(ip: Ip) -> Self {
        Ipv6Addr::from(ip.0).to_canonical()
    }
}

impl fmt::Display for Ip {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        IpAddr::from(*self).fmt(out)
    }
}

/// One end of a connection.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IpEndpoint {
    /// The host.
    pub ip: Ip,
    /// The port, in host byte order.
    pub port: u16,
}

impl From<SocketAddr> for IpEndpoint {
    fn from(address: SocketAddr) -> Self {
        Self { ip: address.ip().into(), port: address.port() }
    }
}

impl From<IpEndpoint> for SocketAddr {
    fn from(endpoint: IpEndpoint) -> Self {
        Self::new(endpoint.ip.into(), endpoint.port)
    }
}

impl fmt::Display for IpEndpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::from(*self).fmt(out)
    }
}

/// A connection's addresses and ports, as this host sees them: 36 bytes with no padding.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FourTuple {
    /// This host's end.
    pub local: IpEndpoint,
    /// The peer's end, in the same address family.
    pub remote: IpEndpoint,
}

impl FourTuple {
    /// The connection between two socket addresses. A mapped IPv6 address counts as IPv4.
    pub fn new(local: SocketAddr, remote: SocketAddr) -> Self {
        Self { local: local.into(), remote: remote.into() }
    }

    /// The same connection, as the peer sees it.
    #[inline]
    #[must_use]
    pub fn reversed(self) -> Self {
        Self { local: self.remote, remote: self.local }
    }
}

impl fmt::Display for FourTuple {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} <-> {}", self.local, self.remote)
    }
}

macro_rules! debug_as_display {
    ($($type:ty),*) => {$(
        impl fmt::Debug for $type {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, out)
            }
        }
    )*};
}
debug_as_display!(Mac, Ip, IpEndpoint, FourTuple);
