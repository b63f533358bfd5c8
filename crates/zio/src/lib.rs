//! zIO: a preloadable library that skips large copies, and makes them later if anybody looks.
//!
//! Bytes live in immutable *originals*. The destination of a skipped copy is a *span*: absent pages,
//! and a list of the pieces of originals that they stand for. Output gathers from the originals, and
//! touching a span raises a fault that a thread of ours fills. So an access that zIO does not
//! intercept is merely slow. `docs/guide/zio.md` lists the few exceptions.
//!
//! Each row uses only those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `exports` | the C functions that the library exports |
//! | `input`, `persist` | a read, and an append under `--persist`, from start to end |
//! | `sockets` | reads and writes on tasio's own connections, where originals may be shared memory |
//! | `copy`, `output`, `buffers` | a copy and a write, and whether a call's buffers may be replaced |
//! | `guard`, `in_flight` | telling the program's calls from zIO's own, and freeing one that was jumped out of |
//! | `engine` | the process's state, its lock, and the thread that serves faults |
//! | `signals` | running zIO's callbacks before a crash handler, a core dump or death |
//! | `spans` | spans and originals, and keeping the kernel's page tables in step with them |
//! | `mappings`, `policy`, `stats` | what may be elided, what is worth eliding, and the counters |
//! | `sys`, `range` | system calls, locks and threads that need no libc, and arithmetic |
//!
//! One rule keeps zIO free of deadlock: **code that holds the engine's lock never touches the program's
//! memory**, since a fault there would wait for the handler, and the handler for the lock.

mod buffers;
mod copy;
mod engine;
mod exports;
mod guard;
mod in_flight;
mod input;
mod mappings;
mod output;
mod persist;
mod policy;
mod range;
mod signals;
mod sockets;
mod spans;
mod stats;
mod sys;

pub use spans::{Busy, Content, Index, Repointed, Window};
use tasio_interpose::report;

use crate::engine::Pause;
use crate::mappings::move_safety;
use crate::sys::pages;

tasio_interpose::library!(start, Zio);
tasio_interpose::bind_late!(next => process_vm_readv, pthread_testcancel);

fn start() {
    pages::learn_size();
    policy::configure();
    move_safety::note_malloc_settings();
    let _ = signals::CALLBACKS.set(signals::Callbacks {
        restore_spans_in_child: engine::restore_spans_in_child,
        suspend: || {
            std::mem::forget(Pause::begin_cheaply());
            persist::suspend();
        },
        resume: || {
            persist::resume();
            Pause::end();
        },
        before_death: || {
            std::mem::forget(Pause::begin());
            persist::finish();
        },
    });
    engine::prepare_for_unreported_forks();
    exports::start();
    persist::start();
    tasio_interpose::at_exit(|| {
        persist::finish();
        signals::yield_to_fatal_signal();
        sockets::unpin_at_exit();
    });
    report::register(report::Section::Zio, write_report);
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
}

fn write_report(fields: &mut report::Fields) {
    for (name, count) in stats::all(persist::was_asked_for()) {
        fields.number(name, count);
    }
    if let Some(reason) = persist::last_obstacle() {
        fields.text("not_logged", reason);
    }
    if let Some(reason) = engine::why_off() {
        fields.text("off", reason);
    }
}

/// A child would read zeros where its parent has spans, so there must be none.
extern "C" fn before_fork() {
    engine::restore_spans_in_child();
    persist::before_fork();
    sockets::note_sharing();
    std::mem::forget(Pause::begin());
}

extern "C" fn in_parent() {
    Pause::end();
    persist::resume();
}

extern "C" fn in_child() {
    engine::reset_in_child();
    signals::reset_in_child();
    sockets::forget_in_child();
    persist::in_child();
    policy::reset();
    stats::reset();
}
