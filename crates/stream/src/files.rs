//! The files under the root that are not hidden, and nothing else.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::background::Storage;
use crate::{Error, names};

/// The kernel refuses any link, and any path that leaves the root. So the file that it opens is the one whose name
/// was checked, whatever is renamed meanwhile.
const CONFINED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);

/// The file systems that open, examine and close a cached file without asking a disk or a server, as `statfs` names them.
const LOCAL_FILE_SYSTEMS: [u32; 9] = [
    0xef53,      // ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    0x2fc1_2fc1, // ZFS
    0xf2f5_2010, // F2FS
    0xca45_1a4e, // bcachefs
    0x0102_1994, // tmpfs
    0x8584_58f6, // ramfs
    0x794c_7630, // overlayfs
];

/// How long another program is given to let go of its lease on a file, as Samba takes on those that it writes.
const LEASE_WAIT: Duration = Duration::from_secs(10);
const LEASE_GAP: Duration = Duration::from_millis(10);

/// An open is refused while this many jobs wait for its kind of storage. They outlast their clients, which ask again.
const MAX_BACKLOG: usize = 8192;

const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub(crate) struct RootDirectory {
    root: OwnedFd,
    storage: Storage,
}

/// An open regular file.
pub(crate) struct OpenFile {
    /// It is taken only by the drop.
    fd: Option<OwnedFd>,
    /// Any call on a remote file may wait, even its `close`.
    pub(crate) storage: Storage,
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
        let root = fs::open(path, DIRECTORY, Mode::empty()).map_err(|cause| unusable(path, cause))?;
        Ok(Self { storage: storage_of(&root), root })
    }

    /// Checks that this user can open files in it.
    pub(crate) fn check_access(&self, path: &Path) -> Result<(), Error> {
        match fs::openat2(&self.root, ".", DIRECTORY, Mode::empty(), CONFINED) {
            Ok(_) => Ok(()),
            Err(cause @ (Errno::NOSYS | Errno::PERM)) => Err(Error::Confinement(cause.into())),
            Err(cause) => Err(unusable(path, cause)),
        }
    }

    /// Opens a file if the kernel has its name cached (Linux 5.12), so that nothing has to be waited for. Whatever is
    /// hidden, or is not a regular file within the root, is `NOENT`.
    pub(crate) fn open_at_once(&self, path: &Path) -> Option<Result<OpenFile, Errno>> {
        self.open_local(path, ResolveFlags::CACHED)
    }

    /// Opens any file, in the background.
    pub(crate) fn open_later(
        self: Arc<Self>,
        path: PathBuf,
        finish: impl FnOnce(Result<OpenFile, Errno>) + Send + 'static,
    ) {
        if Storage::Local.backlog() >= MAX_BACKLOG {
            return finish(Err(Errno::AGAIN));
        }
        Storage::Local.run(move || match self.open_local(&path, ResolveFlags::empty()) {
            Some(opened) => finish(opened),
            None if Storage::Remote.backlog() >= MAX_BACKLOG => finish(Err(Errno::AGAIN)),
            None => Storage::Remote.run(move || finish(self.open_anywhere(path))),
        });
    }

    /// It is `None` if the way may lead off the root's local file system, or the kernel would have to wait.
    fn open_local(&self, path: &Path, more: ResolveFlags) -> Option<Result<OpenFile, Errno>> {
        let open = || self.open_without_links(path, CONFINED | ResolveFlags::NO_XDEV | more);
        match (self.storage == Storage::Local).then(open)? {
            Err(Errno::AGAIN | Errno::XDEV | Errno::LOOP | Errno::INVAL) => None,
            opened => {
                Some(opened.map_err(as_missing).and_then(|fd| OpenFile::new(fd, path.into(), Storage::Local)))
            }
        }
    }

    fn open_anywhere(&self, path: PathBuf) -> Result<OpenFile, Errno> {
        let began = Instant::now();
        let fd = loop {
            match self.open_through_links(&path) {
                Err(Errno::AGAIN) if began.elapsed() < LEASE_WAIT => std::thread::sleep(LEASE_GAP),
                opened => break opened.map_err(as_missing)?,
            }
        };
        let storage = storage_of(&fd);
        OpenFile::new(fd, path, storage)
    }

    fn open_through_links(&self, path: &Path) -> Result<OwnedFd, Errno> {
        match self.open_without_links(path, CONFINED) {
            Err(Errno::LOOP) => {
                self.open_without_links(&names::resolve_links(self.root.as_fd(), path)?, CONFINED)
            }
            opened => opened,
        }
    }

    fn open_without_links(&self, path: &Path, resolve: ResolveFlags) -> Result<OwnedFd, Errno> {
        if names::is_hidden(path) {
            return Err(Errno::NOENT);
        }
        // Opening a FIFO would otherwise wait for its writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        rustix::io::retry_on_intr(|| fs::openat2(&self.root, path, flags, Mode::empty(), resolve))
    }
}

fn unusable(root: &Path, cause: Errno) -> Error {
    Error::Root { path: root.into(), cause: cause.into() }
}

fn as_missing(error: Errno) -> Errno {
    match error {
        Errno::XDEV | Errno::LOOP | Errno::NOTDIR | Errno::NAMETOOLONG | Errno::NXIO | Errno::NODEV => {
            Errno::NOENT
        }
        other => other,
    }
}

fn storage_of(file: &OwnedFd) -> Storage {
    let kind = fs::fstatfs(file).ok().and_then(|system| system.f_type.try_into().ok());
    if kind.is_some_and(|kind| LOCAL_FILE_SYSTEMS.contains(&kind)) { Storage::Local } else { Storage::Remote }
}

impl OpenFile {
    fn new(fd: OwnedFd, path: PathBuf, storage: Storage) -> Result<Self, Errno> {
        let stat = fs::fstat(&fd)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(Errno::NOENT);
        }
        let file = Self { fd: Some(fd), storage, path, version: Version::of(&stat) };
        if fs::fcntl_setfl(&file, OFlags::DIRECT).is_err() {
            file.use_page_cache()?;
        }
        Ok(file)
    }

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
        self.fd.as_ref().expect("it has not been dropped").as_fd()
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if let Some(fd) = self.fd.take_if(|_| self.storage == Storage::Remote) {
            Storage::Remote.run(move || drop(fd));
        }
    }
}
