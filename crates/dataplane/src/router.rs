//! Which core each flow group's frames and orders go to, also while groups migrate.
//!
//! One migration runs at a time, and loses or reorders no frame:
//!
//! 1. The new core is told to expect the groups, and from then on keeps their frames.
//! 2. The device is steered. The first core holds back all that it has for the groups.
//! 3. The old core takes what was in its queue, detaches the flows, and lets their last frames leave.
//! 4. The new core is given the flows, and then the frames from oldest to newest: those that the slow
//!    path had sent back, those that the old core had kept, those held back, and its own.

use tasio_wire::FlowGroup;

use crate::groups::Groups;
use crate::messages::{Frames, FromCore, Message, MessageBatch, MigrationBatch, ToCore};

/// A move of flow groups between two cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Migration {
    /// The groups that move.
    pub groups: Groups,
    /// The core that has them.
    pub from: u8,
    /// The core that gets them.
    pub to: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Announced,
    Expected,
    Steered,
}

struct Move {
    plan: Migration,
    stage: Stage,
    /// Orders, new flows, and the frames that had raced those.
    messages: MessageBatch,
    frames: Frames,
}

impl Move {
    #[inline]
    fn holds(&self, group: FlowGroup) -> bool {
        self.stage == Stage::Steered && self.plan.groups.contains(group)
    }
}

/// Only the first core knows the groups' owners. The others send everything to the first.
pub struct Router {
    /// Each group's core. A migrating group has its new one.
    owners: [u8; FlowGroup::COUNT],
    /// What waits to go to each core. The first batch also takes messages for the slow path.
    pub(crate) outgoing: Vec<MessageBatch>,
    moving: Option<Move>,
}

impl Router {
    pub(crate) fn new(cores: u8) -> Self {
        let outgoing = (0..cores).map(|_| MessageBatch::default()).collect();
        Self { owners: [0; FlowGroup::COUNT], outgoing, moving: None }
    }

    /// Each group's core.
    pub fn owners(&self) -> &[u8; FlowGroup::COUNT] {
        &self.owners
    }

    /// The batch that takes a group's messages, or `None` if the group is the first core's.
    #[inline]
    pub(crate) fn batch_for(&mut self, group: Option<FlowGroup>) -> Option<&mut MessageBatch> {
        let group = group?;
        match (self.moving.as_mut().filter(|moving| moving.holds(group)), self.owners[group.index()]) {
            (Some(moving), _) => Some(&mut moving.messages),
            (None, 0) => None,
            (None, owner) => Some(&mut self.outgoing[usize::from(owner)]),
        }
    }

    pub(crate) fn tell_slow_path(&mut self, message: FromCore) {
        self.outgoing[0].push(Message::FromCore(message));
    }

    /// Passes on a frame that has come to the wrong core. Returns false if there was no room.
    #[inline]
    pub(crate) fn forward(&mut self, group: FlowGroup, frame: &[u8]) -> bool {
        match self.moving.as_mut().filter(|moving| moving.holds(group)) {
            Some(moving) => moving.frames.push(frame),
            None => self.outgoing[usize::from(self.owners[group.index()])].push_frame(frame),
        }
    }

    /// Whether a migration is under way.
    #[inline]
    pub fn is_migrating(&self) -> bool {
        self.moving.is_some()
    }

    /// Whether the migration has held back too much.
    pub(crate) fn is_congested(&self) -> bool {
        self.moving.as_ref().is_some_and(|held| held.messages.is_congested() || held.frames.is_congested())
    }

    pub(crate) fn start(&mut self, plan: Migration) {
        let messages = MessageBatch::default();
        self.moving = Some(Move { plan, stage: Stage::Announced, messages, frames: Frames::default() });
    }

    pub(crate) fn handle_expecting(&mut self) {
        if let Some(moving) = &mut self.moving {
            moving.stage = Stage::Expected;
        }
    }

    /// Whether a migration waits for the device to be steered.
    #[inline]
    pub fn wants_to_steer(&self) -> bool {
        self.moving.as_ref().is_some_and(|moving| moving.stage == Stage::Expected)
    }

    /// Gives the groups to their new core, once that expects them.
    #[inline]
    pub(crate) fn steer(&mut self) -> Option<Migration> {
        let moving = self.moving.as_mut().filter(|moving| moving.stage == Stage::Expected)?;
        moving.stage = Stage::Steered;
        for group in moving.plan.groups.iter() {
            self.owners[group.index()] = moving.plan.to;
        }
        Some(moving.plan)
    }

    /// Ends the migration. Returns the new core, and all that it must be told, in order.
    pub(crate) fn finish(&mut self, released: MigrationBatch) -> Option<(usize, Vec<ToCore>)> {
        let Move { plan, mut messages, frames, .. } = self.moving.take()?;
        let backlog = |frames| ToCore::Backlog(Box::new(frames));
        let mut all = vec![ToCore::Attach(released.flows)];
        messages.open(|message, frames| match message {
            Message::ToCore(message) => all.push(message),
            Message::Frames(count) => all.push(backlog(frames.take(count).collect())),
            Message::FromCore(_) => unreachable!("only the first core's messages are held back"),
        });
        all.extend([backlog(released.frames), backlog(frames), ToCore::Own]);
        Some((plan.to.into(), all))
    }
}
