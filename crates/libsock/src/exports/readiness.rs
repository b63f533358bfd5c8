//! `poll`, `select` and `epoll`, and the other calls in which a thread sleeps.

use std::ffi::c_int;
use std::ptr::null;
use std::time::{Duration, Instant};

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use tasio_client::Errno;

use crate::buffers::is_plausible;
use crate::epoll::{self, Events, Registration};
use crate::outcome::Stop;
use crate::select::{self, Sets};
use crate::table::{self, Tag};
use crate::wait::{from_millis, from_timespec};
use crate::{entry, epoll_control, kernel, poll, takeover, thread, unseen_close};

/// More entries than any process can have descriptors.
const MAX_ENTRIES: nfds_t = 1 << 22;

type Timeout = Result<Option<Duration>, Errno>;

/// # Safety
/// As `ppoll`.
#[inline]
unsafe fn poll_with(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: impl Fn() -> Timeout,
    mask: *const sigset_t,
) -> Option<c_int> {
    let is_usable = table::end() != 0 && count <= MAX_ENTRIES && is_plausible(entries);
    let count = usize::try_from(count).ok().filter(|_| is_usable)?;
    // SAFETY: the caller vouches for it.
    let entries = unsafe { std::slice::from_raw_parts_mut(entries, count) };
    let has_ours = entries.iter().any(|entry| poll::concerns_us(entry.fd));
    if !has_ours {
        unseen_close::check_last_used();
    }
    has_ours.then(|| entry::call(|| poll::poll(entries, timeout()?, mask)))?
}

/// # Safety
/// As `epoll_pwait`.
#[inline]
unsafe fn epoll_with(
    fd: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: impl Fn() -> Timeout,
    mask: *const sigset_t,
) -> Option<c_int> {
    // SAFETY: the caller vouches for it.
    let mut events = unsafe { Events::new(events, room) }.filter(|_| table::tag(fd) == Some(Tag::Epoll))?;
    entry::call(|| {
        let set = table::get(fd).ok_or(Stop::Pass)?;
        takeover::before_waiting(&set);
        epoll::wait(&set, fd, &mut events, timeout()?, mask)
    })
}

/// `select`, which leaves in its timeout the time that it did not use.
fn select_and_update(sets: Sets, time: Option<&mut timeval>) -> Option<c_int> {
    let Some(time) = time else { return entry::call(|| select::select(sets, None, null())) };
    let timeout = Duration::from_secs(time.tv_sec.try_into().ok()?)
        .saturating_add(Duration::from_micros(time.tv_usec.try_into().ok()?));
    let began = Instant::now();
    let result = entry::call(|| select::select(sets, Some(timeout), null()))?;
    let left = timeout.saturating_sub(began.elapsed());
    time.tv_sec = left.as_secs().try_into().unwrap_or(i64::MAX);
    time.tv_usec = left.subsec_micros().into();
    Some(result)
}

fn track_epoll(fd: c_int) -> c_int {
    if fd >= 0 {
        entry::inside_own_process(|| drop(epoll::track(fd, false)));
    }
    super::opening::make_room(fd)
}

tasio_interpose::before!(|_| unseen_close::check_last_used() => sleep, usleep, nanosleep, clock_nanosleep, pause, sigsuspend,
    sigwait, sigwaitinfo, sigtimedwait, wait, waitpid, waitid, wait4);

exports! {
    fn poll | __poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int = |real|
        poll_with(entries, count, || Ok(from_millis(timeout)), null()).unwrap_or_else(real);

    fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int = |real|
        poll_with(entries, count, || from_timespec(timeout), mask).unwrap_or_else(real);

    // An overflow goes to libc, which ends the program for it.
    fn __poll_chk(entries: *mut pollfd, count: nfds_t, timeout: c_int, room: nfds_t) -> c_int = |real|
        if count <= room / size_of::<pollfd>() as nfds_t { poll(entries, count, timeout) } else { real() };

    fn __ppoll_chk(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, room: nfds_t) -> c_int = |real|
        if count <= room / size_of::<pollfd>() as nfds_t { ppoll(entries, count, timeout, mask) } else { real() };

    fn select | __select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int = |real, next| {
        let ours = Sets::new(count, [read, write, except]).and_then(|sets| select_and_update(sets, timeout.as_mut()));
        ours.unwrap_or_else(|| next(select::count_for_kernel(count), read, write, except, timeout))
    };

    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int = |real, next| {
        let select = |sets| entry::call(|| select::select(sets, from_timespec(timeout)?, mask));
        let ours = Sets::new(count, [read, write, except]).and_then(select);
        ours.unwrap_or_else(|| next(select::count_for_kernel(count), read, write, except, timeout, mask))
    };

    fn epoll_create | epoll_create1(argument: c_int) -> c_int = |real| track_epoll(real());

    fn epoll_ctl(epoll_fd: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int = |real| {
        let control = || {
            let call = Registration::new(epoll_fd, operation, fd, event)?;
            epoll_control::control(call, || kernel::epoll_ctl(epoll_fd, operation, fd, call.events, call.data).map(drop))
        };
        match table::settled_tag(fd).and_then(|_| entry::inside_own_process(control)) {
            Some(result) => result.map_or_else(tasio_interpose::errno::fail, |()| 0),
            None => {
                thread::note_kernel_activity();
                real()
            }
        }
    };

    fn epoll_wait(fd: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int = |real|
        epoll_with(fd, events, room, || Ok(from_millis(timeout)), null()).unwrap_or_else(real);

    fn epoll_pwait(fd: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int = |real|
        epoll_with(fd, events, room, || Ok(from_millis(timeout)), mask).unwrap_or_else(real);

    fn epoll_pwait2(fd: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int = |real|
        epoll_with(fd, events, room, || from_timespec(timeout), mask).unwrap_or_else(real);
}
