//! The control socket: requests that need an answer or carry a descriptor.
//!
//! It is a `SOCK_SEQPACKET` Unix socket, one per client process, and its end tells the service that
//! the process has died. The service handles a client's queued commands before each request.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::capture::Filter;
use crate::{ArenaId, ClientId, Handle, Place, WaiterId};

/// What a client asks. Descriptors that travel along are named in brackets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// The first message, with the client's [`ABI_VERSION`](crate::ABI_VERSION). It has no answer:
    /// the service hangs up on another version. It stays the first variant in every version.
    Hello(u32),
    /// Asks for the counters: `Done` \[a memfd of JSON\]. It stays the second variant.
    Stat,
    /// Asks for a page of the connections that the user may see, from this place on: `Done` \[a memfd of
    /// JSON\]. It stays the third variant. Like `Stat`, it needs no `Hello`.
    Connections(u32),
    /// Asks for copies of frames, for as long as the client stays: `Done` \[a stream of records\].
    Capture(Filter),
    /// Asks which network namespace the service serves: `Namespace`.
    Namespace,
    /// Asks for a context: `Opened` \[the context, an eventfd that wakes the service\].
    Open,
    /// \[The control socket of a child about to be forked\], which holds all that this client does.
    /// The answer, `Done`, comes only if `wait` is set.
    Fork {
        /// Whether to answer.
        wait: bool,
    },
    /// \[A listening kernel socket\] to accelerate, or to join the holders of: `Done` \[its lobby\].
    Listen(Handle),
    /// Opens a connection: `Placed`. \[The socket\] comes along if the program has bound it.
    Connect(Handle, SocketAddr),
    /// \[A connection's kernel socket\] is about to go where holder records cannot follow: `Done`.
    Escape(Handle),
    /// \[A kernel socket\] arrived from elsewhere, and may stand for a connection: `Placed`.
    Adopt(Handle),
    /// This listener has been shut down, for all its holders: `Done`.
    Unlisten(Handle),
    /// Asks for an arena that this socket, or an offer of this listener, is in: `Done` \[the arena\].
    MapArena(Handle, ArenaId),
    /// Asks for a waiter: `Waiter` \[its ready set, its bell, its ringer\].
    NewWaiter,
    /// Gives back a waiter whose descriptors did not fit: `Done`.
    DropWaiter(WaiterId),
    /// Asks for a waiter that follows this spliced connection: `Done` \[its ready set, its ringer\].
    MapWaiter(Handle, WaiterId),
    /// Asks whether the service owns an address: `Done` if so.
    Owns(IpAddr),
    /// Asks how a connection is doing: `Info`.
    Info(Handle),
    /// Waits until the queued commands have been handled: `Done`.
    Sync,
    /// Makes connections through the device that wait for [`Command::Dial`](crate::Command): `Prepared`.
    Prepare([Handle; PREPARED], SocketAddr),
}

/// How many connections are prepared at a time.
pub const PREPARED: usize = 16;

/// What the service answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// Done as asked.
    Done,
    /// The client's name, and the cookie of the network namespace that the service serves.
    Opened(ClientId, u64),
    /// That cookie alone.
    Namespace(u64),
    /// Where the connection is.
    Placed(Place),
    /// The new waiter's name.
    Waiter(WaiterId),
    /// How the connection is doing.
    Info(ConnectionInfo),
    /// The service will not do it.
    Refused(Refusal),
    /// Where each of the connections is, if it could be made.
    Prepared([Option<Place>; PREPARED]),
}

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// The destination is on this host, and no client of the service listens there.
    NoListener,
    /// A client has only just made or handed on the listener there, and nobody waits for it yet.
    /// Asking again in a moment may succeed.
    Unattended,
    /// No device of the service leads to the destination.
    NoRoute,
    /// The listener's backlog is full.
    Backlog,
    /// The service is out of memory, descriptors or ports, or the user is at a limit.
    Exhausted,
    /// The socket is not one that the service can stand in for.
    Unsuitable,
    /// The client does not hold what it named.
    Unknown,
    /// A rule forbids the connection, so the kernel must not be asked for it either.
    Denied,
    /// The service is about to stop, and takes on nothing new.
    Draining,
}

impl Refusal {
    /// The reason's stable name in counters.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoListener | Self::Unattended => "no_accelerated_listener",
            Self::NoRoute => "no_route",
            Self::Backlog => "backlog_full",
            Self::Exhausted => "out_of_resources",
            Self::Unsuitable => "bound_address",
            Self::Unknown => "unknown_socket",
            Self::Denied => "denied",
            Self::Draining => "draining",
        }
    }
}

/// The figures of `TCP_INFO`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnectionInfo {
    /// The state, in Linux's numbering.
    pub state: u8,
    /// The largest payload of a segment.
    pub mss: u32,
    /// The smoothed round-trip time, in microseconds.
    pub rtt: u32,
    /// Its mean deviation, in microseconds.
    pub rtt_variation: u32,
    /// The retransmission timeout, in microseconds.
    pub rto: u32,
    /// The congestion window, in bytes.
    pub congestion_window: u32,
    /// Bytes sent and not acknowledged.
    pub in_flight: u32,
    /// How many segments have been sent again.
    pub retransmissions: u32,
}

/// The descriptors that came with a message.
pub type Descriptors = [Option<OwnedFd>; MOST_DESCRIPTORS];

const MOST_DESCRIPTORS: usize = 3;
/// Linux's `SCM_MAX_FD`.
const MOST_SENDABLE: usize = 253;
pub(crate) const LARGEST: usize = 184;
const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS));

/// Sends a message without blocking.
pub fn send(socket: BorrowedFd<'_>, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<(), Errno> {
    let (mut buffer, mut space) = ([0; LARGEST], [MaybeUninit::uninit(); ANCILLARY]);
    let encoded = postcard::to_slice(message, &mut buffer).map_err(|_| Errno::MSGSIZE)?;
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::MSGSIZE);
    }
    net::sendmsg(
        socket,
        &[IoSlice::new(encoded)],
        &mut ancillary,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// Takes a message without blocking. The error is `AGAIN` if there is none, and `PIPE` if the peer
/// has gone. A message that is nonsense is missing, as are descriptors for which there was no room.
pub fn receive<T: DeserializeOwned>(socket: BorrowedFd<'_>) -> Result<(Option<T>, Descriptors), Errno> {
    let mut fds = Descriptors::default();
    let mut slots = fds.iter_mut();
    let keep = |fd| slots.next().into_iter().zip([fd]).for_each(|(slot, fd)| *slot = Some(fd));
    Ok((receive_into(socket, &mut [MaybeUninit::uninit(); ANCILLARY], keep)?, fds))
}

/// Like [`receive`], and gives `keep` every descriptor that came. The kernel closes those for which
/// there is no room in the calling thread, and an untrusted sender can make that close wait.
/// With `SO_PASSCRED` on the socket, it also says who sent the message.
pub fn receive_all<T: DeserializeOwned>(
    socket: BorrowedFd<'_>,
    mut keep: impl FnMut(OwnedFd),
) -> Result<(Option<T>, Option<Sender>), Errno> {
    /// Twice the room for descriptors, since the socket's options can add other messages.
    #[repr(align(8))]
    struct Space([MaybeUninit<u8>; 2 * rustix::cmsg_space!(ScmRights(MOST_SENDABLE))]);

    let mut space = Space([MaybeUninit::new(0); _]);
    let message = receive_into(socket, &mut space.0, &mut keep);
    // SAFETY: every byte began as zero, and the kernel has only overwritten some.
    let ancillary = unsafe { std::slice::from_raw_parts(space.0.as_ptr().cast(), space.0.len()) };
    // A client that has kept a copy of our end can set `SO_PASSPIDFD` on it. Every message then brings a
    // descriptor of a kind that `rustix` passes over, and so would leave open.
    const SCM_PIDFD: i32 = 4;
    let pidfd = numbers_in(ancillary, SCM_PIDFD).map(|[fd]| fd).filter(|&fd| fd >= 0);
    // SAFETY: the kernel has just opened this descriptor for us, and nothing else has seen it.
    pidfd.into_iter().for_each(|fd| keep(unsafe { OwnedFd::from_raw_fd(fd) }));
    let credentials = numbers_in(ancillary, libc::SCM_CREDENTIALS).map(|ids| ids.map(i32::cast_unsigned));
    Ok((message?, credentials.map(|[pid, user]| Sender { pid: Some(pid).filter(|&pid| pid != 0), user })))
}

/// Who sent a message, as the kernel says.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    /// Its process, unless that is outside the receiver's namespace.
    pub pid: Option<u32>,
    /// Its real user at the time.
    pub user: u32,
}

/// The numbers with which an ancillary message of this kind begins.
fn numbers_in<const N: usize>(mut ancillary: &[u8], kind: i32) -> Option<[i32; N]> {
    loop {
        let (len, rest) = ancillary.split_first_chunk()?;
        let len = Some(usize::from_ne_bytes(*len)).filter(|&len| len != 0)?;
        let field = |index: usize| Some(i32::from_ne_bytes(*rest.get(4 * index..)?.first_chunk()?));
        if [field(0)?, field(1)?] == [libc::SOL_SOCKET, kind] {
            return field(1 + N).map(|_| std::array::from_fn(|index| field(2 + index).unwrap_or(-1)));
        }
        ancillary = ancillary.get(len.next_multiple_of(size_of::<usize>())..)?;
    }
}

fn receive_into<T: DeserializeOwned>(
    socket: BorrowedFd<'_>,
    space: &mut [MaybeUninit<u8>],
    mut keep: impl FnMut(OwnedFd),
) -> Result<Option<T>, Errno> {
    let (mut buffer, mut ancillary) = ([0; LARGEST], RecvAncillaryBuffer::new(space));
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(&mut buffer)], &mut ancillary, flags)?;
    let mut is_empty = received.bytes == 0;
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            is_empty = false;
            rights.for_each(&mut keep);
        }
    }
    if is_empty {
        return Err(Errno::PIPE);
    }
    let whole = buffer.get(..received.bytes).filter(|_| !received.flags.contains(ReturnFlags::TRUNC));
    Ok(whole.and_then(|bytes| postcard::from_bytes(bytes).ok()))
}

/// How long a silent service is waited for, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// When the kernel can serve instead.
    Short = 1,
    /// When giving up costs the process its connections.
    Long = 10,
}

/// Waits for the answer to a request. Signals do not interrupt it.
pub fn await_reply(socket: BorrowedFd<'_>, patience: Patience) -> Result<(Reply, Descriptors), Errno> {
    // Seconds are counted as they pass, so a pause of the whole machine counts as one.
    let mut waited = 0;
    while waited < patience as u32 {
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
