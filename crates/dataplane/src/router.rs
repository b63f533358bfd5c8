//! Which shard has each flow, and what waits to go to each shard.
//!
//! A flow lives with the queue that its frames come by, which is the device's choice. If they keep coming by another, as after
//! `ethtool -X`, the flow follows them: its shard hands it to the slow path, which hands it on. Its orders wait meanwhile.

use std::mem::discriminant;
use std::ops::Range;
use std::time::Duration;

use foldhash::HashMap;
use tasio_fastpath::Instant;
use tasio_wire::{FlowGroup, FourTuple};

use crate::flows::MigratedFlow;
use crate::messages::{CONGESTED, Instruction, ToShard};
use crate::orders::{Order, Report, TcbId};
use crate::outbox::Outgoing;
use crate::shard::QueueId;

/// A flow follows its frames when two have come by the same other queue this far apart. A quiet flow must follow too, and some
/// devices deliver a flow's frames to the queue that it last sent on, so that a flow that moved at once would never settle.
const STRAYING: Range<Duration> = Duration::from_millis(5)..Duration::from_secs(60);

/// The most orders that wait for one flow. Only requests for its figures can add up to this.
const MAX_HELD: usize = 256;

/// What has reached a flow or its client by way of the first thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Detours {
    /// Frames of established flows that came by another shard's queue.
    pub frames: u64,
    /// Notices that a client has written or that a flow has news.
    pub notifications: u64,
    /// Flows that have followed their frames to another queue.
    pub moved_flows: u64,
}

struct Home {
    queue: QueueId,
    /// The other queue that its frames have been coming by, and since when.
    strays: Option<(QueueId, Instant)>,
    /// Whether it is on its way there.
    is_moving: bool,
    /// The orders that wait while it moves or its shard is congested, at most one of each kind.
    held: Vec<Order>,
}

impl Home {
    /// Returns false if there was no room.
    fn hold(&mut self, order: Order) -> bool {
        let has_room = self.held.len() < MAX_HELD;
        match (self.held.iter_mut().find(|held| discriminant(*held) == discriminant(&order)), order) {
            (Some(Order::Kick(earlier)), Order::Kick(change)) => *earlier |= change,
            (_, Order::Info(_)) if !has_room => return false,
            (None, _) | (_, Order::Info(_)) => self.held.push(order),
            (Some(earlier), _) => *earlier = order,
        }
        true
    }
}

#[derive(Default)]
struct Outlet {
    batch: ToShard,
    /// The flows whose orders have been held back because the batch was too long.
    holding: Vec<TcbId>,
    flows: usize,
}

impl Outlet {
    fn is_congested(&self) -> bool {
        self.batch.instructions.len() >= CONGESTED
    }

    fn push(&mut self, instruction: Instruction) {
        self.batch.instructions.push(instruction);
    }

    fn release(&mut self, tcb: TcbId, home: &mut Home) {
        self.batch.instructions.extend(home.held.drain(..).map(|order| Instruction::Order(tcb, order)));
    }
}

/// The slow path's way to the shards. A service with one thread has none.
#[derive(Default)]
pub struct Router {
    outlets: Vec<Outlet>,
    homes: HashMap<TcbId, Home>,
    /// The queue by which the frame came that the slow path is handling.
    pub(crate) arrival: Option<QueueId>,
    detours: Detours,
}

impl Router {
    pub(crate) fn new(queues: u8) -> Self {
        Self { outlets: (0..queues).map(|_| Outlet::default()).collect(), ..Self::default() }
    }

    /// How many flows the shards have.
    pub fn flows(&self) -> usize {
        self.homes.len()
    }

    /// How many flows one shard has.
    pub fn flows_of(&self, queue: QueueId) -> usize {
        self.outlets[queue.index()].flows
    }

    /// What has not gone straight to where it belongs.
    pub fn detours(&self) -> Detours {
        self.detours
    }

    /// The queue for a connection that has no flow: the one that its frame has come by, or else one chosen by its hash.
    pub(crate) fn queue_for(&self, tuple: Option<&FourTuple>) -> Option<QueueId> {
        let hash = tuple.map_or(0, |tuple| FlowGroup::of(tuple).index());
        let by_hash = QueueId(hash.checked_rem(self.outlets.len())?.try_into().ok()?);
        Some(self.arrival.unwrap_or(by_hash))
    }

    pub(crate) fn attach(&mut self, queue: QueueId, tcb: TcbId, flow: MigratedFlow) {
        let outlet = &mut self.outlets[queue.index()];
        outlet.flows += 1;
        outlet.push(Instruction::Attach(Box::new(flow)));
        self.homes.insert(tcb, Home { queue, strays: None, is_moving: false, held: Vec::new() });
    }

    /// Passes an order on. Returns false if no shard will get it.
    #[inline]
    pub(crate) fn order(&mut self, tcb: TcbId, order: Order) -> bool {
        let Some(home) = self.homes.get_mut(&tcb) else { return false };
        self.detours.notifications += u64::from(matches!(order, Order::Kick(_)));
        let outlet = &mut self.outlets[home.queue.index()];
        if !home.is_moving && home.held.is_empty() {
            if !outlet.is_congested() {
                outlet.push(Instruction::Order(tcb, order));
                return true;
            }
            outlet.holding.push(tcb);
        }
        home.hold(order)
    }

    /// Queues a frame that belongs to no flow. A congested shard drops it, as a full queue in the network would.
    pub(crate) fn send(&mut self, queue: QueueId, outgoing: Outgoing) {
        let outlet = &mut self.outlets[queue.index()];
        if !outlet.is_congested() {
            outlet.push(Instruction::Send(Box::new(outgoing)));
        }
    }

    /// Sends a frame on to its flow. The error is the reason for dropping it.
    pub(crate) fn forward(&mut self, tcb: TcbId, frame: &[u8], now: Instant) -> Result<(), &'static str> {
        let home = self.homes.get_mut(&tcb).ok_or("no_connection")?;
        let outlet = &mut self.outlets[home.queue.index()];
        // A frame that finds its flow gone comes back from there, behind the flow.
        if !outlet.batch.frames.push(frame) {
            return Err(crate::OVERFLOW);
        }
        outlet.push(Instruction::Frame);
        let Some(arrival) = self.arrival.filter(|&arrival| arrival != home.queue) else { return Ok(()) };
        self.detours.frames += 1;
        match home.strays.filter(|&(queue, since)| queue == arrival && now - since < STRAYING.end) {
            _ if home.is_moving => {}
            None => home.strays = Some((arrival, now)),
            Some((_, since)) if now - since >= STRAYING.start => {
                home.is_moving = true;
                outlet.push(Instruction::Detach(tcb));
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// A shard has given up a flow that is to follow its frames.
    pub(crate) fn handle_detached(&mut self, tcb: TcbId, flow: MigratedFlow) {
        let Some(mut old) = self.remove(tcb) else { return };
        let queue = old.strays.map_or(old.queue, |(queue, _)| queue);
        self.attach(queue, tcb, flow);
        self.outlets[queue.index()].release(tcb, &mut old);
        self.detours.moved_flows += 1;
    }

    /// Follows a shard's report. If its flow has gone, returns the orders that it never got.
    pub(crate) fn handle_report(&mut self, tcb: TcbId, report: &Report) -> Vec<Order> {
        self.detours.notifications += u64::from(matches!(report, Report::Changed(_)));
        let has_gone = matches!(report, Report::Ended(_) | Report::GivenBack(_));
        has_gone.then(|| self.remove(tcb)).flatten().map(|home| home.held).unwrap_or_default()
    }

    fn remove(&mut self, tcb: TcbId) -> Option<Home> {
        self.homes.remove(&tcb).inspect(|home| self.outlets[home.queue.index()].flows -= 1)
    }

    pub(crate) fn answer(&mut self, queue: QueueId) {
        self.outlets[queue.index()].push(Instruction::Answered);
    }

    /// Whether anything waits to go to this shard.
    #[inline]
    pub fn has_messages(&self, queue: QueueId) -> bool {
        !self.outlets[queue.index()].batch.instructions.is_empty()
    }

    pub(crate) fn poll_messages(&mut self, queue: QueueId, empty: &mut ToShard, now: Instant) {
        let outlet = &mut self.outlets[queue.index()];
        for tcb in std::mem::take(&mut outlet.holding) {
            if let Some(home) = self.homes.get_mut(&tcb).filter(|home| home.queue == queue && !home.is_moving)
            {
                outlet.release(tcb, home);
            }
        }
        assert!(empty.instructions.is_empty(), "messages would be lost");
        std::mem::swap(&mut outlet.batch, empty);
        empty.sent = now;
    }
}
