//! Telling the program's calls from those of zIO, or of a library that zIO is calling.
//!
//! A signal handler can jump out of a blocked read or write, and then nothing is dropped. So the guard records
//! its stack frame, and a call from that frame or an outer one takes it over.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};

use crate::engine;
use crate::signals::{self, alternate_stack};
use crate::sys::{critical, raw};

/// False while other libraries' constructors run before zIO's, and for good if the library is not active.
pub(crate) static HAS_STARTED: AtomicBool = AtomicBool::new(false);

tasio_interpose::initial_exec! {
    /// An address in the stack frame that holds this thread's guard, or zero.
    static GUARD_FRAME: Cell<usize>;
}

/// Marks this thread as inside zIO until dropped.
pub(crate) struct Guard(());

impl Guard {
    /// `None` if the call is zIO's own, or comes from a library or a signal handler that it is calling,
    /// or may come from a crash handler. Such a call goes straight on, and at worst faults.
    #[inline(always)]
    pub(crate) fn enter() -> Option<Self> {
        // Our threads have no thread-local storage to keep a guard in.
        if critical::on_own_stack() || signals::is_suspended() || !HAS_STARTED.load(Relaxed) {
            return None;
        }
        engine::restore_spans_in_child();
        let here = raw::stack_pointer();
        let holder = GUARD_FRAME.with(Cell::get);
        if holder != 0 && (here < holder || alternate_stack::may_be_running()) {
            return None;
        }
        GUARD_FRAME.with(|frame| frame.set(here));
        compiler_fence(SeqCst);
        Some(Self(()))
    }
}

impl Drop for Guard {
    #[inline(always)]
    fn drop(&mut self) {
        compiler_fence(SeqCst);
        GUARD_FRAME.with(|frame| frame.set(0));
    }
}
