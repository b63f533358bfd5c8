//! A listening socket: always the kernel's listener, and the service's twin of it while there is one.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustix::net::{self, SocketFlags, sockopt};
use tasio_client::{Declined, Errno, Listener, lock};
use tasio_queues::{SocketOption, SocketOptions};

use crate::error::unless_blocked;
use crate::service;
use crate::transport::{self, Transport};

/// Every so many accepts the kernel's queue goes first, so that a busy accept queue cannot starve it.
const KERNEL_FIRST_EVERY: u32 = 8;

/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = i32::MAX;

pub(crate) struct Listening {
    kernel: TcpListener,
    ipv6: bool,
    /// What its connections inherit.
    options: SocketOptions,
    twin: Mutex<Twin>,
    withdrawn: AtomicBool,
    accepts: AtomicU32,
}

enum Twin {
    Present(Arc<Listener>),
    /// With the time of the last try.
    Absent(Option<Instant>),
}

impl Listening {
    /// Listens at an address of the kernel's, or at one that only the service owns.
    pub(crate) fn bind(address: SocketAddr) -> io::Result<Self> {
        Self::bind_socket(transport::kernel_socket(address)?, address)
    }

    /// The same, beside other listeners that do likewise.
    pub(crate) fn bind_shared(address: SocketAddr) -> io::Result<Self> {
        let socket = transport::kernel_socket(address)?;
        sockopt::set_socket_reuseport(&socket, true)?;
        Self::bind_socket(socket, address)
    }

    fn bind_socket(socket: OwnedFd, address: SocketAddr) -> io::Result<Self> {
        sockopt::set_socket_reuseaddr(&socket, true)?;
        let is_owned = || service::session_for(&socket).is_some_and(|session| session.owns(address.ip()));
        match net::bind(&socket, &address) {
            Err(Errno::ADDRNOTAVAIL) if is_owned() => {
                sockopt::set_ip_freebind(&socket, true)?;
                net::bind(&socket, &address)?;
            }
            bound => bound?,
        }
        net::listen(&socket, BACKLOG)?;
        Self::with_options(socket.into(), SocketOptions::default())
    }

    /// Takes over a socket that listens already, and stops it from blocking.
    pub(crate) fn new(given: TcpListener) -> io::Result<Self> {
        // Under `tasio run` the preloaded library has a twin of its own for it, from which nobody would
        // accept. That goes when the number that the library knows is closed.
        let kernel = TcpListener::from(rustix::io::fcntl_dupfd_cloexec(&given, 0)?);
        drop(given);
        // It may have been inherited, by others too.
        tasio_client::note_sharing();
        kernel.set_nonblocking(true)?;
        let options = inheritable_options(&kernel)?;
        Self::with_options(kernel, options)
    }

    fn with_options(kernel: TcpListener, options: SocketOptions) -> io::Result<Self> {
        let listening = Self {
            ipv6: kernel.local_addr()?.is_ipv6(),
            kernel,
            options,
            twin: Mutex::new(Twin::Absent(None)),
            withdrawn: AtomicBool::new(false),
            accepts: AtomicU32::new(0),
        };
        listening.twin();
        Ok(listening)
    }

    /// The kernel's listener, which does not block.
    pub(crate) fn kernel(&self) -> &TcpListener {
        &self.kernel
    }

    /// Whether its connections' addresses are IPv6 ones.
    pub(crate) fn is_ipv6(&self) -> bool {
        self.ipv6
    }

    /// The service's listener, which is made anew if another service has come. So a thread that
    /// waits for connections asks again after each [`service::TICK`].
    pub(crate) fn twin(&self) -> Option<Arc<Listener>> {
        let mut twin = lock(&self.twin);
        match &*twin {
            Twin::Present(listener) if listener.session().check_alive() => return Some(listener.clone()),
            Twin::Absent(Some(tried)) if tried.elapsed() < service::TICK / 2 => return None,
            _ if self.withdrawn.load(Relaxed) => return None,
            _ => {}
        }
        let listen = || service::session_for(&self.kernel).map(|session| session.listen(self.kernel.as_fd()));
        let listened = match listen() {
            // That was the first sign of its death, and another may have taken its place.
            Some(Err(Declined::NoService)) => listen(),
            listened => listened,
        };
        let listener = listened.and_then(Result::ok).map(Arc::new).inspect(|listener| {
            listener.accept_queue().options.inherit(&self.options);
            listener.attend(true);
        });
        *twin = listener.clone().map_or(Twin::Absent(Some(Instant::now())), Twin::Present);
        listener
    }

    /// `IP_TTL`, which the service cannot honour.
    pub(crate) fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.kernel.set_ttl(ttl).map(|()| self.withdraw())
    }

    /// Sends new connections to the kernel's listener. Those that wait can still be accepted.
    pub(crate) fn withdraw(&self) {
        let twin = lock(&self.twin);
        self.withdrawn.store(true, Relaxed);
        if let Twin::Present(listener) = &*twin {
            attend(listener, false);
        }
    }

    /// Says whether this process can wait for `twin`. While it cannot, connections go to the kernel.
    pub(crate) fn attend(&self, twin: &Listener, is_able: bool) {
        let _turn = lock(&self.twin);
        attend(twin, is_able && !self.withdrawn.load(Relaxed));
    }

    /// Takes a waiting connection from either queue, with its peer's address.
    /// One of the kernel's does not block.
    pub(crate) fn try_accept(&self, twin: Option<&Listener>) -> io::Result<Option<(Transport, SocketAddr)>> {
        let from_accept_queue =
            || twin.map_or(Ok(None), |twin| self.accept_from_accept_queue(twin)).transpose();
        let from_kernel = || self.accept_from_kernel().transpose();
        self.in_turn(from_accept_queue, from_kernel).transpose()
    }

    /// Tries the two queues, in the order that is due.
    pub(crate) fn in_turn<T>(
        &self,
        accept_queue: impl FnOnce() -> Option<T>,
        kernel: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        if self.is_kernels_turn() { kernel().or_else(accept_queue) } else { accept_queue().or_else(kernel) }
    }

    /// Counts a try at accepting, and says whether the kernel's queue should go first in it.
    fn is_kernels_turn(&self) -> bool {
        self.accepts.fetch_add(1, Relaxed) % KERNEL_FIRST_EVERY == KERNEL_FIRST_EVERY - 1
    }

    pub(crate) fn accept_from_accept_queue(
        &self,
        twin: &Listener,
    ) -> io::Result<Option<(Transport, SocketAddr)>> {
        let connection = match twin.accept() {
            Err(Declined::NoService) => None,
            accepted => accepted.map_err(|_| Errno::NOMEM)?,
        };
        Ok(connection.map(|connection| {
            let (_, peer) = transport::addresses(&connection, self.ipv6);
            (Transport::Accelerated(connection), peer)
        }))
    }

    pub(crate) fn accept_from_kernel(&self) -> io::Result<Option<(Transport, SocketAddr)>> {
        let accepted = net::acceptfrom_with(&self.kernel, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let Some((socket, peer)) = unless_blocked(accepted)? else { return Ok(None) };
        if let Twin::Present(listener) = &*lock(&self.twin) {
            listener.session().count_fallback("peer_on_kernel");
        }
        Ok(Some((Transport::Kernel(socket.into()), peer.ok_or(Errno::CONNABORTED)?.try_into()?)))
    }
}

/// A forked child must leave its parent's accept queue alone.
fn attend(twin: &Listener, attended: bool) {
    if twin.session().is_alive() {
        twin.attend(attended);
    }
}

fn inheritable_options(socket: &TcpListener) -> io::Result<SocketOptions> {
    let options = SocketOptions::default();
    options.set(SocketOption::NoDelay, Some(sockopt::tcp_nodelay(socket)?.into()));
    options.set(SocketOption::Linger, sockopt::socket_linger(socket)?.map(|time| time.as_secs()));
    options.set(SocketOption::UserTimeout, Some(sockopt::tcp_user_timeout(socket)?.into()));
    options.set(SocketOption::KeepAlive, Some(sockopt::socket_keepalive(socket)?.into()));
    options.set(SocketOption::KeepIdle, Some(sockopt::tcp_keepidle(socket)?.as_secs()));
    options.set(SocketOption::KeepInterval, Some(sockopt::tcp_keepintvl(socket)?.as_secs()));
    options.set(SocketOption::KeepCount, Some(sockopt::tcp_keepcnt(socket)?.into()));
    Ok(options)
}
