//! Peers that send more than they should: SYN cookies, the caps on tables, and the limits on answers.

use std::ops::Range;

use tasio_queues::SocketOption;
use tasio_sim::FakeHost;
use tasio_slowpath::{Capacity, Config, Resource};
use tasio_wire::{Flags, Packet, Seq, Timestamps, parse};

use crate::harness::*;

/// A service that has only so much of one resource, and trusts its clients with all of it.
fn short_of(resource: Resource, amount: u64) -> Script {
    let config = Node::config(HERE.ip(), HERE_MAC);
    let capacity: Capacity = config.capacity.with(resource, amount);
    Script::against(Node::new(Config { capacity, owner: tasio_sim::USER, ..config }, FakeHost::default()))
}

/// Sends a segment from each of these ports, and says how many answers came.
fn flood(net: &mut Script, ports: Range<u16>, seg: Seg) -> usize {
    let (own, mut answers) = (net.tuple, 0);
    for port in ports {
        net.tuple.local.port = port;
        net.send(seg);
        net.flush();
        answers += net.sent.drain(..).filter(|frame| matches!(parse(frame), Ok(Packet::Tcp(_)))).count();
    }
    net.tuple = own;
    answers
}

/// A listener that answers every SYN with a cookie, and its answer to this one.
fn with_cookie(syn: Seg) -> (Script, Listener, Seg) {
    let mut net = short_of(Resource::Handshakes, 0);
    let listener = net.listen(8);
    net.send(syn);
    let answer = net.receive();
    assert_eq!(net.control_blocks(), 0);
    (net, listener, answer)
}

fn echoing(mut seg: Seg, answer: Seg) -> Seg {
    seg.options.timestamps = answer.options.timestamps.map(|ours| Timestamps { value: 8, echo: ours.value });
    seg
}

#[test]
fn a_flood_of_syns_leaves_memory_bounded_and_old_and_new_connections_working() {
    let mut net = Script::new();
    let listener = net.listen(8);
    net.handshake(syn());
    let old = net.accept(&listener).unwrap();
    net.expect_nothing();
    assert_eq!(flood(&mut net, 10_000..30_000, syn()), 20_000);
    let held = net.paths.inventory();
    assert!((held.control_blocks, held.sockets) == (1025, 1) && held.timers < 1030, "{held:?}");

    net.send(ack(1, 1).data(10));
    assert_eq!(net.read(&old), pattern(0, 10));
    net.expect_later(ack(1, 11));
    net.tuple.local.port += 1;
    net.handshake(syn());
    net.send(ack(1, 1).data(20));
    let new = net.accept(&listener).unwrap();
    assert_eq!(net.read(&new), pattern(0, 20));
    net.write_next(&new, 5);
    net.expect(ack(1, 21).data(5));
    assert_eq!(net.paths.counters().cookies_accepted, 1);
}

#[test]
fn listeners_together_remember_only_so_many_handshakes() {
    let mut net = short_of(Resource::Handshakes, 100);
    for port in 80..84 {
        net.listen_at(ALICE, (HERE.ip(), port).into(), 8);
        net.tuple.remote.port = port;
        assert_eq!(flood(&mut net, 10_000..10_060, syn()), 60);
    }
    assert_eq!((net.control_blocks(), net.paths.counters().cookies_sent), (100, 140));
}

#[test]
fn a_cookie_brings_back_the_options_and_the_clock_goes_on_from_it() {
    let mut rich = syn().stamped(7).permitting_sack().with(Flags::ECE | Flags::CWR);
    (rich.options.mss, rich.options.window_scale) = (Some(1400), Some(4));
    let (mut net, listener, answer) = with_cookie(rich);
    assert!(answer.flags.contains(Flags::ECE) && answer.options.sack_permitted);
    net.send(echoing(ack(1, 1).window(100), answer));
    let socket = net.accept(&listener).unwrap();
    assert_eq!(net.paths.info(socket.client, socket.handle).unwrap().unwrap().mss, 1380 - 12);

    net.write_next(&socket, 1000);
    let data = net.expect(ack(1, 1).data(1000));
    let [before, after] = [answer, data].map(|seg| seg.options.timestamps.unwrap().value);
    assert!(after.wrapping_sub(before) < 64);
    assert_eq!((data.ecn, u32::from(data.window) << 7), (tasio_wire::Ecn::Capable0, 128 << 10));
    net.send(echoing(ack(11, 1).window(100).data(10), answer));
    assert_eq!(net.receive().options.sack.iter().count(), 1);
}

#[test]
fn without_timestamps_a_cookie_promises_only_the_mss() {
    let mut plain = syn().permitting_sack();
    plain.options.window_scale = Some(4);
    let (mut net, listener, answer) = with_cookie(plain);
    assert_eq!((answer.options.window_scale, answer.options.sack_permitted), (None, false));
    net.send(ack(1, 1));
    let socket = net.accept(&listener).unwrap();
    net.write_next(&socket, 600);
    assert_eq!(net.expect(ack(1, 1).data(536)).window, u16::MAX);
}

#[test]
fn a_cookie_never_skips_a_lost_first_segment() {
    let (mut net, listener, _) = with_cookie(syn());
    for lost in (1..20).chain([1000, 65_535]) {
        net.send(ack(1 + lost, 1).data(10));
        net.expect_nothing();
    }
    assert!(listener.accept_queue.peek().is_none());
    net.send(ack(1, 1).data(13));
    let socket = net.accept(&listener).unwrap();
    assert_eq!(net.read(&socket), pattern(0, 13));
}

#[test]
fn a_cookie_is_good_only_for_its_own_connection_and_options() {
    let (mut net, listener, answer) = with_cookie(syn().stamped(7));
    let mut with_sack = echoing(ack(1, 1), answer);
    with_sack.options.timestamps.as_mut().unwrap().echo ^= 1 << 4;
    for forged in [echoing(ack(1, 2), answer), ack(1, 1), with_sack] {
        net.send(forged);
        net.expect(rst(forged.ack));
    }
    assert_eq!(flood(&mut net, 1..100, echoing(ack(1, 1), answer)), 99);
    assert!(listener.accept_queue.peek().is_none());
}

#[test]
fn a_cookie_lasts_for_one_to_two_minutes_even_in_a_longer_flood() {
    for (wait, accepted) in [(127, true), (128, false)] {
        let (mut net, listener, _) = with_cookie(syn());
        net.wait(seconds(wait));
        flood(&mut net, 1..2, syn());
        net.send(ack(1, 1));
        assert_eq!(listener.accept_queue.peek().is_some(), accepted);
    }
}

#[test]
fn a_listener_that_has_sent_no_cookie_accepts_none() {
    let cookie: Seq = with_cookie(syn()).0.service_initial;
    let mut net = Script::new();
    net.listen(8);
    net.service_initial = cookie;
    net.send(ack(1, 1));
    net.expect(rst(1));
}

#[test]
fn a_cookies_connection_is_not_deferred() {
    let (mut net, listener, _) = with_cookie(syn());
    listener.accept_queue.options.set(SocketOption::DeferAccept, Some(30));
    net.send(ack(1, 1));
    assert!(net.accept(&listener).is_some());
}

#[test]
fn connections_that_nobody_accepts_are_capped_across_listeners() {
    let mut net = short_of(Resource::Unaccepted, 1);
    let [first, _] = [80, 81].map(|port| net.listen_at(ALICE, (HERE.ip(), port).into(), 8));
    net.handshake(syn());
    net.tuple.remote.port = 81;
    net.send(syn());
    net.expect_nothing();
    net.accept(&first).unwrap();
    net.handshake(syn());
}

#[test]
fn an_orphan_beyond_the_cap_is_reset() {
    let mut net = short_of(Resource::Orphans, 1);
    let listener = net.listen(8);
    for ending in [fin(1, 1), ack(1, 1).with(Flags::RST)] {
        net.tuple.local.port += 1;
        net.handshake(syn());
        let socket = net.accept(&listener).unwrap();
        net.close(&socket);
        net.expect(ending);
    }
}

#[test]
fn a_connection_beyond_the_cap_skips_time_wait() {
    let mut net = short_of(Resource::TimeWait, 2);
    let listener = net.listen(8);
    for _ in 0..5 {
        net.tuple.local.port += 1;
        net.handshake(syn());
        let socket = net.accept(&listener).unwrap();
        net.close(&socket);
        net.expect(fin(1, 1));
        net.send(fin(1, 2));
        net.expect(ack(2, 2));
    }
    net.wait(millis(1));
    assert_eq!(net.control_blocks(), 2);
}

#[test]
fn challenges_on_one_connection_take_nothing_from_anothers() {
    let mut net = Script::new();
    net.listen(8);
    let mut challenges = |port| {
        net.tuple.local.port = port;
        net.handshake(syn());
        (0..50).map(|_| flood(&mut net, port..port + 1, rst(100))).sum::<usize>()
    };
    assert_eq!([challenges(1), challenges(2)], [1, 1]);
    net.wait(seconds(1));
    assert_eq!(flood(&mut net, 1..3, rst(100)), 2);
}

#[test]
fn each_handshake_has_its_own_allowance_of_answers() {
    let mut net = Script::new();
    net.listen(8);
    assert_eq!(flood(&mut net, 1..3, syn()), 2);
    let mut answers = |port, seg| (0..50).map(|_| flood(&mut net, port..port + 1, seg)).sum::<usize>();
    assert_eq!([answers(1, syn()), answers(2, ack(1, 99))], [10, 10]);
}

#[test]
fn resets_for_strangers_are_limited_to_a_number_that_keeps_changing() {
    let mut net = Script::new();
    let counts = [(); 4].map(|()| {
        net.wait(millis(10));
        flood(&mut net, 1..2000, ack(1, 1))
    });
    assert!(counts.iter().all(|count| (500..1500).contains(count)), "{counts:?}");
    assert!(counts.windows(2).all(|pair| pair[0] != pair[1]), "{counts:?}");
}
