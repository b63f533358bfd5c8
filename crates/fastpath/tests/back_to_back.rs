//! Two fast paths with one flow between them, and no slow path.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use tasio_fastpath::{
    BURST, FastPath, FlowId, FlowSetup, FrameQueue, Instant, Medium, SendLimit, SocketBuffers,
};
use tasio_queues::{Arena, Change, End, Side};
use tasio_wire::{FourTuple, FrameSink, Mac, Offloads, Seq};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `block` came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const MSS: u16 = 1000;
const TICK: Duration = Duration::from_micros(20);

struct Host {
    fast: FastPath,
    flow: FlowId,
    client: End,
    frames: FrameQueue,
}

impl Host {
    fn new(tuple: FourTuple, rate: Option<NonZeroU64>) -> Self {
        let client = End::new(Arc::new(Arena::create().unwrap().0), 0, Side::First);
        client.apply_buffer_sizes();
        client.outgoing().set_limit(1 << 20);
        let setup = FlowSetup {
            tuple,
            medium: Medium::Wire,
            remote_mac: Mac::default(),
            buffers: SocketBuffers::Streams(client.reversed()),
            send_next: Seq(0),
            receive_next: Seq(0),
            send_window: 65_535,
            receive_window: 65_535,
            send_scale: 7,
            receive_scale: 7,
            mss: MSS,
            timestamp: Some(0),
            sack: true,
            ecn: true,
            timestamp_offset: 0,
            avoids_bulk: false,
        };
        let mut fast = FastPath::new(Mac::default(), 0);
        let flow = fast.install(setup, Instant::default());
        fast.set_limit(flow, SendLimit { window: 40 * u32::from(MSS), rate });
        Self { fast, flow, client, frames: FrameQueue::new(BURST, 1514) }
    }

    fn write(&mut self, most: u32) {
        let (pipe, mut end) = (self.client.outgoing(), self.client.outgoing().staged());
        let room = pipe.reserve(end, pipe.allowance(end, most)).unwrap();
        pipe.walk(&mut end, room, |_| ()).unwrap();
        pipe.publish(end);
        self.fast.handle_kick(self.flow, Change::READABLE);
    }

    /// Sends a burst to `peer`, whose client reads it at once. One frame in `lose_every` is lost.
    fn send_to(&mut self, peer: &mut Self, now: Instant, lose_every: u64) {
        self.fast.handle_time(now);
        let before = self.fast.counters().segments_sent;
        self.fast.poll_transmit(Medium::Wire, &mut self.frames, now);
        for (_, frame) in
            (before + 1..).zip(self.frames.iter()).filter(|(number, _)| number % lose_every != 0)
        {
            assert!(peer.fast.handle_burst(&[frame], Medium::Wire, now).is_empty());
        }
        self.frames.clear();
        while peer.fast.poll_events().is_some() {}
        let pipe = peer.client.incoming();
        pipe.release(&mut pipe.released(), pipe.readable()).unwrap();
    }
}

struct Link {
    sender: Host,
    receiver: Host,
    now: Instant,
}

impl Link {
    fn new(rate: Option<NonZeroU64>) -> Self {
        let tuple =
            FourTuple::new(SocketAddr::from(([10, 0, 0, 1], 1)), SocketAddr::from(([10, 0, 0, 2], 2)));
        Self {
            sender: Host::new(tuple, rate),
            receiver: Host::new(tuple.reversed(), None),
            now: Instant::default(),
        }
    }

    /// Keeps the sender busy for `time`, and says how many bytes arrived.
    fn stream(&mut self, time: Duration, lose_every: u64) -> u64 {
        let (until, before) = (self.now + time, self.receiver.fast.counters().bytes_received);
        while self.now < until {
            self.sender.write(100_000);
            self.sender.send_to(&mut self.receiver, self.now, lose_every);
            self.receiver.send_to(&mut self.sender, self.now, u64::MAX);
            self.now = self.now + TICK;
        }
        self.receiver.fast.counters().bytes_received - before
    }
}

#[test]
fn a_paced_flow_keeps_its_rate() {
    for rate in [1_000_000, 50_000_000] {
        let received = Link::new(NonZeroU64::new(rate)).stream(Duration::from_millis(200), u64::MAX);
        assert!(received.abs_diff(rate / 5) <= rate / 500, "{received} bytes at {rate} a second");
    }
}

#[test]
fn a_paced_flow_names_its_next_turn_and_saves_up_little_while_idle() {
    let (mut link, late) =
        (Link::new(NonZeroU64::new(1_000_000)), Instant::default() + Duration::from_secs(10));
    link.sender.write(100_000);
    assert_eq!(link.sender.fast.poll_transmit(Medium::Wire, &mut link.sender.frames, late), 2);
    assert!(!link.sender.fast.wants_to_transmit(Medium::Wire));
    assert_eq!(link.sender.fast.poll_deadline(), Some(late + Duration::from_micros(1800)));
}

#[test]
fn packets_allocate_nothing_even_under_loss_and_pacing() {
    for rate in [None, NonZeroU64::new(500_000_000)] {
        let mut link = Link::new(rate);
        let before = ALLOCATIONS.get();
        let received = link.stream(Duration::from_millis(20), 50);
        assert_eq!(ALLOCATIONS.get(), before);
        assert!(before != 0 && received > 1 << 20 && link.sender.fast.counters().retransmissions > 10);
    }
}

/// Notes the payload of each frame, and the size that it is to be cut to if it is unfinished.
struct Cutter {
    buffer: Vec<u8>,
    frames: Vec<(usize, Option<u16>)>,
}

impl Cutter {
    const HEADERS: usize = 66;

    fn take(host: &mut Host) -> Vec<(usize, Option<u16>)> {
        let mut cutter = Self { buffer: vec![0; 8000], frames: Vec::new() };
        let segments = host.fast.poll_transmit(Medium::Wire, &mut cutter, Instant::default());
        assert_eq!(segments, cutter.frames.iter().map(|frame| frame.0.div_ceil(MSS.into())).sum());
        cutter.frames
    }
}

impl FrameSink for Cutter {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.buffer[..1514])
    }

    fn commit(&mut self, len: usize) {
        self.frames.push((len - Self::HEADERS, None));
    }

    fn offloads(&self) -> Offloads {
        Offloads { checksum_v4: true, checksum_v6: true, longest_v4: 8000, longest_v6: 0, largest_mss: MSS }
    }

    fn next_long_frame(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.buffer)
    }

    fn commit_unfinished(&mut self, len: usize, mss: u16) {
        self.frames.push((len - Self::HEADERS, Some(mss)));
    }
}

#[test]
fn a_device_that_cuts_is_given_whole_segments_within_the_turn_and_the_window() {
    let mut sender = Link::new(None).sender;
    sender.write(100);
    assert_eq!(Cutter::take(&mut sender), [(100, None)]);
    sender.write(2500);
    assert_eq!(Cutter::take(&mut sender), [(2500, Some(MSS))]);
    sender.write(100_000);
    assert_eq!(
        Cutter::take(&mut sender),
        [7000, 7000, 2000, 7000, 7000, 2000, 5000].map(|len| (len, Some(MSS)))
    );
}

#[test]
fn a_paced_flow_leaves_a_device_nothing_to_cut() {
    let mut sender = Link::new(NonZeroU64::new(1_000_000)).sender;
    sender.write(100_000);
    assert_eq!(Cutter::take(&mut sender), [(1000, Some(MSS)); 2]);
}
