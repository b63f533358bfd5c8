//! Taking turns on a connection: by its locks while one process holds it, and without them while several do.
//!
//! A process that is stopped with a lock would block the other holders. So before it lets another process have a
//! connection, a process bypasses both of its locks. It restores them once it is the only holder again.

mod reads;
mod writes;

use std::sync::MutexGuard;

use tasio_queues::{Change, End, Lock, LockGuard, State};

use crate::session::{Hold, sleep_briefly};
use crate::{Connection, Direction, Errno, Session, lock};

/// A waiter spins this many times, then yields this many, and then sleeps.
const SPINS: u32 = 100;
const YIELDS: u32 = 10;

/// After this many sleeps, which is a few milliseconds, another process is taken to have stopped. It loses only
/// time if it has not.
const SLEEPS_BEFORE_OVERTAKING: u32 = 32;

/// A `fork` waits about a second for another thread to finish a copy. The connection then keeps its locks.
const SLEEPS_BEFORE_SHARING: u32 = 16_000;

/// The pauses of a thread that waits for another to finish a copy.
#[derive(Default)]
pub(crate) struct Backoff {
    attempts: u32,
}

impl Backoff {
    pub(crate) fn pause(&mut self, session: &Session) {
        if self.attempts < SPINS {
            std::hint::spin_loop();
        } else if self.attempts < SPINS + YIELDS && !session.is_sandboxed() {
            rustix::thread::sched_yield();
        } else {
            sleep_briefly();
        }
        self.attempts = self.attempts.saturating_add(1);
    }

    pub(crate) fn sleeps(&self) -> u32 {
        self.attempts.saturating_sub(SPINS + YIELDS)
    }
}

/// Waits until `observe` gives something that is not `busy`, or has given the same for so many sleeps.
fn await_idle<T: Copy + PartialEq>(
    session: &Session,
    sleeps: u32,
    observe: impl Fn() -> T,
    busy: fn(T) -> bool,
) -> T {
    let mut seen = observe();
    let mut backoff = Backoff::default();
    while busy(seen) && backoff.sleeps() < sleeps {
        backoff.pause(session);
        if std::mem::replace(&mut seen, observe()) != seen {
            backoff = Backoff::default();
        }
    }
    seen
}

impl Direction {
    #[inline]
    fn lock_in(self, end: &End) -> &Lock {
        match self {
            Self::In => end.incoming().stream().read_lock(),
            Self::Out => end.outgoing().stream().write_lock(),
        }
    }
}

/// A thread's right to use one direction.
pub(crate) enum Access<'a> {
    /// Nobody else uses it.
    Exclusive { _lock: LockGuard<'a> },
    /// No other thread of this process does, and other processes may.
    Shared { _guard: MutexGuard<'a, ()> },
}

impl Access<'_> {
    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self, Self::Shared { .. })
    }
}

impl Session {
    /// Bypasses the locks of every connection, once the service knows that a child will hold them.
    pub(crate) fn share_connections(&self) {
        let handles = lock(&self.connections).len();
        for handle in 0..handles {
            // The list is not locked between attempts, since the thread that is awaited may need one that waits for it.
            self.retry(|| {
                lock(&self.connections)[handle].as_ref().is_none_or(|end| self.try_bypass_locks(end))
            });
        }
    }

    fn retry(&self, attempt: impl Fn() -> bool) {
        let mut backoff = Backoff::default();
        while !attempt() && backoff.sleeps() < SLEEPS_BEFORE_SHARING && self.is_alive() {
            backoff.pause(self);
        }
    }

    /// Bypasses those of a connection's locks that are free. It is true if both now are.
    fn try_bypass_locks(&self, end: &End) -> bool {
        let [reading, writing] = [Direction::In, Direction::Out].map(|direction| direction.lock_in(end));
        if let Some(guard) = reading.try_lock(self.id) {
            guard.bypass();
        }
        if let Some(guard) = writing.try_lock(self.id) {
            end.outgoing().share_writing(guard);
        }
        reading.is_bypassed() && writing.is_bypassed()
    }
}

impl Hold {
    /// Lists a new connection. In a forked child, the parent's list may be locked for ever.
    pub(crate) fn list(&self, end: &End) {
        if self.session.is_alive() {
            let mut connections = lock(&self.session.connections);
            let index = self.handle.0 as usize;
            if connections.len() <= index {
                connections.resize(index + 1, None);
            }
            connections[index] = Some(end.clone());
            // A fork may have come between the holder record and this.
            if !self.is_unshared() {
                self.session.try_bypass_locks(end);
            }
        }
    }

    pub(crate) fn unlist(&self) {
        if self.session.is_alive()
            && let Some(entry) = lock(&self.session.connections).get_mut(self.handle.0 as usize)
        {
            *entry = None;
        }
    }
}

impl Connection {
    /// Bypasses the locks, once the service knows that the connection may reach another process.
    pub(crate) fn share(&self) {
        self.session().retry(|| {
            let _connections = lock(&self.session().connections);
            self.session().try_bypass_locks(&self.end)
        });
    }

    /// Whether another process may be reading. A sink should then be asked only for what it is sure to take.
    pub fn has_other_readers(&self) -> bool {
        Direction::In.lock_in(&self.end).is_bypassed()
    }

    /// Waits for the right to use one direction. If a lock's holder has died the service frees it, and if the service has
    /// died there is nothing left to guard.
    #[inline]
    pub(crate) fn access(&self, direction: Direction) -> Result<Access<'_>, Errno> {
        match direction.lock_in(&self.end).try_lock(self.session().id) {
            Some(guard) => Ok(Access::Exclusive { _lock: guard }),
            None => self.await_access(direction),
        }
    }

    #[inline(never)]
    fn await_access(&self, direction: Direction) -> Result<Access<'_>, Errno> {
        let stream_lock = direction.lock_in(&self.end);
        let mut backoff = Backoff::default();
        loop {
            if stream_lock.is_bypassed() {
                let guard = lock(&self.direction_locks[direction as usize]);
                if stream_lock.is_bypassed() {
                    self.restore_lock_if_alone(direction);
                }
                if stream_lock.is_bypassed() {
                    return Ok(Access::Shared { _guard: guard });
                }
            }
            if let Some(guard) = stream_lock.try_lock(self.session().id) {
                return Ok(Access::Exclusive { _lock: guard });
            }
            if backoff.sleeps() != 0 && !self.session().check_alive() {
                return Err(Errno::CONNRESET);
            }
            backoff.pause(self.session());
        }
    }

    /// The caller holds this process's lock for that direction.
    fn restore_lock_if_alone(&self, direction: Direction) {
        let is_alone = || {
            self.endpoint().state() & (State::SOLE_HOLDER | State::EXPORTED) == State::SOLE_HOLDER
                && !self.is_lost()
        };
        if !is_alone() {
            return;
        }
        // Either a fork has told the service by the second check, or it has yet to bypass the locks.
        let Some(connections) = self.session().connections.try_lock().ok().filter(|_| is_alone()) else {
            return;
        };
        match direction {
            Direction::In => self.end.incoming().unshare_reading(),
            Direction::Out => self.end.outgoing().unshare_writing(),
        }
        drop(connections);
        // That may have finished the read of a holder that died.
        self.end.incoming().report_room(|| self.signal_peer(Change::WRITABLE));
    }
}
