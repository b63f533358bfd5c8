//! A set's waiters. It has one for each service and each audience that its sockets come from, and mostly just one.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use smallvec::SmallVec;
use tasio_queues::Handle;

use crate::{Errno, Session, Waiter, Watchable};

/// The doorbells' data in the kernel's set. It is no pointer, descriptor or small count.
pub const DOORBELL: u64 = 0xd00b_e117_7a51_0bad;

/// A waiter, with the keys of the items that each of its handles stands for.
pub(super) struct Channel {
    pub(super) waiter: Arc<Waiter>,
    watched: Vec<SmallVec<[usize; 1]>>,
    sockets: usize,
    /// Whether the set has acted on the end of its service.
    pub(super) is_orphan: bool,
    /// Whether the doorbell is edge-triggered in the kernel's set, which saves draining it after each wake-up.
    pub(super) is_edge_triggered: bool,
}

impl Channel {
    pub(super) fn new(socket: Watchable<'_>, epoll_fd: BorrowedFd<'_>, is_forked: bool) -> Option<Self> {
        let waiter = socket.session().waiter(socket.audience())?;
        let wants_edges = !is_forked && !socket.session().is_sandboxed();
        let flags = if wants_edges { EventFlags::IN | EventFlags::ET } else { EventFlags::IN };
        let added = epoll::add(epoll_fd, waiter.doorbell(), EventData::new_u64(DOORBELL), flags);
        matches!(added, Ok(()) | Err(Errno::EXIST)).then(|| Self {
            waiter: Arc::new(waiter),
            watched: Vec::new(),
            sockets: 0,
            is_orphan: false,
            is_edge_triggered: wants_edges && added.is_ok(),
        })
    }

    /// Makes the doorbell level-triggered, since another process that waits on the set would take its edges.
    pub(super) fn share(&mut self, epoll_fd: BorrowedFd<'_>) {
        if self.is_edge_triggered && !self.waiter.session().is_sandboxed() {
            let data = EventData::new_u64(DOORBELL);
            self.is_edge_triggered =
                epoll::modify(epoll_fd, self.waiter.doorbell(), data, EventFlags::IN).is_err();
        }
    }

    #[inline]
    pub(super) fn keys(&self, handle: Handle) -> &[usize] {
        self.watched.get(handle.0 as usize).map_or(&[], |keys| keys)
    }

    pub(super) fn is_unused(&self) -> bool {
        self.sockets == 0
    }

    /// Has a socket mark the waiter for this item, unless it has too many watches.
    pub(super) fn add(&mut self, socket: Watchable<'_>, key: usize, is_exclusive: bool) -> bool {
        let index = socket.handle().0 as usize;
        if self.keys(socket.handle()).is_empty() {
            if !self.waiter.watch(socket, is_exclusive) {
                return false;
            }
            self.watched.resize_with(self.watched.len().max(index + 1), SmallVec::new);
            self.sockets += 1;
        }
        self.watched[index].push(key);
        true
    }

    pub(super) fn remove(&mut self, handle: Handle, socket: Option<Watchable<'_>>, key: usize) {
        let keys = &mut self.watched[handle.0 as usize];
        keys.retain(|other| *other != key);
        if keys.is_empty() {
            self.sockets -= 1;
            if let Some(socket) = socket {
                self.waiter.unwatch(socket);
            }
        }
    }
}

/// The waiters that a set had when a thread began to wait for it.
#[derive(Default)]
pub struct Waiters(pub(super) SmallVec<[Arc<Waiter>; 1]>);

impl Waiters {
    /// The session to spin for, if there is any waiter.
    #[inline]
    pub fn session(&self) -> Option<&Arc<Session>> {
        self.0.last().map(|waiter| waiter.session())
    }

    /// Whether anything has been marked.
    #[inline]
    pub fn have_marks(&self) -> bool {
        self.0.iter().any(|waiter| waiter.has_marks())
    }

    /// Asks to be rung at the next mark. It is false if there is a mark already.
    #[must_use]
    pub fn announce_sleep(&self) -> bool {
        self.0.iter().all(|waiter| waiter.announce_sleep())
    }

    /// Asks not to be rung.
    pub fn cancel_sleep(&self) {
        self.0.iter().for_each(|waiter| waiter.cancel_sleep());
    }
}
