//! Keeps a service that was started on demand running for programs that have yet to attach.
//!
//! Such a service has a file beside its socket, on which each of those programs holds a shared lock. Unlike attaching,
//! that wakes nobody, and a forked child inherits it for nothing.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, CWD, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use crate::discovery::beside;

const ENDING: &str = ".lease";

fn open(socket: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    fs::openat(CWD, beside(socket, ENDING), flags, Mode::from(0o600))
}

/// Makes the file. It must be there before the socket is.
pub fn offer(socket: &Path) -> Result<(), Errno> {
    open(socket, OFlags::CREATE).map(drop)
}

/// Removes the file, if there is one. It must be gone before the socket is.
pub fn withdraw(socket: &Path) {
    let _ = fs::unlinkat(CWD, beside(socket, ENDING), fs::AtFlags::empty());
}

/// A lease, which lasts as long as the descriptor. The error is `NOENT` if the service needs none.
pub fn take(socket: &Path) -> Result<OwnedFd, Errno> {
    let file = open(socket, OFlags::RDONLY)?;
    fs::flock(&file, FlockOperation::NonBlockingLockShared).map(|()| file)
}

/// Whether any process has a lease.
pub fn is_taken(socket: &Path) -> bool {
    let lock = |file| fs::flock(file, FlockOperation::NonBlockingLockExclusive);
    open(socket, OFlags::RDONLY).and_then(lock) == Err(Errno::WOULDBLOCK)
}
