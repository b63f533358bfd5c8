//! The fast path's cost for each data segment: two of them back to back, in full bursts, with
//! checksums and the copy to or from the client's stream. One stage at a time is timed.
//!
//! With the argument `count` it only carries a fixed number of bursts, for callgrind.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant as Clock};

use criterion::{BenchmarkId, Criterion, Throughput};
use tasio_fastpath::{
    BURST, FastPath, FlowId, FlowSetup, FrameQueue, Instant, Medium, SendLimit, SocketBuffers,
};
use tasio_queues::{Arena, Change, End, MAX_BACKLOG, Side};
use tasio_wire::{FourTuple, Mac, Seq};

const WINDOW: u32 = 1 << 20;

struct Host {
    fast: FastPath,
    /// Each flow, and its client's end.
    flows: Vec<(FlowId, End)>,
    frames: FrameQueue,
}

impl Host {
    fn new(tuples: &[FourTuple], mss: u16) -> Self {
        let (mut fast, mut flows) = (FastPath::new(Mac::default(), 0), Vec::new());
        for tuples in tuples.chunks(tasio_queues::SLOTS) {
            let arena = Arc::new(Arena::create().unwrap().0);
            for (&tuple, slot) in tuples.iter().zip(0..=u8::MAX) {
                let client = End::new(arena.clone(), slot, Side::First);
                client.apply_buffer_sizes();
                let id = fast.install(setup(tuple, client.reversed(), mss), Instant::default());
                fast.set_limit(id, SendLimit { window: MAX_BACKLOG, rate: None });
                flows.push((id, client));
            }
        }
        let mut host = Self { fast, flows, frames: FrameQueue::new(BURST, 1514) };
        host.transmit(Instant::default());
        host
    }

    #[inline(never)]
    fn transmit(&mut self, now: Instant) -> usize {
        self.frames.clear();
        let sent = self.fast.poll_transmit(Medium::Wire, &mut self.frames, now);
        while self.fast.poll_events().is_some() {}
        sent
    }

    #[inline(never)]
    fn receive(&mut self, frames: &FrameQueue, now: Instant) {
        let mut burst = [[].as_slice(); BURST];
        let count = burst.iter_mut().zip(frames.iter()).map(|(slot, frame)| *slot = frame).count();
        assert!(self.fast.handle_burst(&burst[..count], Medium::Wire, now).is_empty());
        while self.fast.poll_events().is_some() {}
    }
}

fn setup(tuple: FourTuple, end: End, mss: u16) -> FlowSetup {
    FlowSetup {
        tuple,
        medium: Medium::Wire,
        remote_mac: Mac::default(),
        buffers: SocketBuffers::Streams(end),
        timestamp_offset: 0,
        avoids_bulk: false,
        send_next: Seq(0),
        receive_next: Seq(0),
        send_window: WINDOW,
        receive_window: WINDOW,
        send_scale: 7,
        receive_scale: 7,
        mss,
        timestamp: Some(0),
        sack: true,
        ecn: true,
    }
}

struct Link {
    sender: Host,
    receiver: Host,
    payload: Vec<u8>,
    turn: usize,
    now: Instant,
}

impl Link {
    fn new(flows: u16, payload: u16) -> Self {
        let server = SocketAddr::from(([10, 0, 0, 1], 6379));
        let tuples: Vec<_> =
            (1..=flows).map(|port| FourTuple::new(([10, 0, 0, 2], port).into(), server)).collect();
        let reversed: Vec<_> = tuples.iter().map(|tuple| tuple.reversed()).collect();
        let (sender, receiver) = (Host::new(&tuples, payload), Host::new(&reversed, payload));
        Self { sender, receiver, payload: vec![7; payload.into()], turn: 0, now: Instant::default() }
    }

    /// Moves one burst from client to client, and gives the time taken to transmit and to receive.
    fn carry_burst(&mut self) -> [Duration; 2] {
        let len = u32::try_from(self.payload.len()).unwrap();
        // A large odd stride visits every flow, in an order that no hardware prefetcher follows.
        let flows: [usize; BURST] =
            std::array::from_fn(|index| (self.turn + index).wrapping_mul(2741) % self.sender.flows.len());
        self.turn += BURST;
        for (id, client) in flows.map(|index| &self.sender.flows[index]) {
            let (pipe, mut end) = (client.outgoing(), client.outgoing().staged());
            assert_eq!(pipe.reserve(end, len), Ok(len));
            pipe.write(&mut end, &self.payload).unwrap();
            pipe.publish(end);
            self.sender.fast.handle_kick(*id, Change::READABLE);
        }

        let start = Clock::now();
        assert_eq!(self.sender.transmit(self.now), BURST);
        let between = Clock::now();
        self.receiver.receive(&self.sender.frames, self.now);
        let times = [between - start, between.elapsed()];

        for pipe in flows.map(|index| self.receiver.flows[index].1.incoming()) {
            assert!(pipe.readable() >= len);
            pipe.release(&mut pipe.released(), len).unwrap();
        }
        self.now = self.now + Duration::from_millis(2);
        self.receiver.fast.handle_time(self.now);
        self.receiver.transmit(self.now);
        self.sender.receive(&self.receiver.frames, self.now);
        times
    }
}

fn main() {
    if std::env::args().any(|argument| argument == "count") {
        let mut link = Link::new(64, 64);
        (0..1000).for_each(|_| _ = link.carry_burst());
        return println!("{} data segments, and as many ACKs", 1000 * BURST);
    }
    let mut criterion = Criterion::default().configure_from_args();
    for (stage, name) in ["transmit", "receive"].into_iter().enumerate() {
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Elements(BURST as u64));
        for (flows, payload) in [(1, 64), (1, 1448), (64, 64), (8192, 64), (8192, 1448)] {
            let mut link = Link::new(flows, payload);
            group.bench_function(BenchmarkId::new(format!("{flows}_flows"), payload), |b| {
                b.iter_custom(|bursts| (0..bursts).map(|_| link.carry_burst()[stage]).sum());
            });
        }
    }
    criterion.final_summary();
}
