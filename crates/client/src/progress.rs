//! What has happened to a connection so far, for telling whether anything has since.

use std::sync::atomic::Ordering::Relaxed;

use tasio_queues::{Cursor, SocketOption, State};

use crate::Connection;

/// A connection at one moment. A field that differs between two moments shows an event between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Progress {
    /// The end of the bytes that have arrived.
    pub(crate) received: Cursor,
    /// The end of those that have been written.
    pub(crate) sent: Cursor,
    /// How many writes have found no room, wrapping.
    pub(crate) refused_writes: u32,
    /// How far it is from opening to closing.
    pub(crate) phase: Phase,
}

/// What stands in for TCP's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Phase {
    state: State,
    has_received_end: bool,
    has_sent_end: bool,
    is_lost: bool,
    /// `SO_RCVLOWAT`. Setting it is an event on Linux, if that many bytes are waiting.
    low_water: Option<u64>,
}

impl Connection {
    /// The connection as it is now.
    #[inline]
    pub(crate) fn progress(&self) -> Progress {
        let incoming = self.end.incoming();
        let outgoing = self.end.outgoing();
        let phase = Phase {
            state: self.endpoint().state() & (State::CONNECTING | State::ABORTED | State::READ_SHUT),
            has_received_end: incoming.is_finished(),
            has_sent_end: outgoing.is_finished(),
            is_lost: self.is_lost(),
            low_water: self.endpoint().options.get(SocketOption::ReceiveLowWater),
        };
        Progress {
            received: incoming.written(),
            sent: outgoing.staged(),
            refused_writes: self.refused_writes.load(Relaxed),
            phase,
        }
    }
}
