//! The directory that `TASIO_PERSIST` names, and this process's locks on it.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use tasio_interpose::errno;
use tasio_interpose::hidden::HiddenFd;
use tasio_persist::{Directory, DirectoryLock, Error, Identity, recover};

use crate::sys::try_lock_briefly;

pub(super) struct Location {
    /// With no symbolic link in it, unless `/proc` is missing.
    pub(super) path: PathBuf,
    pub(super) identity: Identity,
}

static LOCATION: OnceLock<Location> = OnceLock::new();
/// The descriptor of the directory on which this process holds its locks.
static LOCK_FD: Mutex<Option<HiddenFd>> = Mutex::new(None);

pub(super) fn get() -> Option<&'static Location> {
    LOCATION.get()
}

/// Opens and locks the directory, or returns false if there is none. A supervisor may have restarted the program
/// without `tasio run`, so a dead log is recovered here too. If that fails the process exits, since its files lack
/// their ends.
pub(super) fn open() -> bool {
    let Some(path) = tasio_interpose::variable(c"TASIO_PERSIST") else { return false };
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    let Ok(directory) = Directory::open(path) else { return false };
    let path = path_of(directory.as_fd().as_raw_fd()).unwrap_or_else(|_| path.into());
    take_locks(directory.as_fd(), true);
    if directory.has_any_log()
        && let Err(error) = recover(&directory)
        // A child that has changed its user cannot even open the live log of its parent.
        && (is_alone() || !matches!(error, Error::InUse(_) | Error::System("open", ..)))
    {
        complain(&error);
        // SAFETY: the program has not begun. The status is that of `tasio run`'s own failures.
        let _ = unsafe { tasio_interpose::syscall!(SYS_exit_group, 125) };
    }
    LOCATION.set(Location { path, identity: directory.identity() }).is_ok()
}

/// Takes a child's own locks. The child of the log's owner makes no claim, so that the owner can be restarted while
/// the child finishes.
pub(super) fn lock_in_child(claims: bool) {
    if let Some(inherited) = take_lock_fd() {
        take_locks(inherited.as_fd(), claims);
    }
}

fn take_locks(directory: BorrowedFd<'_>, claims: bool) {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(own) = fs::openat(directory, c".", flags, Mode::empty()).and_then(HiddenFd::new) else { return };
    let locks = [DirectoryLock::Presence].into_iter().chain(claims.then_some(DirectoryLock::Claim));
    errno::preserved(|| locks.for_each(|lock| lock.take(own.as_fd())));
    if let Some(mut lock_fd) = try_lock_briefly(&LOCK_FD) {
        *lock_fd = Some(own);
    }
}

/// A bare system call can close even a hidden descriptor, whose number is then not ours to close.
fn is_intact(lock_fd: &HiddenFd) -> bool {
    fs::fstat(lock_fd).is_ok_and(|status| get().is_none_or(|location| location.identity == status.into()))
}

/// Takes the descriptor that holds the locks, unless the program has closed it.
pub(super) fn take_lock_fd() -> Option<HiddenFd> {
    let lock_fd = try_lock_briefly(&LOCK_FD)?.take()?;
    if is_intact(&lock_fd) {
        return Some(lock_fd);
    }
    let _ = lock_fd.into_owned().into_raw_fd();
    None
}

/// Whether this is the only process with the library in the directory.
pub(super) fn is_alone() -> bool {
    let is_alone =
        |own: &HiddenFd| is_intact(own) && !DirectoryLock::Presence.is_held_by_another(own.as_fd());
    try_lock_briefly(&LOCK_FD)
        .is_some_and(|lock_fd| errno::preserved(|| lock_fd.as_ref().is_some_and(is_alone)))
}

pub(super) fn path_of(fd: RawFd) -> Result<PathBuf, Errno> {
    let link = format!("/proc/thread-self/fd/{fd}");
    fs::readlink(link, Vec::new()).map(|path| OsStr::from_bytes(path.as_bytes()).into())
}

/// Tells the user of a failure that no call of the program's can report.
pub(super) fn complain(error: &Error) {
    let _ = rustix::io::write(rustix::stdio::stderr(), format!("tasio: {error}\n").as_bytes());
}
