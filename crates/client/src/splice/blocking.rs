//! A whole read or write on a spliced connection, which blocks as Linux's would.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::SendFlags;
use tasio_queues::{Custody, Shut, SocketOption, Source};

use super::{Feed, ReadFlags, Room, Splice};
use crate::options::read_setting;
use crate::{Caller, Direction, Errno, Readiness, Wait};

/// A sleep on a futex cannot see that the peer was killed. So it lasts for half of the wait so far, within these bounds.
const FUTEX_SLEEP: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(250)];

/// A copy of what decides how long a call on the kernel's socket blocks.
#[derive(Default)]
pub(super) struct Settings {
    is_nonblocking: AtomicBool,
    /// For each direction, in microseconds, or zero.
    timeouts: [AtomicU64; 2],
}

impl Settings {
    pub(super) fn of(socket: BorrowedFd<'_>) -> Self {
        let settings = Self::default();
        settings.read(socket);
        settings
    }

    fn read(&self, socket: BorrowedFd<'_>) {
        let is_nonblocking = fcntl_getfl(socket).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK));
        self.is_nonblocking.store(is_nonblocking, Relaxed);
        for (timeout, option) in
            self.timeouts.iter().zip([SocketOption::ReceiveTimeout, SocketOption::SendTimeout])
        {
            timeout.store(read_setting(socket, option).unwrap_or(0), Relaxed);
        }
    }
}

/// Where the next change in one direction will show.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    /// There is no need to wait.
    Ready,
    Ring,
    Kernel,
}

impl Splice {
    /// Follows a change of `O_NONBLOCK` or of a timeout on the kernel's socket.
    pub fn refresh_settings(&self) {
        self.settings.read(self.socket());
    }

    /// The wait of a call that has found that it must wait, unless the socket never blocks.
    #[inline]
    fn new_wait<C: Caller>(&self, direction: Direction) -> Result<Wait<C>, Errno> {
        // Another holder may have changed them.
        if self.candidate.holders.take_was_shared() {
            self.refresh_settings();
        }
        if self.settings.is_nonblocking.load(Relaxed) {
            return Err(Errno::AGAIN);
        }
        let timeout = self.settings.timeouts[direction as usize].load(Relaxed);
        Ok(Wait::on_socket(Some(timeout).filter(|&micros| micros != 0)))
    }

    /// `recv`.
    #[inline]
    pub fn receive<C: Caller, R: Room + ?Sized>(
        &self,
        room: &mut R,
        flags: ReadFlags,
    ) -> Result<usize, C::Stop> {
        match self.try_receive(room, 0, flags) {
            result if flags.contains(ReadFlags::DONT_WAIT) => Ok(result?),
            Ok(count @ 1..) if flags.contains(ReadFlags::WAIT_FOR_ALL) && count < room.size() => {
                self.receive_blocking::<C, R>(room, count, flags)
            }
            Err(Errno::AGAIN) => self.receive_blocking::<C, R>(room, 0, flags),
            result => Ok(result?),
        }
    }

    fn receive_blocking<C: Caller, R: Room + ?Sized>(
        &self,
        room: &mut R,
        mut done: usize,
        flags: ReadFlags,
    ) -> Result<usize, C::Stop> {
        let is_peek = flags.contains(ReadFlags::PEEK);
        let mut work = || -> Result<(), C::Stop> {
            let mut wait = self.new_wait::<C>(Direction::In)?;
            loop {
                if is_peek && done != 0 {
                    // The bytes that it has seen stay, so nothing would make this wait.
                    if self.readiness(Readiness::READ_CLOSED) != Readiness::empty() {
                        done = self.try_receive(room, 0, flags)?;
                        return Ok(());
                    }
                    wait.check_time()?;
                    wait.pause(wait.tick(false));
                } else {
                    self.await_change(Direction::In, &mut wait)?;
                }
                let skip = if is_peek { 0 } else { done };
                match self.try_receive(room, skip, flags) {
                    Err(Errno::AGAIN) => {
                        // A peer can keep showing bytes that it takes away again, and then nothing above would wait.
                        wait.update_clock();
                        wait.check_time()?;
                        continue;
                    }
                    Ok(0) => return Ok(()),
                    count => done = skip + count?,
                }
                if done == room.size() || !flags.contains(ReadFlags::WAIT_FOR_ALL) {
                    return Ok(());
                }
                if !is_peek {
                    wait.renew();
                }
            }
        };
        match work() {
            Err(stop) if done == 0 => Err(stop),
            _ => Ok(done),
        }
    }

    /// `send`. The result falls short without an error if the feed does.
    #[inline]
    pub fn send<C: Caller>(&self, feed: &mut impl Feed, flags: SendFlags) -> Result<usize, C::Stop> {
        let result = self.try_send(feed, 0, flags);
        if let Ok(count) = result
            && self.is_on_device()
        {
            C::with_pacing(|pacing| pacing.note_write(self.session(), count, count));
        }
        match result {
            result if flags.contains(SendFlags::DONTWAIT) => Ok(result?),
            Ok(count @ 1..) if count < feed.size() => self.send_blocking::<C>(feed, count, flags),
            Err(Errno::AGAIN) => self.send_blocking::<C>(feed, 0, flags),
            result => Ok(result?),
        }
    }

    fn send_blocking<C: Caller>(
        &self,
        feed: &mut impl Feed,
        mut done: usize,
        flags: SendFlags,
    ) -> Result<usize, C::Stop> {
        let mut work = || -> Result<(), C::Stop> {
            let mut wait = self.new_wait::<C>(Direction::Out)?;
            loop {
                match self.try_send(feed, done, flags) {
                    Err(Errno::AGAIN) => self.await_change(Direction::Out, &mut wait)?,
                    Ok(0) => return Ok(()),
                    count => {
                        done += count?;
                        if done == feed.size() {
                            return Ok(());
                        }
                        wait.renew();
                        self.await_change(Direction::Out, &mut wait)?;
                    }
                }
            }
        };
        match work() {
            Err(stop) if done == 0 => Err(stop),
            _ => Ok(done),
        }
    }

    #[inline]
    fn awaited(&self, direction: Direction) -> Awaited {
        if direction == Direction::Out {
            return match self.outgoing().tail().is_live() {
                true if self.outgoing().is_writable() => Awaited::Ready,
                true => Awaited::Ring,
                false if self.awaits_shutdown(Shut::WRITE) => Awaited::Ready,
                false if self.is_lent() => Awaited::Ring,
                false => Awaited::Kernel,
            };
        }
        match self.source() {
            Source::Ring(unread) if unread.extent.is_empty() => Awaited::Ring,
            Source::Ring(_) => Awaited::Ready,
            Source::Kernel if self.custody() == Custody::Service && self.has_fin() => Awaited::Ready,
            Source::Kernel if self.awaits_shutdown(Shut::READ) => Awaited::Ready,
            // The service signals once it has frozen the socket, and once it has returned it.
            Source::NotYet | Source::Kernel if self.is_lent() => Awaited::Ring,
            _ if self.is_on_device() => Awaited::Kernel,
            // A peer that is ready opens its ring before it writes again.
            Source::NotYet if self.is_paired() && !self.incoming().tail().has_reader_in_kernel() => {
                Awaited::Ring
            }
            _ => Awaited::Kernel,
        }
    }

    /// Waits until a call in this direction is worth another try. The error is `AGAIN` if the deadline comes first.
    pub fn await_change<C: Caller>(&self, direction: Direction, wait: &mut Wait<C>) -> Result<(), C::Stop> {
        let mut awaited = self.awaited(direction);
        while awaited == Awaited::Ring && wait.spin(self.session()) {
            awaited = self.awaited(direction);
        }
        if awaited == Awaited::Ready {
            return Ok(());
        }
        wait.check_time()?;
        if awaited == Awaited::Ring {
            self.sleep_on_ring(direction, wait);
        } else {
            self.sleep_on_kernel(direction, wait);
        }
        Ok(())
    }

    fn sleep_on_ring<C: Caller>(&self, direction: Direction, wait: &mut Wait<C>) {
        let queue = if direction == Direction::In { &self.end().readers } else { &self.end().writers };
        let (word, value) = queue.announce();
        self.tend();
        if self.awaited(direction) == Awaited::Ring {
            let most = (wait.waited() / 2).clamp(FUTEX_SLEEP[0], FUTEX_SLEEP[1]);
            wait.sleep_on_futex(word, value, most);
        }
        if self.awaited(direction) == Awaited::Ring {
            self.poll_kernel_if_due(self.tick());
        }
    }

    fn sleep_on_kernel<C: Caller>(&self, direction: Direction, wait: &mut Wait<C>) {
        let is_announced = direction == Direction::In
            && !self.incoming().tail().is_sealed()
            && !self.incoming().tail().is_open();
        if is_announced && !self.incoming().announce_reader_in_kernel() {
            return;
        }
        let wanted = if direction == Direction::In { Readiness::READABLE } else { Readiness::WRITABLE };
        // Until both directions have settled, another thread or the peer may change where the bytes go.
        let is_settled =
            !self.is_lent() && self.outgoing().is_given_back() && self.incoming().is_given_back();
        let interest = self.kernel_interest(wanted);
        wait.sleep(wait.tick(is_settled), |length| C::poll(self.socket(), interest, length));
        if is_announced {
            self.incoming().cancel_reader_in_kernel();
        }
        self.tick();
        self.poll_kernel();
    }
}
