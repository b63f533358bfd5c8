//! IPv6: neighbour discovery, ICMPv6, and which listener takes which family.

use std::os::fd::AsFd;

use tasio_queues::{AcceptQueue, Command, Shared};
use tasio_slowpath::ListenRequest;
use tasio_wire::{Ndp, NdpKind};

use super::*;

const IP_END: usize = 54;

fn script() -> Script {
    let mut net = Script::against(Node::owning(HERE_V6, HERE_MAC));
    net.tuple = FourTuple::new(THERE_V6, HERE_V6);
    net
}

fn send_ndp(net: &mut Script, ndp: Ndp) {
    let mut frame = vec![0; Ndp::FRAME_LEN];
    let len = ndp.emit(&mut frame);
    net.deliver(&[frame[..len].to_vec()]);
}

fn take_ndp(net: &mut Script) -> Vec<Ndp> {
    net.flush();
    let read =
        |frame: Vec<u8>| if let Ok(Packet::Ndp(ndp)) = parse(&frame) { ndp } else { panic!("{frame:?}") };
    net.sent.drain(..).map(read).collect()
}

/// The checksum over the ICMPv6 message in `frame` and its pseudo-header.
fn sum_of(frame: &[u8]) -> u16 {
    checksum(&[&frame[18..20], &[0, 58], &frame[22..]].concat())
}

/// Sends an ICMPv6 message whose eight bytes of header have no checksum yet.
fn send_icmp(net: &mut Script, header: [u8; 8], body: &[u8]) {
    let mut frame = [&net.frame(syn())[..IP_END], &header, body].concat();
    frame[18..20].copy_from_slice(&u16::try_from(8 + body.len()).unwrap().to_be_bytes());
    frame[20] = 58;
    let sum = sum_of(&frame);
    frame[IP_END + 2..IP_END + 4].copy_from_slice(&sum.to_be_bytes());
    net.deliver(&[frame]);
}

fn send_too_big(net: &mut Script, mtu: u16, seq: u32) {
    let [high, low] = mtu.to_be_bytes();
    let quote = quote(net, seq);
    send_icmp(net, [2, 0, 0, 0, 0, 0, high, low], &quote);
}

#[test]
fn a_connection_solicits_its_peer_and_leaves_room_for_the_longer_header() {
    let mut net = script();
    let socket = net.connect(ALICE, THERE_V6).unwrap();
    assert_eq!(net.receive().options.mss, Some(1440));
    assert_eq!(net.asked_for, [(ip("fd00::2"), true)]);
    net.send(Seg { options: Default::default(), ..syn_ack() });
    net.expect(ack(1, 1));
    net.write_next(&socket, 2000);
    net.expect(ack(1, 1).data(1220));
}

#[test]
fn solicitations_and_probes_are_answered_for_owned_addresses_only() {
    let mut net = script();
    let ask = |target| Ndp::solicitation(THERE_MAC, ip("fe80::2"), ip(target), None);
    let probe = Ndp { source: ip("::"), link_address: None, ..ask("fd00::1") };
    [ask("fd01::1"), ask("fd00::1"), probe].into_iter().for_each(|ndp| send_ndp(&mut net, ndp));
    assert_eq!(
        take_ndp(&mut net),
        [ask("fd00::1").reply(HERE_MAC), Ndp::announcement(HERE_MAC, ip("fd00::1"))]
    );
    assert_eq!(net.paths.inventory().neighbours, 0);
}

#[test]
fn an_address_is_announced_twice_and_a_rival_is_counted() {
    let mut net = script();
    net.paths.env.announce_addresses();
    Node::wait(&mut net, seconds(60));
    assert_eq!(take_ndp(&mut net), [Ndp::announcement(HERE_MAC, ip("fd00::1")); 2]);
    send_ndp(&mut net, Ndp::announcement(MOVED, ip("fd00::1")));
    assert_eq!(net.dropped("address_conflict"), 1);
}

#[test]
fn only_an_advertisement_that_overrides_moves_a_neighbour() {
    let mut net = script();
    let socket = accept_from(&mut net, "[fd00::2]:5000");
    net.wait(seconds(2));
    let news = Ndp::announcement(MOVED, ip("fd00::2"));
    send_ndp(&mut net, Ndp { kind: NdpKind::Advertisement { solicited: false, overrides: false }, ..news });
    assert_eq!(station_of(&mut net, &socket), THERE_MAC);
    send_ndp(&mut net, news);
    assert_eq!(station_of(&mut net, &socket), MOVED);
}

#[test]
fn a_ping_is_answered_with_its_data() {
    let mut net = script();
    send_icmp(&mut net, [128, 0, 0, 0, 1, 2, 3, 4], b"hello");
    net.flush();
    let reply = &net.sent[0];
    assert_eq!((reply[IP_END], sum_of(reply), &reply[IP_END + 4..]), (129, 0, &b"\x01\x02\x03\x04hello"[..]));
}

#[test]
fn an_error_ends_a_handshake_as_it_does_on_linux() {
    for (code, errno) in
        [(0, Errno::NETUNREACH), (1, Errno::ACCESS), (3, Errno::HOSTUNREACH), (4, Errno::CONNREFUSED)]
    {
        let mut net = script();
        let socket = net.start_connecting();
        let quote = quote(&net, 0);
        send_icmp(&mut net, [1, code, 0, 0, 0, 0, 0, 0], &quote);
        assert_eq!(socket.error(), Some(errno));
    }
}

#[test]
fn packet_too_big_is_heeded_down_to_1280() {
    let mut net = script();
    let listener = net.listen_at(ALICE, HERE_V6, 8);
    let mut offer = syn();
    offer.options.mss = Some(1440);
    net.handshake(offer);
    let socket = net.accept(&listener).unwrap();
    net.write_next(&socket, 1440);
    net.expect(ack(1, 1).data(1440));
    send_too_big(&mut net, 1279, 1);
    send_too_big(&mut net, 1280, 5000);
    net.expect_nothing();
    assert_eq!(net.dropped("implausible_icmp"), 2);
    send_too_big(&mut net, 1280, 1);
    net.expect(ack(1, 1).data(1220));
    net.expect(ack(1221, 1).data(220));
}

#[test]
fn a_listener_takes_only_the_families_that_it_is_bound_for() {
    for (address, ipv6_only, expected) in [
        ("[::]:80", false, [true, true]),
        ("[::]:80", true, [false, true]),
        ("[::ffff:0.0.0.0]:80", false, [true, false]),
        ("[fd00::1]:80", false, [false, true]),
        ("[::1]:80", false, [false, false]),
    ] {
        let mut net = next_hops::with_gateways(&[]);
        let request = ListenRequest { cookie: 1, address: address.parse().unwrap(), ipv6_only, backlog: 8 };
        let handle = net.new_handle();
        let id = net.paths.listen(ALICE, handle, request).unwrap();
        Shared::<AcceptQueue>::open(net.paths.env.host.accept_queues[&id].as_fd())
            .unwrap()
            .set_unattended(false);
        net.command(ALICE, Command::OptionsChanged(handle));
        let taken = [(THERE, HERE), (THERE_V6, HERE_V6)].map(|(from, to)| {
            net.tuple = FourTuple::new(from, to);
            net.send(syn());
            net.try_receive().is_some_and(|answer| answer.flags.contains(Flags::SYN))
        });
        assert_eq!(taken, expected, "{address}");
    }
}
