//! A thread that runs shards, and has no control work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use tasio_dataplane::QueueId;

use super::bell_of;
use super::bundle::{self, Bundle};
use super::kicks::Slices;
use super::post::{Instruction, Load, News, Post};
use super::steering::Steering;
use crate::event_source::EventSource;
use crate::waiters::Waiters;
use crate::worker::{Worker, WorkerIo};

/// How long the thread keeps the waiters that it has looked up, which may have been removed since.
const WAITERS_KEPT: Duration = Duration::from_millis(10);

pub(super) struct WorkerThread {
    core: u8,
    io: WorkerIo,
    waiters: Waiters,
    slices: Slices,
    post: Arc<Post>,
    /// By queue. Those that are missing are another thread's.
    bundles: Vec<Option<Box<Bundle>>>,
    /// The first worker has it, if the device has only one queue.
    steering: Option<Steering>,
    /// The queue that sends first. They take turns, or one could keep a full device to itself.
    first_to_send: usize,
    forgot_waiters_at: Instant,
    has_lost_device: bool,
    must_stop: bool,
}

impl WorkerThread {
    pub(super) fn new(
        core: u8,
        io: WorkerIo,
        waiters: Waiters,
        post: Arc<Post>,
        queues: usize,
        steering: Option<Steering>,
    ) -> Self {
        Self {
            core,
            forgot_waiters_at: io.now,
            io,
            waiters,
            slices: Slices::default(),
            post,
            bundles: (0..queues).map(|_| None).collect(),
            steering,
            first_to_send: 0,
            has_lost_device: false,
            must_stop: false,
        }
    }

    pub(super) fn run(mut self) {
        self.advance_clock(Instant::now());
        self.run_until_stopped();
        while self.transmit() {}
    }

    /// Starts running a shard.
    pub(super) fn take(&mut self, mut bundle: Box<Bundle>) -> std::io::Result<()> {
        bundle.queue.take_if(|_| self.has_lost_device);
        bundle.arrive(&self.io, bell_of(self.core))?;
        let index = bundle.id.index();
        self.bundles[index] = Some(bundle);
        Ok(())
    }

    fn hand_over(&mut self, queue: QueueId, to: u8) {
        let bundle = self.bundles[queue.index()].take().expect("a queue makes one move at a time");
        bundle.leave(&self.io);
        if let Some(steering) = &mut self.steering {
            steering.use_relay(queue);
        }
        self.post.instruct(to, Instruction::Take(bundle));
    }

    #[cold]
    fn follow(&mut self, instruction: Instruction) {
        match instruction {
            Instruction::Fetch { queue, from } => {
                self.post.instruct(from, Instruction::HandOver { queue, to: self.core })
            }
            Instruction::HandOver { queue, to } => self.hand_over(queue, to),
            Instruction::Take(bundle) => {
                let queue = bundle.id;
                self.take(bundle).expect("the kernel has no memory for a queue's descriptors");
                self.post.report(News::Migrated(queue));
            }
            Instruction::DropDevice => {
                self.has_lost_device = true;
                self.steering = None;
                self.bundles.iter_mut().flatten().for_each(|bundle| bundle.queue = None);
            }
            Instruction::Stop => self.must_stop = true,
        }
    }

    /// Takes a burst of frames from each queue, and returns the length of the longest.
    #[inline]
    fn receive(&mut self) -> usize {
        let Self { io, waiters, bundles, steering, .. } = self;
        let steered = steering.as_mut().map_or(0, |steering| {
            steering.receive(|queue, frames| {
                let bundle = bundles[queue.index()].as_mut().expect("only this thread's shards are direct");
                bundle::handle_frames(&mut bundle.shard, frames, &io.tap, waiters);
            })
        });
        bundles.iter_mut().flatten().map(|bundle| bundle.receive(&io.tap, waiters)).fold(steered, usize::max)
    }

    #[inline]
    fn transmit(&mut self) -> bool {
        let mut sent = false;
        for index in (self.first_to_send..self.bundles.len()).chain(0..self.first_to_send) {
            if let Some(bundle) = &mut self.bundles[index] {
                let device = self.steering.as_mut().and_then(|steering| steering.device_for(bundle.id));
                sent |= bundle.transmit(device, &mut self.io.tap, &mut self.waiters);
                bundle.send_reports();
                if let Some(steering) = self.steering.as_mut().filter(|_| bundle.shard.is_congested()) {
                    steering.use_relay(bundle.id);
                }
            }
            sent |= self.steering.as_mut().is_some_and(|steering| steering.relay(index));
        }
        if let Some(steering) = &mut self.steering {
            steering.device.flush();
            self.first_to_send = (self.first_to_send + usize::from(sent)) % self.bundles.len();
        }
        sent
    }
}

impl Worker for WorkerThread {
    fn io(&mut self) -> &mut WorkerIo {
        &mut self.io
    }

    fn waiters(&mut self) -> &mut Waiters {
        &mut self.waiters
    }

    fn must_stop(&self) -> bool {
        self.must_stop
    }

    #[inline]
    fn pass(&mut self) -> bool {
        self.io.tap.refresh();
        let mut worked = false;
        while let Some(instruction) = self.post.poll_instruction(self.core) {
            self.follow(instruction);
            self.advance_clock(self.io.now);
            worked = true;
        }
        for bundle in self.bundles.iter_mut().flatten() {
            worked |= bundle.take_orders(&mut self.waiters, &mut self.slices, self.io.now);
        }
        let received = self.receive();
        self.io.note_burst(received);
        worked |= self.transmit();
        self.waiters.ring();
        worked || received != 0
    }

    #[inline]
    fn handle_time(&mut self, now: tasio_fastpath::Instant) {
        for bundle in self.bundles.iter_mut().flatten() {
            bundle.shard.handle_time(now, &mut self.waiters);
        }
        if let Some(mut sample) = self.io.poll_load() {
            let bundles = self.bundles.iter().flatten();
            sample.shards.extend(bundles.clone().map(|bundle| (bundle.id, bundle.shard.counters())));
            let queues = match &self.steering {
                Some(steering) => vec![(None, steering.device.counters())],
                None => bundles
                    .filter_map(|bundle| Some((Some(bundle.id), bundle.queue.as_ref()?.counters())))
                    .collect(),
            };
            let steering = self.steering.as_ref().map(|steering| steering.counters);
            self.post.report(News::Load(Load { core: self.core, sample, queues, steering }));
        }
    }

    fn poll_deadline(&self) -> Option<tasio_fastpath::Instant> {
        self.bundles.iter().flatten().filter_map(|bundle| bundle.shard.poll_deadline()).min()
    }

    fn handle_events(&mut self, events: &[epoll::Event]) {
        let now = self.io.now;
        for event in events {
            match EventSource::from(event.data) {
                EventSource::Wake(client) => {
                    self.bundles.iter_mut().flatten().for_each(|bundle| bundle.kicks.handle_bell(client, now))
                }
                EventSource::Queue(id) => {
                    if let Some(queue) =
                        self.bundles[id.index()].as_mut().and_then(|it| it.queue.as_deref_mut())
                    {
                        queue.handle_readable();
                        if id == QueueId(0) {
                            self.post.note_carrier(queue.carrier());
                        }
                    }
                }
                EventSource::Device => {
                    if let Some(steering) = &mut self.steering {
                        steering.device.handle_readable();
                        self.post.note_carrier(steering.device.carrier());
                    }
                }
                _ => {}
            }
        }
        self.bundles.iter_mut().flatten().for_each(|bundle| bundle.kicks.stop_polling_quiet(now));
        self.slices.retain(|_, slice| slice.is_overrun(now));
        if now - self.forgot_waiters_at >= WAITERS_KEPT {
            self.forgot_waiters_at = now;
            self.waiters.forget();
        }
    }

    fn announce_sleep(&mut self, timeout: &mut Option<Duration>) -> bool {
        if timeout.is_none_or(|timeout| timeout > WAITERS_KEPT) {
            self.waiters.forget();
        }
        !self.post.has_instruction(self.core)
            && self.bundles.iter_mut().flatten().all(|bundle| {
                bundle.announce_sleep(self.steering.as_mut().and_then(|it| it.device_for(bundle.id)))
            })
            && self.steering.as_mut().is_none_or(Steering::announce_sleep)
    }

    fn cancel_sleep(&mut self) {
        self.bundles.iter_mut().flatten().for_each(|bundle| bundle.cancel_sleep());
        if let Some(steering) = &mut self.steering {
            steering.device.woke();
        }
    }

    fn lend_cpu(&mut self) -> bool {
        let has_work = self.waiters.is_worth_lending();
        self.bundles.iter().flatten().any(|bundle| bundle.kicks.lend_cpu(has_work))
    }
}
