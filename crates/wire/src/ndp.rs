//! IPv6 neighbour solicitations and advertisements (RFC 4861, 4.3 and 4.4).

use std::net::Ipv6Addr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::checksum::Sum;
use crate::ethernet::{put, take};
use crate::ip::{self, Datagram, Envelope, ICMPV6};
use crate::{Ecn, Ip, Mac, Malformed};

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
const SOURCE_ADDRESS_OPTION: u8 = 1;
const TARGET_ADDRESS_OPTION: u8 = 2;
const OPTION_UNIT: usize = 8;

/// A packet that still has this hop limit has passed no router.
const ON_LINK_HOP_LIMIT: u8 = 255;
const ALL_NODES: Ip = Ip(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1).octets());

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NdpHeader {
    kind: u8,
    code: u8,
    checksum: [u8; 2],
    flags: u8,
    reserved: [u8; 3],
    target: Ip,
}

/// Whether a message asks or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NdpKind {
    /// Who has the target address?
    Solicitation,
    /// The sender has the target address.
    Advertisement {
        /// Whether it answers a solicitation.
        solicited: bool,
        /// Whether it replaces a hardware address that is already known.
        overrides: bool,
    },
}

/// A neighbour solicitation or advertisement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ndp {
    /// Solicitation or advertisement.
    pub kind: NdpKind,
    /// The frame's source.
    pub source_mac: Mac,
    /// The frame's destination.
    pub destination_mac: Mac,
    /// The sender; unspecified in a probe for duplicates (RFC 4862, 5.4.2).
    pub source: Ip,
    /// A host or a group.
    pub destination: Ip,
    /// The address asked about, or advertised.
    pub target: Ip,
    /// The link-layer address option: the source's in a solicitation, and the target's in an advertisement.
    pub link_address: Option<Mac>,
}

/// RFC 2464, 7.
fn mac_of_group(group: Ip) -> Mac {
    let [.., a, b, c, d] = group.0;
    Mac([0x33, 0x33, a, b, c, d])
}

impl Ndp {
    /// The most that an emitted frame's length can be.
    pub const FRAME_LEN: usize = 14 + 40 + size_of::<NdpHeader>() + OPTION_UNIT;

    /// Asks who has `target`. It is unicast to `known` if that is given, and otherwise multicast to the target's
    /// solicited-node group.
    pub fn solicitation(mac: Mac, source: Ip, target: Ip, known: Option<Mac>) -> Self {
        let group = target.solicited_node();
        let (destination, destination_mac) = known.map_or((group, mac_of_group(group)), |mac| (target, mac));
        let kind = NdpKind::Solicitation;
        Self { kind, source_mac: mac, destination_mac, source, destination, target, link_address: Some(mac) }
    }

    /// Tells every node that `target` is at `mac` (RFC 4861, 7.2.6).
    pub fn announcement(mac: Mac, target: Ip) -> Self {
        Self {
            kind: NdpKind::Advertisement { solicited: false, overrides: true },
            source_mac: mac,
            destination_mac: mac_of_group(ALL_NODES),
            source: target,
            destination: ALL_NODES,
            target,
            link_address: Some(mac),
        }
    }

    /// The answer to this solicitation: its target is at `mac`. A prober has no address yet, so it is
    /// answered through all nodes (RFC 4861, 7.2.4).
    #[must_use]
    pub fn reply(&self, mac: Mac) -> Self {
        let announcement = Self::announcement(mac, self.target);
        if self.source == Ip::default() {
            return announcement;
        }
        Self {
            kind: NdpKind::Advertisement { solicited: true, overrides: true },
            destination_mac: self.link_address.unwrap_or(self.source_mac),
            destination: self.source,
            ..announcement
        }
    }

    /// Writes the frame and returns its length.
    ///
    /// # Panics
    /// If `frame` is shorter than [`Self::FRAME_LEN`].
    pub fn emit(&self, frame: &mut [u8]) -> usize {
        let len = Self::FRAME_LEN - if self.link_address.is_some() { 0 } else { OPTION_UNIT };
        let envelope = Envelope {
            local_mac: self.source_mac,
            remote_mac: self.destination_mac,
            local: self.source,
            remote: self.destination,
            ecn: Ecn::NotCapable,
            protocol: ICMPV6,
        };
        let (message, pseudo_header) = envelope.emit(&mut frame[..len]);
        let (kind, flags) = match self.kind {
            NdpKind::Solicitation => (SOLICITATION, 0),
            NdpKind::Advertisement { solicited, overrides } => {
                (ADVERTISEMENT, u8::from(solicited) * SOLICITED + u8::from(overrides) * OVERRIDE)
            }
        };
        let (front, option) = message.split_at_mut(size_of::<NdpHeader>());
        if let Some(mac) = self.link_address {
            put(put(option, [self.kind.address_option(), 1]), mac);
        }
        let mut header =
            NdpHeader { kind, code: 0, checksum: [0; 2], flags, reserved: [0; 3], target: self.target };
        header.checksum = (pseudo_header + Sum::of(header.as_bytes()) + Sum::of(option)).finish();
        put(front, header);
        ip::set_hop_limit_v6(frame, ON_LINK_HOP_LIMIT);
        len
    }

    /// The rules of RFC 4861, 7.1.1 and 7.1.2, about addresses.
    fn is_valid(&self) -> bool {
        // A mapped address would let the message move an IPv4 neighbour.
        let is_host = |ip: Ip| ip.is_unicast() && !ip.is_v4();
        let is_addressed_well = match self.kind {
            NdpKind::Solicitation if self.source == Ip::default() => {
                self.destination == self.target.solicited_node() && self.link_address.is_none()
            }
            NdpKind::Advertisement { solicited: true, .. } => {
                is_host(self.source) && is_host(self.destination)
            }
            _ => is_host(self.source),
        };
        is_addressed_well
            && is_host(self.target)
            && self.source_mac.is_unicast()
            && self.link_address.is_none_or(Mac::is_unicast)
    }
}

impl NdpKind {
    fn address_option(self) -> u8 {
        if self == Self::Solicitation { SOURCE_ADDRESS_OPTION } else { TARGET_ADDRESS_OPTION }
    }
}

/// Whether an ICMPv6 message, not yet checked, claims to be one of these.
pub(crate) fn is_discovery(message: &[u8]) -> bool {
    matches!(message.first(), Some(&(SOLICITATION | ADVERTISEMENT)))
}

pub(crate) fn parse(datagram: &Datagram<'_>) -> Result<Ndp, Malformed> {
    let (header, options) = take::<NdpHeader>(datagram.payload)?;
    if !(datagram.pseudo_header + Sum::of(datagram.payload)).is_valid() {
        return Err(Malformed::BadIcmpChecksum);
    }
    let kind = match header.kind {
        SOLICITATION => NdpKind::Solicitation,
        _ => NdpKind::Advertisement {
            solicited: header.flags & SOLICITED != 0,
            overrides: header.flags & OVERRIDE != 0,
        },
    };
    let envelope = &datagram.envelope;
    let ndp = Ndp {
        kind,
        source_mac: envelope.remote_mac,
        destination_mac: envelope.local_mac,
        source: envelope.remote,
        destination: envelope.local,
        target: header.target,
        link_address: find_address(options, kind.address_option())?,
    };
    let is_valid = datagram.hop_limit == ON_LINK_HOP_LIMIT && header.code == 0 && ndp.is_valid();
    is_valid.then_some(ndp).ok_or(Malformed::BadNeighbourDiscovery)
}

/// Checks the length of every option, and returns the address in the first one of the `wanted` type.
fn find_address(mut options: &[u8], wanted: u8) -> Result<Option<Mac>, Malformed> {
    let mut found = None;
    while !options.is_empty() {
        let ([kind, units, address @ ..], _) = take::<[u8; OPTION_UNIT]>(options)?;
        if units == 0 || kind == wanted && units != 1 {
            return Err(Malformed::BadNeighbourDiscovery);
        }
        found = found.or((kind == wanted).then_some(Mac(address)));
        options = options.get(usize::from(units) * OPTION_UNIT..).ok_or(Malformed::Truncated)?;
    }
    Ok(found)
}
