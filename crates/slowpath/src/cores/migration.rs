//! Moves flow groups from one core to another, one move at a time, with no frame lost or out of order.
//!
//! 1. The new core is told to expect the groups, and from then on keeps their frames.
//! 2. The device is steered. The slow path holds back all that it has for the groups.
//! 3. The old core takes what was in its queue, packs the flows, and lets their last frames leave.
//! 4. The new core is given the flows, and then the frames from oldest to newest: those that the slow
//!    path had sent back, those that the old core had put by, those held back, and its own.

use tasio_wire::FlowGroup;

use super::Groups;
use super::mail::{Frames, Freight, Letter, Parcel, ToCore};
use crate::{Host, SlowPath};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub(super) groups: Groups,
    pub(super) from: u8,
    pub(super) to: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Announced,
    Expected,
    Steered,
}

pub(super) struct Move {
    plan: Plan,
    stage: Stage,
    /// Orders, new flows, and the frames that had raced those.
    pub(super) letters: Parcel,
    pub(super) frames: Frames,
}

impl Move {
    #[inline]
    pub(super) fn holds(&self, group: FlowGroup) -> bool {
        self.stage == Stage::Steered && self.plan.groups.contains(group)
    }

    pub(super) fn is_congested(&self) -> bool {
        self.letters.is_congested() || self.frames.is_congested()
    }
}

impl<H: Host> SlowPath<H> {
    pub(super) fn start_move(&mut self, plan: Plan) {
        let (letters, frames) = Default::default();
        self.cores.moving = Some(Move { plan, stage: Stage::Announced, letters, frames });
        self.tell(plan.to.into(), ToCore::Expect(Box::new(plan.groups)));
    }

    pub(super) fn handle_expecting(&mut self) {
        self.cores.moving.iter_mut().for_each(|moving| moving.stage = Stage::Expected);
    }

    /// Whether [`Self::poll_steering`] has a table to give.
    #[inline]
    pub fn wants_to_steer(&self) -> bool {
        self.cores.moving.as_ref().is_some_and(|moving| moving.stage == Stage::Expected)
    }

    /// The core of each flow group, if that has changed. A device that can steer must be told before
    /// any more mail is sent, and before its next frames are taken.
    #[inline]
    pub fn poll_steering(&mut self) -> Option<[u8; FlowGroup::COUNT]> {
        let moving = self.cores.moving.as_mut().filter(|moving| moving.stage == Stage::Expected)?;
        let Plan { groups, from, to } = moving.plan;
        moving.stage = Stage::Steered;
        groups.iter().for_each(|group| self.cores.owners[group.index()] = to);
        self.tell(from.into(), ToCore::Release(Box::new(groups)));
        Some(self.cores.owners)
    }

    pub(super) fn finish_move(&mut self, freight: Freight) {
        let Some(Move { plan, mut letters, frames, .. }) = self.cores.moving.take() else { return };
        let (to, flows) = (usize::from(plan.to), freight.flows.len());
        self.tell(to, ToCore::Unload(freight.flows));
        letters.open(|letter, frames| match letter {
            Letter::ToCore(letter) => self.tell(to, letter),
            Letter::Frames(count) => self.tell(to, ToCore::Backlog(Box::new(frames.take(count).collect()))),
            Letter::FromCore(_) => unreachable!("only the slow path's mail is held back"),
        });
        [freight.frames, frames]
            .into_iter()
            .for_each(|frames| self.tell(to, ToCore::Backlog(Box::new(frames))));
        self.tell(to, ToCore::Own);
        self.handle_moved(flows);
    }
}
