//! The real fast and slow paths on virtual time, with real shared memory and a fake machine.
//!
//! A [`Node`] is one service, and the calls that its clients make. On [`Hardware`] it has several
//! cores. A [`Network`] joins nodes through a switch, and does to their frames whatever its [`Cable`] and its seed say. [`Traffic`] runs
//! checked transfers over that, for the [`experiments`].

mod cable;
pub mod experiments;
mod host;
mod network;
mod node;
mod pattern;
mod random;
pub mod scaling;
mod takeover;
mod threads;
mod traffic;

pub use cable::Cable;
pub use host::{FakeHost, watch};
pub use network::Network;
pub use node::{ALICE, BOB, Listener, Node, Socket, USER};
pub use pattern::pattern;
pub use random::{Random, for_each_seed, seeds};
pub use takeover::TakenOver;
pub use threads::{Hardware, Queues};
pub use traffic::{Traffic, Transfer};
