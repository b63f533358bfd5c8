//! The data plane: established flows, with their timers and congestion control.
//!
//! The service's first thread runs a [`Core`] through [`CoreDriver`]. A received frame goes from `driver` through `flows` to
//! the fast path. The slow path sees only the frames that belong to no flow. It gives a flow [`Order`]s, and gets
//! [`Report`]s.
//!
//! With several cores, the flows of each of the device's queues are in a [`Shard`], which a worker thread runs. The
//! [`Router`] of the first thread's core knows which shard has which flow.
//!
//! Nothing here does I/O or reads a clock.

#![forbid(unsafe_code)]

mod congestion;
mod core;
mod driver;
mod flows;
mod frames;
mod messages;
mod meter;
pub mod mss;
mod notifier;
mod orders;
mod outbox;
mod router;
mod rtt;
mod shard;
mod timers;

pub use self::core::Core;
pub use driver::{CoreDriver, Event};
pub use flows::{FlowCounters, NewFlow, Settings, TcpState, shed_if_at};
pub use frames::{Frames, OVERFLOW};
pub use messages::{FromShard, ToShard};
pub use meter::{LoadSample, Meter, TICK};
pub use notifier::{Marked, Notifier};
pub use orders::{Cause, Ending, InfoPurpose, InfoRequester, LastNumbers, LastState, Order, Report, TcbId};
pub use outbox::Outgoing;
pub use router::{Detours, Router};
pub use rtt::{INITIAL_RTO, backed_off};
pub use shard::{QueueId, Shard};
pub use timers::{TimerName, Timers};
