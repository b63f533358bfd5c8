//! Which file a call means, whether it is logged, and whether plain calls on it are under way.
//!
//! A plain call makes its file [`Busy`] and then looks whether it is logged. Logging [starts](publish) the
//! other way round. So one of the two always sees the other.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::fs::{FileType, Stat};
use tasio_persist::MOST_FILES;

use super::home;
use crate::{raw, sockets};

/// The inodes of the logged files, from the front, and then zeros.
static LOGGED: [AtomicU64; MOST_FILES] = [const { AtomicU64::new(0) }; MOST_FILES];

/// Plain calls that are under way: by inode, and in the last place those that could mean any file.
static CALLS: [AtomicUsize; ANY + 1] = [const { AtomicUsize::new(0) }; ANY + 1];
const ANY: usize = 61;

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

/// Asks the kernel, which also checks the address. Links are followed: at worst that digests too soon.
pub(super) fn any_status(directory: c_int, path: usize) -> Option<Stat> {
    let mut status = MaybeUninit::<Stat>::uninit();
    let (fd, out) = (directory.cast_unsigned() as usize, status.as_mut_ptr().expose_provenance());
    // SAFETY: both calls only fill in such a structure.
    unsafe {
        match path {
            0 => raw::syscall(libc::SYS_fstat, &[fd, out]),
            _ => raw::syscall(libc::SYS_newfstatat, &[fd, path, out, libc::AT_EMPTY_PATH as usize]),
        }
        .ok()?;
        Some(status.assume_init())
    }
}

/// The same, for a file on the directory's file system.
fn status(directory: c_int, path: usize) -> Option<Stat> {
    any_status(directory, path)
        .filter(|status| home::get().is_some_and(|home| home.identity.device == status.st_dev))
}

/// The inode of a regular file on the directory's file system.
pub(super) fn inode_of(fd: c_int) -> Option<u64> {
    let status = (fd >= 0 && !sockets::can_elide(fd)).then(|| status(fd, 0))??;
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

/// While this lasts, the logging of its file does not start.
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

    /// Ends one of [`Self::with_any`] that was forgotten.
    pub(super) fn end_forgotten() {
        drop(Self(ANY));
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        // A child's counts start from zero, though its thread may be inside a call.
        let _ = CALLS[self.0].fetch_update(SeqCst, SeqCst, |calls| calls.checked_sub(1));
    }
}

pub(super) fn forget_calls_in_child() {
    CALLS.iter().for_each(|calls| calls.store(0, SeqCst));
}

/// Makes the file logged, as the one after `others`, if it is not busy and `start` succeeds. Calls on it
/// wait for the lock meanwhile, which the caller holds.
pub(super) fn publish<T>(inode: u64, others: usize, start: impl FnOnce() -> Option<T>) -> Option<T> {
    let is_idle = || [Busy::place_of(inode), ANY].iter().all(|&place| CALLS[place].load(SeqCst) == 0);
    // Looking first keeps a `fork`, which has had the lock, from copying a word that is about to be taken back.
    let slot = LOGGED.get(others).filter(|_| is_idle())?;
    slot.store(inode, SeqCst);
    let started = is_idle().then(start).flatten();
    if started.is_none() {
        slot.store(0, SeqCst);
    }
    started
}

/// Makes every file plain. The caller holds the lock.
pub(super) fn withdraw_all() {
    LOGGED.iter().rev().for_each(|slot| slot.store(0, SeqCst));
}
