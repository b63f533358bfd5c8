//! The listening control socket: one service to a path, and who may come in.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustix::process::geteuid;
use tasio_control::discovery::{self, Credentials, SOCKET_VARIABLE};
use tasio_control::lease;

use crate::Error;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The right to a socket's path. It ends with the process, however that ends.
pub(crate) struct SocketLock {
    path: PathBuf,
    lock: File,
}

fn lock_path(socket: &Path) -> PathBuf {
    discovery::beside(socket, ".lock")
}

fn failure(path: &Path, cause: impl std::fmt::Display) -> Error {
    let remedy = format!("set {SOCKET_VARIABLE} to a short path in a directory that you can write");
    Error::new(format!("listen on {}", path.display()), cause, remedy)
}

impl SocketLock {
    pub(crate) fn take(path: &Path) -> Result<Self, Error> {
        make_directory(path).map_err(|error| failure(path, error))?;
        loop {
            let mut options = File::options();
            options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
            let lock = options.open(lock_path(path)).map_err(|error| failure(path, error))?;
            if lock.try_lock().is_err() {
                let remedy = format!("stop it, or set {SOCKET_VARIABLE} to another path");
                let action = format!("listen on {}", path.display());
                return Err(Error::new(action, "a service is there already", remedy));
            }
            // A service that was leaving may have removed the file between our opening and locking it.
            if lock.metadata().map_err(|error| failure(path, error))?.nlink() != 0 {
                return Ok(Self { path: path.into(), lock });
            }
        }
    }

    /// Lets programs keep the service running before they attach.
    pub(crate) fn offer_leases(&self) -> Result<(), Error> {
        lease::offer(&self.path).map_err(|error| failure(&self.path, error))
    }
}

impl Drop for SocketLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(lock_path(&self.path));
        let _ = self.lock.unlock();
    }
}

/// Makes the directories of the default sockets. Any other is the user's to make.
fn make_directory(socket: &Path) -> io::Result<()> {
    let Some(directory) = socket.parent() else { return Ok(()) };
    if directory != discovery::user_directory() && socket != Path::new(discovery::SYSTEM_SOCKET) {
        return Ok(());
    }
    make_own_directory(directory)
}

/// Makes a directory that only this user can write, or checks that the one there is such. Others may pass
/// through, so that a program which drops root can still reach what is root's.
pub fn make_own_directory(directory: &Path) -> io::Result<()> {
    if DirBuilder::new().mode(0o755).create(directory).is_ok() {
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    let found = fs::symlink_metadata(directory)?;
    let is_own = found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0;
    if is_own { Ok(()) } else { Err(io::Error::other("its directory is not this user's alone")) }
}

pub(crate) struct ControlListener {
    pub(crate) socket: OwnedFd,
    /// The cookie of the network namespace that the service serves.
    pub(crate) namespace: u64,
    socket_lock: Option<SocketLock>,
}

impl ControlListener {
    pub(crate) fn open(socket_lock: SocketLock) -> Result<Self, Error> {
        let path = &socket_lock.path;
        let listen = || -> io::Result<OwnedFd> {
            // We hold the lock, so a socket here is one that a killed service left.
            if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket()) {
                fs::remove_file(path)?;
            }
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
            net::bind(&socket, &SocketAddrUnix::new(path)?)?;
            let mode = if geteuid().is_root() { 0o666 } else { 0o600 };
            fs::set_permissions(path, Permissions::from_mode(mode))?;
            // Its connections inherit this, and their messages then name their senders.
            sockopt::set_socket_passcred(&socket, true)?;
            net::listen(&socket, 4096)?;
            Ok(socket)
        };
        let socket = listen().map_err(|error| failure(path, error))?;
        let namespace = discovery::namespace_of(socket.as_fd());
        Ok(Self { socket, namespace, socket_lock: Some(socket_lock) })
    }

    /// Sets or clears [`discovery::PASSIVE_MODE`], and leaves the access that an operator may have changed.
    pub(crate) fn set_passive(&self, is_passive: bool) {
        if let Some(SocketLock { path, .. }) = &self.socket_lock
            && let Ok(file) = fs::metadata(path)
        {
            let flag = if is_passive { discovery::PASSIVE_MODE } else { 0 };
            let _ = fs::set_permissions(path, Permissions::from_mode(file.mode() & 0o777 | flag));
        }
    }

    /// The next process that may attach.
    pub(crate) fn accept(&self) -> Result<(OwnedFd, Credentials), Errno> {
        loop {
            let socket = net::accept_with(&self.socket, FLAGS)?;
            let process = Credentials::of(socket.as_fd())?;
            if geteuid().is_root() || process.user == geteuid().as_raw() || process.user == 0 {
                return Ok((socket, process));
            }
        }
    }

    /// Whether a program that has yet to attach wants the service to stay.
    pub(crate) fn is_leased(&self) -> bool {
        self.socket_lock.as_ref().is_some_and(|socket_lock| lease::is_taken(&socket_lock.path))
    }

    /// Removes the socket's name now, and not at the end. No more processes can then connect.
    pub(crate) fn unlink(&mut self) {
        if let Some(socket_lock) = self.socket_lock.take() {
            lease::withdraw(&socket_lock.path);
            let _ = fs::remove_file(&socket_lock.path);
        }
    }
}

impl Drop for ControlListener {
    fn drop(&mut self) {
        self.unlink();
    }
}
