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
use std::time::Duration;

use tokio::io::unix::AsyncFd;

use super::descriptors::{self, Ticker};
use super::reactor::Reactor;
use crate::pace::Wait;
use crate::service::TICK;

/// The longest that a spin keeps its thread from the rest of the runtime.
const SLICE: Duration = Duration::from_micros(5);

pub(super) struct Driver {
    bell: AsyncFd<OwnedFd>,
    ticker: Ticker,
    reactor: Arc<Reactor>,
    /// The present wait for a mark, which may span many polls.
    wait: Option<Wait>,
    woken: Vec<Waker>,
}

/// How a slice of waiting ended.
#[derive(PartialEq, Eq)]
enum Outcome {
    News,
    SpinAgain,
    Sleep,
}

impl Driver {
    pub(super) fn new(reactor: Arc<Reactor>) -> io::Result<Self> {
        let (bell, ticker) = (descriptors::register_copy(reactor.waiter.bell())?, Ticker::new(TICK)?);
        Ok(Self { bell, ticker, reactor, wait: None, woken: Vec::new() })
    }

    /// Sees to the descriptors, and says whether there is any reason to go on.
    fn upkeep(&self, context: &mut Context<'_>) -> io::Result<bool> {
        descriptors::heed(&self.bell, context)?;
        let is_over = || !self.reactor.waiter.session().check_alive() || self.reactor.stop_if_unused();
        Ok(!(self.ticker.has_ticked(context)? && is_over()))
    }

    fn await_news(&mut self) -> Outcome {
        let waiter = &self.reactor.waiter;
        self.wait.iter_mut().for_each(Wait::woke);
        if waiter.has_news() {
            return Outcome::News;
        }
        let wait = self.wait.get_or_insert_with(Wait::new);
        let end = wait.now() + SLICE;
        while wait.spin(waiter.session()) {
            if waiter.has_news() {
                return Outcome::News;
            } else if wait.now() >= end {
                return Outcome::SpinAgain;
            }
        }
        Outcome::Sleep
    }

    fn wake(&mut self) {
        self.woken.drain(..).for_each(Waker::wake);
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
        let outcome = driver.await_news();
        if outcome == Outcome::News {
            driver.wait = None;
            driver.reactor.collect(&mut driver.woken);
            driver.wake();
        }
        // The bell is asked for even if this task will be back at once. A task that computes for long
        // may get this thread first, and the bell then brings the driver to an idle one.
        if !driver.reactor.waiter.announce_sleep() {
            context.waker().wake_by_ref();
        } else if outcome != Outcome::Sleep {
            // Unlike a plain wake-up, this waits until the runtime has run the rest and polled the kernel.
            let _ = pin!(tokio::task::yield_now()).poll(context);
        }
        Poll::Pending
    }
}

/// The service or the runtime has gone, or the last socket has.
impl Drop for Driver {
    fn drop(&mut self) {
        self.reactor.waiter.cancel_sleep();
        self.reactor.stop(&mut self.woken);
        self.wake();
    }
}
