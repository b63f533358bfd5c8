//! The commands that a client sends to the service, and the bounded queue that carries them.

use serde::{Deserialize, Serialize};

use crate::sync::{AtomicU32, AtomicU64, Line, Ordering, join, load_words, split, store_words};
use crate::{Corrupt, ReadySet, Shareable};

const CAPACITY: u32 = if cfg!(loom) { 2 } else { 1024 };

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

impl Command {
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

/// The shared part of a queue. Each side keeps its own index privately, in a [`Producer`] or a [`Consumer`], and only
/// publishes a copy here.
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct CommandQueue {
    pushed: Line<AtomicU32>,
    popped: Line<AtomicU32>,
    entries: [[AtomicU64; 2]; CAPACITY as usize],
}

// SAFETY: `repr(C)`, and atomics alone.
unsafe impl Shareable for CommandQueue {}

/// The writing side's private state.
#[derive(Debug, Default)]
pub struct Producer {
    pushed: u32,
    cached_popped: u32,
}

impl Producer {
    /// Adds a command, unless the queue is full.
    #[inline]
    #[must_use]
    pub fn push(&mut self, queue: &CommandQueue, command: &Command) -> bool {
        if self.pushed.wrapping_sub(self.cached_popped) >= CAPACITY {
            self.cached_popped = queue.popped.load(Ordering::Acquire);
            if self.pushed.wrapping_sub(self.cached_popped) >= CAPACITY {
                return false;
            }
        }
        store_words(&queue.entries[(self.pushed % CAPACITY) as usize], command.encode());
        self.pushed = self.pushed.wrapping_add(1);
        queue.pushed.store(self.pushed, Ordering::Release);
        true
    }
}

/// The reading side's private state.
#[derive(Debug, Default)]
pub struct Consumer {
    popped: u32,
}

impl Consumer {
    /// How many commands wait. Popping no more than this bounds a pass over the queue.
    #[inline]
    pub fn waiting(&self, queue: &CommandQueue) -> Result<u32, Corrupt> {
        let waiting = queue.pushed.load(Ordering::Acquire).wrapping_sub(self.popped);
        if waiting <= CAPACITY { Ok(waiting) } else { Err(Corrupt("a queue's index")) }
    }

    /// Takes the oldest command.
    #[inline]
    pub fn pop(&mut self, queue: &CommandQueue) -> Result<Option<Command>, Corrupt> {
        if self.waiting(queue)? == 0 {
            return Ok(None);
        }
        let words = load_words(&queue.entries[(self.popped % CAPACITY) as usize]);
        self.popped = self.popped.wrapping_add(1);
        queue.popped.store(self.popped, Ordering::Release);
        Command::decode(words).map(Some).ok_or(Corrupt("a message"))
    }
}
