//! Buffers grow with use and shrink under pressure, and no connection takes what another was promised.

use tasio_queues::{Change, SocketOption};
use tasio_sim::FakeHost;
use tasio_slowpath::Config;

use crate::harness::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// So many connections within the host, each as its connecting end and its accepted one.
fn local_pairs(node: &mut Node, count: usize) -> Vec<(Socket, Socket)> {
    let listener = node.listen(8);
    let pair = |_| {
        let near = node.connect(BOB, HERE).unwrap();
        node.flush();
        (near, node.accept(&listener).unwrap())
    };
    (0..count).map(pair).collect()
}

/// Writes until there is no room, without touching the memory, and says how much the stream then holds.
fn stall(socket: &Socket) -> usize {
    let (pipe, mut end) = (socket.end.outgoing(), socket.end.outgoing().staged());
    while let allowed @ 1.. = pipe.allowance(end, 64 << 10) {
        assert_eq!(pipe.reserve(end, allowed), Ok(allowed), "room was offered and not backed");
        pipe.walk(&mut end, allowed, |_| ()).unwrap();
        pipe.publish(end);
    }
    pipe.readable() as usize
}

#[test]
fn stalled_connections_take_no_room_from_another() {
    let mut node = Node::new(
        Config { buffer_memory: 4 << 30, ..Node::config(HERE.ip(), HERE_MAC) },
        FakeHost::default(),
    );
    let held =
        Vec::from_iter(local_pairs(&mut node, 256).iter().flat_map(|(near, far)| [stall(near), stall(far)]));
    assert!(held.iter().all(|&bytes| bytes == held[0] && bytes > 2 * MIB));
}

#[test]
fn thousands_of_stalled_connections_keep_to_the_budget_and_give_it_back() {
    const BUDGET: usize = 256 * MIB;
    let config = Config { buffer_memory: BUDGET as u64, ..Node::config(HERE.ip(), HERE_MAC) };
    let mut node = Node::new(config, FakeHost::default());
    let mut pairs = local_pairs(&mut node, 3001);
    let (_reader, healthy) = pairs.pop().unwrap();
    let held: usize = pairs.iter().map(|(_, far)| stall(far)).sum();
    assert!(held < 2 * BUDGET + pairs.len() * 128 * KIB, "{held}");

    node.wait(seconds(2));
    assert_eq!(stall(&healthy), 128 * KIB);
    for (near, far) in &pairs {
        node.set(far, SocketOption::Linger, 0);
        node.close(far);
        node.close(near);
    }
    healthy.watch();
    node.take_marks();
    node.wait(seconds(3));
    assert_eq!(node.take_marks(), [Change::WRITABLE]);
    assert!(stall(&healthy) > 2 * MIB);
}

#[test]
fn a_window_that_pressure_has_shut_opens_when_that_ends() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(8);
    let ends = across(&mut net, &listener);
    net.nodes[1].set(&ends.1, SocketOption::ReceiveBuffer, 4 << 20);
    let _hoard = tasio_queues::Pin::take(ends.1.end.arena());
    ends.1.end.arena().pool().set_budget(0);
    net.nodes[0].write(&ends.0, &[1; 5000]);
    net.wait(millis(10));
    assert_eq!(ends.1.end.incoming().limit() as usize, 128 * KIB);
    assert_eq!(net.nodes[0].write(&ends.0, &vec![1; 400 * KIB]), 400 * KIB);
    net.wait(millis(10));
    assert!(ends.1.end.incoming().readable() as usize <= 128 * KIB);
    net.wait(seconds(1));
    assert_eq!(ends.1.end.incoming().readable() as usize, 5000 + 400 * KIB);
}

/// A connection across the cable, from the first node to the second.
fn across(net: &mut Pair, listener: &Listener) -> (Socket, Socket) {
    let sender = net.nodes[0].connect(ALICE, HERE).unwrap();
    net.wait(millis(100));
    (sender, net.nodes[1].accept(listener).unwrap())
}

/// Moves bytes as fast as they go for so many milliseconds, which the receiver reads or leaves.
fn run(net: &mut Pair, (sender, receiver): &(Socket, Socket), time: u64, is_read: bool) {
    let data = vec![1; MIB];
    for _ in 0..time {
        net.nodes[0].write(sender, &data);
        net.wait(millis(1));
        if is_read {
            net.nodes[1].read(receiver);
        }
    }
}

#[test]
fn a_connection_that_is_never_read_holds_what_it_would_on_linux() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(8);
    let ends = across(&mut net, &listener);
    run(&mut net, &ends, 200, false);
    assert!((120 * KIB..=128 * KIB).contains(&(ends.1.end.incoming().readable() as usize)));
    assert!(ends.0.end.outgoing().readable() as usize <= 512 * KIB);
}

#[test]
fn a_slow_readers_buffer_does_not_grow() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(8);
    let (sender, receiver) = across(&mut net, &listener);
    for _ in 0..200 {
        net.nodes[0].write(&sender, &[1; 64 * KIB]);
        net.wait(millis(100));
        assert_eq!(net.nodes[1].read_some(&receiver, 16 * KIB).len(), 16 * KIB);
    }
    assert_eq!(receiver.end.incoming().limit() as usize, 128 * KIB);
}

#[test]
fn buffers_grow_while_they_are_emptied_quickly_unless_the_program_has_sized_them() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(8);
    let [tuned, sized] = [(); 2].map(|()| across(&mut net, &listener));
    net.nodes[0].set(&sized.0, SocketOption::SendBuffer, 100_000);
    net.nodes[1].set(&sized.1, SocketOption::ReceiveBuffer, 100_000);
    let limits = [tuned, sized].map(|ends| {
        run(&mut net, &ends, 100, true);
        [ends.0.end.outgoing().limit() as usize, ends.1.end.incoming().limit() as usize]
    });
    assert!(limits[0].iter().all(|&limit| limit >= MIB), "{limits:?}");
    assert_eq!(limits[1], [100_000; 2]);
}

#[test]
fn a_window_that_was_offered_is_filled_after_pressure_begins() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(8);
    let ends = across(&mut net, &listener);
    run(&mut net, &ends, 100, true);
    for _ in 0..100 {
        ends.1.end.arena().pool().set_budget(0);
        run(&mut net, &ends, 1, false);
    }
    assert!(ends.1.end.incoming().readable() as usize > MIB);
    assert_eq!(ends.1.end.incoming().limit() as usize, 128 * KIB);
    assert_eq!(net.nodes[1].dropped("no_memory"), 0);
}

#[test]
fn a_byte_at_the_edge_of_the_window_holds_little() {
    let mut syn = syn();
    syn.options.window_scale = Some(7);
    let (mut script, socket) = Script::accepted(syn);
    script.send(ack(1, 1).data(1));
    script.wait(millis(50));
    let window = u32::from(script.receive().window) << 7;
    script.send(ack(window, 1).data(1));
    assert_eq!(script.paths.fast_counters().out_of_order, 1);
    assert!(socket.end.arena().pool().bytes_taken() <= 256 * KIB as u64);
}

#[test]
fn the_receive_buffer_makes_room_for_a_low_water_mark() {
    let (mut script, socket) = Script::accepted(syn());
    script.set(&socket, SocketOption::ReceiveLowWater, 500_000);
    assert_eq!(socket.end.incoming().limit(), 1_000_000);
}
