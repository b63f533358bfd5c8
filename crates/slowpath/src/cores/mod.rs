//! Several fast-path threads, each owning some flow groups, and the slow path's dealings with them.
//!
//! The first [`Core`] is on the slow path's own thread, and is called directly. The others share no state
//! with it: all that passes is [`Parcel`]s. `migration` moves groups, `controller` says how many cores are
//! needed, and `balance` which groups go where.

mod balance;
mod controller;
mod core;
mod groups;
mod mail;
mod meter;
mod migration;
mod review;

use std::time::Duration;

use arrayvec::ArrayVec;
use tasio_fastpath::{BURST, FlowId, Medium};
use tasio_wire::FlowGroup;

pub use self::controller::{Allotment, Scaling};
pub use self::core::Core;
pub(crate) use self::groups::Groups;
pub use self::mail::Parcel;
pub use self::review::Usage;

use self::mail::{FromCore, Letter, OVERFLOW, ToCore, in_bursts};
use self::migration::Move;
use self::review::Review;
use crate::flows::{FlowKey, Order};
use crate::{Config, Host, SlowPath};

/// The slow path's side of its cores.
pub(crate) struct Cores {
    /// Each group's core. A group that is on the move has its new one.
    owners: [u8; FlowGroup::COUNT],
    /// What waits to go to each core. The first's is always empty.
    mail: Vec<Parcel>,
    moving: Option<Move>,
    review: Option<Review>,
}

/// Where the mail for a group goes.
enum Address<'a> {
    Here,
    Away(&'a mut Parcel),
}

impl Cores {
    pub(crate) fn new(config: &Config) -> (Self, Core) {
        let count = config.scaling.as_ref().map_or(1, |scaling| scaling.cores.get());
        let cores = Self {
            owners: [0; FlowGroup::COUNT],
            mail: (0..count).map(|_| Parcel::default()).collect(),
            moving: None,
            review: config.scaling.clone().map(Review::new),
        };
        (cores, Core::owning(Groups::ALL, config))
    }

    #[inline]
    fn address(&mut self, group: Option<FlowGroup>) -> Address<'_> {
        let Some(group) = group else { return Address::Here };
        match (self.moving.as_mut().filter(|moving| moving.holds(group)), self.owners[group.index()]) {
            (Some(moving), _) => Address::Away(&mut moving.letters),
            (None, 0) => Address::Here,
            (None, owner) => Address::Away(&mut self.mail[usize::from(owner)]),
        }
    }

    /// Passes on a frame that has come to the wrong core, and says whether there was room.
    #[inline]
    fn forward(&mut self, group: FlowGroup, frame: &[u8]) -> bool {
        match self.moving.as_mut().filter(|moving| moving.holds(group)) {
            Some(moving) => moving.frames.push(frame),
            None => self.mail[usize::from(self.owners[group.index()])].push_frame(frame),
        }
    }
}

impl<H: Host> SlowPath<H> {
    /// Gives an order to a flow. On the first core that has taken effect when this returns.
    #[inline]
    pub(crate) fn order(&mut self, key: FlowKey, order: Order) {
        match self.cores.address(key.group) {
            Address::Away(parcel) => parcel.tell_core(ToCore::Order(key, order)),
            Address::Here => {
                // Earlier reports are for a caller that is in the middle of taking them.
                let earlier = self.core.flows.reports.len();
                self.core.flows.obey(key, order);
                while let Some((tcb, report)) = self.core.flows.reports.remove(earlier) {
                    self.handle_report(tcb, report);
                }
            }
        }
    }

    /// Every flow begins on the first core. This takes it to its own.
    pub(crate) fn send_to_owner(&mut self, key: FlowKey, flow: FlowId) {
        if let Address::Away(parcel) = self.cores.address(key.group) {
            parcel.tell_core(ToCore::Adopt(Box::new(self.core.flows.pack(flow))));
        }
    }

    /// Sends a frame back to its core, behind the flow that the core did not yet have.
    pub(crate) fn return_frame(&mut self, key: FlowKey, frame: &[u8]) {
        let fault = match self.cores.address(key.group) {
            Address::Away(parcel) => (!parcel.push_frame(frame)).then_some(OVERFLOW),
            Address::Here => Some("no_connection"),
        };
        fault.into_iter().for_each(|reason| self.drop_frame(reason));
    }

    /// Passes on the frames that are not the first core's, and gives those that are.
    #[inline]
    pub(crate) fn keep_own<'a>(&mut self, frames: &[&'a [u8]]) -> Option<ArrayVec<&'a [u8], BURST>> {
        (self.cores.mail.len() > 1)
            .then(|| self.core.sort(frames, |group, frame| self.cores.forward(group, frame)))
    }

    /// Takes what a core has sent, and leaves the parcel empty.
    pub fn handle_mail(&mut self, from: usize, parcel: &mut Parcel) {
        self.now = self.now.max(parcel.sent);
        self.core.flows.now = self.now;
        self.read_parcel(from, parcel);
        self.hear_first_core();
    }

    fn read_parcel(&mut self, from: usize, parcel: &mut Parcel) {
        parcel.open(|letter, frames| match letter {
            Letter::Frames(count) => {
                in_bursts(frames.take(count), |burst| self.take_frames(burst, Medium::Wire))
            }
            Letter::FromCore(FromCore::Report(tcb, report)) => self.handle_report(tcb, report),
            Letter::FromCore(FromCore::Strangers(frames)) => {
                frames.iter().for_each(|frame| self.handle_exception(frame, Medium::Wire));
                self.tell(from, ToCore::Answered);
            }
            Letter::FromCore(FromCore::Expecting) => self.handle_expecting(),
            Letter::FromCore(FromCore::Released(freight)) => self.finish_move(*freight),
            Letter::FromCore(FromCore::Reading(reading)) => self.handle_reading(from, *reading),
            Letter::ToCore(_) => unreachable!("no core gives orders"),
        });
    }

    fn tell(&mut self, core: usize, letter: ToCore) {
        if core == 0 {
            self.core.read(letter, &mut self.host);
        } else {
            self.cores.mail[core].tell_core(letter);
        }
    }

    /// Passes on the first core's news to clients, and takes its reports.
    #[inline]
    pub(crate) fn take_reports(&mut self) {
        self.core.flows.handle_notices(&mut self.host);
        while let Some((tcb, report)) = self.core.flows.reports.pop_front() {
            self.handle_report(tcb, report);
        }
    }

    /// The same, and its mail too. Only a call from outside ends with this, so that mail stays in order.
    #[inline]
    pub(crate) fn hear_first_core(&mut self) {
        self.take_reports();
        while self.core.has_mail() {
            let mut parcel = Parcel::default();
            self.core.poll_mail(&mut parcel);
            self.read_parcel(0, &mut parcel);
            self.take_reports();
        }
    }

    /// Whether [`Self::poll_mail`] would give any.
    #[inline]
    pub fn has_mail(&self, to: usize) -> bool {
        !self.cores.mail[to].is_empty()
    }

    /// Fills an empty parcel with what there is for a core, and says whether there is any.
    pub fn poll_mail(&mut self, to: usize, empty: &mut Parcel) -> bool {
        self.cores.mail[to].hand_over(empty, self.now)
    }

    /// Whether so much waits for some core that no more should be taken from the device or the clients.
    #[inline]
    pub fn is_congested(&self) -> bool {
        let holds_much = |moving: &Move| moving.is_congested() || self.core.is_congested();
        self.cores.mail[1..].iter().any(Parcel::is_congested)
            || self.cores.moving.as_ref().is_some_and(holds_much) && !self.core.must_receive()
    }

    /// As [`Core::handle_queue`], for the first core.
    #[inline]
    pub fn handle_queue(
        &mut self,
        received: Option<usize>,
        capacity: usize,
        has_drained: impl FnOnce() -> bool,
    ) {
        self.core.handle_queue(received, capacity, has_drained);
        self.hear_first_core();
    }

    /// As [`Core::handle_work`].
    #[inline]
    pub fn handle_work(&mut self, time: Duration) {
        if self.cores.review.is_some() {
            self.core.handle_work(time);
        }
    }
}
