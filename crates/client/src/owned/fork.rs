//! What a `fork` does to owned connections: parent and child both hold each of them, and either may use it.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use slab::Slab;

use super::OwnedConnection;
use crate::{Client, Fork, Splice, Ticket, lock};

/// A fork holds this for writing. It is taken before every other lock that it protects.
static FORKS: RwLock<()> = RwLock::new(());
/// The connections that are spliced, or may come to be.
static FOLLOWED: Mutex<Slab<Weak<OwnedConnection>>> = Mutex::new(Slab::new());

/// Makes any [`OwnedFork`] wait until the result is dropped, so that no child finds a lock held that was taken
/// meanwhile. A thread must not do this twice at once.
pub fn hold_off_forks() -> RwLockReadGuard<'static, ()> {
    FORKS.read().unwrap_or_else(PoisonError::into_inner)
}

/// Like [`hold_off_forks`], unless a fork is under way or waiting.
pub(super) fn try_hold_off() -> Option<RwLockReadGuard<'static, ()>> {
    FORKS.try_read().ok()
}

/// Lists the connection that `make` makes from its key.
pub(super) fn list(make: impl FnOnce(usize) -> Arc<OwnedConnection>) -> Arc<OwnedConnection> {
    let mut followed = lock(&FOLLOWED);
    let connection = make(followed.vacant_key());
    followed.insert(Arc::downgrade(&connection));
    connection
}

pub(super) fn unlist(key: usize) {
    lock(&FOLLOWED).remove(key);
}

/// A `fork` that is under way, in a process with owned connections. The parent drops it afterwards.
pub struct OwnedFork {
    client: &'static Client,
    fork: Fork<'static>,
    locks: (MutexGuard<'static, Slab<Weak<OwnedConnection>>>, RwLockWriteGuard<'static, ()>),
    /// They are dropped after the locks, since one may by now have no other owner.
    connections: Vec<Arc<OwnedConnection>>,
}

impl OwnedFork {
    /// Notes on each socket that a child is about to hold it too.
    pub fn begin(client: &'static Client) -> Self {
        let no_switch = FORKS.write().unwrap_or_else(PoisonError::into_inner);
        let followed = lock(&FOLLOWED);
        let connections = Vec::from_iter(followed.iter().filter_map(|(_, connection)| connection.upgrade()));
        let ticket = Ticket::unique();
        for connection in &connections {
            if let Some(followed) = &connection.followed {
                followed.candidate.share(connection.socket.as_fd(), ticket);
            }
        }
        Self { client, fork: client.begin_fork(), locks: (followed, no_switch), connections }
    }

    /// Ends the fork in the child.
    ///
    /// # Safety
    /// The process has no other thread, and this one is in no call on an owned connection.
    pub unsafe fn finish_in_child(self) {
        let Self { client, fork, locks, connections } = self;
        client.counts.reset();
        fork.finish_in_child();
        for connection in &connections {
            // SAFETY: nothing else refers to the lock, by the caller's promise.
            let calls = unsafe { &mut *connection.splice.get() };
            let parents = calls.get_mut().unwrap_or_else(PoisonError::into_inner).take();
            // SAFETY: a splice is only ever lent from that lock, so the parent's is not used again.
            *calls = RwLock::new(parents.map(|splice| unsafe { Splice::inherit(&splice) }));
        }
        drop(locks);
    }
}
