//! The directory that holds a log and its files.

use std::ffi::OsStr;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::Error;

/// The log's name in its directory.
pub const LOG_NAME: &str = ".tasio-log";

/// ext4, XFS and tmpfs. One that copies on write could run out of room under a store, which is `SIGBUS`.
const FILE_SYSTEMS: [i64; 3] = [0xef53, 0x5846_5342, 0x0102_1994];

/// Which file a name or a descriptor leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Its file system.
    pub device: u64,
    /// Its number there.
    pub inode: u64,
}

impl From<Stat> for Identity {
    fn from(status: Stat) -> Self {
        Self { device: status.st_dev, inode: status.st_ino }
    }
}

/// A descriptor that is closed without libc, whose `close` a preloaded library may have replaced.
pub struct Descriptor(ManuallyDrop<OwnedFd>);

impl From<OwnedFd> for Descriptor {
    fn from(fd: OwnedFd) -> Self {
        Self(ManuallyDrop::new(fd))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: we own the descriptor, and this is its last use.
        unsafe { rustix::io::close(ManuallyDrop::take(&mut self.0).into_raw_fd()) }
    }
}

/// An open directory.
pub struct Directory {
    fd: Descriptor,
    pub(crate) path: PathBuf,
    identity: Identity,
}

impl Directory {
    /// Opens the directory.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let failed = |cause| Error::System("open", path.into(), cause);
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = Descriptor::from(fs::open(path, flags, Mode::empty()).map_err(failed)?);
        Ok(Self { identity: fs::fstat(&fd).map_err(failed)?.into(), fd, path: path.into() })
    }

    /// Which directory it is.
    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// Whether it holds a log, live or not.
    pub fn has_any_log(&self) -> bool {
        fs::statat(&self.fd, LOG_NAME, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    pub(crate) fn check_file_system(&self) -> Result<(), Error> {
        let is_known = fs::fstatfs(&self.fd).is_ok_and(|system| FILE_SYSTEMS.contains(&system.f_type));
        is_known.then_some(()).ok_or_else(|| Error::FileSystem(self.path.clone()))
    }

    pub(crate) fn path_of(&self, name: impl AsRef<[u8]>) -> PathBuf {
        self.path.join(OsStr::from_bytes(name.as_ref()))
    }

    /// Opens a file within the directory. Names come from the log, so none may lead out of it.
    pub(crate) fn open_file(&self, name: impl AsRef<[u8]>, flags: OFlags) -> Result<Descriptor, Errno> {
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        fs::openat2(&self.fd, name.as_ref(), flags, Mode::empty(), within).map(Descriptor::from)
    }

    /// Makes every directory on the way to `name` durable.
    pub(crate) fn sync_way_to(&self, name: &[u8]) -> Result<(), Errno> {
        for end in (0..name.len()).filter(|&end| name[end] == b'/') {
            fs::fsync(self.open_file(&name[..end], OFlags::RDONLY | OFlags::DIRECTORY)?)?;
        }
        fs::fsync(&self.fd)
    }

    pub(crate) fn has_log(&self, log: Identity) -> bool {
        fs::statat(&self.fd, LOG_NAME, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|found| log == found.into())
    }

    /// Removes that log, whose lock the caller holds.
    pub(crate) fn remove_log(&self, log: Identity) -> Result<(), Error> {
        if !self.has_log(log) {
            return Ok(());
        }
        fs::unlinkat(&self.fd, LOG_NAME, AtFlags::empty())
            .and_then(|()| fs::fsync(&self.fd))
            .map_err(|cause| Error::System("remove", self.path_of(LOG_NAME), cause))
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Fills as much of `buffer` as the file has from `offset` on, and gives that part.
pub(crate) fn read_at<'a>(file: &Descriptor, buffer: &'a mut [u8], offset: u64) -> Result<&'a [u8], Errno> {
    let mut done = 0;
    while done < buffer.len() {
        match rustix::io::pread(file, &mut buffer[done..], offset + done as u64)? {
            0 => break,
            count => done += count,
        }
    }
    Ok(&buffer[..done])
}

/// The checksum of the 4 KiB before `length`, by which a file is known after a crash. Its inode number
/// would not survive a copy of the directory.
pub(crate) fn fingerprint(file: &Descriptor, length: u64) -> Result<u32, Errno> {
    let mut end = vec![0; length.min(4096) as usize];
    let start = length - end.len() as u64;
    read_at(file, &mut end, start).map(crc32fast::hash)
}
