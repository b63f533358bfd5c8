//! Seeded runs: programs that do anything on a cable that does anything, and peers that send garbage.

use std::time::Duration;

use tasio_queues::{Congestion, SocketOption};
use tasio_sim::for_each_seed;
use tasio_wire::{Ecn, Flags, Packet, parse};

use crate::harness::*;

/// One end's program. It writes `to_write` bytes, reads to the end, and closes.
struct Program {
    socket: Socket,
    to_write: usize,
    written: usize,
    read: usize,
    closed: bool,
}

impl Program {
    /// Does a little of what it can, and says whether it could do anything.
    fn act(&mut self, node: &mut Node, random: &mut Random) -> bool {
        if self.closed {
            return false;
        }
        assert_eq!(self.socket.error(), None);
        let mut size = || {
            let most = random.pick(&[50, 3000, 100_000]);
            1 + random.below(most) as usize
        };
        let data = node.read_some(&self.socket, size());
        assert!(data == pattern(self.read, data.len()), "wrong bytes after {}", self.read);
        self.read += data.len();
        let room = self.socket.end.outgoing().is_writable() && !self.socket.is_connecting();
        let wanted = if room { size().min(self.to_write - self.written) } else { 0 };
        self.written += node.write(&self.socket, &pattern(self.written, wanted));
        if self.written == self.to_write && self.socket.is_at_end() {
            self.closed = true;
            node.close(&self.socket);
        }
        !data.is_empty() || wanted != 0
    }
}

/// How long to wait before connecting, so that one side's numbers wrap a little way in.
fn time_of_wrap(side: usize, bytes_before: u32) -> Duration {
    let mut rehearsal = Pair::new(0);
    rehearsal.nodes[1].listen(1);
    rehearsal.nodes[0].connect(ALICE, HERE).unwrap();
    loop {
        let limit = rehearsal.now() + seconds(1);
        rehearsal.step(limit);
        rehearsal.nodes[side].flush();
        if let Some(Ok(Packet::Tcp(syn))) = rehearsal.nodes[side].sent.front().map(|frame| parse(frame)) {
            return Duration::from_nanos(64) * (syn.headers.seq + bytes_before).0.wrapping_neg();
        }
    }
}

fn any_path(random: &mut Random) -> Cable {
    Cable {
        delay: Duration::from_micros(random.pick(&[5, 50, 50, 2000, 40_000, 150_000])),
        rate: random.pick(&[None, Some(10e6), Some(1e9), Some(10e9)]),
        queue: random.pick(&[6000, 50_000, usize::MAX]),
        mark_at: random.pick(&[0, 3000, 20_000, usize::MAX]),
        strips_options: random.percent(25),
        polling: Duration::from_micros(random.pick(&[1, 1, 200])),
        ..Cable::default()
    }
}

fn with_faults(path: Cable, random: &mut Random) -> Cable {
    let lost = random.pick(&[0.0, 1.0, 5.0, 15.0]);
    Cable {
        // Finding a black hole takes five of a closed socket's eight tries, and heavy loss the rest.
        mtu: if lost < 10.0 && random.percent(15) { random.pick(&[576, 1400]) } else { path.mtu },
        lost,
        late: random.pick(&[0.0, 2.0, 30.0]),
        lateness: path.delay * random.pick(&[1, 60]),
        repeated: random.pick(&[0.0, 10.0]),
        corrupted: random.pick(&[0.0, 2.0]),
        ..path
    }
}

fn converse(mut net: Pair, seed: u64) {
    let mut random = Random(!seed);
    net.wait(time_of_wrap(random.pick(&[0, 1]), random.below(20_000)));
    let listener = net.nodes[1].listen(1);
    listener
        .accept_queue
        .options
        .set(SocketOption::ReceiveBuffer, random.pick(&[None, Some(2304), Some(20_000)]));
    listener.accept_queue.options.set(SocketOption::Congestion, Some(random.pick(&Congestion::ALL) as u64));
    net.cable = any_path(&mut random);
    let sockets = net.connect(&listener);
    net.nodes[0].set(&sockets[0], SocketOption::Congestion, random.pick(&Congestion::ALL) as u64);
    if random.percent(50) {
        net.nodes[0].set(&sockets[0], SocketOption::ReceiveBuffer, random.pick(&[2304, 30_000]));
        net.nodes[0].set(&sockets[0], SocketOption::SendBuffer, random.pick(&[4608, 50_000]));
    }
    net.cable = with_faults(net.cable, &mut random);
    println!("{:?}", net.cable);
    let mut programs = sockets.map(|socket| {
        let to_write = random.pick(&[0, 1, 2000, 70_000, 300_000]);
        Program { socket, to_write, written: 0, read: 0, closed: false }
    });
    // The other program may wait for the end of its input, but one must end its output first.
    let (leader, both_lead) = (random.pick(&[0, 1]), random.percent(50));
    let limit = net.now() + seconds(3600);
    while programs.iter().any(|program| !program.closed) {
        if net.now() >= limit {
            let states = [0, 1].map(|side| net.nodes[side].paths.info(ALICE, programs[side].socket.handle));
            panic!("stuck: {states:#?}");
        }
        let mut busy = false;
        for (side, (program, node)) in programs.iter_mut().zip(&mut net.nodes).enumerate() {
            busy |= random.percent(20) || program.act(node, &mut random);
            if (both_lead || side == leader)
                && program.written == program.to_write
                && !program.closed
                && !program.socket.end.outgoing().is_finished()
            {
                node.shut_down(&program.socket);
            }
        }
        if random.below(300) == 0 {
            // The programs pause, and now and then the link does too.
            let cable = net.cable;
            net.cable.lost = if random.percent(10) { 100.0 } else { cable.lost };
            net.wait(millis(random.below(1500).into()));
            net.cable = cable;
            busy = true;
        }
        let next = if busy { net.now() + net.cable.delay } else { limit };
        net.step(next);
    }
    assert_eq!([programs[0].read, programs[1].read], [programs[1].to_write, programs[0].to_write]);
    net.cable = Cable::default();
    net.wait(seconds(200));
    assert_eq!([0, 1].map(|side| net.nodes[side].control_blocks()), [0, 0]);
}

#[test]
fn every_byte_arrives_in_order_whatever_the_cable_does() {
    for_each_seed(300, |seed| converse(Pair::new(seed), seed));
}

#[test]
fn so_it_does_while_the_connection_moves_from_core_to_core() {
    for_each_seed(30, |seed| converse(Pair::shuffling(3, seed), seed));
}

fn garbage_segment(random: &mut Random, [seq, acknowledged]: [u32; 2]) -> Seg {
    let mut near = |origin: u32| {
        let spread = random.pick(&[1, 1, 1, 3, 3000, 3000, 70_000, u32::MAX]);
        origin.wrapping_add(random.below(spread)).wrapping_sub(spread / 4)
    };
    let mut seg = ack(near(seq), near(acknowledged));
    let blocks = [(); 3].map(|()| near(acknowledged)..near(acknowledged.wrapping_add(2000)));
    for block in blocks.into_iter().take(random.pick(&[0, 0, 1, 3])) {
        seg = seg.sack(block);
    }
    if random.percent(4) {
        seg.flags = Flags::from_bits_retain(random.below(256).to_le_bytes()[0]);
    }
    seg.ecn = random.pick(&[Ecn::NotCapable, Ecn::CongestionExperienced]);
    seg.stamped(random.pick(&[0, 5, 5, 5, 5]))
        .data(random.pick(&[0, 0, 1, 700, 1400]))
        .window(random.pick(&[0, 1, 900, u16::MAX, u16::MAX]))
}

fn face_garbage(seed: u64) {
    let mut random = Random(seed);
    let mut opening = syn().stamped(1).with(Flags::ECE | Flags::CWR);
    (opening.options.mss, opening.options.window_scale) =
        (Some(random.pick(&[0, 500, u16::MAX])), Some(random.pick(&[0, 14])));
    opening.options.sack_permitted = random.percent(70);
    let (mut net, socket) = Script::accepted(opening);
    let (mut numbers, mut read) = ([1, 1], 0);
    for _ in 0..400 {
        let burst: Vec<_> = (0..random.below(4)).map(|_| garbage_segment(&mut random, numbers)).collect();
        net.send_burst(&burst);
        match random.below(100) {
            0 => net.shut_down(&socket),
            1..20 if !socket.end.outgoing().is_finished() && socket.end.outgoing().is_writable() => {
                net.write_next(&socket, random.below(6000))
            }
            20..30 => net.wait(millis(random.pick(&[1, 10, 300]))),
            _ => {}
        }
        let data = net.read(&socket);
        assert_eq!(data, pattern(read, data.len()));
        read += data.len();
        if net.paths.inventory().flows == 0 {
            break;
        }
        let acknowledged = socket.end.outgoing().released().position() + 1;
        numbers = [net.receive_all().last().map_or(numbers[0], |seg| seg.ack), acknowledged];
    }
}

#[test]
fn garbage_segments_cause_no_panic_and_misplace_no_byte() {
    for_each_seed(200, face_garbage);
}
