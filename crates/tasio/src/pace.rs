//! How a thread shares its CPU with the service: spinning as it waits, and pausing in a batch.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tasio_client::Session;
use tasio_queues::{Spin, Spinner};

/// A batch ends at this much work, of which a small write is one, or after this long.
const MOST_WORK: usize = 128;
const LONGEST: Duration = Duration::from_micros(80);

/// The clock is read once for this much work.
const WORK_PER_LOOK: usize = 8;

const BYTES_PER_WORK: usize = 4096;

thread_local! {
    static SPINNER: Cell<Spinner> = Cell::default();
    /// The work that the thread has left for the service since it last waited.
    static WORK: Cell<usize> = const { Cell::new(0) };
}

/// One wait of this thread's. Dropping it teaches the thread how long its waits are.
pub(crate) struct Wait {
    spinner: Spinner,
    spin: Spin,
}

impl Wait {
    pub(crate) fn new() -> Self {
        Self { spinner: SPINNER.get(), spin: Spin::new(Instant::now()) }
    }

    /// When the clock was last read.
    pub(crate) fn now(&self) -> Instant {
        self.spin.now
    }

    /// Lets a moment pass, or says that it is time to sleep.
    #[inline]
    pub(crate) fn spin(&mut self, session: &Session) -> bool {
        self.spinner.turn(&mut self.spin, Some(session.baton()))
    }

    /// Follows a sleep.
    pub(crate) fn woke(&mut self) {
        self.spin.now = Instant::now();
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.spinner.finish(self.spin, self.spin.now);
        SPINNER.set(self.spinner);
        WORK.set(0);
    }
}

/// Notes a write that the service is to send, which a spliced one is not.
#[inline]
pub(crate) fn note_write(session: &Session, bytes: usize) {
    note(session, 1 + bytes / BYTES_PER_WORK);
}

/// Notes a connection that the service is to open.
pub(crate) fn note_connect(session: &Session) {
    note(session, WORK_PER_LOOK);
}

#[inline]
fn note(session: &Session, work: usize) {
    let before = WORK.replace(WORK.get() + work);
    if (before + work) / WORK_PER_LOOK != before / WORK_PER_LOOK {
        look(session, before < WORK_PER_LOOK, before + work >= MOST_WORK);
    }
}

fn look(session: &Session, is_first: bool, is_full: bool) {
    let (now, mut spinner) = (Instant::now(), SPINNER.get());
    if is_first {
        spinner.began_batch = Some(now);
    }
    if is_full || spinner.began_batch.is_some_and(|began| now - began >= LONGEST) {
        WORK.set(0);
        spinner.give_way(now, session.baton());
    }
    SPINNER.set(spinner);
}
