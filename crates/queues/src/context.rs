//! The memory that one client process shares with the service and nobody else.

use std::num::NonZeroU32;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};

use crate::sync::{join, split};
use crate::{CpuHandoff, Mailbox, Message, Queue, ReadySet, Shareable};

/// Names a client process. A service never uses one twice.
pub type ClientId = NonZeroU32;

/// A client's own name for a socket that it holds. A forked child starts with its parent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Handle(pub u32);

impl Handle {
    /// Handles are below this, as each has two tokens in a ready set.
    pub const LIMIT: u32 = ReadySet::CAPACITY / 2;
}

/// What a client tells the service without waiting for an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// The client has claimed a connection in an accept queue.
    Accepted {
        /// The handle that the client has chosen for the connection.
        handle: Handle,
        /// The listener.
        listener: Handle,
        /// Which offer it claimed.
        ticket: u32,
    },
    /// The client no longer holds this socket.
    Release(Handle),
    /// This socket's options or shutdown state have changed.
    OptionsChanged(Handle),
    /// `TCP_CORK` or `MSG_MORE` holds back data on this connection, so the service must start a timer to flush it.
    Corked(Handle),
    /// The client could not wake all the threads that wait on its own end of this connection, so the service must.
    WakeHolders(Handle),
    /// Starts the handshake of a connection that was prepared.
    Dial(Handle),
    /// A request waits on the control socket, which a busy service reads only now and then.
    RequestPending,
}

impl Message for Command {
    fn encode(&self) -> [u64; 2] {
        match *self {
            Self::Accepted { handle, listener, ticket } => [join(1, handle.0), join(listener.0, ticket)],
            Self::Release(handle) => [join(2, handle.0), 0],
            Self::OptionsChanged(handle) => [join(3, handle.0), 0],
            Self::Corked(handle) => [join(4, handle.0), 0],
            Self::RequestPending => [join(5, 0), 0],
            Self::WakeHolders(handle) => [join(6, handle.0), 0],
            Self::Dial(handle) => [join(7, handle.0), 0],
        }
    }

    fn decode([first, second]: [u64; 2]) -> Option<Self> {
        let ((kind, handle), (listener, ticket)) = (split(first), split(second));
        let handle = Handle(handle);
        Some(match kind {
            1 => Self::Accepted { handle, listener: Handle(listener), ticket },
            2 => Self::Release(handle),
            3 => Self::OptionsChanged(handle),
            4 => Self::Corked(handle),
            5 => Self::RequestPending,
            6 => Self::WakeHolders(handle),
            7 => Self::Dial(handle),
            _ => return None,
        })
    }
}

/// A client's queues to the service.
#[repr(C)]
pub struct Context {
    /// Commands, in order. The service is woken for them through the sleeper of `kicks`.
    pub commands: Queue<Command>,
    /// The connections whose other end should look at their streams, as [`Change`](crate::Change)
    /// tokens. For a spliced connection, a kick asks the service to pass the signal on.
    pub kicks: ReadySet,
    /// One request, which is handled after the commands. It uses the same sleeper.
    pub mailbox: Mailbox,
    /// Passes the CPU between the client and the service when they share one.
    pub handoff: CpuHandoff,
    /// How many connections the client has left to the kernel, for each of the [reasons](Self::FALLBACKS).
    pub fallbacks: [AtomicU64; Context::FALLBACKS.len()],
}

impl Context {
    /// The reasons for which a client uses the kernel without asking the service.
    pub const FALLBACKS: [&str; 7] = [
        "peer_on_kernel",
        "socket_option",
        "shared_socket",
        "other_namespace",
        "io_uring",
        "sandbox",
        "memory_limit",
    ];
}

// SAFETY: `repr(C)`, and atomics alone.
unsafe impl Shareable for Context {}
