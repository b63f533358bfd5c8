//! One set's items, and which of them may be ready.

mod doorbells;
mod subscriptions;

use std::cell::Cell;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use foldhash::{HashMap, HashSet};
use slab::Slab;
use smallvec::SmallVec;
use tasio_queues::Change;

pub use self::doorbells::Wakers;
use super::item::{Item, Member, Role};
use super::kernel_share::KernelShare;
use super::kernel_sockets::KernelSockets;
use super::poll_backoff::PollBackoff;
use super::waiters::Channel;
use crate::{PREFETCH_BATCH, ReadyList, prefetch};

/// One set's items. Its methods take the kernel's set as `epoll_fd`, and name an item by a key.
pub struct Interest<M> {
    items: Slab<Item<M>>,
    /// Items by the address of their member. There are several if duplicates of a descriptor were added.
    by_member: HashMap<usize, SmallVec<[usize; 1]>>,
    /// The key that was last found for each low byte of a descriptor. Some programs change an item four times a request.
    last_found: [Cell<usize>; 256],
    /// The items for sockets that could not be watched, and when they were last checked.
    unwatched: Vec<usize>,
    unwatched_at: Option<Instant>,
    listeners: Vec<usize>,
    nested: Vec<usize>,
    /// The exclusive items. A wake-up meant for one of several sets may go to a process that is stopped.
    exclusive: HashSet<usize>,
    ready: ReadyList,
    backoff: PollBackoff,
    channels: Slab<Channel>,
    kernel_sockets: KernelSockets,
    /// How many items are connections that the kernel carries.
    candidates: usize,
    /// Whether a `fork` has given the set to another process.
    is_forked: bool,
    /// Whether everything must be subscribed afresh.
    is_stale: bool,
    checked_at: Option<Instant>,
    /// How many threads spin or sleep on the set.
    waiting: u32,
    /// Whether the set's descriptor is itself polled.
    is_exposed: bool,
    /// Whether we have made the doorbell readable.
    is_ringing: bool,
    /// When and how far to poll the kernel's set.
    pub kernel: KernelShare,
}

impl<M> Default for Interest<M> {
    fn default() -> Self {
        Self {
            items: Slab::new(),
            by_member: HashMap::default(),
            last_found: [const { Cell::new(0) }; _],
            unwatched: Vec::new(),
            unwatched_at: None,
            listeners: Vec::new(),
            nested: Vec::new(),
            exclusive: HashSet::default(),
            ready: ReadyList::default(),
            backoff: PollBackoff::default(),
            channels: Slab::new(),
            kernel_sockets: KernelSockets::default(),
            candidates: 0,
            is_forked: false,
            is_stale: false,
            checked_at: None,
            waiting: 0,
            is_exposed: false,
            is_ringing: false,
            kernel: KernelShare::default(),
        }
    }
}

impl<M: Member> Interest<M> {
    /// The item for a descriptor that stands for the member at this address, with its key.
    #[inline]
    pub fn find(&self, fd: RawFd, member: *const M) -> Option<(usize, &Item<M>)> {
        // An item keeps its member alive, so no other can have that address.
        let is_it = |(_, item): &(usize, &Item<M>)| item.fd == fd && Arc::as_ptr(&item.member) == member;
        let hint = &self.last_found[usize::from(fd.to_le_bytes()[0])];
        self.items.get(hint.get()).map(|item| (hint.get(), item)).filter(is_it).or_else(|| {
            let keys = self.by_member.get(&member.addr())?;
            keys.iter().map(|&key| (key, &self.items[key])).find(is_it).inspect(|&(key, _)| hint.set(key))
        })
    }

    /// A member's items that are registered.
    pub fn items_of(&self, member: &M) -> impl Iterator<Item = &Item<M>> {
        let keys = self.by_member.get(&std::ptr::from_ref(member).addr()).into_iter().flatten();
        keys.map(|&key| &self.items[key]).filter(|item| item.is_registered)
    }

    /// Every item, registered or not.
    pub fn items(&self) -> impl Iterator<Item = &Item<M>> {
        self.items.iter().map(|(_, item)| item)
    }

    /// Whether a `fork` has given the set to another process.
    #[inline]
    pub fn is_forked(&self) -> bool {
        self.is_forked
    }

    /// Sets [`Self::is_forked`].
    pub fn note_fork(&mut self, epoll_fd: BorrowedFd<'_>) {
        self.is_forked = true;
        self.share_doorbells(epoll_fd);
        self.items.iter_mut().for_each(|(_, item)| item.is_forked = true);
    }

    /// A descriptor of the set's own that is in the kernel's half.
    pub fn own_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.kernel_sockets.descriptor()
    }

    /// Makes an item that is not yet registered.
    pub fn insert(&mut self, fd: RawFd, member: &Arc<M>) -> usize {
        let key = self.items.insert(Item::new(fd, member.clone()));
        self.items[key].is_forked = self.is_forked;
        self.by_member.entry(Arc::as_ptr(member).addr()).or_default().push(key);
        match member.role() {
            Role::Listening => self.listeners.push(key),
            Role::Nested => self.nested.push(key),
            Role::Candidate => self.candidates += 1,
            Role::Unconnected | Role::Connection(_) | Role::Splice(_) => {}
        }
        key
    }

    /// Adds or modifies an item. If it is ready, it comes after all that were before, as on Linux.
    #[inline]
    pub fn register(&mut self, key: usize, epoll_fd: BorrowedFd<'_>, events: u32, data: u64) {
        let item = &self.items[key];
        let is_ready = item.readiness(events) != 0;
        // Taking the marks costs a cache miss, so it is done only where they could change the item's place.
        let takes_marks = is_ready || item.watched_as.is_none() || item.has_received_unseen();
        if takes_marks {
            self.take_marks();
        }
        let item = &mut self.items[key];
        item.events = events;
        item.data = data;
        item.is_registered = true;
        item.is_armed = true;
        item.last_edge = None;
        if item.watched_as.is_none() {
            self.subscribe(key, epoll_fd);
        }
        // The marks that were taken may include one for a change since the first check.
        if is_ready || takes_marks && self.items[key].has_events() {
            self.ready.push(key);
        }
    }

    /// Registers what has taken the place of an old item's member, as that item was.
    pub fn replace(&mut self, old: &Item<M>, member: &Arc<M>, epoll_fd: BorrowedFd<'_>) {
        let key = self.insert(old.fd, member);
        self.register(key, epoll_fd, old.events, old.data);
        self.items[key].is_armed = old.is_armed;
    }

    /// This set, for a forked child. Its items are subscribed only if the child uses it, since the kernel's set is
    /// still the parent's too.
    pub fn inherit(&self, mut successor: impl FnMut(&M) -> Option<Arc<M>>) -> Self {
        let mut child =
            Self { is_exposed: self.is_exposed, is_stale: true, is_forked: true, ..Self::default() };
        for (_, old) in self.items.iter().filter(|(_, item)| item.is_registered) {
            if let Some(member) = successor(&old.member) {
                let key = child.insert(old.fd, &member);
                let item = &mut child.items[key];
                item.events = old.events;
                item.data = old.data;
                item.is_armed = old.is_armed;
                item.is_registered = true;
            }
        }
        child
    }

    /// Deletes an item.
    #[inline]
    pub fn deregister(&mut self, key: usize) {
        self.items[key].is_registered = false;
        self.ready.remove(key);
        // An exclusive watch that stayed would swallow wake-ups meant for others.
        if self.items[key].is_exclusive() {
            self.unsubscribe(key);
        }
        // A watch on a listener tells the service that somebody will accept, so it goes at once.
        if let Some(listener) = self.items[key].listener.clone() {
            self.unsubscribe(key);
            if listener.accept_queue().is_handed_on() && listener.accept_queue().watchers().is_empty() {
                listener.set_accepting(false);
            }
        }
    }

    /// Takes out a member's items. Dropping them may drop the member, so the caller first unlocks the set.
    pub fn remove_all(&mut self, member: &M) -> SmallVec<[Item<M>; 1]> {
        let keys = self.by_member.remove(&std::ptr::from_ref(member).addr()).unwrap_or_default();
        keys.iter().for_each(|&key| self.unsubscribe(key));
        match member.role() {
            Role::Candidate => self.candidates -= keys.len(),
            Role::Splice(splice) if keys.iter().any(|&key| self.items[key].follows_kernel) => {
                self.kernel_sockets.remove(splice)
            }
            _ => {}
        }
        for list in [&mut self.unwatched, &mut self.listeners, &mut self.nested] {
            list.retain(|key| !keys.contains(key));
        }
        keys.iter().for_each(|&key| self.ready.remove(key));
        keys.into_iter().map(|key| self.items.remove(key)).collect()
    }

    /// Takes out every item, likewise.
    pub fn clear(&mut self) -> Self {
        self.keys().into_iter().for_each(|key| self.unsubscribe(key));
        let waiting = self.waiting;
        std::mem::replace(self, Self { waiting, ..Self::default() })
    }

    fn keys(&self) -> Vec<usize> {
        self.items.iter().map(|(key, _)| key).collect()
    }

    /// Whether it has sockets that cannot wake it, and must be checked often.
    pub fn has_unwatched(&self) -> bool {
        !self.unwatched.is_empty()
    }

    /// Whether nothing but the kernel can make the set ready.
    pub fn is_kernel_only(&self) -> bool {
        self.channels.is_empty() && !self.may_have_events() && !self.has_unwatched()
    }

    /// Whether the order of events between the two halves is being kept. A doorbell then rings at the first mark, and
    /// its place among the kernel's events is that of the accelerated ones.
    #[inline]
    pub fn keeps_order(&self) -> bool {
        self.candidates + self.listeners.len() != 0 && !self.channels.is_empty() && self.kernel.is_light()
    }

    /// Checks an item whose socket may have changed without marking the waiter.
    fn recheck(&mut self, key: usize) {
        let item = &mut self.items[key];
        if item.note(Change::all()) && item.has_events() {
            self.ready.push(key);
        }
    }

    /// The sets that are in this one. Only the kernel can tell whether they are ready.
    #[inline]
    pub fn nested(&self) -> impl Iterator<Item = &M> {
        let items = self.nested.iter().map(|&key| &self.items[key]);
        items.filter(|item| item.is_registered).map(|item| &*item.member)
    }

    /// Queues the spliced items whose kernel sockets have had an event.
    fn take_socket_events(&mut self) {
        for member in self.kernel_sockets.take_events() {
            for key in self.by_member.get(&member).cloned().unwrap_or_default() {
                if let Role::Splice(splice) = self.items[key].member.role() {
                    splice.note_kernel_event();
                }
                self.recheck(key);
            }
        }
    }

    /// Queues the items whose sockets have marked a waiter.
    #[inline]
    pub fn take_marks(&mut self) {
        if self.channels.iter().any(|(_, channel)| channel.waiter.has_marks()) {
            self.drain_waiters();
        }
    }

    fn drain_waiters(&mut self) {
        let Self { channels, items, ready, .. } = self;
        let mut deleted = SmallVec::<[usize; 4]>::new();
        for (_, channel) in channels.iter() {
            channel.waiter.drain(|handle, change| {
                for &key in channel.keys(handle) {
                    let item = &mut items[key];
                    // A peer that wants its bytes resent marks both directions.
                    if change == Change::WRITABLE
                        && let Role::Splice(splice) = item.member.role()
                    {
                        splice.tend();
                    }
                    if !item.is_registered {
                        deleted.push(key);
                    } else if item.note(change) {
                        ready.push(key);
                    }
                }
            });
        }
        deleted.into_iter().for_each(|key| self.unsubscribe(key));
    }

    /// Whether any item is queued.
    pub fn may_have_events(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Gives `report` ready items, each at most once, while it says that it has room for more.
    #[inline]
    pub fn harvest(&mut self, mut report: impl FnMut(&Item<M>, u32) -> bool) {
        let count = self.ready.len();
        for index in 0..count {
            if index.is_multiple_of(PREFETCH_BATCH) {
                let keys = self.ready.iter().take(count - index);
                prefetch(keys.filter_map(|key| self.items[key].socket()));
            }
            let Some(key) = self.ready.pop() else { break };
            let item = &mut self.items[key];
            let events = item.take_events();
            if events != 0 {
                // A level-triggered item stays queued until it is found not ready, behind the others.
                if item.is_level_triggered() {
                    self.ready.push(key);
                }
                self.backoff.note(&mut item.last_report);
                if !report(item, events) {
                    break;
                }
            }
        }
    }

    /// Whether any item has an event to report.
    pub fn has_ready_item(&mut self) -> bool {
        while let Some(key) = self.ready.front() {
            if self.items[key].has_events() {
                return true;
            }
            self.ready.pop();
        }
        false
    }
}
