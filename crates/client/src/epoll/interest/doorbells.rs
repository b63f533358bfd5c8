//! The set's doorbells, which wake those who sleep on the kernel's half.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::Interest;
use crate::epoll::item::Member;
use crate::epoll::waiters::Waiters;

const MAX_DRAINS: usize = 16;

bitflags::bitflags! {
    /// Which of the set's own descriptors a poll of the kernel's half has reported.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct Wakers: u8 {
        /// A [doorbell](crate::epoll::DOORBELL).
        const DOORBELL = 1;
        /// The set of [kernel sockets](crate::epoll::KERNEL_SOCKETS).
        const KERNEL_SOCKETS = 1 << 1;
    }
}

impl<M: Member> Interest<M> {
    /// Lets the set's doorbells wake it even if another process waits on it too. That cannot be done in a sandbox.
    pub fn share_doorbells(&mut self, epoll_fd: BorrowedFd<'_>) {
        self.channels.iter_mut().for_each(|(_, channel)| channel.share(epoll_fd));
    }

    /// Notes that the set's own descriptor is polled, and so must be readable exactly when the set has an event.
    pub fn expose(&mut self) {
        self.is_exposed = true;
    }

    fn waiters(&self) -> Waiters {
        Waiters(self.channels.iter().map(|(_, channel)| channel.waiter.clone()).collect())
    }

    /// Notes a thread that is about to spin or sleep. Gives the waiters, and how long to spin before polling them.
    pub fn begin_wait(&mut self) -> (Waiters, Duration) {
        self.waiting += 1;
        (self.waiters(), self.backoff.pause())
    }

    /// Undoes [`Self::begin_wait`].
    pub fn end_wait(&mut self) {
        self.waiting -= 1;
    }

    /// Follows a poll of the kernel's set, which gave these `events` for the program, and these `wakers`.
    pub fn note_kernel_events(&mut self, events: &[libc::epoll_event], wakers: Wakers, now: Instant) {
        if wakers.contains(Wakers::DOORBELL) {
            self.silence();
        }
        if wakers.contains(Wakers::KERNEL_SOCKETS) {
            self.take_marks();
            self.take_socket_events();
        }
        self.kernel.note_poll(now, events.len());
        for &key in &self.listeners {
            let item = &mut self.items[key];
            if item.is_one_shot() && events.iter().any(|event| event.u64 == item.data) {
                item.is_armed = false;
            }
        }
    }

    fn silence(&mut self) {
        self.is_ringing = false;
        for (_, channel) in &self.channels {
            if channel.is_edge_triggered && !self.is_exposed {
                channel.waiter.silence_if_due();
            } else {
                channel.waiter.silence();
            }
            self.is_stale |= channel.waiter.is_broken();
        }
    }

    /// For those who sleep on the kernel's set: makes the doorbell readable if an item is ready, and
    /// has the next mark ring it.
    #[inline]
    pub fn settle(&mut self) {
        if self.waiting != 0 || self.is_exposed || self.keeps_order() {
            self.settle_doorbell();
        }
    }

    #[cold]
    fn settle_doorbell(&mut self) {
        let waiters = self.waiters();
        if self.is_exposed {
            self.take_socket_events();
            if !self.has_ready_item() {
                self.silence();
            }
        }
        // A peer that never stops marking has rung already, or will at its next mark.
        for _ in 0..MAX_DRAINS {
            self.take_marks();
            if waiters.announce_sleep() {
                break;
            }
        }
        let Some(waiter) = waiters.0.first().filter(|_| self.waiting != 0 || self.is_exposed) else { return };
        if self.has_ready_item() || waiters.have_marks() {
            if self.waiting != 0 {
                waiter.wake();
            }
            if self.is_exposed && !std::mem::replace(&mut self.is_ringing, true) {
                waiter.ring();
            }
        }
    }
}
