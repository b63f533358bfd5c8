//! A connection's payload as slices, for a program that reads and writes it where it lies.
//!
//! Lending trusts the other end of a stream to keep to the protocol, where copying does not. That
//! end is the service or a program of the same user, and either could as well write this process's
//! memory outright. A service that has cut this process off may reuse the memory too, so whatever
//! is written after reading a slice fails if the connection [is lost](Connection::is_lost).

use std::slice;

use crate::{Connection, Errno, Reading, Session};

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
}
