//! Which IPv6 frames the device takes.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, TcpListener, TcpStream};

use tasio_nic::{Claim, Device, Xdp};
use tasio_wire::{Flags, FourTuple, Headers, IcmpErrorKind, Ip, Ndp, Packet, parse};

use crate::hosts::{HOST_IP, HOST_MAC, Hosts, PEER_MAC};
use crate::steering::{assert_a_byte_crosses, assert_the_kernel_refuses, syn};
use crate::support::{PATIENCE, drain, receive, send};
use crate::{LISTENER, PORT, SERVER, accept, expect_syn, frame};

const HOST_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1);
const PEER_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2);
const SERVER_V6: SocketAddr = SocketAddr::new(IpAddr::V6(HOST_V6), PORT);

fn join() -> Option<(Hosts, Xdp)> {
    let hosts = Hosts::join("")?;
    for (side, number) in [(&hosts.host, 1), (&hosts.peer, 2)] {
        side.shell(&format!(
            "for net in fd00 fe80; do ip address add $net::{number}/64 dev eth0 nodad; done"
        ));
    }
    let mut device = hosts.open();
    device.set_host_addresses(&[HOST_IP.into(), HOST_V6.into()]).unwrap();
    Some((hosts, device))
}

#[test]
fn a_wildcard_listener_takes_its_own_families() {
    let Some((hosts, mut device)) = join() else { return };
    let on = |ip: Ip| Claim::Listener { ip: Some(ip), port: PORT };
    let (only_v4, only_v6) = (on(Ipv4Addr::UNSPECIFIED.into()), on(Ipv6Addr::UNSPECIFIED.into()));
    let expect = |device: &mut Xdp, taken: [bool; 2]| {
        for (server, is_taken) in [SERVER, SERVER_V6].into_iter().zip(taken) {
            if is_taken {
                expect_syn(device, &hosts.peer.start_connecting(0, server));
            } else {
                assert_the_kernel_refuses(&hosts, server);
            }
        }
    };
    device.claim(only_v4).unwrap();
    expect(&mut device, [true, false]);
    device.claim(only_v6).unwrap();
    expect(&mut device, [true, true]);
    device.release(only_v4);
    expect(&mut device, [false, true]);
    device.claim(LISTENER).unwrap();
    device.release(only_v6);
    expect(&mut device, [true, true]);
    device.release(LISTENER);
    expect(&mut device, [false, false]);
}

#[test]
fn the_kernel_keeps_its_connections_and_link_local_peers() {
    let Some((hosts, mut device)) = join() else { return };
    let listener = hosts.host.run(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, PORT))).unwrap();
    let client = hosts.peer.run(|| TcpStream::connect(SERVER_V6)).unwrap();
    let (server, _) = listener.accept().unwrap();
    device.claim(LISTENER).unwrap();
    assert_a_byte_crosses(&client, &server);
    assert_a_byte_crosses(&server, &client);

    let interface = hosts.peer.shell("ip -o link show eth0 | cut -d: -f1").trim().parse().unwrap();
    let scoped = SocketAddrV6::new("fe80::1".parse().unwrap(), PORT, 0, interface);
    hosts.peer.run(|| TcpStream::connect_timeout(&scoped.into(), PATIENCE)).unwrap();
    hosts.peer.shell(&format!("ip route add {HOST_V6} dev eth0 src fe80::2"));
    hosts.peer.run(|| TcpStream::connect_timeout(&SERVER_V6, PATIENCE)).unwrap();
    assert_eq!(drain(&mut device).len(), 0);
}

#[test]
fn a_segment_is_found_behind_its_extension_headers() {
    let Some((hosts, mut device)) = join() else { return };
    device.claim(LISTENER).unwrap();
    let mut peer = hosts.peer.run(|| Xdp::open("eth0", None)).unwrap();
    let tuple = FourTuple::new((PEER_V6, 4000).into(), SERVER_V6);
    let headers =
        Headers { local_mac: PEER_MAC, remote_mac: HOST_MAC, tuple, flags: Flags::SYN, ..Headers::default() };
    let options = [&[60, 0, 1, 4, 0, 0, 0, 0, 6, 1, 1, 12][..], &[0; 12]].concat();
    let (first_fragment, later_fragment) = (vec![6, 0, 0, 1, 0, 0, 0, 7], vec![6, 0, 0, 8, 0, 0, 0, 7]);
    for (kind, extensions, is_taken) in
        [(44, later_fragment, false), (44, first_fragment, true), (0, options, true)]
    {
        let mut frame = frame(&headers, &[]);
        frame[19] += u8::try_from(extensions.len()).unwrap();
        frame[20] = kind;
        frame.splice(54..54, extensions);
        send(&mut peer, &frame);
        peer.flush();
        if is_taken {
            assert_eq!(receive(&mut device), [frame]);
        }
    }
}

#[test]
fn icmp_errors_go_to_whoever_has_the_quoted_flow() {
    let Some((hosts, mut device)) = join() else { return };
    hosts.host.shell(&format!("ip route add default via {PEER_V6}"));
    hosts.peer.shell(
        "cd /proc/sys/net/ipv6; echo 1 >conf/all/forwarding; echo 0 >icmp/ratelimit; ip route add prohibit fd08::/64",
    );
    let far: SocketAddr = "[fd08::1]:80".parse().unwrap();
    let tuple = FourTuple::new((HOST_V6, 4000).into(), far);
    device.claim(Claim::Flow(tuple)).unwrap();

    let error = hosts.host.run(|| TcpStream::connect_timeout(&far, PATIENCE)).unwrap_err();
    assert_eq!((error.kind(), drain(&mut device).len()), (ErrorKind::PermissionDenied, 0));

    send(&mut device, &syn(tuple));
    let frames = receive(&mut device);
    let Ok(Packet::IcmpError(error)) = parse(&frames[0]) else { panic!("not an ICMP error") };
    assert_eq!((error.kind, error.tuple), (IcmpErrorKind::Prohibited, tuple));
}

#[test]
fn an_owned_address_joins_its_group_and_gets_its_solicitations() {
    let Some((hosts, mut device)) = join() else { return };
    let [owned, alike] = ["fd00::9", "fd01::9"].map(|ip| ip.parse::<Ipv6Addr>().unwrap());
    device.claim(Claim::Address(owned.into())).unwrap();
    device.claim(Claim::Address(alike.into())).unwrap();
    assert_the_kernel_refuses(&hosts, SERVER_V6);

    let client = hosts.peer.start_connecting(0, (owned, 1234).into());
    let frames = receive(&mut device);
    let Ok(Packet::Ndp(request)) = parse(&frames[0]) else { panic!("not neighbour discovery") };
    assert_eq!(request, Ndp::solicitation(PEER_MAC, PEER_V6.into(), owned.into(), None));
    let mut reply = [0; Ndp::FRAME_LEN];
    request.reply(device.mac()).emit(&mut reply);
    send(&mut device, &reply);
    accept(&mut device, &client);

    hosts.host.shell("ip link set eth0 down; ip link set eth0 up");
    hosts.host.wait_until("ip maddress show dev eth0 | grep -q 33:33:ff:00:00:09");
}
