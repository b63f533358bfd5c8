//! The counters in zIO's section of the report.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

macro_rules! counters {
    ($($(#[$doc:meta])* $counter:ident $name:literal,)*) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Counter { $($(#[$doc])* $counter,)* }
        const NAMES: &[&str] = &[$($name,)*];
    };
}

counters! {
    /// Of large copies, the bytes that were not written to their destination.
    ElidedBytes "elided_bytes",
    /// Bytes written later after all.
    FilledBytes "filled_bytes",
    Faults "faults",
    /// Of large copies, the bytes that were written to their destination.
    CopiedBytes "copied_bytes",
    /// Bytes copied into originals so that they could be elided.
    SnapshotBytes "snapshot_bytes",
    /// Input received straight into originals.
    AliasedBytes "aliased_bytes",
    /// Output sent straight from originals.
    GatheredBytes "gathered_bytes",
    /// Input that was left where tasio's fast path had put it.
    BorrowedBytes "borrowed_bytes",
    /// Output that the fast path was left to read in its originals.
    ReferencedBytes "referenced_bytes",
    /// Times that elision was given up for a while.
    Backoffs "backoffs",
    /// Stretches of memory that could not be made absent.
    Refusals "refusals",
    /// Appends that went through the log.
    LoggedBytes "logged_bytes",
    /// Those of their bytes that the log only pointed to.
    LoggedInPlaceBytes "logged_in_place_bytes",
}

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
    NAMES.iter().copied().zip(COUNTERS.iter().map(|counter| counter.load(Relaxed))).take(count)
}
