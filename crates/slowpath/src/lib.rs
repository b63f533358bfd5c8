//! The slow path: every decision that is not made for an established flow.
//!
//! [`SlowPath`], in `dispatch`, gives each frame, timer and request to one of these parts. Each keeps its state
//! private, and calls only the parts below it:
//!
//! - `registry` knows which client holds which socket.
//! - `scaling` chooses the number of cores, and which queues each has.
//! - `tcp` has the handshakes, and keeps each connection's name until TIME-WAIT is over.
//! - `neighbours` finds next hops, and answers for the addresses that the service owns.
//! - `listeners` has the accept queues.
//! - `sockets` has the ends of connections that clients hold, and `arenas` their memory.
//! - [`Env`] is what they all use: the machine, the data plane, the timers, the accounts and the routes.
//!
//! It reads no clock and opens nothing. What it needs from the machine it asks of a [`Host`], which tests replace.

#![forbid(unsafe_code)]

mod accounts;
mod arenas;
mod config;
mod counters;
mod dispatch;
mod env;
mod holders;
mod host;
mod listeners;
mod neighbours;
mod policy;
mod registry;
mod routes;
mod scaling;
mod sockets;
mod tcp;
mod timers;

pub use accounts::{Account, Accounts, Capacity, Charge, Resource};
pub use config::{Config, LOOPBACK_MTU, Scaling};
pub use counters::{Counters, Inventory};
pub use dispatch::{Answer, Page, SlowPath, loopback_if_unspecified};
pub use env::Env;
pub use host::{Host, ListenRequest, ListenerId, ListenerStatus};
pub use ipnet::IpNet;
pub use listeners::Listing;
pub use policy::{Direction, Limits, Policy, Rule};
pub use scaling::{Allotment, Migration, Usage};
pub use sockets::ConnectionEntry;
pub use tcp::ForKernel;
