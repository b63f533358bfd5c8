//! Connections that are taken over from the kernel on an address shared with it, and all that gives them back.
//!
//! As everywhere, a node checks at its end that it is left with nothing.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use tasio_dataplane::{Cause, LastState};
use tasio_fastpath::FlowSetup;
use tasio_queues::control::Refusal;
use tasio_queues::{Change, Handle, SpliceMemory};
use tasio_sim::{FakeHost, Hardware, Queues, TakenOver, for_each_seed};
use tasio_slowpath::{Config, ForKernel, Inventory, Scaling};
use tasio_wire::{Flags, Seq};

use crate::harness::*;
use crate::network::send_error;

/// The service's numbers wrap after its first few segments.
const INITIAL: Seq = Seq(u32::MAX - 2500);

/// A scripted peer, and the program's side of its connection.
struct Carried {
    script: Script,
    socket: TakenOver,
}

impl Deref for Carried {
    type Target = Script;

    fn deref(&self) -> &Script {
        &self.script
    }
}

impl DerefMut for Carried {
    fn deref_mut(&mut self) -> &mut Script {
        &mut self.script
    }
}

impl Carried {
    fn new() -> Self {
        Self::with(|_| ())
    }

    /// A connection that is to be carried whatever its traffic.
    fn for_any_traffic() -> Self {
        Self::with(|setup| setup.avoids_bulk = false)
    }

    fn with(adjust: impl FnOnce(&mut FlowSetup)) -> Self {
        Self::on(Node::sharing(HERE, HERE_MAC), adjust)
    }

    fn on(node: Node, adjust: impl FnOnce(&mut FlowSetup)) -> Self {
        let mut script = Script::against(node);
        script.service_initial = INITIAL;
        let tuple = script.tuple.reversed();
        let socket = script.take_over(tuple, THERE_MAC, |setup| {
            setup.send_next = INITIAL + 1;
            setup.receive_next = PEER_INITIAL + 1;
            adjust(setup);
        });
        Self { script, socket }
    }

    /// Writes the next bytes of the pattern.
    fn write(&mut self, len: u32) {
        let written = self.socket.memory.send_buffer().written().position();
        let data = pattern(written as usize, len as usize);
        assert_eq!(self.script.write_ring(&self.socket, &data), data.len());
    }

    fn read(&mut self) -> Vec<u8> {
        self.script.read_ring(&self.socket)
    }

    fn seal(&mut self) {
        self.script.seal(&self.socket);
    }

    #[track_caller]
    fn expect_still_carried(&mut self) {
        self.flush();
        assert_eq!((self.paths.has_for_kernel(), self.control_blocks()), (false, 1));
    }

    /// Takes the connection, which must be all that the kernel has yet to be given.
    #[track_caller]
    fn expect_given_back(&mut self, cause: Cause) -> LastState {
        self.flush();
        let Some(ForKernel::Connection(tuple, state)) = self.paths.poll_for_kernel() else {
            panic!("the connection has not been given back")
        };
        assert_eq!((tuple, state.cause), (self.tuple.reversed(), cause));
        assert_eq!((self.paths.has_for_kernel(), self.control_blocks()), (false, 0));
        *state
    }
}

#[track_caller]
fn frame_for_kernel(net: &mut Script) -> Vec<u8> {
    let Some(ForKernel::Frame(tuple, frame)) = net.paths.poll_for_kernel() else { panic!("no frame") };
    assert_eq!(tuple, net.tuple.reversed());
    frame
}

/// The first unacknowledged number, the bytes sent beyond it, and the next number to receive.
fn numbers(state: LastState) -> (u32, u32, u32) {
    (state.unacknowledged - INITIAL, state.outstanding, state.receive_next - PEER_INITIAL)
}

fn message(seq: u32, acknowledged: u32, len: u32) -> Seg {
    ack(seq, acknowledged).data(len).with(Flags::PSH)
}

#[test]
fn bytes_go_both_ways() {
    let mut net = Carried::new();
    net.expect_nothing();
    assert!(net.socket.memory.end(SpliceMemory::CLIENT).watchers().insert(watch(ALICE, Handle(1))));
    net.send(message(1, 1, 100));
    assert_eq!((net.take_marks(), net.read()), (vec![Change::READABLE], pattern(0, 100)));
    net.write(MSS + 200);
    net.expect(ack(1, 101).data(MSS));
    net.expect(ack(MSS + 1, 101).data(200));
    assert_eq!(net.socket.memory.send_buffer().ring().held(), MSS + 200);
    net.send(ack(101, MSS + 201));
    assert_eq!(net.socket.memory.send_buffer().ring().held(), 0);
    net.seal();
}

#[test]
fn timestamps_go_on_from_the_kernel_s() {
    let mut net = Carried::with(|setup| (setup.timestamp, setup.timestamp_offset) = (Some(0), 1_000_000));
    net.wait(millis(7));
    net.write(1);
    let own = net.paths.env.core.fast_path().timestamp(net.now);
    assert_eq!(net.receive().options.timestamps.unwrap().value, own.wrapping_add(1_000_000));
}

#[test]
fn any_first_timestamp_is_accepted_and_an_older_one_after_it_is_not() {
    for first in [5, 1 << 31, u32::MAX - 5] {
        let mut net = Carried::with(|setup| setup.timestamp = Some(0));
        net.send(message(1, 1, 10).stamped(first));
        net.send(message(11, 1, 10).stamped(first - 1));
        assert_eq!((net.read(), net.dropped("old_timestamp")), (pattern(0, 10), 1));
        net.seal();
        assert_eq!(net.expect_given_back(Cause::Program).timestamp, Some(first));
    }
}

#[test]
fn a_seal_gives_it_back_where_it_stands_and_leaves_nothing() {
    let mut net = Carried::new();
    net.send(message(1, 1, 30));
    net.write(500);
    net.expect(ack(1, 31).data(500));
    net.send(ack(31, 201));
    net.write(70);
    net.seal();
    assert_eq!(numbers(net.expect_given_back(Cause::Program)), (201, 300, 31));
    net.expect_nothing();
    assert_eq!(net.socket.memory.send_buffer().reclaim(), pattern(200, 370));
    assert_eq!(net.read(), pattern(0, 30));
    [ALICE, BOB].into_iter().for_each(|client| net.paths.remove_client(client));
    net.wait(seconds(2));
    assert_eq!(net.paths.inventory(), Inventory::default());
}

#[test]
fn an_ack_that_is_owed_is_sent_last() {
    let mut net = Carried::new();
    net.send(message(1, 1, 30));
    net.seal();
    assert_eq!(numbers(net.expect_given_back(Cause::Program)), (1, 0, 31));
    net.expect(ack(1, 31));
    net.wait(seconds(1));
    net.expect_nothing();
}

#[test]
fn a_fin_gives_it_back_and_is_not_acknowledged() {
    let mut net = Carried::new();
    net.send(fin(1, 1).data(30));
    let state = net.expect_given_back(Cause::Closing);
    assert_eq!((numbers(state), state.has_fin), ((1, 0, 31), true));
    net.expect(ack(1, 31));
    net.expect_nothing();
    assert_eq!(net.read(), pattern(0, 30));
}

#[test]
fn a_fin_after_a_gap_does_so_once_the_gap_is_filled() {
    let mut net = Carried::with(|setup| setup.sack = true);
    net.send(fin(11, 1).data(20));
    let blocks = net.expect(ack(1, 1)).options.sack;
    assert_eq!(Vec::from_iter(blocks.iter().map(|block| block.start.0..block.end.0)), vec![(11..31)]);
    net.expect_still_carried();
    net.send(message(1, 1, 10));
    let state = net.expect_given_back(Cause::Closing);
    assert_eq!((numbers(state), state.has_fin), ((1, 0, 31), true));
    net.expect(ack(1, 31));
    net.expect_nothing();
    assert_eq!(net.read(), pattern(0, 30));
}

#[test]
fn a_fin_only_seals_the_receive_ring_of_a_flow_for_any_traffic() {
    for segments in [vec![fin(1, 1).data(30)], vec![fin(11, 1).data(20), message(1, 1, 10)]] {
        let mut net = Carried::for_any_traffic();
        segments.into_iter().for_each(|seg| net.send(seg));
        net.send(fin(31, 1));
        assert_eq!(net.receive_all().iter().map(|seg| seg.ack).max(), Some(31));
        let memory = &net.socket.memory;
        assert!(memory.handover().has_fin() && memory.receive_buffer().ring().tail().is_sealed());
        assert_eq!(net.read(), pattern(0, 30));
        net.write(5);
        net.expect(ack(1, 31).data(5));
        net.expect_still_carried();
        net.seal();
        let state = net.expect_given_back(Cause::Program);
        assert_eq!((numbers(state), state.has_fin), ((1, 5, 31), true));
    }
}

#[test]
fn a_reset_a_syn_and_urgent_data_go_to_the_kernel_with_the_connection() {
    for seg in [rst(1), syn(), message(1, 1, 1).with(Flags::URG)] {
        let mut net = Carried::for_any_traffic();
        net.send(seg);
        assert_eq!(frame_for_kernel(&mut net), net.frame(seg));
        assert_eq!(numbers(net.expect_given_back(Cause::Closing)), (1, 0, 1));
        net.expect_nothing();
    }
}

#[test]
fn so_does_an_icmp_error() {
    let mut net = Carried::for_any_traffic();
    net.write(5);
    net.receive();
    send_error(&mut net, [3, 1, 0, 0, 0, 0, 0, 0], 1);
    frame_for_kernel(&mut net);
    assert_eq!(numbers(net.expect_given_back(Cause::Closing)), (1, 5, 1));
    net.expect_nothing();
}

#[test]
fn a_frame_of_no_flow_is_the_kernel_s_even_on_a_listener_s_port() {
    let mut net = Script::against(Node::sharing(HERE, HERE_MAC));
    net.listen(8);
    for seg in [syn(), message(1, 1, 5), rst(1)] {
        net.send(seg);
        assert_eq!(frame_for_kernel(&mut net), net.frame(seg));
    }
    net.expect_nothing();
    assert_eq!(net.control_blocks(), 0);
}

#[test]
fn the_kernel_opens_every_connection_to_another_host() {
    let mut node = Node::sharing(HERE, HERE_MAC);
    assert_eq!(node.connect(ALICE, THERE).err(), Some(Refusal::Local));
    let handle = node.new_handle();
    assert_eq!(node.paths.prepare(ALICE, handle, THERE), None);
}

#[test]
fn receiving_bulk_gives_it_back() {
    let mut net = Carried::new();
    for index in 0..64 {
        net.expect_still_carried();
        net.send(ack(1 + index * MSS, 1).data(MSS));
    }
    assert_eq!(numbers(net.expect_given_back(Cause::Bulk)), (1, 0, 1 + 64 * MSS));
    assert_eq!(net.read(), pattern(0, 64 * MSS as usize));
}

#[test]
fn sending_bulk_gives_it_back() {
    let mut net = Carried::new();
    net.write(200 * MSS);
    let mut next = 1;
    for _ in 0..100 {
        net.wait(millis(1));
        next += net.receive_all().iter().map(|seg| seg.len).sum::<u32>();
        if net.paths.has_for_kernel() {
            break;
        }
        net.send(ack(1, next));
    }
    let (unacknowledged, outstanding, _) = numbers(net.expect_given_back(Cause::Bulk));
    assert_eq!(unacknowledged + outstanding, next);
}

#[test]
fn a_flow_for_any_traffic_stays_through_bulk_and_silence() {
    let mut net = Carried::for_any_traffic();
    for index in 0..200 {
        net.send(ack(1 + index * MSS, 1).data(MSS));
        assert_eq!(net.read(), pattern((index * MSS) as usize, MSS as usize));
        net.flush();
    }
    net.wait(seconds(10));
    net.expect_still_carried();
    net.seal();
}

#[test]
fn small_messages_never_give_it_back() {
    let mut net = Carried::new();
    for next in (1..).step_by(1100).take(500) {
        net.send_burst(&[ack(next, next).data(MSS), message(next + MSS, next, 100)]);
        assert_eq!(net.read(), pattern(next as usize - 1, 1100));
        net.write(1100);
        net.wait(millis(10));
        assert_eq!(net.receive_all().iter().map(|seg| seg.len).sum::<u32>(), 1100);
        net.send(ack(next + 1100, next + 1100));
    }
    net.expect_still_carried();
}

#[test]
fn a_second_of_silence_gives_it_back() {
    let mut net = Carried::new();
    net.wait(millis(900));
    net.send(message(1, 1, 5));
    net.wait(millis(990));
    net.expect(ack(1, 6));
    net.expect_still_carried();
    net.wait(millis(520));
    assert_eq!(numbers(net.expect_given_back(Cause::Silent)), (1, 0, 6));
    net.expect_nothing();
}

#[test]
fn repeated_timeouts_give_it_back() {
    let mut net = Carried::for_any_traffic();
    net.write(5);
    net.wait(seconds(10));
    assert_eq!(numbers(net.expect_given_back(Cause::Silent)), (1, 5, 1));
    let sent = net.receive_all();
    assert!(sent.len() >= 3 && sent.iter().all(|seg| (seg.seq, seg.len) == (1, 5)), "{sent:?}");
}

/// Trades messages on a connection that keeps moving between cores, and then has `end` give it back.
fn give_back_among_cores(cause: Cause, end: fn(&mut Carried)) {
    for_each_seed(6, |seed| {
        let mut random = Random(seed);
        let scaling = Some(Scaling { shuffle: true, ..Scaling::new(4.try_into().unwrap(), 4) });
        let config = Config { addresses: Vec::new(), scaling, ..Node::config(HERE.ip(), HERE_MAC) };
        let mut node = Node::new(config, FakeHost { address: Some(HERE.ip().into()), ..FakeHost::default() });
        let queues = random.pick(&[Queues::One, Queues::Hashed(1), Queues::Following]);
        node.run_on(Hardware { queues, stall: Duration::from_micros(100), seed, ..Hardware::default() });
        let mut net = Carried::on(node, |_| ());
        for next in (1..).step_by(10).take(100) {
            net.send(message(next, next, 10));
            net.write(10);
            net.wait(millis(2));
            assert_eq!(net.read(), pattern(next as usize - 1, 10));
            assert_eq!(net.receive_all().iter().map(|seg| seg.seq + seg.len).max(), Some(next + 10));
        }
        assert!(net.paths.usage().migrated_flows > 0);
        net.send(ack(1001, 1001));
        net.wait(millis(2));
        end(&mut net);
        net.wait(millis(10));
        assert_eq!(numbers(net.expect_given_back(cause)), (1001, 0, 1001));
    });
}

#[test]
fn a_seal_and_a_fin_give_it_back_from_whichever_core_has_it() {
    give_back_among_cores(Cause::Program, Carried::seal);
    give_back_among_cores(Cause::Closing, |net| net.send(fin(1001, 1001)));
}

#[test]
fn so_does_silence() {
    give_back_among_cores(Cause::Silent, |net| net.wait(millis(1500)));
}
