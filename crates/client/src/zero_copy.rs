//! Reads and writes for a program that reads ahead of what it releases, and sends pinned chunks.
//!
//! No slice of shared memory is ever made here. The service can write or discard any of an arena at any time,
//! and so can a forked child, while Rust requires that the bytes behind a slice stay as they are.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use tasio_queues::{Arena, Bytes, Corrupt, Cursor, End, MAX_BACKLOG, MappedStream, Pin};

use crate::transfer::clamp;
use crate::writer::Writer;
use crate::{Connection, Direction, Errno, ReadMode, Session};

/// A reference may follow a short copied lead, and must itself be no shorter than any other extent.
const MIN_REFERENCE: u32 = 4 << 10;

impl Connection {
    /// Appends a copy of some bytes that have arrived, counted from the first that is unreleased. They stay in the stream.
    /// The caller is the only reader of the connection.
    #[inline]
    pub fn copy_unreleased(&self, range: Range<usize>, into: &mut Vec<u8>) -> Result<(), Errno> {
        let stream = self.end.incoming();
        let mut cursor = stream.released();
        let available = stream.written().since(cursor);
        let [skip, count] = [range.start, range.len()].map(|count| u32::try_from(count).unwrap_or(u32::MAX));
        if !self.may_read() || available > 2 * MAX_BACKLOG || skip.saturating_add(count) > available {
            return Err(Errno::CONNRESET);
        }
        into.reserve(count as usize);
        let room = &mut into.spare_capacity_mut()[..count as usize];
        let mut filled = 0;
        stream
            .walk(&mut cursor, skip, |_| ())
            .and_then(|()| {
                stream.walk(&mut cursor, count, |run| filled += run.copy_to_uninit(&mut room[filled..]))
            })
            .map_err(|_| Errno::CONNRESET)?;
        // The service frees an evicted client's memory at once, and those bytes were not the stream's.
        if !self.is_current() {
            return Err(Errno::CONNRESET);
        }
        // SAFETY: the first `filled` bytes of the spare capacity have just been written.
        unsafe { into.set_len(into.len() + filled) };
        Ok(())
    }

    /// Gives up `count` bytes, which must have arrived.
    #[inline]
    pub fn release(&self, count: usize) -> Result<(), Errno> {
        let released = self.receive(count, ReadMode::Take, |run| run.len())?;
        if released == count { Ok(()) } else { Err(Errno::CONNRESET) }
    }

    /// Copies in as many bytes as there is room for. The result is `AGAIN` if there is none.
    #[inline]
    pub fn send_slice(&self, mut bytes: &[u8]) -> Result<usize, Errno> {
        if self.elides(bytes) {
            return self.send_elided(std::iter::once(bytes), false).map(|sent| sent.len);
        }
        self.send(bytes.len(), false, |run| {
            let count = run.fill_from(bytes);
            bytes = &bytes[count..];
            count
        })
    }

    /// Like [`Self::send_slice`], for bytes that may come between two references.
    pub fn send_between_references(&self, bytes: &[u8]) -> Result<usize, Errno> {
        let put = |writer: &mut Writer<'_>, bytes: &[u8]| writer.put(bytes, 0).len;
        Ok(self.write_by_pieces(false, MIN_REFERENCE, std::iter::once(bytes), put)?.len)
    }

    /// The arena whose [pinned](Pin) chunks this connection can send from. Those of a connection that a forked
    /// child has lost are its parent's.
    pub fn arena_to_send_from(&self) -> Option<&Arc<Arena>> {
        (!self.is_lost()).then(|| self.end.arena())
    }

    /// Sends the start of this part of `chunk` from where it lies, unless that is impossible or would not pay. Gives
    /// how many bytes it took. They should not change until the receipt [is settled](Receipt::is_settled).
    pub fn send_from(&self, chunk: &Pin, part: Range<usize>) -> Result<Option<(usize, Receipt)>, Errno> {
        let is_usable = self.arena_to_send_from().is_some_and(|arena| Arc::ptr_eq(arena, chunk.arena()));
        if !is_usable || part.end > Pin::LEN {
            return Ok(None);
        }
        let stream = self.end.outgoing();
        let access = self.access(Direction::Out)?;
        if access.is_shared() {
            return Ok(None);
        }
        self.check_writable()?;
        let mut end = stream.staged();
        let count = stream.allowance(end, clamp(part.len()));
        if count < MIN_REFERENCE || !stream.has_spare_extents(end) {
            return Ok(None);
        }
        let offset = chunk.offset() + clamp(part.start);
        append_reference(stream, &mut end, chunk.bytes().skip(part.start), offset, count)
            .map_err(|_| Errno::CONNRESET)?;
        self.commit(end, self.is_corked(false));
        let receipt = Receipt {
            session: Arc::downgrade(self.session()),
            end: self.end.clone(),
            generation: self.generation,
            last: end,
        };
        Ok(Some((count as usize, receipt)))
    }

    /// How many bytes the stream holds, and how many the fast path could put to use at once.
    pub fn backlog_and_window(&self) -> (u32, u32) {
        let stream = self.end.outgoing();
        let backlog = stream.staged().since(stream.released());
        (backlog, stream.window())
    }

    /// How many bytes wait for their turn in the fast path.
    pub fn queued(&self) -> u32 {
        if self.is_lost() { 0 } else { self.end.outgoing().queued() }
    }

    /// Whether the stream holds fewer than `mark` bytes. If not, it reports room once it does.
    pub fn drains_below(&self, mark: u32) -> bool {
        let stream = self.end.outgoing();
        !self.is_lost() && stream.drains_below(stream.staged(), mark)
    }
}

/// Adds the first `count` of `bytes`, which lie at `offset` in the arena. A few are copied, to use up the last extent.
fn append_reference(
    stream: MappedStream<'_>,
    end: &mut Cursor,
    bytes: Bytes<'_>,
    offset: u32,
    count: u32,
) -> Result<(), Corrupt> {
    let lead = stream.close_extent(*end)?;
    let rest = count.checked_sub(lead).ok_or(Corrupt("an extent"))?;
    let mut source = bytes.as_atomics().iter();
    stream.walk(end, lead, |run| {
        for (to, from) in run.as_atomics().iter().zip(&mut source) {
            to.store(from.load(Relaxed), Relaxed);
        }
    })?;
    stream.append_reference(end, offset + lead, rest)
}

/// For bytes that were sent by reference. It may outlast the connection, as the service's need of them may.
pub struct Receipt {
    session: Weak<Session>,
    end: End,
    generation: u32,
    last: Cursor,
}

impl Receipt {
    /// Whether the service has finished with the bytes: they are acknowledged, or the connection is no more.
    pub fn is_settled(&self) -> bool {
        self.end.outgoing().released().since(self.last).cast_signed() >= 0
            || self.end.endpoint().generation() != self.generation
            || self.session.upgrade().is_none_or(|session| !session.is_alive())
    }

    /// How many bytes have been written since.
    pub fn bytes_after(&self) -> u32 {
        self.end.outgoing().staged().since(self.last)
    }
}
