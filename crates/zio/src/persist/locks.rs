//! Whether the program shares files with other processes under locks.
//!
//! Those processes expect to read all that was written before a lock was let go. Nothing says which files a
//! lock stands for: SQLite locks its database, and appends to a journal. So such a program has none logged.
//! One lock that is taken and kept, as on a pid file, shares nothing.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};

use rustix::fs::FileType;

use super::files;

const NONE: c_int = -1;

/// The descriptor that the last call on a lock was for.
static LOCKED: AtomicI32 = AtomicI32::new(NONE);
static ARE_SHARING: AtomicBool = AtomicBool::new(false);

pub(super) fn are_used_for_sharing() -> bool {
    ARE_SHARING.load(SeqCst)
}

/// Whether a record lock on `fd` could guard files. tasio's own are on directories and on files with no name.
pub(crate) fn is_named_file(fd: c_int) -> bool {
    files::any_status(fd, 0)
        .is_some_and(|it| FileType::from_raw_mode(it.st_mode).is_file() && it.st_nlink != 0)
}

/// Notes a call that takes, changes or gives up a lock. A second such call means that locks are used for sharing.
pub(super) fn note_call(fd: c_int) {
    if LOCKED.swap(fd, SeqCst) != NONE {
        ARE_SHARING.store(true, SeqCst);
    }
}

pub(super) fn may_be_held_on(fd: c_int) -> bool {
    fd != NONE && LOCKED.load(SeqCst) == fd
}
