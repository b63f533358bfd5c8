//! A connection of the service's, as a stream of bytes that never blocks.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr};
use std::sync::atomic::AtomicU32;

use tasio_client::{Connection, Errno, ReadMode};
use tasio_queues::Bytes;

use crate::{pace, transport};

/// What the service puts in its packets.
pub(crate) const DEFAULT_TTL: u32 = 64;

pub(crate) struct Accelerated {
    pub(crate) connection: Connection,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    /// It is only read back.
    pub(crate) ttl: AtomicU32,
}

impl Accelerated {
    pub(crate) fn new(connection: Connection, ipv6: bool) -> Self {
        let (local, peer) = transport::addresses(&connection, ipv6);
        Self { connection, local, peer, ttl: AtomicU32::new(DEFAULT_TTL) }
    }

    #[inline]
    pub(crate) fn read(&self, buffer: &mut [u8], reading: ReadMode) -> Result<usize, Errno> {
        let mut done = 0;
        self.connection.receive(buffer.len(), reading, |run| {
            done += self.connection.deliver(run, &mut buffer[done..]);
            run.len()
        })
    }

    pub(crate) fn read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> Result<usize, Errno> {
        let room = buffers.iter().map(|buffer| buffer.len()).sum();
        // As `readv`, and unlike `recv`, this does not look at the connection if there is no room.
        if room == 0 {
            return Ok(0);
        }
        let (mut index, mut offset) = (0, 0);
        self.connection.receive(room, ReadMode::Take, |run| {
            let mut rest = run;
            while !rest.is_empty() {
                let count = self.connection.deliver(rest, &mut buffers[index][offset..]);
                (rest, offset) = (rest.skip(count), offset + count);
                if offset == buffers[index].len() {
                    (index, offset) = (index + 1, 0);
                }
            }
            run.len()
        })
    }

    /// Writes as much as there is room for, and takes that out of `unsent`.
    #[inline]
    pub(crate) fn write(&self, unsent: &mut Unsent<'_>) -> Result<usize, Errno> {
        let sent = if self.connection.can_elide() && unsent.parts().any(|part| self.connection.elides(part)) {
            self.connection
                .send_elided(unsent.parts(), false)
                .map(|sent| sent.len)
                .inspect(|&sent| unsent.skip(sent))?
        } else {
            self.connection.send(unsent.len, false, |run| unsent.move_into(run))?
        };
        if !self.connection.is_spliced() {
            pace::note_write(self.connection.session(), sent);
        }
        Ok(sent)
    }

    pub(crate) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        Ok(self.connection.shut_down(how != Shutdown::Write, how != Shutdown::Read)?)
    }
}

/// What is left of one write's buffers.
pub(crate) struct Unsent<'a> {
    first: &'a [u8],
    rest: &'a [IoSlice<'a>],
    len: usize,
}

impl<'a> Unsent<'a> {
    #[inline]
    pub(crate) fn new(buffer: &'a [u8]) -> Self {
        Self { first: buffer, rest: &[], len: buffer.len() }
    }

    #[inline]
    pub(crate) fn vectored(buffers: &'a [IoSlice<'a>]) -> Self {
        let len = buffers.iter().fold(0, |sum: usize, buffer| sum.saturating_add(buffer.len()));
        Self { first: &[], rest: buffers, len }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(self.first).chain(self.rest.iter().map(|part| &**part))
    }

    fn skip(&mut self, mut count: usize) {
        self.len -= count;
        while let (true, [next, rest @ ..]) = (count > self.first.len(), self.rest) {
            (count, self.first, self.rest) = (count - self.first.len(), next, rest);
        }
        self.first = &self.first[count..];
    }

    #[inline]
    fn move_into(&mut self, run: Bytes<'_>) -> usize {
        let mut done = 0;
        loop {
            let count = run.skip(done).fill_from(self.first);
            (self.first, done) = (&self.first[count..], done + count);
            match self.rest {
                [next, rest @ ..] if done < run.len() => (self.first, self.rest) = (next, rest),
                _ => break,
            }
        }
        self.len -= done;
        done
    }
}
