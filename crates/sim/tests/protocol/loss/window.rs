//! What losses, probes and timeouts do to the window over many round trips.

use std::time::Duration;

use tasio_queues::{Congestion, SocketOption};
use tasio_wire::Flags;

use super::{RTT, with_sack};
use crate::harness::*;

fn opened(rtt: Duration, opening: Seg) -> (Script, Socket) {
    let mut net = Script::new();
    let listener = net.listen(8);
    net.send(opening);
    net.receive();
    net.wait(rtt);
    net.send(ack(1, 1));
    let socket = net.accept(&listener).unwrap();
    (net, socket)
}

/// Sends `rounds` whole windows without loss, and gives the next number.
fn send_cleanly(
    net: &mut Script,
    socket: &Socket,
    rtt: Duration,
    mut next: u32,
    rounds: u32,
    segments: u32,
) -> u32 {
    for _ in 0..rounds {
        net.write_next(socket, segments * MSS);
        let end = next + segments * MSS;
        while next != end {
            next += net.receive_all().iter().map(|seg| seg.len).sum::<u32>();
            net.wait(rtt);
            net.send(ack(1, next));
        }
    }
    next
}

#[test]
fn a_needless_probe_does_not_undo_an_old_real_loss() {
    let (mut net, socket) = with_sack(10);
    net.send(ack(1, 1).sack(1001..10_001));
    net.expect(ack(1, 1).data(MSS));
    net.wait(RTT);
    net.send(ack(1, 10_001));
    let next = send_cleanly(&mut net, &socket, RTT, 10_001, 10, 100);
    net.write_next(&socket, 3 * MSS);
    net.receive_all();
    net.wait(RTT);
    net.send(ack(1, next + 2 * MSS));
    let before = net.congestion_window(&socket);
    let after = net.expect_later(ack(next + 2 * MSS, 1).data(MSS));
    net.send(ack(1, next + 3 * MSS).sack(next + 2 * MSS..next + 3 * MSS));
    assert_eq!(net.congestion_window(&socket), before, "probe after {after:?}");
}

#[test]
fn a_repair_on_a_long_path_is_given_a_round_trip() {
    let mut all = vec![];
    for (ms, tail) in [(80, true), (100, true), (150, true), (150, false), (220, false), (300, false)] {
        let rtt = millis(ms);
        let (mut net, socket) = opened(rtt, syn().permitting_sack());
        let next = send_cleanly(&mut net, &socket, rtt, 1, 30, 2);
        net.write_next(&socket, 10 * MSS);
        net.receive_all();
        net.wait(rtt);
        if tail {
            net.send(ack(1, next + 8 * MSS));
            net.expect_later(ack(next + 9 * MSS, 1).data(MSS));
        } else {
            net.send(ack(1, next).sack(next + MSS..next + 10 * MSS));
            net.expect(ack(next, 1).data(MSS));
        }
        net.wait(rtt);
        all.push((ms, tail, net.paths.counters().timeouts, net.congestion_window(&socket)));
    }
    assert!(all.iter().all(|run| run.2 == 0), "{all:?}");
}

#[test]
fn slow_start_after_a_timeout_survives_a_lost_retransmission() {
    let mut all = vec![];
    for lose in [false, true] {
        let mut opening = syn().permitting_sack();
        opening.options.window_scale = Some(7);
        let (mut net, socket) = opened(RTT, opening);
        net.set(&socket, tasio_queues::SocketOption::SendBuffer, 2 << 20);
        let first = send_cleanly(&mut net, &socket, RTT, 1, 1, 1500);
        net.write_next(&socket, 500 * MSS);
        assert_eq!(net.receive_all().len(), 500);
        while net.paths.counters().timeouts == 0 {
            net.receive_all();
            net.wait(millis(1));
        }
        let (mut held, mut rounds, mut count) = ([false; 500], 0, 0);
        while held.contains(&false) {
            let segs = net.receive_all();
            net.wait(RTT);
            rounds += 1;
            let mut acks = vec![];
            for seg in segs {
                count += 1;
                if lose && count == 4 {
                    continue;
                }
                held[((seg.seq - first) / MSS) as usize] = true;
                let at = |index: usize| first + u32::try_from(index).unwrap() * MSS;
                let hole = held.iter().position(|held| !held).unwrap_or(500);
                let mut answer = ack(1, at(hole));
                if let Some(start) = (hole..500).find(|&index| held[index]) {
                    answer =
                        answer.sack(at(start)..at((start..500).find(|&index| !held[index]).unwrap_or(500)));
                }
                acks.push(answer);
            }
            net.send_burst(&acks);
        }
        all.push((rounds, net.congestion_window(&socket)));
    }
    assert!(all[1].0 < 4 * all[0].0, "{all:?}");
}

#[test]
fn a_reported_duplicate_does_not_swallow_a_window_update() {
    let (mut net, socket) = Script::accepted(syn().permitting_sack());
    for n in 1..65 {
        net.send(ack(1 + n * MSS, 1).data(MSS));
    }
    net.send(ack(65_001, 1).data(535));
    net.receive_all();
    net.send_burst(&[ack(1, 1).data(MSS); 2]);
    let mut answers = net.receive_all();
    assert_eq!(net.read(&socket).len(), 65_535);
    net.wait(seconds(1));
    answers.extend(net.receive_all());
    assert_ne!(answers.last().unwrap().window, 0, "{answers:?}");
}

#[test]
fn an_outage_lowers_the_threshold_once() {
    let mut all = vec![];
    for lose in [false, true] {
        let (mut net, socket) = opened(RTT, syn().permitting_sack());
        let next = send_cleanly(&mut net, &socket, RTT, 1, 1, 200);
        net.write_next(&socket, 60 * MSS);
        net.wait(millis(400));
        net.paths.handle_link_up();
        net.wait(millis(if lose { 250 } else { 8 }));
        net.receive_all();
        net.send(ack(1, next + MSS));
        let (mut next, mut flights) = (next + MSS, vec![]);
        for _ in 0..5 {
            let bytes = net.receive_all().iter().map(|seg| seg.len).sum::<u32>();
            next += bytes;
            flights.push(bytes / MSS);
            net.wait(RTT);
            net.send(ack(1, next));
        }
        all.push(flights);
    }
    assert_eq!(all[0], all[1]);
}

#[test]
fn a_loss_after_a_mark_halves_dctcp() {
    let mut all = vec![];
    for algorithm in [Congestion::Dctcp, Congestion::DctcpRate] {
        for mark in [false, true] {
            let (mut net, socket) = opened(RTT, syn().permitting_sack().with(Flags::ECE | Flags::CWR));
            net.set(&socket, SocketOption::Congestion, algorithm as u64);
            let mut next = 1;
            if algorithm == Congestion::Dctcp {
                net.write_next(&socket, 2 * MSS);
                net.receive_all();
                net.send(ack(1, 2001).with(Flags::ECE));
                next = send_cleanly(&mut net, &socket, RTT, 2001, 20, 100);
            }
            net.write_next(&socket, 60 * MSS);
            net.wait(RTT);
            let sent = u32::try_from(net.receive_all().len()).unwrap();
            let before = net.congestion_window(&socket);
            let first = ack(1, next + MSS);
            net.send(if mark { first.with(Flags::ECE) } else { first });
            net.send(ack(1, next + MSS).sack(next + 2 * MSS..next + sent * MSS));
            all.push((algorithm, mark, before, net.congestion_window(&socket)));
        }
    }
    assert!(all.iter().all(|run| run.3 < run.2 * 6 / 10), "{all:?}");
}

#[test]
fn one_ack_draws_few_segments() {
    let (mut net, socket) = with_sack(10);
    net.write_next(&socket, 100 * MSS);
    let acks: Vec<_> =
        (0..500).map(|n| ack(1, 1).sack(2 + 2 * n..if n == 499 { 10_001 } else { 3 + 2 * n })).collect();
    net.send_burst(&acks);
    let (mut counts, mut end) = (vec![], 10_001);
    for _ in 0..12 {
        net.wait(millis(2));
        let segs = net.receive_all();
        end = segs.iter().map(|seg| seg.seq + seg.len).fold(end, u32::max);
        counts.push(segs.len());
        net.send(ack(1, 1).sack(1000..end));
    }
    assert!(counts.iter().all(|&count| count < 50), "{counts:?}");
}

#[test]
fn an_old_cut_is_not_undone_by_a_needless_probe() {
    let (mut net, socket) = opened(RTT, syn().permitting_sack());
    let next = send_cleanly(&mut net, &socket, RTT, 1, 1, 150);
    net.write_next(&socket, 50 * MSS);
    net.receive_all();
    net.wait(RTT);
    net.send(ack(1, next).sack(next + MSS..next + 50 * MSS));
    net.expect(ack(next, 1).data(MSS));
    net.wait(RTT);
    net.send(ack(1, next + 50 * MSS));
    let next = send_cleanly(&mut net, &socket, RTT, next + 50 * MSS, 10, 2);
    net.write_next(&socket, 3 * MSS);
    net.receive_all();
    net.wait(RTT);
    net.send(ack(1, next + 2 * MSS));
    let before = net.congestion_window(&socket);
    net.expect_later(ack(next + 2 * MSS, 1).data(MSS));
    net.send(ack(1, next + 3 * MSS).sack(next + 2 * MSS..next + 3 * MSS));
    assert_eq!(net.congestion_window(&socket), before);
}
