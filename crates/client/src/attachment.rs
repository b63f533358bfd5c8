//! A process's control socket. Making one is cheap, and does not wait for the service.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tasio_control::{self as control, ReceivedFds, ReplyTimeout, discovery};
use tasio_queues::ABI_VERSION;
use tasio_queues::control::{Reply, Request};

use crate::{Adapter, Errno, KeptFd};

/// The least time between two tries at something that the service has not provided.
pub(crate) const RETRY: Duration = Duration::from_millis(100);

/// A way to the service that outlasts `setuid` and `chroot`.
pub(crate) struct Attachment {
    pub(crate) socket: KeptFd,
    pub(crate) adapter: &'static dyn Adapter,
}

impl Attachment {
    /// Connects to the first of these sockets that has a trusted service behind it.
    pub(crate) fn new(paths: &[PathBuf], adapter: &'static dyn Adapter) -> Option<Self> {
        let socket = paths
            .iter()
            .filter_map(|path| discovery::connect(path).ok())
            .find(|socket| discovery::is_trusted(socket.as_fd()))?;
        control::send(socket.as_fd(), &Request::Hello(ABI_VERSION), &[]).ok()?;
        Some(Self { socket: adapter.keep(socket).ok()?, adapter })
    }

    /// Makes the attachment of a child that is about to be forked, from a parent with no session.
    pub(crate) fn derive(&self) -> Option<Self> {
        let (own, services) = Self::pair().ok()?;
        self.send(&Request::Fork { wait: false }, &[services.as_fd()]).ok()?;
        Some(Self { socket: self.adapter.keep(own).ok()?, adapter: self.adapter })
    }

    pub(crate) fn pair() -> Result<(OwnedFd, OwnedFd), Errno> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
    }

    pub(crate) fn send(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        control::send(self.socket.as_fd(), request, fds)
    }

    pub(crate) fn await_reply(&self, timeout: ReplyTimeout) -> Result<(Reply, ReceivedFds), Errno> {
        let mut fds = [PollFd::from_borrowed_fd(self.socket.as_fd(), PollFlags::IN)];
        while self.adapter.run_service() && poll(&mut fds, Some(&Timespec::default())) != Ok(1) {}
        control::await_reply(self.socket.as_fd(), timeout)
    }

    /// Whether the service has closed its end, by dying or by evicting this client.
    pub(crate) fn is_hung_up(&self) -> bool {
        let mut fds = [PollFd::from_borrowed_fd(self.socket.as_fd(), PollFlags::empty())];
        poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }
}
