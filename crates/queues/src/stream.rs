//! One direction of a connection: a queue of extents, written and released in order.
//!
//! This module deals in positions and [`Span`]s only. [`MappedStream`](crate::MappedStream) adds the bytes.

mod references;
mod shared_reads;
mod shared_writes;

pub(crate) use self::shared_reads::ReadLease;
pub use self::shared_reads::{Announcement, ReadMode};
pub(crate) use self::shared_writes::WriteClaim;
pub use self::shared_writes::{Tail, WriteLimit};
use crate::pool::{LARGE, MEDIUM_BACKLOG, Pool, Span};
use crate::sync::{AtomicU32, AtomicU64, Line, Ordering, fence, join, split};
use crate::{Corrupt, Lock, prefetch};

/// The most that a stream holds. Large chunks cover it with half of the extents.
pub const MAX_BACKLOG: u32 = 4 << 20;

/// The limit of a stream whose arena is under pressure. It is the size of Linux's first receive buffer.
const LIMIT_UNDER_PRESSURE: u32 = MEDIUM_BACKLOG;

/// The size of a stream's two inline chunks, which lie outside the pool, so that small messages never touch that. An
/// odd number of cache lines spreads streams over the cache's sets.
pub(crate) const INLINE_CHUNK: u32 = 17 * 64;

const EXTENTS: u8 = if cfg!(loom) { 4 } else { 32 };

/// The bits of an extent's word that hold its length. Those above them are a version, for shared writes.
const EXTENT_LEN: u32 = 2 * LARGE - 1;

/// The bits of a cursor that no offset needs. Shared writes keep flags in these bits of the staged cursor.
const TAIL_FLAGS: u64 = (1 << 24) - LARGE as u64;

/// The bound on compare-and-swap loops. An honest process makes one fail once, and a hostile one could for ever.
const MAX_ATTEMPTS: usize = 1024;

/// A place in a stream: a byte position, and the extent and offset at which that byte lies.
///
/// It is one word, so a process that dies while moving it leaves it either moved or not.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub struct Cursor(u64);

/// The end of one extent is the same place as the start of the next.
impl PartialEq for Cursor {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.position() == other.position()
    }
}

impl Cursor {
    /// A place that is only a position.
    #[inline]
    pub(crate) fn at(position: u32) -> Self {
        Self::new(position, 0, 0)
    }

    /// How many bytes come before this place, wrapping.
    #[inline]
    pub fn position(self) -> u32 {
        split(self.0).0
    }

    /// How many bytes lie between `earlier` and this place.
    #[inline]
    pub fn since(self, earlier: Self) -> u32 {
        self.position().wrapping_sub(earlier.position())
    }

    fn extent(self) -> u8 {
        split(self.0).1.to_be_bytes()[0]
    }

    fn offset(self) -> u32 {
        split(self.0).1 & 0xff_ffff
    }

    /// The same place, which is at the end of its extent, as the start of the next.
    fn in_next_extent(self) -> Self {
        Self::new(self.position(), self.extent().wrapping_add(1), 0)
    }

    /// Fails if a walk from `start` has passed more extents than a stream has, which bounds every walk.
    #[inline]
    pub(crate) fn check_walk_from(self, start: Self) -> Result<(), Corrupt> {
        if self.extent().wrapping_sub(start.extent()) <= EXTENTS { Ok(()) } else { Err(Corrupt("a walk")) }
    }

    fn new(position: u32, extent: u8, offset: u32) -> Self {
        Self(join(position, u32::from(extent) << 24 | offset))
    }
}

/// What the reader polls.
#[derive(Default)]
#[repr(C)]
struct Published {
    written: AtomicU64,
    finished: AtomicU32,
}

/// What only writers use on every message.
#[derive(Default)]
#[repr(C)]
struct WriterState {
    /// The end of the data, which is past `written` while a cork holds some back.
    staged: AtomicU64,
    /// A cached copy of the reader's position, which saves loading the reader's cache line.
    cached_released: AtomicU32,
    /// How many extents have been added, modulo 256.
    appended: AtomicU32,
    limit: AtomicU32,
    /// What the limit may grow to.
    max_limit: AtomicU32,
    /// Whether the pool was under pressure when the stream last took a chunk.
    under_pressure: AtomicU32,
    /// Whether the last write stopped for lack of a chunk.
    starved: AtomicU32,
    /// Whether bytes lie beyond `staged`, having arrived out of order.
    has_out_of_order: AtomicU32,
    /// Whether the reader wants to pin chunks, which is possible only with large ones.
    prefers_large: AtomicU32,
    /// Whether one of several holders has begun to end the stream.
    closing: AtomicU32,
    lock: Lock,
}

/// What only readers use on every message.
#[derive(Default)]
#[repr(C)]
struct ReaderState {
    released: AtomicU64,
    /// If not zero, the writer wants to hear once the backlog is below this.
    wake_below: AtomicU32,
    window: AtomicU32,
    /// The end of the data when the fast path last had nothing more that it was allowed to send.
    caught_up: AtomicU32,
    lock: Lock,
    /// While the lock is bypassed: the latest read, and how many readers are telling the writer of room.
    announcement: AtomicU64,
    reporters: AtomicU32,
}

/// The shared state of one direction.
#[derive(Default)]
#[repr(C)]
pub struct Stream {
    published: Line<Published>,
    writing: Line<WriterState>,
    reading: Line<ReaderState>,
    /// Each is an offset in the arena, and a length.
    extents: [AtomicU64; EXTENTS as usize],
}

impl Stream {
    /// Held by the client thread that is writing.
    #[inline]
    pub fn write_lock(&self) -> &Lock {
        &self.writing.lock
    }

    /// Held by the client thread that is reading.
    #[inline]
    pub fn read_lock(&self) -> &Lock {
        &self.reading.lock
    }

    /// Starts loading what a reader uses, who is at `cursor`.
    #[inline]
    pub fn prefetch_to_read_at(&self, cursor: Cursor) {
        prefetch::to_read(&self.published);
        prefetch::to_write(&self.reading);
        prefetch::to_read(&self.extents[usize::from(cursor.extent() % EXTENTS)]);
    }

    /// Starts loading what a writer uses, who is at `cursor`.
    #[inline]
    pub fn prefetch_to_write_at(&self, cursor: Cursor) {
        prefetch::to_write(&self.published);
        prefetch::to_write(&self.writing);
        prefetch::to_read(&self.extents[usize::from(cursor.extent() % EXTENTS)]);
    }

    /// Starts loading what tells how much room there is.
    #[inline]
    pub fn prefetch_room(&self) {
        prefetch::to_read(&self.writing);
        prefetch::to_read(&self.reading);
    }

    /// The end of what the reader may see.
    #[inline]
    pub fn written(&self) -> Cursor {
        Cursor(self.published.written.load(Ordering::Acquire))
    }

    /// Where the next write goes.
    #[inline]
    pub fn staged(&self) -> Cursor {
        Cursor(self.writing.staged.load(Ordering::Acquire) & !TAIL_FLAGS)
    }

    /// Where the next read starts.
    #[inline]
    pub fn released(&self) -> Cursor {
        Cursor(self.reading.released.load(Ordering::Acquire))
    }

    /// How many bytes the reader can take.
    #[inline]
    pub fn readable(&self) -> u32 {
        let released = self.released();
        self.written().since(released)
    }

    /// Adds the bytes before `end` to the stream, without showing them to the reader.
    #[inline]
    pub fn stage(&self, end: Cursor) {
        self.writing.staged.store(end.0, Ordering::Release);
    }

    /// Adds the bytes before `end` to the stream, and shows them to the reader.
    #[inline]
    pub fn publish(&self, end: Cursor) {
        self.stage(end);
        self.published.written.store(end.0, Ordering::Release);
    }

    /// Publishes what was staged, and returns whether there was any. It needs no lock.
    pub fn flush(&self) -> bool {
        for _ in 0..MAX_ATTEMPTS {
            let written = self.written();
            let staged = self.staged();
            if written == staged {
                break;
            }
            let word = &self.published.written;
            if word.compare_exchange(written.0, staged.0, Ordering::AcqRel, Ordering::Acquire).is_ok() {
                return true;
            }
        }
        false
    }

    /// Ends the stream after what it holds.
    pub fn finish(&self) {
        self.flush();
        self.published.finished.store(1, Ordering::Release);
    }

    /// Whether no more will be written. Ask this first, and [`Self::written`] second.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.published.finished.load(Ordering::Acquire) != 0
    }

    /// The backlog at which the writer stops. The pool can always back it.
    #[inline]
    pub fn limit(&self) -> u32 {
        let is_under_pressure = self.writing.under_pressure.load(Ordering::Relaxed) != 0;
        self.normal_limit().min(if is_under_pressure { LIMIT_UNDER_PRESSURE } else { MAX_BACKLOG })
    }

    /// The limit while memory is plentiful.
    #[inline]
    fn normal_limit(&self) -> u32 {
        self.writing.limit.load(Ordering::Relaxed).clamp(1, MAX_BACKLOG)
    }

    /// Restores the limit if memory pressure had lowered it. If this returns true, the caller must wake the writer.
    pub fn clear_pressure(&self) -> bool {
        self.writing.under_pressure.swap(0, Ordering::Relaxed) != 0
    }

    /// Keeps the limit within these bounds from now on.
    pub fn bound_limit(&self, min: u32, max: u32) {
        self.writing.max_limit.store(max, Ordering::Relaxed);
        self.writing.limit.store(self.normal_limit().max(min).min(max), Ordering::Relaxed);
    }

    /// Lets the limit grow to `wanted`, as far as its bounds allow.
    pub fn raise_limit(&self, wanted: u32) {
        let wanted = wanted.min(self.writing.max_limit.load(Ordering::Relaxed));
        if wanted > self.normal_limit() {
            self.writing.limit.store(wanted, Ordering::Relaxed);
        }
    }

    /// How many bytes the fast path could use at once. It is advice, and does not block a writer. Load
    /// [`Self::released`] first, and this second.
    pub fn window(&self) -> u32 {
        self.reading.window.load(Ordering::Relaxed).min(self.limit())
    }

    /// Sets [`Self::window`], ahead of the release that goes with it.
    #[inline]
    pub fn set_window(&self, window: u32) {
        self.reading.window.store(window, Ordering::Relaxed);
    }

    /// How many bytes have been written since the fast path last [caught up](Self::mark_caught_up), and are not released.
    pub fn queued(&self) -> u32 {
        let caught_up = self.reading.caught_up.load(Ordering::Acquire);
        self.written().position().wrapping_sub(caught_up).min(self.readable())
    }

    /// Records that the fast path has sent all that its windows and its pacing allow.
    #[inline]
    pub fn mark_caught_up(&self) {
        self.reading.caught_up.store(self.written().position(), Ordering::Release);
    }

    /// How many of `wanted` bytes the limit lets the writer add at `end`.
    #[inline]
    pub fn allowance(&self, end: Cursor, wanted: u32) -> u32 {
        let room = |released: u32| self.limit().saturating_sub(end.position().wrapping_sub(released));
        // Refreshing the cached position at half of the limit also keeps `is_writable` from needing the reader's cache
        // line.
        let estimate = room(self.writing.cached_released.load(Ordering::Relaxed));
        if estimate >= wanted.saturating_add(self.limit() / 2) {
            return wanted;
        }
        let released = self.released().position();
        self.writing.cached_released.store(released, Ordering::Relaxed);
        room(released).min(wanted)
    }

    /// Whether a third of the limit is free, which is Linux's test for a writable socket. If not, the reader is asked
    /// for a wake-up once it is.
    #[inline]
    pub fn is_writable(&self) -> bool {
        let starved = self.writing.starved.load(Ordering::Relaxed) != 0;
        let mark = if starved { 1 } else { self.limit() - self.limit() / 3 };
        let end = self.staged();
        end.position().wrapping_sub(self.writing.cached_released.load(Ordering::Relaxed)) < mark
            || self.drains_below(end, mark)
    }

    /// Whether fewer than `mark` bytes before `end` are unreleased. If not, the reader is asked for a wake-up once that
    /// is so.
    pub fn drains_below(&self, end: Cursor, mark: u32) -> bool {
        // Another writer may have added more since `end` was read, and the reader taken it.
        let drained = || i64::from(end.since(self.released()).cast_signed()) < i64::from(mark);
        if drained() {
            return true;
        }
        self.reading.wake_below.swap(mark, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        drained()
    }

    /// Whether the reader, having released up to `released`, must now wake the writer. It returns true once for each
    /// request.
    #[inline]
    pub fn should_wake_writer(&self, released: Cursor) -> bool {
        fence(Ordering::SeqCst);
        let mark = self.reading.wake_below.load(Ordering::Relaxed);
        mark != 0
            && self.staged().since(released) < mark
            && self.reading.wake_below.swap(0, Ordering::Relaxed) != 0
    }

    #[inline]
    fn extent(&self, index: u8) -> Result<Span, Corrupt> {
        let (offset, len) = split(self.extents[usize::from(index % EXTENTS)].load(Ordering::Relaxed));
        let len = len & EXTENT_LEN;
        if (1..=LARGE).contains(&len) { Ok(Span { offset, len }) } else { Err(Corrupt("an extent")) }
    }

    /// The run of at most `max` bytes at `cursor`, which moves past it.
    #[inline]
    pub(crate) fn step(&self, cursor: &mut Cursor, max: u32) -> Result<Span, Corrupt> {
        let mut extent = self.extent(cursor.extent())?;
        // The writer has shortened the extent to end at the cursor.
        if extent.len == cursor.offset() {
            *cursor = cursor.in_next_extent();
            extent = self.extent(cursor.extent())?;
        }
        let left = extent.len.checked_sub(cursor.offset()).ok_or(Corrupt("a cursor"))?;
        let span = Span { offset: extent.offset.wrapping_add(cursor.offset()), len: left.min(max) };
        let position = cursor.position().wrapping_add(span.len);
        *cursor = if span.len == left {
            Cursor::new(position, cursor.extent().wrapping_add(1), 0)
        } else {
            Cursor::new(position, cursor.extent(), cursor.offset() + span.len)
        };
        Ok(span)
    }

    fn appended(&self) -> u8 {
        self.writing.appended.load(Ordering::Relaxed).to_le_bytes()[0]
    }

    /// Reserves memory for up to `wanted` bytes from `end`, and returns for how many. `inline` is the offset of the
    /// inline chunks.
    #[inline]
    pub(crate) fn reserve(&self, pool: &Pool, inline: u32, end: Cursor, wanted: u32) -> Result<u32, Corrupt> {
        let ahead = self.appended().wrapping_sub(end.extent());
        if ahead > EXTENTS {
            return Err(Corrupt("the count of extents"));
        }
        let mut covered = 0;
        for index in 0..ahead {
            covered += self.extent(end.extent().wrapping_add(index))?.len;
        }
        covered = covered.saturating_sub(end.offset());
        if covered < wanted {
            covered = self.grow(pool, inline, end, covered, wanted);
        }
        self.writing.starved.store(u32::from(covered < wanted), Ordering::Relaxed);
        Ok(covered.min(wanted))
    }

    /// Appends chunks, each about as large as the backlog that it joins.
    fn grow(&self, pool: &Pool, inline: u32, end: Cursor, mut covered: u32, wanted: u32) -> u32 {
        let released = self.released();
        let backlog = end.since(released).saturating_add(wanted);
        let mut next = self.appended();
        while covered < wanted && next.wrapping_sub(released.extent()) < EXTENTS {
            let inline_chunk = || self.free_inline_chunk(inline, released.extent(), next);
            let chunk = if backlog <= INLINE_CHUNK {
                inline_chunk().or_else(|| self.take_chunk(pool, backlog))
            } else {
                self.take_chunk(pool, backlog).or_else(inline_chunk)
            };
            let Some(chunk) = chunk else { break };
            next = self.append(next, chunk);
            covered += chunk.len;
        }
        covered
    }

    /// Takes a chunk that suits this backlog, and updates the limit for memory pressure. The chunk is taken under
    /// pressure too, so a window that has been offered is still backed.
    fn take_chunk(&self, pool: &Pool, backlog: u32) -> Option<Span> {
        pool.follow_pressure(&self.writing.under_pressure);
        if backlog <= MEDIUM_BACKLOG && self.writing.prefers_large.load(Ordering::Relaxed) == 0 {
            pool.take_medium().or_else(|| pool.take_large())
        } else {
            pool.take_large().or_else(|| pool.take_medium())
        }
    }

    /// Adds the extent whose index is `next`, and returns the index after it.
    #[inline]
    fn append(&self, next: u8, extent: Span) -> u8 {
        self.set_extent(next, extent);
        self.writing.appended.store(next.wrapping_add(1).into(), Ordering::Relaxed);
        next.wrapping_add(1)
    }

    #[inline]
    fn set_extent(&self, index: u8, extent: Span) {
        self.extents[usize::from(index % EXTENTS)].store(join(extent.offset, extent.len), Ordering::Relaxed);
    }

    /// An inline chunk that none of the extents from `first` to `next` uses.
    fn free_inline_chunk(&self, inline: u32, first: u8, next: u8) -> Option<Span> {
        let live =
            || (0..next.wrapping_sub(first)).filter_map(|index| self.extent(first.wrapping_add(index)).ok());
        [inline, inline + INLINE_CHUNK]
            .into_iter()
            .find(|&offset| live().all(|extent| extent.offset != offset))
            .map(|offset| Span { offset, len: INLINE_CHUNK })
    }

    /// Consumes `count` bytes from `cursor`, which moves past them.
    #[inline]
    pub(crate) fn release(&self, pool: &Pool, cursor: &mut Cursor, count: u32) -> Result<(), Corrupt> {
        let start = *cursor;
        while cursor.since(start) < count {
            let before = *cursor;
            self.step(cursor, count - before.since(start))?;
            cursor.check_walk_from(start)?;
            // A step passes at most two extents. They are read now, since the writer may reuse their entries once the
            // cursor has moved.
            let left_behind = [0, 1].map(|index| {
                let is_left = index < cursor.extent().wrapping_sub(before.extent());
                is_left.then(|| self.extent(before.extent().wrapping_add(index)).ok()).flatten()
            });
            // The cursor moves first: dying between the two then leaks a chunk, and never frees it twice.
            self.reading.released.store(cursor.0, Ordering::Release);
            for extent in left_behind.into_iter().flatten() {
                pool.give_back(extent.offset);
            }
        }
        Ok(())
    }

    /// Records whether out-of-order bytes lie beyond the stream's end, whose memory must then be kept.
    pub fn set_has_out_of_order(&self, keep: bool) {
        self.writing.has_out_of_order.store(keep.into(), Ordering::Relaxed);
    }

    /// The pool chunk in which the stream ends, if the stream still holds one.
    pub(crate) fn last_chunk(&self) -> Option<Span> {
        let end = self.staged();
        let is_live =
            if self.write_lock().is_bypassed() { end.offset() != 0 } else { self.appended() != end.extent() };
        self.extent(end.extent()).ok().filter(|&extent| is_live && Pool::is_chunk(extent))
    }

    /// If the stream is empty, passes its last chunk to `discard` and returns it to the pool, with any reserved beyond
    /// it. Small messages would otherwise come to touch all of its pages. The write lock must be held.
    pub(crate) fn free_idle_chunk(&self, pool: &Pool, discard: impl FnOnce(Span)) {
        let end = self.staged();
        let is_empty = self.released() == end && self.writing.has_out_of_order.load(Ordering::Relaxed) == 0;
        // A reader pins a chunk before it releases the bytes, so the pin is visible once the stream is seen to be
        // empty.
        let is_spare = |chunk: &Span| is_empty && !pool.is_shared(chunk.offset);
        let Some(chunk) = self.last_chunk().filter(is_spare) else { return };
        discard(chunk);
        if end.offset() == 0 {
            return self.drop_extents_from(pool, end.extent());
        }
        self.drop_extents_from(pool, end.extent().wrapping_add(1));
        // Both sides' cursors are in the extent, so it stays, with no memory and no room.
        self.set_extent(end.extent(), Span { offset: 0, len: end.offset() });
        pool.give_back(chunk.offset);
    }

    fn drop_extents_from(&self, pool: &Pool, first: u8) {
        let appended = self.appended();
        self.writing.appended.store(first.into(), Ordering::Relaxed);
        self.give_back(pool, first, appended);
    }

    /// Shortens `extent`, which `end` is in, and returns how many bytes of it remain after `end`. That is at least one,
    /// since the reader's cursor may be at `end` too.
    fn shorten_extent(&self, end: Cursor, extent: Span) -> u32 {
        let len = (end.offset() + 1).max(INLINE_CHUNK).min(extent.len);
        self.set_extent(end.extent(), Span { len, ..extent });
        len.saturating_sub(end.offset())
    }

    fn give_back(&self, pool: &Pool, first: u8, end: u8) {
        for index in 0..end.wrapping_sub(first).min(EXTENTS) {
            if let Ok(extent) = self.extent(first.wrapping_add(index)) {
                pool.give_back(extent.offset);
            }
        }
    }

    /// Returns a stream that nobody uses to its empty state, and its chunks to the pool.
    pub(crate) fn clear(&self, pool: &Pool) {
        let end = if self.write_lock().is_bypassed() { self.tail().next_extent() } else { self.appended() };
        self.give_back(pool, self.released().extent(), end);
        let (published, writing, reading) = (&self.published, &self.writing, &self.reading);
        for cursor in [&published.written, &writing.staged, &reading.released, &reading.announcement] {
            cursor.store(0, Ordering::Relaxed);
        }
        for word in [
            &published.finished,
            &writing.cached_released,
            &writing.appended,
            &writing.starved,
            &writing.has_out_of_order,
            &writing.prefers_large,
            &writing.closing,
            &reading.reporters,
            &writing.limit,
            &writing.max_limit,
            &writing.under_pressure,
            &reading.wake_below,
            &reading.window,
            &reading.caught_up,
        ] {
            word.store(0, Ordering::Relaxed);
        }
        writing.lock.clear();
        reading.lock.clear();
    }
}
