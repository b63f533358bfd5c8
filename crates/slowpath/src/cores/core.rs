//! One fast-path thread's part: the flows of the groups that it owns.

use std::time::Duration;

use arrayvec::ArrayVec;
use tasio_fastpath::{BURST, FrameSink, Instant, Medium};
use tasio_wire::{FlowGroup, Packet, parse};

use super::Groups;
use super::mail::{
    CONGESTED_LETTERS, Frames, Freight, FromCore, Letter, OVERFLOW, Parcel, ToCore, in_bursts,
};
use super::meter::{Meter, Reading};
use crate::flows::{Flows, Report};
use crate::tcp::TcbId;
use crate::{Bells, Config};

/// No device says when its queue has drained, so a core that waits for that asks this often.
const DRAIN_LOOK: Duration = Duration::from_micros(20);

/// Frames that have not left by then are stuck, as when the cable is out, and no longer in order anyway.
const MAX_DRAIN: Duration = Duration::from_millis(200);

/// How far a core has got in giving up groups.
enum Release {
    /// It takes the frames that were in its queue when the groups were steered away, and has had so many.
    Receiving(Groups, usize),
    /// It has packed the flows, and since then has let their last frames leave.
    Sending(Box<Freight>, Instant),
}

/// The flows of one thread. Like the slow path it does no I/O and reads no clock.
///
/// A turn is [`handle_mail`](Self::handle_mail), [`handle_frames`](Self::handle_frames),
/// [`poll_transmit`](Self::poll_transmit), [`handle_queue`](Self::handle_queue) and
/// [`poll_mail`](Self::poll_mail), in that order.
pub struct Core {
    pub(crate) flows: Flows,
    pub(super) meter: Meter,
    owned: Groups,
    expected: Groups,
    /// The frames of the expected groups.
    early: Frames,
    /// One batch of these is with the slow path at a time. A handshake may end there, and the frames
    /// that follow it would otherwise be overtaken by those that come once the flow is here.
    strangers: Frames,
    awaits_answer: bool,
    release: Option<Release>,
    mail: Parcel,
}

impl Core {
    /// A core with no groups, for the slow path that has these settings.
    pub fn new(config: &Config) -> Self {
        Self::owning(Groups::NONE, config)
    }

    pub(crate) fn owning(owned: Groups, config: &Config) -> Self {
        Self {
            flows: Flows::new(config),
            meter: Meter::new(),
            owned,
            expected: Groups::NONE,
            early: Frames::default(),
            strangers: Frames::default(),
            awaits_answer: false,
            release: None,
            mail: Parcel::default(),
        }
    }

    /// Moves the clock, which every other call then uses, and does what is due.
    #[inline]
    pub fn handle_time(&mut self, now: Instant, bells: &mut impl Bells) {
        self.flows.handle_time(now.max(self.flows.now), bells);
        if self.meter.deadline().is_some_and(|due| due <= now) {
            let (counters, flows) = (self.flows.fast.counters().clone(), self.flows.fast.flows());
            let reading = Reading { counters, flows, ..self.meter.read(now) };
            self.mail.tell_slow_path(FromCore::Reading(Box::new(reading)));
        }
    }

    /// When the core next needs a turn, if nothing arrives.
    pub fn poll_deadline(&self) -> Option<Instant> {
        let look = self.release.as_ref().map(|_| self.flows.now + DRAIN_LOOK);
        [self.flows.poll_deadline(), self.meter.deadline(), look].into_iter().flatten().min()
    }

    /// The turn that began when the clock last moved had work, and took this long.
    #[inline]
    pub fn handle_work(&mut self, time: Duration) {
        self.meter.note_work(time, self.flows.now);
    }

    /// Whether so much waits to go elsewhere that no more frames should be taken from the device.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.mail.is_congested() || self.early.is_congested() || self.flows.reports.len() >= CONGESTED_LETTERS
    }

    /// Whether a migration waits for this core to take frames from its queue.
    #[inline]
    pub(super) fn must_receive(&self) -> bool {
        matches!(self.release, Some(Release::Receiving(..)))
    }

    /// Handles up to a burst of frames from the core's own queue.
    pub fn handle_frames(&mut self, frames: &[&[u8]], bells: &mut impl Bells) {
        let mut mail = std::mem::take(&mut self.mail);
        let own = self.sort(frames, |_, frame| mail.push_frame(frame));
        self.mail = mail;
        self.handle_own(&own, bells);
    }

    /// Gives the frames that this core can handle now. `pass_on` says whether it had room for another's.
    #[inline]
    pub(super) fn sort<'a>(
        &mut self,
        frames: &[&'a [u8]],
        mut pass_on: impl FnMut(FlowGroup, &[u8]) -> bool,
    ) -> ArrayVec<&'a [u8], BURST> {
        let mut own = ArrayVec::new();
        for &frame in frames.iter().take(BURST) {
            let group = FlowGroup::of_frame(frame).inspect(|&group| self.meter.note_frame(group));
            let had_room = match group {
                Some(group) if self.expected.contains(group) => self.early.push(frame),
                Some(group) if !self.owned.contains(group) => pass_on(group, frame),
                _ => own.try_push(frame).is_ok(),
            };
            self.count_overflow(had_room);
        }
        own
    }

    #[inline]
    fn count_overflow(&mut self, had_room: bool) {
        if !had_room {
            self.flows.reports.push_back((TcbId::default(), Report::Dropped(OVERFLOW)));
        }
    }

    #[inline]
    fn handle_own(&mut self, frames: &[&[u8]], bells: &mut impl Bells) {
        for frame in self.flows.handle_burst(frames, Medium::Wire, bells) {
            match parse(frame) {
                Ok(Packet::Tcp(segment)) if self.flows.handle_segment(&segment, Medium::Wire) => {}
                _ => {
                    let had_room = self.strangers.push(frame);
                    self.count_overflow(had_room);
                }
            }
        }
    }

    fn replay(&mut self, frames: &Frames, bells: &mut impl Bells) {
        in_bursts(frames.iter(), |burst| self.handle_own(burst, bells));
    }

    /// Does what the slow path has sent, and leaves the parcel empty.
    pub fn handle_mail(&mut self, parcel: &mut Parcel, bells: &mut impl Bells) {
        self.meter.note_mail(self.flows.now - parcel.sent);
        self.flows.now = self.flows.now.max(parcel.sent);
        parcel.open(|letter, frames| match letter {
            Letter::Frames(count) => in_bursts(frames.take(count), |burst| self.handle_own(burst, bells)),
            Letter::ToCore(letter) => self.read(letter, bells),
            Letter::FromCore(_) => unreachable!("cores do not write to each other"),
        });
        self.flows.handle_notices(bells);
    }

    #[inline]
    pub(super) fn read(&mut self, letter: ToCore, bells: &mut impl Bells) {
        match letter {
            ToCore::Order(key, order) => self.flows.obey(key, order),
            ToCore::Adopt(luggage) => self.flows.unpack(*luggage),
            ToCore::Answered => {
                self.awaits_answer = false;
                let waiting = std::mem::take(&mut self.strangers);
                self.replay(&waiting, bells);
            }
            ToCore::Expect(groups) => {
                self.expected = *groups;
                self.mail.tell_slow_path(FromCore::Expecting);
            }
            ToCore::Release(groups) => self.release = Some(Release::Receiving(*groups, 0)),
            ToCore::Unload(flows) => flows.into_iter().for_each(|luggage| self.flows.unpack(luggage)),
            ToCore::Backlog(frames) => self.replay(&frames, bells),
            ToCore::Own => {
                self.owned = self.owned | std::mem::take(&mut self.expected);
                let early = std::mem::take(&mut self.early);
                self.replay(&early, bells);
            }
        }
    }

    /// Says how many frames the turn took from a queue that holds `capacity`, unless it did not try.
    /// `has_drained` says whether all that the core has sent has left.
    #[inline]
    pub fn handle_queue(
        &mut self,
        received: Option<usize>,
        capacity: usize,
        has_drained: impl FnOnce() -> bool,
    ) {
        let now = self.flows.now;
        received.into_iter().for_each(|received| self.meter.note_burst(received, now));
        if let (Some(Release::Receiving(groups, total)), Some(received)) = (&mut self.release, received) {
            *total += received;
            if received == 0 || *total >= capacity {
                let (flows, frames) = (self.flows.pack_groups(*groups), self.strangers.split_off(*groups));
                self.owned = self.owned - *groups;
                self.release = Some(Release::Sending(Box::new(Freight { flows, frames }), now));
            }
        }
        let is_done = |release: &mut Release| matches!(*release, Release::Sending(_, since) if has_drained() || now - since >= MAX_DRAIN);
        if let Some(Release::Sending(freight, _)) = self.release.take_if(is_done) {
            self.mail.tell_slow_path(FromCore::Released(freight));
        }
    }

    /// A queue that is kept full never drains, so the remaining flows hold back meanwhile.
    #[inline]
    fn is_draining(&self) -> bool {
        matches!(self.release, Some(Release::Sending(..)))
    }

    /// Whether anything waits to be sent.
    #[inline]
    pub fn wants_to_transmit(&self) -> bool {
        !self.is_draining() && self.flows.wants_to_transmit(Medium::Wire)
    }

    /// Writes the next frames into `sink`, and says how many.
    #[inline]
    pub fn poll_transmit(&mut self, sink: &mut impl FrameSink, bells: &mut impl Bells) -> usize {
        if self.is_draining() { 0 } else { self.flows.poll_transmit(Medium::Wire, sink, bells) }
    }

    /// Whether [`Self::poll_mail`] would give any.
    #[inline]
    pub fn has_mail(&self) -> bool {
        !(self.mail.is_empty()
            && self.flows.reports.is_empty()
            && (self.awaits_answer || self.strangers.is_empty()))
    }

    /// Fills an empty parcel with what there is for the slow path, and says whether there is any.
    pub fn poll_mail(&mut self, empty: &mut Parcel) -> bool {
        self.flows
            .reports
            .drain(..)
            .for_each(|(tcb, report)| self.mail.tell_slow_path(FromCore::Report(tcb, report)));
        if !self.awaits_answer && !self.strangers.is_empty() {
            self.awaits_answer = true;
            self.mail.tell_slow_path(FromCore::Strangers(Box::new(std::mem::take(&mut self.strangers))));
        }
        self.mail.hand_over(empty, self.flows.now)
    }
}
