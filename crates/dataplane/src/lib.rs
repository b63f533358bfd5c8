//! The data plane: one core's established flows, with their timers and congestion control.
//!
//! A thread runs its [`Core`] through [`CoreDriver`]. A received frame goes from `driver` through `core`, which
//! passes on the frames of other cores, and `flows` to the fast path. The slow path sees only the frames that
//! belong to no flow. It gives a flow [`Order`]s, and gets [`Report`]s.
//!
//! Nothing here does I/O or reads a clock.

#![forbid(unsafe_code)]

mod congestion;
mod core;
mod driver;
mod flows;
mod groups;
mod messages;
mod meter;
pub mod mss;
mod notifier;
mod orders;
mod outbox;
mod router;
mod rtt;
mod timers;

pub use self::core::Core;
pub use driver::{CoreDriver, Event, SecondaryCore};
pub use flows::{NewFlow, Settings, TcpState, shed_if_at};
pub use groups::Groups;
pub use messages::MessageBatch;
pub use meter::{LoadSample, TICK};
pub use notifier::{Marked, Notifier};
pub use orders::{Cause, Ending, FlowKey, InfoRequester, LastNumbers, LastState, Order, Report, TcbId};
pub use outbox::Outgoing;
pub use router::{Migration, Router};
pub use rtt::{INITIAL_RTO, backed_off};
pub use timers::{TimerName, Timers};
