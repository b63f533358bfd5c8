//! A connection for tokio.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::BufMut;
use rustix::net::SocketFlags;
use tasio_client::{Audience, Connect, Direction, Errno, Fallback, ReadMode, Route};
use tasio_queues::Change;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};
use tokio::net::{ToSocketAddrs, lookup_host};

use super::descriptors::Ticker;
use super::kernel;
use super::owned::Owned;
use super::reactor::Reactor;
use super::wakers::WakerSlot;
use super::watched::Watched;
use crate::accelerated::Accelerated;
use crate::client::client;
use crate::error::no_address;
use crate::options::{Socket, common_methods};
use crate::{net, transport};

/// A TCP connection, as [`tokio::net::TcpStream`] is.
///
/// A connection within the host outlives the service. If the service carries the connection and dies, reads give what
/// had arrived, and then reads and writes fail with [`io::ErrorKind::ConnectionReset`].
/// See [the module](super) for an example, and for cancellation.
pub struct TcpStream(Carrier);

enum Carrier {
    Accelerated(Watched),
    /// The kernel has opened it, and it may be spliced.
    Owned(Owned),
    /// The program has made it with tokio or std, so its past is unknown.
    Kernel(tokio::net::TcpStream),
}

impl TcpStream {
    /// Connects to the first of these addresses that answers.
    pub async fn connect<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        let mut last = None;
        for to in lookup_host(address).await? {
            match Self::connect_to(to).await {
                Ok(stream) => return Ok(stream),
                Err(error) => last = Some(error),
            }
        }
        Err(last.unwrap_or_else(no_address))
    }

    async fn connect_to(to: SocketAddr) -> io::Result<Self> {
        let socket = transport::kernel_socket(to, SocketFlags::NONBLOCK)?;
        let mut pauses = 0..Connect::BLOCKING_PAUSES;
        let reason = loop {
            // A connection that could not be waited for must not be started.
            let session = client().session_for_connect(to, &Default::default());
            let reactor = session.and_then(|session| {
                Reactor::current(&session, Audience::Trusted).map_err(|_| Fallback::EXHAUSTED)
            });
            let _reactor = match reactor {
                Ok(reactor) => reactor,
                Err(reason) => break reason,
            };
            match transport::route(client(), &socket, to, pauses.next().is_some())? {
                Route::Accelerated(connection) => {
                    let watched = Watched::new(Accelerated::new(connection, to.is_ipv6()), Arc::default())?;
                    let outcome = |stream: &Accelerated| stream.connection.handshake().ok_or(Errno::AGAIN);
                    watched.io(Change::all(), outcome).await??;
                    return Ok(Self(Carrier::Accelerated(watched)));
                }
                Route::Pause => Ticker::new(Connect::PAUSE)?.tick().await?,
                Route::Kernel(reason) => break reason,
            }
        };
        match rustix::net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        let owned = Owned::new(transport::follow(client(), socket.into(), reason))?;
        owned.handshake().await?;
        Ok(Self(Carrier::Owned(owned)))
    }

    /// Gives the current runtime a stream that has been set not to block. It stays on the kernel.
    pub fn from_std(stream: std::net::TcpStream) -> io::Result<Self> {
        tokio::net::TcpStream::from_std(stream).map(Self::from)
    }

    /// Takes the connection out of its runtime, set not to block. `try_from` gives it to another.
    pub fn into_std(self) -> io::Result<net::TcpStream> {
        let stream = match self.0 {
            Carrier::Accelerated(watched) => {
                net::TcpStream(net::Carrier::Accelerated(watched.socket.clone()))
            }
            Carrier::Owned(owned) => net::TcpStream(net::Carrier::Kernel(owned.connection.clone())),
            Carrier::Kernel(stream) => stream.into_std()?.into(),
        };
        stream.set_nonblocking(true).map(|()| stream)
    }

    fn socket(&self) -> Socket<'_> {
        match &self.0 {
            Carrier::Accelerated(watched) => Socket::Accelerated(&watched.socket),
            Carrier::Owned(owned) => Socket::owned(&owned.connection),
            Carrier::Kernel(stream) => Socket::Kernel(stream.into(), None),
        }
    }

    /// Makes dropping the stream reset the connection.
    pub fn set_zero_linger(&self) -> io::Result<()> {
        self.set_linger(Some(Duration::ZERO))
    }

    /// Waits for any of the events of interest. Any number of tasks may wait at once.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        match &self.0 {
            Carrier::Accelerated(watched) => watched.ready(interest).await,
            Carrier::Owned(owned) => owned.ready(interest).await,
            Carrier::Kernel(stream) => stream.ready(interest).await,
        }
    }

    /// Waits until [`Self::try_read`] is worth a try.
    pub async fn readable(&self) -> io::Result<()> {
        self.ready(Interest::READABLE).await.map(drop)
    }

    /// Waits until [`Self::try_write`] is worth a try.
    pub async fn writable(&self) -> io::Result<()> {
        self.ready(Interest::WRITABLE).await.map(drop)
    }

    /// Polls [`Self::readable`]. Of the tasks that poll for reading, only the last is woken.
    pub fn poll_read_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &self.0 {
            Carrier::Accelerated(watched) => watched.poll_ready(context, Interest::READABLE),
            Carrier::Owned(owned) => owned.poll_ready(context, Direction::In),
            Carrier::Kernel(stream) => stream.poll_read_ready(context),
        }
    }

    /// Polls [`Self::writable`]. Of the tasks that poll for writing, only the last is woken.
    pub fn poll_write_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &self.0 {
            Carrier::Accelerated(watched) => watched.poll_ready(context, Interest::WRITABLE),
            Carrier::Owned(owned) => owned.poll_ready(context, Direction::Out),
            Carrier::Kernel(stream) => stream.poll_write_ready(context),
        }
    }

    /// Reads, and leaves the bytes for the next read too.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(watched) => {
                watched.io(Change::READABLE, |stream| stream.nonblocking().read(buffer, ReadMode::Peek)).await
            }
            Carrier::Owned(owned) => owned.peek(buffer).await,
            Carrier::Kernel(stream) => stream.peek(buffer).await,
        }
    }

    /// Polls [`Self::peek`]. Of the tasks that poll for reading, only the last is woken.
    pub fn poll_peek(&self, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<usize>> {
        match &self.0 {
            Carrier::Accelerated(watched) => watched.poll_read(context, buffer, ReadMode::Peek),
            Carrier::Owned(owned) => owned.poll_read(context, buffer, ReadMode::Peek),
            Carrier::Kernel(stream) => stream.poll_peek(context, buffer),
        }
    }

    /// Reads what has arrived, or fails with [`io::ErrorKind::WouldBlock`].
    pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(watched) => Ok(watched.socket.nonblocking().read(buffer, ReadMode::Take)?),
            Carrier::Owned(owned) => {
                owned.try_io(Direction::In, |transfer| transfer.read(buffer, ReadMode::Take))
            }
            Carrier::Kernel(stream) => stream.try_read(buffer),
        }
    }

    /// [`Self::try_read`], into several buffers.
    pub fn try_read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(watched) => Ok(watched.socket.nonblocking().read_vectored(buffers)?),
            Carrier::Owned(owned) => owned.try_io(Direction::In, |transfer| transfer.read_vectored(buffers)),
            Carrier::Kernel(stream) => stream.try_read_vectored(buffers),
        }
    }

    /// [`Self::try_read`], onto the end of a buffer.
    pub fn try_read_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(watched) => Ok(watched.read_buf(buffer)?),
            Carrier::Owned(owned) => owned.try_read_buf(buffer),
            Carrier::Kernel(stream) => stream.try_read_buf(buffer),
        }
    }

    /// Writes what there is room for, or fails with [`io::ErrorKind::WouldBlock`].
    pub fn try_write(&self, buffer: &[u8]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(watched) => Ok(watched.socket.nonblocking().write(buffer)?),
            Carrier::Owned(owned) => owned.try_io(Direction::Out, |transfer| transfer.write(buffer)),
            Carrier::Kernel(stream) => stream.try_write(buffer),
        }
    }

    /// [`Self::try_write`], from several buffers.
    pub fn try_write_vectored(&self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        match &self.0 {
            Carrier::Accelerated(watched) => Ok(watched.socket.nonblocking().write_vectored(buffers)?),
            Carrier::Owned(owned) => {
                owned.try_io(Direction::Out, |transfer| transfer.write_vectored(buffers))
            }
            Carrier::Kernel(stream) => stream.try_write_vectored(buffers),
        }
    }

    #[inline]
    pub(super) fn poll_read_shared(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match &self.0 {
            Carrier::Accelerated(watched) => watched.poll_read(context, buffer, ReadMode::Take).map_ok(drop),
            Carrier::Owned(owned) => owned.poll_read(context, buffer, ReadMode::Take).map_ok(drop),
            Carrier::Kernel(stream) => kernel::poll_read(stream, context, buffer),
        }
    }

    #[inline]
    pub(super) fn poll_write_shared(
        &self,
        context: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        match &self.0 {
            Carrier::Accelerated(watched) => {
                watched.poll_io(WakerSlot::Writer, context, |stream| stream.nonblocking().write(buffer))
            }
            Carrier::Owned(owned) => owned.poll_write(context, |transfer| transfer.write(buffer)),
            Carrier::Kernel(stream) => kernel::poll_write(stream, context, || stream.try_write(buffer)),
        }
    }

    pub(super) fn poll_write_vectored_shared(
        &self,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match &self.0 {
            Carrier::Accelerated(watched) => watched
                .poll_io(WakerSlot::Writer, context, |stream| stream.nonblocking().write_vectored(buffers)),
            Carrier::Owned(owned) => owned.poll_write(context, |transfer| transfer.write_vectored(buffers)),
            Carrier::Kernel(stream) => {
                kernel::poll_write(stream, context, || stream.try_write_vectored(buffers))
            }
        }
    }

    /// As in tokio, it is no error if the connection is over already. The loss of the service is one,
    /// since what was written may never have left.
    pub(super) fn finish_writing(&self) -> io::Result<()> {
        match (self.socket().shutdown(Shutdown::Write), &self.0) {
            (Err(_), Carrier::Accelerated(watched)) if watched.socket.connection.is_lost() => {
                Err(Errno::CONNRESET.into())
            }
            (Err(error), _) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
            (result, _) => result,
        }
    }
}

common_methods!(TcpStream);

/// Implements `AsyncRead` for a stream, or for a half that refers to one.
macro_rules! async_read {
    ($reader:ty) => {
        impl AsyncRead for $reader {
            #[inline]
            fn poll_read(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                buffer: &mut ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                (*self).as_ref().poll_read_shared(context, buffer)
            }
        }
    };
}

/// The same for `AsyncWrite`. Nothing is buffered, so there is nothing to flush.
macro_rules! async_write {
    ($writer:ty) => {
        impl AsyncWrite for $writer {
            #[inline]
            fn poll_write(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                buffer: &[u8],
            ) -> Poll<io::Result<usize>> {
                (*self).as_ref().poll_write_shared(context, buffer)
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                buffers: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                (*self).as_ref().poll_write_vectored_shared(context, buffers)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready((*self).as_ref().finish_writing())
            }
        }
    };
}
pub(super) use {async_read, async_write};

async_read!(TcpStream);
async_write!(TcpStream);

impl AsRef<Self> for TcpStream {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// The connection stays on the kernel.
impl From<tokio::net::TcpStream> for TcpStream {
    fn from(stream: tokio::net::TcpStream) -> Self {
        Self(Carrier::Kernel(stream))
    }
}

impl TryFrom<std::net::TcpStream> for TcpStream {
    type Error = io::Error;

    fn try_from(stream: std::net::TcpStream) -> io::Result<Self> {
        Self::from_std(stream)
    }
}

/// Gives the current runtime a stream that has been set not to block.
impl TryFrom<net::TcpStream> for TcpStream {
    type Error = io::Error;

    fn try_from(stream: net::TcpStream) -> io::Result<Self> {
        match stream.0 {
            net::Carrier::Accelerated(stream) => {
                Ok(Self(Carrier::Accelerated(Watched::new(stream, Arc::default())?)))
            }
            net::Carrier::Kernel(connection) => Ok(Self(Carrier::Owned(Owned::new(connection)?))),
        }
    }
}
