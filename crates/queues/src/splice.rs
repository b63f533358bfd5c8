//! The memory of one spliced connection: a [`Ring`] for each direction, and who waits at each end.
//!
//! The service makes it for two ends of a kernel connection, and has no further part. For a connection to another host
//! the service is the second end. The memory serves for one take-over: a connection that has gone back to the kernel gets
//! new memory the next time.

mod custody;
mod references;
mod ring;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

pub use self::custody::{Custody, Handover, Shut};
pub use self::references::{OfferId, Reference, References};
pub use self::ring::{Extent, Resend, Ring, RingBuffer, RingLock, RingTail, Source, Unread};
use crate::sync::{AtomicU32, AtomicU64, Ordering, fence, fence_after_update, join, split};
use crate::{Bytes, Change, Mapping, Shareable, Side, WaitQueue, Watch, Watchers};

/// The header and the start of both rings fill one page, which is all that small messages touch.
const FIRST_PAGE: usize = 4096;
const HEADER: usize = FIRST_PAGE - 2 * Ring::SMALL as usize;
/// The rest of each ring starts at a multiple of every page size, so that all of it can be freed.
const LARGE_START: usize = 64 << 10;
const LEN: usize = LARGE_START + 2 * Ring::CAPACITY as usize;

#[cfg(not(loom))]
const _: () = assert!(size_of::<Header>() <= HEADER && size_of::<WithReferences>() <= LARGE_START);

bitflags::bitflags! {
    /// How far one end has got. No flag is ever cleared.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Stage: u32 {
        /// It has mapped the memory.
        const JOINED = 1;
        /// All its calls look at the rings, so its peer may write there.
        const READY = 1 << 1;
        /// One of its holders has put it back in the kernel's epoll sets that they share.
        const REGISTERED = 1 << 2;
    }
}

const ROOM_IS_KNOWN: u32 = 1 << 30;
const WANTS_ROOM: u32 = 1 << 31;

/// One end of a spliced connection.
#[derive(Default)]
#[repr(C, align(64))]
pub struct SpliceEnd {
    stage: AtomicU32,
    watches_used: AtomicU32,
    /// Where blocking reads sleep.
    pub readers: WaitQueue,
    /// Where blocking writes sleep.
    pub writers: WaitQueue,
    watches: [AtomicU64; 5],
    holder: AtomicU64,
}

impl SpliceEnd {
    /// Whether it has reached this stage.
    #[inline]
    pub fn has(&self, stage: Stage) -> bool {
        self.stage.load(Ordering::Acquire) & stage.bits() != 0
    }

    /// Records a stage. It is false if the end had reached it before.
    pub fn reach(&self, stage: Stage) -> bool {
        let before = self.stage.fetch_or(stage.bits(), Ordering::AcqRel);
        fence(Ordering::SeqCst);
        before & stage.bits() == 0
    }

    /// Whether its one epoll item waits for room, if a holder has said. It shares a word with the stages.
    pub fn wants_room(&self) -> Option<bool> {
        fence(Ordering::SeqCst);
        let word = self.stage.load(Ordering::Acquire);
        (word & ROOM_IS_KNOWN != 0).then_some(word & WANTS_ROOM != 0)
    }

    /// Sets [`Self::wants_room`].
    pub fn set_wants_room(&self, wants: Option<bool>) {
        let bits = wants.map_or(0, |wants| if wants { ROOM_IS_KNOWN | WANTS_ROOM } else { ROOM_IS_KNOWN });
        let replace = |word| Some(word & !(ROOM_IS_KNOWN | WANTS_ROOM) | bits);
        let _ = self.stage.fetch_update(Ordering::AcqRel, Ordering::Relaxed, replace);
        fence(Ordering::SeqCst);
    }

    /// The ready sets that follow this end.
    #[inline]
    pub fn watchers(&self) -> Watchers<'_> {
        Watchers { used: &self.watches_used, entries: &self.watches }
    }

    /// Announces a change that has been published: runs [`Watchers::notify`], and wakes blocked calls.
    #[inline]
    pub fn signal(&self, change: Change, mark: impl FnMut(Watch) -> bool) {
        fence(Ordering::SeqCst);
        self.signal_after_update(change, mark);
    }

    /// Like [`Self::signal`], for a change that a compare-and-swap has just published.
    #[inline]
    pub fn signal_after_update(&self, change: Change, mark: impl FnMut(Watch) -> bool) {
        fence_after_update();
        self.watchers().notify_after_fence(change, mark);
        if change.contains(Change::READABLE) {
            self.readers.wake();
        }
        if change.contains(Change::WRITABLE) {
            self.writers.wake();
        }
    }

    /// A process that has said that it holds this end, and its descriptor for the kernel's socket.
    pub fn holder(&self) -> (i32, i32) {
        let (process, fd) = split(self.holder.load(Ordering::Relaxed));
        (process.cast_signed(), fd.cast_signed())
    }

    /// Sets [`Self::holder`].
    pub fn set_holder(&self, process: i32, fd: i32) {
        self.holder.store(join(process.cast_unsigned(), fd.cast_unsigned()), Ordering::Relaxed);
    }
}

#[repr(C)]
struct Header {
    ends: [SpliceEnd; 2],
    /// Each side writes the ring of its own index.
    rings: [Ring; 2],
    handover: Handover,
}

// SAFETY: `repr(C)` throughout, and atomics alone.
unsafe impl Shareable for Header {}

/// The references follow the first page.
#[repr(C)]
struct WithReferences {
    first_page: [AtomicU64; FIRST_PAGE / 8],
    references: [References; 2],
}

// SAFETY: as above.
unsafe impl Shareable for WithReferences {}

/// A mapping of a spliced connection's memory. It spans 8 MiB, and takes memory only where it is used.
pub struct SpliceMemory(Mapping);

impl SpliceMemory {
    /// Makes the memory, and gives the descriptor that grants it.
    pub fn create() -> io::Result<OwnedFd> {
        Mapping::create_file("tasio-splice", LEN)
    }

    /// Maps memory that the service has granted.
    pub fn open(fd: BorrowedFd<'_>) -> io::Result<Self> {
        Mapping::open(fd, LEN).map(Self)
    }

    /// One of the two ends.
    #[inline]
    pub fn end(&self, side: Side) -> &SpliceEnd {
        &self.0.header::<Header>().ends[side as usize]
    }

    /// The ring that this side writes.
    #[inline]
    pub fn ring(&self, writer: Side) -> &Ring {
        &self.0.header::<Header>().rings[writer as usize]
    }

    /// What the holes in that ring stand for.
    #[inline]
    pub fn references(&self, writer: Side) -> &References {
        &self.0.header::<WithReferences>().references[writer as usize]
    }

    /// Who speaks for the connection, if the other end is the service.
    #[inline]
    pub fn handover(&self) -> &Handover {
        &self.0.header::<Header>().handover
    }

    /// Ends the splice in both directions. Each end finishes the move to the kernel at its next call.
    pub fn seal(&self) {
        self.ring(Side::First).seal();
        self.ring(Side::Second).seal();
    }

    /// Whether neither direction will take any more bytes.
    pub fn is_sealed(&self) -> bool {
        self.ring(Side::First).tail().is_sealed() && self.ring(Side::Second).tail().is_sealed()
    }

    /// The runs of memory that make up an extent of the ring that this side writes.
    #[inline]
    pub fn runs(&self, writer: Side, mut extent: Extent) -> impl Iterator<Item = Bytes<'_>> {
        std::iter::from_fn(move || {
            let (start, end) = match extent.offset {
                _ if extent.len == 0 => return None,
                ..Ring::SMALL => (HEADER + writer as usize * Ring::SMALL as usize, Ring::SMALL),
                _ => (LARGE_START + writer as usize * Ring::CAPACITY as usize, Ring::CAPACITY),
            };
            let len = extent.len.min(end - extent.offset);
            let run = self.0.bytes(start + extent.offset as usize, len as usize);
            extent = extent.skip(len);
            run
        })
    }

    /// Copies as many of these bytes as `buffer` holds, and gives their number.
    pub fn copy_out(&self, writer: Side, extent: Extent, buffer: &mut [u8]) -> usize {
        self.runs(writer, extent.take(buffer.len())).fold(0, |len, run| len + run.copy_to(&mut buffer[len..]))
    }

    /// Copies as many of `bytes` as the extent holds into it.
    pub fn copy_in(&self, writer: Side, extent: Extent, bytes: &[u8]) {
        self.runs(writer, extent).fold(0, |len, run| len + run.fill_from(&bytes[len..]));
    }

    /// Gives `send` the bytes that have yet to be resent, until it fails. It gets private copies, since the peer can change
    /// the ring's, and says how many it has taken.
    pub fn resend<E>(
        &self,
        writer: Side,
        resend: &mut Resend<'_>,
        mut send: impl FnMut(&[u8]) -> Result<usize, E>,
    ) -> Result<(), E> {
        let mut buffer = vec![0; resend.extent.take(256 << 10).len() as usize];
        while !resend.extent.is_empty() {
            let len = self.copy_out(writer, resend.extent, &mut buffer);
            resend.advance(u32::try_from(send(&buffer[..len])?).unwrap_or(u32::MAX));
        }
        Ok(())
    }

    /// Frees the pages of a ring, but for those of small messages. The ring must be empty, and locked.
    pub fn trim(&self, writer: Side) {
        let capacity = Ring::CAPACITY as usize;
        if let Some(pages) = self.0.bytes(LARGE_START + writer as usize * capacity, capacity) {
            pages.discard();
        }
    }
}
