//! The messages between the slow path and a shard. Whoever carries them must keep them in order.

use tasio_fastpath::Instant;

use crate::flows::MigratedFlow;
use crate::frames::Frames;
use crate::orders::{Order, Report, TcbId};
use crate::outbox::Outgoing;

/// With this many messages unsent, their receiver counts as congested.
pub(crate) const CONGESTED: usize = 1 << 15;

pub(crate) enum Instruction {
    Order(TcbId, Order),
    /// A flow that is new, or whose frames now come by this shard's queue.
    Attach(Box<MigratedFlow>),
    /// The flow's frames come by another queue, so it must leave.
    Detach(TcbId),
    /// The batch's next frame, which is for a flow of this shard.
    Frame,
    Send(Box<Outgoing>),
    /// The slow path has handled the shard's unmatched frames, and has sent all that follows from them.
    Answered,
}

/// Messages for a shard. An emptied batch keeps its memory, and is worth using again.
#[derive(Default)]
pub struct ToShard {
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) frames: Frames,
    /// The receiver's clock must not be behind this, or a flow would see time run backwards.
    pub(crate) sent: Instant,
}

impl ToShard {
    /// How many messages it holds.
    pub fn count(&self) -> usize {
        self.instructions.len()
    }
}

/// Messages from a shard, in the order of these fields. An emptied batch is worth using again.
#[derive(Default)]
pub struct FromShard {
    pub(crate) reports: Vec<(TcbId, Report)>,
    pub(crate) detached: Vec<(TcbId, MigratedFlow)>,
    /// Frames for which the shard has no flow.
    pub(crate) unmatched: Frames,
    pub(crate) sent: Instant,
}

impl FromShard {
    /// How many messages it holds.
    pub fn count(&self) -> usize {
        self.reports.len() + self.detached.len() + self.unmatched.iter_from(0).count()
    }
}
