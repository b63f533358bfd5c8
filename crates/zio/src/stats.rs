//! The counters in zIO's section of the report, and those that the policy measures by.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::sys::lanes::{self, Lane, Lanes};

macro_rules! counters {
    ($($(#[$doc:meta])* $counter:ident $name:literal,)*) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Counter {
            $($(#[$doc])* $counter,)*
            /// The bytes that the program has asked to have moved. This and the rest are not reported.
            Work,
            /// Buffers that were filled because the policy wanted real copies.
            GivenUp,
            /// The work, counting no operation for more than the threshold.
            Operations,
        }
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
    /// Input that was left in an arena or a blob.
    BorrowedBytes "borrowed_bytes",
    /// Output that was left for the fast path or the peer to read in place.
    ReferencedBytes "referenced_bytes",
    /// Times that elision was given up for a while.
    Backoffs "backoffs",
    /// Stretches of memory that could not be made absent.
    Refusals "refusals",
    /// Times that one of the program's threads took the lock.
    Locks "locks",
    /// Appends that went through the log.
    LoggedBytes "logged_bytes",
    /// Those of their bytes that the log only pointed to.
    LoggedInPlaceBytes "logged_in_place_bytes",
}

const COUNT: usize = Counter::Operations as usize + 1;

tasio_interpose::sparse! {
    static COUNTERS: Lanes<[AtomicU64; COUNT]> = [const { Lane([const { AtomicU64::new(0) }; COUNT]) }; _];
}
/// Whether there is anything to reset, which spares most children the counters' pages.
static HAS_COUNTED: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn add(counter: Counter, amount: usize) {
    if !HAS_COUNTED.load(Relaxed) {
        HAS_COUNTED.store(true, Relaxed);
    }
    lanes::own(&COUNTERS)[counter as usize].fetch_add(amount as u64, Relaxed);
    // One of these ends each large copy.
    if matches!(counter, Counter::CopiedBytes | Counter::LoggedBytes) {
        tasio_interpose::report::refresh();
    }
}

fn sum(index: usize) -> u64 {
    COUNTERS.iter().map(|Lane(counters)| counters[index].load(Relaxed)).sum()
}

pub(crate) fn get(counter: Counter) -> u64 {
    sum(counter as usize)
}

pub(crate) fn reset() {
    if HAS_COUNTED.load(Relaxed) {
        COUNTERS.iter().flat_map(|Lane(counters)| counters).for_each(|counter| counter.store(0, Relaxed));
    }
}

/// Each counter's name and value. Those of the log come last, and only `with_log`.
pub(crate) fn all(with_log: bool) -> impl Iterator<Item = (&'static str, u64)> {
    let count = if with_log { NAMES.len() } else { Counter::LoggedBytes as usize };
    NAMES.iter().copied().zip((0..count).map(sum))
}
