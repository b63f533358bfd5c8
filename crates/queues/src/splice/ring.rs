//! One direction of a spliced connection, and its two switches: from the kernel to the ring, and back.
//!
//! 1. The writer *opens* the ring, and says how many bytes it has sent through the kernel. The reader *drains* those
//!    first.
//! 2. The writer commits bytes at the tail, and the reader consumes them at the head.
//! 3. Anyone may *seal* the tail, after which no commit succeeds.
//! 4. The writer *reclaims* the head, after which no read succeeds, and *resends* the unread bytes through the kernel.
//!    Only then does it send anything new there.
//!
//! So the kernel's bytes are always a right continuation, also for a reader that knows nothing of the ring. Each step is
//! one compare-and-swap. A holder that was stopped in the middle of a copy finds that its step fails, and starts again.
//!
//! The peer may write anything here. Every extent is therefore cut to the ring's size.

mod buffer;

pub use self::buffer::RingBuffer;
use crate::prefetch;
use crate::sync::{AtomicU32, AtomicU64, Line, Ordering, fence, fence_after_update};

/// The tail has the low bits of its position, then its offset in the ring, then flags.
const POSITION: u64 = (1 << OFFSET_SHIFT) - 1;
const OFFSET_SHIFT: u32 = 38;
/// Some of the unread bytes may be holes, as [`References`](super::References) tells.
const HOLES: u64 = 1 << 60;
const OPEN: u64 = 1 << 61;
const SEALED: u64 = 1 << 62;
/// A reader sleeps on the kernel's socket, where bytes in the ring would not wake it.
const READER_IN_KERNEL: u64 = 1 << 63;

/// The head has its whole position, and this flag.
const RECLAIMED: u64 = 1 << 63;

/// Beside the count of resent bytes: somebody is sending, and the kernel will take no more.
const RESENDING: u32 = 1 << 31;
const ABANDONED: u32 = 1 << 30;

/// Some bytes of a ring, which may wrap round its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub(crate) offset: u32,
    pub(crate) len: u32,
}

impl Extent {
    /// How many bytes there are.
    #[inline]
    pub fn len(self) -> u32 {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether any lies beyond the part for small messages.
    #[inline]
    pub fn is_large(self) -> bool {
        self.offset + self.len > Ring::SMALL
    }

    /// What is left after the first `count` bytes.
    #[inline]
    #[must_use]
    pub fn skip(self, count: u32) -> Self {
        let count = count.min(self.len);
        Self { offset: (self.offset + count) % Ring::CAPACITY, len: self.len - count }
    }

    /// The first `count` bytes, or all.
    #[inline]
    #[must_use]
    pub fn take(self, count: usize) -> Self {
        Self { len: u32::try_from(count).map_or(self.len, |count| count.min(self.len)), ..self }
    }
}

/// A snapshot of a ring's tail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingTail(u64);

impl RingTail {
    /// Whether the writer has switched to the ring, now or in the past.
    #[inline]
    pub fn is_open(self) -> bool {
        self.0 & OPEN != 0
    }

    /// Whether the ring takes no more bytes.
    #[inline]
    pub fn is_sealed(self) -> bool {
        self.0 & SEALED != 0
    }

    /// Whether writes go to the ring.
    #[inline]
    pub fn is_live(self) -> bool {
        self.0 & (OPEN | SEALED) == OPEN
    }

    /// Whether some of the unread bytes may be holes.
    #[inline]
    pub fn has_holes(self) -> bool {
        self.0 & HOLES != 0
    }

    /// Whether the next bytes must go through the kernel, in order to wake a reader.
    pub fn has_reader_in_kernel(self) -> bool {
        self.0 & READER_IN_KERNEL != 0
    }

    /// How many bytes have been committed, wrapping.
    #[inline]
    pub fn position(self) -> u64 {
        self.0 & POSITION
    }

    #[inline]
    fn offset(self) -> u32 {
        u32::try_from((self.0 >> OFFSET_SHIFT) % u64::from(Ring::CAPACITY)).unwrap_or(0)
    }

    /// Where the next byte will go, unless the ring starts again.
    #[inline]
    pub fn next_byte(self) -> Extent {
        Extent { offset: self.offset(), len: 1 }
    }

    /// The bytes from the position `head` on.
    #[inline]
    fn since(self, head: u64) -> Extent {
        let len = u32::try_from(self.0.wrapping_sub(head) & POSITION).unwrap_or(u32::MAX).min(Ring::CAPACITY);
        Extent { offset: self.offset().wrapping_sub(len) % Ring::CAPACITY, len }
    }
}

/// The bytes that a reader has seen waiting. Another reader or the writer may take them first.
#[derive(Clone, Copy, Debug)]
pub struct Unread {
    head: u64,
    /// Where they are.
    pub extent: Extent,
    /// Whether some of them may be holes.
    pub has_holes: bool,
}

impl Unread {
    /// How many bytes the ring had carried before these.
    #[inline]
    pub fn position(self) -> u64 {
        self.head & !RECLAIMED
    }

    /// The position after them.
    #[inline]
    pub fn end(self) -> u64 {
        self.position() + u64::from(self.extent.len)
    }
}

/// Where a reader's next bytes come from.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// The kernel, since the ring is not open yet.
    NotYet,
    /// The kernel, until so many bytes have been read from it in all. The reader then says [`Ring::set_drained`].
    Draining(u64),
    /// The ring, which may be empty.
    Ring(Unread),
    /// The kernel, for good.
    Kernel,
}

#[derive(Default)]
#[repr(C)]
struct WriterState {
    lock: AtomicU32,
    /// The most that the ring holds, which is what the kernel would take back at once.
    limit: AtomicU32,
    /// How much of that room the kernel's own queue was using when the ring opened.
    queued: AtomicU32,
    resent: AtomicU32,
    /// How many bytes went through the kernel before the ring opened.
    kernel_bytes: AtomicU64,
    /// A position that the head has passed, which saves loading the reader's cache line.
    known_head: AtomicU64,
}

#[derive(Default)]
#[repr(C)]
struct ReaderState {
    head: AtomicU64,
    /// If not zero, the writer wants to hear once fewer bytes than this are unread.
    wake_below: AtomicU32,
    is_drained: AtomicU32,
    /// How many bytes that could not be resent have been read from the ring after the kernel's end.
    salvaged: AtomicU32,
}

/// The shared state of one direction.
#[derive(Default)]
#[repr(C)]
pub struct Ring {
    tail: Line<AtomicU64>,
    writing: Line<WriterState>,
    reading: Line<ReaderState>,
}

/// The right to write, before the ring is sealed. Whoever cannot get it seals the ring, and does without.
pub struct RingLock<'a>(&'a Ring);

/// The right to resend. Dropping it records how much has gone.
pub struct Resend<'a> {
    ring: &'a Ring,
    word: u32,
    /// The bytes that have yet to go.
    pub extent: Extent,
}

impl Ring {
    /// The size of a ring.
    pub const CAPACITY: u32 = if cfg!(loom) { 4 } else { 4 << 20 };
    /// The size of its first part. An empty ring starts there again.
    pub const SMALL: u32 = if cfg!(loom) { 1 } else { 27 * 64 };

    /// Starts loading what a reader uses.
    #[inline]
    pub fn prefetch_to_read(&self) {
        prefetch::to_read(&self.tail);
        prefetch::to_write(&self.reading);
    }

    /// Starts loading what a writer uses.
    #[inline]
    pub fn prefetch_to_write(&self) {
        prefetch::to_write(&self.tail);
        prefetch::to_write(&self.writing);
    }

    /// The tail as it is now.
    #[inline]
    pub fn tail(&self) -> RingTail {
        RingTail(self.tail.load(Ordering::Acquire))
    }

    #[inline]
    fn head(&self) -> u64 {
        self.reading.head.load(Ordering::Acquire)
    }

    /// How many bytes have been read from the ring.
    pub fn consumed(&self) -> u64 {
        self.head() & !RECLAIMED
    }

    /// The bytes that were committed and not consumed, whether or not they have been reclaimed.
    #[inline]
    pub fn unread(&self) -> Unread {
        let head = self.head();
        let tail = self.tail();
        Unread { head, extent: tail.since(head), has_holes: tail.has_holes() }
    }

    #[inline]
    fn backlog(&self) -> Extent {
        self.unread().extent
    }

    /// How many bytes are in the ring and nowhere else.
    #[inline]
    pub fn held(&self) -> u32 {
        self.unsent().len
    }

    #[inline]
    fn unsent(&self) -> Extent {
        let resent = self.writing.resent.load(Ordering::Acquire) & !(RESENDING | ABANDONED);
        self.backlog().skip(resent)
    }

    /// How many bytes went through the kernel before the ring opened.
    pub fn kernel_bytes(&self) -> u64 {
        self.writing.kernel_bytes.load(Ordering::Relaxed)
    }

    /// Keeps the ring from taking more bytes. It is false if that had been done.
    pub fn seal(&self) -> bool {
        self.tail.fetch_or(SEALED, Ordering::AcqRel) & SEALED == 0
    }

    /// Whether the direction is the kernel's again, with every byte.
    pub fn is_given_back(&self) -> bool {
        self.tail().is_sealed() && self.held() == 0
    }

    /// Where the next bytes are.
    #[inline]
    pub fn source(&self) -> Source {
        let head = self.head();
        let tail = self.tail();
        let extent = tail.since(head);
        if head & RECLAIMED != 0 || tail.is_sealed() && extent.is_empty() {
            Source::Kernel
        } else if !tail.is_open() {
            Source::NotYet
        } else if !self.is_drained() {
            Source::Draining(self.kernel_bytes())
        } else {
            Source::Ring(Unread { head, extent, has_holes: tail.has_holes() })
        }
    }

    /// Whether the reader has read the kernel's first bytes.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.reading.is_drained.load(Ordering::Acquire) != 0
    }

    /// Records that the kernel's first bytes have all been read. It is true if that gives the writer more room.
    pub fn set_drained(&self) -> bool {
        self.reading.is_drained.swap(1, Ordering::AcqRel) == 0
            && self.writing.queued.load(Ordering::Relaxed) != 0
    }

    /// Takes the first `count` bytes, which the caller has copied. If this is false, the copy is worthless.
    #[inline]
    #[must_use]
    pub fn consume(&self, unread: Unread, count: u32) -> bool {
        let next = unread.head.wrapping_add(count.into());
        self.reading.head.compare_exchange(unread.head, next, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// Whether the reader must wake the writer, right after [`Self::consume`]. It is true once for each request.
    #[inline]
    pub fn should_wake_writer(&self) -> bool {
        fence_after_update();
        let mark = self.reading.wake_below.load(Ordering::Relaxed);
        mark != 0 && self.backlog().len < mark && self.reading.wake_below.swap(0, Ordering::Relaxed) != 0
    }

    /// Says that a reader is about to sleep on the kernel's socket. It is false if the ring has opened.
    #[must_use]
    pub fn announce_reader_in_kernel(&self) -> bool {
        let tail = self.tail().0;
        let announced = tail | READER_IN_KERNEL;
        tail & OPEN == 0
            && self.tail.compare_exchange(tail, announced, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// Says that such a reader has woken, or has been sent bytes that will wake it.
    pub fn cancel_reader_in_kernel(&self) {
        self.tail.fetch_and(!READER_IN_KERNEL, Ordering::AcqRel);
    }

    /// Takes the write lock, if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<RingLock<'_>> {
        (self.writing.lock.swap(1, Ordering::Acquire) == 0).then(|| RingLock(self))
    }

    #[inline]
    fn limit(&self) -> u32 {
        let queued = self.writing.queued.load(Ordering::Relaxed);
        let limit = self.writing.limit.load(Ordering::Relaxed).clamp(1, Self::CAPACITY);
        if queued != 0 && self.reading.is_drained.load(Ordering::Relaxed) == 0 {
            return limit.saturating_sub(queued);
        }
        limit
    }

    /// Whether a third of the limit is free, which is Linux's test for a writable socket. If not, the reader is asked
    /// for a wake-up once it is.
    #[inline]
    pub fn is_writable(&self) -> bool {
        let limit = self.limit();
        let mark = limit - limit / 3;
        let known_head = self.writing.known_head.load(Ordering::Relaxed);
        self.tail().since(known_head).len < mark || self.drains_below(mark)
    }

    /// Whether fewer than `mark` bytes are unread. If not, the reader is asked for a wake-up once that is so.
    #[inline]
    pub fn drains_below(&self, mark: u32) -> bool {
        if self.backlog().len < mark {
            return true;
        }
        self.reading.wake_below.swap(mark, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.backlog().len < mark
    }

    /// Says that a sealed ring's holes have been filled.
    pub fn clear_holes(&self) {
        self.tail.fetch_and(!HOLES, Ordering::AcqRel);
    }

    /// Takes the unread bytes of a sealed ring from its reader. It is false if that had been done.
    pub fn reclaim(&self) -> bool {
        self.head() & RECLAIMED == 0
            && self.reading.head.fetch_or(RECLAIMED, Ordering::AcqRel) & RECLAIMED == 0
    }

    /// Whether the writer has taken the unread bytes.
    pub fn is_reclaimed(&self) -> bool {
        self.head() & RECLAIMED != 0
    }

    /// Takes the right to resend what has been [reclaimed](Self::reclaim), unless somebody has it, it is no use, or
    /// there are holes to fill first.
    pub fn begin_resend(&self) -> Option<Resend<'_>> {
        let word = self.writing.resent.load(Ordering::Acquire);
        let extent = self.backlog().skip(word);
        if word & (RESENDING | ABANDONED) != 0 || extent.is_empty() || self.tail().has_holes() {
            return None;
        }
        self.writing
            .resent
            .compare_exchange(word, word | RESENDING, Ordering::AcqRel, Ordering::Relaxed)
            .ok()?;
        Some(Resend { ring: self, word, extent })
    }

    /// Whether somebody is in the middle of resending, or was when they stopped.
    pub fn is_resending(&self) -> bool {
        self.writing.resent.load(Ordering::Acquire) & RESENDING != 0
    }

    /// Whether the kernel has refused the rest for good, so that it will refuse any new bytes too.
    pub fn is_abandoned(&self) -> bool {
        self.writing.resent.load(Ordering::Acquire) & ABANDONED != 0
    }

    /// For a reader that has come to the end of the kernel's bytes: how many those must be if the ring's other bytes
    /// are to follow them, and which of these it has yet to read.
    pub fn remainder(&self) -> (u64, Unread) {
        let unsent = self.unsent();
        let through_kernel =
            self.kernel_bytes().wrapping_add(self.backlog().len.wrapping_sub(unsent.len).into());
        let salvaged = self.reading.salvaged.load(Ordering::Acquire);
        (through_kernel, Unread { head: salvaged.into(), extent: unsent.skip(salvaged), has_holes: false })
    }

    /// Like [`Self::consume`], for the [remainder](Self::remainder).
    #[must_use]
    pub fn salvage(&self, unread: Unread, count: u32) -> bool {
        let before = u32::try_from(unread.head).unwrap_or(0);
        let after = before.saturating_add(count);
        self.reading.salvaged.compare_exchange(before, after, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }
}

impl RingLock<'_> {
    /// Switches to the ring after `kernel_bytes`, of which `queued` still take room in the kernel. It is false if the
    /// ring is sealed, or a reader sleeps in the kernel.
    #[must_use]
    pub fn open(&self, kernel_bytes: u64, queued: u32, limit: u32) -> bool {
        let Ring { tail, writing, .. } = self.0;
        writing.kernel_bytes.store(kernel_bytes, Ordering::Relaxed);
        writing.queued.store(queued, Ordering::Relaxed);
        writing.limit.store(limit, Ordering::Relaxed);
        tail.compare_exchange(0, OPEN, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// Tells the reader to look for holes from now on. It is false if the ring has been sealed.
    #[must_use]
    pub fn allow_holes(&self) -> bool {
        let tail = self.0.tail().0 & !SEALED;
        self.0.tail.compare_exchange(tail, tail | HOLES, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    /// Room for up to `wanted` bytes after `tail`.
    #[inline]
    pub fn reserve(&self, tail: RingTail, wanted: u32) -> Extent {
        let ring = self.0;
        let limit = ring.limit();
        let mut backlog = tail.since(ring.writing.known_head.load(Ordering::Relaxed)).len;
        let mut offset = tail.offset();
        // Starting again whenever the ring is empty keeps the bytes in cache, and the touched pages few.
        if offset.saturating_add(wanted) > Ring::SMALL || backlog.saturating_add(wanted) > limit {
            let head = ring.head();
            ring.writing.known_head.store(head, Ordering::Relaxed);
            backlog = tail.since(head).len;
            if backlog == 0 {
                offset = 0;
            }
        }
        Extent { offset, len: limit.saturating_sub(backlog).min(wanted) }
    }

    /// Shows the reader the bytes that have been written in this extent, and gives the new tail. It fails if the ring
    /// has been sealed.
    #[inline]
    pub fn commit(&self, tail: RingTail, written: Extent) -> Option<RingTail> {
        let position = tail.0.wrapping_add(written.len.into()) & POSITION;
        let next =
            OPEN | tail.0 & HOLES | u64::from(written.skip(written.len).offset) << OFFSET_SHIFT | position;
        let committed =
            self.0.tail.compare_exchange(tail.0 & !SEALED, next, Ordering::AcqRel, Ordering::Relaxed);
        committed.ok().map(|_| RingTail(next))
    }
}

impl Drop for RingLock<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.writing.lock.store(0, Ordering::Release);
    }
}

impl Resend<'_> {
    /// Notes that the kernel has taken the next `count` bytes.
    pub fn advance(&mut self, count: u32) {
        self.word += count.min(self.extent.len);
        self.extent = self.extent.skip(count);
    }

    /// Notes that the kernel will take no more.
    pub fn abandon(mut self) {
        self.word |= ABANDONED;
    }
}

impl Drop for Resend<'_> {
    fn drop(&mut self) {
        self.ring.writing.resent.store(self.word, Ordering::Release);
    }
}
