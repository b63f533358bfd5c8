//! A frame's addresses and ports, read without the checks that would refuse a damaged frame.

use std::net::Ipv4Addr;

use zerocopy::network_endian::U16;

use crate::ethernet::{self, EthernetHeader, take, view};
use crate::ip::{self, Ipv4Header, Ipv6Header};
use crate::{FourTuple, IpEndpoint};

/// An IP packet's four-tuple, with its destination as the local end. The ports are zero unless a TCP header follows the
/// IP header directly.
pub fn peek_tuple(frame: &[u8]) -> Option<FourTuple> {
    let (link, packet) = view::<EthernetHeader>(frame).ok()?;
    peek(link.ether_type.get(), packet).map(|(tuple, _)| tuple)
}

/// Like [`peek_tuple`], for a packet that may be truncated. It also gives the packet's payload if that is TCP.
pub(crate) fn peek(ether_type: u16, packet: &[u8]) -> Option<(FourTuple, Option<&[u8]>)> {
    let (source, destination, protocol, payload) = match ether_type {
        ethernet::IPV4 => {
            let (header, rest) = take::<Ipv4Header>(packet).ok()?;
            let [source, destination] =
                [header.source, header.destination].map(|ip| Ipv4Addr::from(ip).into());
            (source, destination, header.protocol, rest.get(header.options_len().ok()?..)?)
        }
        ethernet::IPV6 => {
            let (header, rest) = take::<Ipv6Header>(packet).ok()?;
            (header.source, header.destination, header.next_header, rest)
        }
        _ => return None,
    };
    let segment = (protocol == ip::TCP).then_some(payload);
    let ports = segment.and_then(|segment| view::<[U16; 2]>(segment).ok());
    let [from, to] = ports.map_or([0; 2], |(ports, _)| ports.map(U16::get));
    let local = IpEndpoint { ip: destination, port: to };
    Some((FourTuple { local, remote: IpEndpoint { ip: source, port: from } }, segment))
}
