//! A node's cores as threads on virtual time: each turn takes a while, and so do mail and sending.

use std::collections::VecDeque;
use std::time::Duration;

use tasio_fastpath::{BURST, Instant, Medium};
use tasio_slowpath::{Config, Core, Parcel, SlowPath};
use tasio_wire::{ETHERNET_HEADER_LEN, FlowGroup};

use crate::node::Ring;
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
    /// What each frame received or sent costs a core, and each parcel.
    pub cost: Duration,
    /// One turn in eight is followed by a stall of up to this, and as many frames leave that late.
    pub stall: Duration,
    /// For the stalls.
    pub seed: u64,
}

impl Default for Hardware {
    fn default() -> Self {
        Self { queues: Queues::Steered, cost: Duration::from_nanos(500), stall: Duration::ZERO, seed: 0 }
    }
}

/// What is on its way, with the time when it is there.
type Lane<T> = VecDeque<(Instant, T)>;

fn pop_due<T>(lane: &mut Lane<T>, now: Instant) -> Option<T> {
    lane.front().filter(|first| first.0 <= now)?;
    lane.pop_front().map(|first| first.1)
}

#[derive(Default)]
struct Thread {
    /// The first thread's is in the slow path.
    core: Option<Core>,
    busy_until: Instant,
    received: VecDeque<Vec<u8>>,
    /// That has no limit, so its capacity is the most that it has held.
    capacity: usize,
    sending: Lane<Vec<u8>>,
    /// With the sender of each parcel.
    mail: Lane<(usize, Parcel)>,
}

/// What a turn has made.
#[derive(Default)]
struct Output {
    frames: VecDeque<Vec<u8>>,
    /// With the receiver of each parcel.
    mail: Vec<(usize, Parcel)>,
    /// How many frames and parcels it took in.
    taken: usize,
}

pub(crate) struct Threads {
    all: Vec<Thread>,
    hardware: Hardware,
    table: [u8; FlowGroup::COUNT],
    frame: Vec<u8>,
    random: Random,
}

impl Thread {
    fn take_burst(&mut self, is_congested: bool, handle: impl FnOnce(&[&[u8]])) -> Option<usize> {
        let count = (!is_congested).then_some(self.received.len().min(BURST))?;
        let burst: Vec<_> = self.received.drain(..count).collect();
        handle(&burst.iter().map(Vec::as_slice).collect::<Vec<_>>());
        Some(count)
    }

    fn deadline(&self, own: Option<Instant>, has_work: bool) -> Option<Instant> {
        let at_once = (has_work || !self.received.is_empty()).then_some(Instant::default());
        let next = [at_once, own, self.mail.front().map(|first| first.0)].into_iter().flatten().min();
        next.map(|next| next.max(self.busy_until))
    }
}

impl Threads {
    pub(crate) fn new(config: &Config, hardware: Hardware) -> Self {
        let count = config.scaling.as_ref().map_or(1, |scaling| scaling.cores.get());
        let thread = |index| Thread { core: (index != 0).then(|| Core::new(config)), ..Thread::default() };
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

    fn next_turn(&self, index: usize, paths: &SlowPath<FakeHost>) -> Option<Instant> {
        let thread = &self.all[index];
        match &thread.core {
            Some(core) => thread.deadline(core.poll_deadline(), core.wants_to_transmit() || core.has_mail()),
            None => {
                let has_mail = paths.wants_to_steer() || (1..self.all.len()).any(|to| paths.has_mail(to));
                thread.deadline(paths.poll_deadline(), has_mail || paths.wants_to_transmit(Medium::Wire))
            }
        }
    }

    pub(crate) fn deadline(&self, paths: &SlowPath<FakeHost>) -> Option<Instant> {
        let leaving = self.all.iter().filter_map(|thread| Some(thread.sending.front()?.0));
        (0..self.all.len()).filter_map(|index| self.next_turn(index, paths)).chain(leaving).min()
    }

    /// Gives a turn to each thread that is due one, and puts the frames that have left on the `wire`.
    pub(crate) fn run(&mut self, paths: &mut SlowPath<FakeHost>, now: Instant, wire: &mut VecDeque<Vec<u8>>) {
        // Clients' calls go straight to the slow path, and need its clock.
        paths.handle_time(now);
        for index in 0..self.all.len() {
            wire.extend(std::iter::from_fn(|| pop_due(&mut self.all[index].sending, now)));
            if self.next_turn(index, paths).is_some_and(|due| due <= now) {
                let output =
                    if index == 0 { self.first_turn(paths, now) } else { self.turn(index, paths, now) };
                let time = self.hardware.cost * (output.taken + output.frames.len()).try_into().unwrap();
                match &mut self.all[index].core {
                    _ if time.is_zero() => {}
                    Some(core) => core.handle_work(time),
                    None => paths.handle_work(time),
                }
                self.send(index, output, now + time);
            }
        }
    }

    fn stall(&mut self) -> Duration {
        if self.random.percent(12.5) {
            self.hardware.stall.mul_f64(self.random.fraction())
        } else {
            Duration::ZERO
        }
    }

    fn send(&mut self, from: usize, output: Output, done: Instant) {
        for (to, parcel) in output.mail {
            self.all[to].mail.push_back((done, (from, parcel)));
        }
        let leaves = done + self.stall();
        self.all[from].sending.extend(output.frames.into_iter().map(|frame| (leaves, frame)));
        self.all[from].busy_until = done + self.stall();
    }

    fn first_turn(&mut self, paths: &mut SlowPath<FakeHost>, now: Instant) -> Output {
        let (mut output, cores, thread) = (Output::default(), self.all.len(), &mut self.all[0]);
        while let Some((from, mut parcel)) = pop_due(&mut thread.mail, now) {
            paths.handle_mail(from, &mut parcel);
            output.taken += 1;
        }
        self.table =
            paths.poll_steering().filter(|_| self.hardware.queues == Queues::Steered).unwrap_or(self.table);
        let received =
            thread.take_burst(paths.is_congested(), |burst| paths.handle_frames(burst, Medium::Wire));
        paths.poll_transmit(
            Medium::Wire,
            &mut Ring { frames: &mut output.frames, most: BURST, next: &mut self.frame },
        );
        paths.handle_queue(received, thread.capacity, || {
            thread.sending.is_empty() && output.frames.is_empty()
        });
        for to in 1..cores {
            let mut parcel = Parcel::default();
            output.mail.extend(paths.poll_mail(to, &mut parcel).then_some((to, parcel)));
        }
        output.taken += received.unwrap_or(0);
        output
    }

    fn turn(&mut self, index: usize, paths: &mut SlowPath<FakeHost>, now: Instant) -> Output {
        let (mut output, thread, bells) = (Output::default(), &mut self.all[index], &mut paths.host);
        let mut core = thread.core.take().unwrap();
        core.handle_time(now, bells);
        while let Some((_, mut parcel)) = pop_due(&mut thread.mail, now) {
            core.handle_mail(&mut parcel, bells);
            output.taken += 1;
        }
        let received = thread.take_burst(core.is_congested(), |burst| core.handle_frames(burst, bells));
        core.poll_transmit(
            &mut Ring { frames: &mut output.frames, most: BURST, next: &mut self.frame },
            bells,
        );
        core.handle_queue(received, thread.capacity, || {
            thread.sending.is_empty() && output.frames.is_empty()
        });
        let mut parcel = Parcel::default();
        output.mail.extend(core.poll_mail(&mut parcel).then_some((0, parcel)));
        output.taken += received.unwrap_or(0);
        thread.core = Some(core);
        output
    }
}
