//! `epoll_wait`.

use std::ffi::c_int;
use std::sync::MutexGuard;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{epoll_event, sigset_t, timespec};
use tasio_client::{Errno, Waiter, lock};

use super::Epoll;
use super::interest::{BELL, Interest};
use super::item::{Item, ONE_SHOT};
use crate::buffers::is_plausible;
use crate::door::{Outcome, Stop};
use crate::object::Kind;
use crate::wait::{TICK, Wait};
use crate::{cancel, kernel, service, signals, table, thread};

/// While sockets keep the set ready and the kernel's descriptors are quiet, this is the longest
/// that those go without a look.
const KERNEL_GAP: Duration = Duration::from_micros(30);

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
        Some(Self {
            start,
            room: room.try_into().ok().filter(|room| (1..=most).contains(room) && is_plausible(start))?,
            len: 0,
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

    /// Takes up to `most` of the kernel's events, waiting for `time`. Says whether the bell was among them.
    fn take_from_kernel(
        &mut self,
        fd: c_int,
        most: usize,
        time: *const timespec,
        mask: *const sigset_t,
    ) -> Result<bool, Errno> {
        let (before, most) = (self.len, most.min(self.room - self.len));
        // SAFETY: there is room for `most` events there, the time is valid, and the mask is the program's.
        let ask = || unsafe { epoll_pwait(fd, self.start.add(before), most, time, mask) };
        self.len += signals::under_mask(mask, ask)?;
        // A parent's or a child's doorbell may be in the same set.
        let mut rang = false;
        while let Some(index) = self.filled()[before..].iter().position(|event| event.u64 == BELL) {
            self.filled().copy_within(before + index + 1.., before + index);
            (self.len, rang) = (self.len - 1, true);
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
        if !TOO_NEW.load(Relaxed) && !service::is_confined() {
            match kernel::syscall!(SYS_epoll_pwait2, fd, events, most, time, mask, 8) {
                Err(Errno::NOSYS | Errno::PERM) => TOO_NEW.store(true, Relaxed),
                result => return result,
            }
        }
        let time = time.read_volatile();
        let millis = usize::try_from(time.tv_sec * 1000 + (time.tv_nsec + 999_999) / 1_000_000).unwrap_or(0);
        kernel::syscall!(SYS_epoll_pwait, fd, events, most, millis, mask, 8)
    }
}

struct Call<'a> {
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
    let (mut call, now) = (Call { fd, epoll, events, mask }, Instant::now());
    let mut interest = lock(&epoll.interest);
    interest.upkeep(fd, now);
    if service::barred().is_some() && !service::is_open() {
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

impl<'a> Call<'a> {
    /// Gathers what is ready now. If it is `thorough`, it never misses what the kernel has.
    #[inline]
    fn collect(&mut self, interest: &mut Interest, now: Instant, thorough: bool) -> Result<(), Errno> {
        interest.take_marks();
        let stirs = thread::with(|thread| thread.stirs.get());
        let stirred = std::mem::replace(&mut interest.stirs_seen, stirs) != stirs;
        let due = stirred
            || !interest.nested.is_empty()
            || interest.kernel_quiet_at.is_none_or(|then| now - then >= KERNEL_GAP);
        // Each side may have half of the room, and they take turns at the odd place.
        let share = if interest.may_have_events() {
            (self.events.room + usize::from(!interest.kernel_went_first)) / 2
        } else {
            self.events.room
        };
        interest.kernel_went_first ^= due;
        let mut unsure = thorough;
        if due && share != 0 {
            self.glance_at_kernel(interest, share, now)?;
            unsure = self.events.len == share;
        }
        self.harvest(interest);
        if (unsure || due && share == 0) && self.events.len == 0 {
            self.glance_at_kernel(interest, self.events.room, now)?;
        }
        Ok(())
    }

    fn glance_at_kernel(&mut self, interest: &mut Interest, most: usize, now: Instant) -> Result<(), Errno> {
        interest.expose_nested();
        let mut rang = self.events.take_from_kernel(self.fd, most, &INSTANT, std::ptr::null())?;
        // The bell must not take the last place from an event of the program's.
        if rang && self.events.len == 0 {
            self.note_kernel(interest, rang, now);
            rang = self.events.take_from_kernel(self.fd, most, &INSTANT, std::ptr::null())?;
        }
        self.note_kernel(interest, rang, now);
        Ok(())
    }

    /// Follows up what the kernel has just given.
    fn note_kernel(&mut self, interest: &mut Interest, rang: bool, now: Instant) {
        if rang {
            interest.waiter.iter().for_each(|waiter| waiter.silence());
            interest.ringing = false;
        }
        interest.kernel_quiet_at = (self.events.len == 0).then_some(now);
        for &key in &interest.listeners {
            let item = &mut interest.items[key];
            if item.events & ONE_SHOT != 0 && self.events.filled().iter().any(|event| event.u64 == item.data)
            {
                item.armed = false;
            }
        }
    }

    #[inline]
    fn harvest(&mut self, interest: &mut Interest) {
        if self.events.len < self.events.room {
            interest.harvest(|item, events| {
                if !matches!(item.object.kind, Kind::Listening(_)) || !self.merge_listener(item, events) {
                    self.events.push(epoll_event { events, u64: item.data });
                }
                self.events.len < self.events.room
            });
        }
    }

    /// A listener is one item to the program, though it is in both sets. Says whether the kernel
    /// has reported it already.
    fn merge_listener(&mut self, item: &Item, events: u32) -> bool {
        if item.events & ONE_SHOT != 0 {
            let _ = kernel::epoll_ctl(self.fd, libc::EPOLL_CTL_MOD, item.fd, ONE_SHOT, item.data);
        }
        self.events
            .filled()
            .iter_mut()
            .find(|event| event.u64 == item.data)
            .map(|event| event.events |= events)
            .is_some()
    }

    fn block(&mut self, mut interest: MutexGuard<'a, Interest>, wait: &mut Wait) -> Outcome<usize> {
        let result = loop {
            let (waiter, tick) = (
                interest.waiter.clone(),
                if interest.has_unwatched() { wait.unwatched_tick() } else { TICK },
            );
            interest.expose_nested();
            interest.waiting += 1;
            let pause = interest.crowd.pause();
            drop(interest);
            let woken = self.spin_then_nap(waiter.as_deref(), wait, pause, tick);
            interest = lock(&self.epoll.interest);
            interest.waiting -= 1;
            match woken {
                Ok(Some(rang)) => self.note_kernel(&mut interest, rang, wait.now()),
                Ok(None) => {}
                Err(Errno::INTR) if signals::interrupted() || cancel::is_requested() => {}
                Err(error) => break Err(error.into()),
            }
            interest.upkeep(self.fd, wait.now());
            interest.take_marks();
            self.harvest(&mut interest);
            if self.events.len != 0 || wait.has_expired() && !signals::interrupted() {
                break Ok(self.events.len);
            }
            if let Err(stop) = wait.check() {
                break Err(stop);
            }
        };
        interest.settle();
        result
    }

    /// Waits for something to look at. If the kernel's set was asked last, says whether the bell rang.
    fn spin_then_nap(
        &mut self,
        waiter: Option<&Waiter>,
        wait: &mut Wait,
        pause: Duration,
        tick: Duration,
    ) -> Result<Option<bool>, Errno> {
        if let Some(waiter) = waiter {
            let first_look = wait.now() + pause;
            while (wait.now() < first_look || !waiter.has_news()) && wait.spin(waiter.session()) {
                if wait.kernel_is_due() && !waiter.has_news() {
                    let rang =
                        self.events.take_from_kernel(self.fd, usize::MAX, &INSTANT, std::ptr::null())?;
                    if rang || self.events.len != 0 {
                        return Ok(Some(rang));
                    }
                }
            }
            if waiter.has_news() || !waiter.announce_sleep() {
                // Another thread that sleeps here is seen to by `Interest::settle`.
                waiter.cancel_sleep();
                return Ok(None);
            }
        }
        let rang = wait.nap(tick, |time| self.events.take_from_kernel(self.fd, usize::MAX, time, self.mask));
        waiter.inspect(|waiter| waiter.cancel_sleep());
        rang.map(Some)
    }
}
