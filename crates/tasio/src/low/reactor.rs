//! Which sockets may have changed, whether the service or the kernel carries them.
//!
//! The owner names each socket by a small key. A key that is reported is a hint: its socket may be
//! unchanged, or gone and replaced by another.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use tasio_client::{Errno, Session, Waiter};
use tasio_queues::{Handle, Watchers};

use super::stream::Stream;
use super::waker::Waker;
use crate::pace::Wait;
use crate::service::TICK;
use crate::transport::Transport;

/// While it has a service, a thread that does not sleep looks at the kernel's sockets this often,
/// or at every turn if one of them was active lately.
const LOOK_GAP: Duration = Duration::from_micros(100);
const LATELY: Duration = Duration::from_millis(1);

/// What `epoll` reports for the waker and the waiter's bell.
const ALARM: u64 = u64::MAX;
const BELL: u64 = u64::MAX - 1;
/// And for the program's own descriptors.
const OTHER: u64 = u64::MAX - 2;

const EDGES: EventFlags = EventFlags::IN.union(EventFlags::ET);

/// A service that runs only when this thread gives it a turn.
pub(crate) trait Engine {
    /// Moves one bounded batch each way, and says whether there was any.
    fn turn(&self, now: Instant) -> bool;

    /// Sleeps until it has work, or the reactor's descriptor is readable.
    fn sleep(&self, at_most: Duration);

    /// The session with it.
    fn session(&self) -> &Arc<Session>;
}

/// Keys in the order in which they came, each at most once.
#[derive(Default)]
pub(crate) struct Ready {
    order: VecDeque<usize>,
    is_listed: Vec<bool>,
}

impl Ready {
    #[inline]
    pub(crate) fn push(&mut self, key: usize) {
        if !std::mem::replace(grown(&mut self.is_listed, key), true) {
            self.order.push_back(key);
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<usize> {
        self.order.pop_front().inspect(|&key| self.is_listed[key] = false)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }
}

#[inline]
fn grown<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if index >= table.len() {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}

pub(crate) struct Reactor {
    pub(crate) ready: Ready,
    /// The keys that are reported at every [`TICK`].
    pub(crate) ticking: BTreeSet<usize>,
    pub(crate) waker: Waker,
    epoll: OwnedFd,
    waiter: Option<Waiter>,
    /// The keys of the waiter's sockets, by handle.
    keys: Vec<Option<usize>>,
    next_tick: Instant,
    looked: Instant,
    /// Until when the kernel's sockets count as active.
    kernel_is_active: Instant,
    /// Whether one of the program's descriptors has become readable.
    is_interrupted: bool,
}

impl Reactor {
    pub(crate) fn new() -> io::Result<Self> {
        let (epoll, waker, now) =
            (epoll::create(epoll::CreateFlags::CLOEXEC)?, Waker::new()?, Instant::now());
        epoll::add(&epoll, &waker.0.fd, EventData::new_u64(ALARM), EDGES)?;
        let (ready, ticking, waiter, keys) = Default::default();
        Ok(Self {
            ready,
            ticking,
            waker,
            epoll,
            waiter,
            keys,
            next_tick: now + TICK,
            looked: now,
            kernel_is_active: now,
            is_interrupted: false,
        })
    }

    /// Follows a connection until it is dropped, and reports it once to begin with.
    pub(crate) fn watch(&mut self, stream: &Stream, key: usize) -> io::Result<()> {
        match &stream.transport {
            Transport::Accelerated(connection) => self.watch_accelerated(
                connection.session(),
                connection.endpoint().watchers(),
                connection.handle(),
                key,
            ),
            Transport::Kernel(socket) => self.watch_kernel(socket.as_fd(), key),
        }
    }

    pub(super) fn watch_kernel(&mut self, socket: BorrowedFd<'_>, key: usize) -> io::Result<()> {
        epoll::add(&self.epoll, socket, EventData::new_u64(key as u64), EDGES | EventFlags::OUT)?;
        self.ready.push(key);
        Ok(())
    }

    pub(super) fn wake_on(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(OTHER), EDGES)?)
    }

    pub(super) fn watch_accelerated(
        &mut self,
        session: &Arc<Session>,
        watchers: Watchers<'_>,
        handle: Handle,
        key: usize,
    ) -> io::Result<()> {
        // The socket of a dead service has only its error to give, and needs no watch for that.
        if session.is_alive() {
            if !self.waiter_of(session)?.watch(watchers, handle, false) {
                return Err(Errno::NOBUFS.into());
            }
            *grown(&mut self.keys, handle.0 as usize) = Some(key);
        }
        self.ready.push(key);
        Ok(())
    }

    fn waiter_of(&mut self, session: &Arc<Session>) -> io::Result<&Waiter> {
        // There is a new session only once the last has died.
        if self.waiter.as_ref().is_some_and(|waiter| !Arc::ptr_eq(waiter.session(), session)) {
            self.drop_waiter();
        }
        match &mut self.waiter {
            Some(waiter) => Ok(waiter),
            vacant => {
                let waiter = session.waiter().ok_or(Errno::NOBUFS)?;
                epoll::add(&self.epoll, waiter.bell(), EventData::new_u64(BELL), EventFlags::IN)?;
                Ok(vacant.insert(waiter))
            }
        }
    }

    /// Reports all of its sockets, each of which then finds that it has failed.
    fn drop_waiter(&mut self) {
        self.waiter.take().inspect(|waiter| _ = epoll::delete(&self.epoll, waiter.bell()));
        self.keys.drain(..).flatten().for_each(|key| self.ready.push(key));
    }

    /// Adds to [`Self::ready`], and waits until `deadline` while that is empty. Says whether the
    /// wait is over for good: the waker has ended it, or the time has.
    #[inline]
    pub(crate) fn poll(
        &mut self,
        engine: Option<&dyn Engine>,
        deadline: Option<Instant>,
    ) -> io::Result<bool> {
        let (mut wait, mut now) = (None::<Wait>, Instant::now());
        loop {
            let worked = engine.is_some_and(|engine| engine.turn(now));
            self.take_marks(now);
            let is_over = self.waker.take() || deadline.is_some_and(|deadline| now >= deadline);
            let is_look_due = match self.waiter {
                Some(_) => now < self.kernel_is_active || now >= self.looked + LOOK_GAP,
                // With no service to spin for, a sleep is the look.
                None => worked || wait.is_none() && (is_over || self.ready.len() != 0),
            };
            if is_look_due {
                self.look(now, Duration::ZERO)?;
            }
            let is_over = std::mem::take(&mut self.is_interrupted) || is_over;
            if is_over || self.ready.len() != 0 {
                return Ok(is_over);
            }
            if worked {
                now = Instant::now();
                continue;
            }
            let wait = wait.get_or_insert_with(Wait::new);
            if !self.waiter.as_ref().is_some_and(|waiter| wait.spin(waiter.session())) {
                let until = deadline.map_or(self.next_tick, |deadline| deadline.min(self.next_tick));
                self.sleep(engine, now, until.saturating_duration_since(now))?;
                wait.woke();
            }
            now = wait.now();
        }
    }

    #[inline]
    fn take_marks(&mut self, now: Instant) {
        let is_tick = now >= self.next_tick;
        if let Some(waiter) = &self.waiter {
            waiter.drain(|handle, _| {
                if let Some(&Some(key)) = self.keys.get(handle.0 as usize) {
                    self.ready.push(key);
                }
            });
            if !waiter.session().is_alive() || is_tick && !waiter.session().check_alive() {
                self.drop_waiter();
            }
        }
        if is_tick {
            self.next_tick = now + TICK;
            super::shelves::trim(now);
            self.ticking.iter().for_each(|&key| self.ready.push(key));
        }
    }

    fn sleep(&mut self, engine: Option<&dyn Engine>, now: Instant, at_most: Duration) -> io::Result<()> {
        self.waker.0.sleeper.announce();
        let result = match engine {
            _ if self.waker.is_rung() => Ok(()),
            // Only this thread marks the waiter, so it needs no bell.
            Some(engine) => {
                engine.sleep(at_most);
                self.look(now, Duration::ZERO)
            }
            None if self.waiter.as_ref().is_none_or(Waiter::announce_sleep) => self.look(now, at_most),
            None => Ok(()),
        };
        self.waiter.iter().for_each(Waiter::cancel_sleep);
        self.waker.0.sleeper.cancel();
        result
    }

    /// Takes the kernel's events.
    fn look(&mut self, now: Instant, at_most: Duration) -> io::Result<()> {
        let mut events = [MaybeUninit::uninit(); 256];
        let events = match epoll::wait(&self.epoll, &mut events, Timespec::try_from(at_most).ok().as_ref()) {
            Err(Errno::INTR) => return Ok(()),
            result => result?.0,
        };
        self.looked = now;
        for event in events {
            match event.data.u64() {
                ALARM => {}
                OTHER => self.is_interrupted = true,
                BELL => self.waiter.iter().for_each(Waiter::silence),
                key => {
                    self.kernel_is_active = now + LATELY;
                    usize::try_from(key).into_iter().for_each(|key| self.ready.push(key));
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
