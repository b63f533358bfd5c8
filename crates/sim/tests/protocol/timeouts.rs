//! Peers that fall silent.

use rustix::io::Errno;
use tasio_queues::SocketOption;
use tasio_wire::Flags;

use crate::harness::*;

#[test]
fn retransmissions_back_off_and_give_up_after_about_fifteen_minutes() {
    let (mut net, socket) = Script::accepted(syn());
    net.write_next(&socket, 5);
    net.expect(ack(1, 1).data(5));
    let waits = [(); 15].map(|()| net.expect_later(ack(1, 1).data(5)));
    assert_eq!(waits[..4], [200, 400, 800, 1600].map(millis));
    assert_eq!(net.expect_later(ack(6, 1).with(Flags::RST)), seconds(120));
    assert_eq!((socket.error(), net.now.millis() / 60_000), (Some(Errno::TIMEDOUT), 15));
}

#[test]
fn a_timeout_resends_one_segment_and_skips_what_the_peer_turns_out_to_have() {
    let (mut net, socket) = Script::accepted(syn());
    net.write_next(&socket, 5 * MSS);
    net.receive_all();
    net.expect_later(ack(1, 1).data(MSS));
    net.expect_nothing();
    net.send(ack(1, 4001));
    net.expect(ack(4001, 1).data(MSS));
}

#[test]
fn each_acknowledgment_restarts_the_timer() {
    let (mut net, socket) = Script::accepted(syn());
    net.write_next(&socket, 2 * MSS);
    net.receive_all();
    net.wait(millis(150));
    net.send(ack(1, 1001));
    assert!(net.expect_later(ack(1001, 1).data(MSS)) >= millis(200));
}

#[test]
fn the_timeout_grows_to_fit_a_path_that_has_slowed() {
    let (mut net, socket) = Script::accepted(syn());
    let copies = [1, 2, 3, 4].map(|round| {
        net.write_next(&socket, 1);
        net.wait(millis(500));
        net.send(ack(1, 1 + round));
        net.receive_all().len()
    });
    assert_eq!(copies, [2, 2, 1, 1]);
}

#[test]
fn an_idle_connection_has_no_timer() {
    let (mut net, socket) = Script::accepted(syn().permitting_sack());
    let before = net.paths.inventory().timers;
    net.write_next(&socket, 2 * MSS);
    net.receive_all();
    net.send(ack(1, 2001));
    net.wait(seconds(1));
    assert_eq!(net.paths.inventory().timers, before);
}

#[test]
fn a_shut_window_is_probed_for_as_long_as_the_peer_answers() {
    let (mut net, socket) = Script::accepted(syn());
    net.send(ack(1, 1).window(0));
    net.write_next(&socket, 5);
    for _ in 0..40 {
        net.expect_later(ack(0, 1));
        net.send(ack(1, 1).window(0));
    }
    assert_eq!(socket.error(), None);
    net.wait(seconds(2000));
    assert_eq!(socket.error(), Some(Errno::TIMEDOUT));
}

#[test]
fn data_lost_as_a_window_opens_does_not_wait_for_the_backed_off_timer() {
    let (mut net, socket) = Script::accepted(syn());
    net.send(ack(1, 1).window(0));
    net.write_next(&socket, 5);
    for _ in 0..8 {
        net.expect_later(ack(0, 1));
    }
    net.send(ack(1, 1));
    net.expect(ack(1, 1).data(5));
    assert_eq!(net.expect_later(ack(1, 1).data(5)), millis(200));
}

#[test]
fn keepalives_go_while_the_peer_is_silent_and_then_give_up() {
    let (mut net, socket) = Script::accepted(syn());
    for (setting, value) in [
        (SocketOption::KeepIdle, 10),
        (SocketOption::KeepInterval, 2),
        (SocketOption::KeepCount, 3),
        (SocketOption::KeepAlive, 1),
    ] {
        net.set(&socket, setting, value);
    }
    assert_eq!(net.expect_later(ack(0, 1)), seconds(10));
    net.send(ack(1, 1));
    assert_eq!([(); 3].map(|()| net.expect_later(ack(0, 1))), [10, 2, 2].map(seconds));
    assert_eq!(net.expect_later(ack(1, 1).with(Flags::RST)), seconds(2));
    assert_eq!(socket.error(), Some(Errno::TIMEDOUT));
}

#[test]
fn a_peers_keepalives_are_answered_but_not_in_a_flood() {
    let (mut net, _) = Script::accepted(syn());
    net.send(ack(0, 1));
    net.expect(ack(1, 1));
    net.send(ack(0, 1));
    net.expect_nothing();
}

#[test]
fn a_user_timeout_bounds_both_silence_and_a_shut_window() {
    for window in [u16::MAX, 0] {
        let (mut net, socket) = Script::accepted(syn());
        net.set(&socket, SocketOption::UserTimeout, 1000);
        net.send(ack(1, 1).window(window));
        net.write_next(&socket, 5);
        net.wait(millis(999));
        assert_eq!(socket.error(), None);
        net.wait(millis(1));
        assert_eq!(socket.error(), Some(Errno::TIMEDOUT));
    }
}
