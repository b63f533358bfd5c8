//! The descriptors through which tokio's own reactor wakes us: doorbells, listeners and timers.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Registers a copy of a descriptor with the current runtime, for reading.
pub(super) fn register_copy(fd: impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    register(rustix::io::fcntl_dupfd_cloexec(fd, 0)?)
}

#[allow(deprecated, reason = "it is sound for a descriptor that it owns, and older tokios have nothing else")]
fn register(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    AsyncFd::with_interest(fd, Interest::READABLE)
}

/// Silences a doorbell or a timer, and asks to be woken when it next goes off. It is true if it had gone off.
pub(super) fn poll_and_clear(fd: &AsyncFd<OwnedFd>, context: &mut Context<'_>) -> io::Result<bool> {
    let mut went_off = false;
    while let Poll::Ready(mut guard) = fd.poll_read_ready(context)? {
        // Whatever this leaves unread, the next ring is a new edge.
        went_off |= rustix::io::read(fd.get_ref(), &mut [0; 512]).is_ok();
        guard.clear_ready();
    }
    Ok(went_off)
}

/// A periodic timer. It is the kernel's, since a runtime's own may be disabled, or paused for a test.
pub(super) struct Ticker(AsyncFd<OwnedFd>);

impl Ticker {
    pub(super) fn new(period: Duration) -> io::Result<Self> {
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let period = period.try_into().map_err(io::Error::other)?;
        let times = Itimerspec { it_interval: period, it_value: period };
        timerfd_settime(&timer, TimerfdTimerFlags::empty(), &times)?;
        register(timer).map(Self)
    }

    /// See [`poll_and_clear`].
    pub(super) fn has_ticked(&self, context: &mut Context<'_>) -> io::Result<bool> {
        poll_and_clear(&self.0, context)
    }

    pub(super) async fn tick(&self) -> io::Result<()> {
        poll_fn(|context| if self.has_ticked(context)? { Poll::Ready(Ok(())) } else { Poll::Pending }).await
    }
}
