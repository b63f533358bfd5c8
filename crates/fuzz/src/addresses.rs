//! The addresses of the service and of its peers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tasio_wire::Mac;

pub(crate) const HERE_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
pub(crate) const THERE_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);

/// The service's addresses and its peers', in IPv4 and IPv6.
pub(crate) const HERE: [IpAddr; 2] = addresses(1);
pub(crate) const THERE: [IpAddr; 2] = addresses(2);

const fn addresses(host: u8) -> [IpAddr; 2] {
    let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16);
    [IpAddr::V4(Ipv4Addr::new(192, 0, 2, host)), IpAddr::V6(v6)]
}
