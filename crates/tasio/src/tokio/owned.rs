//! Waiting for a connection that the kernel has opened, through its take-overs and give-backs.
//!
//! Its socket is in tokio's reactor throughout, and tokio's record of its readiness is cleared only when the kernel is
//! sure to raise another edge. So that record is right whenever the connection comes back to the kernel. A thaw shows
//! a hang-up for a moment, which tokio would never forget, so the socket is registered anew after one.

use std::io;
use std::net::TcpStream;
use std::pin::pin;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};

use bytes::BufMut;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tasio_client::{
    Direction, Errno, OwnedConnection, ReadMode, Readiness, Splice, Transfer, Waiting, Watchable, lock,
};
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, ReadBuf, Ready};
use tokio::runtime;
use tokio::task::coop;

use super::descriptors;
use super::reactor::SpliceRegistration;
use super::wakers::{WakerSlot, Wakers};
use super::watched::{change_for, readiness};
use crate::error::{unless_blocked, would_block};

type InReactor = AsyncFd<Arc<TcpStream>>;

pub(super) struct Owned {
    kernel: Mutex<Arc<InReactor>>,
    /// Whether the service is the other end of the present splice, or was of the last.
    was_on_device: AtomicBool,
    registration: Mutex<Option<SpliceRegistration>>,
    /// The connection's count of switches when `registration` was brought up to date.
    switches: AtomicU32,
    /// Every task that waits is here too, since a switch must wake it.
    wakers: Arc<Wakers>,
    runtime: runtime::Handle,
    pub(super) connection: Arc<OwnedConnection>,
}

/// Who wakes a task that waits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WokenBy {
    /// tokio, for there is no splice.
    Kernel,
    /// The driver, which follows the splice.
    Driver,
    /// tokio, for no driver could follow the splice. It has been given back, but may still hold bytes.
    KernelAfterSplice,
}

fn interest_in(direction: Direction) -> Interest {
    if direction == Direction::In { Interest::READABLE } else { Interest::WRITABLE }
}

fn slot_for(direction: Direction) -> WakerSlot {
    if direction == Direction::In { WakerSlot::Reader } else { WakerSlot::Writer }
}

fn register(socket: &Arc<TcpStream>) -> io::Result<Arc<InReactor>> {
    let register = |socket| descriptors::register(socket, Interest::READABLE | Interest::WRITABLE);
    // It may be in this runtime already, whose epoll set takes each descriptor only once.
    register(socket.clone()).or_else(|_| register(Arc::new(socket.try_clone()?))).map(Arc::new)
}

impl Owned {
    /// Registers a socket that does not block with the current runtime.
    pub(super) fn new(connection: Arc<OwnedConnection>) -> io::Result<Self> {
        let owned = Self {
            kernel: Mutex::new(register(connection.socket())?),
            was_on_device: false.into(),
            registration: Mutex::new(None),
            switches: AtomicU32::new(0),
            wakers: Arc::default(),
            runtime: runtime::Handle::current(),
            connection,
        };
        owned.connection.observe(&owned.everyone());
        owned.woken_by();
        Ok(owned)
    }

    #[inline]
    fn kernel(&self) -> Arc<InReactor> {
        lock(&self.kernel).clone()
    }

    fn everyone(&self) -> Waker {
        self.wakers.clone().into()
    }

    /// Waits for the outcome of a `connect`.
    pub(super) async fn handshake(&self) -> io::Result<()> {
        drop(self.kernel().writable().await?);
        self.connection.take_error()?.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Catches up with any switch, and says what has come of it.
    #[inline]
    fn woken_by(&self) -> WokenBy {
        let mut switches = self.switches.load(Acquire);
        if switches != self.connection.switches() {
            switches = self.follow_switch();
        }
        if switches.is_multiple_of(2) {
            WokenBy::Kernel
        } else if self.wakers.is_watched() {
            WokenBy::Driver
        } else {
            WokenBy::KernelAfterSplice
        }
    }

    #[cold]
    fn follow_switch(&self) -> u32 {
        let mut registration = lock(&self.registration);
        loop {
            let switches = self.connection.switches();
            if switches == self.switches.load(Acquire) {
                return switches;
            }
            *registration = None;
            let _in_own_runtime = self.runtime.enter();
            // Only a switch that has been missed could have been of either kind.
            let has_missed_one = switches.wrapping_sub(self.switches.load(Acquire)) > 1;
            if (self.was_on_device.swap(false, Release) || has_missed_one)
                && let Ok(fresh) = register(self.connection.socket())
            {
                *lock(&self.kernel) = fresh;
            }
            // A splice that has ended since the count was read may have been there.
            self.was_on_device.store(switches % 2 == 1, Release);
            self.connection.with_splice(|splice| {
                self.was_on_device.store(splice.is_on_device(), Release);
                *registration = SpliceRegistration::new(&self.connection, splice, &self.wakers);
                if registration.is_none() {
                    splice.give_back();
                    self.wakers.set_watched(false);
                }
            });
            // If there has been another switch meanwhile, the next pass follows that.
            self.switches.store(switches, Release);
        }
    }

    /// Makes one read or write. `is_short` says whether its result shows that the next would find nothing to do.
    #[inline]
    fn attempt(
        &self,
        direction: Direction,
        mut call: impl FnMut(Transfer<'_>) -> Result<usize, Errno>,
        is_short: impl Fn(usize) -> bool,
    ) -> Result<usize, Errno> {
        let woken_by = self.woken_by();
        let mut result = None;
        if woken_by != WokenBy::Driver {
            let _ = self.kernel().try_io(interest_in(direction), |socket| {
                let (outcome, was_spliced) = self
                    .connection
                    .transfer(Waiting::Outside, |transfer| (call(transfer), transfer.splice().is_some()));
                result = Some(outcome);
                let is_spent = outcome.map_or_else(|error| error == Errno::AGAIN, is_short);
                if is_spent && !(was_spliced && is_ready(socket, direction)) {
                    Err(would_block())
                } else {
                    Ok(())
                }
            });
        }
        let result = result.unwrap_or_else(|| match woken_by {
            WokenBy::Kernel => Err(Errno::AGAIN),
            WokenBy::Driver => self.connection.transfer(Waiting::Watched, call),
            WokenBy::KernelAfterSplice => self.connection.transfer(Waiting::Outside, call),
        });
        // A splice that this call has begun needs the driver even if no task comes to wait for it.
        self.woken_by();
        result
    }

    /// Runs `attempt`, or asks to be woken when it may no longer fail with `AGAIN`. While tokio does the waking,
    /// `poll_kernel` asks it, and gives either the result or the advice to try again.
    #[inline]
    fn poll_until<T>(
        &self,
        slot: WakerSlot,
        context: &mut Context<'_>,
        mut attempt: impl FnMut() -> Result<T, Errno>,
        mut poll_kernel: impl FnMut(&mut Context<'_>) -> Poll<io::Result<Option<T>>>,
    ) -> Poll<io::Result<T>> {
        // A connection that is always ready must not keep its thread from other tasks.
        let budget = ready!(coop::poll_proceed(context));
        let result = loop {
            if let Some(result) = unless_blocked(attempt()).transpose() {
                break result;
            }
            self.wakers.register(slot, context.waker());
            let woken_by = self.woken_by();
            if woken_by != WokenBy::Kernel
                && let Some(result) = unless_blocked(attempt()).transpose()
            {
                break result;
            }
            match woken_by {
                WokenBy::Kernel => {}
                WokenBy::Driver => return Poll::Pending,
                WokenBy::KernelAfterSplice => self.resend(),
            }
            if let Some(result) = ready!(poll_kernel(context)).transpose() {
                break result;
            }
        };
        budget.made_progress();
        Poll::Ready(result)
    }

    /// Resends what the splice still holds, as the driver would. A reader may be waiting for the answer to it.
    #[cold]
    fn resend(&self) {
        let still_owes = |splice: &Splice| {
            splice.tend();
            splice.kernel_interest(Readiness::empty()).intersects(Readiness::WRITABLE)
        };
        let everyone = self.everyone();
        let kernel = self.kernel();
        while self.connection.with_splice(still_owes) == Some(true)
            && let Poll::Ready(Ok(mut guard)) = kernel.poll_write_ready(&mut Context::from_waker(&everyone))
        {
            if !is_ready(kernel.get_ref(), Direction::Out) {
                guard.clear_ready();
            }
        }
    }

    #[inline]
    fn poll_kernel(&self, context: &mut Context<'_>, direction: Direction) -> Poll<io::Result<()>> {
        match direction {
            Direction::In => self.kernel().poll_read_ready(context).map_ok(drop),
            Direction::Out => self.kernel().poll_write_ready(context).map_ok(drop),
        }
    }

    #[inline]
    fn poll_io(
        &self,
        context: &mut Context<'_>,
        direction: Direction,
        attempt: impl FnMut() -> Result<usize, Errno>,
    ) -> Poll<io::Result<usize>> {
        let poll_kernel = |context: &mut Context<'_>| self.poll_kernel(context, direction).map_ok(|()| None);
        self.poll_until(slot_for(direction), context, attempt, poll_kernel)
    }

    /// Makes one read or write, which fails with `WouldBlock` where it would wait.
    #[inline]
    pub(super) fn try_io(
        &self,
        direction: Direction,
        call: impl FnMut(Transfer<'_>) -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        Ok(self.attempt(direction, call, |_| false)?)
    }

    /// Reads onto the end of a buffer. Believing a short read spares the system call that would find nothing more.
    #[inline]
    fn read_buf(&self, buffer: &mut impl BufMut, mode: ReadMode, trusts_short: bool) -> Result<usize, Errno> {
        // SAFETY: a read writes only initialised bytes.
        let room = unsafe { buffer.chunk_mut().as_uninit_slice_mut() };
        let len = room.len();
        let is_short = |count| trusts_short && count != 0 && count < len;
        let count = self.attempt(Direction::In, |transfer| transfer.read_uninit(room, mode), is_short)?;
        // SAFETY: the read has initialised so many bytes of the chunk.
        unsafe { buffer.advance_mut(count) };
        Ok(count)
    }

    pub(super) fn try_read_buf(&self, buffer: &mut impl BufMut) -> io::Result<usize> {
        Ok(self.read_buf(buffer, ReadMode::Take, false)?)
    }

    #[inline]
    pub(super) fn poll_read(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
        mode: ReadMode,
    ) -> Poll<io::Result<usize>> {
        self.poll_io(context, Direction::In, || self.read_buf(buffer, mode, mode == ReadMode::Take))
    }

    #[inline]
    pub(super) fn poll_write(
        &self,
        context: &mut Context<'_>,
        call: impl Fn(Transfer<'_>) -> Result<usize, Errno>,
    ) -> Poll<io::Result<usize>> {
        self.poll_io(context, Direction::Out, || self.attempt(Direction::Out, &call, |_| false))
    }

    pub(super) async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.ready(Interest::READABLE).await?;
            let peeked = self.try_io(Direction::In, |transfer| transfer.read(buffer, ReadMode::Peek));
            if let Some(count) = unless_blocked(peeked)? {
                return Ok(count);
            }
        }
    }

    /// The splice's events of interest. It is `AGAIN` if it has none, or there is no splice.
    fn splice_readiness(&self, interest: Interest) -> Result<Ready, Errno> {
        let ask = |splice: &Splice| readiness(Watchable::Splice(splice), interest);
        self.connection.with_splice(ask).unwrap_or(Err(Errno::AGAIN))
    }

    pub(super) fn poll_ready(&self, context: &mut Context<'_>, direction: Direction) -> Poll<io::Result<()>> {
        let attempt = || self.splice_readiness(interest_in(direction)).map(drop);
        self.poll_until(slot_for(direction), context, attempt, |context| {
            self.poll_kernel(context, direction).map_ok(Some)
        })
    }

    pub(super) async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        loop {
            let kernel = self.kernel();
            let mut in_kernel = pin!(kernel.ready(interest));
            let poll = |slot, context: &mut Context<'_>| {
                let poll_kernel = |context: &mut Context<'_>| {
                    if !Arc::ptr_eq(&kernel, &self.kernel()) {
                        return Poll::Ready(Ok(Some(None)));
                    }
                    in_kernel.as_mut().poll(context).map_ok(|guard| Some(Some(guard.ready())))
                };
                self.poll_until(slot, context, || self.splice_readiness(interest).map(Some), poll_kernel)
            };
            if let Some(ready) = self.wakers.with_own_slot(change_for(interest), poll).await? {
                return Ok(ready);
            }
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.connection.stop_observing(&self.everyone());
    }
}

/// If the kernel's socket is not ready, it raises an edge when it becomes so.
fn is_ready(socket: &TcpStream, direction: Direction) -> bool {
    let events = if direction == Direction::In { PollFlags::IN } else { PollFlags::OUT };
    poll(&mut [PollFd::new(socket, events)], Some(&Timespec::default())) != Ok(0)
}
