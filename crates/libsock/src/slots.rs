//! The words that a call on a descriptor writes. Each number has a cache line to itself, so threads that use different
//! descriptors do not slow each other.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::table::SIZE;

pub(crate) struct Slot {
    /// See [`crate::usage`].
    pub(crate) usage: AtomicU32,
    /// The lock on the number's entry in the [table](crate::table).
    pub(crate) is_locked: AtomicBool,
}

/// Numbers that are this far apart do share a line, which keeps the array small.
const LINES: usize = SIZE / SLOTS_PER_LINE;
const SLOTS_PER_LINE: usize = 8;

/// A processor also fetches the lines after those that it uses, and would take them from another thread. So the numbers
/// of each group are scattered over its lines. The step is odd, so none meet, and near the golden ratio, so a few lie far apart.
const GROUP: usize = 1024;
const STEP: usize = 633;

#[repr(align(64))]
struct Line([Slot; SLOTS_PER_LINE]);

tasio_interpose::sparse! {
    static SLOTS: [Line; LINES] =
        [const { Line([const { Slot { usage: AtomicU32::new(0), is_locked: AtomicBool::new(false) } }; _]) }; _];
}

#[inline(always)]
pub(crate) fn of(fd: c_int) -> &'static Slot {
    let number = fd.cast_unsigned() as usize;
    let line = number % LINES / GROUP * GROUP + number % GROUP * STEP % GROUP;
    &SLOTS[line].0[number / LINES % SLOTS_PER_LINE]
}
