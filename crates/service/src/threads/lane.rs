//! A lock-free queue from one thread to another, of buffers that go round and round.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use rustix::event::{EventfdFlags, eventfd};
use tasio_queues::Sleeper;

/// How many buffers a lane has. A sender that finds none goes on filling the one that it has.
const DEPTH: usize = 32;

/// Wakes one thread.
pub(super) struct Alarm {
    pub(super) sleeper: Sleeper,
    event: OwnedFd,
}

impl Alarm {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { sleeper: Sleeper::default(), event }))
    }

    /// Wakes the thread if it sleeps, for work that has just been published.
    #[inline]
    pub(super) fn ring(&self) {
        if self.sleeper.claim() {
            // A full counter is already readable.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }
}

/// To be watched edge-triggered, and never read.
impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

pub(super) struct Lane<T> {
    full: ArrayQueue<T>,
    empty: ArrayQueue<T>,
    /// Announced by a sender that has found no empty buffer.
    starved: Sleeper,
    sender: Arc<Alarm>,
    receiver: Arc<Alarm>,
}

impl<T> Lane<T> {
    pub(super) fn new(sender: &Arc<Alarm>, receiver: &Arc<Alarm>, buffer: impl Fn() -> T) -> Self {
        let (full, empty) = (ArrayQueue::new(DEPTH), ArrayQueue::new(DEPTH));
        (0..DEPTH).for_each(|_| _ = empty.push(buffer()));
        Self { full, empty, starved: Sleeper::default(), sender: sender.clone(), receiver: receiver.clone() }
    }

    /// Whether there is a buffer to fill. If not, the sender is woken once there is.
    pub(super) fn has_room(&self) -> bool {
        !self.empty.is_empty() || {
            self.starved.announce();
            !self.empty.is_empty()
        }
    }

    /// A buffer to fill and [send](Self::send).
    #[inline]
    pub(super) fn take_empty(&self) -> Option<T> {
        self.empty.pop()
    }

    #[inline]
    pub(super) fn send(&self, filled: T) {
        assert!(self.full.push(filled).is_ok(), "there is room for every buffer");
        self.receiver.ring();
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.full.is_empty()
    }

    /// How many buffers have been taken by the sender and not given back by the receiver.
    pub(super) fn in_use(&self) -> usize {
        DEPTH - self.empty.len()
    }

    /// The oldest buffer, to be emptied and [given back](Self::give_back).
    #[inline]
    pub(super) fn receive(&self) -> Option<T> {
        self.full.pop()
    }

    #[inline]
    pub(super) fn give_back(&self, emptied: T) {
        assert!(self.empty.push(emptied).is_ok(), "there is room for every buffer");
        if self.starved.claim() {
            self.sender.ring();
        }
    }

    /// Lets `read` empty the buffers that are there now, and says whether there were any.
    #[inline]
    pub(super) fn receive_all(&self, mut read: impl FnMut(&mut T)) -> bool {
        let waiting = if self.is_empty() { 0 } else { self.full.len() };
        for mut buffer in std::iter::from_fn(|| self.receive()).take(waiting) {
            read(&mut buffer);
            self.give_back(buffer);
        }
        waiting != 0
    }

    /// Lets `fill` have a buffer and sends that, if there is one.
    #[inline]
    pub(super) fn send_with(&self, fill: impl FnOnce(&mut T)) -> bool {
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

    fn sleep_unless(alarm: &Alarm, has_work: impl Fn() -> bool) {
        alarm.sleeper.announce();
        if !has_work() {
            let patience = Timespec { tv_sec: 20, tv_nsec: 0 };
            assert_eq!(
                poll(&mut [PollFd::new(alarm, PollFlags::IN)], Some(&patience)),
                Ok(1),
                "a wake was lost"
            );
            rustix::io::read(alarm, &mut [0; 8]).unwrap();
        }
        alarm.sleeper.cancel();
    }

    #[test]
    fn two_threads_that_sleep_whenever_they_can_pass_everything_in_order() {
        const COUNT: u32 = 200_000;
        let (sender, receiver) = (Alarm::new().unwrap(), Alarm::new().unwrap());
        let (lane, mut next) = (Lane::new(&sender, &receiver, || 0), 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for number in 0..COUNT {
                    while !lane.send_with(|buffer| *buffer = number) {
                        sleep_unless(&sender, || lane.has_room());
                    }
                }
            });
            while next < COUNT {
                sleep_unless(&receiver, || !lane.is_empty());
                lane.receive_all(|&mut number| assert_eq!(std::mem::replace(&mut next, number + 1), number));
            }
        });
    }
}
