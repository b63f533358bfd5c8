//! Which IPv6 frames the device takes.

use std::io::ErrorKind;
use std::net::{Ipv6Addr, SocketAddr, TcpStream};

use tasio_nic::{Device, Queue, Xdp};
use tasio_wire::{Flags, FourTuple, Headers, IcmpErrorKind, Ndp, Packet, parse};

use crate::hosts::{HOST_MAC, HOST_V6, Hosts, PEER_MAC, PEER_V6};
use crate::steering::{assert_the_kernel_refuses, syn};
use crate::support::{PATIENCE, drain, receive, send};
use crate::{SERVER_V6, accept, frame};

fn join() -> Option<(Hosts, Xdp)> {
    let hosts = Hosts::join_both_families()?;
    let device = hosts.open();
    Some((hosts, device))
}

#[test]
fn a_segment_is_found_behind_its_extension_headers() {
    let Some((hosts, mut device)) = join() else { return };
    let mut peer = hosts.peer.run(|| Xdp::open("eth0", None)).unwrap();
    let tuple = FourTuple::new((PEER_V6, 4000).into(), SERVER_V6);
    device.steering().unwrap().claim(tuple.reversed()).unwrap();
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
    device.steering().unwrap().claim(tuple).unwrap();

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
    device.own(owned.into()).unwrap();
    device.own(alike.into()).unwrap();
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
