//! The counters in zIO's section of the report.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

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

/// Each counter's name and value. Those of the log come last, and only `with_log`.
pub(crate) fn all(with_log: bool) -> impl Iterator<Item = (&'static str, u64)> {
    let count = if with_log { NAMES.len() } else { Counter::LoggedBytes as usize };
    NAMES.into_iter().zip(COUNTERS.iter().map(|counter| counter.load(Relaxed))).take(count)
}
