//! Lets the service run in the middle of a program's batch of work.
//!
//! If the two share a CPU, the first of a batch's replies would otherwise wait for the last. The peer
//! would idle all that time, and the two hosts would take turns instead of working at once.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tasio_spin::Spinner;
use zerocopy::FromZeros;

use crate::Session;

/// A batch ends at this much work, of which a small write is one, or after this long.
const MAX_WORK: usize = 128;
const MAX_DURATION: Duration = Duration::from_micros(80);

/// The clock is read once for this much work.
const WORK_PER_LOOK: usize = 8;

const BYTES_PER_WORK: usize = 4096;

/// A transfer of this many bytes is bulk, and so are the next few waits.
const BULK: usize = 32 << 10;
const BULK_WAITS: u8 = 3;

/// The work that a thread has left for the service since it last waited.
#[derive(Default, FromZeros)]
pub struct Batch {
    work: Cell<usize>,
    /// For how many more waits the thread counts as moving bulk.
    bulk: Cell<u8>,
}

/// A point at which a batch may have to end.
#[must_use]
pub struct Checkpoint {
    is_first: bool,
    is_full: bool,
}

impl Batch {
    /// No work yet.
    pub const fn new() -> Self {
        Self { work: Cell::new(0), bulk: Cell::new(0) }
    }

    /// Notes a write that the service is to send. Only what was `copied` has taken the thread any time.
    #[inline]
    pub fn note_write(&self, bytes: usize, copied: usize) -> Option<Checkpoint> {
        self.note_transfer(bytes);
        self.note(1 + copied / BYTES_PER_WORK)
    }

    /// Notes a read of what the service has received, or a write.
    #[inline]
    pub fn note_transfer(&self, bytes: usize) {
        if bytes >= BULK {
            self.bulk.set(BULK_WAITS);
        }
    }

    /// Whether a blocking call should sleep at once. With bulk the service needs more than half of a CPU, so the
    /// scheduler refuses the yields of a program that shares it, whose spin would only hold up its own bytes.
    #[inline]
    pub fn forbids_spinning(&self, session: &Session) -> bool {
        let forbids = self.bulk.get() != 0 && session.handoff().is_service_here();
        if forbids {
            session.handoff().wake_service();
        }
        forbids
    }

    /// Notes a connection that the service is to open.
    pub fn note_connect(&self) -> Option<Checkpoint> {
        self.note(WORK_PER_LOOK)
    }

    /// The service has had its chance.
    #[inline]
    pub fn end(&self) {
        self.work.set(0);
        self.bulk.set(self.bulk.get().saturating_sub(1));
    }

    #[inline]
    fn note(&self, work: usize) -> Option<Checkpoint> {
        let before = self.work.replace(self.work.get() + work);
        ((before + work) / WORK_PER_LOOK != before / WORK_PER_LOOK)
            .then_some(Checkpoint { is_first: before < WORK_PER_LOOK, is_full: before + work >= MAX_WORK })
    }
}

impl Checkpoint {
    /// Gives way to the service if the batch is over, and says whether it is.
    pub fn pass(self, session: &Session, spinner: &mut Spinner) -> bool {
        let now = Instant::now();
        if self.is_first {
            spinner.began_batch = Some(now);
        }
        let is_over = self.is_full || spinner.began_batch.is_some_and(|began| now - began >= MAX_DURATION);
        if is_over && !session.is_confined() {
            spinner.give_way(now, session.handoff());
        }
        is_over
    }
}
