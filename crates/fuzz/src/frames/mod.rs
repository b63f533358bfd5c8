//! Any bytes at all, as frames for the parser and for a service with connections of both families.

use std::net::IpAddr;

use tasio_sim::{ALICE, BOB};
use tasio_slowpath::Config;
use tasio_wire::{Arp, ETHERNET_HEADER_LEN, Flags, Headers, Ip, SackBlock};

use crate::addresses::{HERE, HERE_MAC, THERE, THERE_MAC};
use crate::input::{Input, trace};
use crate::rig::Rig;
use crate::{oracle, packets};

/// A device with jumbo frames can bring more than the service would send.
const MAX_LEN: usize = 2000;

/// No frame may make the service panic, read it otherwise than etherparse does, answer it with a
/// malformed one, or keep state for ever.
pub(crate) fn frames(bytes: &[u8]) {
    let (mut input, mut rig) = (Input::new(bytes), Rig::new(Config::default(), false));
    let listener = rig.listen(ALICE, 80);
    for family in 0..2 {
        let peer = rig.add_caller(family, 80);
        rig.shake_hands(peer);
        let socket = rig.node.accept(&listener).expect("an honest peer is accepted");
        rig.node.write(&socket, &[0; 3000]);
        // These two stay in their handshakes.
        rig.add_caller(family, 80);
        if let Ok(socket) = rig.node.connect(ALICE, rig.vacant_address(family)) {
            rig.add_callee(&socket);
        }
    }
    rig.flush();
    while !input.is_empty() {
        let burst = Vec::from_iter((0..=input.below(3)).map(|_| any_frame(&mut input, &mut rig)));
        burst.iter().for_each(|frame| oracle::check_parser(frame));
        rig.node.deliver(&burst);
        rig.flush();
        if input.percent(5) {
            rig.wait(input.time());
        }
    }
    rig.finish([ALICE, BOB]);
}

fn any_frame(input: &mut Input<'_>, rig: &mut Rig) -> Vec<u8> {
    let mut frame = if input.percent(5) { input.bytes(200).to_vec() } else { well_formed(input, rig) };
    for _ in 0..input.below(4) {
        tamper(input, &mut frame);
    }
    frame.truncate(MAX_LEN);
    if !input.percent(15) {
        packets::mend_length(&mut frame);
    }
    if !input.percent(10) {
        packets::mend_checksums(&mut frame);
    }
    trace!("frame {frame:02x?}");
    frame
}

fn well_formed(input: &mut Input<'_>, rig: &mut Rig) -> Vec<u8> {
    let index = input.index(rig.peers.len());
    let (peer, [here, there]) = (&mut rig.peers[index], [HERE, THERE].map(|ips| Ip::from(ips[1])));
    let (from, to) = (peer.tuple.local.ip, peer.tuple.remote.ip);
    match input.below(12) {
        0..3 => peer.frame(peer.ack(), input.pick(&[0, 1, 100, 1400])),
        3 => peer.frame(peer.syn(), 0),
        4 => {
            let mut headers = Headers { flags: Flags::from_bits_retain(input.any()), ..peer.ack() };
            headers.options.sack.push(SackBlock { start: peer.service_initial + 1000, end: peer.highest() });
            peer.frame(headers, 0)
        }
        5 => packets::icmp_error(input, peer.tuple, peer.service_initial + u32::from(!peer.is_called)),
        6 => {
            let data = vec![7; input.pick(&[0, 9, 1452, 1472, 1473])];
            packets::icmp(from, to, [if to.is_v4() { 8 } else { 128 }, 0], 1, &data)
        }
        7 => arp(input.any()),
        8 => packets::solicitation(input.pick(&[there, Ip::default()]), here),
        9 => packets::advertisement(here, input.pick(&[there, here]), THERE_MAC),
        // Among these are the other messages of neighbour discovery, and those about multicast groups.
        10 => packets::icmp(there, here, [128 + input.any::<u8>() % 16, 0], input.any(), input.bytes(64)),
        _ => packets::icmp(from, to, input.any(), input.any(), input.bytes(64)),
    }
}

fn arp(is_reply: bool) -> Vec<u8> {
    let [IpAddr::V4(here), IpAddr::V4(there)] = [HERE[0], THERE[0]] else { unreachable!("IPv4 is first") };
    let (request, mut frame) = (Arp::request(THERE_MAC, there, here), vec![0; Arp::FRAME_LEN]);
    let reply = Arp::request(HERE_MAC, here, there).reply(THERE_MAC);
    if is_reply { reply } else { request }.emit(&mut frame);
    frame
}

fn tamper(input: &mut Input<'_>, frame: &mut Vec<u8>) {
    // What lies past the headers is all alike.
    let at = input.index(frame.len().min(Headers::MAX_SIZE) + 1);
    match input.below(8) {
        0..3 => frame.iter_mut().skip(at).take(1).for_each(|byte| *byte = input.any()),
        3 => frame.iter_mut().skip(at).zip(input.bytes(16)).for_each(|(byte, new)| *byte = *new),
        4 => frame.iter_mut().skip(at).take(input.pick(&[4, 6, 16])).for_each(|byte| *byte = 0),
        5 => frame.truncate(at),
        6 => drop(frame.splice(at..at, input.bytes(16).iter().copied())),
        _ => add_ip_options(input, frame),
    }
}

/// Adds IPv4 options, or an IPv6 extension header.
fn add_ip_options(input: &mut Input<'_>, frame: &mut Vec<u8>) {
    let (header_len, options) = match frame.get_mut(ETHERNET_HEADER_LEN..) {
        Some([first @ 0x45..=0x4d, rest @ ..]) if rest.len() >= 19 => {
            *first += 2;
            (20, vec![1; 8])
        }
        Some([0x60..=0x6f, _, _, _, _, _, next, rest @ ..]) if rest.len() >= 33 => {
            let (extra_words, inner) = (input.pick(&[0, 1, 3]), *next);
            *next = input.pick(&[0, 60, 43, 44]);
            (40, [&[inner, extra_words][..], &vec![0; 6 + 8 * usize::from(extra_words)]].concat())
        }
        _ => return,
    };
    let at = ETHERNET_HEADER_LEN + header_len;
    frame.splice(at..at, options);
}
