//! A connection that blocks, unless it is told not to.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{self, Shutdown, SocketAddr, ToSocketAddrs};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use tasio_client::{ReadMode, Readiness, lock};

use super::blocking::{self, Blocking};
use crate::accelerated::{Accelerated, Unsent};
use crate::connecting::{self, Dialled, MAX_PAUSES, PAUSE};
use crate::error::{first_that_works, invalid};
use crate::options::{Socket, common_methods};

/// A TCP connection, as [`std::net::TcpStream`] is.
///
/// `&TcpStream` reads and writes too, so threads can share one. If the service dies, reads give what had
/// arrived, and then reads and writes fail with [`io::ErrorKind::ConnectionReset`].
///
/// ```
/// use std::io::{ErrorKind, Read};
/// use std::time::Duration;
/// use tasio::net::{TcpListener, TcpStream};
///
/// let silent = TcpListener::bind("127.0.0.1:0")?;
/// let mut stream = TcpStream::connect(silent.local_addr()?)?;
/// stream.set_read_timeout(Some(Duration::from_millis(10)))?;
/// assert_eq!(stream.read(&mut [0; 16]).unwrap_err().kind(), ErrorKind::WouldBlock);
/// # std::io::Result::Ok(())
/// ```
pub struct TcpStream(pub(crate) Carrier);

pub(crate) enum Carrier {
    Accelerated(Arc<Blocking>),
    Kernel(net::TcpStream),
}

impl TcpStream {
    /// Connects to the first of these addresses that answers.
    pub fn connect<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        first_that_works(address.to_socket_addrs()?, |to| Self::connect_by(to, None))
    }

    /// Connects, or fails with [`io::ErrorKind::TimedOut`]. A timeout of zero is an error.
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        check_timeout(Some(timeout))?;
        Self::connect_by(*address, Instant::now().checked_add(timeout))
    }

    fn connect_by(to: SocketAddr, deadline: Option<Instant>) -> io::Result<Self> {
        // The kernel is left half of the time, in case the service never takes the connection.
        let last_pause =
            deadline.map(|deadline| deadline - deadline.saturating_duration_since(Instant::now()) / 2);
        for _ in 0..=MAX_PAUSES {
            match connecting::dial(to)? {
                Dialled::Accelerated(connection) => {
                    blocking::until_ready(&connection, Readiness::WRITABLE, deadline);
                    connecting::handshake(&connection).ok_or_else(timed_out)??;
                    return Ok(Self::accelerated(Arc::new(Accelerated::new(connection, to.is_ipv6()))));
                }
                Dialled::TooSoon if last_pause.is_none_or(|last| Instant::now() + PAUSE < last) => {
                    thread::sleep(PAUSE)
                }
                Dialled::TooSoon | Dialled::Declined => break,
            }
        }
        let left = |deadline: Instant| {
            deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1))
        };
        match deadline {
            Some(deadline) => net::TcpStream::connect_timeout(&to, left(deadline)),
            None => net::TcpStream::connect(to),
        }
        .map(Self::from)
    }

    pub(crate) fn accelerated(stream: Arc<Accelerated>) -> Self {
        Self(Carrier::Accelerated(Arc::new(Blocking::new(stream))))
    }

    fn socket(&self) -> Socket<'_> {
        match &self.0 {
            Carrier::Accelerated(blocking) => Socket::Accelerated(&blocking.stream),
            Carrier::Kernel(stream) => Socket::Kernel(stream.into()),
        }
    }

    /// Another handle on the same connection and its settings. The connection ends with the last.
    pub fn try_clone(&self) -> io::Result<Self> {
        match &self.0 {
            Carrier::Accelerated(blocking) => Ok(Self(Carrier::Accelerated(blocking.clone()))),
            Carrier::Kernel(stream) => stream.try_clone().map(Self::from),
        }
    }

    /// Ends reading, writing or both, and wakes the threads that are blocked in those.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.socket().shutdown(how)
    }

    /// Reads, and leaves the bytes for the next read too.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(blocking) => blocking.read(|stream| stream.read(buffer, ReadMode::Peek)),
            Carrier::Kernel(stream) => stream.peek(buffer),
        }
    }

    /// Makes reads and writes fail with [`io::ErrorKind::WouldBlock`] where they would wait.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        match &self.0 {
            Carrier::Accelerated(blocking) => blocking.nonblocking.store(nonblocking, Relaxed),
            Carrier::Kernel(stream) => stream.set_nonblocking(nonblocking)?,
        }
        Ok(())
    }

    /// What [`Self::set_read_timeout`] has set.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        match &self.0 {
            Carrier::Accelerated(blocking) => Ok(*lock(&blocking.read_timeout)),
            Carrier::Kernel(stream) => stream.read_timeout(),
        }
    }

    /// Makes a read that has waited this long fail with [`io::ErrorKind::WouldBlock`]. Zero is an error.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        match &self.0 {
            Carrier::Accelerated(blocking) => set_timeout(&blocking.read_timeout, timeout),
            Carrier::Kernel(stream) => stream.set_read_timeout(timeout),
        }
    }

    /// What [`Self::set_write_timeout`] has set.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        match &self.0 {
            Carrier::Accelerated(blocking) => Ok(*lock(&blocking.write_timeout)),
            Carrier::Kernel(stream) => stream.write_timeout(),
        }
    }

    /// Ends a write that has waited this long, with [`io::ErrorKind::WouldBlock`] if it has written
    /// nothing. Zero is an error.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        match &self.0 {
            Carrier::Accelerated(blocking) => set_timeout(&blocking.write_timeout, timeout),
            Carrier::Kernel(stream) => stream.set_write_timeout(timeout),
        }
    }
}

common_methods!(TcpStream);

fn check_timeout(timeout: Option<Duration>) -> io::Result<()> {
    if timeout == Some(Duration::ZERO) { Err(invalid("a timeout cannot be zero")) } else { Ok(()) }
}

fn set_timeout(setting: &Mutex<Option<Duration>>, timeout: Option<Duration>) -> io::Result<()> {
    check_timeout(timeout).map(|()| *lock(setting) = timeout)
}

fn timed_out() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "connection timed out")
}

/// The connection stays on the kernel.
impl From<net::TcpStream> for TcpStream {
    fn from(stream: net::TcpStream) -> Self {
        Self(Carrier::Kernel(stream))
    }
}

impl Read for &TcpStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(blocking) => blocking.read(|stream| stream.read(buffer, ReadMode::Take)),
            Carrier::Kernel(stream) => { stream }.read(buffer),
        }
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(blocking) => blocking.read(|stream| stream.read_vectored(buffers)),
            Carrier::Kernel(stream) => { stream }.read_vectored(buffers),
        }
    }
}

impl Write for &TcpStream {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(blocking) => blocking.write(Unsent::new(buffer)),
            Carrier::Kernel(stream) => { stream }.write(buffer),
        }
    }

    fn write_vectored(&mut self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(blocking) => blocking.write(Unsent::vectored(buffers)),
            Carrier::Kernel(stream) => { stream }.write_vectored(buffers),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for TcpStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        (&*self).read_vectored(buffers)
    }
}

impl Write for TcpStream {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        (&*self).write(buffer)
    }

    fn write_vectored(&mut self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        (&*self).write_vectored(buffers)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
