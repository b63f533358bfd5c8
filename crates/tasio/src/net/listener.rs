//! A listener that blocks, unless it is told not to.

use std::iter::FusedIterator;
use std::net::{self, SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::SocketFlags;
use tasio_client::{Listener, Sleep, Watchable};

use super::TcpStream;
use crate::client::Wait;
use crate::error::{first_that_works, would_block};
use crate::listening::ListenSocket;

/// A TCP listener, as [`std::net::TcpListener`] is.
///
/// It accepts the service's connections and the kernel's alike. It outlives the service, and is
/// accelerated again when one comes.
///
/// ```no_run
/// let listener = tasio::net::TcpListener::bind("0.0.0.0:7000")?;
/// for stream in listener.incoming() {
///     let stream = stream?;
///     std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
/// }
/// # std::io::Result::Ok(())
/// ```
pub struct TcpListener {
    pub(crate) socket: Arc<ListenSocket>,
    nonblocking: Arc<AtomicBool>,
}

impl TcpListener {
    /// Listens at the first of these addresses that it can: the host's, or one that the service owns.
    pub fn bind<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        Ok(Self::new(Arc::new(first_that_works(address.to_socket_addrs()?, ListenSocket::bind)?), false))
    }

    /// Accelerates a socket that listens already, such as one from `socket2` or from systemd.
    ///
    /// Accelerated connections inherit those of its options that tasio carries out, but for the sizes of its
    /// buffers. Other handles on the socket see none of those connections, and find that it
    /// no longer blocks.
    pub fn from_std(listener: net::TcpListener) -> io::Result<Self> {
        let nonblocking = fcntl_getfl(&listener)?.contains(OFlags::NONBLOCK);
        Ok(Self::new(Arc::new(ListenSocket::adopt(listener)?), nonblocking))
    }

    pub(crate) fn new(socket: Arc<ListenSocket>, nonblocking: bool) -> Self {
        Self { socket, nonblocking: Arc::new(nonblocking.into()) }
    }

    /// Waits for a connection, and gives it with its peer's address.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let mut wait = None;
        loop {
            let listener = self.socket.start_accepting();
            match self.socket.try_accept(listener.as_deref(), SocketFlags::empty())? {
                Some((transport, peer)) => return Ok((TcpStream::new(transport, self.socket.ipv6), peer)),
                None if self.nonblocking.load(Relaxed) => return Err(would_block()),
                None => self.pause(listener.as_deref(), wait.get_or_insert_with(|| Wait::on_socket(None))),
            }
        }
    }

    /// Waits until it is worth trying again.
    fn pause(&self, listener: Option<&Listener>, wait: &mut Wait) {
        while let Some(listener) = listener
            && wait.spin(listener.session())
        {
            if listener.has_connection() || wait.kernel_is_due() {
                return;
            }
        }
        let sockets = || listener.map(Watchable::Listener).into_iter();
        let sleep = Sleep::begin(sockets());
        if !sleep.is_marked && !listener.is_some_and(Listener::has_connection) {
            let sources = std::iter::once(self.socket.kernel.as_fd()).chain(sleep.doorbells());
            let mut fds = Vec::from_iter(sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            let tick = wait.tick(sleep.can_be_woken);
            let _ = wait.sleep(tick, |length| poll(&mut fds, length.try_into().ok().as_ref()));
        }
        sleep.end(sockets(), true);
    }

    /// Calls [`Self::accept`] for ever.
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming(self)
    }

    /// The address at which it listens.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.kernel.local_addr()
    }

    /// Another handle on the same listener and its settings.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { socket: self.socket.clone(), nonblocking: self.nonblocking.clone() })
    }

    /// Makes [`Self::accept`] fail with [`io::ErrorKind::WouldBlock`] where it would wait.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.nonblocking.store(nonblocking, Relaxed);
        Ok(())
    }

    /// What [`Self::set_ttl`] has set.
    pub fn ttl(&self) -> io::Result<u32> {
        self.socket.kernel.ttl()
    }

    /// Sets `IP_TTL`. The service cannot honour it, so the kernel carries all later connections.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.socket.set_ttl(ttl)
    }

    /// Takes the socket's pending error (`SO_ERROR`).
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.socket.kernel.take_error()
    }
}

impl TryFrom<net::TcpListener> for TcpListener {
    type Error = io::Error;

    fn try_from(listener: net::TcpListener) -> io::Result<Self> {
        Self::from_std(listener)
    }
}

// As std's is. A panic cannot leave it half changed.
impl UnwindSafe for TcpListener {}
impl RefUnwindSafe for TcpListener {}

impl fmt::Debug for TcpListener {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.kernel.fmt(formatter)
    }
}

/// A listener's connections, from [`TcpListener::incoming`]. It never ends.
#[derive(Debug)]
#[must_use = "iterators do nothing unless they are consumed"]
pub struct Incoming<'a>(&'a TcpListener);

impl Iterator for Incoming<'_> {
    type Item = io::Result<TcpStream>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.accept().map(|(stream, _)| stream))
    }
}

impl FusedIterator for Incoming<'_> {}
