//! How a core tells clients that their sockets have changed.

use tasio_queues::{Change, ClientId, Watch};

/// The outcome of marking a ready set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marked {
    /// The waiter is unknown or another client's, so nothing was marked.
    Refused,
    /// The waiter's thread is running, and will see the mark.
    Awake,
    /// The waiter's thread was asleep, and will be woken.
    Asleep,
}

/// The clients' ready sets and doorbells.
pub trait Notifier {
    /// Marks the ready set of a watch's waiter, if that belongs to `owner`.
    fn mark(&mut self, owner: ClientId, watch: Watch, change: Change) -> Marked;
}

impl<N: Notifier> Notifier for &mut N {
    fn mark(&mut self, owner: ClientId, watch: Watch, change: Change) -> Marked {
        N::mark(self, owner, watch, change)
    }
}
