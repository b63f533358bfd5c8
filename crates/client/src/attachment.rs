//! A process's control socket. Making one is cheap, and does not wait for the service.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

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
    pub(crate) path: Arc<Path>,
}

impl Attachment {
    /// Connects to the first of these sockets that has a trusted service behind it.
    pub(crate) fn new(paths: &[PathBuf], adapter: &'static dyn Adapter) -> Option<Self> {
        let (socket, path) = paths
            .iter()
            .filter_map(|path| Some((discovery::connect(path).ok()?, path)))
            .find(|(socket, path)| discovery::is_trusted(socket.as_fd(), path))?;
        // If the service has hung up already, its reason is read with the answer to the first request.
        let _ = control::send(socket.as_fd(), &Request::Hello(ABI_VERSION), &[]);
        Some(Self { socket: adapter.keep(socket).ok()?, adapter, path: path.as_path().into() })
    }

    /// Another attachment to the same service, through this socket.
    pub(crate) fn sibling(&self, socket: OwnedFd) -> Option<Self> {
        Some(Self { socket: self.adapter.keep(socket).ok()?, adapter: self.adapter, path: self.path.clone() })
    }

    /// Makes the attachment of a child that is about to be forked, and that will hold nothing of the service's.
    pub(crate) fn derive(&self) -> Option<Self> {
        let (own, services) = Self::pair().ok()?;
        self.send(&Request::Fork { wait: false }, &[services.as_fd()]).ok()?;
        self.sibling(own)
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

    /// The next answer. The error is `AGAIN` if it has not come by the deadline.
    pub(crate) fn reply_by(&self, deadline: Instant) -> Result<(Reply, ReceivedFds), Errno> {
        loop {
            match self.take_reply() {
                Err(Errno::AGAIN) => {}
                outcome => return outcome,
            }
            self.await_readable(deadline.checked_duration_since(Instant::now()).ok_or(Errno::AGAIN)?);
        }
    }

    /// The next answer. The error is `AGAIN` if it has not come.
    pub(crate) fn take_reply(&self) -> Result<(Reply, ReceivedFds), Errno> {
        loop {
            match control::receive(self.socket.as_fd()) {
                Ok((reply, fds)) => return Ok((reply.ok_or(Errno::PROTO)?, fds)),
                // A service that hung up with requests unread may still have left an answer.
                Err(Errno::CONNRESET | Errno::INTR) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Lets the service work until an answer may have come, or this long has passed.
    pub(crate) fn await_readable(&self, most: Duration) {
        if !self.adapter.run_service() {
            let mut fds = [PollFd::from_borrowed_fd(self.socket.as_fd(), PollFlags::IN)];
            let _ = poll(&mut fds, most.try_into().ok().as_ref());
        }
    }

    /// Whether the service has closed its end, by dying or by evicting this client.
    pub(crate) fn is_hung_up(&self) -> bool {
        let mut fds = [PollFd::from_borrowed_fd(self.socket.as_fd(), PollFlags::empty())];
        poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }
}
