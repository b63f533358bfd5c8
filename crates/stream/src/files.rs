//! The files under the root that are not hidden, and nothing else.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Once;

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::{Error, names};

/// The kernel refuses any link, and any path that leaves the root. So the file that it opens is the one whose name
/// was checked, whatever is renamed meanwhile.
const CONFINED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);

pub(crate) struct RootDirectory {
    root: OwnedFd,
}

/// An open regular file.
pub(crate) struct OpenFile {
    fd: OwnedFd,
    /// Its path, relative to the root.
    pub(crate) path: PathBuf,
    pub(crate) version: Version,
}

/// The length and modification time, by which a change to a file is detected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Version {
    pub(crate) len: u64,
    /// In nanoseconds since 1970.
    pub(crate) modified: i128,
}

impl Version {
    fn of(stat: &Stat) -> Self {
        let modified = i128::from(stat.st_mtime) * 1_000_000_000 + i128::from(stat.st_mtime_nsec);
        Self { len: stat.st_size.try_into().unwrap_or(0), modified }
    }
}

impl RootDirectory {
    pub(crate) fn new(path: &Path) -> Result<Self, Error> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let unusable = |cause: Errno| Error::Root { path: path.into(), cause: cause.into() };
        let root = fs::open(path, flags, Mode::empty()).map_err(unusable)?;
        match fs::openat2(&root, ".", flags, Mode::empty(), CONFINED) {
            Ok(_) => Ok(Self { root }),
            Err(cause @ (Errno::NOSYS | Errno::PERM)) => Err(Error::Confinement(cause.into())),
            Err(cause) => Err(unusable(cause)),
        }
    }

    /// Whatever is hidden, or is not a regular file within the root, is `NOENT`.
    pub(crate) fn open(&self, path: PathBuf) -> Result<OpenFile, Errno> {
        let opened = match self.open_without_links(&path) {
            Err(Errno::LOOP) => {
                names::resolve_links(self.root.as_fd(), &path).and_then(|path| self.open_without_links(&path))
            }
            opened => opened,
        };
        let fd = opened.map_err(|error| match error {
            Errno::XDEV | Errno::LOOP | Errno::NOTDIR | Errno::NAMETOOLONG | Errno::NXIO | Errno::NODEV => {
                Errno::NOENT
            }
            other => other,
        })?;
        let stat = fs::fstat(&fd)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(Errno::NOENT);
        }
        let file = OpenFile { fd, path, version: Version::of(&stat) };
        if fs::fcntl_setfl(&file, OFlags::DIRECT).is_err() {
            file.use_page_cache()?;
        }
        Ok(file)
    }

    fn open_without_links(&self, path: &Path) -> Result<OwnedFd, Errno> {
        if names::is_hidden(path) {
            return Err(Errno::NOENT);
        }
        // Opening a FIFO would otherwise wait for its writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        rustix::io::retry_on_intr(|| fs::openat2(&self.root, path, flags, Mode::empty(), CONFINED))
    }
}

impl OpenFile {
    /// Turns off direct I/O, which the file system has refused.
    pub(crate) fn use_page_cache(&self) -> Result<(), Errno> {
        static WARNED: Once = Once::new();
        let path = &self.path;
        WARNED.call_once(|| {
            tracing::warn!("O_DIRECT is refused for {path:?}, so such files go through the page cache")
        });
        fs::fcntl_setfl(self, OFlags::empty())
    }

    /// Fails if the file has changed since it was opened. Growth is allowed, since it may be a recording that is still
    /// being made.
    pub(crate) fn check_unchanged(&self) -> io::Result<()> {
        let now = Version::of(&fs::fstat(self)?);
        let is_intact = now == self.version || now.len > self.version.len;
        if is_intact { Ok(()) } else { Err(io::Error::other("it has changed")) }
    }
}

impl AsFd for OpenFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
