//! What the threads tell each other about themselves, as opposed to their flows.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_queue::SegQueue;
use tasio_dataplane::{LoadSample, QueueId};
use tasio_nic::DeviceCounters;

use super::bundle::Bundle;
use super::steering::SteeringCounters;
use crate::channel::ThreadWaker;

/// What a worker is told. A migration is the first three, in order. It starts with the new thread, so that the queue is not
/// left unread while that wakes.
pub(super) enum Instruction {
    Fetch {
        queue: QueueId,
        from: u8,
    },
    HandOver {
        queue: QueueId,
        to: u8,
    },
    Take(Box<Bundle>),
    DropDevice,
    /// Send what can be sent, and end.
    Stop,
}

/// A worker's figures at the end of a tick.
pub(super) struct Load {
    pub(super) core: u8,
    pub(super) sample: LoadSample,
    /// The totals of its queues, or of the device that it steers for.
    pub(super) queues: Vec<(Option<QueueId>, DeviceCounters)>,
    pub(super) steering: Option<SteeringCounters>,
}

/// What the first thread is told.
pub(super) enum News {
    Load(Load),
    Migrated(QueueId),
    Carrier(Option<u64>),
    Panicked,
}

struct Inbox<T> {
    items: SegQueue<T>,
    waker: Arc<ThreadWaker>,
}

impl<T> Inbox<T> {
    fn new(waker: &Arc<ThreadWaker>) -> Self {
        Self { items: SegQueue::new(), waker: waker.clone() }
    }

    fn push(&self, item: T) {
        self.items.push(item);
        self.waker.ring();
    }

    /// A pop has a fence even when it finds nothing.
    #[inline]
    fn pop(&self) -> Option<T> {
        if self.items.is_empty() { None } else { self.items.pop() }
    }
}

/// Every thread's inbox.
pub(super) struct Post {
    first: Inbox<News>,
    workers: Vec<Inbox<Instruction>>,
    /// One more than the device's carrier as it was last reported, or zero.
    carrier: AtomicU64,
}

impl Post {
    pub(super) fn new<'a>(
        first: &Arc<ThreadWaker>,
        workers: impl Iterator<Item = &'a Arc<ThreadWaker>>,
    ) -> Self {
        Self {
            first: Inbox::new(first),
            workers: workers.map(Inbox::new).collect(),
            carrier: u64::MAX.into(),
        }
    }

    pub(super) fn instruct(&self, core: u8, instruction: Instruction) {
        self.workers[usize::from(core)].push(instruction);
    }

    #[inline]
    pub(super) fn poll_instruction(&self, core: u8) -> Option<Instruction> {
        self.workers[usize::from(core)].pop()
    }

    pub(super) fn has_instruction(&self, core: u8) -> bool {
        !self.workers[usize::from(core)].items.is_empty()
    }

    pub(super) fn report(&self, news: News) {
        self.first.push(news);
    }

    /// Reports the device's carrier, if that has changed.
    pub(super) fn note_carrier(&self, carrier: Option<u64>) {
        let word = carrier.map_or(0, |times| times + 1);
        if self.carrier.load(Relaxed) != word {
            self.carrier.store(word, Relaxed);
            self.report(News::Carrier(carrier));
        }
    }

    #[inline]
    pub(super) fn poll_news(&self) -> Option<News> {
        self.first.pop()
    }

    pub(super) fn has_news(&self) -> bool {
        !self.first.items.is_empty()
    }
}
