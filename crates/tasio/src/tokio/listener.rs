//! A listener for tokio.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, io};

use rustix::net::SocketFlags;
use tasio_client::{Listener, TICK, lock};
use tasio_queues::Change;
use tokio::io::unix::AsyncFd;
use tokio::net::{ToSocketAddrs, lookup_host};
use tokio::runtime;
use tokio::task::coop;

use super::TcpStream;
use super::descriptors::{self, Ticker};
use super::reactor::Registration;
use super::wakers::{WakerSlot, Wakers};
use crate::error::first_that_works;
use crate::listening::ListenSocket;
use crate::net;
use crate::transport::Transport;

type Accepted = (TcpStream, SocketAddr);

/// A TCP listener, as [`tokio::net::TcpListener`] is.
///
/// It accepts the service's connections and the kernel's alike. It outlives the service, and is
/// accelerated again when one comes. With the feature `axum`, it can be given to `axum::serve`.
///
/// ```no_run
/// # async fn serve() -> std::io::Result<()> {
/// let listener = tasio::tokio::TcpListener::bind("0.0.0.0:7000").await?;
/// loop {
///     let (mut reader, mut writer) = listener.accept().await?.0.into_split();
///     tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
/// }
/// # }
/// ```
pub struct TcpListener {
    kernel: AsyncFd<OwnedFd>,
    listener: Mutex<Option<Registration<Listener>>>,
    socket: Arc<ListenSocket>,
    /// For noticing that a service has come.
    pub(super) ticker: Ticker,
    runtime: runtime::Handle,
    /// Those who are accepting. All three sources wake all of them.
    callers: Arc<Wakers>,
}

impl TcpListener {
    /// Listens at the first of these addresses that it can: the host's, or one that the service owns.
    pub async fn bind<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        Self::new(Arc::new(first_that_works(lookup_host(address).await?, ListenSocket::bind)?))
    }

    /// Gives the current runtime a socket that listens already, and accelerates it as
    /// [`net::TcpListener::from_std`] does.
    pub fn from_std(listener: std::net::TcpListener) -> io::Result<Self> {
        Self::new(Arc::new(ListenSocket::adopt(listener)?))
    }

    /// Takes the listener out of its runtime, set not to block. `try_from` gives it to another.
    pub fn into_std(self) -> io::Result<net::TcpListener> {
        Ok(net::TcpListener::new(self.socket, true))
    }

    fn new(socket: Arc<ListenSocket>) -> io::Result<Self> {
        Ok(Self {
            kernel: descriptors::register_copy(&socket.kernel)?,
            listener: Mutex::new(None),
            socket,
            ticker: Ticker::new(TICK)?,
            runtime: runtime::Handle::current(),
            callers: Arc::default(),
        })
    }

    /// Waits for a connection, and gives it with its peer's address. Any number of tasks may wait at once,
    /// and one that gives up has taken no connection.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.callers.with_own_slot(Change::READABLE, |slot, context| self.poll_in(slot, context)).await
    }

    /// Polls [`Self::accept`]. Of the tasks that call this, only the last is woken.
    pub fn poll_accept(&self, context: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        self.poll_in(WakerSlot::Reader, context)
    }

    fn poll_in(&self, slot: WakerSlot, context: &mut Context<'_>) -> Poll<io::Result<Accepted>> {
        let budget = ready!(coop::poll_proceed(context));
        self.callers.register(slot, context.waker());
        let everyone = Waker::from(self.callers.clone());
        self.ticker.has_ticked(&mut Context::from_waker(&everyone))?;
        let from_service = || self.accept_from_service();
        let from_kernel = || self.accept_from_kernel(&mut Context::from_waker(&everyone));
        let accepted = self.socket.listening.accept_from_either(from_service, from_kernel).transpose();
        accepted.inspect(|_| budget.made_progress()).map_or(Poll::Pending, Poll::Ready)
    }

    fn accept_from_service(&self) -> io::Result<Option<Accepted>> {
        let Some(listener) = self.follow_listener() else { return Ok(None) };
        let Some((accepted, peer)) = self.socket.accept_from_service(&listener)? else { return Ok(None) };
        match self.register(accepted) {
            // The connection went with the service, which is no fault of the listener's.
            Err(_) if !listener.session().is_alive() => Ok(None),
            stream => Ok(Some((stream?, peer))),
        }
    }

    fn accept_from_kernel(&self, context: &mut Context<'_>) -> io::Result<Option<Accepted>> {
        while let Poll::Ready(mut guard) = self.kernel.poll_read_ready(context)? {
            match self.socket.accept_from_kernel(SocketFlags::NONBLOCK)? {
                Some((accepted, peer)) => return Ok(Some((self.register(accepted)?, peer))),
                None => guard.clear_ready(),
            }
        }
        Ok(None)
    }

    fn register(&self, accepted: Transport) -> io::Result<TcpStream> {
        net::TcpStream::new(accepted, self.socket.ipv6).try_into()
    }

    /// The service's listener, which is registered if it is new. If that fails, it is tried at each tick.
    fn follow_listener(&self) -> Option<Arc<Listener>> {
        let mut followed = lock(&self.listener);
        let listener = self.socket.current();
        if followed.as_ref().map(|old| Arc::as_ptr(&old.socket)) != listener.as_ref().map(Arc::as_ptr) {
            let _in_own_runtime = self.runtime.enter();
            *followed =
                listener.clone().and_then(|listener| Registration::new(listener, self.callers.clone()).ok());
            if let Some(listener) = &listener {
                self.socket.set_accepting(listener, followed.is_some());
            }
        }
        listener
    }

    /// The address at which it listens.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.kernel.local_addr()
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

impl TryFrom<std::net::TcpListener> for TcpListener {
    type Error = io::Error;

    fn try_from(listener: std::net::TcpListener) -> io::Result<Self> {
        Self::from_std(listener)
    }
}

/// Gives it to the current runtime.
impl TryFrom<net::TcpListener> for TcpListener {
    type Error = io::Error;

    fn try_from(listener: net::TcpListener) -> io::Result<Self> {
        Self::new(listener.socket)
    }
}

// As tokio's is. A panic cannot leave it half changed.
impl UnwindSafe for TcpListener {}
impl RefUnwindSafe for TcpListener {}

impl fmt::Debug for TcpListener {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.kernel.fmt(formatter)
    }
}
