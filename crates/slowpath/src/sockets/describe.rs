//! What is shown of sockets, for `TCP_INFO` and for `tasio stat`.

use std::net::SocketAddr;

use tasio_dataplane::{TcbId, TcpState};
use tasio_queues::ClientId;
use tasio_queues::control::ConnectionInfo;
use tasio_wire::FourTuple;

use super::{Peer, Socket, Sockets};
use crate::config::LOOPBACK_MTU;
use crate::timers::SocketId;

/// One end of a connection.
#[derive(Clone, Debug)]
pub struct ConnectionEntry {
    /// Whose it is.
    pub user: u32,
    /// The oldest client that holds it. None does before `accept`, or after `close`.
    pub holder: Option<ClientId>,
    /// This end's address.
    pub local: SocketAddr,
    /// The other's.
    pub remote: SocketAddr,
    /// `loopback`, `device`, or `none` once TCP has finished with it.
    pub path: &'static str,
    /// How TCP is doing.
    pub info: ConnectionInfo,
    /// Bytes that wait for the program to read them.
    pub unread: u32,
    /// Bytes that it has written, and the peer has not acknowledged.
    pub unacknowledged: u32,
}

impl Socket {
    /// The figures of `TCP_INFO`, unless a flow has them.
    pub(crate) fn info_without_flow(&self) -> ConnectionInfo {
        let Self { end, peer, .. } = self;
        if let Peer::Opening(_) = peer {
            return ConnectionInfo { state: TcpState::SynSent as u8, ..ConnectionInfo::default() };
        }
        let mss = LOOPBACK_MTU.into();
        let congestion_window = end.outgoing().limit();
        ConnectionInfo { state: TcpState::Closed as u8, mss, congestion_window, ..ConnectionInfo::default() }
    }
}

impl Sockets {
    /// The socket at this index of the table, if there is one.
    pub(crate) fn at(&self, index: usize) -> Option<SocketId> {
        self.all.contains(index).then_some(SocketId(index))
    }

    /// No socket has this index or a higher one.
    pub(crate) fn capacity(&self) -> usize {
        self.all.capacity()
    }

    /// `name_of` gives a control block's four-tuple and path.
    ///
    /// The names come from private state while there is any, since a client can write the shared ones.
    pub(crate) fn describe(
        &self,
        id: SocketId,
        name_of: impl Fn(TcbId) -> Option<(FourTuple, &'static str)>,
    ) -> Option<ConnectionEntry> {
        let socket = &self[id];
        let addresses = |tuple: FourTuple| (tuple.local.into(), tuple.remote.into());
        let of_tcb = |tcb| name_of(tcb).map(|(tuple, path)| (addresses(tuple), path));
        let ((local, remote), path) = match socket.peer {
            Peer::Opening(tcb) => of_tcb(tcb)?,
            Peer::Flow(key) => of_tcb(key)?,
            Peer::None => (socket.end.endpoint().addresses(), "none"),
        };
        Some(ConnectionEntry {
            user: socket.account().user,
            holder: socket.holders.iter().next(),
            local,
            remote,
            path,
            info: socket.info_without_flow(),
            unread: socket.end.incoming().readable(),
            unacknowledged: socket.end.unacknowledged(),
        })
    }

    /// Whether any connection is open. `is_dialled` is false for a handshake that has only been prepared.
    pub(crate) fn has_open(&self, is_dialled: impl Fn(TcbId) -> bool) -> bool {
        self.all.iter().any(|(_, socket)| match socket.peer {
            Peer::Opening(tcb) => is_dialled(tcb),
            Peer::Flow(_) => true,
            Peer::None => false,
        })
    }
}
