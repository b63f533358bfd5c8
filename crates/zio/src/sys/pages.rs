//! Page arithmetic, and what the kernel says about pages.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MsyncFlags};
use tasio_interpose::syscall;

use super::{libraries, raw};
use crate::range::Range;

static SIZE: AtomicUsize = AtomicUsize::new(4096);

pub(crate) fn learn_size() {
    SIZE.store(tasio_interpose::page_size(), Relaxed);
}

#[inline]
pub(crate) fn size() -> usize {
    SIZE.load(Relaxed)
}

pub(crate) fn round_down(address: usize) -> usize {
    address & !(size() - 1)
}

fn round_up(address: usize) -> usize {
    round_down(address.saturating_add(size() - 1))
}

/// The page that holds `address`.
pub(crate) fn around(address: usize) -> Range {
    round_down(address)..round_down(address) + size()
}

/// The whole pages inside `range`.
pub(crate) fn within(range: &Range) -> Range {
    round_up(range.start)..round_down(range.end).max(round_up(range.start))
}

/// The pages that `range` touches.
pub(crate) fn covering(range: &Range) -> Range {
    round_down(range.start)..round_up(range.end)
}

/// How many bytes of `pages` are in memory.
pub(crate) fn resident(pages: &Range) -> usize {
    let mut flags = vec![0u8; pages.len() / size()];
    // SAFETY: there is one flag for each page. Those that are not mapped stay zero.
    let _ = unsafe { syscall!(SYS_mincore, pages.start, pages.len(), flags.as_mut_ptr()) };
    flags.iter().filter(|&flag| flag & 1 != 0).count() * size()
}

/// # Safety
/// Nothing relies on bytes that the advice would change.
pub(crate) unsafe fn advise(pages: &Range, advice: Advice) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    unsafe { mm::madvise(ptr::with_exposed_provenance_mut(pages.start), pages.len(), advice) }
}

/// Takes the faults that writing to each of `pages` would, without changing a byte.
pub(crate) fn prepare_for_writing(pages: &Range) -> Result<(), Errno> {
    // SAFETY: this advice changes no contents.
    unsafe { advise(pages, Advice::LinuxPopulateWrite) }
}

/// Whether any of `range` is locked in memory.
pub(crate) fn is_locked(range: &Range) -> bool {
    let pages = covering(range);
    let start = ptr::with_exposed_provenance_mut(pages.start);
    // SAFETY: with these flags Linux does nothing but refuse a mapping that is locked.
    unsafe { mm::msync(start, pages.len(), MsyncFlags::ASYNC | MsyncFlags::INVALIDATE) == Err(Errno::BUSY) }
}

/// Sets whether the child of a `fork` is to have a mapping at `pages`.
pub(crate) fn set_inherited(pages: &Range, is_inherited: bool) -> Result<(), Errno> {
    let advice = if is_inherited { Advice::LinuxDoFork } else { Advice::LinuxDontFork };
    // SAFETY: this advice changes no contents.
    unsafe { advise(pages, advice) }
}

/// Sets whether a core dump is to hold `pages`.
pub(crate) fn set_dumped(pages: &Range, is_dumped: bool) -> Result<(), Errno> {
    let advice = if is_dumped { Advice::LinuxDoDump } else { Advice::LinuxDontDump };
    // SAFETY: this advice changes no contents.
    unsafe { advise(pages, advice) }
}

/// Whether any of `range` seems to be on the calling thread's stack, where later calls would fault on it.
pub(crate) fn on_callers_stack(range: &Range) -> bool {
    const MAX_STACK: usize = 16 << 20;
    let here = raw::stack_pointer();
    // libc keeps its record of a thread at the top of that thread's stack, except for the first thread.
    let top = Some(libraries::this_thread()).filter(|&record| record > here).unwrap_or(usize::MAX);
    range.end > here.saturating_sub(size()) && range.start < top.min(here + MAX_STACK)
}

/// Makes libc's record of the first thread a mapping of its own.
///
/// The record has the thread's `rseq` area, and the kernel kills a thread that it preempts while that holds nonsense. A
/// crash handler that tests memory overwrites a mapping at a time. Loading any more libraries can join the record to a
/// large one, which would make that moment far longer.
pub(crate) fn set_thread_record_apart() {
    const RECORD_LEN: usize = 2400;
    if rustix::thread::gettid() == rustix::process::getpid() {
        let record = libraries::this_thread();
        // SAFETY: this advice changes no byte.
        let _ = unsafe { advise(&covering(&(record..record.saturating_add(RECORD_LEN))), Advice::Random) };
    }
}
