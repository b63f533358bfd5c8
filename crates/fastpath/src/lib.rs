//! The fast path: the mechanism of established TCP flows.
//!
//! It moves payload between frames and the streams of a client's connection, acknowledges,
//! segments, and enforces the limits that the slow path sets. It does no I/O and reads no clock:
//! frames, kicks and the time go in through `handle_*`, and frames and notices come out through
//! `poll_*`. Memory is reserved when a flow is installed, and only a flow with more than eight gaps ever takes more.
//!
//! A received byte goes through `burst`, then `receive`; a sent one through `transmit`, and is
//! released by `acknowledge`, or found lost by `recovery` and sent again by `repair`.

mod acknowledge;
mod autotune;
mod burst;
mod control;
mod counters;
mod flow;
mod frames;
mod headers;
mod offload;
mod pacer;
mod payload;
mod per_flow;
mod prefetch;
mod reassembly;
mod receive;
mod recovery;
mod reordering;
mod repair;
mod schedule;
mod scoreboard;
mod table;
mod tenancy;
mod time;
mod transmit;
mod window;

use tasio_wire::Mac;

pub use burst::BURST;
pub use control::{CongestionSignal, Feedback, FlowInfo, SendLimit};
pub use counters::{DropReason, SegmentCounters};
pub use flow::{FlowEvents, FlowId, FlowSetup};
pub use frames::{FrameQueue, FrameSink, Medium};
pub use pacer::SharedRate;
pub use per_flow::PerFlow;
pub use tenancy::DetachedFlow;
pub use time::Instant;

use flow::{Flow, Rare};
use schedule::Schedule;
use table::Table;

/// The flows of one core.
pub struct FastPath {
    mac: Mac,
    /// Added to the clock in timestamps, so that they do not tell the service's age.
    timestamp_offset: u32,
    index: Table,
    flows: PerFlow<Flow>,
    /// The numbers that have been used and are free.
    vacant: Vec<FlowId>,
    /// Each flow's seldom-used state, at the same index.
    rare: Vec<Rare>,
    schedule: Schedule,
    counters: SegmentCounters,
}

impl FastPath {
    /// A fast path with no flows, which sends from `mac`. `timestamp_offset` should be random.
    pub fn new(mac: Mac, timestamp_offset: u32) -> Self {
        Self {
            mac,
            timestamp_offset,
            index: Table::default(),
            flows: PerFlow::default(),
            vacant: Vec::new(),
            rare: Vec::new(),
            schedule: Schedule::default(),
            counters: SegmentCounters::default(),
        }
    }

    /// The address that frames are sent from.
    pub fn mac(&self) -> Mac {
        self.mac
    }

    /// The value of the timestamps option at `now`.
    pub fn timestamp(&self, now: Instant) -> u32 {
        now.millis().wrapping_add(self.timestamp_offset)
    }

    /// What has been carried and dropped.
    pub fn counters(&self) -> &SegmentCounters {
        &self.counters
    }

    /// How many flows are installed.
    pub fn flows(&self) -> usize {
        self.index.len()
    }
}
