//! A process's control socket. Making one is cheap, and does not wait for the service.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tasio_control::{self as control, ReceivedFds, ReplyTimeout, discovery};
use tasio_queues::ABI_VERSION;
use tasio_queues::control::{Reply, Request};

use crate::{Errno, Keeper, Kept};

/// A way to the service that outlasts `setuid` and `chroot`.
pub struct Attachment {
    pub(crate) socket: Kept,
    pub(crate) keeper: Keeper,
}

impl Attachment {
    /// Connects to the first of these sockets that has a trusted service behind it.
    pub fn new(paths: &[PathBuf], keeper: Keeper) -> Option<Self> {
        let socket = paths
            .iter()
            .filter_map(|path| discovery::connect(path).ok())
            .find(|socket| discovery::is_trusted(socket.as_fd()))?;
        control::send(socket.as_fd(), &Request::Hello(ABI_VERSION), &[]).ok()?;
        Some(Self { socket: keeper.keep(socket).ok()?, keeper })
    }

    /// Makes the attachment of a child that is about to be forked, from a parent with no session.
    pub fn derive(&self) -> Option<Self> {
        let (own, services) = Self::pair().ok()?;
        self.send(&Request::Fork { wait: false }, &[services.as_fd()]).ok()?;
        Some(Self { socket: self.keeper.keep(own).ok()?, keeper: self.keeper })
    }

    pub(crate) fn pair() -> Result<(OwnedFd, OwnedFd), Errno> {
        net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )
    }

    pub(crate) fn send(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        control::send(self.socket.as_fd(), request, fds)
    }

    pub(crate) fn await_reply(&self, patience: ReplyTimeout) -> Result<(Reply, ReceivedFds), Errno> {
        let mut fds = [PollFd::from_borrowed_fd(self.socket.as_fd(), PollFlags::IN)];
        while self.keeper.run_service() && poll(&mut fds, Some(&Timespec::default())) != Ok(1) {}
        control::await_reply(self.socket.as_fd(), patience)
    }

    /// Whether the service has closed its end, by dying or by evicting this client.
    pub(crate) fn is_hung_up(&self) -> bool {
        let mut fds = [PollFd::from_borrowed_fd(self.socket.as_fd(), PollFlags::empty())];
        poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }
}
