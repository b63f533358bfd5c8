//! `epoll_wait`.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{epoll_event, sigset_t, timespec};
use rustix_futex_sync::MutexGuard;
use tasio_client::epoll::{DOORBELL, Item};
use tasio_client::{Errno, Waiter};

use super::sets::expose_nested;
use crate::buffers::is_plausible;
use crate::client::CLIENT;
use crate::kernel::{self, borrow};
use crate::object::{Epoll, Object};
use crate::outcome::{Outcome, Stop};
use crate::wait::{self, Wait};
use crate::{cancel, deferred, table, thread};

type Interest = tasio_client::epoll::Interest<Object>;

const INSTANT: timespec = timespec { tv_sec: 0, tv_nsec: 0 };

/// The program's array of events, filled from the front.
pub(crate) struct Events {
    start: *mut epoll_event,
    room: usize,
    len: usize,
}

impl Events {
    /// # Safety
    /// `start` has room for `room` events, if it is plausible.
    pub(crate) unsafe fn new(start: *mut epoll_event, room: c_int) -> Option<Self> {
        let most = c_int::MAX as usize / size_of::<epoll_event>();
        let room = room.try_into().ok()?;
        ((1..=most).contains(&room) && is_plausible(start)).then_some(Self { start, room, len: 0 })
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

    /// Takes up to `most` of the kernel's events, waiting for `time`. It is true if the doorbell was among them.
    fn take_from_kernel(
        &mut self,
        fd: c_int,
        most: usize,
        time: *const timespec,
        mask: *const sigset_t,
    ) -> Result<bool, Errno> {
        let before = self.len;
        let most = most.min(self.room - before);
        // SAFETY: there is room for `most` events there, the time is valid, and the mask is the program's.
        let ask = || unsafe { epoll_pwait(fd, self.start.add(before), most, time, mask) };
        self.len += deferred::under_mask(mask, ask)?;
        // A parent's or a child's doorbell may be in the same set.
        let mut rang = false;
        while let Some(index) = self.filled()[before..].iter().position(|event| event.u64 == DOORBELL) {
            self.filled().copy_within(before + index + 1.., before + index);
            self.len -= 1;
            rang = true;
        }
        Ok(rang)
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
    /// A poll of the kernel's set returned, perhaps with the doorbell among its events.
    ByKernel { rang: bool },
}

struct EpollWait<'a> {
    fd: c_int,
    epoll: &'a Epoll,
    events: &'a mut Events,
    mask: *const sigset_t,
}

/// `epoll_wait` and its kin. The mask is null or valid.
#[inline]
pub(crate) fn wait(
    fd: c_int,
    events: &mut Events,
    timeout: Option<Duration>,
    mask: *const sigset_t,
) -> Outcome<usize> {
    let set = table::get(fd).ok_or(Stop::Pass)?;
    let epoll = set.epoll().ok_or(Stop::Pass)?;
    cancel::check()?;
    let mut call = EpollWait { fd, epoll, events, mask };
    let now = Instant::now();
    let mut interest = epoll.interest.lock();
    interest.upkeep(borrow(fd), now);
    if CLIENT.disabled().is_some() && !CLIENT.has_opened() {
        return Err(Stop::Pass);
    }
    let at_once = timeout == Some(Duration::ZERO);
    if at_once || !interest.is_kernel_only() {
        call.collect(&mut interest, now, at_once)?;
    }
    if call.events.len == 0 && !at_once {
        return call.block(interest, &mut Wait::new(now, timeout));
    }
    interest.settle();
    Ok(call.events.len)
}

impl<'a> EpollWait<'a> {
    /// Gathers what is ready now. If it is `thorough`, it never misses what the kernel has.
    #[inline]
    fn collect(&mut self, interest: &mut Interest, now: Instant, thorough: bool) -> Result<(), Errno> {
        interest.take_marks();
        let activity = thread::with(|thread| thread.kernel_activity.get());
        let due = interest.kernel.is_due(now, activity) || interest.nested().next().is_some();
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
        }
        Ok(())
    }

    fn poll_kernel(&mut self, interest: &mut Interest, most: usize, now: Instant) -> Result<(), Errno> {
        expose_nested(interest);
        let mut rang = self.events.take_from_kernel(self.fd, most, &INSTANT, std::ptr::null())?;
        // The doorbell must not take the last place from an event of the program's.
        if rang && self.events.len == 0 {
            interest.note_kernel_events(self.events.filled(), rang, now);
            rang = self.events.take_from_kernel(self.fd, most, &INSTANT, std::ptr::null())?;
        }
        interest.note_kernel_events(self.events.filled(), rang, now);
        Ok(())
    }

    #[inline]
    fn harvest(&mut self, interest: &mut Interest) {
        if self.events.len < self.events.room {
            interest.harvest(|item, events| {
                if item.member.listening().is_none() || !self.merge_listener(item, events) {
                    self.events.push(epoll_event { events, u64: item.data });
                }
                self.events.len < self.events.room
            });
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
        let result = loop {
            let tick = wait.tick(!interest.has_unwatched());
            expose_nested(&interest);
            let (waiter, pause) = interest.begin_wait();
            drop(interest);
            let woken = self.spin_then_sleep(waiter.as_deref(), wait, pause, tick);
            interest = self.epoll.interest.lock();
            interest.end_wait();
            match woken {
                Ok(Woken::ByKernel { rang }) => {
                    interest.note_kernel_events(self.events.filled(), rang, wait.now())
                }
                Ok(Woken::ByMark) => {}
                Err(Errno::INTR) if wait::is_interruption_known() => {}
                Err(error) => break Err(error.into()),
            }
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
        interest.settle();
        result
    }

    /// Waits until something may be ready.
    fn spin_then_sleep(
        &mut self,
        waiter: Option<&Waiter>,
        wait: &mut Wait,
        pause: Duration,
        tick: Duration,
    ) -> Result<Woken, Errno> {
        if let Some(waiter) = waiter {
            let first_poll = wait.now() + pause;
            while (wait.now() < first_poll || !waiter.has_marks()) && wait.spin(waiter.session()) {
                if wait.kernel_is_due() && !waiter.has_marks() {
                    let rang =
                        self.events.take_from_kernel(self.fd, usize::MAX, &INSTANT, std::ptr::null())?;
                    if rang || self.events.len != 0 {
                        return Ok(Woken::ByKernel { rang });
                    }
                }
            }
            if waiter.has_marks() || !waiter.announce_sleep() {
                // Another thread that sleeps here is woken by `Interest::settle`.
                waiter.cancel_sleep();
                return Ok(Woken::ByMark);
            }
        }
        let rang = wait.sleep(tick, |length| {
            wait::sleep(length, |time| self.events.take_from_kernel(self.fd, usize::MAX, time, self.mask))
        });
        if let Some(waiter) = waiter {
            waiter.cancel_sleep();
        }
        rang.map(|rang| Woken::ByKernel { rang })
    }
}
