//! Settling everything before a signal ends the process, or before a handler that may be reporting a crash.
//!
//! A core dump reads absent pages as zeros, death leaves logged files short, and a crash handler may do
//! anything: Redis's overwrites all anonymous memory, the stacks of zIO's threads included.
//!
//! `dispositions` installs the two `handlers` and hides them from the program. `suspension` keeps zIO stopped while
//! one of the program's own handlers runs, and `alternate_stack` lets a stack overflow be caught.

mod action;
pub(crate) mod alternate_stack;
mod dispositions;
mod handlers;
mod suspension;

use std::sync::atomic::Ordering::SeqCst;

pub(crate) use self::action::{DUMPING, TERMINATING};
pub(crate) use self::dispositions::{around_change, catch, unwrapping, withdraw, wrap};
use self::handlers::IS_DYING;
pub(crate) use self::handlers::{before_abort, yield_to_fatal_signal};
pub(crate) use self::suspension::{CALLBACKS, Callbacks, is_suspended};

/// The other threads' calls and handlers have not come through `fork`.
pub(crate) fn reset_in_child() {
    IS_DYING.store(false, SeqCst);
    dispositions::forget_calls_in_child();
    suspension::forget_in_child();
}
