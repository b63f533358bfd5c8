//! Which descriptor numbers have a call under way in the kernel.
//!
//! A take-over and its end change the file at a number. A call that had already chosen the kernel would then find the
//! wrong file, or sleep where no bytes will come. So the change waits for a moment with no such call, and keeps new
//! ones out.

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};

use smallvec::SmallVec;

use crate::{slots, table};

/// A word has the count of calls, two flags, and a generation. A call that is cancelled or jumps away is never
/// uncounted, so each new socket starts a new generation.
const COUNT: u32 = (1 << 18) - 1;
const LOCKED: u32 = 1 << 18;
const POLLED: u32 = 1 << 19;
const GENERATION: u32 = 1 << 20;

#[inline]
fn word(fd: c_int) -> &'static AtomicU32 {
    &slots::of(fd).usage
}

/// A call that is under way. It has no destructor, since cancellation may unwind through its holder.
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct InUse {
    fd: c_int,
    generation: u32,
}

/// Counts a call on a number that has an entry, once no change is under way. The caller must then read the entry again.
#[inline]
pub(crate) fn enter(fd: c_int) -> InUse {
    loop {
        match word(fd).fetch_update(AcqRel, Relaxed, |word| (word & LOCKED == 0).then(|| word + 1)) {
            Ok(word) => return InUse { fd, generation: word / GENERATION },
            Err(_) => table::pause(),
        }
    }
}

impl InUse {
    #[inline]
    pub(crate) fn leave(self) {
        let is_current = |word: u32| word / GENERATION == self.generation && word & COUNT != 0;
        let _ = word(self.fd).fetch_update(Release, Relaxed, |word| is_current(word).then(|| word - 1));
    }
}

/// Runs a call on a number, which stands for the same file throughout.
#[inline]
pub(crate) fn during<R>(fd: c_int, call: impl FnOnce() -> R) -> R {
    if !table::tag(fd).is_some_and(table::Tag::may_change) {
        return call();
    }
    let in_use = enter(fd);
    let result = call();
    in_use.leave();
    result
}

/// Forgets the calls on whatever this number stood for before.
pub(crate) fn renew(fd: c_int) {
    let _ = word(fd).fetch_update(Release, Relaxed, |word| {
        Some((word / GENERATION).wrapping_add(1).wrapping_mul(GENERATION))
    });
}

/// Notes that the program waits for this number through `poll` or `select`.
#[inline]
pub(crate) fn note_poll(fd: c_int) {
    if word(fd).load(Relaxed) & POLLED == 0 {
        word(fd).fetch_or(POLLED, Relaxed);
    }
}

/// Whether it has done so since this was last asked.
pub(crate) fn take_polled(fd: c_int) -> bool {
    word(fd).fetch_and(!POLLED, Relaxed) & POLLED != 0
}

/// Numbers that have no call under way, and get none until this is dropped.
pub(crate) struct Idle(pub(crate) SmallVec<[c_int; 2]>);

impl Idle {
    pub(crate) fn try_lock(numbers: impl Iterator<Item = c_int>) -> Option<Self> {
        let mut idle = Self(SmallVec::new());
        for fd in numbers {
            word(fd)
                .fetch_update(AcqRel, Relaxed, |word| (word & (COUNT | LOCKED) == 0).then_some(word | LOCKED))
                .ok()?;
            idle.0.push(fd);
        }
        Some(idle)
    }
}

impl Drop for Idle {
    fn drop(&mut self) {
        for &fd in &self.0 {
            word(fd).fetch_and(!LOCKED, Release);
        }
    }
}
