//! Echo requests, and errors about TCP segments, in ICMP (RFC 792) and ICMPv6 (RFC 4443).

use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::checksum::Sum;
use crate::ethernet::{self, put, take};
use crate::ip::{self, Datagram, Envelope, ICMP, ICMPV6};
use crate::peek::peek;
use crate::{Ecn, FourTuple, Ip, Mac, Malformed, Packet, Seq};

const ECHO_REQUEST: u8 = 8;
const ECHO_REPLY: u8 = 0;
const ECHO_REQUEST_V6: u8 = 128;
const ECHO_REPLY_V6: u8 = 129;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct IcmpHeader {
    kind: u8,
    code: u8,
    checksum: [u8; 2],
    /// An echo's identifier and sequence number, or an error's MTU.
    argument: U32,
}

/// A ping, over IPv4 or IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EchoRequest<'a> {
    envelope: Envelope,
    identifier_and_sequence: u32,
    data: &'a [u8],
}

impl EchoRequest<'_> {
    /// The address that was pinged.
    pub fn local(&self) -> Ip {
        self.envelope.local
    }

    /// The address that asked.
    pub fn remote(&self) -> Ip {
        self.envelope.remote
    }

    /// Writes the reply, from `mac`, and returns its length; or `None` if it does not fit in `frame`.
    pub fn emit_reply(&self, mac: Mac, frame: &mut [u8]) -> Option<usize> {
        let len = ip::headers_len(self.remote()) + size_of::<IcmpHeader>() + self.data.len();
        let envelope = Envelope { local_mac: mac, ecn: Ecn::NotCapable, ..self.envelope };
        let (message, pseudo_header) = envelope.emit(frame.get_mut(..len)?);
        let kind = if envelope.protocol == ICMP { ECHO_REPLY } else { ECHO_REPLY_V6 };
        let mut header =
            IcmpHeader { kind, code: 0, checksum: [0; 2], argument: self.identifier_and_sequence.into() };
        let (front, data) = message.split_at_mut(size_of::<IcmpHeader>());
        data.copy_from_slice(self.data);
        header.checksum =
            (covered(&envelope, pseudo_header) + Sum::of(header.as_bytes()) + Sum::of(data)).finish();
        put(front, header);
        Some(len)
    }
}

/// What went wrong with a segment on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpErrorKind {
    /// There is no route to the network.
    NetworkUnreachable,
    /// The host does not answer, or cannot be reached for another reason.
    HostUnreachable,
    /// The host has no TCP.
    ProtocolUnreachable,
    /// Nothing listens on the port.
    PortUnreachable,
    /// A filter refused the segment.
    Prohibited,
    /// The packet exceeds the next hop's MTU (RFC 1191, RFC 8201).
    TooBig {
        /// That MTU, unchecked. Routers older than RFC 1191 send zero.
        mtu: u32,
    },
    /// The hop limit ran out.
    TimeExceeded,
    /// A router or the host could not read the IP header.
    ParameterProblem,
}

/// An error about a segment that this host is said to have sent.
///
/// Anyone can forge one: act on it only if `seq` is in flight (RFC 5927 section 4.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IcmpError {
    /// What went wrong.
    pub kind: IcmpErrorKind,
    /// The quoted segment's connection: `local` is that segment's source.
    pub tuple: FourTuple,
    /// The quoted segment's sequence number.
    pub seq: Seq,
}

/// Only ICMPv6's checksum covers a pseudo-header.
fn covered(envelope: &Envelope, pseudo_header: Sum) -> Sum {
    if envelope.protocol == ICMPV6 { pseudo_header } else { Sum::default() }
}

pub(crate) fn parse(datagram: Datagram<'_>) -> Result<Packet<'_>, Malformed> {
    let envelope = datagram.envelope;
    if (envelope.protocol == ICMP) != envelope.local.is_v4() {
        return Ok(Packet::Other);
    }
    let (header, body) = take::<IcmpHeader>(datagram.payload)?;
    if !(covered(&envelope, datagram.pseudo_header) + Sum::of(datagram.payload)).is_valid() {
        return Err(Malformed::BadIcmpChecksum);
    }
    if let (ICMP, ECHO_REQUEST) | (ICMPV6, ECHO_REQUEST_V6) = (envelope.protocol, header.kind) {
        let identifier_and_sequence = header.argument.get();
        return Ok(Packet::EchoRequest(EchoRequest { envelope, identifier_and_sequence, data: body }));
    }
    Ok(parse_error(&envelope, &header, body).map_or(Packet::Other, Packet::IcmpError))
}

fn parse_error(envelope: &Envelope, header: &IcmpHeader, quote: &[u8]) -> Option<IcmpError> {
    let (kind, (quoted, segment)) = match envelope.protocol {
        ICMP => (error_kind_v4(header)?, peek(ethernet::IPV4, quote)?),
        _ => (error_kind_v6(header)?, peek(ethernet::IPV6, quote)?),
    };
    // Every error quotes at least this much of the TCP header.
    let ([_ports, seq], _) = take::<[U32; 2]>(segment?).ok()?;
    let tuple = quoted.reversed();
    // An error goes back to the sender of the packet that it quotes.
    (tuple.local.ip == envelope.local).then_some(IcmpError { kind, tuple, seq: Seq(seq.get()) })
}

fn error_kind_v4(header: &IcmpHeader) -> Option<IcmpErrorKind> {
    Some(match (header.kind, header.code) {
        (3, 0 | 6 | 11) => IcmpErrorKind::NetworkUnreachable,
        (3, 2) => IcmpErrorKind::ProtocolUnreachable,
        (3, 3) => IcmpErrorKind::PortUnreachable,
        (3, 4) => IcmpErrorKind::TooBig { mtu: header.argument.get() & 0xffff },
        (3, 9 | 10 | 13) => IcmpErrorKind::Prohibited,
        (3, _) => IcmpErrorKind::HostUnreachable,
        (11, _) => IcmpErrorKind::TimeExceeded,
        (12, _) => IcmpErrorKind::ParameterProblem,
        _ => return None,
    })
}

fn error_kind_v6(header: &IcmpHeader) -> Option<IcmpErrorKind> {
    Some(match (header.kind, header.code) {
        (1, 0) => IcmpErrorKind::NetworkUnreachable,
        (1, 1 | 5 | 6) => IcmpErrorKind::Prohibited,
        (1, 4) => IcmpErrorKind::PortUnreachable,
        (1, _) => IcmpErrorKind::HostUnreachable,
        (2, _) => IcmpErrorKind::TooBig { mtu: header.argument.get() },
        (3, _) => IcmpErrorKind::TimeExceeded,
        (4, _) => IcmpErrorKind::ParameterProblem,
        _ => return None,
    })
}
