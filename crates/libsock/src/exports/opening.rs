//! Calls that give out descriptor numbers which are none of our business.
//!
//! A program can close a socket by a bare system call, which the library does not see. If the number were still
//! taken for the connection when it is next given out, bytes meant for a file would reach the peer.

use std::ffi::c_int;

use crate::table::Tag;
use crate::takeover::{self, Switching};
use crate::{entry, parking, stats, table, unseen_close};

/// The kernel has just given out this number, so anything that we have for it was closed unseen.
#[inline]
pub(super) fn forget_stale(fd: c_int) -> c_int {
    if let Some(tag) = table::tag(fd) {
        if tag == Tag::Kernel || tag == Tag::Spliced {
            unseen_close::note();
        }
        entry::inside_own_process(|| table::set(fd, None));
    }
    stats::close(fd);
    make_room(fd)
}

/// Gives the parked sockets back, if the program's numbers have come near theirs with this one.
#[inline]
pub(super) fn make_room(fd: c_int) -> c_int {
    if parking::is_crowded_by(fd) {
        entry::inside_own_process(|| takeover::give_back_all(&Switching::lock()));
    }
    fd
}

/// # Safety
/// If the call succeeded, it has written two numbers at `pair`.
unsafe fn forget_pair(result: c_int, pair: *mut [c_int; 2]) -> c_int {
    if result == 0 {
        // SAFETY: the caller vouches for it.
        _ = unsafe { pair.read_unaligned() }.map(forget_stale);
    }
    result
}

// No argument is looked at, so each function is declared with as many words as any of its row takes.
exports! {
    fn open | open64 | __open_2 | __open64_2 | openat | openat64 | __openat_2 | __openat64_2 | creat | creat64
        | mkstemp | mkstemp64 | mkostemp | mkostemp64 | memfd_create | shm_open | eventfd | timerfd_create
        (a: usize, b: usize, c: usize, d: usize) -> c_int = |real| forget_stale(real());

    fn pipe | pipe2(pair: *mut [c_int; 2], flags: c_int) -> c_int = |real| forget_pair(real(), pair);

    fn socketpair(domain: c_int, kind: c_int, protocol: c_int, pair: *mut [c_int; 2]) -> c_int = |real|
        forget_pair(real(), pair);

    fn fopen | fopen64 | tmpfile | tmpfile64(a: usize, b: usize) -> *mut libc::FILE = |real| {
        let stream = real();
        if !stream.is_null() && table::end() != 0 {
            forget_stale(libc::fileno(stream));
        }
        stream
    };
}
