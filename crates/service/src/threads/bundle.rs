//! A shard with all that it reads and writes: its queue, its clients' kicks and its channels to the first thread.
//!
//! A migration hands the whole bundle to another thread. Whatever arrives meanwhile waits where it always does, so nothing is
//! lost, overtaken or passed on.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_queue::SegQueue;
use rustix::event::epoll;
use tasio_dataplane::{FromShard, QueueId, Shard, ToShard};
use tasio_nic::Queue;
use tasio_queues::capture::FrameDirection;

use super::kicks::{ClientChange, KickPoller, Slices};
use crate::capture::Tap;
use crate::channel::{Channel, ThreadWaker};
use crate::event_source::EventSource;
use crate::waiters::Waiters;
use crate::worker::WorkerIo;

/// How many batches can be on their way to or from a shard.
const DEPTH: usize = 16;

/// What a bundle shares with the first thread.
pub(super) struct Channels {
    pub(super) instructions: Channel<ToShard>,
    pub(super) reports: Channel<FromShard>,
    pub(super) clients: SegQueue<ClientChange>,
    /// Wakes whichever thread has the bundle.
    pub(super) waker: Arc<ThreadWaker>,
}

impl Channels {
    pub(super) fn new(first: &Arc<ThreadWaker>) -> io::Result<Arc<Self>> {
        let waker = ThreadWaker::new()?;
        Ok(Arc::new(Self {
            instructions: Channel::new(DEPTH, first, &waker, ToShard::default),
            reports: Channel::new(DEPTH, &waker, first, FromShard::default),
            clients: SegQueue::new(),
            waker,
        }))
    }
}

pub(super) struct Bundle {
    pub(super) id: QueueId,
    pub(super) shard: Shard,
    /// It is missing once the device has gone.
    pub(super) queue: Option<Box<dyn Queue>>,
    pub(super) kicks: KickPoller,
    channels: Arc<Channels>,
}

impl Bundle {
    pub(super) fn new(id: QueueId, shard: Shard, queue: Box<dyn Queue>, channels: Arc<Channels>) -> Self {
        Self { id, shard, queue: Some(queue), kicks: KickPoller::new(id), channels }
    }

    /// Has its descriptors and its clients wake this thread.
    pub(super) fn arrive(&mut self, io: &WorkerIo, bell: u8) -> io::Result<()> {
        self.kicks.use_bell(bell, io.now);
        io.watch_edges(&*self.channels.waker, EventSource::Waker)?;
        self.queue.as_deref().map_or(Ok(()), |queue| io.watch_queue(queue, EventSource::Queue(self.id)))
    }

    pub(super) fn leave(&self, io: &WorkerIo) {
        let _ = epoll::delete(&io.epoll, &*self.channels.waker);
        for fd in self.queue.iter().flat_map(|queue| queue.descriptors()) {
            let _ = epoll::delete(&io.epoll, fd);
        }
    }

    /// Takes what the first thread and the clients have for the shard. Returns true if there was anything.
    #[inline]
    pub(super) fn take_orders(&mut self, waiters: &mut Waiters, slices: &mut Slices, now: Instant) -> bool {
        while let Some(change) =
            (!self.channels.clients.is_empty()).then(|| self.channels.clients.pop()).flatten()
        {
            self.kicks.handle_change(change, &mut self.shard, now);
        }
        let has_orders =
            self.channels.instructions.receive_all(|batch| self.shard.handle_messages(batch, waiters));
        // The link may be back, and a queue discards frames until a flush has got through.
        if let Some(queue) = self.queue.as_mut().filter(|_| has_orders) {
            queue.flush();
        }
        self.kicks.poll(&mut self.shard, slices, now) || has_orders
    }

    /// Takes a burst of frames from its queue, and returns their number.
    #[inline]
    pub(super) fn receive(&mut self, tap: &Tap, waiters: &mut Waiters) -> usize {
        let Some(queue) = self.queue.as_mut().filter(|_| !self.shard.is_congested()) else { return 0 };
        queue.receive(&mut |frames| handle_frames(&mut self.shard, frames, tap, waiters))
    }

    /// Sends a burst of frames, through the `device` if that is given and otherwise through its own queue. Returns true if there
    /// were any.
    #[inline]
    pub(super) fn transmit(
        &mut self,
        device: Option<&mut (dyn Queue + 'static)>,
        tap: &mut Tap,
        waiters: &mut Waiters,
    ) -> bool {
        let sink = device.or(self.queue.as_deref_mut()).filter(|_| self.shard.wants_to_transmit());
        let sent = sink.map_or(0, |sink| tap.send(sink, |sink| self.shard.poll_transmit(sink, waiters)));
        if let Some(queue) = &mut self.queue {
            queue.flush();
        }
        sent != 0
    }

    #[inline]
    pub(super) fn send_reports(&mut self) {
        if self.shard.has_messages() {
            self.channels.reports.send_with(|batch| self.shard.poll_messages(batch));
        }
    }

    /// Asks to be woken for work. Returns false if there is some already.
    pub(super) fn announce_sleep(&mut self, device: Option<&mut (dyn Queue + 'static)>) -> bool {
        let Channels { instructions, reports, clients, waker } = &*self.channels;
        waker.sleeper.announce();
        instructions.is_empty()
            && clients.is_empty()
            && !(self.shard.has_messages() && reports.has_room())
            && self.kicks.announce_sleep()
            && !(self.shard.wants_to_transmit()
                && device.or(self.queue.as_deref_mut()).is_some_and(|sink| sink.next_frame().is_some()))
            && self.queue.as_mut().is_none_or(|queue| queue.prepare_to_sleep())
    }

    pub(super) fn cancel_sleep(&mut self) {
        self.channels.waker.sleeper.cancel();
        self.kicks.cancel_sleep();
        if let Some(queue) = &mut self.queue {
            queue.woke();
        }
    }
}

/// Gives a shard a burst of received frames.
#[inline]
pub(super) fn handle_frames(shard: &mut Shard, frames: &[&[u8]], tap: &Tap, waiters: &mut Waiters) {
    tap.note(frames, FrameDirection::In);
    shard.handle_frames(frames, waiters);
}
