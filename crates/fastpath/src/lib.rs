//! The fast path: the mechanism of established TCP flows.
//!
//! It moves payload between frames and the streams of a client's connection, acknowledges, segments, and enforces the
//! limits that congestion control sets. It does no I/O and reads no clock: frames, kicks and the time go in through
//! `handle_*`, and frames and events come out through `poll_*`. Memory is reserved when a flow is installed, and only a
//! flow with more than eight gaps ever takes more.
//!
//! A received byte goes through `burst`, then `receive`. A sent byte goes through `transmit` and is released by
//! `acknowledge`, or is found lost by `recovery` and sent again by `retransmit`.

mod acknowledge;
mod autotune;
mod buffers;
mod bulk;
mod burst;
mod control;
mod counters;
mod entry;
mod flow;
mod frames;
mod headers;
mod install;
mod offload;
mod pacer;
mod per_flow;
mod prefetch;
mod reassembly;
mod receive;
mod recovery;
mod recovery_state;
mod retransmit;
mod schedule;
mod scoreboard;
mod table;
mod time;
mod transmit;

use tasio_wire::Mac;

pub use buffers::SocketBuffers;
pub use burst::BURST;
pub use control::{CongestionSignal, Feedback, FlowInfo, SendLimit};
pub use counters::SegmentCounters;
pub use flow::{FlowEvents, FlowId, FlowSetup};
pub use frames::{FrameQueue, Medium};
pub use install::DetachedFlow;
pub use pacer::SharedRate;
pub use per_flow::PerFlow;
pub use time::Instant;

use counters::DropReason;
use flow::{ColdState, Flow};
use schedule::Schedule;
use table::FlowTable;

/// The flows of one core.
#[derive(Default)]
pub struct FastPath {
    mac: Mac,
    /// Added to the clock in timestamps, so that they do not tell the service's age.
    timestamp_offset: u32,
    index: FlowTable,
    flows: PerFlow<Flow>,
    /// The ids of removed flows, for reuse.
    free_ids: Vec<FlowId>,
    /// Each flow's seldom-used state, at the same index.
    cold: Vec<ColdState>,
    schedule: Schedule,
    counters: SegmentCounters,
}

impl FastPath {
    /// A fast path with no flows, which sends from `mac`. `timestamp_offset` should be random.
    pub fn new(mac: Mac, timestamp_offset: u32) -> Self {
        Self { mac, timestamp_offset, ..Self::default() }
    }

    /// The value of the timestamps option at `now`.
    pub fn timestamp(&self, now: Instant) -> u32 {
        now.millis().wrapping_add(self.timestamp_offset)
    }

    /// The totals of segments and bytes, and of drops by reason.
    pub fn counters(&self) -> &SegmentCounters {
        &self.counters
    }
}
