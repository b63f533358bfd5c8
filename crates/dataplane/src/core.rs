//! The first thread's part of the data plane: its own flows, and the slow path's way to all flows.

use tasio_fastpath::{FastPath, Instant, Medium};
use tasio_queues::KickSet;
use tasio_wire::Segment;

use crate::flows::{FlowCounters, Flows, NewFlow, Settings};
use crate::messages::ToShard;
use crate::orders::{Order, Report, TcbId};
use crate::outbox::Outgoing;
use crate::router::Router;
use crate::shard::{QueueId, Shard};

/// The flows that share a thread with the slow path, which calls them directly. With shards, those are only the loopback's.
pub struct Core {
    pub(crate) flows: Flows,
    /// The way to the shards.
    pub router: Router,
}

impl Core {
    /// The core of a service that has a shard for each of this many queues. With none, the core has all flows.
    pub fn new(settings: Settings, queues: u8) -> Self {
        Self { flows: Flows::new(settings, 0), router: Router::new(queues) }
    }

    /// Makes the shard of a queue.
    pub fn shard(&self, queue: QueueId) -> Shard {
        Shard::new(self.flows.settings, queue)
    }

    /// The time, as the core was last told it.
    #[inline]
    pub fn now(&self) -> Instant {
        self.flows.now
    }

    /// The fast path, for its timestamp clock and its number of flows.
    pub fn fast_path(&self) -> &FastPath {
        &self.flows.fast
    }

    /// What its own flows have carried.
    pub fn counters(&self) -> FlowCounters {
        self.flows.counters()
    }

    /// How many of the flows' timers are running.
    pub fn timers(&self) -> usize {
        self.flows.timers()
    }

    /// Takes a client's kicks, and returns their number.
    #[inline]
    pub fn handle_kicks(&mut self, kicks: KickSet<'_>) -> u32 {
        self.flows.handle_kicks(kicks)
    }

    /// Whether anything waits to be sent on `medium`.
    #[inline]
    pub fn wants_to_transmit(&self, medium: Medium) -> bool {
        self.flows.wants_to_transmit(medium)
    }

    /// Fills an empty batch with the messages for a shard.
    pub fn poll_messages(&mut self, queue: QueueId, empty: &mut ToShard) {
        self.router.poll_messages(queue, empty, self.flows.now);
    }
}

/// What the slow path asks of it.
impl Core {
    /// Gives an order to a flow. One of the core's own carries it out at once.
    #[inline]
    pub fn order(&mut self, tcb: TcbId, order: Order) {
        if !self.router.order(tcb, order) {
            self.flows.handle_order(tcb, order);
        }
    }

    /// The oldest report of one of the core's own flows.
    #[inline]
    pub fn poll_report(&mut self) -> Option<(TcbId, Report)> {
        self.flows.reports.pop_front()
    }

    /// Makes a flow, and gives it any `segment` that ended its handshake. If there are shards, it goes to that of the `queue`
    /// which its frames are known to come by, or else to that of the frame in hand.
    pub fn install(
        &mut self,
        tcb: TcbId,
        new: NewFlow,
        segment: Option<&Segment<'_>>,
        queue: Option<QueueId>,
    ) {
        let usual =
            self.router.queue_for(Some(&new.setup.tuple)).filter(|_| new.setup.medium == Medium::Wire);
        let flow = self.flows.install(tcb, new, segment);
        match usual {
            Some(usual) => self.router.attach(queue.unwrap_or(usual), tcb, self.flows.detach(flow)),
            None => self.flows.invite_kicks(flow),
        }
    }

    /// Sends a frame on to the shard of its flow, which it has raced or missed. The error is the reason for dropping it.
    pub fn forward(&mut self, tcb: TcbId, frame: &[u8]) -> Result<(), &'static str> {
        self.router.forward(tcb, frame, self.flows.now)
    }

    /// Queues a frame, which goes out ahead of those of the flows.
    pub fn send(&mut self, medium: Medium, outgoing: Outgoing) {
        let tuple = if let Outgoing::Segment(headers) = &outgoing { Some(&headers.tuple) } else { None };
        match self.router.queue_for(tuple).filter(|_| medium == Medium::Wire) {
            Some(queue) => self.router.send(queue, outgoing),
            None => self.flows.outbox.push(medium, outgoing),
        }
    }
}
