//! Data, acknowledgments and windows.

use tasio_queues::{Change, Command, SocketOption};
use tasio_wire::{Ecn, Flags};

use crate::harness::*;

/// A connection whose receive buffer of four segments is full.
fn with_full_buffer() -> (Script, Socket) {
    let mut net = Script::new();
    let listener = net.listen(8);
    listener.accept_queue.options.set(SocketOption::ReceiveBuffer, Some((4 * MSS).into()));
    net.handshake(syn());
    let socket = net.accept(&listener).unwrap();
    net.send_burst(&[0, 1, 2, 3].map(|n| ack(1 + n * MSS, 1).data(MSS)));
    assert_eq!(net.expect(ack(1, 4001)).window, 0);
    (net, socket)
}

#[test]
fn a_reply_carries_the_ack() {
    let (mut net, socket) = Script::accepted(syn());
    net.send(ack(1, 1).data(10));
    net.expect_nothing();
    net.write_next(&socket, 5);
    assert!(net.expect(ack(1, 11).data(5)).flags.contains(Flags::PSH));
    net.wait(millis(100));
    net.expect_nothing();
}

#[test]
fn an_ack_waits_a_millisecond_or_for_a_second_full_segment() {
    let (mut net, _) = Script::accepted(syn());
    net.send(ack(1, 1).data(MSS));
    assert_eq!(net.expect_later(ack(1, 1001)), millis(1));
    net.send_burst(&[ack(1001, 1).data(MSS), ack(2001, 1).data(MSS)]);
    net.expect(ack(1, 3001));
}

#[test]
fn repeated_and_overlapping_data_is_delivered_once() {
    let (mut net, socket) = Script::accepted(syn());
    net.send_burst(&[ack(1, 1).data(10), ack(6, 1).data(10), ack(1, 1).data(10)]);
    net.expect(ack(1, 16));
    assert_eq!(net.read(&socket), pattern(0, 15));
}

#[test]
fn early_data_is_kept_and_reported_newest_first() {
    let (mut net, socket) = Script::accepted(syn().permitting_sack());
    for (start, blocks) in [
        (101, ack(1, 1).sack(101..201)),
        (301, ack(1, 1).sack(301..401).sack(101..201)),
        (201, ack(1, 1).sack(101..401)),
    ] {
        net.send(ack(start, 1).data(100));
        assert_eq!(net.expect(blocks).options, blocks.options);
    }
    assert_eq!(net.read(&socket), []);
    net.send(ack(1, 1).data(100));
    assert!(net.expect(ack(1, 401)).options.sack.is_empty());
    assert_eq!(net.read(&socket), pattern(0, 400));
}

#[test]
fn a_gap_filled_within_a_burst_earns_one_ack_with_an_open_window() {
    let (mut net, _) = Script::accepted(syn());
    net.send_burst(&[1, 2, 3, 0].map(|n| ack(1 + n * MSS, 1).data(MSS)));
    assert_eq!(net.expect(ack(1, 4001)).window, u16::MAX);
    net.expect_nothing();
}

#[test]
fn gaps_beyond_the_limit_are_dropped_and_counted() {
    let (mut net, socket) = Script::accepted(syn());
    (1..=5000).for_each(|n| net.send(ack(n * 10, 1).data(1)));
    assert_eq!(net.dropped("too_many_gaps"), 5000 - 256);
    net.send_burst(&[1, 1001, 2001].map(|seq| ack(seq, 1).data(MSS)));
    assert_eq!(net.read(&socket), pattern(0, 3000));
}

#[test]
fn a_full_buffer_takes_no_more_until_half_is_read() {
    let (mut net, socket) = with_full_buffer();
    net.send(ack(4001, 1).data(1));
    assert_eq!(net.expect(ack(1, 4001)).window, 0);
    net.read_some(&socket, 2000);
    net.expect_nothing();
    net.read_some(&socket, 500);
    assert_eq!(net.expect(ack(1, 4001)).window, 2500);
}

#[test]
fn a_reader_that_dies_before_its_kick_still_opens_the_window() {
    let (mut net, socket) = with_full_buffer();
    let child = 3.try_into().unwrap();
    net.paths.fork_client(ALICE, child);
    let (pipe, mut cursor) = (socket.end.incoming(), socket.end.incoming().released());
    pipe.release(&mut cursor, 4000).unwrap();
    assert!(pipe.should_wake_writer(cursor));
    net.paths.remove_client(child);
    assert_eq!(net.expect(ack(1, 4001)).window, 4000);
}

#[test]
fn the_peers_window_bounds_what_is_sent() {
    let (mut net, socket) = Script::accepted(syn());
    net.send(ack(1, 1).window(1500));
    net.write_next(&socket, 3 * MSS);
    net.expect(ack(1, 1).data(MSS));
    net.expect_nothing();
    net.send(ack(1, 1001).window(500));
    net.expect(ack(1001, 1).data(500));
}

#[test]
fn a_lost_window_update_is_recovered_by_a_probe() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(1);
    listener.accept_queue.options.set(SocketOption::ReceiveBuffer, Some(4096));
    let [client, server] = net.connect(&listener);
    net.nodes[0].write(&client, &pattern(0, 6000));
    net.wait(millis(50));
    net.cable.lost = 100.0;
    let mut received = net.nodes[1].read(&server);
    net.wait(millis(50));
    net.cable.lost = 0.0;
    assert_eq!(net.nodes[1].read(&server), []);
    net.wait(millis(200));
    received.extend(net.nodes[1].read(&server));
    assert_eq!(received, pattern(0, 6000));
}

#[test]
fn a_segment_just_behind_the_window_still_acknowledges() {
    let (mut net, socket) = Script::accepted(syn());
    net.send(ack(1, 1).data(100));
    net.write_next(&socket, 10);
    net.expect(ack(1, 101).data(10));
    net.send(ack(50, 11));
    assert_eq!(socket.end.outgoing().released().position(), 10);
}

#[test]
fn a_blocked_writer_is_woken_by_acknowledgments() {
    let (mut net, socket) = Script::accepted(syn());
    net.set(&socket, SocketOption::SendBuffer, 6000);
    socket.watch();
    assert_eq!(net.write(&socket, &pattern(0, 9000)), 6000);
    assert!(!socket.end.outgoing().is_writable());
    net.receive_all();
    net.send(ack(1, 1001));
    assert_eq!(net.take_marks(), []);
    net.send(ack(1, 3001));
    assert_eq!(net.take_marks(), [Change::WRITABLE]);
}

#[test]
fn slow_start_doubles_from_ten_segments_and_begins_again_after_a_silence() {
    let (mut net, socket) = Script::accepted(syn());
    net.write_next(&socket, 70 * MSS);
    let mut acknowledged = 1;
    for expected in [10, 20, 40] {
        assert_eq!(net.receive_all().len(), expected as usize);
        acknowledged += expected * MSS;
        net.send(ack(1, acknowledged));
    }
    net.wait(seconds(5));
    net.write_next(&socket, 1);
    net.receive();
    assert_eq!(net.congestion_window(&socket), 10 * MSS);
}

#[test]
fn a_cork_holds_data_for_200_ms_at_most() {
    let (mut net, socket) = Script::accepted(syn());
    let (pipe, mut end) = (socket.end.outgoing(), socket.end.outgoing().staged());
    pipe.reserve(end, 5).unwrap();
    pipe.write(&mut end, &pattern(0, 5)).unwrap();
    pipe.stage(end);
    net.command(ALICE, Command::Corked(socket.handle));
    assert_eq!(net.expect_later(ack(1, 1).data(5)), millis(200));
}

#[test]
fn an_old_timestamp_is_refused() {
    let (mut net, socket) = Script::accepted(syn().stamped(u32::MAX));
    net.send(ack(1, 1).data(5).stamped(3));
    net.send(ack(6, 1).data(5).stamped(2));
    assert_eq!(net.expect(ack(1, 6)).options.timestamps.unwrap().echo, 3);
    assert_eq!((net.read(&socket).len(), net.dropped("old_timestamp")), (5, 1));
}

#[test]
fn a_congestion_mark_is_echoed_until_the_peer_answers() {
    let (mut net, _) = Script::accepted(syn().with(Flags::ECE | Flags::CWR));
    net.send(Seg { ecn: Ecn::CongestionExperienced, ..ack(1, 1).data(5) });
    net.expect(ack(1, 6).with(Flags::ECE));
    net.send(ack(6, 1).data(5));
    net.expect_later(ack(1, 11).with(Flags::ECE));
    net.send(ack(11, 1).data(5).with(Flags::CWR));
    net.expect_later(ack(1, 16));
}

#[test]
fn the_echoes_of_one_mark_cut_the_window_once() {
    let (mut net, socket) = Script::accepted(syn().with(Flags::ECE | Flags::CWR));
    net.write_next(&socket, 30 * MSS);
    assert!(net.receive_all().iter().all(|seg| seg.ecn == Ecn::Capable0));
    net.send(ack(1, 2001).with(Flags::ECE));
    assert_eq!(net.congestion_window(&socket), 7 * MSS);
    net.send(ack(1, 8001).with(Flags::ECE));
    net.expect(ack(10_001, 1).data(MSS).with(Flags::CWR));
    net.send(ack(1, 10_001).with(Flags::ECE));
    assert!(net.congestion_window(&socket) >= 7 * MSS);
}
