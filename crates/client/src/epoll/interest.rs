//! One set's items, and which of them may be ready.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;
use smallvec::SmallVec;
use tasio_queues::{Change, Handle};

use super::item::{Item, Member, Role};
use super::kernel_share::KernelShare;
use super::poll_backoff::PollBackoff;
use crate::{Errno, PREFETCH_BATCH, ReadyList, Session, UNWATCHED_TICK, Waiter, prefetch};

/// The doorbell's data in the kernel's set. It is no pointer, descriptor or small count.
pub const DOORBELL: u64 = 0xd00b_e117_7a51_0bad;

/// How often a set checks that its service is the same.
const UPKEEP: Duration = Duration::from_millis(100);

/// One set's items. Its methods take the kernel's set as `epoll_fd`, and name an item by a key.
pub struct Interest<M> {
    items: Slab<Item<M>>,
    /// Items by the address of their member. There are several if duplicates of a descriptor were added.
    by_member: HashMap<usize, SmallVec<[usize; 1]>>,
    /// The items for each socket that marks our waiter.
    watched: HashMap<Handle, SmallVec<[usize; 1]>>,
    /// Those for sockets that could not be watched, and when they were last checked.
    unwatched: Vec<usize>,
    unwatched_at: Option<Instant>,
    listeners: Vec<usize>,
    nested: Vec<usize>,
    /// The exclusive items. A wake-up meant for one of several sets may go to a process that is stopped.
    exclusive: HashSet<usize>,
    ready: ReadyList,
    backoff: PollBackoff,
    waiter: Option<Arc<Waiter>>,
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
            watched: HashMap::default(),
            unwatched: Vec::new(),
            unwatched_at: None,
            listeners: Vec::new(),
            nested: Vec::new(),
            exclusive: HashSet::default(),
            ready: ReadyList::default(),
            backoff: PollBackoff::default(),
            waiter: None,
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
        let keys = self.by_member.get(&member.addr())?;
        keys.iter().map(|&key| (key, &self.items[key])).find(|(_, item)| item.fd == fd)
    }

    /// Makes an item that is not yet registered.
    pub fn insert(&mut self, fd: RawFd, member: &Arc<M>) -> usize {
        let key = self.items.insert(Item::new(fd, member.clone()));
        self.by_member.entry(Arc::as_ptr(member).addr()).or_default().push(key);
        match member.role() {
            Role::Listening => self.listeners.push(key),
            Role::Nested => self.nested.push(key),
            Role::Unconnected | Role::Connection(_) => {}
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
        let mut child = Self { is_exposed: self.is_exposed, is_stale: true, ..Self::default() };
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
        self.waiter.is_none() && !self.may_have_events() && !self.has_unwatched()
    }

    /// Checks an item whose socket may have changed without marking the waiter.
    fn recheck(&mut self, key: usize) {
        let item = &mut self.items[key];
        if item.note(Change::all()) && item.has_events() {
            self.ready.push(key);
        }
    }

    /// Has the item's socket mark our waiter.
    #[cold]
    fn subscribe(&mut self, key: usize, epoll_fd: BorrowedFd<'_>) {
        let item = &mut self.items[key];
        if matches!(item.member.role(), Role::Listening) {
            item.listener = item.member.start_accepting(item.fd);
            item.last_edge = None;
        }
        let item = &self.items[key];
        let Some(socket) = item.socket().filter(|socket| socket.session().is_alive()) else { return };
        let session = socket.session();
        match &self.waiter {
            None => self.waiter = new_waiter(session, epoll_fd),
            // The service has been replaced since the waiter was made.
            Some(waiter) if !Arc::ptr_eq(waiter.session(), session) => return self.resubscribe(epoll_fd),
            Some(_) => {}
        }
        let handle = socket.handle();
        if self.watched.contains_key(&handle)
            || self.waiter.as_ref().is_some_and(|waiter| waiter.watch(socket, item.is_exclusive()))
        {
            self.watched.entry(handle).or_default().push(key);
            self.items[key].watched_as = Some(handle);
            self.unwatched.retain(|&other| other != key);
            self.exclusive.extend(self.items[key].is_exclusive().then_some(key));
        } else if !self.unwatched.contains(&key) {
            self.unwatched.push(key);
        }
    }

    fn unsubscribe(&mut self, key: usize) {
        let Some(handle) = self.items[key].watched_as.take() else { return };
        self.exclusive.remove(&key);
        self.watched.entry(handle).and_modify(|keys| keys.retain(|other| *other != key));
        if self.watched.get(&handle).is_some_and(SmallVec::is_empty) {
            self.watched.remove(&handle);
            if let Some((waiter, socket)) = self.waiter.as_ref().zip(self.items[key].socket()) {
                waiter.unwatch(socket);
            }
        }
    }

    /// Starts again with whatever service there is now. Connections of the old one report their loss.
    #[cold]
    fn resubscribe(&mut self, epoll_fd: BorrowedFd<'_>) {
        let keys = self.keys();
        keys.iter().for_each(|&key| self.unsubscribe(key));
        if let Some(waiter) = self.waiter.take_if(|waiter| !waiter.session().is_alive()) {
            // Those asleep on the old doorbell come round to the new one.
            waiter.wake();
        }
        self.is_stale = false;
        self.is_ringing = false;
        self.unwatched.clear();
        for key in keys {
            if self.items[key].is_registered && self.items[key].watched_as.is_none() {
                self.subscribe(key, epoll_fd);
            }
            self.recheck(key);
        }
    }

    /// Notices a service that has gone or come, and queues the items that cannot mark the waiter.
    #[inline]
    pub fn upkeep(&mut self, epoll_fd: BorrowedFd<'_>, now: Instant) {
        if self.checked_at.is_none_or(|then| now - then >= UPKEEP) {
            self.checked_at = Some(now);
            self.check_service(epoll_fd);
        }
        if self.is_stale || self.waiter.as_ref().is_some_and(|waiter| !waiter.session().is_alive()) {
            self.resubscribe(epoll_fd);
        }
        if self.has_unwatched() && self.unwatched_at.is_none_or(|then| now - then >= UNWATCHED_TICK) {
            self.unwatched_at = Some(now);
            self.unwatched.clone().into_iter().for_each(|key| self.recheck(key));
        }
    }

    #[cold]
    fn check_service(&mut self, epoll_fd: BorrowedFd<'_>) {
        if let Some(waiter) = &self.waiter {
            waiter.session().check_alive();
        }
        Vec::from_iter(self.exclusive.iter().copied()).into_iter().for_each(|key| self.recheck(key));
        let lacking = self.listeners.iter().filter(|&&key| self.items[key].listener.is_none());
        for key in Vec::from_iter(lacking.chain(self.unwatched.first()).copied()) {
            if let Some(socket) = self.items[key].socket() {
                socket.session().check_alive();
            }
            if self.items[key].is_registered && self.items[key].watched_as.is_none() {
                self.subscribe(key, epoll_fd);
                self.recheck(key);
            }
        }
    }

    /// The sets that are in this one. Only the kernel can tell whether they are ready.
    #[inline]
    pub fn nested(&self) -> impl Iterator<Item = &M> {
        let items = self.nested.iter().map(|&key| &self.items[key]);
        items.filter(|item| item.is_registered).map(|item| &*item.member)
    }

    /// Notes that the set's own descriptor is polled, and so must be readable exactly when the set has an event.
    pub fn expose(&mut self) {
        self.is_exposed = true;
    }

    /// Notes a thread that is about to spin or sleep. Gives the waiter, and how long to spin before polling it.
    pub fn begin_wait(&mut self) -> (Option<Arc<Waiter>>, Duration) {
        self.waiting += 1;
        (self.waiter.clone(), self.backoff.pause())
    }

    /// Undoes [`Self::begin_wait`].
    pub fn end_wait(&mut self) {
        self.waiting -= 1;
    }

    /// Follows a poll of the kernel's set, which gave these `events`, and the doorbell too if it `rang`.
    pub fn note_kernel_events(&mut self, events: &[libc::epoll_event], rang: bool, now: Instant) {
        if rang && let Some(waiter) = &self.waiter {
            waiter.silence();
        }
        self.is_ringing &= !rang;
        self.kernel.note_poll(now, events.len());
        for &key in &self.listeners {
            let item = &mut self.items[key];
            if item.is_one_shot() && events.iter().any(|event| event.u64 == item.data) {
                item.is_armed = false;
            }
        }
    }

    /// Queues the items whose sockets have marked the waiter.
    #[inline]
    pub fn take_marks(&mut self) {
        if self.waiter.as_ref().is_some_and(|waiter| waiter.has_marks()) {
            self.drain_waiter();
        }
    }

    fn drain_waiter(&mut self) {
        let Self { waiter: Some(waiter), watched, items, ready, .. } = self else { return };
        let mut deleted = SmallVec::<[usize; 4]>::new();
        waiter.drain(|handle, change| {
            for &key in watched.get(&handle).into_iter().flatten() {
                let item = &mut items[key];
                if !item.is_registered {
                    deleted.push(key);
                } else if item.note(change) {
                    ready.push(key);
                }
            }
        });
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
                prefetch(keys.filter_map(|key| self.items[key].connection()));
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

    /// For those who sleep on the kernel's set: makes the doorbell readable if an item is ready, and
    /// has the next mark ring it.
    #[inline]
    pub fn settle(&mut self) {
        if self.waiting != 0 || self.is_exposed {
            self.settle_doorbell();
        }
    }

    #[cold]
    fn settle_doorbell(&mut self) {
        let Some(waiter) = self.waiter.clone() else { return };
        if self.is_exposed && !self.has_ready_item() {
            waiter.silence();
            self.is_ringing = false;
        }
        self.take_marks();
        while !waiter.announce_sleep() {
            self.take_marks();
        }
        if self.has_ready_item() {
            if self.waiting != 0 {
                waiter.wake();
            }
            if self.is_exposed && !std::mem::replace(&mut self.is_ringing, true) {
                waiter.ring();
            }
        }
    }

    fn has_ready_item(&mut self) -> bool {
        while let Some(key) = self.ready.front() {
            if self.items[key].has_events() {
                return true;
            }
            self.ready.pop();
        }
        false
    }
}

fn new_waiter(session: &Arc<Session>, epoll_fd: BorrowedFd<'_>) -> Option<Arc<Waiter>> {
    let waiter = session.waiter()?;
    let added = epoll::add(epoll_fd, waiter.doorbell(), EventData::new_u64(DOORBELL), EventFlags::IN);
    matches!(added, Ok(()) | Err(Errno::EXIST)).then(|| Arc::new(waiter))
}
