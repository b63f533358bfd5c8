//! The directory that `TASIO_PERSIST` names, and this process's presence in it.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use tasio_interpose::errno;
use tasio_interpose::hidden::HiddenFd;
use tasio_persist::{Directory, Error, Identity, Sign, recover};

use super::fitness::Obstacle;
use crate::raw;
use crate::sockets::soon;

pub(super) struct Home {
    /// With no symbolic link in it, unless `/proc` is missing.
    pub(super) path: PathBuf,
    pub(super) identity: Identity,
}

static HOME: OnceLock<Home> = OnceLock::new();
/// The opening of the directory that bears this process's signs.
static SIGNPOST: Mutex<Option<HiddenFd>> = Mutex::new(None);

pub(super) fn get() -> Option<&'static Home> {
    HOME.get()
}

/// Says whether there is a directory. A supervisor may have restarted the program without `tasio run`, so
/// a dead log is recovered here too. If that fails, the program must not go on with files that lack their ends.
pub(super) fn move_in() -> bool {
    let Some(path) = tasio_interpose::variable(c"TASIO_PERSIST") else { return false };
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    let Ok(directory) = Directory::open(path) else { return false };
    let path = path_of(directory.as_fd()).unwrap_or_else(|_| path.into());
    put_up_signs(directory.as_fd(), true);
    if directory.has_any_log()
        && let Err(error) = recover(&directory)
        // A child that has changed its user cannot even open the live log of its parent.
        && (is_alone() || !matches!(error, Error::InUse(_) | Error::System("open", ..)))
    {
        super::complain(&error);
        // SAFETY: the program has not begun. The status is that of `tasio run`'s own failures.
        let _ = unsafe { raw::syscall(libc::SYS_exit_group, &[125]) };
    }
    HOME.set(Home { path, identity: directory.identity() }).is_ok()
}

/// A child that only helps the log's owner makes no claim, so the owner can be restarted while it finishes.
pub(super) fn move_in_as_child(claims: bool) {
    if let Some(inherited) = take_signpost() {
        put_up_signs(inherited.as_fd(), claims);
    }
}

/// An open directory would be a way out of a `chroot`.
pub(super) fn move_out() {
    drop(take_signpost());
}

fn put_up_signs(directory: BorrowedFd<'_>, claims: bool) {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(own) = fs::openat(directory, c".", flags, Mode::empty()).and_then(HiddenFd::new) else { return };
    let signs = [Sign::Presence].into_iter().chain(claims.then_some(Sign::Claim));
    errno::preserved(|| signs.for_each(|sign| sign.raise(own.as_fd())));
    if let Some(mut signpost) = soon(&SIGNPOST) {
        *signpost = Some(own);
    }
}

/// A bare system call can close even a hidden descriptor, whose number is then not ours to close.
fn is_intact(signpost: &HiddenFd) -> bool {
    fs::fstat(signpost).is_ok_and(|status| get().is_none_or(|home| home.identity == status.into()))
}

fn take_signpost() -> Option<HiddenFd> {
    let signpost = soon(&SIGNPOST)?.take()?;
    if is_intact(&signpost) {
        return Some(signpost);
    }
    let _ = signpost.into_owned().into_raw_fd();
    None
}

/// Whether this is the only process with the library in the directory.
pub(super) fn is_alone() -> bool {
    let is_alone = |own: &HiddenFd| is_intact(own) && !Sign::Presence.is_raised_by_another(own.as_fd());
    soon(&SIGNPOST).is_some_and(|signpost| errno::preserved(|| signpost.as_ref().is_some_and(is_alone)))
}

fn path_of(fd: BorrowedFd<'_>) -> Result<PathBuf, Errno> {
    let link = format!("/proc/thread-self/fd/{}", fd.as_raw_fd());
    fs::readlink(link, Vec::new()).map(|path| OsStr::from_bytes(path.as_bytes()).into())
}

/// The path from the directory to an open file, if it lies there.
pub(super) fn name_of(fd: BorrowedFd<'_>) -> Option<Vec<u8>> {
    let path = path_of(fd).inspect_err(|&error| {
        if error == Errno::NOENT {
            Obstacle::NoProc.note();
        }
    });
    Some(path.ok()?.strip_prefix(&get()?.path).ok()?.as_os_str().as_bytes().into())
}
