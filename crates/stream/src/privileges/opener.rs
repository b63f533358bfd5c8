//! A process that stays root, so that a reload can open a key and a log that the server's user cannot.
//!
//! It opens only the files that were named at the start, holds no connection, and ends with the server.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use serde::de::DeserializeOwned;

use super::{Access, links};

pub(super) struct Opener {
    /// A request is an index into this list. The answer is zero with a descriptor, or an error's number.
    files: Vec<(PathBuf, Access)>,
    socket: Mutex<OwnedFd>,
}

impl Opener {
    /// # Safety
    /// The process has no other thread.
    pub(super) unsafe fn start(files: Vec<(PathBuf, Access)>) -> io::Result<Self> {
        let (socket, childs) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        // SAFETY: by the caller's promise the child finds no lock held.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                drop(socket);
                let _ = rustix::thread::set_name(c"tasio-opener");
                // A signal for the server often goes to its whole group.
                for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
                    // SAFETY: ignoring a signal runs no code.
                    unsafe { libc::signal(signal, libc::SIG_IGN) };
                }
                while answer(childs.as_fd(), &files).is_ok() {}
                // SAFETY: this ends the child, which must not return to its parent's code.
                unsafe { libc::_exit(0) }
            }
            _ => Ok(Self { files, socket: Mutex::new(socket) }),
        }
    }

    pub(super) fn open(&self, path: &Path, access: Access) -> io::Result<File> {
        let index =
            self.files.iter().position(|file| file.0 == path && file.1 == access).ok_or(Errno::ACCESS)?;
        let socket = self.socket.lock().unwrap_or_else(PoisonError::into_inner);
        let answer = tasio_control::send(socket.as_fd(), &index, &[]).and_then(|()| receive(socket.as_fd()));
        match answer.map_err(|_| io::Error::other("only root may open it, and tasio-opener has ended"))? {
            (0, file) => Ok(file.ok_or(Errno::MFILE)?.into()),
            (libc::ELOOP, _) => Err(io::Error::other(
                "only root may open it, and it follows no link of another user's, nor a hard one",
            )),
            (error, _) => Err(io::Error::from_raw_os_error(error)),
        }
    }
}

fn answer(socket: BorrowedFd<'_>, files: &[(PathBuf, Access)]) -> Result<(), Errno> {
    let (index, _) = receive::<usize>(socket)?;
    let (path, access) = files.get(index).ok_or(Errno::INVAL)?;
    match links::open_by_roots_links(path, access.flags()) {
        Ok(file) => tasio_control::send(socket, &0, &[file.as_fd()]),
        Err(error) => tasio_control::send(socket, &error.raw_os_error(), &[]),
    }
}

fn receive<T: DeserializeOwned>(socket: BorrowedFd<'_>) -> Result<(T, Option<OwnedFd>), Errno> {
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::IN)], None))?;
    let (message, [file, ..]) = tasio_control::receive(socket)?;
    Ok((message.ok_or(Errno::INVAL)?, file))
}
