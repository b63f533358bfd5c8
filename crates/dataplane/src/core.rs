//! One thread's share of the data plane: the flows of the groups that it owns.

use std::num::NonZeroU8;
use std::time::Duration;

use arrayvec::ArrayVec;
use tasio_fastpath::{BURST, FastPath, Instant, Medium};
use tasio_wire::{FlowGroup, Packet, Segment, parse};

use crate::flows::{Flows, NewFlow, Settings};
use crate::groups::Groups;
use crate::messages::{
    CONGESTED_MESSAGES, Frames, FromCore, Message, MessageBatch, MigrationBatch, OVERFLOW, ToCore, in_bursts,
};
use crate::meter::Meter;
use crate::notifier::Notifier;
use crate::orders::{FlowKey, Order, Report, TcbId};
use crate::outbox::Outgoing;
use crate::router::{Migration, Router};

/// No device says when its queue has drained, so a core that waits for that asks this often.
const DRAIN_POLL: Duration = Duration::from_micros(20);

/// Frames that have not left by then are stuck, as when the cable is out, and no longer in order anyway.
const MAX_DRAIN: Duration = Duration::from_millis(200);

/// How far a core has got in giving up groups.
enum Release {
    /// The core takes the frames that were in its queue when the groups were steered away. It has had this many.
    Receiving(Groups, usize),
    /// The core detached the flows at this time, and lets their last frames leave.
    Sending(Box<MigrationBatch>, Instant),
}

/// The flows of one thread.
///
/// The first core shares a thread with the slow path, which calls it directly. It passes on orders and frames to
/// the other cores, which share no state with it: all that passes between them is [`MessageBatch`]es.
pub struct Core {
    pub(crate) flows: Flows,
    /// Where each group's frames and orders go.
    pub router: Router,
    pub(crate) meter: Meter,
    is_measured: bool,
    /// A core that is alone does not sort frames by group.
    pub(crate) is_alone: bool,
    owned: Groups,
    expected: Groups,
    /// The frames of the expected groups.
    early: Frames,
    /// Frames that belong to no flow. One batch of them is with the slow path at a time. A handshake may end
    /// there, and the frames that follow it would otherwise be overtaken by those that come once the flow is here.
    unmatched: Frames,
    awaits_answer: bool,
    release: Option<Release>,
}

impl Core {
    /// The first of a service's `cores`, which owns every group. With `None` it is alone, and is not measured.
    pub fn first(settings: Settings, cores: Option<NonZeroU8>) -> Self {
        let count = cores.map_or(1, NonZeroU8::get);
        Self {
            flows: Flows::new(settings),
            router: Router::new(count),
            meter: Meter::default(),
            is_measured: cores.is_some(),
            is_alone: count == 1,
            owned: Groups::ALL,
            expected: Groups::NONE,
            early: Frames::default(),
            unmatched: Frames::default(),
            awaits_answer: false,
            release: None,
        }
    }

    /// Another core of the same service, with no groups yet.
    pub fn secondary(&self) -> Self {
        let measured = Self::first(self.flows.settings, Some(NonZeroU8::MIN));
        Self { is_alone: false, owned: Groups::NONE, ..measured }
    }

    /// The time, as the core was last told it.
    #[inline]
    pub fn now(&self) -> Instant {
        self.flows.now
    }

    /// The fast path, for its counters and its timestamp clock.
    pub fn fast_path(&self) -> &FastPath {
        &self.flows.fast
    }

    /// How many of the flows' timers are running.
    pub fn timers(&self) -> usize {
        self.flows.timers()
    }

    #[inline]
    pub(crate) fn handle_time(&mut self, now: Instant, notifier: &mut impl Notifier) {
        let flows = self.flows.fast.flows();
        self.flows.handle_time(now.max(self.now()), notifier);
        // The first thread must hear of a flow that a timer has ended, even from a core with no other work.
        if self.flows.fast.flows() != flows {
            self.handle_work(Duration::ZERO);
        }
        if self.meter.deadline().is_some_and(|due| due <= self.now()) {
            let sample = self.meter.take_sample(&self.flows.fast, self.now());
            self.router.tell_slow_path(FromCore::Load(Box::new(sample)));
        }
    }

    /// When the core next needs a pass, if nothing arrives.
    pub fn poll_deadline(&self) -> Option<Instant> {
        let drain_poll = self.release.as_ref().map(|_| self.now() + DRAIN_POLL);
        [self.flows.poll_deadline(), self.meter.deadline(), drain_poll].into_iter().flatten().min()
    }

    /// Notes that the pass which began when the clock last moved had work, and took this long.
    #[inline]
    pub fn handle_work(&mut self, time: Duration) {
        if self.is_measured {
            self.meter.note_work(time, self.flows.now);
        }
    }

    /// Whether so much waits to go elsewhere that nothing more should be taken from the device or the clients.
    #[inline]
    pub fn is_congested(&self) -> bool {
        let holds_much = || {
            self.router.outgoing[0].is_congested()
                || self.early.is_congested()
                || self.flows.reports.len() >= CONGESTED_MESSAGES
        };
        match &self.router.outgoing[1..] {
            [] => !self.is_alone && holds_much(),
            others => {
                // A migration cannot end until its old core has emptied its queue.
                let may_pause =
                    self.router.is_migrating() && !matches!(self.release, Some(Release::Receiving(..)));
                others.iter().any(MessageBatch::is_congested)
                    || may_pause && (self.router.is_congested() || holds_much())
            }
        }
    }

    /// Returns the frames that this core can handle now, and keeps or passes on the rest.
    #[inline]
    pub(crate) fn sort<'a>(&mut self, frames: &[&'a [u8]]) -> ArrayVec<&'a [u8], BURST> {
        let mut own = ArrayVec::new();
        for &frame in frames.iter().take(BURST) {
            let group = FlowGroup::of_frame(frame).inspect(|&group| self.meter.note_frame(group));
            let had_room = match group {
                Some(group) if self.expected.contains(group) => self.early.push(frame),
                Some(group) if !self.owned.contains(group) => self.router.forward(group, frame),
                _ => own.try_push(frame).is_ok(),
            };
            if !had_room {
                self.count_drop(OVERFLOW);
            }
        }
        own
    }

    fn count_drop(&mut self, reason: &'static str) {
        self.flows.reports.push_back((TcbId::default(), Report::Dropped(reason)));
    }

    /// Keeps a frame that the fast path gave back for the slow path, unless a flow takes it after all.
    pub(crate) fn queue_exception(&mut self, frame: &[u8]) {
        let is_taken = matches!(parse(frame), Ok(Packet::Tcp(segment)) if self.flows.handle_segment(&segment, Medium::Wire));
        if !is_taken && !self.unmatched.push(frame) {
            self.count_drop(OVERFLOW);
        }
    }

    /// Handles frames that are known to be this core's.
    #[inline]
    pub(crate) fn handle_own<'a>(
        &mut self,
        frames: impl Iterator<Item = &'a [u8]>,
        notifier: &mut impl Notifier,
    ) {
        in_bursts(frames, |burst| {
            for frame in self.flows.handle_burst(burst, Medium::Wire, notifier) {
                self.queue_exception(frame);
            }
        });
    }

    #[inline]
    pub(crate) fn handle_message(&mut self, message: ToCore, notifier: &mut impl Notifier) {
        match message {
            ToCore::Order(key, order) => self.flows.handle_order(key, order),
            ToCore::Answered => {
                self.awaits_answer = false;
                let waiting = std::mem::take(&mut self.unmatched);
                self.handle_own(waiting.iter(), notifier);
            }
            ToCore::Expect(groups) => {
                self.expected = *groups;
                self.router.tell_slow_path(FromCore::Expecting);
            }
            ToCore::Release(groups) => self.release = Some(Release::Receiving(*groups, 0)),
            ToCore::Attach(flows) => flows.into_iter().for_each(|flow| self.flows.attach(flow)),
            ToCore::Backlog(frames) => self.handle_own(frames.iter(), notifier),
            ToCore::Own => {
                self.owned = self.owned.with(std::mem::take(&mut self.expected));
                let early = std::mem::take(&mut self.early);
                self.handle_own(early.iter(), notifier);
            }
        }
    }

    #[inline]
    pub(crate) fn handle_queue(
        &mut self,
        received: Option<usize>,
        capacity: usize,
        has_drained: impl FnOnce() -> bool,
    ) {
        let now = self.now();
        if let Some(received) = received {
            self.meter.note_burst(received, now);
        }
        if let (Some(Release::Receiving(groups, total)), Some(received)) = (&mut self.release, received) {
            *total += received;
            if received == 0 || *total >= capacity {
                let flows = self.flows.detach_groups(*groups);
                let frames = self.unmatched.split_off(*groups);
                self.owned = self.owned.without(*groups);
                self.release = Some(Release::Sending(Box::new(MigrationBatch { flows, frames }), now));
            }
        }
        if let Some(Release::Sending(_, since)) = self.release
            && (has_drained() || now - since >= MAX_DRAIN)
            && let Some(Release::Sending(released, _)) = self.release.take()
        {
            self.router.tell_slow_path(FromCore::Released(released));
        }
    }

    /// A queue that is kept full never drains, so the remaining flows hold back while a migration waits for that.
    #[inline]
    pub(crate) fn may_transmit(&self, medium: Medium) -> bool {
        medium == Medium::Loopback || !matches!(self.release, Some(Release::Sending(..)))
    }

    /// Whether anything waits to be sent on `medium`.
    #[inline]
    pub fn wants_to_transmit(&self, medium: Medium) -> bool {
        self.may_transmit(medium) && self.flows.wants_to_transmit(medium)
    }

    /// Whether [`Self::poll_messages`] would give any.
    #[inline]
    pub fn has_messages(&self, to: usize) -> bool {
        let has_news = || !self.flows.reports.is_empty() || !self.awaits_answer && !self.unmatched.is_empty();
        !self.router.outgoing[to].is_empty() || to == 0 && has_news()
    }

    /// Fills an empty batch with the messages for core `to`. Returns false if there are none.
    pub fn poll_messages(&mut self, to: usize, empty: &mut MessageBatch) -> bool {
        if to == 0 {
            while let Some((tcb, report)) = self.poll_report() {
                self.router.tell_slow_path(FromCore::Report(tcb, report));
            }
            if !self.awaits_answer && !self.unmatched.is_empty() {
                self.awaits_answer = true;
                let frames = Box::new(std::mem::take(&mut self.unmatched));
                self.router.tell_slow_path(FromCore::Unmatched(frames));
            }
        }
        self.router.outgoing[to].hand_over(empty, self.flows.now)
    }
}

/// What the slow path asks of the first core.
impl Core {
    /// Gives an order to a flow. A flow on this core carries it out at once.
    #[inline]
    pub fn order(&mut self, key: FlowKey, order: Order) {
        match self.router.batch_for(key.group) {
            Some(batch) => batch.push(Message::ToCore(ToCore::Order(key, order))),
            None => self.flows.handle_order(key, order),
        }
    }

    /// The oldest report of a flow on this core.
    #[inline]
    pub fn poll_report(&mut self) -> Option<(TcbId, Report)> {
        self.flows.reports.pop_front()
    }

    /// Starts loading those of these flows that are on this core.
    #[inline]
    pub fn prefetch(&self, keys: &[FlowKey]) {
        let flows = keys.iter().filter_map(|key| self.flows.find(key.tcb));
        flows.for_each(|(flow, _)| self.flows.fast.prefetch_flow(flow));
    }

    /// Makes a flow, gives it any `segment` that ended its handshake, and sends it to its group's core.
    pub fn install(&mut self, key: FlowKey, new: NewFlow, segment: Option<&Segment<'_>>) {
        let flow = self.flows.install(key, new, segment);
        if let Some(batch) = self.router.batch_for(key.group) {
            batch.push(Message::ToCore(ToCore::Attach(vec![self.flows.detach(flow)])));
        }
    }

    /// Sends a frame back to its core, behind the flow that the core did not yet have.
    pub fn return_frame(&mut self, key: FlowKey, frame: &[u8]) {
        match self.router.batch_for(key.group).map(|batch| batch.push_frame(frame)) {
            Some(true) => {}
            Some(false) => self.count_drop(OVERFLOW),
            None => self.count_drop("no_connection"),
        }
    }

    /// Queues a frame, which goes out ahead of those of the flows.
    pub fn send(&mut self, medium: Medium, outgoing: Outgoing) {
        self.flows.outbox.push(medium, outgoing);
    }

    /// Starts a migration. No other may be under way.
    pub fn migrate(&mut self, plan: Migration, notifier: &mut impl Notifier) {
        self.router.start(plan);
        self.tell(plan.to.into(), ToCore::Expect(Box::new(plan.groups)), notifier);
    }

    pub(crate) fn tell(&mut self, core: usize, message: ToCore, notifier: &mut impl Notifier) {
        if core == 0 {
            self.handle_message(message, notifier);
        } else {
            self.router.outgoing[core].push(Message::ToCore(message));
        }
    }
}
