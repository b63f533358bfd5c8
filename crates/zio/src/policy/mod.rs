//! What is worth eliding, and the caps.
//!
//! There are two levels. The [`history`] remembers which memory the program touches, so that it gets real copies.
//! The `trials` measure what elision does for the whole process, and choose the call sites that elide. Neither applies
//! under the policy `always`.

pub(crate) mod history;
mod meter;
mod sites;
mod trials;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tasio_interpose::variable;

pub(crate) use self::meter::{allows, is_dormant, is_eliding, is_measuring, keeps_spans, note_work, reset};
pub(crate) use self::sites::Sites;

/// Larger copies and reads are left alone.
pub(crate) const MAX_COPY: usize = 64 << 20;
/// No more of a buffer than this is adopted for a socket.
pub(crate) const MAX_MESSAGE: usize = 16 << 20;
/// The most spans. Each can add two to the 65,530 mappings that a process may have.
pub(crate) const MAX_SPANS: usize = 2048;
/// The most bytes in spans, which is the most that `fork` has to fill.
pub(crate) const MAX_ELIDED: usize = 256 << 20;
/// The most bytes in originals.
pub(crate) const MAX_HELD: usize = 128 << 20;
/// The most pieces in one span, which keeps a gather within `IOV_MAX`.
pub(crate) const MAX_PIECES: usize = 512;
/// Spans that go unused for this many milliseconds are filled.
pub(crate) const MAX_IDLE: u64 = 10_000;
/// Once zIO rests, each step fills about this many bytes of the spans that are left.
pub(crate) const FILL_PER_STEP: usize = 8 << 20;
/// A copy takes the shortest way if each buffer is one span, with fewer than this many bytes outside it at either end.
pub(crate) const MARGIN: usize = 12 << 10;
/// What one fault fills, and the unit in which touches are remembered.
pub(crate) const GRANULE: usize = 64 << 10;

static ALWAYS: AtomicBool = AtomicBool::new(false);
static SHARES_WITH_SOCKETS: AtomicBool = AtomicBool::new(false);

/// Whether the library does more in this process than pass calls on.
#[inline(always)]
pub(crate) fn is_active() -> bool {
    tasio_interpose::is_active(tasio_interpose::report::Section::Zio)
}

pub(crate) fn configure() {
    ALWAYS.store(variable(c"TASIO_ZIO_POLICY") == Some(c"always"), Relaxed);
    SHARES_WITH_SOCKETS.store(variable(c"TASIO_ZIO_SOCKETS") != Some(c"copy"), Relaxed);
}

/// Whether originals may lie in the memory of tasio's connections.
#[inline]
pub(crate) fn shares_with_sockets() -> bool {
    SHARES_WITH_SOCKETS.load(Relaxed)
}

pub(crate) fn always() -> bool {
    ALWAYS.load(Relaxed)
}

/// The smallest copy that is looked at.
pub(crate) fn threshold() -> usize {
    if always() { 16 << 10 } else { 64 << 10 }
}

/// The fewest bytes that are made absent at once.
pub(crate) fn min_span() -> usize {
    threshold() / 2
}
