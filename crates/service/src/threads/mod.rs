//! The threads beyond the first one, as that sees them.
//!
//! Each has one of the device's queues, or a `relay` if there are too few, and two channels for its messages.

mod relay;
mod secondary;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use tasio_dataplane::{MessageBatch, SecondaryCore};
use tasio_nic::{Device, DeviceCounters};
use tasio_slowpath::Env;

use self::relay::RelayReceiver;
use self::secondary::{SecondaryThread, ThreadStatus};
use crate::capture::Captures;
use crate::channel::{Channel, ThreadWaker};
use crate::cpus;
use crate::machine::Machine;
use crate::worker::{PeerChannels, WorkerIo};

struct Thread {
    status: Arc<ThreadStatus>,
    waker: Arc<ThreadWaker>,
    relay: Option<RelayReceiver>,
    handle: JoinHandle<()>,
}

#[derive(Default)]
pub(crate) struct Threads {
    others: Vec<Thread>,
}

impl Threads {
    /// Starts a thread on each of `cpus`, and makes it a peer of the `first` thread.
    pub(crate) fn start(
        &mut self,
        cpus: &[usize],
        first: &mut WorkerIo,
        env: &Env<Machine>,
        captures: &Captures,
    ) -> io::Result<()> {
        let first_waker = first.make_waker()?;
        let Some(device) = first.device.as_deref_mut() else { return Ok(()) };
        let mut queues = device.take_queues().into_iter();
        first.is_only_queue = queues.len() == 0;
        if !first.is_only_queue && queues.len() != cpus.len() {
            return Err(io::Error::other("the device has more than one queue, but not one for each thread"));
        }
        for (core, &cpu) in (1..).zip(cpus) {
            let mut io = WorkerIo::new(queues.next(), captures.tap(), first.started)?;
            let waker = io.make_waker()?;
            let relay = first.is_only_queue.then(|| {
                let (queue, receiver) = relay::pair(device, &waker, &first_waker);
                io.device = Some(Box::new(queue));
                receiver
            });
            let to_thread = Arc::new(Channel::new(&first_waker, &waker, MessageBatch::default));
            let to_first = Arc::new(Channel::new(&waker, &first_waker, MessageBatch::default));
            io.peers.push(PeerChannels { core: 0, incoming: to_thread.clone(), outgoing: to_first.clone() });
            first.peers.push(PeerChannels { core, incoming: to_first, outgoing: to_thread });
            let status = Arc::<ThreadStatus>::default();
            let driver = SecondaryCore { core: env.core.secondary(), notifier: env.host.waiters.share() };
            let thread = SecondaryThread { io, driver, status: status.clone(), refreshed_at: first.started };
            let first_waker = first_waker.clone();
            let handle = std::thread::Builder::new().name(format!("tasio-{core}")).spawn(move || {
                // The CPU was available a moment ago. If it has just gone, any other will do.
                let _ = cpus::confine(None, &[cpu]);
                let status = thread.status.clone();
                let outcome = catch_unwind(AssertUnwindSafe(|| thread.run()));
                status.has_failed.store(outcome.is_err(), Ordering::Release);
                first_waker.ring();
            })?;
            self.others.push(Thread { status, waker, relay, handle });
        }
        Ok(())
    }

    /// Sends the frames of threads that have no queue. Returns true if any went.
    #[inline]
    pub(crate) fn relay(&mut self, mut device: Option<&mut (dyn Device + 'static)>, round: usize) -> bool {
        // They take turns at being first, or one could keep a full device to itself.
        let Some(first) = round.checked_rem(self.others.len()) else { return false };
        let (before, after) = self.others.split_at_mut(first);
        let relays = after.iter_mut().chain(before).filter_map(|thread| thread.relay.as_mut());
        relays.fold(false, |sent, relay| sent | relay.forward(device.as_deref_mut()))
    }

    /// Whether there are relayed frames that the device has yet to be offered.
    pub(crate) fn have_frames(&self) -> bool {
        self.others.iter().any(|thread| thread.relay.as_ref().is_some_and(RelayReceiver::has_work))
    }

    /// Whether one has panicked, and its connections are stuck.
    pub(crate) fn has_failed(&self) -> bool {
        self.others.iter().any(|thread| thread.status.has_failed.load(Ordering::Acquire))
    }

    /// What each one's queue has carried.
    pub(crate) fn counters(&self) -> impl Iterator<Item = DeviceCounters> {
        self.others.iter().filter_map(|thread| thread.status.counters.lock().ok().map(|counters| *counters))
    }

    /// Asks them to send what they can, and end.
    pub(crate) fn stop(&self) {
        for Thread { status, waker, .. } in &self.others {
            status.must_stop.store(true, Ordering::Release);
            waker.ring();
        }
    }

    /// Whether they have ended, and their last frames have been relayed.
    pub(crate) fn have_stopped(&self) -> bool {
        let is_relayed = |thread: &Thread| thread.relay.as_ref().is_none_or(RelayReceiver::is_empty);
        self.others.iter().all(|thread| thread.handle.is_finished() && is_relayed(thread))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop();
        self.others.drain(..).for_each(|thread| _ = thread.handle.join());
    }
}
