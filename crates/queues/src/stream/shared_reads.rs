//! Reading a stream that several processes hold, any of which may be stopped at any instruction.
//!
//! A reader first leases the bytes: it takes a reference to their pool chunks, and copies those in inline chunks. It
//! then announces how many it will take, delivers them, and settles the announcement with how many it did take. Another
//! reader may overtake it at any time, by settling it for the whole count. The first then still delivers its bytes, and
//! the second continues after them. Any reader may move the cursor past a settled read.

use arrayvec::ArrayVec;

use super::{Cursor, EXTENTS, MAX_BACKLOG, Stream};
use crate::Corrupt;
use crate::pool::{POOL_START, Pool, Span};
use crate::sync::{Ordering, fence, join, split};

/// The low half of an announcement has its count of bytes, whether it is open, and a serial number.
const COUNT: u32 = 2 * MAX_BACKLOG - 1;
const OPEN: u32 = COUNT + 1;
const SERIAL_SHIFT: u32 = 24;

/// Positions wrap at a power of two. Serial numbers do not, so that the two rarely repeat together.
const SERIALS: u32 = 255;

/// A snapshot of a shared stream's latest read: where it starts, and how many bytes it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Announcement(u64);

impl Announcement {
    /// Whether its reader is still delivering the bytes, or was when it stopped.
    pub fn is_open(self) -> bool {
        split(self.0).1 & OPEN != 0
    }

    fn count(self) -> u32 {
        split(self.0).1 & COUNT
    }

    fn followed_by(self, start: Cursor, count: u32) -> Self {
        let serial = ((split(self.0).1 >> SERIAL_SHIFT) + 1) % SERIALS;
        Self(join(start.position(), serial << SERIAL_SHIFT | OPEN | count))
    }

    fn settled(self, count: u32) -> Self {
        Self(self.0 & !u64::from(OPEN | COUNT) | u64::from(count))
    }
}

/// What a read does with the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMode {
    /// Takes them out of the stream.
    Take,
    /// Leaves them there.
    Peek,
}

/// Bytes that do not change while one reader delivers them. Dropping it without [`Self::settle`] consumes none.
pub(crate) struct ReadLease<'a> {
    stream: &'a Stream,
    pool: &'a Pool,
    runs: ArrayVec<Span, { EXTENTS as usize }>,
    len: u32,
    announcement: Option<Announcement>,
}

impl Stream {
    /// The latest read, which the next must follow.
    pub fn announcement(&self) -> Announcement {
        Announcement(self.reading.announcement.load(Ordering::Acquire))
    }

    fn replace_announcement(&self, old: Announcement, new: Announcement) -> bool {
        self.reading.announcement.compare_exchange(old.0, new.0, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    /// Settles an open read on all that it announced, for a reader that seems to have stopped.
    pub fn overtake(&self, open: Announcement) {
        self.replace_announcement(open, open.settled(open.count()));
    }

    /// Moves the cursor past a settled read, unless that has been done.
    pub(crate) fn pass(&self, pool: &Pool, read: Announcement) -> Result<(), Corrupt> {
        let start = self.released();
        if start.position() != split(read.0).0 || read.count() == 0 {
            return Ok(());
        }
        let mut end = start;
        while end.since(start) < read.count() {
            let left = read.count() - end.since(start);
            if let Err(corrupt) = self.step(&mut end, left).and_then(|_| end.check_walk_from(start)) {
                // If another reader has moved the cursor, the writer may have reused these extents, and nothing is
                // corrupt.
                fence(Ordering::Acquire);
                return if self.released() == start { Err(corrupt) } else { Ok(()) };
            }
        }
        let left_behind: ArrayVec<Span, { EXTENTS as usize }> =
            (0..end.extent().wrapping_sub(start.extent()))
                .filter_map(|index| self.extent(start.extent().wrapping_add(index)).ok())
                .collect();
        if self.reading.released.compare_exchange(start.0, end.0, Ordering::AcqRel, Ordering::Acquire).is_ok()
        {
            for extent in left_behind {
                pool.give_back(extent.offset);
            }
        }
        Ok(())
    }

    /// Leases up to `max` of the bytes that follow the settled read `last`. `save` must copy each run in an inline
    /// chunk, since those have no reference count. Returns `None` if another read came first.
    pub(crate) fn lease<'a>(
        &'a self,
        pool: &'a Pool,
        last: Announcement,
        max: u32,
        mode: ReadMode,
        save: impl FnMut(Span) -> Result<(), Corrupt>,
    ) -> Result<Option<ReadLease<'a>>, Corrupt> {
        self.pass(pool, last)?;
        let start = self.released();
        let mut lease = ReadLease { stream: self, pool, runs: ArrayVec::new(), len: 0, announcement: None };
        let secured =
            lease.take_references(start, self.written().since(start).min(max).min(MAX_BACKLOG), save);
        // The extents that were just read are valid only if no other read has been announced meanwhile.
        fence(Ordering::Acquire);
        if self.announcement() != last {
            return Ok(None);
        }
        secured?;
        if mode == ReadMode::Take && lease.len != 0 {
            let announcement = last.followed_by(start, lease.len);
            if !self.replace_announcement(last, announcement) {
                return Ok(None);
            }
            lease.announcement = Some(announcement);
        }
        Ok(Some(lease))
    }

    /// Calls `tell` if the writer must be woken. While any reader is between taking the writer's request and waking it,
    /// every other wakes it too, in case that one has been stopped.
    pub fn report_room(&self, tell: impl FnOnce()) {
        let reporters = &self.reading.reporters;
        let request = &self.reading.wake_below;
        fence(Ordering::SeqCst);
        let is_requested = request.load(Ordering::Relaxed) != 0;
        fence(Ordering::Acquire);
        if is_requested || reporters.load(Ordering::Relaxed) != 0 {
            let others = reporters.fetch_add(1, Ordering::AcqRel);
            if self.should_wake_writer(self.released())
                || others != 0
                || reporters.load(Ordering::SeqCst) != 1
            {
                tell();
            }
            reporters.fetch_sub(1, Ordering::AcqRel);
        }
    }

    /// Readies the stream for the read lock again. No process that is alive may be reading.
    pub(crate) fn end_shared_reads(&self, pool: &Pool) {
        let last = self.announcement();
        let _ = self.pass(pool, last.settled(last.count()));
        self.reading.announcement.store(0, Ordering::Relaxed);
        self.reading.reporters.store(0, Ordering::Relaxed);
    }
}

impl ReadLease<'_> {
    fn take_references(
        &mut self,
        mut cursor: Cursor,
        count: u32,
        mut save: impl FnMut(Span) -> Result<(), Corrupt>,
    ) -> Result<(), Corrupt> {
        while self.len < count && !self.runs.is_full() {
            let run = self.stream.step(&mut cursor, count - self.len)?;
            if run.offset < POOL_START {
                save(run)?;
            } else if !self.pool.try_share(run.offset) {
                return Err(Corrupt("an extent with no owner"));
            }
            self.runs.push(run);
            self.len += run.len;
        }
        Ok(())
    }

    pub(crate) fn runs(&self) -> &[Span] {
        &self.runs
    }

    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    /// Consumes the first `count` bytes, and returns how many were consumed. If the read has been overtaken, that is
    /// all of the lease.
    pub(crate) fn settle(&mut self, count: u32) -> Result<u32, Corrupt> {
        let Some(open) = self.announcement.take() else { return Ok(count) };
        let count =
            if self.stream.replace_announcement(open, open.settled(count)) { count } else { self.len };
        // A later reader has moved the cursor already, and its position could even have wrapped back to this one.
        if self.stream.announcement() == open.settled(count) {
            self.stream.pass(self.pool, open.settled(count))?;
        }
        Ok(count)
    }
}

impl Drop for ReadLease<'_> {
    fn drop(&mut self) {
        let _ = self.settle(0);
        for run in &self.runs {
            self.pool.give_back(run.offset);
        }
    }
}
