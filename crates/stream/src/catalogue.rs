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

pub(crate) struct Catalogue {
    root: OwnedFd,
}

/// An open regular file.
pub(crate) struct Title {
    fd: OwnedFd,
    /// From the root.
    pub(crate) path: PathBuf,
    pub(crate) version: Version,
}

/// What tells one content of a file from another.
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

impl Catalogue {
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
    pub(crate) fn open(&self, path: PathBuf) -> Result<Title, Errno> {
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
        let title = Title { fd, path, version: Version::of(&stat) };
        if fs::fcntl_setfl(&title, OFlags::DIRECT).is_err() {
            title.read_normally()?;
        }
        Ok(title)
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

impl Title {
    /// Gives up direct I/O, which the file's system has refused.
    pub(crate) fn read_normally(&self) -> Result<(), Errno> {
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            tracing::warn!(
                "O_DIRECT is refused for {:?}, so such files go through the page cache",
                self.path
            );
        });
        fs::fcntl_setfl(self, OFlags::empty())
    }

    /// A file that has grown passes, since it may be a recording that is still being made.
    pub(crate) fn check_unchanged(&self) -> io::Result<()> {
        let now = Version::of(&fs::fstat(self)?);
        if now == self.version || now.len > self.version.len {
            Ok(())
        } else {
            Err(io::Error::other("it has changed"))
        }
    }
}

impl AsFd for Title {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
