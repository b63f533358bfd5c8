//! What has happened to a connection so far, for telling whether anything has since.

use tasio_queues::{Cursor, State};

use crate::Connection;

/// A connection at one moment. A field that differs between two moments shows an event between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The end of the bytes that have arrived.
    pub received: Cursor,
    /// The end of those that have been written.
    pub sent: Cursor,
    /// How far it is from opening to closing.
    pub phase: Phase,
}

/// What stands in for TCP's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase {
    state: State,
    has_received_end: bool,
    has_sent_end: bool,
    is_lost: bool,
}

impl Connection {
    /// The connection as it is now.
    #[inline]
    pub fn progress(&self) -> Progress {
        let (incoming, outgoing) = (self.end.incoming(), self.end.outgoing());
        let phase = Phase {
            state: self.endpoint().state() & (State::CONNECTING | State::ABORTED | State::READ_SHUT),
            has_received_end: incoming.is_finished(),
            has_sent_end: outgoing.is_finished(),
            is_lost: self.is_lost(),
        };
        Progress { received: incoming.written(), sent: outgoing.staged(), phase }
    }
}
