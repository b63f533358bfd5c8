//! The task that turns a ready set's marks into wake-ups.
//!
//! It is to accelerated sockets what tokio's call of `epoll_wait` is to the kernel's. While its waits have
//! been short it spins, in slices between which the runtime serves its other tasks, timers and
//! descriptors. Otherwise it sleeps on the doorbell, which is one of those descriptors.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tasio_client::{SPINNING_KERNEL_GAP, TICK};
use tokio::io::unix::AsyncFd;

use super::descriptors::{self, Ticker};
use super::reactor::Reactor;
use crate::client::Wait;

pub(super) struct Driver {
    doorbell: AsyncFd<OwnedFd>,
    kernel_sockets: AsyncFd<OwnedFd>,
    ticker: Ticker,
    /// Whether everyone has been woken for the end of the service.
    is_orphan: bool,
    reactor: Arc<Reactor>,
    /// The present wait for a mark, which may span many polls.
    wait: Option<Wait>,
    woken: Vec<Waker>,
}

/// How a slice of waiting ended.
#[derive(PartialEq, Eq)]
enum SliceEnd {
    Marked,
    SpinAgain,
    Sleep,
}

impl Driver {
    pub(super) fn new(reactor: Arc<Reactor>) -> io::Result<Self> {
        let doorbell = descriptors::register_copy(reactor.waiter.doorbell())?;
        let ticker = Ticker::new(TICK)?;
        let kernel_sockets = descriptors::register_copy(&reactor.kernel_sockets)?;
        Ok(Self {
            doorbell,
            kernel_sockets,
            ticker,
            is_orphan: false,
            reactor,
            wait: None,
            woken: Vec::new(),
        })
    }

    /// Polls the descriptors. It is false once there is no reason to go on.
    fn upkeep(&mut self, context: &mut Context<'_>) -> io::Result<bool> {
        let Self { reactor, woken, .. } = self;
        // Whatever this leaves unread, the next ring is a new edge.
        descriptors::poll_and_clear(&self.doorbell, context, || reactor.waiter.silence())?;
        descriptors::poll_and_clear(&self.kernel_sockets, context, || reactor.collect_kernel_events(woken))?;
        if self.ticker.has_ticked(context)? {
            tasio_client::sweep();
            // The sockets that the service carried now fail, and splices carry on.
            if !self.is_orphan && !reactor.waiter.session().check_alive() {
                self.is_orphan = true;
                reactor.collect_all(woken);
            }
            if reactor.stop_if_unused() {
                return Ok(false);
            }
        }
        woken.drain(..).for_each(Waker::wake);
        Ok(!reactor.waiter.is_broken())
    }

    fn await_marks(&mut self) -> SliceEnd {
        let waiter = &self.reactor.waiter;
        if let Some(wait) = &mut self.wait {
            wait.update_clock();
        }
        if waiter.has_marks() {
            return SliceEnd::Marked;
        }
        let wait = self.wait.get_or_insert_with(|| Wait::on_socket(None));
        let end = wait.now() + SPINNING_KERNEL_GAP;
        while wait.spin(waiter.session()) {
            if waiter.has_marks() {
                return SliceEnd::Marked;
            } else if wait.now() >= end {
                return SliceEnd::SpinAgain;
            }
        }
        SliceEnd::Sleep
    }
}

impl Future for Driver {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let driver = self.get_mut();
        driver.reactor.waiter.cancel_sleep();
        if !driver.upkeep(context).unwrap_or(false) {
            return Poll::Ready(());
        }
        let outcome = driver.await_marks();
        if outcome == SliceEnd::Marked {
            driver.wait = None;
            driver.reactor.collect(&mut driver.woken);
            driver.woken.drain(..).for_each(Waker::wake);
        }
        // The doorbell is asked for even if this task will be back at once. A task that computes for long
        // may get this thread first, and the doorbell then brings the driver to an idle one.
        if !driver.reactor.waiter.announce_sleep() {
            context.waker().wake_by_ref();
        } else if outcome != SliceEnd::Sleep {
            // Unlike a plain wake-up, this waits until the runtime has run the rest and polled the kernel.
            let _ = pin!(tokio::task::yield_now()).poll(context);
        }
        Poll::Pending
    }
}

/// The runtime or the last socket has gone, or a peer has misused the doorbell.
impl Drop for Driver {
    fn drop(&mut self) {
        self.reactor.waiter.cancel_sleep();
        self.reactor.stop(&mut self.woken);
        self.woken.drain(..).for_each(Waker::wake);
    }
}
