//! How a thread shares its CPU with the service.
//!
//! If the two are on one CPU, the first reply of a program's batch would wait for the last. The peer would idle all
//! that time, and the two hosts would alternate instead of working at once. So a long batch pauses for the service.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use tasio_spin::{Spinner, WaitPolicy};
use zerocopy::FromZeros;

use crate::Session;

/// A batch ends at this many units of work, or after this long. A small write is one unit.
const MAX_WORK: usize = 128;
const MAX_DURATION: Duration = Duration::from_micros(80);

/// The clock is read once in this many units.
const WORK_PER_CLOCK_READ: usize = 8;

const BYTES_PER_WORK: usize = 4096;

/// After a transfer of this many bytes, a thread counts as moving bulk for this many waits.
const BULK: usize = 32 << 10;
const BULK_WAITS: u8 = 3;

/// One thread's spin history, and the work that it has left for the service since it last waited.
///
/// It starts as zeros, so that a preloaded library can keep it in static thread-local storage.
#[derive(FromZeros)]
pub struct Pacing {
    work: Cell<usize>,
    bulk_waits_left: Cell<u8>,
    history: Cell<MaybeUninit<History>>,
    has_history: Cell<bool>,
}

/// The part of [`Pacing`] that cannot start as zeros.
#[derive(Clone, Copy, Default)]
struct History {
    spinner: Spinner,
    began_batch: Option<Instant>,
}

impl Pacing {
    /// A thread that has done nothing yet.
    pub(crate) const fn new() -> Self {
        Self {
            work: Cell::new(0),
            bulk_waits_left: Cell::new(0),
            history: Cell::new(MaybeUninit::uninit()),
            has_history: Cell::new(false),
        }
    }

    /// Notes a write that the service is to send. Only what was `copied` has taken the thread any time.
    #[inline]
    pub fn note_write(&self, session: &Session, bytes: usize, copied: usize) {
        self.note_transfer(bytes);
        self.add_work(session, 1 + copied / BYTES_PER_WORK);
    }

    /// Notes a read of what the service has received, or a write.
    #[inline]
    pub(crate) fn note_transfer(&self, bytes: usize) {
        if bytes >= BULK {
            self.bulk_waits_left.set(BULK_WAITS);
        }
    }

    /// Notes a connection that the service is to open.
    pub(crate) fn note_connect(&self, session: &Session) {
        self.add_work(session, WORK_PER_CLOCK_READ);
    }

    /// Whether a blocking call should sleep at once. In bulk the service needs most of a CPU. The scheduler then
    /// owes time to a program that shares that CPU, and ignores its yields, so a spin would hold up its own bytes.
    #[inline]
    pub(crate) fn forbids_spinning(&self, session: &Session) -> bool {
        let forbids = self.bulk_waits_left.get() != 0
            && session.handoff().is_service_here()
            && WaitPolicy::current() != WaitPolicy::Poll;
        if forbids {
            session.handoff().wake_service();
        }
        forbids
    }

    /// Starts a new batch, since the service has had a chance to run.
    #[inline]
    pub(crate) fn end_batch(&self) {
        self.work.set(0);
        self.bulk_waits_left.set(self.bulk_waits_left.get().saturating_sub(1));
    }

    #[inline]
    fn history(&self) -> History {
        // SAFETY: the flag is set only once the value is.
        if self.has_history.get() { unsafe { self.history.get().assume_init() } } else { History::default() }
    }

    #[inline]
    fn set_history(&self, history: History) {
        self.history.set(MaybeUninit::new(history));
        self.has_history.set(true);
    }

    #[inline]
    pub(crate) fn spinner(&self) -> Spinner {
        self.history().spinner
    }

    #[inline]
    pub(crate) fn set_spinner(&self, spinner: Spinner) {
        self.set_history(History { spinner, began_batch: None });
    }

    #[inline]
    fn add_work(&self, session: &Session, work: usize) {
        let before = self.work.replace(self.work.get() + work);
        if (before + work) / WORK_PER_CLOCK_READ != before / WORK_PER_CLOCK_READ {
            self.pause_if_due(session, before < WORK_PER_CLOCK_READ);
        }
    }

    fn pause_if_due(&self, session: &Session, is_new_batch: bool) {
        let mut history = self.history();
        let now = Instant::now();
        if is_new_batch {
            history.began_batch = Some(now);
        }
        if self.work.get() >= MAX_WORK || history.began_batch.is_some_and(|began| now - began >= MAX_DURATION)
        {
            if !session.is_sandboxed() {
                history.spinner.give_way(now, session.handoff());
            }
            self.end_batch();
        }
        self.set_history(history);
    }
}
