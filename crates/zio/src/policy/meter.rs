//! Counts the program's large copies and transfers, cuts them into epochs for the [`Trials`], and shows every thread
//! what those have decided.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::sites::Sites;
use super::trials::{Epoch, Trials};
use super::{MAX_IDLE, always, threshold};
use crate::stats::{self, Counter};
use crate::sys::{SpinLock, raw};

/// An epoch has at least this many large operations, so that it matters little where in a message it ends.
const OPERATIONS: u64 = 16;

static ENABLED: AtomicU64 = AtomicU64::new(0);
/// False while zIO rests.
static KEEPS_SPANS: AtomicBool = AtomicBool::new(false);
/// The sites that have been used in this epoch.
static SEEN: AtomicU64 = AtomicU64::new(0);
/// The earliest end of this epoch, in nanoseconds, or zero before the first.
static EPOCH_ENDS: AtomicU64 = AtomicU64::new(0);
/// The count of operations at which it may end.
static OPERATIONS_DUE: AtomicU64 = AtomicU64::new(0);
/// Until this time, in milliseconds, nothing is counted. It is zero otherwise.
static DORMANT_UNTIL: AtomicU64 = AtomicU64::new(0);
static METER: SpinLock<Meter> = SpinLock::new(Meter::new());

/// The process's totals at one moment.
#[derive(Clone, Copy)]
struct Reading {
    cpu_time: u64,
    time: u64,
    bytes: u64,
    given_up: u64,
}

#[derive(Clone, Copy)]
struct Meter {
    trials: Trials,
    epoch_began: Option<Reading>,
}

impl Meter {
    const fn new() -> Self {
        Self { trials: Trials::new(), epoch_began: None }
    }

    fn end_epoch(&mut self, time: u64) {
        let now = Reading {
            cpu_time: raw::process_time(),
            time,
            bytes: stats::get(Counter::Work),
            given_up: stats::get(Counter::GivenUp),
        };
        if let Some(began) = self.epoch_began.replace(now) {
            let epoch = Epoch {
                cpu_time: now.cpu_time.saturating_sub(began.cpu_time),
                elapsed: now.time.saturating_sub(began.time),
                bytes: now.bytes.saturating_sub(began.bytes),
                has_given_up: now.given_up != began.given_up,
            };
            self.trials.handle_epoch(&epoch, Sites(SEEN.swap(0, Relaxed)));
        }
        EPOCH_ENDS.store(time + self.trials.epoch_length(), Relaxed);
        let dormancy = self.trials.dormancy();
        DORMANT_UNTIL.store(if dormancy == 0 { 0 } else { (time + dormancy) / 1_000_000 }, Relaxed);
        ENABLED.store(self.trials.enabled().0, Relaxed);
        if KEEPS_SPANS.swap(!self.trials.is_resting(), Relaxed) && self.trials.is_resting() {
            stats::add(Counter::Backoffs, 1);
        }
    }
}

/// Of the threads that find the epoch over, one ends it.
#[cold]
fn end_epoch_if_full(now: u64) {
    let due = OPERATIONS_DUE.load(Relaxed);
    let operations = stats::get(Counter::Operations) / threshold() as u64;
    if operations >= due
        && OPERATIONS_DUE.compare_exchange(due, operations + OPERATIONS, Relaxed, Relaxed).is_ok()
    {
        METER.with(|meter| meter.end_epoch(now));
    }
}

/// Notes that the program has asked for `len` bytes to be moved. What is noted must not depend on what is elided.
pub(crate) fn note_work(site: Sites, len: usize) {
    if always() || is_dormant() {
        return;
    }
    if !Sites(SEEN.load(Relaxed)).contains(site) {
        SEEN.fetch_or(site.0, Relaxed);
    }
    stats::add(Counter::Work, len);
    stats::add(Counter::Operations, len.min(threshold()));
    let now = raw::nanoseconds();
    if now >= EPOCH_ENDS.load(Relaxed) {
        end_epoch_if_full(now);
    }
}

/// Whether zIO rests and need not even count, so that a call on memory with no span can be passed straight on.
#[inline]
pub(crate) fn is_dormant() -> bool {
    let until = DORMANT_UNTIL.load(Relaxed);
    until != 0 && raw::now() < until
}

/// Whether there has lately been enough work to end an epoch.
pub(crate) fn is_measuring() -> bool {
    always() || raw::nanoseconds().saturating_sub(EPOCH_ENDS.load(Relaxed)) / 1_000_000 < MAX_IDLE
}

/// Whether this site may make spans, and pass bytes to or from a connection by reference.
#[inline]
pub(crate) fn allows(site: Sites) -> bool {
    always() || Sites(ENABLED.load(Relaxed)).contains(site)
}

/// Whether any site may. If none does, a span is filled before it is written to.
#[inline]
pub(crate) fn is_eliding() -> bool {
    always() || ENABLED.load(Relaxed) != 0
}

/// Whether spans that are only read should stay. They do through a trial of real copies, which then costs little.
#[inline]
pub(crate) fn keeps_spans() -> bool {
    always() || KEEPS_SPANS.load(Relaxed)
}

/// Starts a child afresh.
pub(crate) fn reset() {
    if EPOCH_ENDS.load(Relaxed) != 0 {
        ENABLED.store(0, Relaxed);
        KEEPS_SPANS.store(false, Relaxed);
        OPERATIONS_DUE.store(0, Relaxed);
        DORMANT_UNTIL.store(0, Relaxed);
        METER.with(|meter| *meter = Meter::new());
    }
}
