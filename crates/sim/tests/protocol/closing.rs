//! Every order of closing, TIME-WAIT, and resets.

use rustix::io::Errno;
use tasio_queues::control::Refusal;
use tasio_queues::{Change, SocketOption};
use tasio_wire::Flags;

use crate::harness::*;

const ESTABLISHED: u8 = 1;
const FIN_WAIT_1: u8 = 4;
const FIN_WAIT_2: u8 = 5;
const CLOSE_WAIT: u8 = 8;
const LAST_ACK: u8 = 9;
const CLOSING: u8 = 11;

fn in_time_wait(opening: Seg) -> Script {
    let (mut net, socket) = Script::accepted(opening);
    net.close(&socket);
    net.expect(fin(1, 1));
    net.send(fin(1, 2));
    net.expect(ack(2, 2));
    net
}

#[test]
fn closing_first_still_receives_and_ends_in_time_wait() {
    let (mut net, socket) = Script::accepted(syn());
    net.write_next(&socket, 5);
    net.shut_down(&socket);
    net.expect(fin(1, 1).data(5));
    assert_eq!(net.state(&socket), FIN_WAIT_1);
    net.send(ack(1, 7));
    net.wait(seconds(600));
    assert_eq!(net.state(&socket), FIN_WAIT_2);
    net.send(fin(1, 7).data(9));
    net.expect(ack(7, 11));
    net.expect_nothing();
    net.wait(seconds(59));
    assert_eq!(net.control_blocks(), 1);
    net.wait(seconds(1));
    assert_eq!(net.control_blocks(), 0);
    assert_eq!((net.read(&socket), socket.is_at_end(), socket.error()), (pattern(0, 9), true, None));
}

#[test]
fn closing_second_still_sends_and_does_not_wait() {
    let (mut net, socket) = Script::accepted(syn());
    socket.watch();
    net.send(fin(1, 1));
    net.expect(ack(1, 2));
    assert_eq!((net.state(&socket), net.take_marks()), (CLOSE_WAIT, vec![Change::all()]));
    net.write_next(&socket, 5);
    net.expect(ack(1, 2).data(5));
    net.shut_down(&socket);
    net.expect(fin(6, 2));
    assert_eq!(net.state(&socket), LAST_ACK);
    net.send(ack(2, 7));
    assert_eq!(net.control_blocks(), 0);
}

#[test]
fn fins_that_cross_both_end_in_time_wait() {
    let (mut net, socket) = Script::accepted(syn());
    net.shut_down(&socket);
    net.expect(fin(1, 1));
    net.send(fin(1, 1));
    net.expect(ack(2, 2));
    assert_eq!(net.state(&socket), CLOSING);
    net.send(ack(2, 2));
    assert_eq!((net.paths.inventory().flows, net.control_blocks()), (0, 1));
}

#[test]
fn a_lost_fin_is_sent_again() {
    let (mut net, socket) = Script::accepted(syn());
    net.close(&socket);
    net.expect(fin(1, 1));
    assert_eq!(net.expect_later(fin(1, 1)), millis(200));
}

#[test]
fn a_fin_ahead_of_a_gap_waits_for_it() {
    let (mut net, socket) = Script::accepted(syn());
    net.send(fin(11, 1));
    net.expect(ack(1, 1));
    assert_eq!(net.state(&socket), ESTABLISHED);
    net.send(ack(1, 1).data(10));
    net.expect(ack(1, 12));
    assert_eq!((net.read(&socket), socket.is_at_end()), (pattern(0, 10), true));
}

#[test]
fn a_fin_that_a_shut_window_refuses_is_not_congestion_or_a_dead_peer() {
    let (mut net, socket) = Script::accepted(syn());
    net.send(ack(1, 1).window(0));
    net.shut_down(&socket);
    for _ in 0..30 {
        net.wait(seconds(120));
        net.send(ack(1, 1).window(0));
    }
    assert_eq!((net.state(&socket), net.paths.counters().timeouts), (FIN_WAIT_1, 0));
}

#[test]
fn a_closed_socket_waits_a_minute_for_the_peers_fin() {
    let (mut net, socket) = Script::accepted(syn());
    net.close(&socket);
    net.expect(fin(1, 1));
    net.send(ack(1, 2));
    net.wait(seconds(60));
    assert_eq!(net.control_blocks(), 0);
}

#[test]
fn time_wait_answers_and_counts_a_repeated_fin() {
    let mut net = in_time_wait(syn());
    net.send(fin(1, 2));
    net.expect(ack(2, 2));
    assert_eq!(net.dropped("duplicate"), 1);
}

#[test]
fn time_wait_gives_way_to_a_newer_syn_only() {
    let mut net = in_time_wait(syn().stamped(10));
    net.send(Seg { seq: 500, ..syn().stamped(9) });
    net.expect(ack(2, 2));
    net.send(syn().stamped(11));
    net.expect(syn_ack());
}

#[test]
fn a_program_may_reuse_a_name_in_time_wait_after_a_second() {
    let mut net = in_time_wait(syn().stamped(10));
    assert_eq!(net.connect_from(BOB, Some(HERE), THERE).err(), Some(Refusal::Exhausted));
    net.wait(seconds(1));
    assert!(net.connect_from(BOB, Some(HERE), THERE).is_ok());
}

#[test]
fn closing_with_unread_data_sends_what_was_written_and_then_resets() {
    let (mut net, socket) = Script::accepted(syn());
    net.send(ack(1, 1).data(3));
    net.write_next(&socket, 5);
    net.close(&socket);
    net.expect(ack(1, 4).data(5));
    net.expect_later(ack(6, 4).with(Flags::RST));
}

#[test]
fn lingering_for_no_time_resets() {
    let (mut net, socket) = Script::accepted(syn());
    net.set(&socket, SocketOption::Linger, 0);
    net.close(&socket);
    net.expect_later(ack(1, 1).with(Flags::RST));
}

#[test]
fn data_for_a_closed_socket_is_reset() {
    let (mut net, socket) = Script::accepted(syn());
    net.close(&socket);
    net.expect(fin(1, 1));
    net.send(ack(1, 2).data(3));
    net.expect(ack(2, 1).with(Flags::RST));
}

#[test]
fn only_an_exact_reset_is_believed() {
    let (mut net, socket) = Script::accepted(syn());
    net.send(rst(100_000));
    net.expect_nothing();
    net.send(rst(2));
    net.expect(ack(1, 1));
    assert_eq!(socket.error(), None);
    net.send_burst(&[ack(1, 1).data(4), rst(5)]);
    net.expect_nothing();
    assert_eq!((socket.error(), net.read(&socket)), (Some(Errno::CONNRESET), pattern(0, 4)));
}

#[test]
fn a_reset_after_a_fin_is_a_broken_pipe() {
    let (mut net, socket) = Script::accepted(syn());
    net.send_burst(&[fin(1, 1), rst(2)]);
    assert_eq!(socket.error(), Some(Errno::PIPE));
}

#[test]
fn a_syn_or_an_impossible_ack_is_challenged() {
    let (mut net, socket) = Script::accepted(syn());
    for forged in [Seg { seq: 50, ..syn() }, ack(1, 2).data(5), ack(1, 1 << 31).data(5)] {
        net.send(forged);
        net.expect(ack(1, 1));
    }
    assert_eq!((net.state(&socket), net.read(&socket)), (ESTABLISHED, vec![]));
}

#[test]
fn a_stranger_is_reset_unless_it_is_a_reset() {
    let mut net = Script::new();
    net.send(ack(5, 9).data(3));
    net.expect(rst(9));
    net.send(rst(5));
    net.expect_nothing();
}

#[test]
fn a_stopping_service_resets_its_peers() {
    let (mut net, socket) = Script::accepted(syn());
    net.paths.reset_all();
    net.expect(ack(1, 1).with(Flags::RST));
    assert_eq!(socket.error(), Some(Errno::CONNRESET));
}
