//! Losses that are mended before the retransmission timer runs out.

mod window;

use std::time::Duration;

use tasio_queues::Congestion;
use tasio_sim::Traffic;

use crate::harness::*;

const RTT: Duration = millis(8);

/// A connection with a round trip of [`RTT`], which sent this many full segments that long ago.
fn after_sending(opening: Seg, segments: u32) -> (Script, Socket) {
    let mut net = Script::new();
    let listener = net.listen(8);
    net.send(opening);
    net.receive();
    net.wait(RTT);
    net.send(Seg {
        options: tasio_wire::TcpOptions { timestamps: opening.options.timestamps, ..Default::default() },
        ..ack(1, 1)
    });
    let socket = net.accept(&listener).unwrap();
    net.write_next(&socket, segments * MSS);
    assert!(net.receive_all().len() >= segments as usize);
    net.wait(RTT);
    (net, socket)
}

fn with_sack(segments: u32) -> (Script, Socket) {
    after_sending(syn().permitting_sack(), segments)
}

#[test]
fn three_duplicates_resend_the_oldest_and_a_partial_ack_the_next_hole() {
    let (mut net, socket) = after_sending(syn(), 10);
    net.send_burst(&[ack(1, 1); 2]);
    net.expect_nothing();
    net.send(ack(1, 1));
    net.expect(ack(1, 1).data(MSS));
    assert_eq!(net.congestion_window(&socket), 7 * MSS);
    net.send(ack(1, 4001));
    net.expect(ack(4001, 1).data(MSS));
    net.send(ack(1, 10_001));
    net.wait(seconds(5));
    net.expect_nothing();
}

#[test]
fn window_updates_and_data_are_not_duplicates() {
    let (mut net, _) = after_sending(syn(), 10);
    net.send_burst(&[60_000, 61_000, 62_000, u16::MAX].map(|window| ack(1, 1).window(window)));
    net.send_burst(&[1, 2, 3].map(|seq| ack(seq, 1).data(1)));
    net.expect_nothing();
}

#[test]
fn the_answers_to_needless_retransmissions_are_not_a_loss() {
    let (mut net, _) = with_sack(10);
    net.send_burst(&[ack(1, 2001).sack(1..1001); 4]);
    net.send_burst(&[ack(1, 2001); 4]);
    net.expect_nothing();
}

#[test]
fn sack_blocks_mend_several_holes_in_one_round_trip() {
    let (mut net, _) = with_sack(10);
    net.send(ack(1, 1).sack(7001..10_001).sack(4001..6001).sack(1001..3001));
    for hole in [1, 3001, 6001] {
        net.expect(ack(hole, 1).data(MSS));
    }
    net.send(ack(1, 3001).sack(7001..10_001).sack(4001..6001));
    net.expect_nothing();
}

#[test]
fn a_lost_retransmission_is_shown_by_later_data_and_cuts_the_window_again() {
    let (mut net, socket) = with_sack(10);
    net.write_next(&socket, MSS);
    net.send(ack(1, 1).sack(1001..10_001));
    net.expect(ack(1, 1).data(MSS));
    net.expect(ack(10_001, 1).data(MSS));
    net.send(ack(1, 1).sack(1001..11_001));
    net.expect(ack(1, 1).data(MSS));
    assert_eq!(net.congestion_window(&socket), 4900);
}

#[test]
fn a_lost_retransmission_is_shown_by_a_later_one() {
    let (mut net, _) = with_sack(10);
    net.send(ack(1, 1).sack(2001..10_001));
    assert_eq!(net.receive_all().len(), 2);
    net.wait(RTT);
    net.send(ack(1, 1).sack(1001..10_001));
    net.expect(ack(1, 1).data(MSS));
}

#[test]
fn a_retransmission_that_arrives_shows_a_lost_tail() {
    let (mut net, _) = with_sack(6);
    net.send(ack(1, 1).sack(1001..4001));
    net.expect(ack(1, 1).data(MSS));
    net.wait(RTT);
    net.send(ack(1, 4001));
    net.expect(ack(4001, 1).data(MSS));
    net.expect(ack(5001, 1).data(MSS));
}

#[test]
fn a_lost_tail_is_found_by_a_probe() {
    let (mut net, _) = with_sack(3);
    assert_eq!(net.expect_later(ack(2001, 1).data(MSS)), RTT + millis(3));
    net.send(ack(1, 1).sack(2001..3001));
    assert_eq!(net.expect_later(ack(1, 1).data(MSS)), RTT / 4);
    net.expect(ack(1001, 1).data(MSS));
}

#[test]
fn a_lone_segment_is_probed_from_a_loss_until_a_probe_is_needless() {
    let (mut net, socket) = with_sack(1);
    assert!(net.expect_later(ack(1, 1).data(MSS)) > millis(150));
    net.send(ack(1, 1001));
    net.wait(seconds(1));
    net.write_next(&socket, 10);
    net.receive();
    assert_eq!(net.expect_later(ack(1001, 1).data(10)), 2 * RTT + millis(3));
    net.send(ack(1, 1011).sack(1001..1011));
    net.wait(seconds(1));
    net.write_next(&socket, 10);
    net.receive();
    assert!(net.expect_later(ack(1011, 1).data(10)) > millis(150));
}

#[test]
fn a_probe_is_new_data_if_there_is_any() {
    let (mut net, socket) = with_sack(10);
    net.write_next(&socket, 5 * MSS);
    net.expect_later(ack(10_001, 1).data(MSS));
    net.expect_nothing();
}

#[test]
fn a_probe_cuts_the_window_only_if_it_mended_a_loss() {
    for (answer, window) in [(ack(1, 3001).sack(2001..3001), 10 * MSS), (ack(1, 3001), 7 * MSS)] {
        let (mut net, socket) = with_sack(3);
        net.expect_later(ack(2001, 1).data(MSS));
        net.send(answer);
        net.write_next(&socket, MSS);
        net.receive();
        net.send(ack(1, 4001));
        assert_eq!(net.congestion_window(&socket), window);
    }
}

#[test]
fn a_hole_with_little_beyond_it_waits_a_quarter_of_a_round_trip() {
    let (mut net, _) = with_sack(2);
    net.send(ack(1, 1).sack(1001..2001));
    assert_eq!(net.expect_later(ack(1, 1).data(MSS)), RTT / 4);
}

#[test]
fn once_a_path_has_reordered_only_time_shows_a_loss() {
    let (mut net, socket) = with_sack(10);
    net.send(ack(1, 1).sack(1001..2001));
    net.send(ack(1, 2001));
    net.send(ack(1, 2001).sack(3001..10_001));
    assert_eq!(net.congestion_window(&socket), 10 * MSS);
    assert_eq!(net.expect_later(ack(2001, 1).data(MSS)), RTT / 4);
}

#[test]
fn a_reported_duplicate_undoes_the_cut_and_lengthens_the_wait() {
    let (mut net, socket) = with_sack(10);
    net.send(ack(1, 1).sack(1001..5001));
    net.expect(ack(1, 1).data(MSS));
    net.send(ack(1, 10_001));
    assert_eq!(net.congestion_window(&socket), 7 * MSS);
    net.send(ack(1, 10_001).sack(1..1001));
    assert_eq!(net.congestion_window(&socket), 10 * MSS);
    net.write_next(&socket, 5 * MSS);
    net.receive_all();
    net.wait(RTT);
    net.send(ack(1, 10_001).sack(11_001..15_001));
    assert_eq!(net.expect_later(ack(10_001, 1).data(MSS)), RTT / 2);
}

#[test]
fn an_echo_of_the_first_sending_undoes_a_timeout() {
    let (mut net, socket) = after_sending(syn().stamped(1), 0);
    net.write_next(&socket, 5000);
    let first = net.receive_all()[0];
    let before = net.congestion_window(&socket);
    net.expect_later(first);
    assert_eq!(net.congestion_window(&socket), first.len);
    let mut answer = ack(1, 1 + first.len).stamped(2);
    answer.options.timestamps.as_mut().unwrap().echo = first.options.timestamps.unwrap().value;
    net.send(answer);
    net.expect_nothing();
    assert_eq!(net.congestion_window(&socket), before + first.len);
}

#[test]
fn a_timeout_does_not_resend_what_the_peer_reports_again() {
    let (mut net, _) = with_sack(5);
    net.wait(millis(300));
    net.receive_all();
    net.send(ack(1, 1001).sack(2001..4001));
    net.expect(ack(1001, 1).data(MSS));
    net.expect(ack(4001, 1).data(MSS));
}

#[test]
fn a_peer_that_discards_what_it_reported_is_sent_it_again() {
    let (mut net, _) = with_sack(4);
    net.send(ack(1, 1).sack(1001..4001));
    net.expect(ack(1, 1).data(MSS));
    net.send(ack(1, 1001));
    assert!(net.expect_later(ack(1001, 1).data(MSS)) < 3 * RTT);
}

#[test]
fn a_duplicate_is_reported_once_and_ahead_of_its_range() {
    let (mut net, _) = Script::accepted(syn().permitting_sack());
    let blocks = |net: &mut Script| {
        net.receive().options.sack.iter().map(|block| (block.start.0, block.end.0)).collect::<Vec<_>>()
    };
    net.send_burst(&[ack(1, 1).data(10); 2]);
    assert_eq!(blocks(&mut net), [(1, 11)]);
    net.send(ack(21, 1).data(20));
    assert_eq!(blocks(&mut net), [(21, 41)]);
    net.send(ack(31, 1).data(10));
    assert_eq!(blocks(&mut net), [(31, 41), (21, 41)]);
}

#[test]
fn every_range_of_a_burst_is_reported() {
    let (mut net, _) = Script::accepted(syn().permitting_sack());
    net.send_burst(&(1..=20).map(|n| ack(n * 10, 1).data(5)).collect::<Vec<_>>());
    let starts = net
        .receive_all()
        .iter()
        .flat_map(|seg| seg.options.sack.to_vec())
        .map(|block| block.start.0)
        .collect();
    assert_eq!((1..=20).map(|n| n * 10).collect::<std::collections::BTreeSet<_>>(), starts);
}

/// Sends 4 MiB, and gives the time, the retransmissions and the timeouts that it took.
fn bulk(cable: Cable, congestion: Congestion) -> (Duration, u64, u64) {
    let mut traffic = Traffic::new(1, cable, 1, |config| config.congestion = congestion);
    traffic.start(4 << 20);
    traffic.run(seconds(100));
    let paths = &traffic.network.nodes[1].paths;
    (
        traffic.transfers[0].took.unwrap_or_else(|| panic!("{congestion:?} is stuck")),
        paths.fast_counters().retransmissions,
        paths.counters().timeouts,
    )
}

#[test]
fn a_bulk_transfer_under_loss_seldom_waits_for_a_timeout() {
    for congestion in Congestion::ALL {
        let (_, retransmissions, timeouts) = bulk(Cable { lost: 3.0, ..Cable::default() }, congestion);
        assert!(
            (50..150).contains(&retransmissions) && timeouts <= 1,
            "{congestion:?}: {retransmissions}, {timeouts}"
        );
    }
}

#[test]
fn reordering_costs_little() {
    let path = Cable { rate: Some(100e6), delay: millis(5), ..Cable::default() };
    let (in_order, ..) = bulk(path, Congestion::default());
    let (reordered, retransmissions, _) =
        bulk(Cable { late: 20.0, lateness: millis(4), ..path }, Congestion::default());
    assert!(reordered < in_order.mul_f64(1.25) && retransmissions < 30, "{reordered:?}, {retransmissions}");
}

#[test]
fn a_path_that_silently_drops_large_packets_is_sent_smaller_ones() {
    for mtu in [1400, 600] {
        let (took, ..) = bulk(Cable { mtu, ..Cable::default() }, Congestion::default());
        assert!(took < seconds(10), "{took:?}");
    }
}

#[test]
fn what_a_loss_leaves_behind_does_no_harm_half_the_sequence_space_later() {
    let path = Cable { mtu: 65_000, ..Cable::default() };
    let mut traffic = Traffic::new(1, path, 1, |config| config.mtu = 65_000);
    traffic.start(usize::MAX);
    for quiet in [0, 1 << 31] {
        let until = traffic.transfers[0].read + quiet;
        while traffic.transfers[0].read < until {
            traffic.run(millis(1));
        }
        traffic.network.cable = Cable { lost: 3.0, late: 3.0, lateness: path.delay, ..path };
        traffic.run(millis(50));
        traffic.network.cable = path;
        let before = traffic.transfers[0].read;
        traffic.run(millis(20));
        assert!(before > until && traffic.transfers[0].read > before + (1 << 20));
    }
}
