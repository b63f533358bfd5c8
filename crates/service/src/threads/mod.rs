//! The worker threads of a service with several cores, as its first thread sees them.
//!
//! The flows of each of the device's queues are a shard, which is in a `bundle` with that queue. A `worker_thread` runs any
//! number of bundles. The first thread keeps the control work, and no established flow's frame or kick passes through it.

mod bundle;
mod kicks;
mod post;
mod relay;
mod steering;
mod worker_thread;

use std::io;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

use foldhash::HashMap;
use rustix::event::epoll;
use tasio_dataplane::{Core, CoreDriver, Meter, QueueId};
use tasio_nic::{DeviceCounters, Queue};
use tasio_queues::{ClientId, Context};
use tasio_slowpath::{Migration, SlowPath};

use self::bundle::{Bundle, Channels};
use self::kicks::ClientChange;
pub(crate) use self::kicks::Kicker;
use self::post::{Instruction, Load, News, Post};
use self::steering::{Steering, SteeringCounters};
use self::worker_thread::WorkerThread;
use crate::capture::Captures;
use crate::cpus;
use crate::event_source::EventSource;
use crate::machine::Machine;
use crate::worker::WorkerIo;

/// Which of a client's bells wakes a worker. The first bell is the first thread's.
fn bell_of(core: u8) -> u8 {
    1 + core % u8::try_from(Context::MAX_WORKER_BELLS).unwrap_or(u8::MAX)
}

struct Thread {
    epoll: OwnedFd,
    handle: JoinHandle<()>,
    was_told_to_stop: bool,
}

pub(crate) struct Threads {
    workers: Vec<Thread>,
    shards: Vec<Arc<Channels>>,
    post: Arc<Post>,
    queue_counters: HashMap<Option<QueueId>, DeviceCounters>,
    pub(crate) steering: SteeringCounters,
    /// The device's carrier, if its queues have seen that change.
    pub(crate) new_carrier: Option<Option<u64>>,
    /// Whether one has panicked, and its connections are stuck.
    pub(crate) has_failed: bool,
    is_stopping: bool,
}

impl Threads {
    /// Starts a thread on each of `cpus`. The first has all the shards.
    pub(crate) fn start(
        cpus: &[usize],
        mut queues: Vec<Box<dyn Queue>>,
        first: &WorkerIo,
        paths: &SlowPath<Machine>,
        captures: &Captures,
    ) -> io::Result<Self> {
        let new_io = |_| WorkerIo::new(captures.tap(), first.started, Some(Meter::default()));
        let ios = cpus.iter().map(new_io).collect::<io::Result<Vec<_>>>()?;
        let count = paths.config().scaling.as_ref().map_or(0, |scaling| scaling.queues);
        let mut threads = Self {
            workers: Vec::new(),
            shards: (0..count).map(|_| Channels::new(&first.waker)).collect::<io::Result<_>>()?,
            post: Arc::new(Post::new(&first.waker, ios.iter().map(|io| &io.waker))),
            queue_counters: HashMap::default(),
            steering: SteeringCounters::default(),
            new_carrier: None,
            has_failed: false,
            is_stopping: false,
        };
        let mut steering = None;
        if queues.len() == 1 {
            let device = queues.remove(0);
            ios[0].watch_queue(&*device, EventSource::Device)?;
            let relays = threads
                .shards
                .iter()
                .map(|shard| relay::pair(paths.config().mtu.into(), &shard.waker, &ios[0].waker));
            let ports;
            (queues, ports) = relays.map(|(relay, port)| (Box::new(relay) as _, port)).unzip();
            steering = Some(Steering::new(device, ports));
        }
        for ((core, &cpu), io) in (0..).zip(cpus).zip(ios) {
            let epoll = io.epoll.try_clone()?;
            let waiters = paths.env.host.waiters.share();
            let mut thread =
                WorkerThread::new(core, io, waiters, threads.post.clone(), count.into(), steering.take());
            for ((id, queue), channels) in (0..).map(QueueId).zip(queues.drain(..)).zip(&threads.shards) {
                thread.take(Box::new(Bundle::new(id, paths.core().shard(id), queue, channels.clone())))?;
            }
            let post = threads.post.clone();
            let handle = std::thread::Builder::new().name(format!("tasio-{core}")).spawn(move || {
                // The CPU was available a moment ago. If it has just gone, any other will do.
                let _ = cpus::confine(None, &[cpu]);
                if catch_unwind(AssertUnwindSafe(|| thread.run())).is_err() {
                    post.report(News::Panicked);
                }
            })?;
            threads.workers.push(Thread { epoll, handle, was_told_to_stop: false });
        }
        Ok(threads)
    }

    /// How many shards there are.
    pub(crate) fn shards(&self) -> usize {
        self.shards.len()
    }

    /// How many bells each client needs for them.
    pub(crate) fn bells(&self) -> usize {
        self.workers.len().min(Context::MAX_WORKER_BELLS)
    }

    /// Each worker's epoll set, with its own among a client's `bells`.
    fn listeners<'a>(&'a self, bells: &'a [OwnedFd]) -> impl Iterator<Item = (&'a OwnedFd, &'a OwnedFd)> {
        (0..).zip(&self.workers).map(|(core, thread)| (&thread.epoll, &bells[usize::from(bell_of(core))]))
    }

    /// Lets a client kick the shards.
    pub(crate) fn add_client(&self, client: &Kicker, bells: &[OwnedFd]) -> io::Result<()> {
        for (set, bell) in self.listeners(bells) {
            epoll::add(
                set,
                bell,
                EventSource::Wake(client.id).into(),
                epoll::EventFlags::IN | epoll::EventFlags::ET,
            )?;
        }
        self.tell_shards(|| ClientChange::Add(client.clone()));
        Ok(())
    }

    pub(crate) fn remove_client(&self, id: ClientId, bells: &[OwnedFd]) {
        // The client shares these files, so closing ours might not take them out of the sets.
        self.listeners(bells).for_each(|(set, bell)| _ = epoll::delete(set, bell));
        self.tell_shards(|| ClientChange::Remove(id));
    }

    fn tell_shards(&self, change: impl Fn() -> ClientChange) {
        self.shards.iter().for_each(|shard| shard.clients.push(change()));
        self.shards.iter().for_each(|shard| shard.waker.ring());
    }

    fn each_shard(&self) -> impl Iterator<Item = (QueueId, &Channels)> {
        (0..).map(QueueId).zip(self.shards.iter().map(|shard| &**shard))
    }

    /// Gives the slow path what the workers have for it, and starts the migrations that it wants. Returns true if a shard had
    /// anything.
    #[inline]
    pub(crate) fn take_news(&mut self, paths: &mut SlowPath<Machine>) -> bool {
        while let Some(news) = self.post.poll_news() {
            match news {
                News::Load(Load { core, sample, queues, steering }) => {
                    paths.handle_load(core.into(), sample);
                    self.queue_counters.extend(queues);
                    self.steering = steering.unwrap_or(self.steering);
                }
                News::Migrated(queue) => paths.handle_migrated(queue),
                News::Carrier(carrier) => self.new_carrier = Some(carrier),
                News::Panicked => self.has_failed = true,
            }
        }
        while let Some(Migration { queue, from, to }) =
            (!self.is_stopping).then(|| paths.poll_migration()).flatten()
        {
            self.post.instruct(to, Instruction::Fetch { queue, from });
        }
        let mut had_any = false;
        for (queue, shard) in self.each_shard() {
            had_any |= shard.reports.receive_all(|batch| paths.handle_messages(queue, batch));
        }
        had_any
    }

    /// Sends the shards their messages. Returns true if any went.
    #[inline]
    pub(crate) fn send_messages(&self, core: &mut Core) -> bool {
        let mut sent = false;
        for (queue, shard) in self.each_shard() {
            sent |= core.router.has_messages(queue)
                && shard.instructions.send_with(|batch| core.poll_messages(queue, batch));
        }
        sent
    }

    /// Whether messages can be exchanged now. If not, the workers wake the first thread when they can.
    pub(crate) fn have_work(&self, core: &Core) -> bool {
        self.post.has_news()
            || self.each_shard().any(|(queue, shard)| {
                !shard.reports.is_empty() || core.router.has_messages(queue) && shard.instructions.has_room()
            })
    }

    /// What each queue had carried at its thread's last tick.
    pub(crate) fn counters(&self) -> impl Iterator<Item = DeviceCounters> {
        self.queue_counters.values().copied()
    }

    /// Has them close the device's queues.
    pub(crate) fn drop_device(&self) {
        (0..).zip(&self.workers).for_each(|(core, _)| self.post.instruct(core, Instruction::DropDevice));
    }

    /// Takes the next step in ending them, and returns true once they have ended. The first ends last, since it may have the
    /// device, and none before its queues have stopped moving.
    pub(crate) fn poll_stop(&mut self, paths: &SlowPath<Machine>) -> bool {
        self.is_stopping = true;
        if !paths.is_migrating() {
            let have_others_ended = self.workers[1..].iter().all(|thread| thread.handle.is_finished());
            self.stop_from(u8::from(!have_others_ended));
        }
        self.workers.iter().all(|thread| thread.handle.is_finished())
    }

    fn stop_from(&mut self, first: u8) {
        for (core, thread) in (0..).zip(&mut self.workers).skip(first.into()) {
            if !std::mem::replace(&mut thread.was_told_to_stop, true) {
                self.post.instruct(core, Instruction::Stop);
            }
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop_from(0);
        self.workers.drain(..).for_each(|thread| _ = thread.handle.join());
    }
}
