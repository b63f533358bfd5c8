//! What a connection holds once it has gone quiet, and what thousands of busy ones cost.

use tasio_queues::SocketOption;

use crate::harness::*;

fn resident_bytes(node: &Node) -> i64 {
    node.paths
        .env
        .host
        .arena_files
        .values()
        .map(|file| rustix::fs::fstat(file).unwrap().st_blocks * 512)
        .sum()
}

#[test]
fn a_connection_gives_back_its_pages_after_a_transfer_and_carries_on() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(1);
    let [client, server] = net.connect(&listener);
    net.nodes[0].set(&client, SocketOption::SendBuffer, 2 << 20);
    net.nodes[1].set(&server, SocketOption::ReceiveBuffer, 2 << 20);
    let mut sent = 0;
    let mut carry = |net: &mut Pair, len: usize| {
        assert_eq!(net.nodes[0].write(&client, &pattern(sent, len)), len);
        net.wait(millis(50));
        assert!(net.nodes[1].read(&server) == pattern(sent, len));
        sent += len;
        [0, 1].map(|side| resident_bytes(&net.nodes[side]))
    };
    let small = carry(&mut net, 100);
    assert!(carry(&mut net, 1_000_000).iter().all(|&bytes| bytes > 1_000_000));
    net.wait(seconds(5));
    (0..300).for_each(|_| _ = carry(&mut net, 900));
    net.wait(seconds(5));
    for (before, after) in small.into_iter().zip(carry(&mut net, 100)) {
        assert!(after <= before + (16 << 10), "{before} and then {after}");
    }
}

#[test]
fn bytes_ahead_of_a_gap_outlast_a_long_silence() {
    let (mut net, socket) = Script::accepted(syn());
    net.send_burst(&[1, 1001, 2001, 3001].map(|seq| ack(seq, 1).data(MSS)));
    assert_eq!(net.read(&socket), pattern(0, 4000));
    net.send(ack(5001, 1).data(MSS));
    net.wait(seconds(10));
    net.send(ack(4001, 1).data(MSS));
    assert_eq!(net.read(&socket), pattern(4000, 2000));
}

#[test]
fn among_thousands_of_requests_a_late_reply_still_carries_the_ack() {
    let mut net = Pair::new(0);
    let listener = net.nodes[1].listen(1);
    let pairs: Vec<_> = (0..3000).map(|_| net.connect(&listener)).collect();
    pairs.iter().for_each(|[client, _]| _ = net.nodes[0].write(client, b"ask"));
    let sent = |net: &Pair| net.nodes[1].paths.fast_counters().segments_sent;
    let before = sent(&net);
    net.wait(millis(3));
    let early = sent(&net) - before;
    net.wait(millis(5));
    assert_eq!([early.next_multiple_of(100), sent(&net) - before], [1500, 3000]);
}
