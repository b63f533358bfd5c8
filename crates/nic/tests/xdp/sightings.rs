//! What the device reports of the frames for the kernel's sockets.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use libc::c_int;
use tasio_nic::{Device, Injector, Queue, Sighting, Xdp};
use tasio_wire::{Flags, FourTuple, Headers, TcpOptions, Timestamps};

use crate::hosts::{self, Connection, HOST_IP, HOST_MAC, HOST_V6, Hosts, PEER_IP, PEER_MAC, PEER_V6};
use crate::steering::assert_a_byte_crosses;
use crate::support::{PATIENCE, drain, is_readable, send};
use crate::{OWNED, SERVER, SERVER_V6, expect_segment, frame};

const SO_ATTACH_BPF: c_int = 50;

fn sightings(device: &mut Xdp) -> Vec<(u64, Sighting)> {
    std::iter::from_fn(|| device.steering().unwrap().poll_sighting()).collect()
}

/// Watches a connection of each family, and sends two segments on it.
fn assert_one_sighting(hosts: &Hosts, expected: Sighting) {
    let mut device = hosts.open();
    for address in [SERVER, SERVER_V6] {
        let Connection { client, server, tuple, cookie } = hosts.establish(address);
        device.steering().unwrap().watch(tuple, cookie).unwrap();
        assert!(!is_readable(&device, Duration::ZERO));

        assert_a_byte_crosses(&client, &server);
        assert_a_byte_crosses(&client, &server);
        assert!(is_readable(&device, Duration::ZERO));
        assert_eq!(sightings(&mut device), [(cookie, expected)], "{address}");
        assert_eq!(drain(&mut device).len(), 0);
    }
}

#[test]
fn a_watched_flow_is_sighted_once_and_stays_the_kernel_s() {
    let Some(hosts) = Hosts::join_both_families() else { return };
    assert_one_sighting(&hosts, Sighting::Whole(0));
}

#[test]
fn a_peer_s_checksum_offload_is_sighted_as_unfinished() {
    let Some(hosts) = Hosts::join_both_families() else { return };
    hosts.peer.shell("ethtool -K eth0 tx on");
    assert_one_sighting(&hosts, Sighting::Unfinished);
}

#[test]
fn a_frame_too_long_for_the_device_is_sighted_as_oversized() {
    let Some(hosts) = Hosts::join("mtu 9000") else { return };
    let mut device = hosts.open();
    let Connection { mut client, mut server, tuple, cookie } = hosts.establish(SERVER);
    device.steering().unwrap().watch(tuple, cookie).unwrap();

    client.write_all(&[7; 8000]).unwrap();
    server.read_exact(&mut [0; 8000]).unwrap();
    assert_eq!(sightings(&mut device), [(cookie, Sighting::Oversized)]);
}

#[test]
fn a_watch_waits_for_a_plain_segment() {
    let Some(hosts) = Hosts::join("") else { return };
    let mut device = hosts.open();
    let mut peer = hosts::open(&hosts.peer);
    let tuple = FourTuple::new((PEER_IP, 4000).into(), SERVER);
    device.steering().unwrap().watch(tuple.reversed(), 7).unwrap();
    let options = TcpOptions { timestamps: Some(Timestamps::default()), ..TcpOptions::default() };
    let plain = Headers {
        local_mac: PEER_MAC,
        remote_mac: HOST_MAC,
        tuple,
        flags: Flags::ACK,
        options,
        ..Headers::default()
    };
    // Once the device has a later frame, the program has seen the earlier one.
    let marker = Headers { tuple: FourTuple::new((PEER_IP, 4000).into(), OWNED), ..plain };
    let mut sightings_of = |headers: Headers| {
        send(&mut peer, &frame(&headers, &[]));
        send(&mut peer, &frame(&marker, b"marker"));
        peer.flush();
        expect_segment(&mut device, |_, payload| payload == b"marker");
        sightings(&mut device)
    };

    assert_eq!(sightings_of(Headers { options: TcpOptions { mss: Some(1000), ..options }, ..plain }), []);
    for flag in [Flags::ECE, Flags::CWR, Flags::SYN] {
        assert_eq!(sightings_of(Headers { flags: Flags::ACK | flag, ..plain }), [], "{flag:?}");
    }
    assert_eq!(sightings_of(plain), [(7, Sighting::Whole(0))]);
}

fn set_filter(socket: &impl AsRawFd, option: c_int, filter: BorrowedFd<'_>) {
    let value = filter.as_raw_fd();
    let len = size_of_val(&value).try_into().unwrap();
    // SAFETY: the address is of an integer of that length.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, (&raw const value).cast(), len)
    };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

#[test]
fn a_frozen_socket_drops_its_segments_and_reports_them_as_stray() {
    let Some(hosts) = Hosts::join("") else { return };
    let mut device = hosts.open();
    let Connection { mut client, mut server, cookie, .. } = hosts.establish(SERVER);
    set_filter(&server, SO_ATTACH_BPF, device.steering().unwrap().freezing_filter());

    client.write_all(b"late").unwrap();
    assert!(is_readable(&device, PATIENCE));
    assert_eq!(device.steering().unwrap().poll_sighting(), Some((cookie, Sighting::Stray)));
    assert_eq!(rustix::io::ioctl_fionread(&server), Ok(0));

    set_filter(&server, libc::SO_DETACH_FILTER, device.steering().unwrap().freezing_filter());
    let mut bytes = [0; 4];
    server.read_exact(&mut bytes).unwrap();
    assert_eq!(&bytes, b"late");
}

#[test]
fn a_claimed_connection_with_no_socket_draws_no_reset_in_either_family() {
    let Some(hosts) = Hosts::join_both_families() else { return };
    let mut device = hosts.open();
    let open = || (TcpListener::bind("[::]:0").unwrap(), File::open("/proc/thread-self/ns/net").unwrap());
    let ((listener, namespace), interface) = (hosts.host.run(open), device.interface().unwrap());
    set_filter(&listener, SO_ATTACH_BPF, device.steering().unwrap().freezing_filter());
    device.steering().unwrap().absorb_with(listener.as_fd(), namespace.as_fd()).unwrap();
    let resets = || hosts.host.shell("nstat -asz TcpOutRsts | awk '/Tcp/ { printf $2 }'");
    let tuples = [
        FourTuple::new((HOST_IP, 9).into(), (PEER_IP, 4000).into()),
        FourTuple::new((HOST_V6, 9).into(), (PEER_V6, 4000).into()),
    ];
    for (earlier, tuple) in tuples.into_iter().enumerate() {
        let peer = Headers {
            local_mac: PEER_MAC,
            remote_mac: HOST_MAC,
            tuple: tuple.reversed(),
            flags: Flags::ACK,
            ..Headers::default()
        };
        let inject = || hosts.host.run(|| Injector::open().unwrap().receive(interface, &frame(&peer, &[])));
        device.steering().unwrap().claim(tuple).unwrap();
        inject();
        assert!(is_readable(&device, PATIENCE));
        assert_eq!(device.steering().unwrap().poll_sighting().unwrap().1, Sighting::Stray);
        assert_eq!(resets(), earlier.to_string());
        device.steering().unwrap().release(tuple);
        inject();
        hosts.host.wait_until(&format!("nstat -asz TcpOutRsts | grep -q ' {} '", earlier + 1));
    }
}
