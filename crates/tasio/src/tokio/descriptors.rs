//! The descriptors through which tokio's own reactor wakes us: doorbells, sockets and timers.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Registers a copy of a descriptor with the current runtime, for reading.
pub(super) fn register_copy(fd: impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    register(rustix::io::fcntl_dupfd_cloexec(fd, 0)?, Interest::READABLE)
}

#[allow(deprecated, reason = "it is sound for a descriptor that it owns, and older tokios have nothing else")]
pub(super) fn register<T: AsRawFd>(fd: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    AsyncFd::with_interest(fd, interest)
}

/// Runs `clear` each time that a descriptor has become readable, and asks to be woken when it next does.
pub(super) fn poll_and_clear(
    fd: &AsyncFd<OwnedFd>,
    context: &mut Context<'_>,
    mut clear: impl FnMut(),
) -> io::Result<()> {
    while let Poll::Ready(mut guard) = fd.poll_read_ready(context)? {
        clear();
        guard.clear_ready();
    }
    Ok(())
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
        register(timer, Interest::READABLE).map(Self)
    }

    /// Whether it has gone off since the last call. The task is woken when it next does.
    pub(super) fn has_ticked(&self, context: &mut Context<'_>) -> io::Result<bool> {
        let mut went_off = false;
        poll_and_clear(&self.0, context, || went_off |= rustix::io::read(&self.0, &mut [0; 8]).is_ok())?;
        Ok(went_off)
    }

    pub(super) async fn tick(&self) -> io::Result<()> {
        poll_fn(|context| if self.has_ticked(context)? { Poll::Ready(Ok(())) } else { Poll::Pending }).await
    }
}
