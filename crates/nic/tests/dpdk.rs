//! The queues of DPDK's virtual devices, each on a thread of its own.

mod support;

use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use support::PATIENCE;
use tasio_nic::{Device, Dpdk, Queue};
use tasio_rig::Namespace;
use tasio_wire::{FourTuple, Headers, Packet, Seq, parse};

/// Runs a test in a network of its own.
fn in_private(test: impl FnOnce() + Send) {
    let Some(namespace) = Namespace::new().unwrap() else {
        return tasio_rig::skip("this test needs root");
    };
    thread::scope(|scope| _ = scope.spawn(|| namespace.enter().map(|()| test()).unwrap()));
}

fn shell(script: &str) {
    let mut command = Command::new("sh");
    assert!(command.args(["-ec", script]).env("PATH", tasio_rig::search_path()).status().unwrap().success());
}

#[test]
fn each_connection_keeps_to_one_queue_and_to_its_order() {
    const PORTS: u16 = 100;
    const ROUNDS: u32 = 10;
    in_private(|| {
        shell(
            "ip link add near index 20 type veth peer name far index 21; ip link set near up; ip link set far up",
        );
        let mut near = Dpdk::open("net_af_packet0,iface=near", 1).unwrap();
        let far = Dpdk::open("net_af_packet1,iface=far", 3).unwrap();
        let queues = Box::new(far).split().queues;
        assert_eq!((queues.len(), near.queues()), (3, 1));

        let (left, began) = (AtomicU32::new(u32::from(PORTS) * ROUNDS), Instant::now());
        let read = |mut queue: Box<dyn Queue>| {
            let mut numbers = BTreeMap::<u16, Vec<u32>>::new();
            while left.load(Ordering::Relaxed) != 0 && began.elapsed() < PATIENCE {
                for frame in support::drain(&mut *queue) {
                    let Ok(Packet::Tcp(segment)) = parse(&frame) else { continue };
                    numbers.entry(segment.headers.tuple.remote.port).or_default().push(segment.headers.seq.0);
                    left.fetch_sub(1, Ordering::Relaxed);
                }
                support::sleep(&mut *queue);
            }
            numbers
        };
        thread::scope(|scope| {
            let readers = Vec::from_iter(queues.into_iter().map(|queue| scope.spawn(|| read(queue))));
            for (round, port) in (0..ROUNDS).flat_map(|round| (1..=PORTS).map(move |port| (round, port))) {
                let tuple = FourTuple::new(([10, 9, 0, 1], port).into(), ([10, 9, 0, 2], 80).into());
                let mut frame = [0; 54];
                Headers { tuple, seq: Seq(round), ..Headers::default() }.emit(&mut frame, 0);
                support::send(&mut near, &frame);
            }
            near.flush();
            let shares = Vec::from_iter(readers.into_iter().map(|reader| reader.join().unwrap()));
            assert!(shares.iter().all(|share| !share.is_empty()));
            let all = Vec::from_iter(shares.into_iter().flat_map(BTreeMap::into_values));
            assert_eq!(all, vec![Vec::from_iter(0..ROUNDS); PORTS.into()]);
        });
    });
}

#[test]
fn a_frame_raises_a_tap_s_interrupt() {
    in_private(|| {
        let mut tap = Dpdk::open("net_tap0,iface=tap", 1).unwrap();
        shell("ip address add 10.9.0.2/24 dev tap; ip neighbour add 10.9.0.1 lladdr 2:0:0:0:0:1 dev tap");
        while !tap.prepare_to_sleep() {
            support::drain(&mut tap);
        }
        UdpSocket::bind("10.9.0.2:0").unwrap().send_to(b"wake up", "10.9.0.1:9").unwrap();
        let [_timer, interrupt] = tap.descriptors()[..] else { panic!("it has no interrupt") };
        let patience = Timespec::try_from(PATIENCE).unwrap();
        let wait = || poll(&mut [PollFd::new(&interrupt, PollFlags::IN)], Some(&patience));
        assert_eq!(rustix::io::retry_on_intr(wait), Ok(1));
        tap.woke();
        while !support::receive(&mut tap).iter().any(|frame| frame.ends_with(b"wake up")) {}
    });
}
