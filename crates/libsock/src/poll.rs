//! `poll` over a mix of accelerated sockets and the kernel's descriptors.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{POLLIN, POLLOUT, POLLRDHUP, POLLRDNORM, POLLWRNORM, pollfd, sigset_t, timespec};
use smallvec::SmallVec;
use tasio_client::{Errno, Listener, Readiness, Session, Waiter};
use tasio_queues::{Handle, Watchers};

use crate::door::{Outcome, Stop};
use crate::object::{Kind, Object};
use crate::table::{self, Tag};
use crate::wait::{TICK, Wait};
use crate::{cancel, epoll, kernel, service, signals};

const READING: i16 = POLLIN | POLLRDNORM | POLLRDHUP;
const WRITING: i16 = POLLOUT | POLLWRNORM;

/// Whether the library has anything to add to what the kernel says about this descriptor.
#[inline]
pub(crate) fn concerns_us(fd: c_int) -> bool {
    table::tag(fd).is_some_and(|tag| tag != Tag::Fresh)
}

/// An entry that is ours. A listener or an epoll set is among the kernel's entries too.
struct Member {
    index: usize,
    object: Arc<Object>,
    listener: Option<Arc<Listener>>,
}

impl Member {
    #[inline]
    fn revents(&self, events: i16) -> i16 {
        match (&self.object.kind, &self.listener) {
            (Kind::Stream(stream), _) => {
                let ready =
                    stream.connection.readiness(Readiness::from_bits_truncate(events.cast_unsigned().into()));
                ready.bits().try_into().unwrap_or(0)
            }
            (_, Some(listener)) if listener.has_connection() => events & (POLLIN | POLLRDNORM),
            _ => 0,
        }
    }

    fn watchable(&self) -> Option<(&Arc<Session>, Watchers<'_>, Handle)> {
        self.object.watchable(self.listener.as_deref())
    }
}

struct Poll<'a> {
    entries: &'a mut [pollfd],
    members: SmallVec<[Member; 8]>,
    /// The kernel's share of the entries, and where each came from.
    kernels: SmallVec<[pollfd; 16]>,
    origins: SmallVec<[usize; 16]>,
    mask: *const sigset_t,
}

/// `poll` and `ppoll`. The mask is null or valid.
pub(crate) fn poll(
    entries: &mut [pollfd],
    timeout: Option<Duration>,
    mask: *const sigset_t,
) -> Outcome<usize> {
    cancel::check()?;
    let mut poll = Poll::new(entries, mask);
    if service::barred().is_some()
        && !poll.members.iter().any(|member| member.watchable().is_some() || member.object.epoll().is_some())
    {
        return Err(Stop::Pass);
    }
    if timeout == Some(Duration::ZERO) || poll.any_ready() {
        poll.upkeep();
        let count = poll.collect(timeout == Some(Duration::ZERO))?;
        if count != 0 || timeout == Some(Duration::ZERO) {
            return Ok(count);
        }
    }
    poll.block(&mut Wait::new(Instant::now(), timeout))
}

/// Waits as part of another call.
pub(crate) fn block(entries: &mut [pollfd], wait: &mut Wait) -> Outcome<usize> {
    Poll::new(entries, std::ptr::null()).block(wait)
}

impl<'a> Poll<'a> {
    fn new(entries: &'a mut [pollfd], mask: *const sigset_t) -> Self {
        let (mut members, mut kernels, mut origins) = (SmallVec::new(), SmallVec::new(), SmallVec::new());
        for (index, entry) in entries.iter_mut().enumerate() {
            entry.revents = 0;
            let object = concerns_us(entry.fd).then(|| table::get(entry.fd)).flatten();
            if entry.fd >= 0 && !matches!(object.as_deref(), Some(Object { kind: Kind::Stream(_), .. })) {
                kernels.push(*entry);
                origins.push(index);
            }
            members.extend(object.map(|object| Member { index, object, listener: None }));
        }
        let mut poll = Self { entries, members, kernels, origins, mask };
        poll.attend();
        poll
    }

    /// Finds the listeners' accelerated sides, and has epoll sets show the kernel what they have.
    fn attend(&mut self) {
        for member in &mut self.members {
            let pollfd { fd, events, .. } = self.entries[member.index];
            match &member.object.kind {
                Kind::Listening(listening) if events & READING != 0 && !member.object.is_closed() => {
                    member.listener = listening.attend(fd)
                }
                Kind::Epoll(_) => epoll::expose(&member.object, fd),
                _ => {}
            }
        }
    }

    /// Notices a service that has died.
    fn upkeep(&self) {
        self.members.iter().find_map(Member::watchable).inspect(|(session, ..)| _ = session.check_alive());
    }

    #[inline]
    fn any_ready(&self) -> bool {
        self.members.iter().any(|member| member.revents(self.entries[member.index].events) != 0)
    }

    /// Polls the kernel's entries, and says whether any is ready.
    fn ask_kernel(&mut self, time: *const timespec, mask: *const sigset_t) -> Result<bool, Errno> {
        let (entries, count) = (self.kernels.as_mut_ptr(), self.kernels.len());
        // SAFETY: the pointers are to the entries, a valid time, and the program's mask or none.
        let ask = || unsafe { kernel::syscall!(SYS_ppoll, entries, count, time, mask, 8) };
        let ready = signals::under_mask(mask, ask);
        ready.map(|ready| ready != 0)
    }

    fn glance_at_kernel(&mut self, mask: *const sigset_t) -> Result<bool, Errno> {
        if self.kernels.is_empty() && mask.is_null() {
            return Ok(false);
        }
        self.ask_kernel(&timespec { tv_sec: 0, tv_nsec: 0 }, mask)
    }

    /// Fills in every entry, and counts those that are ready. If none is and this is the `last`
    /// look, the call's mask may let a signal end it.
    fn collect(&mut self, last: bool) -> Outcome<usize> {
        let mask = if last && !self.any_ready() { self.mask } else { std::ptr::null() };
        match self.glance_at_kernel(mask) {
            Err(Errno::INTR) if mask.is_null() => self.kernels.iter_mut().for_each(|entry| entry.revents = 0),
            result => _ = result?,
        }
        Ok(self.merge())
    }

    fn merge(&mut self) -> usize {
        self.members.iter().for_each(|member| self.entries[member.index].revents = 0);
        self.origins
            .iter()
            .zip(&self.kernels)
            .for_each(|(&index, entry)| self.entries[index].revents = entry.revents);
        for member in &self.members {
            self.entries[member.index].revents |= member.revents(self.entries[member.index].events);
        }
        self.entries.iter().filter(|entry| entry.revents != 0).count()
    }

    fn block(&mut self, wait: &mut Wait) -> Outcome<usize> {
        loop {
            let kernel_ready = self.wait_once(wait)?;
            let count = if kernel_ready { self.merge() } else { self.collect(false)? };
            if count != 0 {
                return Ok(count);
            }
            wait.check()?;
            if wait.has_expired() {
                return Ok(0);
            }
            self.upkeep();
            self.attend();
        }
    }

    /// Spins and then naps once. Says whether it ended because the kernel's entries are ready.
    fn wait_once(&mut self, wait: &mut Wait) -> Outcome<bool> {
        // A thread with a connection to itself needs no doorbell, so many such threads need no descriptors.
        if let ([member], true) = (&*self.members, self.kernels.is_empty() && self.mask.is_null())
            && let (Kind::Stream(stream), events) = (&member.object.kind, self.entries[member.index].events)
            && (events & READING == 0 || events & WRITING == 0)
        {
            let endpoint = stream.connection.endpoint();
            let wait_queue = if events & WRITING == 0 { &endpoint.readers } else { &endpoint.writers };
            return wait.until(&stream.connection, wait_queue, || self.any_ready()).map(|_| false);
        }
        if self.glance_at_kernel(std::ptr::null()) == Ok(true) {
            return Ok(true);
        }
        let session = self.members.iter().find_map(Member::watchable).map(|(session, ..)| session.clone());
        while let Some(session) = &session
            && !self.any_ready()
            && wait.spin(session)
        {
            if wait.kernel_is_due() && self.glance_at_kernel(std::ptr::null()) == Ok(true) {
                return Ok(true);
            }
        }
        if self.any_ready() { Ok(false) } else { self.nap(wait) }
    }

    fn nap(&mut self, wait: &mut Wait) -> Outcome<bool> {
        let live =
            || self.members.iter().filter_map(Member::watchable).filter(|(session, ..)| session.is_alive());
        let waiter = live().next().and_then(|(session, ..)| session.waiter());
        let watch = |(_, watchers, handle)| {
            waiter.as_ref().is_some_and(|waiter| waiter.watch(watchers, handle, false))
        };
        let unwatched = live().map(watch).filter(|watched| !watched).count() != 0
            || self
                .members
                .iter()
                .filter_map(|member| member.object.epoll())
                .any(epoll::Epoll::has_unwatched);
        let quiet = waiter.as_ref().is_none_or(|waiter| {
            waiter.drain(|_, _| ());
            waiter.announce_sleep()
        });
        // A listener that was handed on during the spin is vouched for by the watch from here on.
        self.attend();
        let mut result = Ok(false);
        if quiet && !self.any_ready() {
            result = wait.nap(if unwatched { wait.unwatched_tick() } else { TICK }, |time| {
                self.ask_kernel_and_bell(waiter.as_ref(), time)
            });
        }
        if let Some(waiter) = waiter {
            waiter.cancel_sleep();
            self.members
                .iter()
                .filter_map(Member::watchable)
                .for_each(|(_, watchers, handle)| waiter.unwatch(watchers, handle));
        }
        match result {
            // One of the program's own handlers is dealt with by `Wait::check`.
            Err(Errno::INTR) if signals::interrupted() || cancel::is_requested() => Ok(false),
            Err(Errno::INTR) => Err(wait.on_foreign_signal()),
            result => Ok(result?),
        }
    }

    fn ask_kernel_and_bell(&mut self, waiter: Option<&Waiter>, time: *const timespec) -> Result<bool, Errno> {
        self.kernels.extend(waiter.map(|waiter| pollfd {
            fd: waiter.bell().as_raw_fd(),
            events: POLLIN,
            revents: 0,
        }));
        let result = self.ask_kernel(time, self.mask);
        if let Some(waiter) = waiter
            && self.kernels.pop().is_some_and(|bell| bell.revents != 0)
        {
            waiter.silence();
        }
        result.map(|_| self.kernels.iter().any(|entry| entry.revents != 0))
    }
}
