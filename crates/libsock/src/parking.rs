//! Where the kernel sockets of spliced connections are kept: at hidden numbers well above the program's own.
//!
//! Programs size their tables by how many descriptors they have, so hidden ones must not push the program's numbers up,
//! nor use up its limit. When the program's come near, the connections are given back.

use std::ffi::c_int;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, getrlimit};
use tasio_client::KeptFd;
use tasio_interpose::hidden::HiddenFd;

use crate::headroom::Raised;
use crate::kernel::borrow;

/// The lowest number at which a socket is parked. Up to 1,024, the kernel's table of descriptors is no larger than the
/// sets that programs give to `select`.
const MIN_FLOOR: u64 = 512;
/// The program may come to have this many times as many descriptors before it is crowded.
const GROWTH: u64 = 4;

/// A new descriptor of the program's at or above this number is near the parked sockets.
static CROWDED_AT: AtomicI32 = AtomicI32::new(c_int::MAX);
static HIGHEST: AtomicI32 = AtomicI32::new(0);

/// Makes a hidden copy of a socket, unless the program is short of room. It has no number free below `lowest_free`.
pub(crate) fn park(fd: c_int, lowest_free: c_int) -> Option<KeptFd> {
    let limit = getrlimit(Resource::Nofile);
    let [soft, hard] = [limit.current, limit.maximum].map(|limit| limit.unwrap_or(u64::MAX));
    let in_use = u64::from(fd.max(lowest_free).cast_unsigned());
    let floor = (GROWTH * in_use).next_power_of_two().max(MIN_FLOOR).min(hard / 2);
    let crowded_at = floor - floor / 8;
    if in_use >= floor - floor / 4 || floor < MIN_FLOOR / 4 {
        return None;
    }
    let floor = floor.try_into().ok()?;
    let copy = fcntl_dupfd_cloexec(borrow(fd), floor).ok().or_else(|| {
        let _raised = (soft < hard).then(Raised::new)?;
        fcntl_dupfd_cloexec(borrow(fd), floor).ok()
    })?;
    let hidden = HiddenFd::in_place(copy).ok()?;
    CROWDED_AT.fetch_min(crowded_at.try_into().ok()?, Relaxed);
    HIGHEST.fetch_max(std::os::fd::AsRawFd::as_raw_fd(&hidden), Relaxed);
    Some(Box::new(hidden))
}

/// Whether the program, which has just been given this number, needs the room of the parked sockets.
#[inline]
pub(crate) fn is_crowded_by(fd: c_int) -> bool {
    fd >= CROWDED_AT.load(Relaxed)
}

/// Says that the parked sockets are about to be given back.
pub(crate) fn vacate() {
    CROWDED_AT.store(c_int::MAX, Relaxed);
}

/// Whether a socket has been parked beyond the numbers that an `fd_set` holds.
pub(crate) fn has_grown_table() -> bool {
    HIGHEST.load(Relaxed).cast_unsigned() as usize >= libc::FD_SETSIZE
}
