//! A lock-free queue from one thread to another, of buffers that are used again and again.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use rustix::event::{EventfdFlags, eventfd};
use tasio_queues::Sleeper;

/// Wakes one thread, or whichever has one shard.
pub(crate) struct ThreadWaker {
    pub(crate) sleeper: Sleeper,
    event: OwnedFd,
}

impl ThreadWaker {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { sleeper: Sleeper::default(), event }))
    }

    /// Wakes the thread if it sleeps, for work that has just been published.
    #[inline]
    pub(crate) fn ring(&self) {
        if self.sleeper.claim() {
            // A full counter is already readable.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }
}

/// To be watched edge-triggered, and never read.
impl AsFd for ThreadWaker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

pub(crate) struct Channel<T> {
    full: ArrayQueue<T>,
    empty: ArrayQueue<T>,
    /// Announced by a sender that has found no empty buffer.
    starved: Sleeper,
    sender: Arc<ThreadWaker>,
    receiver: Arc<ThreadWaker>,
}

impl<T> Channel<T> {
    /// It has `depth` buffers. A sender that finds none goes on filling one of its own.
    pub(crate) fn new(
        depth: usize,
        sender: &Arc<ThreadWaker>,
        receiver: &Arc<ThreadWaker>,
        buffer: impl Fn() -> T,
    ) -> Self {
        let (full, empty) = (ArrayQueue::new(depth), ArrayQueue::new(depth));
        (0..depth).for_each(|_| _ = empty.push(buffer()));
        Self { full, empty, starved: Sleeper::default(), sender: sender.clone(), receiver: receiver.clone() }
    }

    /// Whether there is a buffer to fill. If not, the sender is woken once there is.
    pub(crate) fn has_room(&self) -> bool {
        !self.empty.is_empty() || {
            self.starved.announce();
            !self.empty.is_empty()
        }
    }

    /// A buffer to fill and [send](Self::send).
    #[inline]
    pub(crate) fn take_empty(&self) -> Option<T> {
        self.empty.pop()
    }

    #[inline]
    pub(crate) fn send(&self, filled: T) {
        assert!(self.full.push(filled).is_ok(), "there is room for every buffer");
        self.receiver.ring();
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.full.is_empty()
    }

    /// Whether every buffer that the sender has taken has been given back.
    pub(crate) fn is_unused(&self) -> bool {
        self.empty.is_full()
    }

    /// The oldest buffer, to be emptied and [given back](Self::give_back).
    #[inline]
    pub(crate) fn receive(&self) -> Option<T> {
        self.full.pop()
    }

    #[inline]
    pub(crate) fn give_back(&self, emptied: T) {
        assert!(self.empty.push(emptied).is_ok(), "there is room for every buffer");
        if self.starved.claim() {
            self.sender.ring();
        }
    }

    /// Lets `read` empty the buffers that are there now, and returns true if there were any.
    #[inline]
    pub(crate) fn receive_all(&self, mut read: impl FnMut(&mut T)) -> bool {
        let waiting = if self.is_empty() { 0 } else { self.full.len() };
        for mut buffer in std::iter::from_fn(|| self.receive()).take(waiting) {
            read(&mut buffer);
            self.give_back(buffer);
        }
        waiting != 0
    }

    /// Lets `fill` have a buffer and sends that, if there is one.
    #[inline]
    pub(crate) fn send_with(&self, fill: impl FnOnce(&mut T)) -> bool {
        let Some(mut buffer) = self.take_empty() else { return false };
        fill(&mut buffer);
        self.send(buffer);
        true
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    fn sleep_unless(waker: &ThreadWaker, has_work: impl Fn() -> bool) {
        waker.sleeper.announce();
        if !has_work() {
            let patience = Timespec { tv_sec: 20, tv_nsec: 0 };
            let woken = poll(&mut [PollFd::new(waker, PollFlags::IN)], Some(&patience));
            assert_eq!(woken, Ok(1), "a wake was lost");
            rustix::io::read(waker, &mut [0; 8]).unwrap();
        }
        waker.sleeper.cancel();
    }

    #[test]
    fn two_threads_that_sleep_whenever_they_can_pass_everything_in_order() {
        const COUNT: u32 = 200_000;
        let (sender, receiver) = (ThreadWaker::new().unwrap(), ThreadWaker::new().unwrap());
        let (channel, mut next) = (Channel::new(32, &sender, &receiver, || 0), 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for number in 0..COUNT {
                    while !channel.send_with(|buffer| *buffer = number) {
                        sleep_unless(&sender, || channel.has_room());
                    }
                }
            });
            while next < COUNT {
                sleep_unless(&receiver, || !channel.is_empty());
                channel
                    .receive_all(|&mut number| assert_eq!(std::mem::replace(&mut next, number + 1), number));
            }
        });
    }
}
