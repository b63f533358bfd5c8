//! A link that goes down and comes back, shrinks, or goes for good.

use tasio_queues::SocketOption;

use super::*;

/// Leaves a byte unanswered until the next timeout is most of a minute away.
fn suffer_outage(net: &mut Script, socket: &Socket) {
    net.answers_arp = false;
    net.write_next(socket, 1);
    net.wait(seconds(55));
    net.answer_requests();
    net.sent.clear();
    net.asked_for.clear();
}

#[test]
fn the_link_s_return_announces_resolves_and_retransmits_at_once() {
    let (mut net, socket) = Script::accepted(syn());
    suffer_outage(&mut net, &socket);
    net.paths.handle_link_up();
    net.expect(ack(1, 1).data(1));
    assert_eq!(net.asked_for, [(ip("10.0.0.1"), true), (ip("10.0.0.2"), true)]);
    assert!(net.expect_later(ack(1, 1).data(1)) < seconds(1), "the timeout starts afresh");
}

#[test]
fn a_neighbour_s_return_ends_the_backoff() {
    let (mut net, socket) = Script::accepted(syn());
    suffer_outage(&mut net, &socket);
    net.answers_arp = true;
    assert!(net.expect_later(ack(1, 1).data(1)) <= seconds(1));
}

#[test]
fn an_idle_connection_speaks_so_that_a_restarted_peer_can_reset_it() {
    let (mut net, socket) = Script::accepted(syn());
    net.paths.handle_link_up();
    net.expect(ack(1, 1));
    net.send(rst(1));
    assert_eq!(socket.error(), Some(Errno::CONNRESET));
}

#[test]
fn a_handshake_is_taken_up_again() {
    let mut net = Script::new();
    net.start_connecting();
    net.wait(seconds(20));
    net.receive_all();
    net.paths.handle_link_up();
    net.expect(syn());
}

#[test]
fn a_flapping_link_does_not_keep_a_dead_peer_s_connection() {
    for (user_timeout, minutes) in [(0, 32), (90_000, 2)] {
        let (mut net, socket) = Script::accepted(syn());
        net.set(&socket, SocketOption::UserTimeout, user_timeout);
        net.write_next(&socket, 1);
        for _ in 0..minutes * 6 {
            net.wait(seconds(10));
            net.paths.handle_link_up();
        }
        assert_eq!(socket.error(), Some(Errno::TIMEDOUT));
    }
}

#[test]
fn a_smaller_mtu_reaches_open_connections_and_new_ones() {
    let (mut net, socket) = Script::accepted(syn());
    net.paths.handle_mtu(840);
    net.wait(millis(10));
    net.write_next(&socket, MSS);
    net.expect(ack(1, 1).data(800));
    net.expect(ack(801, 1).data(200));
    net.connect(ALICE, THERE).unwrap();
    assert_eq!(net.receive().options.mss, Some(800));
}

#[test]
fn a_later_try_at_longer_segments_keeps_to_the_interface() {
    let (mut net, socket) = Script::accepted(syn());
    net.paths.handle_mtu(840);
    for _ in 0..4 {
        net.wait(seconds(400));
        net.answer_requests();
        station_of(&mut net, &socket);
    }
    net.write_next(&socket, MSS);
    net.expect(ack(5, 1).data(800));
}

#[test]
fn the_loss_of_the_device_ends_its_connections_and_no_others() {
    let mut net = Script::new();
    let far = accept_from(&mut net, "10.0.0.2:5000");
    let near = net.connect(BOB, HERE).unwrap();
    net.paths.handle_device_loss();
    assert_eq!((far.error(), near.error()), (Some(Errno::NETDOWN), None));
    assert_eq!(net.connect(ALICE, THERE).err(), Some(Refusal::NoRoute));
}
