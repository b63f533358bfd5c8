//! Rings of io_uring whose requests the library cannot see. liburing makes its system calls without libc.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;

use tasio_client::{HiddenRings, RingSearch, Urgency, coarse_now};
use tasio_interpose::{hidden, next};
use tasio_queues::system::thread_time;

use crate::kernel::borrow;
use crate::table;

/// Searches take at most one part in this many of a CPU, apart from a first few.
const SHARE: u32 = 100;
const BURST: Duration = Duration::from_millis(200);
/// A search goes this far past the highest number that a socket has had, and looks at no more descriptors than this.
const NUMBERS_BEYOND: c_int = 32;
const MAX_SEARCHED: usize = 1024;

/// While no socket has had a number above this, a search costs less than the take-over that asks for it.
const FEW_NUMBERS: c_int = 64;

/// The numbers of the rings that the last search found, and then -1.
static FOUND: [AtomicI32; 64] = [const { AtomicI32::new(-1) }; _];
/// Until when, in microseconds of the coarse clock, searches have been paid for.
static PAID_UNTIL: AtomicU64 = AtomicU64::new(0);

fn is_ring(fd: c_int) -> bool {
    rustix::fs::readlinkat(rustix::fs::CWD, format!("/proc/self/fd/{fd}"), [])
        .is_ok_and(|link| *link == *c"anon_inode:[io_uring]")
}

/// A ring that the library can see has an entry in the table.
fn search() -> Vec<c_int> {
    let unknown =
        (0..table::end() + NUMBERS_BEYOND).filter(|&fd| table::tag(fd).is_none() && !hidden::is_hidden(fd));
    let open = unknown.filter(|&fd| rustix::io::fcntl_getfd(borrow(fd)).is_ok()).take(MAX_SEARCHED);
    let rings = Vec::from_iter(open.filter(|&fd| is_ring(fd)));
    FOUND.iter().enumerate().for_each(|(index, slot)| slot.store(*rings.get(index).unwrap_or(&-1), Relaxed));
    rings
}

fn search_if_affordable() -> Option<Vec<c_int>> {
    let micros = |time: Duration| u64::try_from(time.as_micros()).unwrap_or(0);
    let (now, burst) = (coarse_now() * 1000, micros(BURST));
    // The whole burst is taken while the search lasts, so that other threads make none meanwhile.
    let take_burst = |paid_until: u64| (paid_until < now + burst).then(|| paid_until.max(now) + burst);
    let paid_until = PAID_UNTIL.fetch_update(Relaxed, Relaxed, take_burst).ok()?;
    let began = thread_time();
    let rings = search();
    PAID_UNTIL.store(paid_until.max(now) + micros(thread_time().saturating_sub(began) * SHARE), Relaxed);
    Some(rings)
}

fn last_found() -> Vec<c_int> {
    FOUND.iter().map(|slot| slot.load(Relaxed)).take_while(|&fd| fd >= 0).collect()
}

/// Whether the process has such a ring, or may make one.
pub(crate) fn exist() -> bool {
    next!(io_uring_queue_init: fn()) as usize != next!(tasio_no_such_symbol: fn()) as usize
        || !search_if_affordable().unwrap_or_else(last_found).is_empty()
}

/// What they are doing.
pub(crate) fn activity(urgency: Urgency) -> RingSearch {
    let rings = match urgency {
        Urgency::Low => Some(search_if_affordable().unwrap_or_else(last_found)),
        Urgency::Normal if table::end() > FEW_NUMBERS => search_if_affordable(),
        Urgency::Normal | Urgency::High => Some(search()),
    };
    let Some(rings) = rings else { return RingSearch::Postponed };
    let mut activity = None;
    for report in rings.iter().flat_map(|ring| std::fs::read_to_string(format!("/proc/self/fdinfo/{ring}"))) {
        let total: &mut HiddenRings = activity.get_or_insert_default();
        let tail = report.lines().find_map(|line| line.strip_prefix("SqTail:")?.trim().parse().ok());
        total.requests += tail.unwrap_or(0);
        total.is_waiting |= report.contains("PollList:\n  op=");
    }
    activity.map_or(RingSearch::Nothing, RingSearch::Found)
}
