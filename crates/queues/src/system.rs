//! The clock, the CPU and the page size, from libc.
//!
//! `rustix` would ask the kernel where the vDSO is, and crash under valgrind, which has taken that away.

use std::time::Duration;

#[inline]
fn read_clock(clock: libc::clockid_t) -> libc::timespec {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time
}

fn time_on(clock: libc::clockid_t) -> Duration {
    let time = read_clock(clock);
    Duration::new(time.tv_sec.cast_unsigned(), time.tv_nsec.try_into().unwrap_or(0))
}

/// The monotonic clock, which every process reads alike.
pub fn monotonic_time() -> Duration {
    time_on(libc::CLOCK_MONOTONIC)
}

/// The CPU time that this thread has used.
pub fn thread_time() -> Duration {
    time_on(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// A clock in milliseconds that is cheap to read, and moves only at the kernel's ticks.
#[inline]
pub fn coarse_now() -> u64 {
    let time = read_clock(libc::CLOCK_MONOTONIC_COARSE);
    (time.tv_sec * 1000 + time.tv_nsec / 1_000_000).cast_unsigned()
}

/// The CPU that this thread is on, or zero if the kernel does not say.
#[inline]
pub fn current_cpu() -> u32 {
    // SAFETY: it has no preconditions.
    unsafe { libc::sched_getcpu() }.try_into().unwrap_or(0)
}

/// The size of a page.
pub fn page_size() -> usize {
    // SAFETY: it has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).expect("a page has a size")
}
