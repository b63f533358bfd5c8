//! A connection of the service's, as a stream of bytes.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr};
use std::sync::atomic::AtomicU32;

use tasio_client::{Connection, Errno, Payload, ReadMode};
use tasio_queues::Bytes;

use crate::client::Call;
use crate::transport;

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

    /// A call that blocks, unless the connection has been set not to.
    #[inline]
    pub(crate) fn blocking(&self) -> Transfer<'_> {
        Transfer(&self.connection, Call::new(&self.connection, false))
    }

    /// A call that never blocks.
    #[inline]
    #[cfg(feature = "tokio")]
    pub(crate) fn nonblocking(&self) -> Transfer<'_> {
        Transfer(&self.connection, Call::new(&self.connection, true))
    }

    pub(crate) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        Ok(self.connection.shut_down(how != Shutdown::Write, how != Shutdown::Read)?)
    }
}

/// One read or write, with Rust's kinds of buffer.
pub(crate) struct Transfer<'a>(&'a Connection, Call<'a>);

impl Transfer<'_> {
    #[inline]
    pub(crate) fn read(mut self, buffer: &mut [u8], reading: ReadMode) -> Result<usize, Errno> {
        let mut done = 0;
        self.1.receive(buffer.len(), false, reading, |run| {
            done += self.0.deliver(run, &mut buffer[done..]);
            run.len()
        })
    }

    pub(crate) fn read_vectored(mut self, mut buffers: &mut [IoSliceMut<'_>]) -> Result<usize, Errno> {
        let room = buffers.iter().map(|buffer| buffer.len()).sum();
        // As `readv`, and unlike `recv`, this does not look at the connection if there is no room.
        if room == 0 {
            return Ok(0);
        }
        let mut offset = 0;
        self.1.receive(room, false, ReadMode::Take, |run| {
            let mut rest = run;
            while !rest.is_empty() {
                let count = self.0.deliver(rest, &mut buffers[0][offset..]);
                rest = rest.skip(count);
                offset += count;
                if offset == buffers[0].len() {
                    buffers.split_off_first_mut();
                    offset = 0;
                }
            }
            run.len()
        })
    }

    #[inline]
    pub(crate) fn write(mut self, buffer: &[u8]) -> Result<usize, Errno> {
        self.1.send(Unsent { first: buffer, rest: &[], len: buffer.len() }, false)
    }

    #[inline]
    pub(crate) fn write_vectored(mut self, buffers: &[IoSlice<'_>]) -> Result<usize, Errno> {
        let len = buffers.iter().fold(0, |sum: usize, buffer| sum.saturating_add(buffer.len()));
        self.1.send(Unsent { first: &[], rest: buffers, len }, false)
    }
}

/// What is left of one write's buffers.
struct Unsent<'a> {
    first: &'a [u8],
    rest: &'a [IoSlice<'a>],
    len: usize,
}

impl Payload for Unsent<'_> {
    #[inline]
    fn left(&self) -> usize {
        self.len
    }

    fn parts(&self, mut skip: usize) -> impl Iterator<Item = &[u8]> {
        std::iter::once(self.first).chain(self.rest.iter().map(|part| &**part)).map(move |part| {
            let skipped = part.len().min(skip);
            skip -= skipped;
            &part[skipped..]
        })
    }

    #[inline]
    fn copy_into(&mut self, run: Bytes<'_>) -> usize {
        let mut done = 0;
        loop {
            let count = run.skip(done).fill_from(self.first);
            self.first = &self.first[count..];
            done += count;
            match self.rest {
                [next, rest @ ..] if done < run.len() => (self.first, self.rest) = (next, rest),
                _ => break,
            }
        }
        self.len -= done;
        done
    }
}
