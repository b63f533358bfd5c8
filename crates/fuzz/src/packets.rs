//! The frames that `tasio_wire` cannot write, and the mending of frames that have been tampered with.

use std::net::{IpAddr, Ipv6Addr};

use tasio_wire::checksum::checksum;
use tasio_wire::{ETHERNET_HEADER_LEN, Flags, FourTuple, Headers, Ip, Mac, Seq};

use crate::addresses::{HERE_MAC, THERE_MAC};
use crate::input::Input;

const ICMP: u8 = 1;
const TCP: u8 = 6;
const ICMPV6: u8 = 58;

pub(crate) const SOLICITATION: u8 = 135;
pub(crate) const ADVERTISEMENT: u8 = 136;

/// An ICMP or ICMPv6 message for the service. Its hop limit is the one that neighbour discovery needs.
pub(crate) fn icmp(from: Ip, to: Ip, [kind, code]: [u8; 2], argument: u32, body: &[u8]) -> Vec<u8> {
    let header = match from.v4().zip(to.v4()) {
        Some((from, to)) => {
            [&[8, 0, 0x45, 0, 0, 0, 0, 0, 0, 0, 255, ICMP, 0, 0][..], &from.octets(), &to.octets()].concat()
        }
        None => [&[0x86, 0xdd, 0x60, 0, 0, 0, 0, 0, ICMPV6, 255][..], &from.0, &to.0].concat(),
    };
    let mut frame =
        [&HERE_MAC.0[..], &THERE_MAC.0, &header, &[kind, code, 0, 0], &argument.to_be_bytes(), body].concat();
    mend_length(&mut frame);
    mend_checksums(&mut frame);
    frame
}

/// Any error about the segment at `seq` of a connection, which is named as its peer sees it.
pub(crate) fn icmp_error(input: &mut Input<'_>, tuple: FourTuple, seq: Seq) -> Vec<u8> {
    let headers = Headers { tuple: tuple.reversed(), seq, flags: Flags::ACK, ..Headers::default() };
    let mut quoted = vec![0; headers.size()];
    headers.emit(&mut quoted, 0);
    let is_v4 = tuple.local.ip.is_v4();
    let kind = match (input.percent(30), is_v4) {
        (false, true) => [3, 4],
        (false, false) => [2, 0],
        (true, true) => [input.pick(&[3, 3, 4, 5, 11, 12]), input.any::<u8>() % 16],
        (true, false) => [input.pick(&[1, 1, 3, 4]), input.any::<u8>() % 8],
    };
    let mtu = input.pick(&[1400_u32, 1280, 576, 68, 0, 9000]).wrapping_add(input.error());
    icmp(tuple.local.ip, tuple.remote.ip, kind, mtu, &quoted[ETHERNET_HEADER_LEN..])
}

/// Asks who has `target`, at its solicited-node address (RFC 4861, 4.3).
pub(crate) fn solicitation(from: Ip, target: Ip) -> Vec<u8> {
    let mut group = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).octets();
    group[13..].copy_from_slice(&target.0[13..]);
    let body = [&target.0[..], &[1, 1], &THERE_MAC.0].concat();
    let mut frame = icmp(from, Ip(group), [SOLICITATION, 0], 0, &body);
    frame[..6].copy_from_slice(&[&[0x33, 0x33][..], &group[12..]].concat());
    frame
}

/// Answers that `target` is at `mac` (RFC 4861, 4.4).
pub(crate) fn advertisement(to: Ip, target: Ip, mac: Mac) -> Vec<u8> {
    const SOLICITED_AND_OVERRIDE: u32 = 0x6000_0000;
    icmp(target, to, [ADVERTISEMENT, 0], SOLICITED_AND_OVERRIDE, &[&target.0[..], &[2, 1], &mac.0].concat())
}

/// Who asks, and for whom, if this is a solicitation that wants an answer.
pub(crate) fn solicited(frame: &[u8]) -> Option<(Ip, Ip)> {
    let ip = |at: usize| Some(Ip(*frame.get(at..)?.first_chunk()?));
    let (asker, target) = (ip(22)?, ip(62)?);
    let asks = frame[12..14] == [0x86, 0xdd] && frame[20] == ICMPV6 && frame[54] == SOLICITATION;
    (asks && !IpAddr::from(asker).is_unspecified()).then_some((asker, target))
}

/// The frame's IP packet, and whether that is IPv4, if it has room for a header.
fn packet_in(frame: &mut [u8]) -> Option<(&mut [u8], bool)> {
    match frame.split_at_mut_checked(ETHERNET_HEADER_LEN)? {
        ([.., 8, 0], packet) if packet.len() >= 20 => Some((packet, true)),
        ([.., 0x86, 0xdd], packet) if packet.len() >= 40 => Some((packet, false)),
        _ => None,
    }
}

fn length_of(bytes: &[u8]) -> [u8; 2] {
    u16::try_from(bytes.len()).expect("a frame is short").to_be_bytes()
}

/// Makes the IP header's length that of the frame.
pub(crate) fn mend_length(frame: &mut [u8]) {
    if let Some((packet, is_v4)) = packet_in(frame) {
        let (field, len) = if is_v4 { (2, length_of(packet)) } else { (4, length_of(&packet[40..])) };
        packet[field..field + 2].copy_from_slice(&len);
    }
}

/// Makes right as many checksums as can be found.
pub(crate) fn mend_checksums(frame: &mut [u8]) -> Option<()> {
    let (packet, is_v4) = packet_in(frame)?;
    let number = |at: usize| usize::from(u16::from_be_bytes([packet[at], packet[at + 1]]));
    let (addresses, mut protocol, mut start, end) = if is_v4 {
        (packet[12..20].to_vec(), packet[9], usize::from(packet[0] & 15) * 4, number(2))
    } else {
        (packet[8..40].to_vec(), packet[6], 40, 40 + number(4))
    };
    if is_v4 {
        set_checksum(packet.get_mut(..start)?, 10, &[])?;
    }
    while !is_v4 && matches!(protocol, 0 | 43 | 60) {
        (protocol, start) = (*packet.get(start)?, start + 8 + 8 * usize::from(*packet.get(start + 1)?));
    }
    let message = packet.get_mut(start..end)?;
    let pseudo_header = [&addresses[..], &[0, protocol], &length_of(message)].concat();
    match protocol {
        TCP => set_checksum(message, 16, &pseudo_header),
        ICMPV6 => set_checksum(message, 2, &pseudo_header),
        ICMP => set_checksum(message, 2, &[]),
        _ => None,
    }
}

fn set_checksum(message: &mut [u8], field: usize, pseudo_header: &[u8]) -> Option<()> {
    message.get_mut(field..field + 2)?.fill(0);
    let sum = checksum(&[pseudo_header, message].concat());
    message[field..field + 2].copy_from_slice(&sum.to_be_bytes());
    Some(())
}
