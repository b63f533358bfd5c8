//! The IPv4 (RFC 791) and IPv6 (RFC 8200) headers, with the Ethernet header before them.

use std::net::{Ipv4Addr, Ipv6Addr};

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::checksum::Sum;
use crate::ethernet::{self, ETHERNET_HEADER_LEN, EthernetHeader, put, take, view};
use crate::{Ip, Mac, Malformed};

pub(crate) const ICMP: u8 = 1;
pub(crate) const TCP: u8 = 6;
pub(crate) const ICMPV6: u8 = 58;
const HOP_BY_HOP_OPTIONS: u8 = 0;
const ROUTING_HEADER: u8 = 43;
const FRAGMENT_HEADER: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
const HOP_LIMIT: u8 = 64;

/// The congestion bits of the IP header (RFC 3168 section 5).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ecn {
    /// The sender does not use ECN.
    #[default]
    NotCapable = 0,
    /// ECN-capable, codepoint 1.
    Capable1 = 1,
    /// ECN-capable, codepoint 0: the one that classic ECN and DCTCP send.
    Capable0 = 2,
    /// A queue on the way marked the packet instead of dropping it.
    CongestionExperienced = 3,
}

impl Ecn {
    #[inline(always)]
    fn from_low_bits(bits: u32) -> Self {
        match bits & 3 {
            0 => Self::NotCapable,
            1 => Self::Capable1,
            2 => Self::Capable0,
            _ => Self::CongestionExperienced,
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Ipv4Header {
    version_and_words: u8,
    traffic_class: u8,
    total_len: U16,
    identification: U16,
    fragment: U16,
    time_to_live: u8,
    pub(crate) protocol: u8,
    checksum: [u8; 2],
    pub(crate) source: [u8; 4],
    pub(crate) destination: [u8; 4],
}

impl Ipv4Header {
    /// The length of the options that follow, if this is a whole IPv4 packet's header.
    #[inline(always)]
    pub(crate) fn options_len(&self) -> Result<usize, Malformed> {
        match self.version_and_words {
            _ if self.fragment.get() & MORE_FRAGMENTS_AND_OFFSET != 0 => Err(Malformed::Fragment),
            byte @ 0x45..=0x4f => Ok(usize::from(byte - 0x45) * 4),
            _ => Err(Malformed::BadIpHeader),
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Ipv6Header {
    version_class_and_label: U32,
    payload_len: U16,
    pub(crate) next_header: u8,
    hop_limit: u8,
    pub(crate) source: Ip,
    pub(crate) destination: Ip,
}

/// What the Ethernet and IP headers say, in either family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub(crate) local_mac: Mac,
    pub(crate) remote_mac: Mac,
    pub(crate) local: Ip,
    pub(crate) remote: Ip,
    pub(crate) ecn: Ecn,
    pub(crate) protocol: u8,
}

/// A received IP packet whose headers have been checked.
pub(crate) struct Datagram<'a> {
    pub(crate) envelope: Envelope,
    /// Whether both addresses can name single hosts (RFC 9293 section 3.9.2.3).
    pub(crate) is_unicast: bool,
    pub(crate) hop_limit: u8,
    pub(crate) pseudo_header: Sum,
    pub(crate) payload: &'a [u8],
}

/// Whether an IPv4 packet, not yet checked, claims to be TCP.
#[inline(always)]
pub(crate) fn looks_like_tcp(bytes: &[u8]) -> bool {
    view::<Ipv4Header>(bytes).is_ok_and(|(header, _)| header.protocol == TCP)
}

#[inline(always)]
pub(crate) fn parse_v4<'a>(link: &EthernetHeader, bytes: &'a [u8]) -> Result<Datagram<'a>, Malformed> {
    let (header, rest) = view::<Ipv4Header>(bytes)?;
    let options_len = header.options_len()?;
    let total_len = usize::from(header.total_len.get());
    let payload_len =
        total_len.checked_sub(size_of::<Ipv4Header>() + options_len).ok_or(Malformed::BadIpHeader)?;
    let rest = rest.get(..options_len + payload_len).ok_or(Malformed::Truncated)?;
    let (options, payload) = rest.split_at(options_len);
    let options = if options.is_empty() { Sum::default() } else { Sum::of(options) };
    if !(Sum::of(header.as_bytes()) + options).is_valid() {
        return Err(Malformed::BadIpChecksum);
    }
    let (to, from) = (Ipv4Addr::from(header.destination), Ipv4Addr::from(header.source));
    let (local, remote) = (to.into(), from.into());
    let EthernetHeader { destination: local_mac, source: remote_mac, .. } = *link;
    let protocol = header.protocol;
    let ecn = Ecn::from_low_bits(header.traffic_class.into());
    let is_host = |ip: Ipv4Addr| !(ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast());
    Ok(Datagram {
        envelope: Envelope { local_mac, remote_mac, local, remote, ecn, protocol },
        is_unicast: is_host(to) && is_host(from),
        hop_limit: header.time_to_live,
        pseudo_header: Sum::of_number(to) + Sum::of_number(from) + sum_of_rest(protocol, payload_len),
        payload,
    })
}

#[inline(always)]
pub(crate) fn parse_v6<'a>(link: &EthernetHeader, bytes: &'a [u8]) -> Result<Datagram<'a>, Malformed> {
    let (header, rest) = take::<Ipv6Header>(bytes)?;
    let first_word = header.version_class_and_label.get();
    if first_word >> 28 != 6 {
        return Err(Malformed::BadIpHeader);
    }
    let payload = rest.get(..header.payload_len.get().into()).ok_or(Malformed::Truncated)?;
    let (protocol, payload) = skip_extensions(header.next_header, payload)?;
    let (local, remote) = (header.destination, header.source);
    let EthernetHeader { destination: local_mac, source: remote_mac, .. } = *link;
    let ecn = Ecn::from_low_bits(first_word >> 20);
    // A mapped address would let an IPv6 packet pose as one of an IPv4 flow.
    let is_host = |ip: Ip| ip != Ip::default() && !Ipv6Addr::from(ip.0).is_multicast() && !ip.is_v4();
    Ok(Datagram {
        envelope: Envelope { local_mac, remote_mac, local, remote, ecn, protocol },
        is_unicast: is_host(local) && is_host(remote),
        hop_limit: header.hop_limit,
        pseudo_header: Sum::of(&local.0) + Sum::of(&remote.0) + sum_of_rest(protocol, payload.len()),
        payload,
    })
}

/// Skips the extension headers that a host may ignore (RFC 8200, 4). Each is at least 8 bytes long, so the frame's
/// length bounds the walk.
fn skip_extensions(mut protocol: u8, mut bytes: &[u8]) -> Result<(u8, &[u8]), Malformed> {
    let mut is_first = true;
    while matches!(protocol, HOP_BY_HOP_OPTIONS | ROUTING_HEADER | DESTINATION_OPTIONS) {
        let ([next, extra_words, _, segments_left], _) = take::<[u8; 4]>(bytes)?;
        let (header, rest) =
            bytes.split_at_checked(8 + 8 * usize::from(extra_words)).ok_or(Malformed::Truncated)?;
        let is_harmless = match protocol {
            ROUTING_HEADER => segments_left == 0,
            HOP_BY_HOP_OPTIONS if !is_first => false,
            _ => may_skip_options(&header[2..]),
        };
        if !is_harmless {
            return Err(Malformed::ExtensionHeader);
        }
        protocol = next;
        bytes = rest;
        is_first = false;
    }
    if protocol == FRAGMENT_HEADER { Err(Malformed::Fragment) } else { Ok((protocol, bytes)) }
}

/// RFC 8200, 4.2: the top two bits of an option's type are zero if a host may ignore it.
fn may_skip_options(mut options: &[u8]) -> bool {
    loop {
        options = match *options {
            [] => return true,
            [0, ref rest @ ..] => rest,
            [..0x40, len, ref rest @ ..] if usize::from(len) <= rest.len() => &rest[len.into()..],
            _ => return false,
        };
    }
}

/// Changes the hop limit of an emitted IPv6 frame. No checksum covers it.
pub(crate) fn set_hop_limit_v6(frame: &mut [u8], hop_limit: u8) {
    frame[ETHERNET_HEADER_LEN + std::mem::offset_of!(Ipv6Header, hop_limit)] = hop_limit;
}

/// The sum of the pseudo-header's fields other than the addresses.
#[inline(always)]
fn sum_of_rest(protocol: u8, payload_len: usize) -> Sum {
    Sum::of_number(u32::from(protocol) + u32::from(length_field(payload_len)))
}

#[inline(always)]
fn length_field(len: usize) -> u16 {
    u16::try_from(len).expect("an IP packet is shorter than 64 KiB")
}

/// The length of the Ethernet and IP headers of a packet sent to `remote`.
#[inline(always)]
pub(crate) fn headers_len(remote: Ip) -> usize {
    ETHERNET_HEADER_LEN + if remote.is_v4() { size_of::<Ipv4Header>() } else { size_of::<Ipv6Header>() }
}

impl Envelope {
    /// Writes both headers of a packet that fills `frame`. Returns its payload and its pseudo-header's sum.
    #[inline(always)]
    pub(crate) fn emit<'a>(&self, frame: &'a mut [u8]) -> (&'a mut [u8], Sum) {
        debug_assert_eq!(self.local.is_v4(), self.remote.is_v4());
        // Field by field: a whole header would be put together on the stack, and loading it back stalls.
        let rest = put(put(frame, self.remote_mac), self.local_mac);
        let (payload, addresses) = match self.remote.v4() {
            Some(remote) => self.emit_v4(remote, put(rest, U16::new(ethernet::IPV4))),
            None => self.emit_v6(put(rest, U16::new(ethernet::IPV6))),
        };
        let pseudo_header = addresses + sum_of_rest(self.protocol, payload.len());
        (payload, pseudo_header)
    }

    #[inline(always)]
    fn emit_v4<'a>(&self, remote: Ipv4Addr, packet: &'a mut [u8]) -> (&'a mut [u8], Sum) {
        let [.., a, b, c, d] = self.local.0;
        let local = Ipv4Addr::new(a, b, c, d);
        let total_len = length_field(packet.len());
        // Summed from the values: loading bytes just stored in smaller pieces would stall.
        let addresses = Sum::of_number(local) + Sum::of_number(remote);
        let fixed = u32::from(DONT_FRAGMENT) + u32::from_be_bytes([0x45, 0, HOP_LIMIT, self.protocol]);
        let sum = addresses + Sum::of_number(fixed + self.ecn as u32 + u32::from(total_len));
        let header = Ipv4Header {
            version_and_words: 0x45,
            traffic_class: self.ecn as u8,
            total_len: total_len.into(),
            // RFC 6864 section 4.1: a packet that cannot be fragmented needs no identification.
            identification: U16::ZERO,
            fragment: DONT_FRAGMENT.into(),
            time_to_live: HOP_LIMIT,
            protocol: self.protocol,
            checksum: sum.finish(),
            source: local.octets(),
            destination: remote.octets(),
        };
        (put(packet, header), addresses)
    }

    #[inline(always)]
    fn emit_v6<'a>(&self, packet: &'a mut [u8]) -> (&'a mut [u8], Sum) {
        let header = Ipv6Header {
            version_class_and_label: (6 << 28 | (self.ecn as u32) << 20).into(),
            payload_len: length_field(packet.len() - size_of::<Ipv6Header>()).into(),
            next_header: self.protocol,
            hop_limit: HOP_LIMIT,
            source: self.local,
            destination: self.remote,
        };
        (put(packet, header), Sum::of(&self.local.0) + Sum::of(&self.remote.0))
    }
}
