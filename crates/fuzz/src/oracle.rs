//! A second opinion on each frame, from etherparse.

use std::net::IpAddr;

use etherparse::checksum::Sum16BitWords;
use etherparse::{NetSlice, SlicedPacket, TcpOptionElement, TcpSlice, TransportSlice};
use tasio_wire::{
    ETHERNET_HEADER_LEN, FourTuple, Headers, Malformed, Packet, SackBlock, Segment, Seq, TcpOptions,
    Timestamps, parse,
};

use crate::addresses::{HERE, HERE_MAC};

/// What etherparse finds in an IP header.
struct Envelope {
    source: IpAddr,
    destination: IpAddr,
    ecn: u8,
    is_intact: bool,
}

fn envelope(packet: &SlicedPacket<'_>) -> Option<Envelope> {
    match packet.net.as_ref()? {
        NetSlice::Ipv4(ip) => Some(Envelope {
            source: ip.header().source_addr().into(),
            destination: ip.header().destination_addr().into(),
            ecn: ip.header().ecn().value(),
            is_intact: sums_to_zero(ip.header().slice()),
        }),
        NetSlice::Ipv6(ip) => Some(Envelope {
            source: ip.header().source_addr().into(),
            destination: ip.header().destination_addr().into(),
            ecn: ip.header().traffic_class() & 3,
            is_intact: true,
        }),
        NetSlice::Arp(_) => None,
    }
}

fn sums_to_zero(bytes: &[u8]) -> bool {
    Sum16BitWords::new().add_slice(bytes).ones_complement() == 0
}

/// Whether every checksum is right, if this is TCP or ICMP.
fn is_intact(packet: &SlicedPacket<'_>) -> Option<bool> {
    let (envelope, payload) = (envelope(packet)?, packet.ip_payload()?);
    let octets = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let [high, low] = u16::try_from(payload.payload.len()).ok()?.to_be_bytes();
    let mut covered = match packet.transport.as_ref()? {
        TransportSlice::Icmpv4(_) => Vec::new(),
        TransportSlice::Udp(_) => return None,
        _ => [octets(envelope.source), octets(envelope.destination), vec![0, payload.ip_number.0, high, low]]
            .concat(),
    };
    covered.extend(payload.payload);
    Some(envelope.is_intact && sums_to_zero(&covered))
}

/// Checks that the parser and etherparse agree, wherever both can read a frame.
pub(crate) fn check_parser(frame: &[u8]) {
    let ours = parse(frame);
    if let Ok(Packet::Tcp(segment)) = &ours {
        check_round_trip(segment);
    }
    let Ok(theirs) = SlicedPacket::from_ethernet(frame) else { return };
    match (ours, &theirs.transport, &theirs.net) {
        (Ok(Packet::Tcp(segment)), Some(TransportSlice::Tcp(tcp)), _) => compare(&segment, &theirs, tcp),
        (Ok(Packet::Arp(arp)), _, Some(NetSlice::Arp(theirs))) => {
            assert_eq!(arp.operation as u16, theirs.operation().0);
            let macs = [theirs.sender_hw_addr(), theirs.target_hw_addr()];
            assert_eq!([arp.sender_mac.0, arp.target_mac.0], macs);
            let addresses = [theirs.sender_protocol_addr(), theirs.target_protocol_addr()];
            assert_eq!([arp.sender_ip.octets(), arp.target_ip.octets()], addresses);
        }
        (Ok(Packet::Tcp(_) | Packet::Arp(_)), ..) => panic!("{ours:?} is {theirs:?} to etherparse"),
        (Err(Malformed::BadIpChecksum | Malformed::BadTcpChecksum | Malformed::BadIcmpChecksum), ..) => {
            assert_ne!(is_intact(&theirs), Some(true), "a right checksum was refused");
        }
        (Ok(Packet::Other) | Err(_), ..) => {}
        (Ok(_), ..) => assert_eq!(is_intact(&theirs), Some(true), "{ours:?} is not intact ICMP"),
    }
}

fn compare(Segment { headers, payload }: &Segment<'_>, packet: &SlicedPacket<'_>, tcp: &TcpSlice<'_>) {
    let Envelope { source, destination, ecn, .. } = envelope(packet).expect("TCP comes in IP");
    let tuple =
        FourTuple::new((destination, tcp.destination_port()).into(), (source, tcp.source_port()).into());
    assert_eq!(is_intact(packet), Some(true), "a wrong checksum was accepted");
    assert_eq!((headers.tuple, headers.ecn as u8, *payload), (tuple, ecn, tcp.payload()));
    assert_eq!((headers.seq.0, headers.ack.0), (tcp.sequence_number(), tcp.acknowledgment_number()));
    assert_eq!((headers.flags.bits(), headers.window), (tcp.slice()[13], tcp.window_size()));
    if let Some(options) = options(tcp) {
        assert_eq!(headers.options, options);
    }
}

/// etherparse gives up at an option that it does not know.
fn options(tcp: &TcpSlice<'_>) -> Option<TcpOptions> {
    let mut options = TcpOptions::default();
    for option in tcp.options_iterator() {
        match option.ok()? {
            TcpOptionElement::Noop => {}
            TcpOptionElement::MaximumSegmentSize(mss) => options.mss = Some(mss),
            TcpOptionElement::WindowScale(shift) => options.window_scale = Some(shift.min(14)),
            TcpOptionElement::SelectiveAcknowledgementPermitted => options.sack_permitted = true,
            TcpOptionElement::Timestamp(value, echo) => options.timestamps = Some(Timestamps { value, echo }),
            TcpOptionElement::SelectiveAcknowledgement(first, rest) => {
                let blocks = [first].into_iter().chain(rest.into_iter().flatten());
                options.sack =
                    blocks.map(|(start, end)| SackBlock { start: Seq(start), end: Seq(end) }).collect();
            }
        }
    }
    Some(options)
}

/// A segment that is written again must read the same, but for the blocks that no longer fit.
fn check_round_trip(&Segment { headers, payload }: &Segment<'_>) {
    let (local_mac, remote_mac) = (headers.remote_mac, headers.local_mac);
    let turned = Headers { local_mac, remote_mac, tuple: headers.tuple.reversed(), ..headers };
    let mut frame = [&vec![0; turned.size()], payload].concat();
    turned.emit(&mut frame, payload.len());
    let Ok(Packet::Tcp(mut again)) = parse(&frame) else { panic!("{turned:?} cannot be read back") };
    assert!(headers.options.sack.starts_with(&again.headers.options.sack));
    again.headers.options.sack = headers.options.sack;
    assert_eq!(again, Segment { headers, payload });
}

/// Checks that a frame from the service is well formed, and is from the service.
pub(crate) fn check_emitted(frame: &[u8]) {
    let (ours, theirs) = (parse(frame), SlicedPacket::from_ethernet(frame));
    let (Ok(ours), Ok(theirs)) = (ours, &theirs) else { panic!("sent {frame:02x?}: {ours:?}, {theirs:?}") };
    assert!(frame.len() <= ETHERNET_HEADER_LEN + 1500 && frame[6..12] == HERE_MAC.0, "sent {frame:02x?}");
    if let Some(Envelope { source, .. }) = envelope(theirs) {
        // Neighbour discovery also speaks from no address, and from a link-local one.
        let is_scoped = matches!(source, IpAddr::V6(ip) if ip.is_unspecified() || ip.is_unicast_link_local());
        assert!(HERE.contains(&source) || is_scoped, "the service posed as {source}");
    }
    match (ours, &theirs.transport) {
        (Packet::Tcp(segment), Some(TransportSlice::Tcp(tcp))) => compare(&segment, theirs, tcp),
        (Packet::Arp(_), _) => {}
        _ => assert_eq!(is_intact(theirs), Some(true), "sent {frame:02x?}"),
    }
}
