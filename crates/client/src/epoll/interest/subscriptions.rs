//! Having each item's socket mark one of the set's waiters, as services come and go.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;

use super::Interest;
use crate::epoll::item::{Member, Role};
use crate::epoll::waiters::Channel;
use crate::{UNWATCHED_TICK, Watchable};

/// How often a set checks that its service is the same.
const UPKEEP: Duration = Duration::from_millis(100);

impl<M: Member> Interest<M> {
    /// Has the item's socket mark one of our waiters.
    #[cold]
    pub(super) fn subscribe(&mut self, key: usize, epoll_fd: BorrowedFd<'_>) {
        let item = &mut self.items[key];
        let mut is_covered = true;
        match item.member.role() {
            Role::Listening => {
                item.listener = item.member.start_accepting(item.fd);
                item.last_edge = None;
            }
            Role::Splice(splice) if !item.follows_kernel => {
                item.follows_kernel =
                    self.kernel_sockets.add(splice, Arc::as_ptr(&item.member).addr(), epoll_fd).is_ok();
                is_covered = item.follows_kernel;
            }
            _ => {}
        }
        let item = &self.items[key];
        let Some(socket) = item.socket().filter(|socket| !socket.is_lost()) else { return };
        let known =
            self.channels.iter().find(|(_, channel)| channel.waiter.suits(socket)).map(|(index, _)| index);
        let index =
            known.or_else(|| Some(self.channels.insert(Channel::new(socket, epoll_fd, self.is_forked)?)));
        let is_exclusive = item.is_exclusive();
        let watched_as =
            index.filter(|&index| is_covered && self.channels[index].add(socket, key, is_exclusive));
        let watched_as = watched_as.map(|index| (index, socket.handle()));
        let can_wake = watched_as.is_some() || socket.leave_to_kernel() && is_covered;
        self.items[key].watched_as = watched_as;
        self.exclusive.extend((is_exclusive && watched_as.is_some()).then_some(key));
        self.unwatched.retain(|&other| other != key);
        if !can_wake {
            self.unwatched.push(key);
        }
    }

    pub(super) fn unsubscribe(&mut self, key: usize) {
        let Some((index, handle)) = self.items[key].watched_as.take() else { return };
        self.exclusive.remove(&key);
        self.channels[index].remove(handle, self.items[key].socket(), key);
    }

    /// Stops a member from marking the waiter for items that have been deleted, as it has moved to another set.
    pub fn unwatch_deleted(&mut self, member: &M) {
        for key in self.by_member.get(&std::ptr::from_ref(member).addr()).cloned().unwrap_or_default() {
            if !self.items[key].is_registered {
                self.unsubscribe(key);
            }
        }
    }

    /// Starts again with whatever service there is now. The connections that the old one carried report their loss, and
    /// spliced ones keep their waiter.
    #[cold]
    fn resubscribe(&mut self, epoll_fd: BorrowedFd<'_>) {
        let keys = self.keys();
        for &key in &keys {
            let item = &self.items[key];
            let is_broken = item.watched_as.is_some_and(|(index, _)| self.channels[index].waiter.is_broken());
            if is_broken || !matches!(item.socket(), Some(Watchable::Splice(_))) {
                self.unsubscribe(key);
            }
        }
        for (_, channel) in &mut self.channels {
            channel.is_orphan = !channel.waiter.session().is_alive();
        }
        self.drop_unused_channels(epoll_fd);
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

    /// Takes the set's own descriptors out of the kernel's half, if no item needs them.
    pub fn release(&mut self, epoll_fd: BorrowedFd<'_>) {
        if self.items().all(|item| item.socket().is_none()) {
            self.channels.iter_mut().for_each(|(_, channel)| channel.is_orphan = true);
            self.drop_unused_channels(epoll_fd);
            if let Some(own) = std::mem::take(&mut self.kernel_sockets).descriptor() {
                let _ = epoll::delete(epoll_fd, own);
            }
        }
    }

    /// Does likewise from a `vfork` child, which may close nothing, once the kernel's half has every item again.
    pub fn release_in_vfork_child(&self, epoll_fd: BorrowedFd<'_>) {
        let waiters = self.channels.iter().map(|(_, channel)| &channel.waiter);
        let may_carry = waiters.clone().any(|waiter| waiter.session().terms().has_listeners());
        if !may_carry
            && self.items().all(|item| !item.is_registered || item.socket().is_none() || item.is_restored())
        {
            for own in waiters.map(|waiter| waiter.doorbell()).chain(self.own_descriptor()) {
                let _ = epoll::delete(epoll_fd, own);
            }
        }
    }

    fn drop_unused_channels(&mut self, epoll_fd: BorrowedFd<'_>) {
        self.channels.retain(|_, channel| {
            let is_done = channel.is_unused() && (channel.is_orphan || channel.waiter.is_broken());
            if is_done {
                // Those who spin on it come round to the others.
                channel.waiter.wake();
                let _ = epoll::delete(epoll_fd, channel.waiter.doorbell());
            }
            !is_done
        });
    }

    /// Notices a service that has gone or come, and queues the items that cannot mark the waiter.
    #[inline]
    pub fn upkeep(&mut self, epoll_fd: BorrowedFd<'_>, now: Instant) {
        if self.checked_at.is_none_or(|then| now - then >= UPKEEP) {
            self.checked_at = Some(now);
            self.check_service(epoll_fd);
        }
        let has_ended =
            |(_, channel): (_, &Channel)| !channel.is_orphan && !channel.waiter.session().is_alive();
        if self.is_stale || self.channels.iter().any(has_ended) {
            self.resubscribe(epoll_fd);
        }
        if self.has_unwatched() && self.unwatched_at.is_none_or(|then| now - then >= UNWATCHED_TICK) {
            self.unwatched_at = Some(now);
            self.unwatched.clone().into_iter().for_each(|key| self.recheck(key));
        }
    }

    #[cold]
    fn check_service(&mut self, epoll_fd: BorrowedFd<'_>) {
        for (_, channel) in &self.channels {
            channel.waiter.session().check_alive();
        }
        // The set's first number may have been closed by the time of the fork.
        if self.is_forked {
            self.share_doorbells(epoll_fd);
        }
        self.drop_unused_channels(epoll_fd);
        crate::sweep();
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
}
