//! How the two services find each other.
//!
//! The link's path is a directory, with a lock file and a listening socket for each end. The kernel drops the lock when
//! its holder dies, and a socket with a path is reachable from any network namespace. The service that starts second
//! connects to the first.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tasio_control::discovery;
use tasio_queues::Side;

use crate::restart::retry_while;

const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// One end of a link: its lock, and its listening socket.
pub(super) struct LinkEnd {
    pub(super) side: Side,
    pub(super) listener: OwnedFd,
    _lock: File,
}

impl LinkEnd {
    /// Takes a free end, and connects to the other end if that is held. With neither free, the error is `WouldBlock`.
    pub(super) fn take(directory: &Path) -> io::Result<(Self, Option<OwnedFd>)> {
        match DirBuilder::new().mode(0o700).create(directory) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let is_held = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
        retry_while(is_held, || {
            // Locking the directory keeps two services that start together from both connecting, or both finding
            // nobody.
            let lock = File::open(directory)?;
            lock.try_lock()?;
            let local = Self::take_end(directory, Side::First).or_else(|error| match error.kind() {
                ErrorKind::WouldBlock => Self::take_end(directory, Side::Second),
                _ => Err(error),
            })?;
            match discovery::connect(&file_of(directory, local.side.other(), "socket")) {
                Err(Errno::NOENT | Errno::CONNREFUSED) => Ok((local, None)),
                peer => Ok((local, Some(peer?))),
            }
        })
    }

    fn take_end(directory: &Path, side: Side) -> io::Result<Self> {
        let lock = File::options().create(true).append(true).open(file_of(directory, side, "lock"))?;
        lock.try_lock()?;
        let path = file_of(directory, side, "socket");
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let listener = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None)?;
        net::bind(&listener, &SocketAddrUnix::new(path)?)?;
        net::listen(&listener, 64)?;
        Ok(Self { side, listener, _lock: lock })
    }

    /// Accepts a peer's connection, if one waits.
    pub(super) fn accept(&self) -> Option<OwnedFd> {
        net::accept_with(&self.listener, SOCKET_FLAGS).ok()
    }
}

fn file_of(directory: &Path, side: Side, extension: &str) -> PathBuf {
    directory.join(format!("{}.{extension}", side as u8))
}
