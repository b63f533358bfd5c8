//! A connection's payload as slices, for a program that reads and writes it where it lies.
//!
//! Lending trusts the other end of a stream to keep to the protocol, where copying does not. That
//! end is the service or a program of the same user, and either could as well write this process's
//! memory outright. A service that has cut this process off may reuse the memory too, so whatever
//! is written after reading a slice fails if the connection [is lost](Connection::is_lost).

use std::slice;
use std::sync::{Arc, Weak};

use tasio_queues::{Arena, Cursor, End, Pin};

use crate::{Connection, Errno, Reading, Session};

/// A reference may follow a short copied lead, and must itself be no shorter than any other extent.
const LEAST_REFERENCE: u32 = 4 << 10;

/// The only reader of a connection in this process, while it lasts.
pub struct Receiving<'a>(&'a Connection);

/// A connection's writer, which cannot release what a [`Receiving`] has lent.
pub struct Sending<'a>(&'a Connection);

impl Connection {
    /// The two directions. No other process may be reading the connection.
    #[inline]
    pub fn halves(&mut self) -> (Receiving<'_>, Sending<'_>) {
        (Receiving(self), Sending(self))
    }
}

impl Receiving<'_> {
    /// The first run of unreleased bytes, or `most` of it.
    #[inline]
    pub fn front(&self, most: usize) -> Result<&[u8], Errno> {
        let pipe = self.0.end.incoming();
        let mut cursor = pipe.released();
        let count = pipe.written().since(cursor).min(most.try_into().unwrap_or(u32::MAX));
        if !self.0.may_read() {
            return Err(Errno::CONNRESET);
        }
        if count == 0 {
            return Ok(&[]);
        }
        let run = pipe.next(&mut cursor, count).map_err(|_| Errno::CONNRESET)?;
        // SAFETY: the run lies in a mapping that the connection keeps. Its writer has published it,
        // and leaves it alone until it is released, which takes `&mut self`.
        Ok(unsafe { slice::from_raw_parts(run.as_ptr(), run.len()) })
    }

    /// Gives up `count` bytes, which must have arrived.
    #[inline]
    pub fn release(&mut self, count: usize) -> Result<(), Errno> {
        let released = self.0.receive(count, Reading::Take, |run| run.len())?;
        if released == count { Ok(()) } else { Err(Errno::CONNRESET) }
    }
}

impl Sending<'_> {
    /// The session that holds the connection.
    #[inline]
    pub fn session(&self) -> &Session {
        self.0.session()
    }

    /// Copies in as many bytes as there is room for. The result is `AGAIN` if there is none.
    #[inline]
    pub fn send(&self, mut bytes: &[u8]) -> Result<usize, Errno> {
        if self.0.elides(bytes) {
            return self.0.send_elided(std::iter::once(bytes), false).map(|sent| sent.len);
        }
        self.0.send(bytes.len(), false, |run| {
            let count = run.fill_from(bytes);
            bytes = &bytes[count..];
            count
        })
    }

    /// Lets `fill` write the next `count` bytes, which start as zeros, if there is room for them in
    /// one run. Otherwise it is not called.
    #[inline]
    pub fn send_in_place(&self, count: usize, mut fill: impl FnMut(&mut [u8])) -> Result<(), Errno> {
        let sent = self.0.send(count, false, |run| {
            if run.len() != count {
                return 0;
            }
            // SAFETY: the run lies in a mapping that the connection keeps. It is reserved and not yet
            // published, so only the holder of the write lock touches it, and `send` holds that.
            let room = unsafe { slice::from_raw_parts_mut(run.as_ptr(), count) };
            // The chunk may last have carried another connection's bytes.
            room.fill(0);
            fill(room);
            count
        });
        sent.map(drop)
    }

    /// The arena whose [pinned](Pin) chunks this connection can send from. A spliced peer could change them.
    pub fn arena(&self) -> Option<&Arc<Arena>> {
        (!self.0.spliced).then(|| self.0.end.arena())
    }

    /// Like [`Self::send`], for bytes that lie in `chunk`. If any are sent from there there is a receipt, and
    /// they must not change until it [is settled](Receipt::is_settled).
    pub fn send_from(&self, chunk: &Pin, bytes: &[u8]) -> Result<(usize, Option<Receipt>), Errno> {
        let is_near = self.arena().is_some_and(|arena| Arc::ptr_eq(arena, chunk.arena()));
        let Some(offset) = chunk.arena().view().offset_of(bytes.as_ptr().addr()).filter(|_| is_near) else {
            return Ok((self.send(bytes)?, None));
        };
        let sent = self.0.write_by_pieces(false, LEAST_REFERENCE, |writer| writer.put(bytes, offset).len)?;
        let receipt = || Receipt {
            session: Arc::downgrade(self.0.session()),
            end: self.0.end.clone(),
            generation: self.0.generation,
            last: self.0.end.outgoing().staged(),
        };
        Ok((sent.len, (sent.by_reference != 0).then(receipt)))
    }

    /// How many bytes the stream holds, and how many the fast path could put to use at once. A spliced
    /// connection has no such window.
    pub fn backlog_and_window(&self) -> (u32, Option<u32>) {
        let pipe = self.0.end.outgoing();
        let backlog = pipe.staged().since(pipe.released());
        (backlog, (!self.0.spliced).then(|| pipe.window()))
    }

    /// How many bytes wait for their turn in the fast path.
    pub fn queued(&self) -> u32 {
        if self.0.spliced || self.0.is_lost() { 0 } else { self.0.end.outgoing().queued() }
    }

    /// Whether the stream holds fewer than `mark` bytes. If not, it reports room once it does.
    pub fn drains_below(&self, mark: u32) -> bool {
        let pipe = self.0.end.outgoing();
        !self.0.is_lost() && pipe.drains_below(pipe.staged(), mark)
    }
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
