//! Frames through the rings: many, large, on every queue, and on a link that fails.

use std::io::{Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use tasio_nic::{Device, Queue, Split, Xdp, XdpMode};
use tasio_wire::{Flags, FourTuple, FrameSink, Headers, Malformed, Packet, Segment, Seq, parse};

use crate::hosts::{self, HOST_MAC, Hosts, OWNED_IP, PEER_IP, PEER_MAC};
use crate::support::{PATIENCE, drain, is_readable, receive, send};
use crate::{OWNED, connect, expect_segment, frame};

/// A frame from the peer to the device, on one of many flows.
fn numbered_frame(number: u16) -> Vec<u8> {
    let tuple = FourTuple::new((PEER_IP, 1024 + number % 512).into(), OWNED);
    let headers = Headers {
        local_mac: PEER_MAC,
        remote_mac: HOST_MAC,
        tuple,
        seq: Seq(number.into()),
        ..Headers::default()
    };
    frame(&headers, &vec![number.to_le_bytes()[0]; usize::from(number) % 1461])
}

#[test]
fn buffers_are_reused_and_one_flush_sends_a_long_burst() {
    let Some(hosts) = Hosts::join("") else { return };
    let (mut sender, mut receiver) = (hosts::open(&hosts.peer), hosts.open());
    assert_eq!(
        (receiver.attachment().unwrap().mode, receiver.mac(), receiver.mtu()),
        (XdpMode::Driver, HOST_MAC, 1500)
    );

    for round in 0..100 {
        let sent: Vec<_> = (round * 100..round * 100 + 100).map(numbered_frame).collect();
        sent.iter().for_each(|frame| send(&mut sender, frame));
        sender.flush();
        let mut received = Vec::new();
        while received.len() < sent.len() {
            received.extend(receive(&mut receiver));
        }
        assert!(received == sent, "round {round} differs");
    }
    assert_eq!((sender.counters().sent, receiver.counters().received), (10_000, 10_000));
    assert!(sender.counters().kicks <= 10_000 / 16, "{:?}", sender.counters());
    assert!(receiver.prepare_to_sleep() && !is_readable(&receiver, Duration::ZERO));
}

#[test]
fn a_burst_that_is_longer_than_a_veth_ring_waits_for_a_slow_receiver() {
    let Some(hosts) = Hosts::join("") else { return };
    let (mut sender, mut receiver) = (hosts::open(&hosts.peer), hosts.open());
    hosts.host.shell("unshare -m sh -c 'mount -t sysfs none /sys && echo 1 >/sys/class/net/eth0/threaded'");

    let sent = Vec::from_iter((0..900).map(|number| numbered_frame(number % 30)));
    sent.iter().for_each(|frame| send(&mut sender, frame));
    let mut received = Vec::new();
    while received.len() < sent.len() {
        sender.flush();
        assert_eq!(sender.counters().send_dropped, 0);
        received.extend(receive(&mut receiver));
    }
    assert!(received == sent);
}

#[test]
fn frames_that_find_no_buffer_are_counted() {
    let Some(hosts) = Hosts::join("") else { return };
    let (mut sender, mut receiver) = (hosts::open(&hosts.peer), hosts.open());

    for number in 0..5000 {
        send(&mut sender, &numbered_frame(number));
        sender.flush();
    }
    let delivered = receive(&mut receiver).len() as u64;
    assert!(receiver.counters().receive_dropped > 0 && delivered < 5000, "{:?}", receiver.counters());
}

#[test]
fn every_receive_queue_is_covered() {
    let Some(hosts) = Hosts::join("numtxqueues 4 numrxqueues 4") else { return };
    let mut device = hosts.open();
    // Linux spreads connections over the queues by hash, and a SYN left to the kernel would be lost.
    let _clients: Vec<_> = (0..64).map(|_| connect(&hosts, &mut device)).collect();
    let queues_used = hosts.host.shell("ethtool -S eth0 | grep -c 'rx_queue_._xdp_redirect: [1-9]'");
    assert_eq!(queues_used.trim(), "4");
}

#[test]
fn a_split_device_receives_and_sends_on_each_of_its_queues() {
    for (most, expected) in [(2, 2), (9, 4)] {
        let Some(hosts) = Hosts::join("numtxqueues 4 numrxqueues 4") else { return };
        let mut device = hosts.host.run(|| Xdp::open_to_split("eth0", None, most)).unwrap();
        device.own(OWNED_IP.into()).unwrap();
        let Split { mut queues, rest: _attached } = Box::new(device).split();
        assert_eq!(queues.len(), expected);
        let clients: Vec<_> = (0..64).map(|_| hosts.peer.start_connecting(0, OWNED)).collect();
        let mut answered = vec![0; expected];
        let began = Instant::now();
        while clients.iter().any(|client| client.peer_addr().is_err()) {
            assert!(began.elapsed() < PATIENCE, "{answered:?}");
            for (queue, answered) in queues.iter_mut().zip(&mut answered) {
                for received in drain(&mut **queue) {
                    let Ok(Packet::Tcp(Segment { headers, .. })) = parse(&received) else { continue };
                    if headers.flags.contains(Flags::SYN) {
                        let flags = Flags::SYN | Flags::ACK;
                        send(
                            &mut **queue,
                            &frame(&Headers { seq: Seq(0), ack: headers.seq + 1, flags, ..headers }, &[]),
                        );
                        *answered += 1;
                    }
                }
                queue.flush();
            }
        }
        assert!(answered.iter().all(|&count| count != 0), "{answered:?}");
    }
}

#[test]
fn jumbo_frames_get_the_generic_mode_and_a_capped_mtu() {
    let Some(hosts) = Hosts::join("mtu 9000") else { return };
    let mut device = hosts.open();
    assert_eq!((device.attachment().unwrap().mode, device.mtu()), (XdpMode::Generic, 3826));
    let (mut client, next) = connect(&hosts, &mut device);

    let full = vec![7; device.mtu() - 40];
    client.write_all(&full).unwrap();
    expect_segment(&mut device, |_, payload| payload == full);
    send(&mut device, &frame(&next, &full));
    device.flush();
    let mut echoed = vec![0; full.len()];
    client.read_exact(&mut echoed).unwrap();
    assert_eq!(echoed, full);
}

#[test]
fn a_peer_with_checksum_offload_can_be_told_from_corruption() {
    let Some(hosts) = Hosts::join("") else { return };
    hosts.peer.shell("ethtool -K eth0 tx on");
    let mut device = hosts.open();

    let _client = hosts.peer.start_connecting(0, OWNED);
    assert_eq!(parse(&receive(&mut device)[0]), Err::<Packet, _>(Malformed::UnfinishedTcpChecksum));
}

#[test]
fn uncut_segments_are_counted() {
    // In the driver's mode, veth itself makes the peer cut its segments.
    let Some(hosts) = Hosts::join("mtu 9000") else { return };
    let mut device = hosts.open();
    let (mut client, _) = connect(&hosts, &mut device);

    hosts.peer.shell("ethtool -K eth0 tx on tso on gso on");
    // A socket learns of its interface's offloads when it next looks up its route.
    hosts.peer.shell("ip route flush cache");
    client.write_all(&[0; 20_000]).unwrap();
    let start = Instant::now();
    while device.counters().receive_oversized == 0 {
        assert!(start.elapsed() < PATIENCE, "{:?}", device.counters());
        thread::yield_now();
    }
}

#[test]
fn a_downed_interface_drops_frames_until_it_is_back() {
    let Some(hosts) = Hosts::join("") else { return };
    let mut device = hosts.open();
    hosts.host.shell("ip link set eth0 down");
    for _ in 0..5000 {
        device.next_frame().expect("nobody waits for room")[..60].fill(0);
        device.commit(60);
        device.flush();
    }
    // The first, by which the device found out, is still in the ring.
    assert_eq!(device.counters().send_dropped, 4999);
    assert!(device.prepare_to_sleep(), "a dead interface is no reason to spin");
    device.woke();

    hosts.host.shell("ip link set eth0 up");
    device.flush();
    connect(&hosts, &mut device);
}
