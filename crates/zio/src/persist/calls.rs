//! What must happen before each kind of call other than a write.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use tasio_interpose::borrows_memory;
use tasio_persist::Log;

use super::files::{self, Busy, Target};
use super::{home, state};
use crate::raw::BlockedSignals;

/// Before a call that reads a file or its status.
pub(crate) fn look(target: Target) -> Result<(), Errno> {
    if target.is_logged() { state::with(state::State::catch_up) } else { Ok(()) }
}

/// Before any call that the log does not model. The result is to be kept until the call has returned.
pub(crate) fn change(target: Target) -> Result<Option<Busy>, Errno> {
    if let Target::Descriptor(fd) = target {
        return files::inode_of(fd).map(change_inode).transpose();
    }
    let busy = Busy::with_any();
    let_go(target).map(|()| Some(busy))
}

pub(super) fn change_inode(inode: u64) -> Result<Busy, Errno> {
    let busy = Busy::with(inode);
    if files::is_logged(inode) { state::with(state::State::release).map(|()| busy) } else { Ok(busy) }
}

/// Before a call after which others expect the whole file, such as `close`.
pub(crate) fn let_go(target: Target) -> Result<(), Errno> {
    if target.is_logged() { state::with(state::State::release) } else { Ok(()) }
}

/// For a call that goes ahead in any case, and of whose end no door hears. A rest stands in for [`Busy`].
pub(crate) fn try_release(target: Target) {
    if let Target::Descriptor(fd) = target {
        // SAFETY: the descriptor is open, and is only asked about.
        let name = files::inode_of(fd).and_then(|_| home::name_of(unsafe { BorrowedFd::borrow_raw(fd) }));
        if name.is_none() && !target.is_logged() {
            return;
        }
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

/// Makes a file durable if it is logged, and says whether it was. Other threads may append meanwhile.
pub(crate) fn sync(fd: c_int) -> Result<bool, Errno> {
    let inode = files::any_logged().then(|| files::inode_of(fd)).flatten();
    let Some(inode) = inode.filter(|&inode| files::is_logged(inode)) else { return Ok(false) };
    super::append::allow_cancellation();
    let Some((log, _)) = state::with(|state| state.log_of(inode))? else { return Ok(false) };
    sync_log(&log).map(|()| true)
}

/// The log has a lock of its own, which a signal handler might want.
pub(super) fn sync_log(log: &Log) -> Result<(), Errno> {
    let _signals = BlockedSignals::new();
    log.sync().map_err(|error| error.errno())
}

/// Before a call that makes a process. It takes a moment to put up its signs, and the rest covers that.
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
    state::with(state::State::close).inspect_err(super::complain).ok();
    busy
}

/// Closes the log for good. The doors make no more system calls, unless some file could not be released.
pub(crate) fn retire() {
    if !borrows_memory() {
        state::rest_for_ever();
        drop(close_log());
        home::move_out();
        super::IS_ON.store(files::any_logged(), Relaxed);
    }
}
