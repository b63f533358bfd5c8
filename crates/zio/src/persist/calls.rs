//! What must happen before each kind of call other than a write.

use std::ffi::c_int;

use rustix::io::Errno;
use tasio_interpose::borrows_memory;
use tasio_persist::Log;

use super::files::{self, Busy, Target};
use super::{directory, eligibility, locks, state};
use crate::sys::raw::BlockedSignals;

/// Before a call that reads a file or its status.
pub(crate) fn before_read(target: Target) -> Result<(), Errno> {
    if target.is_logged() { state::with(state::State::catch_up) } else { Ok(()) }
}

/// Before any call that the log does not model. The result is to be kept until the call has returned.
pub(crate) fn before_change(target: Target) -> Result<Option<Busy>, Errno> {
    if let Target::Descriptor(fd) = target {
        return files::inode_of(fd).map(before_change_of).transpose();
    }
    let busy = Busy::with_any();
    release(target).map(|()| Some(busy))
}

/// Before a call that may change any file, and that goes ahead even if the files cannot be released.
pub(crate) fn before_any_change() -> Option<Busy> {
    before_change(Target::Everything).unwrap_or(None)
}

pub(super) fn before_change_of(inode: u64) -> Result<Busy, Errno> {
    let busy = Busy::with(inode);
    if files::is_logged(inode) { state::with(state::State::release).map(|()| busy) } else { Ok(busy) }
}

/// Before a call after which others expect the whole file, such as `close`.
pub(crate) fn release(target: Target) -> Result<(), Errno> {
    if target.is_logged() { state::with(state::State::release) } else { Ok(()) }
}

/// Before a call that takes, changes or gives up a lock.
pub(crate) fn before_lock(fd: c_int) -> Option<Busy> {
    locks::note_call(fd);
    before_any_change()
}

/// Closing a descriptor gives up its lock.
pub(crate) fn before_close(fd: c_int) {
    if locks::may_be_held_on(fd) {
        before_lock(fd);
    }
}

/// Before a call that goes ahead in any case, and whose return zIO does not see. No [`Busy`] can be held for it, so
/// logging rests instead.
pub(crate) fn try_release(target: Target) {
    if let Target::Descriptor(fd) = target
        && files::inode_of(fd)
            .is_none_or(|inode| !files::is_logged(inode) && eligibility::name_of(fd).is_none())
    {
        return;
    }
    state::rest();
    let _ = state::with(state::State::release);
}

/// Makes a call that moves a descriptor's offset. An append that came between the digest and the call would
/// leave the offset short of the end.
pub(crate) fn seek<R>(fd: c_int, call: impl FnOnce() -> R) -> Result<R, Errno> {
    let Some(inode) = files::inode_of(fd) else { return Ok(call()) };
    let _busy = Busy::with(inode);
    if files::is_logged(inode) { state::with(|state| state.catch_up().map(|()| call())) } else { Ok(call()) }
}

/// Makes a logged file durable, or returns false if it is not logged. Other threads may append meanwhile.
pub(crate) fn sync(fd: c_int) -> Result<bool, Errno> {
    let inode = files::any_logged().then(|| files::inode_of(fd)).flatten();
    let Some(inode) = inode.filter(|&inode| files::is_logged(inode)) else { return Ok(false) };
    pthread_testcancel();
    let Some((log, _)) = state::with(|state| state.log_of(inode))? else { return Ok(false) };
    sync_log(&log).map(|()| true)
}

unsafe extern "C-unwind" {
    /// `write` and `fsync` are cancellation points, and a thread may have no other.
    pub(super) safe fn pthread_testcancel();
}

/// Signals are blocked, since the log has a lock of its own, which a signal handler might want.
pub(super) fn sync_log(log: &Log) -> Result<(), Errno> {
    let _signals = BlockedSignals::new();
    Ok(log.sync()?)
}

/// Before a call that makes a process. Logging then rests, which gives the child time to lock the directory.
///
/// If the files cannot be released, a forked child's calls on them fail.
pub(crate) fn before_spawn() -> Busy {
    let busy = Busy::with_any();
    state::rest();
    let _ = state::with(state::State::release);
    busy
}

/// Before a call that the log's thread must not outlast.
pub(crate) fn close_log() -> Busy {
    let busy = Busy::with_any();
    if let Err(error) = state::with(state::State::close) {
        directory::complain(&error);
    }
    busy
}

/// Makes every file whole and removes the log, for good. The exported functions make no more system calls, unless
/// some file could not be released.
pub(crate) fn finish() {
    if files::is_on() && !borrows_memory() {
        state::rest_for_ever();
        drop(close_log());
        // An open directory would be a way out of a `chroot`.
        drop(directory::take_lock_fd());
        files::set_on(files::any_logged());
    }
}
