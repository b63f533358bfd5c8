//! Keeping zIO stopped while one of the program's signal handlers runs.
//!
//! Virtual machines and garbage collectors handle faults as a matter of course, so zIO resumes when the
//! handler returns. If it jumps away instead, zIO resumes when its thread is next seen elsewhere on the stack.
//!
//! The state is in `.data`, which a file backs. A crash handler that tests anonymous memory therefore leaves
//! it alone, and the exported functions read nothing else until the handler is done.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::alternate_stack;
use crate::sys::{libraries, raw};

/// The most stack that a handler is taken to use, in bytes.
const MAX_HANDLER_DEPTH: usize = 16 << 20;

/// What the rest of zIO does for signals. Until these are set it has no span or log to lose.
pub(crate) struct Callbacks {
    /// Returns true if the process was a child that lacked its spans.
    pub(crate) restore_spans_in_child: fn() -> bool,
    /// Fills every span, closes the log and ends zIO's threads, until `resume` has been called as often.
    pub(crate) suspend: fn(),
    pub(crate) resume: fn(),
    /// Does the same for good.
    pub(crate) before_death: fn(),
}

pub(crate) static CALLBACKS: OnceLock<Callbacks> = OnceLock::new();

/// One handler that is running, as far as is known.
struct Slot {
    /// Its `pthread_t`, or zero.
    thread: AtomicUsize,
    /// An address in the stack frame from which it was called.
    frame: AtomicUsize,
}

#[unsafe(link_section = ".data")]
static SLOTS: [Slot; 64] = [const { Slot { thread: AtomicUsize::new(0), frame: AtomicUsize::new(0) } }; 64];
/// A bit for each slot that is in use.
#[unsafe(link_section = ".data")]
static IN_USE: AtomicU64 = AtomicU64::new(0);

/// While one of these exists there is no span, no logged file and no thread of zIO's.
pub(super) struct Suspension {
    /// Without a slot, a jump leaves zIO stopped for good.
    slot: Option<usize>,
    frame: usize,
}

impl Suspension {
    #[inline(always)]
    pub(super) fn begin() -> Option<Self> {
        let frame = raw::stack_pointer();
        end_abandoned(frame);
        (CALLBACKS.get()?.suspend)();
        let lowest_free = |in_use: u64| Some(in_use | 1u64.checked_shl(in_use.trailing_ones())?);
        let before = IN_USE.fetch_update(SeqCst, SeqCst, lowest_free);
        let slot = before.ok().map(|in_use| in_use.trailing_ones() as usize);
        if let Some(slot) = slot {
            SLOTS[slot].frame.store(frame, SeqCst);
            SLOTS[slot].thread.store(libraries::this_thread(), SeqCst);
        }
        Some(Self { slot, frame })
    }
}

impl Drop for Suspension {
    fn drop(&mut self) {
        if let Some(index) = self.slot {
            let Slot { thread, frame } = &SLOTS[index];
            // A handler that switched stacks has been taken for one that jumped, and is ended already.
            if frame.load(SeqCst) != self.frame
                || thread.compare_exchange(libraries::this_thread(), 0, SeqCst, SeqCst).is_err()
            {
                return;
            }
            IN_USE.fetch_and(!(1 << index), SeqCst);
        }
        if let Some(callbacks) = CALLBACKS.get() {
            (callbacks.resume)();
        }
    }
}

/// Ends the suspensions of handlers that this thread, whose stack is now at `here`, has jumped out of.
#[cold]
fn end_abandoned(here: usize) {
    let in_use = IN_USE.load(SeqCst);
    let thread = libraries::this_thread();
    for (index, slot) in SLOTS.iter().enumerate().filter(|(index, _)| in_use >> index & 1 != 0) {
        let frame = slot.frame.load(SeqCst);
        let is_inside = || (frame.saturating_sub(MAX_HANDLER_DEPTH)..frame).contains(&here);
        // On the alternate stack, this may be a second handler that has interrupted the first.
        if slot.thread.load(SeqCst) == thread && !is_inside() && !alternate_stack::may_be_running() {
            drop(Suspension { slot: Some(index), frame });
        }
    }
}

/// Whether some handler may still be running, so that the exported functions must pass every call straight on.
#[inline]
pub(crate) fn is_suspended() -> bool {
    IN_USE.load(SeqCst) != 0 && {
        end_abandoned(raw::stack_pointer());
        IN_USE.load(SeqCst) != 0
    }
}

pub(super) fn forget_in_child() {
    if IN_USE.load(SeqCst) != 0 {
        SLOTS.iter().for_each(|slot| slot.thread.store(0, SeqCst));
        IN_USE.store(0, SeqCst);
    }
}
