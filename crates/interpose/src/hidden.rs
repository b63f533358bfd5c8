//! Descriptors that belong to tasio, kept out of the program's way.
//!
//! Every library's exports protect the hidden descriptors of all of them:
//!
//! | Function | Does |
//! |---|---|
//! | `close` | fails with `EBADF` if [`is_hidden`] |
//! | `close_range`, `closefrom` | passes on each of the [`visible_ranges`], as [`close_visible`] does |
//! | `dup2`, `dup3` | calls [`move_aside`] on the target first |
//!
//! Nothing here locks, allocates or changes `errno`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};

use rustix::io::{Errno, FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use rustix::process::{Resource, getrlimit};

use crate::shared::SHARED;

const SLOTS: usize = 1 << 16;
/// Linux's default for `fs.nr_open`. Untouched entries take no memory.
const NUMBERS: usize = 1 << 20;
/// The few that every process has stay under this. A higher one would grow the descriptor table, and then
/// `select(getdtablesize(), ...)` would run past the end of an `fd_set`.
const CEILING: RawFd = 1024;

#[derive(zerocopy::FromZeros)]
#[repr(C)]
pub(crate) struct Table {
    /// No slot before this index is free. It is a hint.
    first_free: AtomicUsize,
    /// No number at or past this has ever been hidden.
    end: AtomicUsize,
    /// The complement of each descriptor's number, so that zero means free.
    slots: [AtomicI32; SLOTS],
    /// For each number, one more than its slot, or zero.
    numbers: [AtomicU32; NUMBERS],
}

impl Table {
    #[inline]
    fn slot_of(&self, fd: RawFd) -> Option<&AtomicI32> {
        self.slots.get((self.numbers.get(fd.cast_unsigned() as usize)?.load(SeqCst) as usize).checked_sub(1)?)
    }

    fn set_slot(&self, fd: RawFd, entry: u32) {
        let number = fd.cast_unsigned() as usize;
        if let Some(slot) = self.numbers.get(number) {
            self.end.fetch_max(number + 1, SeqCst);
            slot.store(entry, SeqCst);
        }
    }

    fn lowest_from(&self, first: u32) -> Option<u32> {
        let numbers = self.numbers[..self.end.load(SeqCst)].get(first as usize..)?;
        (first..).zip(numbers).find(|(_, slot)| slot.load(SeqCst) != 0).map(|(fd, _)| fd)
    }
}

/// An owned, close-on-exec descriptor at a high number, which the program cannot close.
///
/// The number changes if the program claims it with `dup2`, so ask for it at each use.
#[derive(Debug)]
pub struct HiddenFd {
    slot: usize,
}

impl HiddenFd {
    /// Hides `fd`. It keeps its number if no high one is free.
    ///
    /// # Errors
    /// As [`Self::in_place`].
    pub fn new(fd: OwnedFd) -> Result<Self, Errno> {
        let fd = match duplicate_high(fd.as_fd()) {
            Some(high) => {
                close(fd);
                high
            }
            None => {
                // This fails only for a closed descriptor.
                let _ = fcntl_setfd(&fd, FdFlags::CLOEXEC);
                fd
            }
        };
        Self::in_place(fd)
    }

    /// Hides a close-on-exec descriptor at the number that it has.
    ///
    /// # Errors
    /// `EMFILE` if 65,536 descriptors are hidden already, or the number is past Linux's usual limit.
    pub fn in_place(fd: OwnedFd) -> Result<Self, Errno> {
        let table = &SHARED.hidden;
        let number = fd.as_raw_fd();
        let claim = |&slot: &usize| {
            table.slots[slot].load(SeqCst) == 0
                && table.slots[slot].compare_exchange(0, !number, SeqCst, SeqCst).is_ok()
        };
        let first = table.first_free.load(SeqCst);
        let fits = (number.cast_unsigned() as usize) < NUMBERS;
        let Some(slot) = fits.then(|| (first..SLOTS).chain(0..first).find(claim)).flatten() else {
            close(fd);
            return Err(Errno::MFILE);
        };
        table.first_free.store(slot + 1, SeqCst);
        table.set_slot(fd.into_raw_fd(), u32::try_from(slot + 1).unwrap_or(0));
        Ok(Self { slot })
    }

    /// Stops hiding the descriptor, and returns it at its present number.
    pub fn into_owned(self) -> OwnedFd {
        std::mem::ManuallyDrop::new(self).unlist()
    }

    fn unlist(&self) -> OwnedFd {
        let number = !SHARED.hidden.slots[self.slot].swap(0, SeqCst);
        SHARED.hidden.set_slot(number, 0);
        SHARED.hidden.first_free.fetch_min(self.slot, SeqCst);
        // SAFETY: the slot owned the descriptor, and has just been emptied.
        unsafe { OwnedFd::from_raw_fd(number) }
    }

    /// Keeps the descriptor hidden for good, and returns a name for it that every library understands.
    pub(crate) fn leak(self) -> usize {
        std::mem::ManuallyDrop::new(self).slot
    }
}

/// The descriptor in a slot that is in use.
#[inline]
pub(crate) fn in_slot<'a>(slot: usize) -> BorrowedFd<'a> {
    // SAFETY: a slot in use holds an open descriptor.
    unsafe { BorrowedFd::borrow_raw(!SHARED.hidden.slots[slot].load(SeqCst)) }
}

impl AsFd for HiddenFd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        in_slot(self.slot)
    }
}

impl AsRawFd for HiddenFd {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for HiddenFd {
    fn drop(&mut self) {
        close(self.unlist());
    }
}

/// Closes by a bare system call, since dropping an `OwnedFd` would call our own `close`.
pub(crate) fn close(fd: OwnedFd) {
    // SAFETY: we own the descriptor.
    unsafe { rustix::io::close(fd.into_raw_fd()) }
}

/// Duplicates `fd` near the ceiling or the descriptor limit, whichever is lower, working down from there.
fn duplicate_high(fd: BorrowedFd<'_>) -> Option<OwnedFd> {
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| RawFd::try_from(limit).ok());
    let top = limit.map_or(CEILING, |limit| limit.min(CEILING));
    let floors = [32, 128, 512].into_iter().map(|room| (top - room).max(top / 2).max(3));
    floors.filter_map(|floor| fcntl_dupfd_cloexec(fd, floor).ok()).find_map(|high| {
        // A program that has passed the ceiling has grown the table itself.
        if high.as_raw_fd() < top || fd.as_raw_fd() >= top {
            return Some(high);
        }
        close(high);
        None
    })
}

/// Whether `fd` is hidden by any library. This is a single load.
#[inline]
pub fn is_hidden(fd: RawFd) -> bool {
    SHARED.hidden.slot_of(fd).is_some()
}

/// The parts of `first..=last` that hold no hidden descriptor, as inclusive pairs in rising order.
///
/// A backward range comes out as it went in, for the kernel to refuse.
pub fn visible_ranges(first: u32, last: u32) -> impl Iterator<Item = (u32, u32)> {
    let mut rest = Some(first);
    std::iter::from_fn(move || {
        loop {
            let from = rest.take()?;
            let Some(hidden) = SHARED.hidden.lowest_from(from).filter(|&fd| fd <= last) else {
                return Some((from, last));
            };
            rest = (hidden < last).then_some(hidden + 1);
            if hidden > from {
                return Some((from, hidden - 1));
            }
        }
    })
}

/// Calls `close_range` on each of the [`visible_ranges`], and gives the first result that is not zero.
pub fn close_visible(first: u32, last: u32, close_range: impl Fn(u32, u32) -> i32) -> i32 {
    let mut results = visible_ranges(first, last).map(|(first, last)| close_range(first, last));
    results.find(|&result| result != 0).unwrap_or(0)
}

/// Frees the number `fd` for the program, if it is hidden.
///
/// In a `vfork` child this does nothing: the list describes the parent's descriptors.
///
/// # Errors
/// `EMFILE` if no other number is free. The export must then fail.
pub fn move_aside(fd: RawFd) -> Result<(), Errno> {
    let table = &SHARED.hidden;
    let Some(slot) = table.slot_of(fd).filter(|_| !crate::borrows_memory()) else { return Ok(()) };
    // SAFETY: the number was open just now. If its owner has closed it since, the exchange below fails.
    let old = unsafe { BorrowedFd::borrow_raw(fd) };
    let new = match duplicate_high(old).map_or_else(|| fcntl_dupfd_cloexec(old, 3), Ok) {
        Ok(new) => new.into_raw_fd(),
        Err(Errno::BADF) => return Ok(()),
        Err(_) => return Err(Errno::MFILE),
    };
    table.set_slot(new, table.numbers[fd.cast_unsigned() as usize].load(SeqCst));
    let spare = if slot.compare_exchange(!fd, !new, SeqCst, SeqCst).is_ok() { fd } else { new };
    table.set_slot(spare, 0);
    // SAFETY: of the two numbers, this is the one that no slot holds.
    unsafe { rustix::io::close(spare) };
    Ok(())
}
