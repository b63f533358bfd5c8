//! The names of the slow path's timers.

use tasio_dataplane::{TcbId, TimerName};
use tasio_wire::Ip;

use crate::host::ListenerId;

/// An index into the table of sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SocketId(pub(crate) usize);

/// A flow's timers are not among these: they are in its core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Timer {
    /// A SYN or a SYN-ACK has had no answer.
    Handshake(TcbId),
    /// TIME-WAIT is over.
    Expire(TcbId),
    Uncork(SocketId),
    /// Time to ask the kernel again whether an exported socket is still open.
    Exported(SocketId),
    /// No program has taken up a listener that was handed on.
    Abandoned(ListenerId),
    /// Time to ask the kernel whether a listener still has its port.
    Audit(ListenerId),
    /// Time to ask again where a neighbour is, or to forget it.
    Neighbour(Ip),
    /// Time to tell a neighbour's connections of a move that was held back.
    Redirect(Ip),
    /// The owned addresses are announced a second time.
    Announce,
    TrimArenas,
    /// Time to see whether the cores suit the load.
    Rescale,
}

impl TimerName<2> for Timer {
    fn place(self) -> Option<(usize, usize)> {
        match self {
            Self::Handshake(id) => Some((id.0, 0)),
            Self::Expire(id) => Some((id.0, 1)),
            _ => None,
        }
    }
}
