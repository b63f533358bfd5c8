//! ARP, ICMP and bad frames.

mod ipv6;
mod next_hops;
mod outages;

use rustix::io::Errno;
use tasio_queues::control::Refusal;
use tasio_wire::checksum::checksum;
use tasio_wire::{Arp, Flags, FourTuple, Headers, Ip, Mac, Packet, parse};

use crate::harness::*;

const IP_START: usize = 14;
const IP_END: usize = 34;

const MOVED: Mac = Mac([2, 0, 0, 0, 0, 9]);

fn ip(text: &str) -> Ip {
    text.parse::<std::net::IpAddr>().unwrap().into()
}

/// Has the peer open a connection to a new listener on every address, and accepts it.
fn accept_from(net: &mut Script, peer: &str) -> Socket {
    let peer: std::net::SocketAddr = peer.parse().unwrap();
    net.tuple = FourTuple::new(peer, if peer.is_ipv4() { HERE } else { HERE_V6 });
    let listener = net.listen_at(ALICE, "[::]:80".parse().unwrap(), 8);
    net.handshake(syn());
    net.answer_requests();
    net.accept(&listener).unwrap()
}

/// Where a connection's next byte goes. The peer acknowledges it.
fn station_of(net: &mut Script, socket: &Socket) -> Mac {
    net.write_next(socket, 1);
    net.flush();
    let frame = net.sent.pop_back().unwrap();
    let Ok(Packet::Tcp(segment)) = parse(&frame) else { panic!("not a segment") };
    net.send(ack(1, segment.headers.seq + 1 - net.service_initial));
    segment.headers.local_mac
}

/// An ICMP message from the peer, whose eight bytes of header have no checksum yet.
fn icmp(net: &Script, header: [u8; 8], body: &[u8]) -> Vec<u8> {
    let mut frame = [&net.frame(syn())[..IP_END], &header, body].concat();
    let total_len = u16::try_from(frame.len() - IP_START).unwrap();
    frame[16..18].copy_from_slice(&total_len.to_be_bytes());
    frame[23..26].copy_from_slice(&[1, 0, 0]);
    for (field, covered) in [(24, IP_START..IP_END), (IP_END + 2, IP_END..frame.len())] {
        let sum = checksum(&frame[covered]);
        frame[field..field + 2].copy_from_slice(&sum.to_be_bytes());
    }
    frame
}

/// The headers of the service's segment with this number, as an ICMP error carries them.
fn quote(net: &Script, seq: u32) -> Vec<u8> {
    let quoted =
        Headers { tuple: net.tuple.reversed(), seq: net.service_initial + seq, ..Headers::default() };
    let mut frame = vec![0; quoted.size()];
    quoted.emit(&mut frame, 0);
    frame.split_off(IP_START)
}

pub(crate) fn send_error(net: &mut Script, header: [u8; 8], seq: u32) {
    let frame = icmp(net, header, &quote(net, seq));
    net.deliver(&[frame]);
}

fn arp_request(mac: Mac, target: [u8; 4]) -> Vec<u8> {
    let mut frame = vec![0; Arp::FRAME_LEN];
    Arp::request(mac, [10, 0, 0, 2].into(), target.into()).emit(&mut frame);
    frame
}

#[test]
fn arp_is_answered_for_owned_addresses_only() {
    let mut net = Script::new();
    net.deliver(&[arp_request(THERE_MAC, [10, 0, 0, 9]), arp_request(THERE_MAC, [10, 0, 0, 1])]);
    net.flush();
    let reply = Arp::request(THERE_MAC, [10, 0, 0, 2].into(), [10, 0, 0, 1].into()).reply(HERE_MAC);
    assert_eq!(net.sent.iter().map(|frame| parse(frame)).collect::<Vec<_>>(), [Ok(Packet::Arp(reply))]);
}

#[test]
fn a_neighbour_that_never_answers_is_unreachable() {
    let mut net = Script::new();
    net.answers_arp = false;
    let socket = net.connect(ALICE, THERE).unwrap();
    net.wait(seconds(3));
    net.expect_nothing();
    assert_eq!(socket.error(), Some(Errno::HOSTUNREACH));
}

#[test]
fn a_destination_off_the_link_is_left_to_the_kernel() {
    let mut net = Script::new();
    assert_eq!(net.connect(ALICE, "192.0.2.1:80".parse().unwrap()).err(), Some(Refusal::NoRoute));
    assert_eq!(net.paths.counters().fallbacks["no_route"], 1);
}

#[test]
fn so_is_a_peer_that_needs_ipsec() {
    let mut net = Script::new();
    net.paths.env.host.ipsec_peers.push(THERE.into());
    assert_eq!(net.connect(ALICE, THERE).err(), Some(Refusal::NoRoute));
    net.expect_nothing();
    net.tuple.local.port += 1;
    net.start_connecting();
}

#[test]
fn a_ping_is_answered_with_its_data() {
    let mut net = Script::new();
    let ping = icmp(&net, [8, 0, 0, 0, 1, 2, 3, 4], b"hello");
    net.deliver(&[ping]);
    net.flush();
    let reply = &net.sent[0][IP_END..];
    assert_eq!((reply[0], checksum(reply), &reply[4..]), (0, 0, &b"\x01\x02\x03\x04hello"[..]));
}

#[test]
fn an_icmp_error_ends_a_handshake_only_if_it_quotes_the_syn() {
    let mut net = Script::new();
    let socket = net.start_connecting();
    send_error(&mut net, [3, 0, 0, 0, 0, 0, 0, 0], 7);
    assert_eq!(socket.error(), None);
    send_error(&mut net, [3, 0, 0, 0, 0, 0, 0, 0], 0);
    assert_eq!(socket.error(), Some(Errno::NETUNREACH));
}

#[test]
fn an_open_connection_rides_out_errors_and_heeds_a_smaller_mtu() {
    let (mut net, socket) = Script::accepted(syn());
    net.write_next(&socket, MSS);
    net.receive();
    let mtu_of_768 = [3, 4, 0, 0, 0, 0, 3, 0];
    send_error(&mut net, [3, 1, 0, 0, 0, 0, 0, 0], 1);
    send_error(&mut net, mtu_of_768, 5000);
    net.expect_nothing();
    send_error(&mut net, mtu_of_768, 1);
    net.expect(ack(1, 1).data(728));
    net.expect(ack(729, 1).data(272));
}

#[test]
fn malformed_frames_are_counted_by_reason() {
    let (mut net, socket) = Script::accepted(syn());
    let good = net.frame(ack(1, 1).data(5));
    for (byte, reason) in [
        (14, "bad_ip_header"),
        (22, "bad_ip_checksum"),
        (21, "fragment"),
        (56, "bad_tcp_checksum"),
        (16, "truncated"),
    ] {
        let mut frame = good.clone();
        frame[byte] ^= 0x10;
        net.deliver(&[frame]);
        assert_eq!(net.dropped(reason), 1, "{reason}");
    }
    net.expect_nothing();
    assert_eq!(net.read(&socket), []);
}

#[test]
fn the_wire_reaches_no_other_address_and_cannot_pose_as_this_host() {
    let mut net = Script::new();
    net.listen(8);
    for (from, to) in
        [("10.0.0.2:9", "127.0.0.1:80"), ("127.0.0.1:9", "10.0.0.1:80"), ("10.0.0.2:9", "10.0.0.7:80")]
    {
        net.tuple = FourTuple::new(from.parse().unwrap(), to.parse().unwrap());
        net.send(syn());
    }
    net.expect_nothing();
    assert_eq!(net.dropped("not_for_us"), 3);
}
