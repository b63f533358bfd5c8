//! Writing to the ring while it is open, and to the kernel before and after.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::SendFlags;
use tasio_queues::{Bytes, Change, Custody, Extent, RingLock, RingTail, Shut};

use super::Splice;
use crate::sharing::Backoff;
use crate::transfer::{PIECE, clamp};
use crate::{Errno, Payload, elision, kernel};

/// Another process that keeps the write lock for this many sleeps, which is a few milliseconds, may have stopped.
const SLEEPS_FOR_THE_LOCK: u32 = 64;

/// The bytes of one write. They may be asked for more than once.
pub trait Feed {
    /// How many there are at most.
    fn size(&self) -> usize;

    /// Copies those after the first `skip` into `run`, and gives their number. It falls short only where they end.
    fn copy(&mut self, skip: usize, run: Bytes<'_>) -> usize;

    /// Those after the first `skip`, if they lie in the program's memory.
    #[inline]
    fn buffers(&self, _skip: usize) -> impl Iterator<Item = &[u8]> {
        std::iter::empty()
    }

    /// Sends up to `most` of those after the first `skip` through the kernel, without blocking or raising a signal.
    fn send(
        &mut self,
        skip: usize,
        most: usize,
        socket: BorrowedFd<'_>,
        flags: SendFlags,
    ) -> Result<usize, Errno>;
}

impl<P: Payload> Feed for P {
    #[inline]
    fn size(&self) -> usize {
        self.left()
    }

    #[inline]
    fn copy(&mut self, skip: usize, run: Bytes<'_>) -> usize {
        let mut done = 0;
        for part in self.parts(skip) {
            done += run.skip(done).fill_from(part);
            if done == run.len() {
                break;
            }
        }
        done
    }

    #[inline]
    fn buffers(&self, skip: usize) -> impl Iterator<Item = &[u8]> {
        self.parts(skip)
    }

    fn send(
        &mut self,
        skip: usize,
        mut most: usize,
        socket: BorrowedFd<'_>,
        flags: SendFlags,
    ) -> Result<usize, Errno> {
        let cut = self.parts(skip).filter(|part| !part.is_empty()).map(|part| {
            let len = part.len().min(most);
            most -= len;
            &part[..len]
        });
        kernel::send(socket, cut, flags)
    }
}

/// The write lock, as a thread of this process has it.
struct Writing<'a> {
    splice: &'a Splice,
    lock: RingLock<'a>,
}

impl Drop for Writing<'_> {
    #[inline]
    fn drop(&mut self) {
        self.splice.is_writing.store(false, Relaxed);
    }
}

/// How one turn at writing ended.
pub(super) enum Turn {
    /// The call has no more to do without waiting.
    Over(Result<(), Errno>),
    /// The way that the bytes go has changed.
    Again,
    /// The peer has yet to take the connection over, and is worth waiting for.
    Ahead,
}

impl Splice {
    /// Writes what there is room for, of the bytes after the first `skip`. The result is `AGAIN` if there is no room,
    /// and zero if the feed has no more. A write that has sent some bytes already leaves any error for the next.
    #[inline]
    pub fn try_send(&self, feed: &mut impl Feed, skip: usize, flags: SendFlags) -> Result<usize, Errno> {
        let now = self.tick();
        if self.written_at.load(Relaxed) != now {
            self.check_peer(now);
        }
        let mut done = skip;
        let mut attempts = self.attempts();
        let outcome = loop {
            let turn = match self.lock_writing(attempts.next().is_some()) {
                None => self.send_after_ring(feed, &mut done, flags),
                Some(writing) => match self.outgoing().tail() {
                    tail if tail.is_live() && elision::concerns_any(feed.buffers(done)) => {
                        self.send_elided(&writing.lock, feed, &mut done)
                    }
                    tail if tail.is_live() => self.send_to_ring(&writing.lock, tail, feed, &mut done),
                    tail => self.send_before_ring(&writing.lock, tail, feed, &mut done, flags),
                },
            };
            match turn {
                Turn::Over(outcome) => break outcome,
                Turn::Again => {}
                Turn::Ahead => self.await_peer(),
            }
        };
        match outcome {
            Err(error) if done == 0 || done == skip && error == Errno::AGAIN => return Err(error),
            Err(Errno::AGAIN | Errno::PIPE) | Ok(()) => {}
            Err(error) => self.keep_error(error),
        }
        Ok(done - skip)
    }

    /// A program that only writes must notice that its peer was killed. An epoll set would tell it.
    #[cold]
    fn check_peer(&self, now: u64) {
        self.written_at.store(now, Relaxed);
        if self.end().watchers().is_empty() || self.outgoing().held() != 0 {
            self.poll_kernel_if_due(now);
        }
    }

    /// Takes the write lock, unless the ring is sealed. If another process will not let go, or the call has no
    /// attempt left, this seals it.
    #[inline]
    fn lock_writing(&self, has_attempt: bool) -> Option<Writing<'_>> {
        let mut writing = None;
        if has_attempt && !self.outgoing().tail().is_sealed() {
            writing = self.try_lock_writing().or_else(|| self.await_write_lock());
        }
        if writing.is_none() && !self.outgoing().tail().is_sealed() {
            self.give_back();
        }
        writing
    }

    #[inline]
    fn try_lock_writing(&self) -> Option<Writing<'_>> {
        let lock = self.outgoing().try_lock()?;
        self.is_writing.store(true, Relaxed);
        Some(Writing { splice: self, lock })
    }

    #[cold]
    fn await_write_lock(&self) -> Option<Writing<'_>> {
        let mut backoff = Backoff::default();
        while backoff.sleeps() < SLEEPS_FOR_THE_LOCK && !self.outgoing().tail().is_sealed() {
            if self.is_writing.load(Relaxed) {
                if backoff.sleeps() != 0 {
                    backoff = Backoff::default();
                }
                backoff.pause(self.session());
            } else {
                self.wait_unless_shunned(|| backoff.pause(self.session()))?;
            }
            if let Some(writing) = self.try_lock_writing() {
                return Some(writing);
            }
        }
        None
    }

    #[inline]
    pub(super) fn send_to_ring(
        &self,
        lock: &RingLock<'_>,
        mut tail: RingTail,
        feed: &mut impl Feed,
        done: &mut usize,
    ) -> Turn {
        while *done < feed.size() {
            let room = lock.reserve(tail, clamp(feed.size() - *done).min(PIECE));
            // Asking whether it is writable also asks the reader to say when it becomes so.
            if room.is_empty() && !self.outgoing().is_writable() {
                if self.has_small_ring.load(Relaxed) {
                    self.give_back();
                    return Turn::Again;
                }
                self.other_writes.fetch_add(1, Relaxed);
                self.note_backlog(true);
                return Turn::Over(Err(Errno::AGAIN));
            }
            let mut filled = 0;
            for run in self.grant.memory.runs(self.grant.pairing.side, room) {
                let count = feed.copy(*done + filled, run);
                filled += count;
                if count < run.len() {
                    break;
                }
            }
            // The commit and the mark each wait for a cache line that the peer has, and so may as well wait together.
            self.notifiers.prefetch();
            let Some(next) = self.commit(lock, tail, room.take(filled)) else { return Turn::Again };
            tail = next;
            *done += filled;
            if filled < room.len() as usize {
                break;
            }
        }
        Turn::Over(Ok(()))
    }

    /// Shows the reader these bytes and wakes it, and gives the new tail. It fails if the ring has been sealed.
    #[inline]
    pub(super) fn commit(&self, lock: &RingLock<'_>, tail: RingTail, written: Extent) -> Option<RingTail> {
        let next = lock.commit(tail, written)?;
        if written.is_large() {
            self.note_backlog(false);
        }
        if !written.is_empty() && !self.signal_peer_after_update(Change::READABLE) {
            // The kernel can wake any waiter.
            self.give_back();
        }
        Some(next)
    }

    #[cold]
    fn send_before_ring(
        &self,
        lock: &RingLock<'_>,
        tail: RingTail,
        feed: &mut impl Feed,
        done: &mut usize,
        flags: SendFlags,
    ) -> Turn {
        if tail.is_sealed() || self.try_open(lock) {
            return Turn::Again;
        }
        if self.spends_head_start(clamp(feed.size() - *done)) {
            return Turn::Ahead;
        }
        // One piece is enough to wake a reader that sleeps in the kernel, and the rest can then use the ring.
        let is_waking = self.is_paired() && self.outgoing().tail().has_reader_in_kernel();
        let most = if is_waking { PIECE as usize } else { usize::MAX };
        let before = *done;
        let outcome = self.send_to_kernel(feed, done, most, flags);
        if *done != before && self.is_paired() && !self.is_on_device() {
            self.outgoing().cancel_reader_in_kernel();
            self.grant.peer().signal(Change::READABLE, |_| false);
        }
        if *done - before == most && *done < feed.size() { Turn::Again } else { Turn::Over(outcome) }
    }

    #[cold]
    fn send_after_ring(&self, feed: &mut impl Feed, done: &mut usize, flags: SendFlags) -> Turn {
        self.pause_for_thaw();
        self.tend();
        let mut backoff = Backoff::default();
        while self.outgoing().is_resending()
            && backoff.sleeps() < SLEEPS_FOR_THE_LOCK
            && self.pause_for_resend(|| backoff.pause(self.session()))
        {}
        Turn::Over(if self.has_error() {
            if *done == 0 { self.take_kept_error().map_or(Err(Errno::PIPE), Err) } else { Ok(()) }
        } else if self.awaits_shutdown(Shut::WRITE) {
            Err(Errno::PIPE)
        } else if self.owes_resend() {
            self.other_writes.fetch_add(1, Relaxed);
            self.note_backlog(true);
            Err(Errno::AGAIN)
        } else {
            self.send_to_kernel(feed, done, usize::MAX, flags)
        })
    }

    /// Whether the kernel must be given old bytes before any new ones.
    pub(super) fn owes_resend(&self) -> bool {
        let ring = self.outgoing();
        ring.tail().is_sealed()
            && (self.custody() != Custody::Returned || ring.held() != 0 && !ring.is_abandoned())
    }

    fn send_to_kernel(
        &self,
        feed: &mut impl Feed,
        done: &mut usize,
        most: usize,
        flags: SendFlags,
    ) -> Result<(), Errno> {
        self.note_kernel_call();
        self.other_writes.fetch_add(1, Relaxed);
        *done += feed.send(*done, most, self.socket(), flags)?;
        Ok(())
    }
}
