//! The way into the library and out again, which every exported function shares.
//!
//! A call inside behaves as a system call does: no signal handler runs in the middle of it, and no
//! cancellation unwinds it. Both happen on the way out, when nothing is held.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tasio_client::Errno;
use tasio_interpose::{Guard, errno};

use crate::outcome::{Outcome, Stop};
use crate::{cancel, deferred, thread};

/// Whether the library does more in this process than pass calls on.
#[inline(always)]
pub(crate) fn is_active() -> bool {
    tasio_interpose::is_active(tasio_interpose::report::Section::Tcp)
}

/// Runs `work` inside the library, unless the thread is there already.
#[inline(always)]
pub(crate) fn inside<T>(work: impl FnOnce() -> T) -> Option<T> {
    if Guard::is_held() {
        return None;
    }
    cancel::shield(true);
    let guard = Guard::enter()?;
    let result = errno::preserved(|| catch_unwind(AssertUnwindSafe(work)).map_err(drop));
    drop(guard);
    cancel::shield(false);
    deferred::deliver();
    result.ok()
}

/// Like [`inside`], for work that changes the table, which a `vfork` child must leave alone.
#[inline(always)]
pub(crate) fn inside_own_process<T>(work: impl FnOnce() -> T) -> Option<T> {
    if thread::is_vfork_child() { None } else { inside(work) }
}

/// Makes one call, and gives what to return to the program, or nothing if libc must make it.
///
/// After a panic that is the kernel's answer for an unconnected socket, which is an error.
#[inline(always)]
pub(crate) fn call<R: TryFrom<usize> + From<i8>>(mut work: impl FnMut() -> Outcome<usize>) -> Option<R> {
    loop {
        let outcome = inside_own_process(|| match work() {
            Err(Stop::Restartable) if !deferred::all_restart() => Err(Stop::Error(Errno::INTR)),
            outcome => outcome,
        });
        match outcome? {
            Ok(count) => return Some(count.try_into().unwrap_or_else(|_| errno::fail(Errno::OVERFLOW))),
            Err(Stop::Error(error)) => return Some(errno::fail(error)),
            Err(Stop::Pass) => return None,
            Err(Stop::Restartable) => {}
            Err(Stop::Cancelled) => cancel::act(),
        }
    }
}
