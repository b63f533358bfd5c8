//! Several cores: queues move between them, and their number follows the load.

use std::time::Duration;

use tasio_queues::{Command, SocketOption};
use tasio_sim::scaling::{FRAME_COST, throughput};
use tasio_sim::{Hardware, Queues, Traffic, for_each_seed};
use tasio_slowpath::{Answer, Scaling};

use crate::harness::*;

fn on_cores(scaling: &Scaling, hardware: Hardware) -> Traffic {
    let mut traffic = Traffic::new(1, Cable::default(), 0, |config| config.scaling = Some(scaling.clone()));
    traffic.network.nodes.iter_mut().for_each(|node| node.run_on(hardware));
    traffic
}

fn migrations(node: &Node) -> u64 {
    node.paths.usage().migrations
}

/// Connections open, send and close all the while, on both of two nodes.
fn shuffle_under_traffic(queues: Queues, moves: u64) {
    let scaling = Scaling { shuffle: true, ..Scaling::new(16.try_into().unwrap(), 32) };
    let mut traffic =
        on_cores(&scaling, Hardware { queues, stall: Duration::from_micros(50), ..Hardware::default() });
    let unfinished =
        |traffic: &Traffic| traffic.transfers.iter().filter(|transfer| transfer.took.is_none()).count();
    let mut random = Random(1);
    traffic.send_buffer = Some(8000);
    while traffic.network.nodes.iter().any(|node| migrations(node) < moves) {
        (unfinished(&traffic)..24).for_each(|_| traffic.start(random.pick(&[1, 5000, 100_000])));
        traffic.run(Duration::from_micros(200));
        assert!(traffic.network.now().0 < 10_000_000_000, "the queues have stopped moving");
    }
    traffic.run(millis(100));
    assert_eq!(unfinished(&traffic), 0);
    for node in &traffic.network.nodes {
        let (fast, slow) = (node.paths.fast_counters(), node.paths.counters());
        assert_eq!([fast.out_of_order, fast.retransmissions, slow.timeouts, slow.resets_sent], [0; 4]);
        assert_eq!(fast.drops().filter(|&(_, count)| count != 0).collect::<Vec<_>>(), []);
        assert_eq!(slow.dropped, [].into());
        assert_eq!(node.paths.env.core.router.detours().frames, 0);
        assert!(node.paths.flow_counters().kicks > 0 || fast.bytes_sent == 0);
        assert!(node.paths.usage().migrated_flows > moves / 4, "{:?}", node.paths.usage());
    }
}

#[test]
fn ten_thousand_migrations_among_sixteen_cores_lose_reorder_and_forward_no_frame() {
    shuffle_under_traffic(Queues::Hashed(5), 10_000);
}

#[test]
fn nor_do_they_when_frames_are_steered_in_software() {
    shuffle_under_traffic(Queues::One, 3000);
}

#[test]
fn nor_when_the_device_follows_the_sender() {
    shuffle_under_traffic(Queues::Following, 3000);
}

#[test]
fn sixteen_simulated_cores_answer_fourteen_times_as_many_requests_as_one() {
    let hardware = Hardware::at(FRAME_COST);
    let [one, sixteen] =
        [(1, 1), (16, 64)].map(|(cores, queues)| throughput(cores.try_into().unwrap(), queues, hardware));
    assert!(one.least_busy > 0.98, "one core was not kept busy: {one:?}");
    assert!(sixteen.requests >= 14.0 * one.requests, "{one:?}, {sixteen:?}");
}

#[test]
fn flows_follow_their_frames_to_other_queues_with_their_bytes_and_orders() {
    for_each_seed(4, |seed| {
        let scaling = Scaling { shuffle: true, ..Scaling::new(4.try_into().unwrap(), 8) };
        let hardware =
            Hardware { stall: Duration::from_micros(50), seed, ..Hardware::at(Duration::from_micros(5)) };
        let mut traffic = on_cores(&scaling, hardware);
        traffic.send_buffer = Some(8000);
        (0..8).for_each(|_| traffic.start(1_500_000));
        let detours = |traffic: &Traffic| traffic.network.nodes[0].paths.env.core.router.detours();
        traffic.run(millis(5));
        for offset in 1..=2 {
            traffic.network.nodes.iter_mut().for_each(|node| node.spread_frames(Queues::Hashed(offset)));
            traffic.run(millis(15));
            assert_eq!(detours(&traffic).moved_flows, 8 * offset as u64);
        }
        let settled = detours(&traffic);
        traffic.run(seconds(1));
        assert!(traffic.transfers.iter().all(|transfer| transfer.took.is_some()));
        assert_eq!(detours(&traffic).frames, settled.frames);
    });
}

#[test]
fn cores_are_taken_for_a_load_and_given_back_after_it() {
    let hardware = Hardware::at(FRAME_COST);
    let mut traffic = on_cores(&Scaling::new(4.try_into().unwrap(), 16), hardware);
    traffic.send_buffer = Some(16_000);
    (0..64).for_each(|_| traffic.start(2_000_000));
    traffic.run(millis(600));
    let usage = traffic.network.nodes[0].paths.usage();
    assert!(usage.active == 4 && usage.busy.iter().all(|&busy| busy > 0.3), "{usage:?}");
    traffic.run(seconds(3));
    assert!(traffic.transfers.iter().all(|transfer| transfer.took.is_some()));
    assert_eq!(traffic.network.nodes[0].paths.usage().active, 1);
}

/// A connection that has had traffic, and is still on the move.
fn wandering(seed: u64) -> (Pair, [Socket; 2]) {
    let mut net = Pair::shuffling(4, seed);
    let listener = net.nodes[1].listen(1);
    let sockets = net.connect(&listener);
    for _ in 0..30 {
        net.nodes[0].write(&sockets[0], b"x");
        net.wait(millis(1));
    }
    assert!(net.nodes[1].read(&sockets[1]).len() == 30 && migrations(&net.nodes[1]) > 10);
    (net, sockets)
}

#[test]
fn info_is_answered_from_whichever_core_has_the_flow() {
    for_each_seed(10, |seed| {
        let (mut net, [_, server]) = wandering(seed);
        let at_once = net.nodes[1].paths.info(ALICE, server.handle).unwrap();
        net.wait(millis(5));
        let later = net.nodes[1].paths.poll_answer().map(|(_, answer)| match answer {
            Answer::Info(_, info) => info,
            Answer::Page(_) => panic!("no page was asked for"),
        });
        assert_eq!(at_once.xor(later).map(|info| (info.state, info.mss)), Some((1, 1448)));
    });
}

#[test]
fn a_child_that_alone_watches_its_parents_socket_hears_from_the_flow_itself() {
    let (mut net, [client, server]) = wandering(0);
    let child = 3.try_into().unwrap();
    assert!(net.nodes[1].paths.fork_client(ALICE, child));
    Socket { client: child, ..server }.watch();
    for _ in 0..10 {
        net.nodes[0].write(&client, b"x");
        net.wait(millis(5));
        assert_eq!(net.nodes[1].take_marks().len(), 1);
    }
    assert_eq!(net.nodes[1].paths.env.core.router.detours().notifications, 1);
}

#[test]
fn every_holder_hears_of_data_and_of_a_reset() {
    for_each_seed(10, |seed| {
        let (mut net, [client, server]) = wandering(seed);
        let child = 3.try_into().unwrap();
        assert!(net.nodes[1].paths.fork_client(ALICE, child));
        [ALICE, child].into_iter().for_each(|client| Socket { client, ..server.clone() }.watch());
        let told = |net: &mut Pair| {
            net.wait(millis(5));
            let marks = std::mem::take(&mut net.nodes[1].paths.env.host.marks);
            [ALICE, child].map(|client| marks.iter().any(|(watch, _)| watch.waiter.0 == client))
        };
        net.nodes[0].write(&client, b"x");
        assert_eq!(told(&mut net), [true, true]);
        net.nodes[1].command(ALICE, Command::Release(server.handle));
        net.nodes[0].set(&client, SocketOption::Linger, 0);
        net.nodes[0].close(&client);
        assert_eq!(told(&mut net), [false, true]);
        assert_eq!(server.error(), Some(rustix::io::Errno::CONNRESET));
    });
}

#[test]
fn a_flows_timers_go_with_its_queue() {
    for_each_seed(10, |seed| {
        let (mut net, [client, server]) = wandering(seed);
        net.cable.lost = 100.0;
        net.nodes[0].write(&client, b"again");
        net.wait(millis(20));
        net.cable.lost = 0.0;
        net.wait(millis(300));
        assert_eq!(net.nodes[1].read(&server), b"again");
    });
}
