//! Which frames the device takes, and which it leaves to the kernel.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};

use tasio_nic::Device;
use tasio_wire::{Arp, Flags, FourTuple, Headers, IcmpErrorKind, Packet, Seq, parse};

use crate::hosts::{Connection, HOST_IP, HOST_MAC, Hosts, PEER_IP, PEER_MAC};
use crate::support::{PATIENCE, drain, receive, send};
use crate::{SERVER, SERVER_V6, accept, expect_segment, frame};

pub(crate) fn assert_the_kernel_refuses(hosts: &Hosts, address: SocketAddr) {
    let error = hosts.peer.run(|| TcpStream::connect_timeout(&address, PATIENCE)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
}

pub(crate) fn assert_a_byte_crosses(mut from: &TcpStream, mut to: &TcpStream) {
    let mut byte = [0];
    from.write_all(b"x").unwrap();
    to.set_read_timeout(Some(PATIENCE)).unwrap();
    to.read_exact(&mut byte).unwrap();
    assert_eq!(&byte, b"x");
}

pub(crate) fn syn(tuple: FourTuple) -> Vec<u8> {
    let flags = Flags::SYN;
    frame(
        &Headers {
            local_mac: HOST_MAC,
            remote_mac: PEER_MAC,
            tuple,
            seq: Seq(77),
            flags,
            ..Headers::default()
        },
        &[],
    )
}

#[test]
fn a_claimed_flow_is_the_device_s_until_it_is_released() {
    let Some(hosts) = Hosts::join_both_families() else { return };
    let mut device = hosts.open();
    for address in [SERVER, SERVER_V6] {
        let Connection { mut client, mut server, tuple, .. } = hosts.establish(address);
        device.steering().unwrap().claim(tuple).unwrap();
        client.write_all(b"mine").unwrap();
        assert_eq!(expect_segment(&mut device, |_, payload| payload == b"mine").tuple, tuple);
        assert_eq!(rustix::io::ioctl_fionread(&server), Ok(0));

        // The device has acknowledged nothing, so the peer sends the bytes again.
        device.steering().unwrap().release(tuple);
        let mut bytes = [0; 4];
        server.read_exact(&mut bytes).unwrap();
        assert_eq!(&bytes, b"mine");
        drain(&mut device);
    }
}

#[test]
fn a_claim_leaves_the_rest_of_its_port_to_the_kernel() {
    let Some(hosts) = Hosts::join("") else { return };
    let mut device = hosts.open();
    let claimed = hosts.establish(SERVER);
    device.steering().unwrap().claim(claimed.tuple).unwrap();

    let other = hosts.establish(SERVER);
    assert_a_byte_crosses(&other.client, &other.server);
    let udp = hosts.host.run(|| UdpSocket::bind(SERVER)).unwrap();
    udp.set_read_timeout(Some(PATIENCE)).unwrap();
    hosts.peer.run(|| UdpSocket::bind(claimed.client.local_addr()?)?.send_to(b"udp", SERVER)).unwrap();
    assert_eq!(udp.recv(&mut [0; 8]).unwrap(), 3);
    assert_eq!(drain(&mut device).len(), 0);
}

#[test]
fn icmp_errors_go_to_whoever_has_the_quoted_flow() {
    let Some(hosts) = Hosts::join("") else { return };
    hosts.host.shell(&format!("ip route add default via {PEER_IP}"));
    hosts.peer.shell(
        "cd /proc/sys/net/ipv4; echo 1 >ip_forward; echo 0 >icmp_ratemask; ip route add prohibit 10.8.0.0/24",
    );
    let far = SocketAddr::from(([10, 8, 0, 1], 80));
    let tuple = FourTuple::new((HOST_IP, 4000).into(), far);
    let mut device = hosts.open();
    device.steering().unwrap().claim(tuple).unwrap();

    let error = hosts.host.run(|| TcpStream::connect_timeout(&far, PATIENCE)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::HostUnreachable);
    assert_eq!(drain(&mut device).len(), 0);

    send(&mut device, &syn(tuple));
    let frames = receive(&mut device);
    let Ok(Packet::IcmpError(error)) = parse(&frames[0]) else { panic!("not an ICMP error") };
    assert_eq!((error.kind, error.tuple, error.seq), (IcmpErrorKind::Prohibited, tuple, Seq(77)));

    device.steering().unwrap().release(tuple);
    let released = hosts.host.start_connecting(tuple.local.port, far);
    assert_eq!((&released).read(&mut [0]).unwrap_err().kind(), ErrorKind::HostUnreachable);
    assert_eq!(drain(&mut device).len(), 0);
}

#[test]
fn an_owned_address_gets_its_arp_and_every_port() {
    let Some(hosts) = Hosts::join("") else { return };
    let owned = Ipv4Addr::new(10, 9, 0, 9);
    let mut device = hosts.open();
    device.own(owned.into()).unwrap();

    let client = hosts.peer.start_connecting(0, (owned, 1234).into());
    let frames = receive(&mut device);
    let Ok(Packet::Arp(request)) = parse(&frames[0]) else { panic!("not ARP") };
    assert_eq!(request, Arp::request(PEER_MAC, PEER_IP, owned));
    let mut reply = [0; Arp::FRAME_LEN];
    request.reply(device.mac()).emit(&mut reply);
    send(&mut device, &reply);
    accept(&mut device, &client);
    assert_the_kernel_refuses(&hosts, (HOST_IP, 1234).into());
}
