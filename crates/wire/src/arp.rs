//! ARP for IPv4 over Ethernet (RFC 826).

use std::net::Ipv4Addr;

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ethernet::{self, ETHERNET_HEADER_LEN, EthernetHeader, put, take};
use crate::{Mac, Malformed, Packet};

/// Hardware type 1 (Ethernet), protocol 0x0800 (IPv4), and the lengths of their addresses.
const ETHERNET_AND_IPV4: [u8; 6] = [0, 1, 8, 0, 6, 4];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ArpBody {
    format: [u8; 6],
    operation: U16,
    sender_mac: Mac,
    sender_ip: [u8; 4],
    target_mac: Mac,
    target_ip: [u8; 4],
}

/// Whether an ARP message asks or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArpOperation {
    /// Who has the target address?
    Request = 1,
    /// The sender has the address that was asked about.
    Reply = 2,
}

/// An ARP message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arp {
    /// Request or reply.
    pub operation: ArpOperation,
    /// The sender's hardware address.
    pub sender_mac: Mac,
    /// The sender's address; unspecified in a probe (RFC 5227).
    pub sender_ip: Ipv4Addr,
    /// The asker's hardware address, in a reply.
    pub target_mac: Mac,
    /// The address asked about, or in a reply the asker's.
    pub target_ip: Ipv4Addr,
}

impl Arp {
    /// The length of an emitted frame.
    pub const FRAME_LEN: usize = ETHERNET_HEADER_LEN + size_of::<ArpBody>();

    /// Asks who has `target_ip`.
    pub fn request(sender_mac: Mac, sender_ip: Ipv4Addr, target_ip: Ipv4Addr) -> Self {
        let operation = ArpOperation::Request;
        Self { operation, sender_mac, sender_ip, target_mac: Mac::default(), target_ip }
    }

    /// The answer to this request: its target is at `mac`.
    #[must_use]
    pub fn reply(&self, mac: Mac) -> Self {
        Self {
            operation: ArpOperation::Reply,
            sender_mac: mac,
            sender_ip: self.target_ip,
            target_mac: self.sender_mac,
            target_ip: self.sender_ip,
        }
    }

    /// Writes the frame and returns its length. It is broadcast unless `target_mac` names a station.
    ///
    /// # Panics
    /// If `frame` is shorter than [`Self::FRAME_LEN`].
    pub fn emit(&self, frame: &mut [u8]) -> usize {
        let destination = if self.target_mac.is_unicast() { self.target_mac } else { Mac::BROADCAST };
        let link = EthernetHeader { destination, source: self.sender_mac, ether_type: ethernet::ARP.into() };
        let body = ArpBody {
            format: ETHERNET_AND_IPV4,
            operation: (self.operation as u16).into(),
            sender_mac: self.sender_mac,
            sender_ip: self.sender_ip.octets(),
            target_mac: self.target_mac,
            target_ip: self.target_ip.octets(),
        };
        put(put(frame, link), body);
        Self::FRAME_LEN
    }
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Packet<'_>, Malformed> {
    let (body, _) = take::<ArpBody>(bytes)?;
    let operation = match (body.format, body.operation.get()) {
        (ETHERNET_AND_IPV4, 1) => ArpOperation::Request,
        (ETHERNET_AND_IPV4, 2) => ArpOperation::Reply,
        _ => return Ok(Packet::Other),
    };
    if !body.sender_mac.is_unicast() {
        return Err(Malformed::BadAddress);
    }
    Ok(Packet::Arp(Arp {
        operation,
        sender_mac: body.sender_mac,
        sender_ip: body.sender_ip.into(),
        target_mac: body.target_mac,
        target_ip: body.target_ip.into(),
    }))
}
