//! `select`, as a `poll`.

use std::ffi::c_int;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, fd_set, pollfd, sigset_t};
use rustix::process::{Resource, getrlimit};
use smallvec::SmallVec;
use tasio_client::Errno;

use crate::buffers::is_plausible;
use crate::outcome::Outcome;
use crate::{parking, poll, table};

/// For each of the three sets, what is asked for and what counts as an answer.
const MEANINGS: [(i16, i16); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

/// Some programs pass their descriptor limit with sets of the usual size. Linux lets them, as it looks no further than
/// the process's table of descriptors goes.
fn is_limit_for_usual_sets(count: usize) -> bool {
    count > libc::FD_SETSIZE
        && table::end() as usize <= libc::FD_SETSIZE
        && getrlimit(Resource::Nofile).current == Some(count as u64)
}

/// The count for a call that goes to the kernel, whose table the parked sockets may have grown.
pub(crate) fn count_for_kernel(count: c_int) -> c_int {
    let is_cut = parking::has_grown_table() && count.try_into().is_ok_and(is_limit_for_usual_sets);
    if is_cut { libc::FD_SETSIZE.try_into().unwrap_or(count) } else { count }
}

/// The program's sets for reading, writing and exceptions. Two may be the same memory.
#[derive(Clone, Copy)]
pub(crate) struct Sets {
    words: [*mut u64; 3],
    count: usize,
}

impl Sets {
    /// The sets, if the library has a descriptor in them.
    ///
    /// # Safety
    /// Each set that is plausible holds `count` bits.
    pub(crate) unsafe fn new(count: c_int, sets: [*mut fd_set; 3]) -> Option<Self> {
        let usable = table::end() != 0 && sets.iter().all(|set| set.is_null() || is_plausible(*set));
        let mut sets =
            Self { words: sets.map(|set| set.cast()), count: count.try_into().ok().filter(|_| usable)? };
        if is_limit_for_usual_sets(sets.count) {
            sets.count = libc::FD_SETSIZE;
        }
        sets.members().any(poll::concerns_us).then_some(sets)
    }

    fn word(&self, set: usize, index: usize) -> u64 {
        // SAFETY: callers keep `index` within `count` bits, for which `new`'s caller vouched.
        if self.words[set].is_null() { 0 } else { unsafe { self.words[set].add(index).read_unaligned() } }
    }

    fn put_word(&self, set: usize, index: usize, word: u64) {
        if !self.words[set].is_null() {
            // SAFETY: as in `word`.
            unsafe { self.words[set].add(index).write_unaligned(word) };
        }
    }

    fn members(&self) -> impl Iterator<Item = c_int> {
        let words = (0..self.count.div_ceil(64))
            .map(|index| (index, (0..3).fold(0, |any, set| any | self.word(set, index))));
        let bits = words.filter(|&(_, any)| any != 0).flat_map(|(index, any)| {
            (0..64).filter(move |bit| any >> bit & 1 != 0).map(move |bit| index * 64 + bit)
        });
        bits.filter(|&fd| fd < self.count).filter_map(|fd| fd.try_into().ok())
    }

    fn events(&self, fd: usize) -> i16 {
        let sets = (0..3).filter(|&set| self.word(set, fd / 64) >> (fd % 64) & 1 != 0);
        sets.fold(0, |events, set| events | MEANINGS[set].0)
    }
}

fn answers(entry: &pollfd) -> impl Iterator<Item = usize> {
    (0..3).filter(|&set| entry.events & MEANINGS[set].0 != 0 && entry.revents & MEANINGS[set].1 != 0)
}

pub(crate) fn select(sets: Sets, timeout: Option<Duration>, mask: *const sigset_t) -> Outcome<usize> {
    let entry = |fd: c_int| pollfd { fd, events: sets.events(fd as usize), revents: 0 };
    let mut entries = SmallVec::<[_; 32]>::from_iter(sets.members().map(entry));
    let began = timeout.map(|_| std::time::Instant::now());
    let mut left = timeout;
    while poll::poll(&mut entries, left, mask)? != 0 && entries.iter().flat_map(answers).next().is_none() {
        if entries.iter().any(|entry| entry.revents & POLLNVAL != 0) {
            break;
        }
        // A hang-up wakes `poll` whatever was asked for. `select` sleeps on, and no more can come of it.
        entries.retain(|entry| entry.revents == 0);
        left = timeout.zip(began).map(|(timeout, began)| timeout.saturating_sub(began.elapsed()));
    }
    if entries.iter().any(|entry| entry.revents & POLLNVAL != 0) {
        return Err(Errno::BADF.into());
    }
    (0..3).for_each(|set| (0..sets.count.div_ceil(64)).for_each(|index| sets.put_word(set, index, 0)));
    let ready = entries.iter().flat_map(|entry| answers(entry).map(|set| (set, entry.fd as usize)));
    Ok(ready.map(|(set, fd)| sets.put_word(set, fd / 64, sets.word(set, fd / 64) | 1 << (fd % 64))).count())
}
