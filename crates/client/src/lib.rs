//! All of a client's socket logic, for the preloaded library and the `tasio` crate alike.
//!
//! | Job | Items |
//! |---|---|
//! | Finding a service, and keeping it across `fork` | [`Client`], [`Session`], [`Fork`] |
//! | Choosing between the service and the kernel | [`Connect`], [`Listening`], [`Fallback`], [`options`] |
//! | Taking over a kernel connection, and giving it back | [`Candidate`], [`Splice`] |
//! | Doing all of that for a program that never sees the descriptor | [`OwnedConnection`] |
//! | Moving the bytes of a connection that the service carries | [`Connection`] |
//! | Blocking on one connection | [`Call`], [`Wait`] |
//! | Waiting for many sockets | [`Waiter`], [`Sleep`], [`epoll`] |
//! | What an adapter supplies | [`Adapter`], [`Caller`] |
//!
//! System calls go straight to the kernel wherever rustix has them, so this can run inside a library that
//! interposes libc's.

mod adapter;
mod attachment;
mod budget;
mod call;
mod candidate;
mod client;
mod connect;
mod connection;
mod elision;
pub mod epoll;
mod fallback;
mod fork;
mod handles;
mod holders;
pub mod kernel;
mod listener;
mod listening;
mod messages;
pub mod options;
mod owned;
mod pacing;
mod prefetch;
mod prepared;
mod ready_list;
mod session;
mod sharing;
mod splice;
mod strangers;
mod transfer;
mod wait;
mod waiter;
mod watchable;
mod writer;
mod zero_copy;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use adapter::{Adapter, HiddenRings, KeptFd, Linked, RingSearch, Urgency};
use attachment::Attachment;
pub use call::{Call, Payload, Unsent};
pub use candidate::{Candidate, Direction, Review};
pub use client::{Client, Fork, POLICY_VARIABLE};
pub use connect::{Connect, Route, Unconnected};
pub use connection::{Connection, Readiness};
use elision::note_sharing;
pub use elision::{look_for_zio, use_zio};
pub use fallback::{Counts, Fallback};
pub use fork::{Inheritance, around_forks};
pub use holders::{Ticket, Transit};
pub use kernel::Opener;
pub use listener::Listener;
pub use listening::Listening;
pub use owned::{OwnedConnection, OwnedFork, Transfer, Waiting, hold_off_forks};
pub use pacing::Pacing;
pub use prefetch::{PREFETCH_BATCH, prefetch};
pub use ready_list::ReadyList;
pub use rustix::io::Errno;
pub use session::Session;
pub use splice::{Feed, ReadFlags, Room, Splice, sweep};
pub use tasio_queues::ReadMode;
pub use tasio_queues::control::Audience;
pub use tasio_queues::stats::OptionName;
pub use tasio_queues::system::coarse_now;
pub use wait::{BUSY_KERNEL_GAP, Caller, SPINNING_KERNEL_GAP, TICK, UNWATCHED_TICK, Uninterrupted, Wait};
pub use waiter::Waiter;
pub use watchable::{Sleep, Watchable};
pub use zero_copy::Receipt;

/// Locks a mutex. What ours guard stays usable after a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
