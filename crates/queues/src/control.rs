//! The messages of the control socket: requests that need an answer or carry a descriptor.
//!
//! The service handles a client's queued commands before each request.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::capture::Filter;
use crate::{ArenaId, BlobId, ClientId, Handle, Place, Side, WaiterId};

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
    /// Asks for a page of what the clients have counted, from this part of this client's table on: `Done` \[a memfd of
    /// JSON\]. It stays the fourth variant, and needs no `Hello` either.
    Traffic(u32, u16),
    /// Asks for copies of frames, for as long as the client stays: `Done` \[a stream of records\].
    Capture(Filter),
    /// Asks which network namespace the service serves: `Namespace`.
    Namespace,
    /// Asks for a context: `Opened` \[the context, and the eventfds that wake the service's threads\].
    Open,
    /// \[The control socket of a child about to be forked\], which holds all that this client does.
    /// The answer, `Done`, comes only if `wait` is set.
    Fork {
        /// Whether to answer.
        wait: bool,
    },
    /// \[A listening kernel socket\] to accelerate, or to join the holders of: `Done` \[its accept queue\].
    Listen(Handle),
    /// Opens a connection: `Placed`. \[The socket\] comes along if the program has bound it.
    Connect(Handle, SocketAddr),
    /// \[A connection's kernel socket\] is about to be passed on by `exec` or `SCM_RIGHTS`: `Done`.
    Export(Handle),
    /// \[A kernel socket\] arrived from elsewhere, and may stand for a connection: `Placed`.
    Adopt(Handle),
    /// This listener has been shut down, for all its holders: `Done`.
    Unlisten(Handle),
    /// Asks for an arena that this socket, or an offer of this listener, is in: `Done` \[the arena\].
    MapArena(Handle, ArenaId),
    /// Asks for a waiter that this audience may wake: `Waiter` \[its ready set, its bell, its ringer\].
    NewWaiter(Audience),
    /// Gives back a waiter whose descriptors did not fit. It has no answer.
    DropWaiter(WaiterId),
    /// Asks for a waiter of the peer of the spliced socket with this cookie: `Done` \[its ready set, its ringer\].
    MapWaiter(u64, WaiterId),
    /// Offers one end of a kernel connection for splicing, with \[its proof\] and, from a network namespace other than
    /// the service's, \[a `sock_diag` socket of that namespace\]: `Splice` \[the memory\], or `Unmatched`.
    Offer(SocketName, Traffic),
    /// \[The socket\] with this cookie, whose offer was granted a splice with the service, now writes to its ring.
    /// It has no answer.
    Freeze(u64),
    /// Makes a kernel listener known, with \[its proof\], for rules and for `stat`: `Done`.
    Declare(SocketName),
    /// \[A blob\] for the sender's spliced peers to ask for by this name: `Done`.
    Publish(BlobId),
    /// Asks for a blob that the peer of the spliced socket with this cookie has published: `Done` \[the blob\].
    MapBlob(u64, BlobId),
    /// Ends the offer or the declaration of the socket with this cookie, or the blob of this name. It has no answer.
    Withdraw(u64),
    /// Asks for the unread bytes of the spliced socket with this cookie to be sent through the kernel, since their writer
    /// may be idle. It has no answer.
    Resend(u64),
    /// Switches splicing on or off, for the sender's user or, from root, for all: `Done`.
    Switch(bool),
    /// Does the same, but only until the sender has gone: `Done`, or `Backlog` if another client is doing so.
    TrySwitch(bool),
    /// Asks whether the service owns an address: `Done` if so.
    Owns(IpAddr),
    /// Asks how a connection is doing: `Info`.
    Info(Handle),
    /// Waits until the queued commands have been handled: `Done`.
    Sync,
    /// Makes connections through the device that wait for [`Command::Dial`](crate::Command): `Prepared`.
    Prepare([Handle; PREPARED], SocketAddr),
}

/// A kernel socket that a client says it holds.
///
/// Its proof is an epoll set that has the socket as its only member. The socket itself is never sent, since it would
/// stay open for as long as a paused service left the message unread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketName {
    /// `SO_COOKIE`.
    pub cookie: u64,
    /// Its own address.
    pub local: SocketAddr,
    /// Its peer's. A listener has none.
    pub remote: Option<SocketAddr>,
}

/// What an offered connection has been carrying. A device wins only on small messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Traffic {
    /// Mostly messages of many segments, or else its process has had enough take-overs for now.
    Bulk,
    /// Mostly small messages.
    Messages,
    /// It does not matter: a device is to carry it anyway.
    Any,
}

/// A user in one container, or outside all. Only the processes of one party are each other's equals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Party {
    /// The user, as the service's user namespace numbers it.
    pub user: u32,
    /// A number that the service has given the container, or zero for its own namespaces.
    pub container: u64,
}

impl Party {
    /// How its processes must treat those of `peer`.
    pub fn audience_of(self, peer: Self) -> Audience {
        let is_trusted = peer.container == self.container && (peer.user == self.user || peer.user == 0);
        if is_trusted { Audience::Trusted } else { Audience::Stranger(peer) }
    }
}

/// Whose processes may write a waiter's memory and ring it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    /// Those of the waiter's own user and of root, in its own container.
    Trusted,
    /// Those of another party, which can then disturb only its own connections.
    Stranger(Party),
}

/// One end's part in a splice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pairing {
    /// Which end of the memory is its own.
    pub side: Side,
    /// The cookie of the socket at the other end.
    pub peer_cookie: u64,
    /// Who is there.
    pub audience: Audience,
    /// Where that is.
    pub path: PeerPath,
    /// Whether it is a user who cannot use this service.
    pub is_out_of_reach: bool,
}

/// The way to the other end of a spliced connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PeerPath {
    /// It is in the same network namespace.
    Local,
    /// The kernel's path leads through NAT or to another network namespace. The splice must end with the service, which
    /// watches that path.
    Routed,
    /// It is behind the device, and the service stands in for it. The offer's traffic says until when.
    Device(Traffic),
}

/// How many connections are prepared at a time.
pub const PREPARED: usize = 16;

/// What the service answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// Done as asked.
    Done,
    /// The client's id, the cookie of the network namespace that the service serves, and the number of its bells.
    Opened(ClientId, u64, u8),
    /// The cookie of the network namespace that the service serves.
    Namespace(u64),
    /// Where the connection is.
    Placed(Place),
    /// The offered socket's part in the memory.
    Splice(Pairing),
    /// The offered socket's other end has not been offered, and may be on another host. The service remembers the
    /// offer, and [says](crate::Context::matches) when it is worth repeating.
    Unmatched,
    /// The new waiter's id.
    Waiter(WaiterId),
    /// How this connection is doing, if the client holds it. Answers to later requests may overtake this one.
    Info(Handle, Option<ConnectionInfo>),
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
    /// The kernel opens the connection, which may be taken over later.
    Local,
    /// `tasio off` is in force.
    Off,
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
            Self::Local => "short_lived",
            Self::Off => "switched_off",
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

/// The most bytes that an encoded message takes.
pub const MAX_LEN: usize = 184;
