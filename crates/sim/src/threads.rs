//! A node's cores as threads on virtual time: each pass takes a while, and so do messages and sending.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tasio_dataplane::{CoreDriver, FromShard, Meter, QueueId, Shard, ToShard};
use tasio_fastpath::{BURST, Instant};
use tasio_queues::ContextMemory;
use tasio_slowpath::{Migration, SlowPath};
use tasio_wire::{ETHERNET_HEADER_LEN, FlowGroup, FrameSink};

use crate::{FakeHost, Random};

/// How a device spreads frames over its queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queues {
    /// It has one, and the first core steers in software.
    One,
    /// By a hash, which is offset by this much.
    Hashed(usize),
    /// A connection's frames come by the queue that it last sent on, as with a tap or Intel's flow director.
    Following,
}

/// The machine that a node with several cores runs on.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// Its device.
    pub queues: Queues,
    /// What each frame received or sent costs a core.
    pub frame_cost: Duration,
    /// What each message between two cores costs each of them. A client's kick is one, and so is a frame steered in software.
    pub message_cost: Duration,
    /// One pass in eight is followed by a stall of up to this, and as many frames leave that late.
    pub stall: Duration,
    /// For the stalls.
    pub seed: u64,
}

impl Hardware {
    /// A machine on which a frame costs this much, and a message half of that.
    pub fn at(frame_cost: Duration) -> Self {
        Self {
            queues: Queues::Hashed(0),
            frame_cost,
            message_cost: frame_cost / 2,
            stall: Duration::ZERO,
            seed: 0,
        }
    }

    fn time_for(&self, frames: usize, messages: usize) -> Duration {
        self.frame_cost * frames.try_into().unwrap() + self.message_cost * messages.try_into().unwrap()
    }
}

impl Default for Hardware {
    fn default() -> Self {
        Self::at(Duration::from_nanos(500))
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

/// One of the device's queues, and its shard.
struct Queue {
    id: QueueId,
    shard: Shard,
    core: usize,
    /// When it reaches that core, while it is on its way there.
    arrives: Option<Instant>,
    received: VecDeque<Vec<u8>>,
    sending: InTransit<Vec<u8>>,
    instructions: InTransit<ToShard>,
    reports: InTransit<FromShard>,
}

impl Queue {
    /// When it next needs a pass.
    fn deadline(&self, context: &ContextMemory) -> Option<Instant> {
        let has_work = self.shard.wants_to_transmit()
            || self.shard.has_messages()
            || !self.received.is_empty()
            || !context.kicks(self.id.kick_set()).unwrap().is_empty();
        let instructed = self.instructions.front().map(|first| first.0);
        let due = [has_work.then_some(Instant::default()), self.shard.poll_deadline(), instructed];
        self.arrives.or(due.into_iter().flatten().min())
    }
}

#[derive(Default)]
struct Core {
    busy_until: Instant,
    meter: Meter,
}

/// The slow path's thread takes its time from the last core.
pub(crate) struct Threads {
    pub(crate) hardware: Hardware,
    cores: Vec<Core>,
    queues: Vec<Queue>,
    /// The frames that the first core has yet to steer.
    unsteered: VecDeque<Vec<u8>>,
    last_sent_on: HashMap<FlowGroup, usize>,
    frame: Vec<u8>,
    random: Random,
}

impl Threads {
    pub(crate) fn new(paths: &SlowPath<FakeHost>, hardware: Hardware) -> Self {
        let scaling = paths.config().scaling.as_ref().expect("threads need a `Scaling`");
        let queue = |id| Queue {
            id,
            shard: paths.core().shard(id),
            core: 0,
            arrives: None,
            received: VecDeque::new(),
            sending: VecDeque::new(),
            instructions: VecDeque::new(),
            reports: VecDeque::new(),
        };
        Self {
            hardware,
            cores: (0..scaling.cores.get()).map(|_| Core::default()).collect(),
            queues: (0..scaling.queues).map(QueueId).map(queue).collect(),
            unsteered: VecDeque::new(),
            last_sent_on: HashMap::new(),
            frame: vec![0; ETHERNET_HEADER_LEN + usize::from(paths.config().mtu)],
            random: Random(hardware.seed),
        }
    }

    fn queue_for(&mut self, frame: &[u8]) -> &mut Queue {
        let group = FlowGroup::of_frame(frame).unwrap_or_default();
        let count = self.queues.len();
        let index = match self.hardware.queues {
            Queues::One => group.index(),
            Queues::Hashed(offset) => group.index() + offset,
            Queues::Following => self.last_sent_on.get(&group).copied().unwrap_or(group.index()),
        };
        &mut self.queues[index % count]
    }

    pub(crate) fn receive(&mut self, frame: Vec<u8>) {
        if self.hardware.queues == Queues::One {
            self.unsteered.push_back(frame);
        } else {
            self.queue_for(&frame).received.push_back(frame);
        }
    }

    pub(crate) fn longest_queue(&self) -> usize {
        self.queues.iter().map(|queue| queue.received.len()).fold(self.unsteered.len(), usize::max)
    }

    /// When each core's next pass is due.
    fn next_passes(&self, context: &ContextMemory) -> Vec<Option<Instant>> {
        let mut due = Vec::from_iter(self.cores.iter().map(|core| core.meter.deadline()));
        let steering = (!self.unsteered.is_empty()).then_some((0, Instant::default()));
        for (core, time) in
            self.queues.iter().filter_map(|it| Some((it.core, it.deadline(context)?))).chain(steering)
        {
            due[core] = Some(due[core].map_or(time, |due| due.min(time)));
        }
        due.into_iter().zip(&self.cores).map(|(due, core)| Some(due?.max(core.busy_until))).collect()
    }

    pub(crate) fn deadline(&self, paths: &SlowPath<FakeHost>, context: &ContextMemory) -> Option<Instant> {
        let in_transit = self.queues.iter().flat_map(|queue| {
            let unsent = paths.core().router.has_messages(queue.id).then_some(Instant::default());
            [queue.sending.front().map(|first| first.0), queue.reports.front().map(|first| first.0), unsent]
        });
        in_transit.chain(self.next_passes(context)).chain([paths.poll_deadline()]).flatten().min()
    }

    /// Gives a pass to each thread that is due one, and puts the frames that have left on the `wire`.
    pub(crate) fn run(
        &mut self,
        paths: &mut SlowPath<FakeHost>,
        context: &ContextMemory,
        now: Instant,
        wire: &mut VecDeque<Vec<u8>>,
    ) {
        for queue in &mut self.queues {
            while let Some(frame) = pop_due(&mut queue.sending, now) {
                self.last_sent_on.extend(FlowGroup::of_frame(&frame).map(|group| (group, queue.id.index())));
                wire.push_back(frame);
            }
        }
        self.control_pass(paths, now);
        for (core, due) in self.next_passes(context).into_iter().enumerate() {
            if due.is_some_and(|due| due <= now) {
                self.pass(core, paths, context, now);
            }
        }
    }

    fn stall(&mut self) -> Duration {
        let stalls = self.random.percent(12.5);
        if stalls { self.hardware.stall.mul_f64(self.random.fraction()) } else { Duration::ZERO }
    }

    /// Takes time from a core for another thread's sake.
    fn charge(&mut self, core: usize, messages: usize, now: Instant) {
        let time = self.hardware.time_for(0, messages);
        let Core { busy_until, meter } = &mut self.cores[core];
        *busy_until = now.max(*busy_until) + time;
        if messages != 0 && meter.deadline().is_some() {
            meter.note_work(time, now);
        }
    }

    fn control_pass(&mut self, paths: &mut SlowPath<FakeHost>, now: Instant) {
        paths.handle_time(now);
        let mut messages = 0;
        for queue in &mut self.queues {
            while let Some(mut batch) = pop_due(&mut queue.reports, now) {
                messages += batch.count();
                paths.handle_messages(queue.id, &mut batch);
            }
        }
        while let Some(Migration { queue, from, to }) = paths.poll_migration() {
            // The old core hands the queue over between two passes.
            let leaves = now.max(self.cores[usize::from(from)].busy_until) + self.stall();
            let queue = &mut self.queues[queue.index()];
            assert_eq!((queue.core, queue.arrives), (from.into(), None));
            queue.core = to.into();
            queue.arrives = Some(leaves + self.hardware.time_for(0, 6));
            messages += 1;
        }
        for queue in self.queues.iter_mut() {
            if paths.core().router.has_messages(queue.id) {
                let mut batch = ToShard::default();
                paths.env.core.poll_messages(queue.id, &mut batch);
                messages += batch.count();
                queue.instructions.push_back((now + self.hardware.message_cost, batch));
            }
        }
        self.charge(self.cores.len() - 1, messages, now);
    }

    /// Steers a burst in software, and returns how many of its frames went to other cores.
    fn steer(&mut self) -> usize {
        let burst = Vec::from_iter(self.unsteered.drain(..self.unsteered.len().min(BURST)));
        let mut relayed = 0;
        for frame in burst {
            let queue = self.queue_for(&frame);
            queue.received.push_back(frame);
            relayed += usize::from(queue.core != 0);
        }
        relayed
    }

    /// One pass of a worker, in the order of the service's loop.
    fn pass(&mut self, core: usize, paths: &mut SlowPath<FakeHost>, context: &ContextMemory, now: Instant) {
        let mut time = Duration::ZERO;
        if core == 0 {
            let relayed = self.steer();
            time += self.hardware.time_for(0, relayed);
        }
        let is_relayed = self.hardware.queues == Queues::One && core != 0;
        let mut has_backlog = false;
        let mut relayed = 0;
        let lateness = self.stall();
        for queue in self.queues.iter_mut().filter(|queue| queue.core == core) {
            if queue.arrives.take_if(|&mut arrives| arrives <= now).is_some() {
                paths.handle_migrated(queue.id);
                time += self.hardware.time_for(0, 2);
            } else if queue.arrives.is_some() {
                continue;
            }
            let (shard, host) = (&mut queue.shard, &mut paths.env.host);
            shard.handle_time(now, host);
            let mut messages = 0;
            while let Some(mut batch) = pop_due(&mut queue.instructions, now) {
                messages += batch.count();
                shard.handle_messages(&mut batch, host);
            }
            messages += shard.handle_kicks(context.kicks(queue.id.kick_set()).unwrap()) as usize;
            let burst = Vec::from_iter(queue.received.drain(..queue.received.len().min(BURST)));
            has_backlog |= burst.len() == BURST;
            shard.handle_frames(&Vec::from_iter(burst.iter().map(Vec::as_slice)), host);
            let mut sent = VecDeque::new();
            shard.poll_transmit(&mut Ring { frames: &mut sent, most: BURST, next: &mut self.frame }, host);
            let mut reports = FromShard::default();
            shard.poll_messages(&mut reports);
            let frames = burst.len() + sent.len();
            time += self
                .hardware
                .time_for(frames, messages + reports.count() + if is_relayed { frames } else { 0 });
            relayed += if is_relayed { sent.len() } else { 0 };
            queue.sending.extend(sent.into_iter().map(|frame| (now + time + lateness, frame)));
            if reports.count() != 0 {
                queue.reports.push_back((now + time, reports));
            }
        }
        self.charge(0, relayed, now);
        let stall = self.stall();
        let Core { busy_until, meter } = &mut self.cores[core];
        *busy_until = now + time + stall;
        let sample = meter.poll_sample(now);
        meter.note_backlog(has_backlog, now);
        if !time.is_zero() {
            meter.note_work(time, now);
        }
        if let Some(mut sample) = sample {
            let own = self.queues.iter().filter(|queue| queue.core == core && queue.arrives.is_none());
            sample.shards.extend(own.map(|queue| (queue.id, queue.shard.counters())));
            paths.handle_load(core, sample);
            // If reports counted as work, there would always be more load to report.
            for core in [core, self.cores.len() - 1] {
                self.cores[core].busy_until =
                    now.max(self.cores[core].busy_until) + self.hardware.message_cost;
            }
        }
    }
}
