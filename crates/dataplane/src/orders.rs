//! What the slow path tells a flow, and what it is told in return.

use std::time::Duration;

use rustix::io::Errno;
use strum::IntoStaticStr;
use tasio_queues::control::ConnectionInfo;
use tasio_queues::{Change, ClientId, Cursor, Handle};
use tasio_wire::{Mac, Seq};

/// The index of a connection's control block in the slow path, which also names its flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TcbId(pub usize);

/// What the slow path tells a flow.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// The program has written, or made room.
    Kick(Change),
    /// The socket's options have changed.
    Options,
    /// This client holds the socket, or none does.
    Holder(Option<ClientId>),
    /// RFC 9293's CLOSE, by the socket's last holder.
    Close,
    /// RFC 9293's ABORT, with the error for the program.
    Reset(Errno),
    /// Ends the flow with this error, and sends the peer nothing.
    Fail(Errno),
    /// A flow that was taken over goes back to the kernel.
    GiveBack(Cause),
    /// The next hop has been found, has moved or is back.
    NextHop(Mac),
    /// The route has this MTU.
    Mtu(u16),
    /// A router says that the segment with this number was longer than this MTU.
    TooBig(Seq, u16),
    /// The link is back.
    Resume,
    /// The receive stream gives back its pages, if it still stands here. Only its writer can do that.
    Shed(Cursor),
    /// Someone waits for the figures of `TCP_INFO`.
    Info(InfoRequester),
}

/// Who waits for a flow's figures.
#[derive(Clone, Copy, Debug)]
pub struct InfoRequester {
    /// The client that asked.
    pub client: ClientId,
    /// What it wants them for.
    pub purpose: InfoPurpose,
}

/// Why a client wants a flow's figures.
#[derive(Clone, Copy, Debug)]
pub enum InfoPurpose {
    /// For `TCP_INFO`, on the socket with this handle.
    Socket(Handle),
    /// For this entry of its page of connections.
    Page(u8),
}

/// What a flow tells the slow path.
pub enum Report {
    /// The flow is gone, and its streams will not be touched again.
    Ended(Ending),
    /// The same for a flow that was taken over, with which the kernel must now go on.
    GivenBack(Box<LastState>),
    /// Someone besides the known holder may be watching for this.
    Changed(Change),
    /// A holder has corrupted the connection's memory.
    Corrupt,
    /// Data has waited so long that it may be going to the wrong station.
    Stalled,
    /// Data has been sent again for a timeout.
    TimedOut,
    /// A frame was dropped for this reason.
    Dropped(&'static str),
    /// The answer to [`Order::Info`].
    Info(InfoRequester, Box<ConnectionInfo>),
}

/// How a flow has ended. Each error is the one that the program gets.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    /// It closed, and needs no TIME-WAIT.
    Closed,
    /// It closed, and enters TIME-WAIT.
    TimeWait(LastNumbers),
    /// It was given [`Order::Fail`].
    Failed(Errno),
    /// It reset the peer.
    ResetSent(Errno),
    /// The peer reset it.
    ResetReceived(Errno),
}

/// What TIME-WAIT remembers of a flow.
#[derive(Clone, Copy, Debug)]
pub struct LastNumbers {
    /// SND.NXT.
    pub send_next: Seq,
    /// RCV.NXT.
    pub receive_next: Seq,
    /// The peer's latest timestamp.
    pub timestamp: Option<u32>,
}

/// Why a flow goes back to the kernel. The variants' names are those of counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    /// Its program has closed it, or is doing something that only the kernel carries out.
    Program,
    /// The peer has sent a FIN, a reset or urgent data, or a router an error.
    Closing,
    /// It has turned to bulk.
    Bulk,
    /// It is idle, or its frames no longer get through.
    Silent,
    /// One of its frames has reached the kernel.
    StrayFrame,
    /// A route, a neighbour, a link, a rule of the firewall or an IPsec policy has changed.
    Network,
    /// It has been away from the kernel for long enough.
    Age,
    /// The service is stopping, or has been switched off.
    Operator,
}

/// Where a flow that goes back to the kernel has got to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LastState {
    /// Why it goes back.
    pub cause: Cause,
    /// SND.UNA.
    pub unacknowledged: Seq,
    /// How many bytes have been sent beyond that.
    pub outstanding: u32,
    /// SND.WND.
    pub send_window: u32,
    /// RCV.NXT.
    pub receive_next: Seq,
    /// RCV.WND.
    pub receive_window: u32,
    /// The peer's latest timestamp, if it is known.
    pub timestamp: Option<u32>,
    /// The smoothed round-trip time.
    pub rtt: Option<Duration>,
    /// Whether the peer has sent a FIN at RCV.NXT.
    pub has_fin: bool,
}
