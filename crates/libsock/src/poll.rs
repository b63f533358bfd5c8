//! `poll` over a mix of accelerated sockets and the kernel's descriptors.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{POLLIN, POLLOUT, POLLRDHUP, POLLRDNORM, POLLWRNORM, pollfd, sigset_t, timespec};
use smallvec::SmallVec;
use tasio_client::epoll::Member as _;
use tasio_client::{Direction, Errno, Listener, Readiness, Sleep, Splice, TICK, Watchable, coarse_now};

use crate::client::CLIENT;
use crate::kernel::borrow;
use crate::object::{Kind, Object};
use crate::outcome::{Outcome, Stop};
use crate::table::{self, Tag};
use crate::usage::{self, InUse};
use crate::wait::{self, Wait};
use crate::{cancel, deferred, epoll, takeover};

const READING: i16 = POLLIN | POLLRDNORM | POLLRDHUP;
const WRITING: i16 = POLLOUT | POLLWRNORM;

/// Sleeping on a splice's kernel socket costs as much as Linux's whole `poll` of it. So with this many splices, a call first
/// sleeps without those sockets, for at most this long.
const MANY_SPLICES: usize = 8;
const LIGHT_SLEEP: Duration = Duration::from_millis(10);

/// Whether the library has anything to add to what the kernel says about this descriptor.
#[inline]
pub(crate) fn concerns_us(fd: c_int) -> bool {
    table::settled_tag(fd).is_some_and(|tag| ![Tag::Unconnected, Tag::Ring].contains(&tag))
}

/// The direction of an entry that asks only whether it can be read, or only whether it can be written.
fn sole_direction(events: i16) -> Option<Direction> {
    let wanted = Readiness::from_poll(events).difference(Readiness::ERROR | Readiness::HUNG_UP);
    let is_within = |events: Readiness| !wanted.is_empty() && events.contains(wanted);
    is_within(Readiness::READABLE)
        .then_some(Direction::In)
        .or(is_within(Readiness::WRITABLE).then_some(Direction::Out))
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
        self.socket().map_or(0, |socket| socket.readiness(Readiness::from_poll(events)).as_poll())
    }

    #[inline]
    fn socket(&self) -> Option<Watchable<'_>> {
        self.object.role().socket(self.listener.as_deref())
    }
}

struct Poll<'a> {
    entries: &'a mut [pollfd],
    members: SmallVec<[Member; 8]>,
    /// The kernel's share of the entries, and where each came from.
    kernels: SmallVec<[pollfd; 16]>,
    origins: SmallVec<[usize; 16]>,
    /// The kernel's connections, which must not be taken over while it is polling them.
    in_use: SmallVec<[InUse; 8]>,
    mask: *const sigset_t,
}

impl Drop for Poll<'_> {
    fn drop(&mut self) {
        self.in_use.iter().for_each(|in_use| in_use.leave());
    }
}

/// `poll` and `ppoll`. The mask is null or valid.
pub(crate) fn poll(
    entries: &mut [pollfd],
    timeout: Option<Duration>,
    mask: *const sigset_t,
) -> Outcome<usize> {
    cancel::check()?;
    let mut poll = Poll::new(entries, mask);
    if poll.members.is_empty() {
        return poll.in_kernel(timeout);
    }
    if CLIENT.shut_out().is_some()
        && !poll.members.iter().any(|member| member.socket().is_some() || member.object.epoll().is_some())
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
        let mut members = SmallVec::new();
        let mut kernels = SmallVec::new();
        let mut origins = SmallVec::new();
        let mut in_use = SmallVec::new();
        for (index, entry) in entries.iter_mut().enumerate() {
            entry.revents = 0;
            let object = loop {
                match table::settled_tag(entry.fd) {
                    Some(Tag::Kernel | Tag::Unconnected) => {
                        let call = usage::enter(entry.fd);
                        if table::tag(entry.fd) == Some(Tag::Spliced) {
                            call.leave();
                            continue;
                        }
                        usage::note_poll(entry.fd);
                        in_use.push(call);
                        break None;
                    }
                    None | Some(Tag::Ring) => break None,
                    Some(_) => match table::get(entry.fd) {
                        Some(object) if object.candidate().is_some() => {}
                        object => break object,
                    },
                }
            };
            if entry.fd >= 0 && !object.as_deref().is_some_and(Object::is_accelerated) {
                kernels.push(*entry);
                origins.push(index);
            }
            members.extend(object.map(|object| Member { index, object, listener: None }));
        }
        let mut poll = Self { entries, members, kernels, origins, in_use, mask };
        poll.prepare_members();
        poll
    }

    /// Finds the listeners' accelerated sides, and has epoll sets show the kernel what they have.
    fn prepare_members(&mut self) {
        for member in &mut self.members {
            let pollfd { fd, events, .. } = self.entries[member.index];
            match &member.object.kind {
                Kind::Listening { listening, .. } if events & READING != 0 && !member.object.is_closed() => {
                    member.listener = listening.start_accepting(&CLIENT, borrow(fd))
                }
                Kind::Epoll(_) => {
                    takeover::before_waiting(&member.object);
                    epoll::expose(&member.object, fd);
                }
                _ => {}
            }
        }
    }

    /// The whole call, if every entry is the kernel's.
    fn in_kernel(&mut self, timeout: Option<Duration>) -> Outcome<usize> {
        let deadline = timeout.filter(|timeout| !timeout.is_zero()).map(|timeout| (Instant::now(), timeout));
        loop {
            let left =
                deadline.map_or(timeout, |(began, timeout)| Some(timeout.saturating_sub(began.elapsed())));
            let length = left.unwrap_or(TICK).min(TICK);
            match wait::sleep(length, |time| self.ask_kernel(time, self.mask)) {
                Ok(true) => return Ok(self.merge()),
                Err(Errno::INTR) if wait::is_interruption_known() => {}
                Err(error) => return Err(error.into()),
                Ok(false) if left == Some(length) && !deferred::interrupted() && !cancel::is_requested() => {
                    return Ok(0);
                }
                Ok(false) => tasio_client::sweep(),
            }
            <wait::Interruptible as tasio_client::Caller>::check(false)?;
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(0);
            }
        }
    }

    /// Notices a service that has died, and spliced peers that were killed.
    fn upkeep(&mut self) {
        if let Some(socket) = self.sockets().find(|socket| !matches!(socket, Watchable::Splice(_))) {
            socket.session().check_alive();
        }
        let now = coarse_now();
        if self.splices().any(|(splice, _)| splice.is_poll_due(now)) {
            let first = self.add_parked(false);
            let _ = self.ask_kernel(&timespec { tv_sec: 0, tv_nsec: 0 }, std::ptr::null());
            self.take_parked(first);
        }
    }

    fn splices(&self) -> impl Iterator<Item = (&Splice, Readiness)> {
        let wanted = |member: &Member| Readiness::from_poll(self.entries[member.index].events);
        self.members.iter().filter_map(move |member| Some((member.object.splice()?, wanted(member))))
    }

    /// Adds the spliced members' kernel sockets to the kernel's entries, and gives where they start. For a light sleep,
    /// the entries of those that the rings make up for are blank.
    fn add_parked(&mut self, is_light: bool) -> usize {
        let entry = |(splice, wanted): (&Splice, Readiness)| pollfd {
            fd: if is_light && splice.bypasses_kernel() { -1 } else { splice.socket().as_raw_fd() },
            events: splice.kernel_interest(wanted).as_poll(),
            revents: 0,
        };
        let parked = SmallVec::<[_; 16]>::from_iter(self.splices().map(entry));
        let first = self.kernels.len();
        self.kernels.extend(parked);
        first
    }

    /// Takes them out again after a poll, and acts on their events.
    fn take_parked(&mut self, first: usize) {
        let now = coarse_now();
        for ((splice, _), entry) in
            self.splices().zip(&self.kernels[first..]).filter(|(_, entry)| entry.fd >= 0)
        {
            if entry.revents == 0 { splice.note_quiet(now) } else { splice.note_kernel_event() }
        }
        self.kernels.truncate(first);
    }

    fn sockets(&self) -> impl Iterator<Item = Watchable<'_>> {
        self.members.iter().filter_map(Member::socket)
    }

    #[inline]
    fn any_ready(&self) -> bool {
        self.members.iter().any(|member| member.revents(self.entries[member.index].events) != 0)
    }

    /// Polls the kernel's entries. It is true if any is ready.
    fn ask_kernel(&mut self, time: *const timespec, mask: *const sigset_t) -> Result<bool, Errno> {
        let entries = self.kernels.as_mut_ptr();
        let count = self.kernels.len();
        // SAFETY: the pointers are to the entries, a valid time, and the program's mask or none.
        let ask = || unsafe { tasio_interpose::syscall!(SYS_ppoll, entries, count, time, mask, 8) };
        Ok(deferred::under_mask(mask, ask)? != 0)
    }

    fn poll_kernel(&mut self, mask: *const sigset_t) -> Result<bool, Errno> {
        if self.kernels.is_empty() && mask.is_null() {
            return Ok(false);
        }
        self.ask_kernel(&timespec { tv_sec: 0, tv_nsec: 0 }, mask)
    }

    /// Fills in every entry, and counts those that are ready. If none is and this is the `last`
    /// poll, the call's mask may let a signal end it.
    fn collect(&mut self, last: bool) -> Outcome<usize> {
        let mask = if last && !self.any_ready() { self.mask } else { std::ptr::null() };
        match self.poll_kernel(mask) {
            Err(Errno::INTR) if mask.is_null() => self.kernels.iter_mut().for_each(|entry| entry.revents = 0),
            result => _ = result?,
        }
        Ok(self.merge())
    }

    fn merge(&mut self) -> usize {
        self.members.iter().for_each(|member| self.entries[member.index].revents = 0);
        for (&index, entry) in self.origins.iter().zip(&self.kernels) {
            self.entries[index].revents = entry.revents;
        }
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
            self.prepare_members();
        }
    }

    /// Spins and then sleeps once. It is true if the kernel's entries are ready.
    fn wait_once(&mut self, wait: &mut Wait) -> Outcome<bool> {
        // A thread that waits for one connection needs no doorbell, so many such threads need no descriptors.
        if let [member] = &*self.members
            && self.kernels.is_empty()
            && self.mask.is_null()
            && let Some(stream) = member.object.connection()
            && let events = self.entries[member.index].events
            && (events & READING == 0 || events & WRITING == 0)
        {
            let endpoint = stream.endpoint();
            let wait_queue = if events & WRITING == 0 { &endpoint.readers } else { &endpoint.writers };
            return match wait.until(stream, wait_queue, None, || self.any_ready()) {
                Ok(()) | Err(Stop::Error(Errno::AGAIN)) => Ok(false),
                Err(stop) => Err(stop),
            };
        }
        if let [member] = &*self.members
            && self.kernels.is_empty()
            && self.mask.is_null()
            && let Some(splice) = member.object.splice()
            && let Some(direction) = sole_direction(self.entries[member.index].events)
        {
            if self.any_ready() {
                return Ok(false);
            }
            return match splice.await_change(direction, wait) {
                Ok(()) | Err(Stop::Error(Errno::AGAIN)) => Ok(false),
                Err(stop) => Err(stop),
            };
        }
        if self.poll_kernel(std::ptr::null()) == Ok(true) {
            return Ok(true);
        }
        let session = self.sockets().next().map(|socket| socket.session().clone());
        while let Some(session) = &session
            && !self.any_ready()
            && wait.spin(session)
        {
            if wait.kernel_is_due() && self.poll_kernel(std::ptr::null()) == Ok(true) {
                return Ok(true);
            }
        }
        if self.any_ready() { Ok(false) } else { self.sleep(wait) }
    }

    fn sleep(&mut self, wait: &mut Wait) -> Outcome<bool> {
        let is_light = wait.waited() < LIGHT_SLEEP && self.splices().nth(MANY_SPLICES - 1).is_some();
        if is_light {
            self.upkeep();
        }
        let sleep = Sleep::begin(self.sockets());
        let mut sets = self.members.iter().filter_map(|member| member.object.epoll());
        let can_be_woken = sleep.can_be_woken && !sets.any(|set| set.interest.lock().has_unwatched());
        // A listener that was handed on during the spin counts as waited for from here on, by its watch.
        self.prepare_members();
        let first_doorbell = self.kernels.len();
        self.kernels.extend(sleep.doorbells().map(|doorbell| pollfd {
            fd: doorbell.as_raw_fd(),
            events: POLLIN,
            revents: 0,
        }));
        // A peer may have asked for its bytes to be resent, which nothing else here would notice.
        self.splices().for_each(|(splice, _)| splice.tend());
        let first_parked = self.add_parked(is_light);
        let result = if sleep.is_marked || self.any_ready() {
            Ok(false)
        } else {
            let tick = wait.tick(can_be_woken).min(if is_light { LIGHT_SLEEP } else { TICK });
            wait.sleep(tick, |length| wait::sleep(length, |time| self.ask_kernel(time, self.mask)))
        };
        self.take_parked(first_parked);
        let was_rung = self.kernels.drain(first_doorbell..).any(|doorbell| doorbell.revents != 0);
        sleep.end(self.sockets(), was_rung);
        match result {
            Ok(polled) => Ok(polled && self.kernels.iter().any(|entry| entry.revents != 0)),
            Err(Errno::INTR) if wait::is_interruption_known() => Ok(false),
            Err(Errno::INTR) => Err(wait::on_signal(wait.is_restartable)),
            Err(error) => Err(error.into()),
        }
    }
}
