//! The control socket: finding it, and exchanging [messages](tasio_queues::control) and descriptors over it.
//!
//! It is a `SOCK_SEQPACKET` Unix socket, one for each client process. The service learns of a process's death when the
//! socket closes.

pub mod ancillary;
pub mod discovery;
pub mod doorbell;
pub mod lease;

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tasio_queues::Context;
use tasio_queues::control::{MAX_LEN, Reply};

use crate::discovery::Credentials;

/// The descriptors that came with a message.
pub type ReceivedFds = [Option<OwnedFd>; MAX_DESCRIPTORS];

/// The most come with a context.
const MAX_DESCRIPTORS: usize = 2 + Context::MAX_WORKER_BELLS;
const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// Sends a message without blocking.
pub fn send(socket: BorrowedFd<'_>, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<(), Errno> {
    let (mut buffer, mut space) = ([0; MAX_LEN], [MaybeUninit::uninit(); ANCILLARY]);
    let encoded = postcard::to_slice(message, &mut buffer).map_err(|_| Errno::MSGSIZE)?;
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::MSGSIZE);
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(socket, &[IoSlice::new(encoded)], &mut ancillary, flags).map(drop)
}

/// Takes a message without blocking. The error is `AGAIN` if there is none, and `PIPE` if the peer has gone. The
/// message is `None` if it cannot be decoded, and so is each descriptor that the process had no room for.
pub fn receive<T: DeserializeOwned>(socket: BorrowedFd<'_>) -> Result<(Option<T>, ReceivedFds), Errno> {
    let mut bytes = [0; MAX_LEN];
    let mut space = [MaybeUninit::uninit(); ANCILLARY];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut attached, flags)?;
    let mut fds = ReceivedFds::default();
    if let Some(RecvAncillaryMessage::ScmRights(rights)) = attached.drain().next() {
        for (slot, fd) in fds.iter_mut().zip(rights) {
            *slot = Some(fd);
        }
    }
    Ok((decode(&received, &bytes, fds[0].is_some())?, fds))
}

/// Like [`receive`], from a sender that is [not trusted](ancillary::receive).
pub fn receive_untrusted<T: DeserializeOwned>(
    socket: BorrowedFd<'_>,
    mut keep: impl FnMut(OwnedFd),
) -> Result<(Option<T>, Option<Credentials>), Errno> {
    let mut bytes = [0; MAX_LEN];
    let mut has_fds = false;
    let (received, sender) = ancillary::receive(socket, &mut bytes, |fd| {
        has_fds = true;
        keep(fd);
    })?;
    Ok((decode(&received, &bytes, has_fds)?, sender))
}

fn decode<T: DeserializeOwned>(received: &RecvMsg, bytes: &[u8], has_fds: bool) -> Result<Option<T>, Errno> {
    if received.bytes == 0 && !has_fds {
        return Err(Errno::PIPE);
    }
    let whole = bytes.get(..received.bytes).filter(|_| !received.flags.contains(ReturnFlags::TRUNC));
    Ok(whole.and_then(|bytes| postcard::from_bytes(bytes).ok()))
}

/// How long a silent service is waited for, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyTimeout {
    /// For a request whose failure only means falling back to the kernel.
    Short = 1,
    /// For a request whose failure costs the process its connections.
    Long = 10,
}

/// Waits for the answer to a request. Signals do not interrupt it.
pub fn await_reply(socket: BorrowedFd<'_>, timeout: ReplyTimeout) -> Result<(Reply, ReceivedFds), Errno> {
    // This counts expired polls and reads no clock, so a suspension of the whole machine counts as one second.
    let mut waited = 0;
    while waited < timeout as u32 {
        let second = Timespec { tv_sec: 1, tv_nsec: 0 };
        waited +=
            u32::from(poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&second)) != Err(Errno::INTR));
        match receive(socket) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            outcome => return outcome.and_then(|(reply, fds)| Ok((reply.ok_or(Errno::PROTO)?, fds))),
        }
    }
    Err(Errno::TIMEDOUT)
}
