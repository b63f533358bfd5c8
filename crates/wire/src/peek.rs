//! A frame's addresses and ports, read without the checks that would refuse a damaged frame.

use std::net::Ipv4Addr;

use zerocopy::network_endian::U16;

use crate::ethernet::{self, EthernetHeader, take, view};
use crate::ip::{self, Ipv4Header, Ipv6Header};
use crate::{FourTuple, Ip, IpEndpoint};

/// An IP packet's four-tuple, with its destination as the local end. The ports are zero unless a TCP header follows the
/// IP header directly.
pub fn peek_tuple(frame: &[u8]) -> Option<FourTuple> {
    let (link, packet) = view::<EthernetHeader>(frame).ok()?;
    let (source, destination, segment) = match link.ether_type.get() {
        ethernet::IPV4 => peek_v4(packet)?,
        ethernet::IPV6 => peek_v6(packet)?,
        _ => return None,
    };
    let ports = segment.and_then(|segment| view::<[U16; 2]>(segment).ok());
    let [from, to] = ports.map_or([0; 2], |(ports, _)| ports.map(U16::get));
    Some(FourTuple {
        local: IpEndpoint { ip: destination, port: to },
        remote: IpEndpoint { ip: source, port: from },
    })
}

/// A packet's source and destination, and its payload if that is TCP. The packet may be truncated.
pub(crate) fn peek_v4(packet: &[u8]) -> Option<(Ip, Ip, Option<&[u8]>)> {
    let (header, rest) = take::<Ipv4Header>(packet).ok()?;
    let segment = rest.get(header.options_len().ok()?..)?;
    let [source, destination] = [header.source, header.destination].map(|ip| Ipv4Addr::from(ip).into());
    Some((source, destination, (header.protocol == ip::TCP).then_some(segment)))
}

pub(crate) fn peek_v6(packet: &[u8]) -> Option<(Ip, Ip, Option<&[u8]>)> {
    let (header, segment) = take::<Ipv6Header>(packet).ok()?;
    Some((header.source, header.destination, (header.next_header == ip::TCP).then_some(segment)))
}
