//! A connection that blocks, unless it is told not to.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{self, Shutdown, SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::SocketFlags;
use socket2::SockRef;
use tasio_client::{Connect, Connection, Errno, OwnedConnection, ReadMode, Readiness, Route, Waiting};
use tasio_queues::SocketOption;

use crate::accelerated::Accelerated;
use crate::client::{Wait, client};
use crate::error::{first_that_works, invalid};
use crate::options::{Socket, common_methods};
use crate::transport::{self, Transport};

/// A TCP connection, as [`std::net::TcpStream`] is.
///
/// `&TcpStream` reads and writes too, so threads can share one. A connection within the host outlives the
/// service. If the service carries the connection and dies, reads give what had arrived, and then reads and writes
/// fail with [`io::ErrorKind::ConnectionReset`].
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
    Accelerated(Arc<Accelerated>),
    Kernel(Arc<OwnedConnection>),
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
        let last_pause = deadline.map(|deadline| deadline - time_left(deadline) / 2);
        let socket = transport::kernel_socket(to, SocketFlags::empty())?;
        let mut pauses = 0..Connect::BLOCKING_PAUSES;
        let transport = loop {
            let has_time = last_pause.is_none_or(|last| Instant::now() + Connect::PAUSE < last);
            match transport::route(client(), &socket, to, has_time && pauses.next().is_some())? {
                Route::Accelerated(connection) => {
                    await_handshake(&connection, deadline)?;
                    break Transport::Accelerated(connection);
                }
                Route::Pause => thread::sleep(Connect::PAUSE),
                Route::Kernel(reason) => {
                    connect_in_kernel(&socket, to, deadline)?;
                    break Transport::Kernel(transport::follow(client(), socket.into(), reason));
                }
            }
        };
        Ok(Self::new(transport, to.is_ipv6()))
    }

    pub(crate) fn new(transport: Transport, ipv6: bool) -> Self {
        Self(match transport {
            Transport::Accelerated(connection) => Carrier::Accelerated(Accelerated::new(connection, ipv6)),
            Transport::Kernel(stream) => Carrier::Kernel(stream),
        })
    }

    fn socket(&self) -> Socket<'_> {
        match &self.0 {
            Carrier::Accelerated(stream) => Socket::Accelerated(stream),
            Carrier::Kernel(stream) => Socket::owned(stream),
        }
    }

    /// Another handle on the same connection and its settings. The connection ends with the last.
    pub fn try_clone(&self) -> io::Result<Self> {
        match &self.0 {
            Carrier::Accelerated(stream) => Ok(Self(Carrier::Accelerated(stream.clone()))),
            Carrier::Kernel(stream) => Ok(Self(Carrier::Kernel(stream.clone()))),
        }
    }

    /// Ends reading, writing or both, and wakes the threads that are blocked in those.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.socket().shutdown(how)
    }

    /// Reads, and leaves the bytes for the next read too.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(stream) => Ok(stream.blocking().read(buffer, ReadMode::Peek)?),
            Carrier::Kernel(stream) => {
                Ok(stream.transfer(Waiting::InCall, |transfer| transfer.read(buffer, ReadMode::Peek))?)
            }
        }
    }

    /// Makes reads and writes fail with [`io::ErrorKind::WouldBlock`] where they would wait.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        match &self.0 {
            Carrier::Accelerated(stream) => stream.connection.set_nonblocking(nonblocking),
            Carrier::Kernel(stream) => change_setting(stream, |socket| socket.set_nonblocking(nonblocking))?,
        }
        Ok(())
    }

    /// What [`Self::set_read_timeout`] has set.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        match &self.0 {
            Carrier::Accelerated(stream) => Ok(timeout(stream, SocketOption::ReceiveTimeout)),
            Carrier::Kernel(stream) => stream.socket().read_timeout(),
        }
    }

    /// Makes a read that has waited this long fail with [`io::ErrorKind::WouldBlock`]. Zero is an error.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        match &self.0 {
            Carrier::Accelerated(stream) => set_timeout(stream, SocketOption::ReceiveTimeout, timeout),
            Carrier::Kernel(stream) => change_setting(stream, |socket| socket.set_read_timeout(timeout)),
        }
    }

    /// What [`Self::set_write_timeout`] has set.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        match &self.0 {
            Carrier::Accelerated(stream) => Ok(timeout(stream, SocketOption::SendTimeout)),
            Carrier::Kernel(stream) => stream.socket().write_timeout(),
        }
    }

    /// Ends a write that has waited this long, with [`io::ErrorKind::WouldBlock`] if it has written
    /// nothing. Zero is an error.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        match &self.0 {
            Carrier::Accelerated(stream) => set_timeout(stream, SocketOption::SendTimeout, timeout),
            Carrier::Kernel(stream) => change_setting(stream, |socket| socket.set_write_timeout(timeout)),
        }
    }
}

common_methods!(TcpStream);

fn connect_in_kernel(socket: &OwnedFd, to: SocketAddr, deadline: Option<Instant>) -> io::Result<()> {
    if let Some(deadline) = deadline {
        return SockRef::from(socket).connect_timeout(&to.into(), time_left(deadline));
    }
    // The handshake goes on after a signal, and may be over by the next try.
    match rustix::io::retry_on_intr(|| rustix::net::connect(socket, &to)) {
        Ok(()) | Err(Errno::ISCONN) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn await_handshake(connection: &Connection, deadline: Option<Instant>) -> io::Result<()> {
    let is_over = || !connection.readiness(Readiness::WRITABLE).is_empty();
    let mut wait = Wait::new(Instant::now(), deadline.map(time_left));
    let _ = wait.until(connection, &connection.endpoint().writers, None, is_over);
    let timed_out = || io::Error::new(io::ErrorKind::TimedOut, "connection timed out");
    Ok(connection.handshake().ok_or_else(timed_out)??)
}

/// Changes whether or how long calls block, which a splice keeps a copy of.
fn change_setting(
    stream: &OwnedConnection,
    change: impl FnOnce(&net::TcpStream) -> io::Result<()>,
) -> io::Result<()> {
    change(stream.socket()).map(|()| stream.refresh_settings())
}

/// It is never zero, which std refuses as a timeout.
fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1))
}

fn check_timeout(timeout: Option<Duration>) -> io::Result<()> {
    if timeout == Some(Duration::ZERO) { Err(invalid("a timeout cannot be zero")) } else { Ok(()) }
}

fn timeout(stream: &Accelerated, setting: SocketOption) -> Option<Duration> {
    stream.get(setting).filter(|&micros| micros != 0).map(Duration::from_micros)
}

fn set_timeout(stream: &Accelerated, setting: SocketOption, timeout: Option<Duration>) -> io::Result<()> {
    let micros = timeout.map(|timeout| timeout.as_nanos().div_ceil(1000).try_into().unwrap_or(u64::MAX));
    check_timeout(timeout).map(|()| stream.set(setting, micros))
}

/// The connection stays on the kernel.
impl From<net::TcpStream> for TcpStream {
    fn from(stream: net::TcpStream) -> Self {
        Self(Carrier::Kernel(OwnedConnection::left_to_kernel(stream)))
    }
}

impl Read for &TcpStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(stream) => Ok(stream.blocking().read(buffer, ReadMode::Take)?),
            Carrier::Kernel(stream) => {
                Ok(stream.transfer(Waiting::InCall, |transfer| transfer.read(buffer, ReadMode::Take))?)
            }
        }
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(stream) => Ok(stream.blocking().read_vectored(buffers)?),
            Carrier::Kernel(stream) => {
                Ok(stream.transfer(Waiting::InCall, |transfer| transfer.read_vectored(buffers))?)
            }
        }
    }
}

impl Write for &TcpStream {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(stream) => Ok(stream.blocking().write(buffer)?),
            Carrier::Kernel(stream) => {
                Ok(stream.transfer(Waiting::InCall, |transfer| transfer.write(buffer))?)
            }
        }
    }

    fn write_vectored(&mut self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(stream) => Ok(stream.blocking().write_vectored(buffers)?),
            Carrier::Kernel(stream) => {
                Ok(stream.transfer(Waiting::InCall, |transfer| transfer.write_vectored(buffers))?)
            }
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
