//! A client that writes anything into the rings of a connection that was taken over from the kernel.

use std::fs::File;
use std::time::Duration;

use tasio_dataplane::{Cause, Order};
use tasio_queues::Change;
use tasio_sim::{ALICE, BOB, TakenOver};
use tasio_slowpath::ForKernel;
use tasio_wire::{Flags, Headers};

use super::VANDAL_PORT;
use crate::addresses::THERE_MAC;
use crate::input::{Input, trace};
use crate::rig::Rig;
use crate::scribble::{scribble, splice_parts};

/// The service must neither panic nor work without end, and must give every connection back exactly once.
pub(super) fn play(input: &mut Input<'_>, mut rig: Rig) {
    while !input.is_empty() {
        let peer = rig.add_caller(0, VANDAL_PORT);
        let socket = take_over(input, &mut rig, peer);
        let mut given_back = 0;
        while given_back == 0 && !input.is_empty() {
            step(input, &mut rig, &socket, peer);
            if !input.percent(30) {
                rig.flush();
            }
            given_back += count_given_back(&mut rig);
        }
        rig.node.paths.order(socket.key, Order::GiveBack(Cause::Age));
        rig.wait(Duration::from_millis(1));
        assert_eq!(given_back + count_given_back(&mut rig), 1, "the kernel must get the connection once");
    }
    rig.finish([ALICE, BOB]);
}

fn take_over(input: &mut Input<'_>, rig: &mut Rig, peer: usize) -> TakenOver {
    let peer = &rig.peers[peer];
    trace!("the connection from {} is taken over", peer.tuple.local);
    rig.node.take_over(peer.tuple.reversed(), THERE_MAC, |setup| {
        setup.send_next = peer.received;
        setup.receive_next = peer.next;
        setup.timestamp = Some(0);
        setup.sack = true;
        setup.avoids_bulk = input.any();
    })
}

fn step(input: &mut Input<'_>, rig: &mut Rig, socket: &TakenOver, peer: usize) {
    let len = input.pick(&[0, 1, 100, 1000]);
    match input.below(32) {
        0..6 => _ = rig.node.write_ring(socket, &vec![0; input.pick(&[1, 700, 5000, 70_000])]),
        6..10 => _ = rig.node.read_ring(socket),
        10..18 => rig.send(peer, len),
        18..21 => {
            let honest = rig.peers[peer].ack();
            let flags = honest.flags | if input.percent(10) { Flags::FIN } else { Flags::PSH };
            rig.send_segment(peer, Headers { seq: honest.seq + input.below(3000), flags, ..honest }, len);
        }
        21..24 => rig.wait(input.time()),
        _ => {
            trace!("scribbles on the rings");
            let memory = File::from(socket.file.try_clone().expect("a spare descriptor"));
            scribble(input, &memory, &splice_parts());
            rig.node.paths.order(socket.key, Order::Kick(Change::from_bits_truncate(input.any())));
        }
    }
}

fn count_given_back(rig: &mut Rig) -> usize {
    let for_kernel = std::iter::from_fn(|| rig.node.paths.poll_for_kernel());
    for_kernel.filter(|it| matches!(it, ForKernel::Connection(..))).count()
}
