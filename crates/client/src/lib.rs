//! A client's side of the queues.
//!
//! A process has one [`Session`] with the service, through which it opens [`Connection`]s and
//! [`Listener`]s. Nothing here waits for the network: a call that cannot proceed fails with `AGAIN`,
//! and the caller sleeps on the socket's [`WaitQueue`](tasio_queues::WaitQueue) or on a [`Waiter`].
//!
//! System calls go straight to the kernel, so this can run inside a library that interposes libc's.

mod attachment;
mod batch;
mod connection;
mod elision;
mod fork;
mod kernel;
mod ledger;
mod lending;
mod listener;
mod prepared;
mod progress;
mod session;
mod sharing;
mod transfer;
mod waiter;
mod warming;
mod writer;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use attachment::Attachment;
pub use batch::{Batch, Checkpoint};
pub use connection::{Connection, Readiness};
pub use elision::{look_for_zio, note_sharing, use_zio};
pub use fork::{Fork, Inheritance, around_forks};
pub use kernel::{unacknowledged_in_kernel, window_in_kernel};
pub use lending::{Receipt, Receiving, Sending};
pub use listener::Listener;
pub use progress::{Phase, Progress};
pub use rustix::io::Errno;
pub use session::{Declined, Session};
pub use tasio_queues::ReadMode;
pub use waiter::Waiter;
pub use warming::{WARM_BATCH, warm};

/// A descriptor that the client keeps open.
pub type Kept = Box<dyn AsFd + Send + Sync>;

/// How the client's descriptors live among the program's.
pub trait Housekeeping: Sync {
    /// Takes charge of a descriptor. A preloaded library hides it from the program.
    fn keep(&self, fd: OwnedFd) -> Result<Kept, Errno>;

    /// Whether descriptors that are only for speed may be kept.
    fn has_room(&self) -> bool;

    /// Runs `work`, for which a descriptor was lacking, with a few more available if that can be.
    fn with_headroom(&self, work: &mut dyn FnMut());

    /// Gives a turn to a service that runs only on this thread, and says whether there is one.
    fn run_service(&self) -> bool {
        false
    }
}

/// A process's [`Housekeeping`].
pub type Keeper = &'static dyn Housekeeping;

/// Locks a mutex. What ours guard stays usable after a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
