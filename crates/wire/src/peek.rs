//! A frame's addresses and ports, read without the checks that would refuse a damaged frame.

use std::net::Ipv4Addr;

use zerocopy::network_endian::U16;

use crate::ethernet::{self, EthernetHeader, view};
use crate::ip::{self, Ipv4Header, Ipv6Header};
use crate::{FourTuple, Ip, IpEndpoint};

/// An IP packet's four-tuple, with its destination as the local end. The ports are zero unless a TCP header follows the
/// IP header directly.
pub fn peek_tuple(frame: &[u8]) -> Option<FourTuple> {
    let (link, packet) = view::<EthernetHeader>(frame).ok()?;
    let (source, destination, protocol, payload): (Ip, Ip, _, _) = match link.ether_type.get() {
        ethernet::IPV4 => {
            let (header, rest) = view::<Ipv4Header>(packet).ok()?;
            let [source, destination] = [header.source, header.destination].map(Ipv4Addr::from);
            (source.into(), destination.into(), header.protocol, rest.get(header.options_len().ok()?..)?)
        }
        ethernet::IPV6 => {
            let (header, rest) = ethernet::take::<Ipv6Header>(packet).ok()?;
            (header.source, header.destination, header.next_header, rest)
        }
        _ => return None,
    };
    let ports = view::<[U16; 2]>(payload).ok().filter(|_| protocol == ip::TCP);
    let [from, to] = ports.map_or([0; 2], |(ports, _)| ports.map(U16::get));
    Some(FourTuple {
        local: IpEndpoint { ip: destination, port: to },
        remote: IpEndpoint { ip: source, port: from },
    })
}
