//! Who is using a directory, told by locks on two of its bytes.
//!
//! A lock belongs to an open directory, and goes when that is closed, however its process ends. Programs
//! themselves lock directories with `flock`, which these do not disturb. This module calls libc.

use std::ffi::{c_int, c_short};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use crate::{Directory, Error};

/// How long to wait for another program's claim to end, since one that has just been killed takes a moment to exit.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// A program holds no lock while it calls `exec`, so a claim that was seen must then stay away for this long.
const QUIET: Duration = Duration::from_millis(100);

/// A lock on the directory. Any number of processes may hold the same one.
#[derive(Clone, Copy)]
pub enum DirectoryLock {
    /// No other program is to be started here.
    Claim = 0x7461_7369,
    /// The holder may use the files here, so nobody else is to log their appends.
    Presence,
}

impl DirectoryLock {
    /// Takes the lock, for as long as `directory` is open.
    pub fn take(self, directory: BorrowedFd<'_>) {
        self.lock(directory, libc::F_OFD_SETLK, libc::F_RDLCK);
    }

    /// Whether it is held through any other opening of the directory. An error counts as yes.
    pub fn is_held_by_another(self, directory: BorrowedFd<'_>) -> bool {
        self.lock(directory, libc::F_OFD_GETLK, libc::F_WRLCK) != Some(libc::F_UNLCK)
    }

    /// Gives the kind of lock that `fcntl` answers with.
    fn lock(self, directory: BorrowedFd<'_>, command: c_int, kind: c_int) -> Option<c_int> {
        let l_type = c_short::try_from(kind).ok()?;
        let mut lock = libc::flock { l_type, l_whence: 0, l_start: self as i64, l_len: 1, l_pid: 0 };
        // SAFETY: both commands take such a structure.
        let result = unsafe { libc::fcntl(directory.as_raw_fd(), command, &raw mut lock) };
        (result == 0).then_some(lock.l_type.into())
    }
}

impl Directory {
    /// Claims the directory until this is dropped, unless another program keeps its own claim.
    pub fn claim(&self) -> Result<(), Error> {
        let began = Instant::now();
        let mut last_seen = None;
        loop {
            DirectoryLock::Claim.take(self.as_fd());
            if DirectoryLock::Claim.is_held_by_another(self.as_fd()) {
                DirectoryLock::Claim.lock(self.as_fd(), libc::F_OFD_SETLK, libc::F_UNLCK);
                if began.elapsed() > MAX_WAIT {
                    return Err(Error::InUse(self.path.clone()));
                }
                last_seen = Some(Instant::now());
            } else if last_seen.is_none_or(|seen| seen.elapsed() > QUIET) {
                return Ok(());
            }
            // Two programs that start together sleep for different times, so that one of them gets the claim.
            std::thread::sleep(Duration::from_millis(3 + u64::from(std::process::id() % 7)));
        }
    }
}
