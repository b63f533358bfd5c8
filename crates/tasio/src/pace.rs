//! How a thread shares its CPU with the service: spinning as it waits, and pausing in a batch.

use std::cell::Cell;
use std::time::Instant;

use tasio_client::{Batch, Checkpoint, Session};
use tasio_spin::{Spin, Spinner};

thread_local! {
    static SPINNER: Cell<Spinner> = Cell::default();
    static BATCH: Batch = const { Batch::new() };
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
        self.spinner.turn(&mut self.spin, Some(session.handoff()))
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
        BATCH.with(Batch::end);
    }
}

/// Notes a write that the service is to send, which a spliced one is not.
#[inline]
pub(crate) fn note_write(session: &Session, bytes: usize) {
    if let Some(checkpoint) = BATCH.with(|batch| batch.note_write(bytes, bytes)) {
        pass(checkpoint, session);
    }
}

/// Notes a connection that the service is to open.
pub(crate) fn note_connect(session: &Session) {
    if let Some(checkpoint) = BATCH.with(Batch::note_connect) {
        pass(checkpoint, session);
    }
}

fn pass(checkpoint: Checkpoint, session: &Session) {
    let mut spinner = SPINNER.get();
    if checkpoint.pass(session, &mut spinner) {
        BATCH.with(Batch::end);
    }
    SPINNER.set(spinner);
}
