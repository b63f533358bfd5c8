//! Handshakes, and the listener's queue.

use rustix::io::Errno;
use tasio_queues::{Change, Command, SocketOption};
use tasio_wire::{Flags, TcpOptions};

use crate::harness::*;

#[test]
fn a_connection_is_offered_only_once_the_handshake_ends() {
    let mut net = Script::new();
    let listener = net.listen(8);
    assert!(listener.accept_queue.watchers().insert(watch(ALICE, listener.handle)));
    net.send(syn());
    net.expect(syn_ack());
    assert!(net.accept(&listener).is_none());
    net.send(ack(1, 1));
    assert_eq!(net.take_marks(), [Change::READABLE]);
    assert_eq!(net.accept(&listener).unwrap().end.endpoint().addresses(), (HERE, THERE));
    net.expect_nothing();
}

#[test]
fn an_active_open_offers_every_option_and_wakes_the_program() {
    let mut net = Script::new();
    let socket = net.connect(ALICE, THERE).unwrap();
    socket.watch();
    let offered = net.receive().options;
    assert_eq!((offered.mss, offered.window_scale, offered.sack_permitted), (Some(1460), Some(7), true));
    assert!(offered.timestamps.is_some() && socket.is_connecting());
    net.send(syn_ack());
    net.expect(ack(1, 1));
    assert!(!socket.is_connecting());
    assert_eq!(net.take_marks(), [Change::all()]);
}

#[test]
fn a_peer_with_no_options_is_sent_none_and_small_segments() {
    let mut net = Script::new();
    let listener = net.listen(8);
    net.send(Seg { options: TcpOptions::default(), ..syn() });
    assert_eq!(net.expect(syn_ack()).options, TcpOptions { mss: Some(1460), ..TcpOptions::default() });
    net.send(ack(1, 1));
    let socket = net.accept(&listener).unwrap();
    net.write_next(&socket, 600);
    let first = net.expect(ack(1, 1).data(536));
    assert_eq!((first.options, first.window), (TcpOptions::default(), u16::MAX));
}

#[test]
fn windows_are_scaled_after_the_handshake() {
    let mut scaling = syn();
    scaling.options.window_scale = Some(4);
    let (mut net, socket) = Script::accepted(scaling);
    net.send(ack(1, 1).window(10));
    net.write_next(&socket, 600);
    assert_eq!(u32::from(net.expect(ack(1, 1).data(160)).window) << 7, 128 << 10);
}

#[test]
fn timestamps_take_their_room_from_the_payload() {
    let (mut net, socket) = Script::accepted(syn().stamped(77));
    net.write_next(&socket, 2 * MSS);
    assert_eq!(net.expect(ack(1, 1).data(MSS - 12)).options.timestamps.unwrap().echo, 77);
}

#[test]
fn both_ends_may_open_at_once() {
    let mut net = Script::new();
    let socket = net.start_connecting();
    net.send(syn());
    net.expect(syn_ack());
    net.send(syn_ack());
    net.expect(ack(1, 1));
    assert!(!socket.is_connecting());
}

#[test]
fn a_lost_syn_is_sent_again_without_ecn_until_the_program_is_told() {
    let mut net = Script::new();
    let socket = net.start_connecting();
    assert_eq!([(); 6].map(|()| net.expect_later(syn()).as_secs()), [1, 2, 4, 8, 16, 32]);
    net.wait(seconds(64));
    assert_eq!(socket.error(), Some(Errno::TIMEDOUT));
}

#[test]
fn a_syn_ack_is_sent_again_for_a_second_syn_and_by_its_timer() {
    let mut net = Script::new();
    net.listen(8);
    for _ in 0..2 {
        net.send(syn());
        net.expect(syn_ack());
    }
    assert_eq!(net.expect_later(syn_ack()), seconds(1));
    net.wait(seconds(64));
    assert_eq!(net.control_blocks(), 0);
}

#[test]
fn a_lost_final_ack_is_sent_again() {
    let mut net = Script::new();
    net.start_connecting();
    for _ in 0..2 {
        net.send(syn_ack());
        net.expect(ack(1, 1));
    }
}

#[test]
fn data_and_a_fin_in_the_burst_of_the_final_ack_are_kept() {
    let mut net = Script::new();
    let listener = net.listen(8);
    net.send(syn());
    net.expect(syn_ack());
    net.send_burst(&[ack(1, 1), ack(1, 1).data(10), fin(11, 1).data(5)]);
    net.expect(ack(1, 17));
    let socket = net.accept(&listener).unwrap();
    assert_eq!(net.read(&socket), pattern(0, 15));
    assert!(socket.is_at_end());
}

#[test]
fn a_wrong_ack_is_reset_and_the_handshake_goes_on() {
    let mut net = Script::new();
    let socket = net.start_connecting();
    net.send(Seg { ack: 9, ..syn_ack() });
    net.expect(rst(9));
    net.send(rst(0));
    net.send(syn_ack());
    assert_eq!((socket.is_connecting(), socket.error()), (false, None));
}

#[test]
fn a_closed_port_refuses() {
    let mut net = Pair::new(0);
    let socket = net.nodes[0].connect(ALICE, HERE).unwrap();
    net.wait(millis(1));
    assert_eq!((socket.is_connecting(), socket.error()), (false, Some(Errno::CONNREFUSED)));
}

#[test]
fn a_full_backlog_keeps_peers_waiting_until_an_accept() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(1);
    let clients = [(); 3].map(|()| {
        let socket = net.nodes[0].connect(ALICE, HERE).unwrap();
        net.wait(millis(1));
        socket
    });
    assert_eq!(clients.each_ref().map(Socket::is_connecting), [false, false, true]);
    assert_eq!(net.nodes[1].dropped("backlog_full"), 1);
    net.nodes[1].accept(&listener).unwrap();
    net.wait(seconds(1));
    assert_eq!((clients[2].is_connecting(), clients[2].error()), (false, None));
}

#[test]
fn handshakes_that_end_in_a_full_backlog_are_finished_later() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(0);
    for _ in 0..2 {
        net.nodes[0].connect(ALICE, HERE).unwrap();
    }
    for _ in 0..2 {
        net.wait(millis(600));
        assert!(net.nodes[1].accept(&listener).is_some() && listener.accept_queue.peek().is_none());
    }
}

#[test]
fn a_deferred_accept_waits_for_data_or_for_its_time() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(8);
    listener.accept_queue.options.set(SocketOption::DeferAccept, Some(2));
    let [talker, _silent] = [(); 2].map(|()| net.nodes[0].connect(ALICE, HERE).unwrap());
    net.wait(millis(1500));
    assert!(listener.accept_queue.peek().is_none());
    net.nodes[0].write(&talker, b"GET");
    net.wait(millis(1));
    let first = net.nodes[1].accept(&listener).unwrap();
    assert_eq!(net.nodes[1].read(&first), b"GET");
    assert!(listener.accept_queue.peek().is_none());
    net.wait(seconds(2));
    assert!(listener.accept_queue.peek().is_some());
}

#[test]
fn closing_a_listener_resets_its_handshakes_and_its_queue() {
    let mut net = Script::new();
    let listener = net.listen(8);
    net.handshake(syn());
    let queued = net.service_initial;
    net.tuple.local.port += 1;
    net.send(syn());
    net.expect(syn_ack());
    net.command(ALICE, Command::Release(listener.handle));
    net.expect(ack(1, 1).with(Flags::RST));
    net.service_initial = queued;
    net.expect_later(ack(1, 1).with(Flags::RST));
    assert_eq!(net.control_blocks(), 0);
}
