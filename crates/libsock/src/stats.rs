//! The process's table of [`Stats`], which `tasio stat`, `compare` and `doctor --pid` read.
//!
//! It is made with the first connection, and stays at that address. When a session opens, a part of the session's context
//! is mapped in its place.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use tasio_client::{Direction, Fallback};
use tasio_queues::ContextMemory;
use tasio_queues::stats::{Cause, ConnectionKey, Path, Stats, Status};

use crate::client::CLIENT;
use crate::thread;

static TABLE: AtomicPtr<Stats> = AtomicPtr::new(null_mut());

#[inline(always)]
pub(crate) fn get() -> Option<&'static Stats> {
    // SAFETY: a table is never unmapped, and any bytes are one.
    unsafe { TABLE.load(Acquire).as_ref() }
}

/// # Safety
/// `address` is that of the table, or null for a new one.
unsafe fn map_zeros(address: *mut c_void) -> Option<*mut Stats> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    let flags = if address.is_null() { flags } else { flags | MapFlags::FIXED };
    // SAFETY: only the table is replaced.
    unsafe {
        let start =
            mm::mmap_anonymous(address, Stats::LEN, ProtFlags::READ | ProtFlags::WRITE, flags).ok()?;
        // A huge page would make the first row cost 2 MiB.
        _ = [Advice::LinuxDontDump, Advice::LinuxNoHugepage]
            .map(|advice| mm::madvise(start, Stats::LEN, advice));
        Some(start.cast())
    }
}

/// A process that limits its memory or its system calls gets no table.
fn get_or_make() -> Option<&'static Stats> {
    if get().is_none() && CLIENT.shut_out().is_none() {
        // SAFETY: the mapping is a new one, which nothing else knows of if another thread has been first.
        unsafe {
            let new = map_zeros(null_mut())?;
            if TABLE.compare_exchange(null_mut(), new, AcqRel, Acquire).is_err() {
                let _ = mm::munmap(new.cast(), Stats::LEN);
            }
        }
    }
    get()
}

/// Moves the table into a new session's context. What other threads count meanwhile is lost.
pub(crate) fn share(context: &ContextMemory, file: BorrowedFd<'_>) {
    let Some(stats) = get_or_make() else { return };
    stats.copy_to(context.stats());
    let (start, access) = (TABLE.load(Acquire).cast(), ProtFlags::READ | ProtFlags::WRITE);
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: only the table is replaced, in one step, by memory whose size is sealed.
    unsafe {
        match mm::mmap(start, Stats::LEN, access, flags, file, ContextMemory::STATS_OFFSET as u64) {
            Ok(_) => _ = mm::madvise(start, Stats::LEN, Advice::LinuxDontDump),
            Err(_) => TABLE.store(null_mut(), Release),
        }
    }
}

/// The connections that a child is about to inherit, and whether each is its own to count. Its parent may change the table
/// before the child could read it.
pub(crate) struct Inherited(Vec<(c_int, Status, bool)>);

impl Inherited {
    pub(crate) fn take() -> Self {
        let of =
            |stats: &Stats| stats.statuses().map(|(fd, status)| (fd, status, stats.hand_over(fd))).collect();
        Self(get().map(of).unwrap_or_default())
    }

    /// Gives the child a table of its own, in which nothing has been counted.
    pub(crate) fn start_child(self) {
        let old = TABLE.swap(null_mut(), AcqRel);
        // SAFETY: it is the table's address, and this is the child's only thread.
        let renew = || unsafe { map_zeros(old.cast()) };
        if let Some(new) = (!old.is_null() && !CLIENT.is_sandboxed()).then(renew).flatten() {
            TABLE.store(new, Release);
            for (fd, status, is_own) in self.0 {
                set(fd, status);
                get().filter(|_| !is_own).inspect(|stats| stats.mark_as_copy(fd));
            }
        }
    }
}

/// Counts the result of a call that reads or writes, unless the descriptor turns out to be no connection.
#[inline(always)]
pub(crate) fn count(fd: c_int, moved: Option<(Direction, usize)>, is_surely_connection: bool) {
    if let Some((direction, bytes @ 1..)) = moved
        && let Some(stats) = get().filter(|stats| is_surely_connection || stats.is_open(fd))
    {
        stats.count(fd, direction == Direction::Out, bytes);
    }
}

fn set(fd: c_int, status: Status) {
    get_or_make().inspect(|stats| stats.set(fd, status));
}

pub(crate) fn on_kernel(fd: c_int, cause: Cause) {
    set(fd, Status { path: Path::Kernel, cause, key: None });
}

/// Notes a connection that gets no entry in the table of descriptors, since it can never be accelerated.
pub(crate) fn left_for_good(fd: c_int, reason: Fallback) {
    on_kernel(fd, reason.cause());
}

pub(crate) fn accelerated(fd: c_int, path: Path, key: ConnectionKey) {
    set(fd, Status { path, cause: Cause::default(), key: Some(key) });
}

/// The number has been closed, or stands for something else.
#[inline]
pub(crate) fn close(fd: c_int) {
    if let Some(stats) = get().filter(|stats| stats.is_open(fd) && !thread::is_vfork_child()) {
        stats.close(fd);
    }
}

pub(crate) fn close_between(first: u32, last: u32) {
    let open = get().into_iter().flat_map(Stats::statuses);
    open.filter(|(fd, _)| (first..=last).contains(&fd.cast_unsigned())).for_each(|(fd, _)| close(fd));
}

/// Follows the making of a duplicate, whatever the number stood for before.
pub(crate) fn duplicate(old: c_int, new: c_int, is_followed: bool) {
    // A number that has an entry has been given its row with that.
    if !is_followed {
        close(new);
    }
    if let Some((stats, status)) = get().and_then(|stats| Some((stats, stats.status(old)?))) {
        stats.set(new, status);
        stats.mark_as_copy(new);
    }
}
