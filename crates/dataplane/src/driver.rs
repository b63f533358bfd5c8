//! How the first thread runs its core: the way in for frames, messages and the time, and the way out for frames.

use tasio_fastpath::{Instant, Medium};
use tasio_wire::{FrameSink, Packet, parse};

use crate::core::Core;
use crate::messages::FromShard;
use crate::notifier::Notifier;
use crate::orders::{Report, TcbId};
use crate::shard::QueueId;
use crate::timers::TIMERS_PER_PASS;

/// What the data plane has for the slow path.
pub enum Event<'a> {
    /// A frame that belongs to no flow, with its parsed form.
    Unmatched(&'a Packet<'a>, &'a [u8], Medium),
    /// A flow's report.
    Report(TcbId, Report),
}

/// The owner of a [`Core`], which is the slow path.
pub trait CoreDriver: Sized {
    /// The core.
    fn core(&self) -> &Core;

    /// The core, and its means of notifying clients.
    fn parts(&mut self) -> (&mut Core, &mut impl Notifier);

    /// Gives the slow path an event.
    fn handle_event(&mut self, event: Event<'_>);

    /// When the slow path's next timer runs out.
    fn next_timer(&self) -> Option<Instant>;

    /// Handles one of the slow path's timers. Returns false if none has run out.
    fn handle_timer(&mut self) -> bool;

    /// Moves the clock, which every other call then uses, and does what is due.
    #[inline]
    fn handle_time(&mut self, now: Instant) {
        let (core, notifier) = self.parts();
        core.flows.handle_time(now, notifier);
        for _ in 0..TIMERS_PER_PASS {
            deliver_reports(self);
            if !self.handle_timer() {
                return;
            }
        }
        deliver_reports(self);
    }

    /// When [`Self::handle_time`] next has something to do.
    fn poll_deadline(&self) -> Option<Instant> {
        self.next_timer().into_iter().chain(self.core().flows.poll_deadline()).min()
    }

    /// Handles up to a burst of received frames.
    fn handle_frames(&mut self, frames: &[&[u8]], medium: Medium) {
        let (core, notifier) = self.parts();
        for frame in core.flows.handle_burst(frames, medium, notifier) {
            deliver_exception(self, frame, medium);
        }
        deliver_reports(self);
    }

    /// Writes the next frames for `medium` into `sink`, and returns their number.
    #[inline]
    fn poll_transmit(&mut self, medium: Medium, sink: &mut (impl FrameSink + ?Sized)) -> usize {
        let (core, notifier) = self.parts();
        let sent = core.flows.poll_transmit(medium, sink, notifier);
        deliver_reports(self);
        sent
    }

    /// Handles the messages of a shard, and leaves the batch empty.
    fn handle_messages(&mut self, from: QueueId, batch: &mut FromShard) {
        let (core, _) = self.parts();
        core.flows.now = core.flows.now.max(batch.sent);
        for (tcb, report) in batch.reports.drain(..) {
            let (core, _) = self.parts();
            for order in core.router.handle_report(tcb, &report) {
                core.flows.handle_order(tcb, order);
            }
            self.handle_event(Event::Report(tcb, report));
        }
        for (tcb, flow) in batch.detached.drain(..) {
            self.parts().0.router.handle_detached(tcb, flow);
        }
        if !batch.unmatched.is_empty() {
            self.parts().0.router.arrival = Some(from);
            batch.unmatched.iter_from(0).for_each(|frame| deliver_exception(self, frame, Medium::Wire));
            batch.unmatched.clear();
            let router = &mut self.parts().0.router;
            router.arrival = None;
            router.answer(from);
        }
        deliver_reports(self);
    }
}

/// Gives the slow path a frame that a fast path gave back, unless a flow of the core takes it after all.
fn deliver_exception(driver: &mut impl CoreDriver, frame: &[u8], medium: Medium) {
    deliver_reports(driver);
    match parse(frame).unwrap_or(Packet::Other) {
        Packet::Tcp(segment) if driver.parts().0.flows.handle_segment(&segment, medium) => {}
        packet => driver.handle_event(Event::Unmatched(&packet, frame, medium)),
    }
}

/// Notifies the clients of the core's flows, and gives the slow path those flows' reports.
#[inline]
fn deliver_reports(driver: &mut impl CoreDriver) {
    let (core, notifier) = driver.parts();
    core.flows.handle_flow_events(notifier);
    while let Some((tcb, report)) = driver.parts().0.poll_report() {
        driver.handle_event(Event::Report(tcb, report));
    }
}
