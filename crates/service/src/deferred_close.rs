//! Closes descriptors that came from clients, without ever waiting for that.
//!
//! The last close of a lingering socket, or any close of a file on a stalled FUSE mount, can sleep
//! for as long as the client likes. So all but the expected kinds are closed by another thread. Each
//! user has their own, and pays for the descriptors that wait for it. It also does any other work that they could stall.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use tasio_slowpath::{Account, Charge, Resource};

use crate::kernel_socket;

/// The service takes descriptors faster than a thread can close them, so it pauses at this many.
const MAX_WAITING: usize = 1024;

/// A thread that has closed nothing for this long is stuck, and not merely short of a CPU.
const STUCK_AFTER: Duration = Duration::from_secs(2);

/// A thread waits this long for more work, since starting one costs about as much as a freeze does.
const LINGER: Duration = Duration::from_millis(200);

type Work = Box<dyn FnOnce() + Send>;

struct Backlog {
    waiting: VecDeque<(Work, Charge)>,
    thread: Option<Thread>,
    /// When the thread last took a descriptor, or the first began to wait.
    moved_at: Instant,
}

fn backlogs() -> MutexGuard<'static, BTreeMap<u32, Backlog>> {
    static BY_USER: Mutex<BTreeMap<u32, Backlog>> = Mutex::new(BTreeMap::new());
    BY_USER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn close_later(fd: OwnedFd, account: &Arc<Account>) {
    run_later(Box::new(|| drop(fd)), account);
}

/// Has the user's thread do some work. If no thread can be had, it waits for the user's next.
pub(crate) fn run_later(work: Work, account: &Arc<Account>) {
    let user = account.user;
    let empty = || Backlog { waiting: VecDeque::new(), thread: None, moved_at: Instant::now() };
    let mut backlogs = backlogs();
    let backlog = backlogs.entry(user).or_insert_with(empty);
    backlog.waiting.push_back((work, account.overdraw(Resource::Descriptors, 1)));
    if backlog.thread.is_none() {
        let close_all = move || std::iter::from_fn(|| next_to_close(user)).for_each(|(work, _charge)| work());
        let started = thread::Builder::new().name("closer".into()).spawn(close_all);
        backlog.thread = started.ok().map(|handle| handle.thread().clone());
    }
    // The thread may take this CPU at once, and then needs the lock.
    let thread = backlog.thread.clone();
    drop(backlogs);
    thread.inspect(Thread::unpark);
}

fn next_to_close(user: u32) -> Option<(Work, Charge)> {
    let began = Instant::now();
    loop {
        let mut backlogs = backlogs();
        let backlog = backlogs.get_mut(&user)?;
        backlog.moved_at = Instant::now();
        if let Some(next) = backlog.waiting.pop_front() {
            return Some(next);
        } else if backlog.moved_at - began >= LINGER {
            backlogs.remove(&user);
            return None;
        }
        drop(backlogs);
        thread::park_timeout(LINGER);
    }
}

/// Ends a control socket. Closing one also closes the descriptors in its unread messages.
pub(crate) fn hang_up(socket: OwnedFd, account: &Arc<Account>) {
    let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both);
    if carries_descriptors(socket.as_fd()) {
        close_later(socket, account);
    }
}

/// Whether descriptors may wait in a socket's queue. They can come with no bytes, so a count of
/// those would not tell.
fn carries_descriptors(socket: BorrowedFd<'_>) -> bool {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", socket.as_raw_fd()));
    !info.is_ok_and(|info| info.lines().any(|line| line.split_whitespace().eq(["scm_fds:", "0"])))
}

/// The descriptor that came with a client's message, if one did.
pub(crate) struct Passed {
    fd: Option<OwnedFd>,
    /// A `sock_diag` socket that came after it. Closing one never blocks.
    pub(crate) diag_socket: Option<OwnedFd>,
    account: Arc<Account>,
}

impl Passed {
    pub(crate) fn none(account: Arc<Account>) -> Self {
        Self { fd: None, diag_socket: None, account }
    }

    /// Keeps those of a message's descriptors that a request has a use for.
    pub(crate) fn add(&mut self, fd: OwnedFd) {
        match self.fd {
            None => self.fd = Some(fd),
            Some(_) if self.diag_socket.is_none() && kernel_socket::is_diag_socket(fd.as_fd()) => {
                self.diag_socket = Some(fd)
            }
            Some(_) => close_later(fd, &self.account),
        }
    }

    pub(crate) fn get(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().map(AsFd::as_fd)
    }

    /// Closes a descriptor that is known not to block, which saves starting a thread.
    pub(crate) fn close_now(mut self) {
        self.fd = None;
    }

    pub(crate) fn keep(mut self) -> Option<OwnedFd> {
        self.fd.take()
    }
}

impl Drop for Passed {
    fn drop(&mut self) {
        if let Some(fd) = self.fd.take().filter(|fd| !kernel_socket::closes_at_once(fd.as_fd())) {
            close_later(fd, &self.account);
        }
    }
}

/// Whether a message may be taken from this user. While too many of their descriptors wait to be
/// closed the error is `AGAIN`, and once those have stopped moving it is `MFILE`.
pub(crate) fn admit_message(user: u32) -> Result<(), Errno> {
    backlogs().get(&user).map_or(Ok(()), |backlog| verdict(backlog.waiting.len(), backlog.moved_at.elapsed()))
}

fn verdict(waiting: usize, still_for: Duration) -> Result<(), Errno> {
    match waiting {
        ..MAX_WAITING => Ok(()),
        _ if still_for < STUCK_AFTER => Err(Errno::AGAIN),
        _ => Err(Errno::MFILE),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_whose_thread_is_behind_waits_and_is_cut_off_only_if_it_is_stuck() {
        assert_eq!(verdict(MAX_WAITING - 1, STUCK_AFTER), Ok(()));
        assert_eq!(verdict(MAX_WAITING, STUCK_AFTER / 2), Err(Errno::AGAIN));
        assert_eq!(verdict(MAX_WAITING, STUCK_AFTER), Err(Errno::MFILE));
    }
}
