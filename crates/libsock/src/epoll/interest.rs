//! One set's items, and which of them may be ready.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use libc::EPOLLIN;
use slab::Slab;
use smallvec::SmallVec;
use tasio_client::{Errno, Session, WARM_BATCH, Waiter, warm};
use tasio_queues::{Change, Handle};

use super::crowd::Crowd;
use super::item::Item;
use super::ready_list::ReadyList;
use crate::kernel;
use crate::object::{Kind, Object};
use crate::wait::UNWATCHED_TICK;

/// The doorbell's data in the kernel's set. It is no pointer, descriptor or small count.
pub(super) const BELL: u64 = 0xd00b_e117_7a51_0bad;

/// How often a set checks that its service is the same.
const UPKEEP: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Interest {
    pub(super) items: Slab<Item>,
    /// Items by what they are for. There are several if duplicates of a descriptor were added.
    by_object: HashMap<usize, SmallVec<[usize; 1]>>,
    /// The items for each socket that marks our waiter.
    watched: HashMap<Handle, SmallVec<[usize; 1]>>,
    /// Those for sockets that could not be watched, and when they were last looked at.
    unwatched: Vec<usize>,
    unwatched_at: Option<Instant>,
    pub(super) listeners: Vec<usize>,
    pub(super) nested: Vec<usize>,
    /// The exclusive items. A wake-up meant for one of several sets may go to a process that is stopped.
    exclusive: HashSet<usize>,
    ready: ReadyList,
    pub(super) crowd: Crowd,
    pub(super) waiter: Option<Arc<Waiter>>,
    /// Whether everything must be subscribed afresh.
    pub(super) stale: bool,
    kept_up_at: Option<Instant>,

    /// How many threads spin or sleep on the set.
    pub(super) waiting: u32,
    /// Whether the set's descriptor is itself polled.
    pub(super) exposed: bool,
    /// Whether we have made the bell readable.
    pub(super) ringing: bool,
    /// When the kernel's set was last polled, if it was quiet then.
    pub(super) kernel_quiet_at: Option<Instant>,
    /// `Thread::stirs` at the last wait. A thread always sees what it has caused itself.
    pub(super) stirs_seen: u32,
    pub(super) kernel_went_first: bool,
}

fn identity(object: &Object) -> usize {
    std::ptr::from_ref(object).addr()
}

impl Interest {
    #[inline]
    pub(super) fn find(&self, fd: c_int) -> Option<usize> {
        // An item keeps its object alive, so no other can have that address.
        self.by_object.get(&crate::table::identity(fd))?.iter().copied().find(|&key| self.items[key].fd == fd)
    }

    /// Makes an item that is not yet registered.
    pub(super) fn insert(&mut self, set: &Arc<Object>, fd: c_int, object: &Arc<Object>) -> usize {
        object.join(set);
        let key = self.items.insert(Item::new(fd, object.clone()));
        self.by_object.entry(identity(object)).or_default().push(key);
        match object.kind {
            Kind::Listening(_) => self.listeners.push(key),
            Kind::Epoll(_) => self.nested.push(key),
            Kind::Fresh(_) | Kind::Stream(_) => {}
        }
        key
    }

    /// Adds or modifies an item. If it is ready, it comes after all that were before, as on Linux.
    #[inline]
    pub(super) fn register(&mut self, key: usize, epoll_fd: c_int, events: u32, data: u64) {
        self.take_marks();
        let item = &mut self.items[key];
        (item.events, item.data, item.registered, item.armed) = (events, data, true, true);
        item.last_edge = None;
        if item.watched_as.is_none() {
            self.subscribe(key, epoll_fd);
        }
        if self.items[key].has_events() {
            self.ready.push(key);
        }
    }

    #[inline]
    pub(super) fn deregister(&mut self, key: usize) {
        self.items[key].registered = false;
        self.ready.remove(key);
        // An exclusive watch that stayed would swallow wake-ups meant for others.
        if self.items[key].is_exclusive() {
            self.unsubscribe(key);
        }
        // A watch on a listener tells the service that somebody will accept, so it goes at once.
        if let Some(listener) = self.items[key].listener.clone() {
            self.unsubscribe(key);
            if listener.accept_queue().is_handed_on() && listener.accept_queue().watchers().is_empty() {
                listener.attend(false);
            }
        }
    }

    pub(super) fn remove_all(&mut self, object: &Object) -> SmallVec<[Item; 1]> {
        let keys = self.by_object.remove(&identity(object)).unwrap_or_default();
        keys.iter().for_each(|&key| self.unsubscribe(key));
        for list in [&mut self.unwatched, &mut self.listeners, &mut self.nested] {
            list.retain(|key| !keys.contains(key));
        }
        keys.iter().for_each(|&key| self.ready.remove(key));
        keys.into_iter().map(|key| self.items.remove(key)).collect()
    }

    pub(super) fn clear(&mut self) -> Self {
        self.keys().into_iter().for_each(|key| self.unsubscribe(key));
        let waiting = self.waiting;
        std::mem::replace(self, Self { waiting, ..Self::default() })
    }

    fn keys(&self) -> Vec<usize> {
        self.items.iter().map(|(key, _)| key).collect()
    }

    pub(super) fn has_unwatched(&self) -> bool {
        !self.unwatched.is_empty()
    }

    /// Whether nothing but the kernel can make the set ready.
    pub(super) fn is_kernel_only(&self) -> bool {
        self.waiter.is_none() && !self.may_have_events() && !self.has_unwatched()
    }

    /// Looks at an item whose socket may have changed without marking the waiter.
    fn recheck(&mut self, key: usize) {
        let item = &mut self.items[key];
        if item.note(Change::all()) && item.has_events() {
            self.ready.push(key);
        }
    }

    /// Has the item's socket mark our waiter.
    #[cold]
    fn subscribe(&mut self, key: usize, epoll_fd: c_int) {
        let item = &mut self.items[key];
        if let Kind::Listening(listening) = &item.object.kind {
            item.listener =
                crate::table::numbers_of(&item.object, item.fd).next().and_then(|fd| listening.attend(fd));
            item.last_edge = None;
        }
        let Some((session, ..)) = self.items[key].watchable().filter(|(session, ..)| session.is_alive())
        else {
            return;
        };
        match &self.waiter {
            None => self.waiter = new_waiter(session, epoll_fd),
            // The service has been replaced since the waiter was made.
            Some(waiter) if !Arc::ptr_eq(waiter.session(), session) => return self.resubscribe(epoll_fd),
            Some(_) => {}
        }
        let Some((_, watchers, handle)) = self.items[key].watchable() else { return };
        if self.watched.contains_key(&handle)
            || self
                .waiter
                .as_ref()
                .is_some_and(|waiter| waiter.watch(watchers, handle, self.items[key].is_exclusive()))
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
            if let Some((waiter, (_, watchers, _))) = self.waiter.as_ref().zip(self.items[key].watchable()) {
                waiter.unwatch(watchers, handle);
            }
        }
    }

    /// Starts again with whatever service there is now. Connections of the old one report their loss.
    #[cold]
    fn resubscribe(&mut self, epoll_fd: c_int) {
        let keys = self.keys();
        keys.iter().for_each(|&key| self.unsubscribe(key));
        if let Some(waiter) = self.waiter.take_if(|waiter| !waiter.session().is_alive()) {
            // Those asleep on the old bell come round to the new one.
            waiter.rouse();
        }
        (self.stale, self.ringing) = (false, false);
        self.unwatched.clear();
        for key in keys {
            if self.items[key].registered && self.items[key].watched_as.is_none() {
                self.subscribe(key, epoll_fd);
            }
            self.recheck(key);
        }
    }

    /// Notices a service that has gone or come, and queues the items that cannot mark the waiter.
    #[inline]
    pub(super) fn upkeep(&mut self, epoll_fd: c_int, now: Instant) {
        if self.kept_up_at.is_none_or(|then| now - then >= UPKEEP) {
            self.kept_up_at = Some(now);
            self.review(epoll_fd);
        }
        if self.stale || self.waiter.as_ref().is_some_and(|waiter| !waiter.session().is_alive()) {
            self.resubscribe(epoll_fd);
        }
        if self.has_unwatched() && self.unwatched_at.is_none_or(|then| now - then >= UNWATCHED_TICK) {
            self.unwatched_at = Some(now);
            self.unwatched.clone().into_iter().for_each(|key| self.recheck(key));
        }
    }

    #[cold]
    fn review(&mut self, epoll_fd: c_int) {
        self.waiter.iter().for_each(|waiter| _ = waiter.session().check_alive());
        Vec::from_iter(self.exclusive.iter().copied()).into_iter().for_each(|key| self.recheck(key));
        let lacking = self.listeners.iter().filter(|&&key| self.items[key].listener.is_none());
        for key in Vec::from_iter(lacking.chain(self.unwatched.first()).copied()) {
            self.items[key].watchable().inspect(|(session, ..)| _ = session.check_alive());
            if self.items[key].registered && self.items[key].watched_as.is_none() {
                self.subscribe(key, epoll_fd);
                self.recheck(key);
            }
        }
    }

    /// Brings the nested sets' descriptors up to date.
    pub(super) fn expose_nested(&self) {
        for item in self.nested.iter().map(|&key| &self.items[key]).filter(|item| item.registered) {
            super::expose(&item.object, super::number_of(&item.object));
        }
    }

    /// Queues the items whose sockets have marked the waiter.
    #[inline]
    pub(super) fn take_marks(&mut self) {
        let Self { waiter: Some(waiter), watched, items, ready, .. } = self else { return };
        let mut deleted = SmallVec::<[usize; 4]>::new();
        waiter.drain(|handle, change| {
            for &key in watched.get(&handle).into_iter().flatten() {
                let item = &mut items[key];
                if !item.registered {
                    deleted.push(key);
                } else if item.note(change) {
                    ready.push(key);
                }
            }
        });
        deleted.into_iter().for_each(|key| self.unsubscribe(key));
    }

    pub(super) fn may_have_events(&self) -> bool {
        self.ready.len() != 0
    }

    /// Gives `report` ready items, each at most once, while it says that it has room for more.
    #[inline]
    pub(super) fn harvest(&mut self, mut report: impl FnMut(&Item, u32) -> bool) {
        let count = self.ready.len();
        for index in 0..count {
            if index.is_multiple_of(WARM_BATCH) {
                warm(self.ready.iter().take(count - index).filter_map(|key| self.items[key].connection()));
            }
            let Some(key) = self.ready.pop() else { break };
            let item = &mut self.items[key];
            let events = item.take_events();
            if events != 0 {
                // A level-triggered item stays queued until it is found not ready, behind the others.
                if item.is_level_triggered() {
                    self.ready.push(key);
                }
                self.crowd.note(&mut item.last_report);
                if !report(item, events) {
                    break;
                }
            }
        }
    }

    /// For those who sleep on the kernel's set: makes the bell readable if an item is ready, and
    /// has the next mark ring it.
    #[inline]
    pub(super) fn settle(&mut self) {
        if self.waiting != 0 || self.exposed {
            self.settle_bell();
        }
    }

    #[cold]
    fn settle_bell(&mut self) {
        let Some(waiter) = self.waiter.clone() else { return };
        if self.exposed && !self.has_ready_item() {
            waiter.silence();
            self.ringing = false;
        }
        self.take_marks();
        while !waiter.announce_sleep() {
            self.take_marks();
        }
        if self.has_ready_item() {
            if self.waiting != 0 {
                waiter.rouse();
            }
            if self.exposed && !std::mem::replace(&mut self.ringing, true) {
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

fn new_waiter(session: &Arc<Session>, epoll_fd: c_int) -> Option<Arc<Waiter>> {
    let waiter = session.waiter()?;
    let added = kernel::epoll_ctl(
        epoll_fd,
        libc::EPOLL_CTL_ADD,
        waiter.bell().as_raw_fd(),
        EPOLLIN.cast_unsigned(),
        BELL,
    );
    matches!(added, Ok(_) | Err(Errno::EXIST)).then(|| Arc::new(waiter))
}
