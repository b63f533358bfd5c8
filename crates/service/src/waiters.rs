//! The ready sets and doorbells that the service has handed out.

use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, PoisonError, RwLock};

use foldhash::HashMap;
use tasio_control::doorbell;
use tasio_dataplane::{Marked, Notifier};
use tasio_queues::control::Audience;
use tasio_queues::{Change, ClientId, ReadySet, Shared, WaiterId, Watch};

/// Sleeping to lend the CPU, and being woken, cost about as much as a program spends on this many sockets.
const MIN_MARKS_TO_LEND: u32 = 8;

struct Waiter {
    owner: ClientId,
    audience: Audience,
    set: Shared<ReadySet>,
    memory: OwnedFd,
    ringer: OwnedFd,
}

type Table = HashMap<WaiterId, Arc<Waiter>>;

/// One thread's view of them. Only the first thread makes and removes any.
#[derive(Default)]
pub(crate) struct Waiters {
    /// For the first thread, all. Another has those that it has lately needed.
    known: Table,
    /// Where the others look them up. They never wait for this lock: the first thread can mark instead.
    directory: Arc<RwLock<Table>>,
    made: u32,
    /// Rung once a burst is done, since a thread that wakes on this CPU takes it over.
    to_ring: Vec<WaiterId>,
    /// Whether a client has been given something to do since this flag was last cleared.
    pub(crate) has_notified: bool,
    /// How many sockets have been marked since this thread last gave up its CPU.
    pub(crate) unserved: u32,
}

impl Waiters {
    /// Makes a waiter, and gives its bell, which only the client keeps.
    pub(crate) fn create(&mut self, owner: ClientId, audience: Audience) -> io::Result<(WaiterId, OwnedFd)> {
        let id = self.made.checked_add(1).and_then(NonZeroU32::new).ok_or(io::ErrorKind::QuotaExceeded)?;
        let (set, memory) = Shared::create("tasio-ready")?;
        let (bell, ringer) = doorbell::pair()?;
        self.made = id.get();
        let waiter = Arc::new(Waiter { owner, audience, set, memory, ringer });
        self.directory.write().unwrap_or_else(PoisonError::into_inner).insert(WaiterId(id), waiter.clone());
        self.known.insert(WaiterId(id), waiter);
        self.to_ring.reserve(self.known.len());
        Ok((WaiterId(id), bell))
    }

    pub(crate) fn remove(&mut self, id: WaiterId) {
        if let Some(waiter) = self.known.remove(&id) {
            self.directory.write().unwrap_or_else(PoisonError::into_inner).remove(&id);
            waiter.set.retire();
        }
    }

    /// Whether the clients have been given enough to be worth lending the CPU for.
    pub(crate) fn is_worth_lending(&self) -> bool {
        self.unserved >= MIN_MARKS_TO_LEND
    }

    /// A view for another thread.
    pub(crate) fn share(&self) -> Self {
        Self { directory: self.directory.clone(), ..Self::default() }
    }

    /// Lets such a view go of what it has looked up, which may have been removed since.
    pub(crate) fn forget(&mut self) {
        self.ring();
        self.known.clear();
    }

    #[cold]
    fn look_up(&mut self, id: WaiterId) -> Option<&Arc<Waiter>> {
        let waiter = self.directory.try_read().ok()?.get(&id)?.clone();
        Some(self.known.entry(id).or_insert(waiter))
    }

    /// A waiter's ready set and ringer.
    pub(crate) fn descriptors(&self, id: WaiterId) -> Option<[BorrowedFd<'_>; 2]> {
        self.known.get(&id).map(|waiter| [waiter.memory.as_fd(), waiter.ringer.as_fd()])
    }

    pub(crate) fn audience(&self, id: WaiterId) -> Option<Audience> {
        self.known.get(&id).map(|waiter| waiter.audience)
    }

    #[inline]
    pub(crate) fn owner(&self, id: WaiterId) -> Option<ClientId> {
        self.known.get(&id).map(|waiter| waiter.owner)
    }

    #[inline]
    pub(crate) fn ring(&mut self) {
        for waiter in self.to_ring.drain(..).filter_map(|id| self.known.get(&id)) {
            doorbell::ring(waiter.ringer.as_fd());
        }
    }
}

impl Notifier for Waiters {
    #[inline]
    fn mark(&mut self, owner: ClientId, watch: Watch, change: Change) -> Marked {
        let waiter = match self.known.get(&watch.waiter) {
            None => self.look_up(watch.waiter),
            known => known,
        };
        let Some(waiter) = waiter.filter(|waiter| waiter.owner == owner) else { return Marked::Refused };
        change.tokens(watch.handle).for_each(|token| waiter.set.mark(token));
        let asleep = waiter.set.sleeper.claim_after_mark();
        self.has_notified = true;
        self.unserved = self.unserved.saturating_add(1);
        if !asleep {
            return Marked::Awake;
        }
        self.to_ring.push(watch.waiter);
        Marked::Asleep
    }
}
