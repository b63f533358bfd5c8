//! A node's cores as threads on virtual time: each pass takes a while, and so do messages and sending.

use std::collections::VecDeque;
use std::time::Duration;

use tasio_dataplane::{Core, CoreDriver, MessageBatch, SecondaryCore};
use tasio_fastpath::{BURST, Instant, Medium};
use tasio_slowpath::SlowPath;
use tasio_wire::{ETHERNET_HEADER_LEN, FlowGroup, FrameSink};

use crate::{FakeHost, Random};

/// How a device spreads frames over the cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queues {
    /// All arrive at the first.
    One,
    /// Each connection's arrive at one that the device has chosen.
    Fixed,
    /// Each group's arrive where the service says.
    Steered,
}

/// The machine that a node with several cores runs on.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// Its device.
    pub queues: Queues,
    /// What each frame received or sent costs a core, and each batch.
    pub cost: Duration,
    /// One pass in eight is followed by a stall of up to this, and as many frames leave that late.
    pub stall: Duration,
    /// For the stalls.
    pub seed: u64,
}

impl Default for Hardware {
    fn default() -> Self {
        Self { queues: Queues::Steered, cost: Duration::from_nanos(500), stall: Duration::ZERO, seed: 0 }
    }
}

/// A transmit ring, and the buffer for its next frame.
pub(crate) struct Ring<'a> {
    pub(crate) frames: &'a mut VecDeque<Vec<u8>>,
    pub(crate) most: usize,
    pub(crate) next: &'a mut [u8],
}

impl FrameSink for Ring<'_> {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        (self.frames.len() < self.most).then_some(self.next)
    }

    fn commit(&mut self, len: usize) {
        self.frames.push_back(self.next[..len].to_vec());
    }
}

/// What is on its way, with the time when it is there.
type InTransit<T> = VecDeque<(Instant, T)>;

fn pop_due<T>(queue: &mut InTransit<T>, now: Instant) -> Option<T> {
    queue.front().filter(|first| first.0 <= now)?;
    queue.pop_front().map(|first| first.1)
}

#[derive(Default)]
struct Thread {
    /// The first thread's is in the slow path.
    core: Option<Core>,
    busy_until: Instant,
    received: VecDeque<Vec<u8>>,
    /// That has no limit, so its capacity is the most that it has held.
    capacity: usize,
    sending: InTransit<Vec<u8>>,
    /// With the sender of each batch.
    messages: InTransit<(usize, MessageBatch)>,
}

pub(crate) struct Threads {
    all: Vec<Thread>,
    hardware: Hardware,
    table: [u8; FlowGroup::COUNT],
    frame: Vec<u8>,
    random: Random,
}

impl Threads {
    pub(crate) fn new(paths: &SlowPath<FakeHost>, hardware: Hardware) -> Self {
        let config = paths.config();
        let count = config.scaling.as_ref().map_or(1, |scaling| scaling.cores.get());
        let thread =
            |index| Thread { core: (index != 0).then(|| paths.core().secondary()), ..Thread::default() };
        let queue =
            |group: usize| if hardware.queues == Queues::Fixed { group % usize::from(count) } else { 0 };
        Self {
            all: (0..count).map(thread).collect(),
            hardware,
            table: std::array::from_fn(|group| queue(group).try_into().unwrap()),
            frame: vec![0; ETHERNET_HEADER_LEN + usize::from(config.mtu)],
            random: Random(hardware.seed),
        }
    }

    pub(crate) fn receive(&mut self, frame: Vec<u8>) {
        let queue = FlowGroup::of_frame(&frame).map_or(0, |group| self.table[group.index()]);
        let thread = &mut self.all[usize::from(queue)];
        thread.received.push_back(frame);
        thread.capacity = thread.capacity.max(thread.received.len());
    }

    pub(crate) fn longest_queue(&self) -> usize {
        self.all.iter().map(|thread| thread.received.len()).max().unwrap_or(0)
    }

    /// The threads that this one sends messages to.
    fn peers(&self, index: usize) -> std::ops::Range<usize> {
        if index == 0 { 1..self.all.len() } else { 0..1 }
    }

    fn next_pass(&self, index: usize, paths: &SlowPath<FakeHost>) -> Option<Instant> {
        let thread = &self.all[index];
        let core = thread.core.as_ref().unwrap_or(paths.core());
        let has_work = core.wants_to_transmit(Medium::Wire)
            || core.router.wants_to_steer()
            || self.peers(index).any(|to| core.has_messages(to));
        let at_once = (has_work || !thread.received.is_empty()).then_some(Instant::default());
        let own = if index == 0 { paths.poll_deadline() } else { core.poll_deadline() };
        let next = [at_once, own, thread.messages.front().map(|first| first.0)].into_iter().flatten().min();
        next.map(|next| next.max(thread.busy_until))
    }

    pub(crate) fn deadline(&self, paths: &SlowPath<FakeHost>) -> Option<Instant> {
        let leaving = self.all.iter().filter_map(|thread| Some(thread.sending.front()?.0));
        (0..self.all.len()).filter_map(|index| self.next_pass(index, paths)).chain(leaving).min()
    }

    /// Gives a pass to each thread that is due one, and puts the frames that have left on the `wire`.
    pub(crate) fn run(&mut self, paths: &mut SlowPath<FakeHost>, now: Instant, wire: &mut VecDeque<Vec<u8>>) {
        // A core that waits for its queue to drain puts its deadline off whenever its clock moves.
        let was_first_due = self.next_pass(0, paths).is_some_and(|due| due <= now);
        // Clients' calls go straight to the slow path, and need its clock.
        paths.handle_time(now);
        for index in 0..self.all.len() {
            wire.extend(std::iter::from_fn(|| pop_due(&mut self.all[index].sending, now)));
            if index == 0 && was_first_due || self.next_pass(index, paths).is_some_and(|due| due <= now) {
                match self.all[index].core.take() {
                    None => self.pass(index, paths, now),
                    Some(core) => {
                        let mut driver = SecondaryCore { core, notifier: &mut paths.env.host };
                        driver.handle_time(now);
                        self.pass(index, &mut driver, now);
                        self.all[index].core = Some(driver.core);
                    }
                }
            }
        }
    }

    fn stall(&mut self) -> Duration {
        let stalls = self.random.percent(12.5);
        if stalls { self.hardware.stall.mul_f64(self.random.fraction()) } else { Duration::ZERO }
    }

    /// One pass of a thread, in the order of the service's worker loop.
    fn pass(&mut self, index: usize, driver: &mut impl CoreDriver, now: Instant) {
        let thread = &mut self.all[index];
        let mut batches = 0;
        while let Some((from, mut batch)) = pop_due(&mut thread.messages, now) {
            driver.handle_messages(from, &mut batch);
            batches += 1;
        }
        self.table =
            driver.poll_steering().filter(|_| self.hardware.queues == Queues::Steered).unwrap_or(self.table);
        let received = (!driver.core().is_congested()).then_some(thread.received.len().min(BURST));
        if let Some(count) = received {
            let burst = Vec::from_iter(thread.received.drain(..count));
            driver.handle_frames(&Vec::from_iter(burst.iter().map(Vec::as_slice)), Medium::Wire);
        }
        let mut sent = VecDeque::new();
        driver
            .poll_transmit(Medium::Wire, &mut Ring { frames: &mut sent, most: BURST, next: &mut self.frame });
        driver.handle_queue(received, thread.capacity, || thread.sending.is_empty() && sent.is_empty());
        let time = self.hardware.cost * (batches + received.unwrap_or(0) + sent.len()).try_into().unwrap();
        let (core, _) = driver.parts();
        for to in self.peers(index) {
            let mut batch = MessageBatch::default();
            if core.poll_messages(to, &mut batch) {
                self.all[to].messages.push_back((now + time, (index, batch)));
            }
        }
        if !time.is_zero() {
            core.handle_work(time);
        }
        let leaves = now + time + self.stall();
        self.all[index].sending.extend(sent.into_iter().map(|frame| (leaves, frame)));
        self.all[index].busy_until = now + time + self.stall();
    }
}
