//! `epoll_wait`.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{epoll_event, sigset_t, timespec};
use rustix_futex_sync::MutexGuard;
use tasio_client::epoll::{DOORBELL, Item, KERNEL_SOCKETS, Waiters, Wakers};
use tasio_client::{Errno, UNWATCHED_TICK};

use super::sets::expose_nested;
use crate::buffers::is_plausible;
use crate::client::CLIENT;
use crate::kernel::{self, borrow};
use crate::object::{Epoll, Object};
use crate::outcome::{Outcome, Stop};
use crate::wait::{self, Wait};
use crate::{cancel, deferred, thread};

type Interest = tasio_client::epoll::Interest<Object>;

/// A wait this long shows that the set has time to spare.
const IDLE: Duration = Duration::from_millis(1);
const MAX_FALSE_ALARMS: u32 = 8;
const INSTANT: timespec = timespec { tv_sec: 0, tv_nsec: 0 };

/// The program's array of events, filled from the front.
pub(crate) struct Events {
    start: *mut epoll_event,
    room: usize,
    len: usize,
    /// Where the library's events belong among the kernel's, if the kernel has said.
    place: Option<usize>,
}

impl Events {
    /// # Safety
    /// `start` has room for `room` events, if it is plausible.
    pub(crate) unsafe fn new(start: *mut epoll_event, room: c_int) -> Option<Self> {
        let most = c_int::MAX as usize / size_of::<epoll_event>();
        let room = room.try_into().ok()?;
        ((1..=most).contains(&room) && is_plausible(start)).then_some(Self {
            start,
            room,
            len: 0,
            place: None,
        })
    }

    #[inline]
    fn push(&mut self, event: epoll_event) {
        assert!(self.len < self.room);
        // SAFETY: there is room, as `new`'s caller vouched.
        unsafe { self.start.add(self.len).write_unaligned(event) };
        self.len += 1;
    }

    fn filled(&mut self) -> &mut [epoll_event] {
        // SAFETY: that many have been written, by us or by the kernel.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// Takes up to `most` of the kernel's events, waiting for `time`. Gives the set's own that were among them.
    fn take_from_kernel(
        &mut self,
        fd: c_int,
        most: usize,
        time: *const timespec,
        mask: *const sigset_t,
    ) -> Result<Wakers, Errno> {
        let before = self.len;
        let most = most.min(self.room - before);
        // SAFETY: there is room for `most` events there, the time is valid, and the mask is the program's.
        let ask = || unsafe { epoll_pwait(fd, self.start.add(before), most, time, mask) };
        self.len += deferred::under_mask(mask, ask)?;
        // A parent's or a child's may be in the same set.
        let mut wakers = Wakers::empty();
        let is_own = |event: &epoll_event| [DOORBELL, KERNEL_SOCKETS].contains(&{ event.u64 });
        while let Some(index) = self.filled()[before..].iter().position(is_own).map(|index| before + index) {
            wakers |=
                if self.filled()[index].u64 == DOORBELL { Wakers::DOORBELL } else { Wakers::KERNEL_SOCKETS };
            self.filled().copy_within(index + 1.., index);
            self.len -= 1;
            self.place.get_or_insert(index);
        }
        Ok(wakers)
    }
}

/// # Safety
/// As `epoll_pwait2`, with a time that is not null.
unsafe fn epoll_pwait(
    fd: c_int,
    events: *mut epoll_event,
    most: usize,
    time: *const timespec,
    mask: *const sigset_t,
) -> Result<usize, Errno> {
    static TOO_NEW: AtomicBool = AtomicBool::new(false);
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        if !TOO_NEW.load(Relaxed) && !CLIENT.is_sandboxed() {
            match tasio_interpose::syscall!(SYS_epoll_pwait2, fd, events, most, time, mask, 8) {
                Err(Errno::NOSYS | Errno::PERM) => TOO_NEW.store(true, Relaxed),
                result => return result,
            }
        }
        let time = time.read_volatile();
        let millis = usize::try_from(time.tv_sec * 1000 + (time.tv_nsec + 999_999) / 1_000_000).unwrap_or(0);
        tasio_interpose::syscall!(SYS_epoll_pwait, fd, events, most, millis, mask, 8)
    }
}

/// How a spin or a sleep ended.
enum Woken {
    /// The waiter has been marked.
    ByMark,
    /// A poll of the kernel's set returned, with these of the set's own descriptors among its events.
    ByKernel(Wakers),
}

struct EpollWait<'a> {
    fd: c_int,
    epoll: &'a Epoll,
    events: &'a mut Events,
    mask: *const sigset_t,
    /// Whether a poll of the kernel's set was due, and has been left for the wait to make.
    owes_poll: bool,
}

/// `epoll_wait` and its kin. The mask is null or valid.
#[inline]
pub(crate) fn wait(
    set: &Object,
    fd: c_int,
    events: &mut Events,
    timeout: Option<Duration>,
    mask: *const sigset_t,
) -> Outcome<usize> {
    let epoll = set.epoll().ok_or(Stop::Pass)?;
    cancel::check()?;
    let mut call = EpollWait { fd, epoll, events, mask, owes_poll: false };
    let now = Instant::now();
    let mut interest = epoll.interest.lock();
    interest.upkeep(borrow(fd), now);
    if CLIENT.shut_out().is_some() && interest.is_kernel_only() && interest.own_descriptor().is_none() {
        return Err(Stop::Pass);
    }
    let at_once = timeout == Some(Duration::ZERO);
    if at_once || !interest.is_kernel_only() {
        call.collect(&mut interest, now, at_once)?;
    }
    if call.events.len == 0 && !at_once {
        return call.block(interest, &mut Wait::new(now, timeout));
    }
    interest.kernel.note_round(false);
    interest.settle();
    Ok(call.events.len)
}

impl<'a> EpollWait<'a> {
    /// Gathers what is ready now. If it is `thorough`, it never misses what the kernel has.
    #[inline]
    fn collect(&mut self, interest: &mut Interest, now: Instant, thorough: bool) -> Result<(), Errno> {
        interest.take_marks();
        let activity = thread::with(|thread| thread.kernel_activity.get());
        let must_poll = interest.keeps_order() || interest.nested().next().is_some();
        let due = interest.kernel.is_due(now, activity) || must_poll;
        if due && !must_poll && !thorough && !interest.has_ready_item() {
            self.owes_poll = true;
            return Ok(());
        }
        let room = self.events.room;
        let share = if due && interest.may_have_events() { interest.kernel.half_of(room) } else { room };
        let mut unsure = thorough;
        if due && share != 0 {
            self.poll_kernel(interest, share, now)?;
            unsure = self.events.len == share;
        }
        self.harvest(interest);
        if (unsure || due && share == 0) && self.events.len == 0 {
            self.poll_kernel(interest, self.events.room, now)?;
            self.harvest(interest);
        }
        Ok(())
    }

    fn poll_kernel(&mut self, interest: &mut Interest, most: usize, now: Instant) -> Result<(), Errno> {
        expose_nested(interest);
        let mut wakers = self.events.take_from_kernel(self.fd, most, &INSTANT, std::ptr::null())?;
        // The set's own descriptors must not take the last places from an event of the program's.
        if self.events.len == 0 && wakers.iter().count() >= most {
            interest.note_kernel_events(self.events.filled(), wakers, now);
            wakers = self.events.take_from_kernel(self.fd, most, &INSTANT, std::ptr::null())?;
        }
        interest.note_kernel_events(self.events.filled(), wakers, now);
        Ok(())
    }

    #[inline]
    fn harvest(&mut self, interest: &mut Interest) {
        let from_kernel = self.events.len;
        if from_kernel < self.events.room {
            interest.harvest(|item, events| {
                if item.member.listening().is_none() || !self.merge_listener(item, events) {
                    self.events.push(epoll_event { events, u64: item.data });
                }
                self.events.len < self.events.room
            });
        }
        if let Some(place) = self.events.place.take().filter(|&place| place < from_kernel) {
            self.events.filled()[place..].rotate_left(from_kernel - place);
        }
    }

    /// A listener is one item to the program, though it is in both sets. This is true if the kernel
    /// has reported it already.
    fn merge_listener(&mut self, item: &Item<Object>, events: u32) -> bool {
        if item.is_one_shot() {
            let disarmed = libc::EPOLLONESHOT.cast_unsigned();
            let _ = kernel::epoll_ctl(self.fd, libc::EPOLL_CTL_MOD, item.fd, disarmed, item.data);
        }
        let reported = self.events.filled().iter_mut().find(|event| event.u64 == item.data);
        reported.map(|event| event.events |= events).is_some()
    }

    fn block(&mut self, mut interest: MutexGuard<'a, Interest>, wait: &mut Wait) -> Outcome<usize> {
        let began = wait.now();
        let mut false_alarms = 0;
        let mut empty_marks = 0;
        let result = loop {
            let tick = wait.tick(!interest.has_unwatched());
            let keeps_order = interest.keeps_order();
            expose_nested(&interest);
            let (waiters, pause) = interest.begin_wait();
            drop(interest);
            // Another process's doorbell in a shared set stays readable until that process looks.
            if false_alarms > MAX_FALSE_ALARMS {
                wait.pause(UNWATCHED_TICK);
            }
            let woken = self.spin_then_sleep(&waiters, wait, pause, tick, keeps_order);
            interest = self.epoll.interest.lock();
            interest.end_wait();
            match woken {
                Ok(Woken::ByKernel(wakers)) => {
                    false_alarms =
                        if wakers.is_empty() || !interest.is_forked() { 0 } else { false_alarms + 1 };
                    interest.note_kernel_events(self.events.filled(), wakers, wait.now());
                }
                // Marks that bring no event must not keep the kernel's events waiting.
                Ok(Woken::ByMark) if keeps_order || self.owes_poll || empty_marks > MAX_FALSE_ALARMS => {
                    let share = interest.kernel.half_of(self.events.room).max(1);
                    if let Err(error) = self.poll_kernel(&mut interest, share, wait.now()) {
                        break Err(error.into());
                    }
                }
                Ok(Woken::ByMark) => empty_marks += 1,
                Err(Errno::INTR) if wait::is_interruption_known() => {}
                Err(error) => break Err(error.into()),
            }
            self.owes_poll = false;
            interest.upkeep(borrow(self.fd), wait.now());
            interest.take_marks();
            self.harvest(&mut interest);
            if self.events.len != 0 || wait.has_expired() && !deferred::interrupted() {
                break Ok(self.events.len);
            }
            if let Err(stop) = wait.check() {
                break Err(stop);
            }
        };
        interest.kernel.note_round(wait.now() - began >= IDLE);
        interest.settle();
        result
    }

    /// Waits until something may be ready.
    fn spin_then_sleep(
        &mut self,
        waiters: &Waiters,
        wait: &mut Wait,
        pause: Duration,
        tick: Duration,
        keeps_order: bool,
    ) -> Result<Woken, Errno> {
        if let Some(session) = waiters.session() {
            let first_poll = wait.now() + pause;
            let is_marked = keeps_order && !waiters.announce_sleep();
            while !is_marked && (wait.now() < first_poll || !waiters.have_marks()) && wait.spin(session) {
                if (wait.kernel_is_due() || self.owes_poll) && !waiters.have_marks() {
                    self.owes_poll = false;
                    let wakers =
                        self.events.take_from_kernel(self.fd, usize::MAX, &INSTANT, std::ptr::null())?;
                    if !wakers.is_empty() || self.events.len != 0 {
                        return Ok(Woken::ByKernel(wakers));
                    }
                }
            }
            if waiters.have_marks() || !waiters.announce_sleep() {
                // Another thread that sleeps here is woken by `Interest::settle`.
                waiters.cancel_sleep();
                return Ok(Woken::ByMark);
            }
        }
        let wakers = wait.sleep(tick, |length| {
            wait::sleep(length, |time| self.events.take_from_kernel(self.fd, usize::MAX, time, self.mask))
        });
        waiters.cancel_sleep();
        wakers.map(Woken::ByKernel)
    }
}
