//! Opening a file as root, in folders that other users may be able to write.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::LOG_MODE;
use crate::names::MAX_LINKS;

const LOOK: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Opens a regular file. The error is `LOOP` if the way leads through a link that another user could have made, since
/// that could lead to any file of root's.
pub(super) fn open_by_roots_links(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let names_backwards = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
    let mut pending = names_backwards(path);
    let mut folder = fs::openat(CWD, if path.is_absolute() { "/" } else { "." }, LOOK, Mode::empty())?;
    let mut links = 0;
    while let Some(name) = pending.pop() {
        if pending.is_empty() {
            // Opening a FIFO would otherwise wait for its other end.
            match fs::openat(&folder, &name, flags | OFlags::NOFOLLOW | OFlags::NONBLOCK, LOG_MODE) {
                Err(Errno::LOOP) => {}
                opened => return opened.and_then(|file| if_plain(file, flags)),
            }
        }
        let next = fs::openat(&folder, &name, LOOK, Mode::empty())?;
        let stat = fs::fstat(&next)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::Symlink {
            folder = next;
            continue;
        }
        links += 1;
        if stat.st_uid != 0 || links > MAX_LINKS {
            return Err(Errno::LOOP);
        }
        let target = fs::readlinkat(&next, "", Vec::new())?;
        pending.extend(names_backwards(OsStr::from_bytes(target.as_bytes()).as_ref()));
    }
    Err(Errno::NOENT)
}

/// Nothing tells who has made a hard link, so a file with one is not written.
fn if_plain(file: OwnedFd, flags: OFlags) -> Result<OwnedFd, Errno> {
    let stat = fs::fstat(&file)?;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile if stat.st_nlink > 1 && flags.contains(OFlags::WRONLY) => Err(Errno::LOOP),
        FileType::RegularFile => Ok(file),
        _ => Err(Errno::ACCESS),
    }
}
