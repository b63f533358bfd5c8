//! How a thread runs its core: the way in for frames, messages and the time, and the way out for frames.

use tasio_fastpath::{Instant, Medium};
use tasio_wire::{FlowGroup, FrameSink, Packet, parse};

use crate::core::Core;
use crate::messages::{FromCore, Message, MessageBatch, ToCore, in_bursts};
use crate::meter::LoadSample;
use crate::notifier::Notifier;
use crate::orders::{Report, TcbId};
use crate::timers::TIMERS_PER_PASS;

/// What the cores have for the slow path.
pub enum Event<'a> {
    /// A frame that belongs to no flow, with its parsed form.
    Unmatched(&'a Packet<'a>, &'a [u8], Medium),
    /// A flow's report.
    Report(TcbId, Report),
    /// The load of the core with this index.
    Load(usize, Box<LoadSample>),
    /// A migration of this many flows has ended.
    Migrated(usize),
}

/// The owner of a [`Core`]: the slow path for the first, and a [`SecondaryCore`] for each other.
///
/// A pass of a thread is [`handle_messages`](Self::handle_messages), [`handle_frames`](Self::handle_frames),
/// [`poll_transmit`](Self::poll_transmit), [`handle_queue`](Self::handle_queue) and [`Core::poll_messages`], in
/// that order.
pub trait CoreDriver: Sized {
    /// Whether this is the slow path. The other cores send it their events as messages.
    const IS_SLOW_PATH: bool;

    /// The core.
    fn core(&self) -> &Core;

    /// The core, and its means of notifying clients.
    fn parts(&mut self) -> (&mut Core, &mut impl Notifier);

    /// Gives the slow path an event.
    fn handle_event(&mut self, _event: Event<'_>) {}

    /// When the slow path's next timer runs out.
    fn next_timer(&self) -> Option<Instant> {
        None
    }

    /// Handles one of the slow path's timers. Returns false if none has run out.
    #[inline]
    fn handle_timer(&mut self) -> bool {
        false
    }

    /// Moves the clock, which every other call then uses, and does what is due.
    #[inline]
    fn handle_time(&mut self, now: Instant) {
        let (core, notifier) = self.parts();
        core.handle_time(now, notifier);
        for _ in 0..TIMERS_PER_PASS {
            deliver_all(self);
            if !self.handle_timer() {
                return;
            }
        }
        deliver_all(self);
    }

    /// When [`Self::handle_time`] next has something to do.
    fn poll_deadline(&self) -> Option<Instant> {
        self.next_timer().into_iter().chain(self.core().poll_deadline()).min()
    }

    /// Handles up to a burst of received frames.
    fn handle_frames(&mut self, frames: &[&[u8]], medium: Medium) {
        handle_burst(self, frames, medium);
        deliver_all(self);
    }

    /// Writes the next frames for `medium` into `sink`, and returns their number.
    #[inline]
    fn poll_transmit(&mut self, medium: Medium, sink: &mut (impl FrameSink + ?Sized)) -> usize {
        let (core, notifier) = self.parts();
        let sent =
            if core.may_transmit(medium) { core.flows.poll_transmit(medium, sink, notifier) } else { 0 };
        deliver_reports(self);
        sent
    }

    /// Tells the core how many frames this pass took from a queue that holds `capacity`, or `None` if it did not
    /// try. `has_drained` tells whether all the frames that the core has sent have left.
    #[inline]
    fn handle_queue(&mut self, received: Option<usize>, capacity: usize, has_drained: impl FnOnce() -> bool) {
        self.parts().0.handle_queue(received, capacity, has_drained);
        deliver_all(self);
    }

    /// Handles the messages of core `from`, and leaves the batch empty.
    fn handle_messages(&mut self, from: usize, batch: &mut MessageBatch) {
        let (core, notifier) = self.parts();
        let age = core.now() - batch.sent;
        core.flows.now = core.now().max(batch.sent);
        if Self::IS_SLOW_PATH {
            deliver_batch(self, from, batch);
            return deliver_all(self);
        }
        core.meter.note_messages(age);
        batch.open(|message, frames| match message {
            Message::Frames(count) => core.handle_own(frames.take(count), notifier),
            Message::ToCore(message) => core.handle_message(message, notifier),
            Message::FromCore(_) => unreachable!("only the first core is sent reports"),
        });
        core.flows.handle_flow_events(notifier);
    }

    /// The core of each flow group, if that has changed. A device that can steer must be told before
    /// any more messages are sent, and before its next frames are taken.
    #[inline]
    fn poll_steering(&mut self) -> Option<[u8; FlowGroup::COUNT]> {
        let (core, notifier) = self.parts();
        let plan = core.router.steer()?;
        core.tell(plan.from.into(), ToCore::Release(Box::new(plan.groups)), notifier);
        Some(*core.router.owners())
    }
}

/// A core on a thread that has no slow path.
pub struct SecondaryCore<N> {
    /// The core.
    pub core: Core,
    /// The thread's means of notifying clients.
    pub notifier: N,
}

impl<N: Notifier> CoreDriver for SecondaryCore<N> {
    const IS_SLOW_PATH: bool = false;

    fn core(&self) -> &Core {
        &self.core
    }

    fn parts(&mut self) -> (&mut Core, &mut impl Notifier) {
        (&mut self.core, &mut self.notifier)
    }
}

#[inline]
fn handle_burst<D: CoreDriver>(driver: &mut D, frames: &[&[u8]], medium: Medium) {
    let (core, notifier) = driver.parts();
    let own = (medium == Medium::Wire && !core.is_alone).then(|| core.sort(frames));
    for frame in core.flows.handle_burst(own.as_deref().unwrap_or(frames), medium, notifier) {
        if D::IS_SLOW_PATH {
            deliver_exception(driver, frame, medium);
        } else {
            driver.parts().0.queue_exception(frame);
        }
    }
}

/// Gives the slow path a frame that a fast path gave back, unless a flow of the first core takes it after all.
fn deliver_exception(driver: &mut impl CoreDriver, frame: &[u8], medium: Medium) {
    deliver_reports(driver);
    match parse(frame).unwrap_or(Packet::Other) {
        Packet::Tcp(segment) if driver.parts().0.flows.handle_segment(&segment, medium) => {}
        packet => driver.handle_event(Event::Unmatched(&packet, frame, medium)),
    }
}

/// Notifies the first core's clients, and gives the slow path that core's reports.
#[inline]
fn deliver_reports<D: CoreDriver>(driver: &mut D) {
    if D::IS_SLOW_PATH {
        let (core, notifier) = driver.parts();
        core.flows.handle_flow_events(notifier);
        while let Some((tcb, report)) = driver.parts().0.poll_report() {
            driver.handle_event(Event::Report(tcb, report));
        }
    }
}

/// Delivers the first core's reports and messages. To keep messages in order, it is never called from within a batch.
#[inline]
fn deliver_all<D: CoreDriver>(driver: &mut D) {
    deliver_reports(driver);
    while D::IS_SLOW_PATH && driver.core().has_messages(0) {
        let mut batch = MessageBatch::default();
        driver.parts().0.poll_messages(0, &mut batch);
        deliver_batch(driver, 0, &mut batch);
        deliver_reports(driver);
    }
}

fn deliver_batch(driver: &mut impl CoreDriver, from: usize, batch: &mut MessageBatch) {
    batch.open(|message, frames| match message {
        Message::Frames(count) => {
            in_bursts(frames.take(count), |burst| handle_burst(driver, burst, Medium::Wire))
        }
        Message::FromCore(message) => deliver_message(driver, from, message),
        Message::ToCore(_) => unreachable!("only the first core gives orders"),
    });
}

fn deliver_message(driver: &mut impl CoreDriver, from: usize, message: FromCore) {
    match message {
        FromCore::Report(tcb, report) => driver.handle_event(Event::Report(tcb, report)),
        FromCore::Load(sample) => driver.handle_event(Event::Load(from, sample)),
        FromCore::Unmatched(frames) => {
            frames.iter().for_each(|frame| deliver_exception(driver, frame, Medium::Wire));
            let (core, notifier) = driver.parts();
            core.tell(from, ToCore::Answered, notifier);
        }
        FromCore::Expecting => driver.parts().0.router.handle_expecting(),
        FromCore::Released(released) => {
            let flows = released.flows.len();
            let (core, notifier) = driver.parts();
            let Some((to, messages)) = core.router.finish(*released) else { return };
            messages.into_iter().for_each(|message| core.tell(to, message, notifier));
            driver.handle_event(Event::Migrated(flows));
        }
    }
}
