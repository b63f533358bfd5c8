//! A connection of the service's, as a stream of bytes.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use tasio_client::{Connection, Errno, ReadMode, Unsent};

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
    pub(crate) fn new(connection: Connection, ipv6: bool) -> Arc<Self> {
        let (local, peer) = transport::addresses(&connection, ipv6);
        Arc::new(Self { connection, local, peer, ttl: AtomicU32::new(DEFAULT_TTL) })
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
        self.1.send(Unsent::new(buffer, &[]), false)
    }

    #[inline]
    pub(crate) fn write_vectored(mut self, buffers: &[IoSlice<'_>]) -> Result<usize, Errno> {
        self.1.send(Unsent::new(&[], buffers), false)
    }
}
