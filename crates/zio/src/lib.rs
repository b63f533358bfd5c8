//! zIO: a preloadable library that skips large copies, and makes them later if anybody looks.
//!
//! Bytes live in immutable *originals*. The destination of a skipped copy is a *span*: absent pages,
//! and a list of the pieces of originals that they stand for. Output gathers from the originals, and
//! touching a span raises a fault that a thread of ours fills. So an access that zIO does not
//! intercept is merely slow. `docs/guide/zio.md` lists the few exceptions.
//!
//! | Module | Job |
//! |---|---|
//! | `doors` | the C functions that the library exports |
//! | `guard` | telling the program's calls from zIO's own |
//! | `copy`, `input`, `output` | one intercepted call each, from start to end |
//! | `sockets` | the same for tasio's own connections, where originals are the service's chunks |
//! | `persist` | the same for appends under `--persist`, where originals lie in a log |
//! | `buffers` | the buffers of an I/O call, and whether others may stand in for them |
//! | `engine` | the process's state, and the steps that those calls take under its lock |
//! | `space`, `pages`, `userfault` | keeping the kernel's page tables and the index in step |
//! | `handler`, `bare_thread` | the thread that serves faults, and how it is made |
//! | `index`, `content`, `original` | spans, their pieces, and the bytes behind them |
//! | `policy`, `hints` | what is worth eliding, and quick answers without the lock |
//! | `mappings`, `move_safety` | memory that must not be elided, and kernels that must not be asked to |
//! | `signals` | settling everything before a crash handler, a core dump or death |
//! | `critical`, `visit` | the lock, and a quicker way to the index when nobody holds it |
//! | `spin_lock` | the lock for small tables outside the engine |
//! | `threads`, `raw`, `stats` | who else runs, bare system calls, the report |
//!
//! One rule keeps it free of deadlock: **code that holds the lock never touches the program's
//! memory**, since a fault there would wait for the handler, and the handler for the lock.

mod bare_thread;
mod buffers;
mod content;
mod copy;
mod critical;
mod doors;
mod engine;
mod guard;
mod handler;
mod hints;
mod index;
mod input;
mod mappings;
mod move_safety;
mod original;
mod output;
mod pages;
mod persist;
mod policy;
mod raw;
mod signals;
mod sockets;
mod space;
mod spin_lock;
mod stats;
mod threads;
mod userfault;
mod visit;

pub use content::Content;
pub use index::{Index, Shown, Window};

use tasio_interpose::report;

/// A range of addresses.
type Range = std::ops::Range<usize>;

tasio_interpose::library!(start, Zio);

/// Whether the library does more in this process than pass calls on.
#[inline(always)]
fn is_active() -> bool {
    tasio_interpose::is_active(report::Section::Zio)
}

fn start() {
    pages::learn_size();
    policy::configure();
    move_safety::note_malloc_settings();
    doors::start();
    persist::start();
    tasio_interpose::at_exit(|| {
        persist::finish();
        signals::yield_to_fatal_signal();
        sockets::unpin_at_exit();
    });
    report::register(report::Section::Zio, stats::write);
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
}

/// A child would read zeros where its parent has spans, so there must be none.
extern "C" fn before_fork() {
    engine::restore_spans_in_child();
    persist::before_fork();
    sockets::end_privacy();
    std::mem::forget(engine::Pause::begin());
}

extern "C" fn in_parent() {
    engine::Pause::end();
    persist::in_parent();
}

extern "C" fn in_child() {
    engine::reset_in_child();
    signals::reset_in_child();
    sockets::forget_in_child();
    persist::in_child();
    policy::reset();
    stats::reset();
}

/// The part that two ranges share, which may be empty.
fn intersection(a: &Range, b: &Range) -> Range {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// The parts of `whole` outside `parts`, which lie within it in rising order.
fn gaps<'a>(whole: &Range, parts: &'a [Range]) -> impl Iterator<Item = Range> + use<'a> {
    let starts = [whole.start].into_iter().chain(parts.iter().map(|part| part.end));
    let ends = parts.iter().map(|part| part.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty())
}

/// A few ranges, in rising order.
type Ranges = smallvec::SmallVec<[Range; 4]>;

fn total(ranges: &[Range]) -> usize {
    ranges.iter().map(Range::len).sum()
}
