//! Which SYNs reach the kernel.

use std::collections::HashMap;
use std::net::SocketAddr;

use tasio_nic::{Device, Queue, Syns, Xdp};
use tasio_wire::{Flags, FourTuple, Headers};

use crate::hosts::{self, HOST_IP, HOST_MAC, Hosts, PEER_IP, PEER_MAC};
use crate::steering::{assert_a_byte_crosses, assert_the_kernel_refuses};
use crate::support::send;
use crate::{OWNED, PORT, SERVER, SERVER_V6, expect_segment, frame};

fn set_verdicts(device: &mut Xdp, to: SocketAddr, verdicts: &[(&str, u8, bool)]) {
    let entry = |&(from, prefix, is_allowed): &(&str, u8, bool)| {
        (Syns { to, from: from.parse().unwrap(), prefix }, is_allowed)
    };
    device.steering().unwrap().set_syn_verdicts(&HashMap::from_iter(verdicts.iter().map(entry))).unwrap();
}

/// Sends one SYN from the peer's interface, and says whether it was counted as denied.
fn is_denied(device: &mut Xdp, peer: &mut Xdp, from: &str, to: SocketAddr) -> bool {
    let before = device.steering().unwrap().denied_syns();
    let tuple = FourTuple::new(SocketAddr::new(from.parse().unwrap(), 4000), to);
    let syn =
        Headers { local_mac: PEER_MAC, remote_mac: HOST_MAC, tuple, flags: Flags::SYN, ..Headers::default() };
    send(peer, &frame(&syn, &[]));
    // Once the device has a later frame, the program has seen the SYN.
    send(peer, &frame(&Headers { tuple: FourTuple::new((PEER_IP, 4000).into(), OWNED), ..syn }, b"marker"));
    peer.flush();
    expect_segment(device, |_, payload| payload == b"marker");
    device.steering().unwrap().denied_syns() == before + 1
}

#[test]
fn the_longest_prefix_decides() {
    let Some(hosts) = Hosts::join_both_families() else { return };
    let mut device = hosts.open();
    let mut peer = hosts::open(&hosts.peer);

    set_verdicts(
        &mut device,
        SERVER,
        &[("0.0.0.0", 0, false), ("10.9.0.0", 25, true), ("10.9.0.7", 32, false)],
    );
    let denied =
        ["10.9.0.128", "10.9.0.127", "10.9.0.7"].map(|from| is_denied(&mut device, &mut peer, from, SERVER));
    assert_eq!(denied, [true, false, true]);

    set_verdicts(&mut device, SERVER_V6, &[("::", 0, false), ("fd00::", 121, true), ("fd00::7", 128, false)]);
    let denied =
        ["fd00::80", "fd00::7f", "fd00::7"].map(|from| is_denied(&mut device, &mut peer, from, SERVER_V6));
    assert_eq!(denied, [true, false, true]);
    assert_eq!(device.steering().unwrap().denied_syns(), 4);
}

#[test]
fn a_verdict_can_be_reversed_and_removed() {
    let Some(hosts) = Hosts::join("") else { return };
    let mut device = hosts.open();
    let mut peer = hosts::open(&hosts.peer);
    let [allow, deny] = [true, false].map(|is_allowed| [("10.9.0.0", 24, is_allowed)]);
    for verdicts in [&deny[..], &allow, &deny, &[], &deny] {
        set_verdicts(&mut device, SERVER, verdicts);
        assert_eq!(is_denied(&mut device, &mut peer, "10.9.0.2", SERVER), verdicts == deny);
    }
}

#[test]
fn a_denial_keeps_only_the_syns_for_its_port_from_the_kernel() {
    let Some(hosts) = Hosts::join_both_families() else { return };
    let mut device = hosts.open();
    let mut peer = hosts::open(&hosts.peer);
    let earlier = hosts.establish(SERVER);
    set_verdicts(&mut device, SERVER, &[("0.0.0.0", 0, false)]);

    // The kernel would answer with a reset, since nothing listens any more.
    let resets = || hosts.host.shell("awk '/^Tcp: [0-9]/ { print $15 }' /proc/net/snmp");
    assert!(is_denied(&mut device, &mut peer, "10.9.0.2", SERVER));
    assert_eq!(resets(), "0\n");
    assert_the_kernel_refuses(&hosts, (HOST_IP, PORT + 1).into());
    assert_eq!(resets(), "1\n");
    assert_the_kernel_refuses(&hosts, SERVER_V6);
    assert_a_byte_crosses(&earlier.client, &earlier.server);
    assert_eq!(device.steering().unwrap().denied_syns(), 1);
}
