//! Gateways, and neighbours that move, die or multiply.

use tasio_sim::FakeHost;
use tasio_wire::Ndp;

use super::*;

/// A service with an address of each family.
pub(super) fn with_gateways(gateways: &[&str]) -> Script {
    let mut config = Node::config(HERE.ip(), HERE_MAC);
    config.addresses.extend(Node::config(HERE_V6.ip(), HERE_MAC).addresses);
    config.gateways = gateways.iter().map(|ip| ip.parse().unwrap()).collect();
    Script::against(Node::new(config, FakeHost::default()))
}

/// The frame in which a neighbour tells the link where it is.
fn announcement(ip: Ip, mac: Mac) -> Vec<u8> {
    let mut frame = vec![0; Ndp::FRAME_LEN];
    match ip.v4() {
        Some(ip) => _ = Arp::request(mac, ip, ip).emit(&mut frame),
        None => _ = Ndp::announcement(mac, ip).emit(&mut frame),
    }
    frame
}

#[test]
fn a_connection_goes_through_the_gateway_of_its_family_unless_its_peer_is_on_the_link() {
    for (to, next_hop, from) in [
        ("192.0.2.1:80", "10.0.0.254", HERE),
        ("10.0.0.7:80", "10.0.0.7", HERE),
        ("[2001:db8::1]:80", "fe80::1", HERE_V6),
        ("[fd00::7]:80", "fd00::7", HERE_V6),
    ] {
        let mut net = with_gateways(&["fe80::1", "10.0.0.254"]);
        net.connect(ALICE, to.parse().unwrap()).unwrap();
        net.expect(syn().with(Flags::ECE | Flags::CWR));
        assert_eq!((net.asked_for[0].0, net.tuple.remote.ip), (ip(next_hop), from.ip().into()));
    }
}

#[test]
fn what_no_gateway_can_reach_is_left_to_the_kernel() {
    let mut net = with_gateways(&["10.0.0.254"]);
    assert_eq!(net.connect(ALICE, "[2001:db8::1]:80".parse().unwrap()).err(), Some(Refusal::NoRoute));
    let mut net = with_gateways(&["10.0.0.254", "fd00::fe"]);
    for to in ["10.0.0.255:80", "255.255.255.255:80", "224.0.0.1:80", "[ff02::1]:80", "[fe80::7]:80"] {
        assert_eq!(net.connect(ALICE, to.parse().unwrap()).err(), Some(Refusal::NoRoute), "{to}");
    }
    assert_eq!(net.connect_from(ALICE, Some(HERE_V6), THERE).err(), Some(Refusal::Unsuitable));
}

#[test]
fn a_far_peer_is_answered_through_the_gateway_or_else_the_way_that_it_came() {
    for (peer, gateway) in [("192.0.2.1:9", "10.0.0.254"), ("[2001:db8::1]:9", "fe80::1")] {
        for (gateways, expected) in [(&[gateway][..], MOVED), (&[], THERE_MAC)] {
            let mut net = with_gateways(gateways);
            net.answers_arp = false;
            let socket = accept_from(&mut net, peer);
            assert_eq!(station_of(&mut net, &socket), THERE_MAC);
            net.deliver(&[announcement(ip(gateway), MOVED)]);
            assert_eq!(station_of(&mut net, &socket), expected);
        }
    }
}

#[test]
fn a_neighbour_that_keeps_moving_is_followed_once_a_second() {
    let mut net = Script::new();
    let socket = accept_from(&mut net, "10.0.0.2:5000");
    net.wait(seconds(2));
    let claim =
        |net: &mut Script, last| net.deliver(&[arp_request(Mac([2, 0, 0, 0, 0, last]), [10, 0, 0, 2])]);
    (9..100).for_each(|last| claim(&mut net, last));
    assert_eq!(station_of(&mut net, &socket), MOVED);
    net.wait(seconds(1));
    assert_eq!(station_of(&mut net, &socket).0[5], 99);
}

#[test]
fn a_quiet_neighbour_is_checked_alone_and_then_on_the_whole_link() {
    for peer in ["10.0.0.2:5000", "[fd00::2]:5000"] {
        let mut net = with_gateways(&[]);
        let socket = accept_from(&mut net, peer);
        net.wait(seconds(20));
        net.mac = MOVED;
        net.wait(seconds(12));
        assert_eq!(Vec::from_iter(net.asked_for.iter().map(|asked| asked.1)), [true, false, false, true]);
        assert_eq!(station_of(&mut net, &socket), MOVED);
    }
}

#[test]
fn a_timeout_finds_a_gateway_that_was_replaced_in_silence() {
    let mut net = with_gateways(&["10.0.0.254"]);
    let socket = accept_from(&mut net, "192.0.2.1:9");
    net.wait(seconds(2));
    net.mac = MOVED;
    net.write_next(&socket, 1);
    net.wait(millis(300));
    net.sent.retain(|frame| frame[..6] == MOVED.0);
    net.expect(ack(1, 1).data(1));
}

#[test]
fn a_neighbour_that_has_died_is_unreachable_until_it_answers_again() {
    let mut net = Script::new();
    let open = accept_from(&mut net, "10.0.0.2:5000");
    net.answers_arp = false;
    net.wait(seconds(20));
    let socket = net.connect(ALICE, THERE).unwrap();
    net.wait(seconds(3));
    assert_eq!((socket.error(), open.error()), (Some(Errno::HOSTUNREACH), None));

    net.wait(seconds(600));
    assert!(net.asked_for.len() < 110, "it was asked for {} times", net.asked_for.len());
    net.answers_arp = true;
    net.start_connecting();
}

#[test]
fn peers_cannot_grow_the_table_past_its_limit() {
    let mut net = with_gateways(&[]);
    let listener = net.listen_at(ALICE, HERE_V6, 8);
    for number in 2..4200 {
        net.tuple = FourTuple::new(format!("[fd00::{number:x}]:9").parse().unwrap(), HERE_V6);
        net.handshake(syn());
        let socket = net.accept(&listener).unwrap();
        assert_eq!(station_of(&mut net, &socket), THERE_MAC);
        net.send(rst(1));
        net.close(&socket);
    }
    assert_eq!(net.paths.inventory().neighbours, 4096);
    net.wait(seconds(16));
    assert_eq!(net.paths.inventory().neighbours, 0);
}

#[test]
fn every_open_connection_follows_a_gateway_that_moves() {
    let mut net = with_gateways(&["10.0.0.254"]);
    let listener = net.listen(8);
    let mut open = |port| {
        net.tuple = FourTuple::new(std::net::SocketAddr::from(([192, 0, 2, 1], port)), HERE);
        net.handshake(syn());
        (net.accept(&listener).unwrap(), net.tuple, net.service_initial)
    };
    let connections: Vec<_> = (1..300).map(&mut open).collect();
    net.wait(seconds(2));
    net.deliver(&[announcement(ip("10.0.0.254"), MOVED)]);
    for (socket, tuple, initial) in connections {
        (net.tuple, net.service_initial) = (tuple, initial);
        assert_eq!(station_of(&mut net, &socket), MOVED);
    }
}
