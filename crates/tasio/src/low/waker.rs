//! Ending another thread's wait.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::event::{EventfdFlags, eventfd};
use tasio_queues::Sleeper;

/// Makes a [`Poller::poll`](super::Poller::poll) return, from any thread.
#[derive(Clone)]
pub struct Waker(pub(super) Arc<Alarm>);

pub(super) struct Alarm {
    rung: AtomicBool,
    pub(super) sleeper: Sleeper,
    /// It is watched edge-triggered, and never read.
    pub(super) fd: OwnedFd,
}

impl Waker {
    pub(super) fn new() -> io::Result<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Alarm { rung: AtomicBool::new(false), sleeper: Sleeper::default(), fd })))
    }

    /// Ends the present wait, or else the next. It makes a system call only if the poller sleeps.
    pub fn wake(&self) {
        self.0.rung.store(true, Release);
        if self.0.sleeper.claim() {
            let _ = rustix::io::write(&self.0.fd, &1u64.to_ne_bytes());
        }
    }

    #[inline]
    pub(super) fn is_rung(&self) -> bool {
        self.0.rung.load(Relaxed)
    }

    #[inline]
    pub(super) fn take(&self) -> bool {
        self.is_rung() && self.0.rung.swap(false, Acquire)
    }
}

impl std::fmt::Debug for Waker {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Waker").finish_non_exhaustive()
    }
}
