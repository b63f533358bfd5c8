//! Rings of io_uring whose requests the library cannot see. liburing makes its system calls without libc.

use std::ffi::c_int;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tasio_client::HiddenRings;
use tasio_interpose::next;

use crate::kernel;
use crate::table::{self, Tag};

/// A search looks at every descriptor. Searches take at most this share of the time, after a first few.
const SHARE: u32 = 100;
const BURST: Duration = Duration::from_millis(200);

/// The rings that the last search found, and the time until which searches have been paid for. It is only ever tried,
/// since a forked child may find it locked for good.
static FOUND: Mutex<(Vec<c_int>, Option<Instant>)> = Mutex::new((Vec::new(), None));

fn search() -> Vec<c_int> {
    let mut rings = kernel::descriptors_of_kind(b"anon_inode:[io_uring]").unwrap_or_default();
    rings.retain(|&fd| table::tag(fd) != Some(Tag::Ring));
    rings
}

fn rings() -> Vec<c_int> {
    let Ok(mut found) = FOUND.try_lock() else { return search() };
    let began = Instant::now();
    let paid_until = found.1.map_or(began, |paid_until| paid_until.max(began));
    if paid_until < began + BURST {
        *found = (search(), Some(paid_until + began.elapsed() * SHARE));
    }
    found.0.clone()
}

/// Whether the process has such a ring, or may make one.
pub(crate) fn exist() -> bool {
    next!(io_uring_queue_init: fn()) as usize != next!(tasio_no_such_symbol: fn()) as usize
        || !rings().is_empty()
}

/// What they are doing, if there are any.
pub(crate) fn activity() -> Option<HiddenRings> {
    let mut activity = None;
    for report in rings().iter().flat_map(|ring| std::fs::read_to_string(format!("/proc/self/fdinfo/{ring}")))
    {
        let total: &mut HiddenRings = activity.get_or_insert_default();
        let tail = report.lines().find_map(|line| line.strip_prefix("SqTail:")?.trim().parse().ok());
        total.requests += tail.unwrap_or(0);
        total.is_waiting |= report.contains("PollList:\n  op=");
    }
    activity
}
