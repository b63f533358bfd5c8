//! Blocking on one accelerated connection: a spin while that has been paying, then its futex.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::thread::futex;
use tasio_client::{Connection, Errno, Readiness, lock};

use crate::accelerated::{Accelerated, Unsent};
use crate::pace::Wait;
use crate::service::TICK;

/// A connection with the settings that its clones share.
pub(crate) struct Blocking {
    pub(crate) stream: Arc<Accelerated>,
    pub(super) nonblocking: AtomicBool,
    pub(super) read_timeout: Mutex<Option<Duration>>,
    pub(super) write_timeout: Mutex<Option<Duration>>,
}

impl Blocking {
    pub(super) fn new(stream: Arc<Accelerated>) -> Self {
        let (nonblocking, read_timeout, write_timeout) = Default::default();
        Self { stream, nonblocking, read_timeout, write_timeout }
    }

    /// Repeats `attempt` until something has arrived for it.
    #[inline]
    pub(super) fn read(
        &self,
        mut attempt: impl FnMut(&Accelerated) -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        let mut deadline = None;
        loop {
            match attempt(&self.stream) {
                Err(Errno::AGAIN) if self.block(Readiness::READABLE, &self.read_timeout, &mut deadline) => {}
                result => return Ok(result?),
            }
        }
    }

    /// Writes everything, as Linux does. If it stops half way, it leaves the trouble for the next call.
    #[inline]
    pub(super) fn write(&self, mut unsent: Unsent<'_>) -> io::Result<usize> {
        let (mut done, mut deadline) = (0, None);
        let error = loop {
            match self.stream.write(&mut unsent) {
                Ok(count) if unsent.is_empty() => return Ok(done + count),
                Ok(count) => done += count,
                Err(Errno::AGAIN) => {}
                Err(error) => break error,
            }
            if !self.block(Readiness::WRITABLE, &self.write_timeout, &mut deadline) {
                break Errno::AGAIN;
            }
            // Writing on would use up an error that this call cannot report.
            if done != 0 && self.stream.connection.is_unconnected() {
                return Ok(done);
            }
        };
        if done == 0 { Err(error.into()) } else { Ok(done) }
    }

    /// Says whether the call may go on. Its first wait works out its `deadline`.
    #[cold]
    fn block(
        &self,
        direction: Readiness,
        timeout: &Mutex<Option<Duration>>,
        deadline: &mut Option<Option<Instant>>,
    ) -> bool {
        let from_now = || lock(timeout).and_then(|timeout| Instant::now().checked_add(timeout));
        !self.nonblocking.load(Relaxed)
            && until_ready(&self.stream.connection, direction, *deadline.get_or_insert_with(from_now))
    }
}

/// Waits until a connection is ready in one direction, and says whether that came before the deadline.
pub(super) fn until_ready(connection: &Connection, direction: Readiness, deadline: Option<Instant>) -> bool {
    let (endpoint, session, mut wait) = (connection.endpoint(), connection.session(), Wait::new());
    let wait_queue = if direction == Readiness::READABLE { &endpoint.readers } else { &endpoint.writers };
    let is_ready = || !connection.readiness(direction).is_empty();
    while !is_ready() {
        let left = deadline.map_or(TICK, |deadline| deadline.saturating_duration_since(wait.now()));
        if left.is_zero() {
            return false;
        }
        if !wait.spin(session) {
            let (word, value) = wait_queue.announce();
            if session.check_alive() && !is_ready() {
                let _ =
                    futex::wait(word, futex::Flags::empty(), value, left.min(TICK).try_into().ok().as_ref());
            }
            wait.woke();
        }
    }
    true
}
