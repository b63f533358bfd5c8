//! zIO's section of the report.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tasio_interpose::report::Fields;

use crate::{engine, persist};

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    /// Of large copies, the bytes that were not written to their destination.
    ElidedBytes,
    /// Bytes written later after all.
    FilledBytes,
    Faults,
    /// Of large copies, the bytes that were written to their destination.
    CopiedBytes,
    /// Bytes copied into originals so that they could be elided.
    SnapshotBytes,
    /// Input received straight into originals.
    AliasedBytes,
    /// Output sent straight from originals.
    GatheredBytes,
    /// Input that was left where tasio's fast path had put it.
    BorrowedBytes,
    /// Output that the fast path was left to read in its originals.
    ReferencedBytes,
    /// Times that elision was given up for a while.
    Backoffs,
    /// Stretches of memory that the kernel or a pin would not let us elide into.
    Refusals,
    /// Appends that went through the log.
    LoggedBytes,
    /// Those of their bytes that the log only pointed to.
    LoggedInPlaceBytes,
}

const NAMES: [&str; 13] = [
    "elided_bytes",
    "filled_bytes",
    "faults",
    "copied_bytes",
    "snapshot_bytes",
    "aliased_bytes",
    "gathered_bytes",
    "borrowed_bytes",
    "referenced_bytes",
    "backoffs",
    "refusals",
    "logged_bytes",
    "logged_in_place_bytes",
];

static COUNTERS: [AtomicU64; NAMES.len()] = [const { AtomicU64::new(0) }; NAMES.len()];

pub(crate) fn add(counter: Counter, amount: usize) {
    COUNTERS[counter as usize].fetch_add(amount as u64, Relaxed);
}

pub(crate) fn reset() {
    COUNTERS.iter().for_each(|counter| counter.store(0, Relaxed));
}

pub(crate) fn write(fields: &mut Fields) {
    let count = if persist::was_asked_for() { NAMES.len() } else { Counter::LoggedBytes as usize };
    for (name, counter) in NAMES.iter().zip(&COUNTERS).take(count) {
        fields.number(name, counter.load(Relaxed));
    }
    if let Some(reason) = persist::last_obstacle() {
        fields.text("not_logged", reason);
    }
    if let Some(reason) = engine::why_off() {
        fields.text("off", reason);
    }
}
