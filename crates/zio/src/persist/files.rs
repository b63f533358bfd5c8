//! Which file a call means, whether it is logged, and whether plain calls on it are under way.
//!
//! A plain call marks its file [`Busy`] and then checks whether it is logged. [`publish`] marks it logged and then
//! checks whether it is busy. So one of the two always sees the other.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use rustix::fs::{FileType, Stat};
use tasio_interpose::syscall;
use tasio_persist::MAX_FILES;

use super::directory;
use crate::sys::libraries;

/// The inodes of the logged files, from the front, and then zeros.
static LOGGED: [AtomicU64; MAX_FILES] = [const { AtomicU64::new(0) }; MAX_FILES];

/// Counts of the plain calls that are under way, by a hash of the inode. The last counts those that could mean any file.
static CALLS: [AtomicUsize; ANY + 1] = [const { AtomicUsize::new(0) }; ANY + 1];
const ANY: usize = 61;

/// This starts true, so that streams which other libraries' constructors open are noted.
static IS_ON: AtomicBool = AtomicBool::new(true);

/// False if the exported functions can pass every call straight on.
#[inline(always)]
pub(crate) fn is_on() -> bool {
    IS_ON.load(Relaxed) && crate::policy::is_active()
}

pub(super) fn set_on(is_on: bool) {
    IS_ON.store(is_on, Relaxed);
}

/// What a call acts on.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    Descriptor(c_int),
    /// A directory's descriptor, and the address of a path from there.
    Path(c_int, usize),
    /// The same, for a call that would move the files in a directory too.
    Tree(c_int, usize),
    Everything,
}

/// The status of a path, or of the descriptor if `path` is null. The kernel checks the address. Links are followed,
/// which at worst causes an early digest.
pub(super) fn any_status(directory: c_int, path: usize) -> Option<Stat> {
    let mut status = MaybeUninit::<Stat>::uninit();
    // SAFETY: both calls only fill in such a structure.
    unsafe {
        let result = match path {
            0 => syscall!(SYS_fstat, directory, status.as_mut_ptr()),
            _ => syscall!(SYS_newfstatat, directory, path, status.as_mut_ptr(), libc::AT_EMPTY_PATH),
        };
        result.ok().map(|_| status.assume_init())
    }
}

/// The same, for a file on the directory's file system.
fn status(directory: c_int, path: usize) -> Option<Stat> {
    any_status(directory, path)
        .filter(|status| directory::get().is_some_and(|location| location.identity.device == status.st_dev))
}

/// The inode of a regular file on the directory's file system.
pub(super) fn inode_of(fd: c_int) -> Option<u64> {
    let status = (fd >= 0 && !libraries::is_accelerated(fd)).then(|| status(fd, 0))??;
    FileType::from_raw_mode(status.st_mode).is_file().then_some(status.st_ino)
}

#[inline(always)]
pub(crate) fn any_logged() -> bool {
    LOGGED[0].load(SeqCst) != 0
}

pub(super) fn is_logged(inode: u64) -> bool {
    LOGGED.iter().any(|slot| slot.load(SeqCst) == inode)
}

impl Target {
    /// Whether it includes a logged file.
    pub(super) fn is_logged(self) -> bool {
        any_logged()
            && match self {
                Self::Descriptor(fd) => inode_of(fd).is_some_and(is_logged),
                Self::Path(directory, path) => status(directory, path).is_some_and(|it| is_logged(it.st_ino)),
                Self::Tree(directory, path) => status(directory, path)
                    .is_some_and(|it| is_logged(it.st_ino) || FileType::from_raw_mode(it.st_mode).is_dir()),
                Self::Everything => true,
            }
    }
}

/// A plain call that is under way. While this lasts, the logging of its file does not start.
pub(crate) struct Busy(usize);

impl Busy {
    fn place_of(inode: u64) -> usize {
        usize::try_from(inode % ANY as u64).unwrap_or(ANY)
    }

    fn at(place: usize) -> Self {
        CALLS[place].fetch_add(1, SeqCst);
        Self(place)
    }

    pub(super) fn with(inode: u64) -> Self {
        Self::at(Self::place_of(inode))
    }

    pub(super) fn with_any() -> Self {
        Self::at(ANY)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        // A child's counts start from zero, though its thread may be inside a call.
        let _ = CALLS[self.0].fetch_update(SeqCst, SeqCst, |calls| calls.checked_sub(1));
    }
}

/// Ends the [`Busy`] that [`suspend`](super::suspend) or [`before_fork`](super::before_fork) has leaked.
pub(crate) fn resume() {
    drop(Busy(ANY));
}

pub(super) fn forget_calls_in_child() {
    CALLS.iter().for_each(|calls| calls.store(0, SeqCst));
}

/// Lists the file as logged, behind the `others`, if it is not busy and `start` succeeds. Calls on it
/// wait for the lock meanwhile, which the caller holds.
pub(super) fn publish(inode: u64, others: usize, start: impl FnOnce() -> bool) {
    let is_idle = || [Busy::place_of(inode), ANY].iter().all(|&place| CALLS[place].load(SeqCst) == 0);
    // Without this first check, a `fork` that is under way could copy the slot just before it is cleared again.
    let Some(slot) = LOGGED.get(others).filter(|_| is_idle()) else { return };
    slot.store(inode, SeqCst);
    if !(is_idle() && start()) {
        slot.store(0, SeqCst);
    }
}

/// Makes every file plain. The caller holds the lock.
pub(super) fn withdraw_all() {
    LOGGED.iter().rev().for_each(|slot| slot.store(0, SeqCst));
}
