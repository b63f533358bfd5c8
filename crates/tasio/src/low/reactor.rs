//! Which sockets may have changed, whether the service, a splice or the kernel carries them.
//!
//! The owner names each socket by a small key. A key that is reported is a hint: its socket may be
//! unchanged, or gone and replaced by another.

use std::collections::BTreeSet;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use tasio_client::{BUSY_KERNEL_GAP, Errno, OwnedConnection, ReadyList, TICK, Watchable};

use super::stream::Stream;
use super::waiters::{DOORBELLS, Waiters};
use super::waker::Waker;
use crate::client::Wait;
use crate::transport::Transport;

/// For this long after one of the kernel's sockets was active, they are polled at every pass.
const LATELY: Duration = Duration::from_millis(1);

/// What `epoll` reports for the waker, and for the program's own descriptors.
const WAKER: u64 = u64::MAX;
const OTHER: u64 = u64::MAX - 1;

const EDGES: EventFlags = EventFlags::IN.union(EventFlags::ET);

/// A service that runs only when this thread calls it.
pub(crate) trait InlineService {
    /// Moves one bounded batch each way. It is true if there was any.
    fn run_once(&self, now: Instant) -> bool;

    /// Sleeps until it has work, or the reactor's descriptor is readable.
    fn sleep(&self, at_most: Duration);
}

pub(crate) struct Reactor {
    pub(crate) ready: ReadyList,
    /// The keys that are reported at every [`TICK`].
    pub(crate) ticking: BTreeSet<usize>,
    pub(crate) waker: Waker,
    epoll: OwnedFd,
    waiters: Waiters,
    next_tick: Instant,
    polled_at: Instant,
    /// Until when the kernel's sockets count as active.
    kernel_active_until: Instant,
    /// Whether one of the program's descriptors has become readable.
    is_interrupted: bool,
}

impl Reactor {
    pub(crate) fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let waker = Waker::new()?;
        epoll::add(&epoll, &waker.0.fd, EventData::new_u64(WAKER), EDGES)?;
        let now = Instant::now();
        Ok(Self {
            ready: ReadyList::default(),
            ticking: BTreeSet::new(),
            waker,
            epoll,
            waiters: Waiters::default(),
            next_tick: now + TICK,
            polled_at: now,
            kernel_active_until: now,
            is_interrupted: false,
        })
    }

    /// Follows a connection until it is dropped, and reports it once to begin with.
    pub(crate) fn watch(&mut self, stream: &Stream, key: usize) -> io::Result<()> {
        match &stream.transport {
            Transport::Accelerated(socket) => self.watch_accelerated(Watchable::Connection(socket), key),
            Transport::Kernel(connection) => self.watch_kernel(connection.socket().as_fd(), key),
        }
    }

    /// Follows a turn in which a connection may have been taken over, or returned to the kernel.
    #[inline]
    pub(super) fn follow_switch(&mut self, stream: &mut Stream, key: usize) {
        if let Some(connection) = stream.take_switch() {
            self.watch_splice(connection, key);
        }
    }

    /// Follows the splice that a [watched](Self::watch) connection now has, if any, and reports the connection once.
    pub(crate) fn watch_splice(&mut self, connection: &Arc<OwnedConnection>, key: usize) {
        self.waiters.watch_splice(connection, key, self.epoll.as_fd());
        self.ready.push(key);
    }

    pub(super) fn watch_kernel(&mut self, socket: BorrowedFd<'_>, key: usize) -> io::Result<()> {
        epoll::add(&self.epoll, socket, EventData::new_u64(key as u64), EDGES | EventFlags::OUT)?;
        self.ready.push(key);
        Ok(())
    }

    pub(super) fn wake_on(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(OTHER), EDGES)?)
    }

    pub(super) fn watch_accelerated(&mut self, socket: Watchable<'_>, key: usize) -> io::Result<()> {
        // The socket of a dead service has only its error to give, and needs no watch for that.
        if !socket.is_lost() {
            self.waiters.watch(socket, key, self.epoll.as_fd())?;
        }
        self.ready.push(key);
        Ok(())
    }

    /// Adds to [`Self::ready`], and waits until `deadline` while that is empty. It is true if the
    /// waker or the deadline has ended the wait.
    #[inline]
    pub(crate) fn poll(
        &mut self,
        service: Option<&dyn InlineService>,
        deadline: Option<Instant>,
    ) -> io::Result<bool> {
        let mut wait = None::<Wait>;
        let mut now = Instant::now();
        loop {
            let worked = service.is_some_and(|service| service.run_once(now));
            self.take_marks(now);
            let is_over = self.waker.take() || deadline.is_some_and(|deadline| now >= deadline);
            let is_poll_due = match self.waiters.session() {
                Some(_) => now < self.kernel_active_until || now >= self.polled_at + BUSY_KERNEL_GAP,
                // With nothing to spin for, the sleep polls the kernel.
                None => worked || wait.is_none() && (is_over || !self.ready.is_empty()),
            };
            if is_poll_due {
                self.poll_kernel(now, Duration::ZERO)?;
            }
            let is_over = std::mem::take(&mut self.is_interrupted) || is_over;
            if is_over || !self.ready.is_empty() {
                return Ok(is_over);
            }
            if worked {
                now = Instant::now();
                continue;
            }
            let wait = wait.get_or_insert_with(|| Wait::on_socket(None));
            if !self.waiters.session().is_some_and(|session| wait.spin(session)) {
                let until = deadline.map_or(self.next_tick, |deadline| deadline.min(self.next_tick));
                self.sleep(service, now, until)?;
                wait.update_clock();
            }
            now = wait.now();
        }
    }

    #[inline]
    fn take_marks(&mut self, now: Instant) {
        self.waiters.take_marks(&mut self.ready);
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.waiters.tick(&mut self.ready, self.epoll.as_fd());
            tasio_client::sweep();
            super::buffer_cache::trim(now);
            self.ticking.iter().for_each(|&key| self.ready.push(key));
        }
    }

    fn sleep(&mut self, service: Option<&dyn InlineService>, now: Instant, until: Instant) -> io::Result<()> {
        let at_most = until.saturating_duration_since(now);
        self.waker.0.sleeper.announce();
        let result = match service {
            _ if self.waker.is_rung() => Ok(()),
            // Only this thread marks the waiter, so it needs no doorbell.
            Some(service) => {
                service.sleep(at_most);
                self.poll_kernel(now, Duration::ZERO)
            }
            None if self.waiters.announce_sleep() => self.poll_kernel(now, at_most),
            None => Ok(()),
        };
        self.waiters.cancel_sleep();
        self.waker.0.sleeper.cancel();
        result
    }

    /// Takes the kernel's events.
    fn poll_kernel(&mut self, now: Instant, at_most: Duration) -> io::Result<()> {
        let mut events = [MaybeUninit::uninit(); 256];
        let events = match epoll::wait(&self.epoll, &mut events, Timespec::try_from(at_most).ok().as_ref()) {
            Err(Errno::INTR) => return Ok(()),
            result => result?.0,
        };
        self.polled_at = now;
        for event in events {
            match event.data.u64() {
                WAKER => {}
                OTHER => self.is_interrupted = true,
                data @ DOORBELLS.. => self.waiters.silence(data, &mut self.ready, self.epoll.as_fd()),
                key => {
                    self.kernel_active_until = now + LATELY;
                    let key = usize::try_from(key).map_err(io::Error::other)?;
                    self.waiters.note_kernel_event(key);
                    self.ready.push(key);
                }
            }
        }
        Ok(())
    }
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
