//! A listener that blocks, unless it is told not to.

use std::iter::FusedIterator;
use std::net::{self, SocketAddr, ToSocketAddrs};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, io};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use tasio_client::Listener;

use super::TcpStream;
use crate::accelerated::Accelerated;
use crate::error::{first_that_works, would_block};
use crate::listening::Listening;
use crate::pace::Wait;
use crate::service::TICK;
use crate::transport::Transport;

/// How often a spinning thread looks at the kernel's queue.
const KERNEL_GAP: Duration = Duration::from_micros(5);

/// The sleep of a thread that the service cannot wake, for want of descriptors.
const UNWATCHED_TICK: Duration = Duration::from_millis(2);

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
    pub(crate) listening: Arc<Listening>,
    nonblocking: Arc<AtomicBool>,
}

impl TcpListener {
    /// Listens at the first of these addresses that it can: the host's, or one that the service owns.
    pub fn bind<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        Ok(Self::new(Arc::new(first_that_works(address.to_socket_addrs()?, Listening::bind)?), false))
    }

    /// Accelerates a socket that listens already, such as one from `socket2` or from systemd.
    ///
    /// Accelerated connections inherit its `TCP_NODELAY`, `SO_LINGER`, `TCP_USER_TIMEOUT` and keep-alive
    /// options, and no others. Other handles on the socket see none of those connections, and find that it
    /// no longer blocks.
    pub fn from_std(listener: net::TcpListener) -> io::Result<Self> {
        let nonblocking = fcntl_getfl(&listener)?.contains(OFlags::NONBLOCK);
        Ok(Self::new(Arc::new(Listening::new(listener)?), nonblocking))
    }

    pub(crate) fn new(listening: Arc<Listening>, nonblocking: bool) -> Self {
        Self { listening, nonblocking: Arc::new(nonblocking.into()) }
    }

    /// Waits for a connection, and gives it with its peer's address.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let mut wait = None;
        loop {
            let twin = self.listening.twin();
            match self.listening.try_accept(twin.as_deref())? {
                Some((Transport::Accelerated(connection), peer)) => {
                    let stream = Accelerated::new(connection, self.listening.is_ipv6());
                    return Ok((TcpStream::accelerated(Arc::new(stream)), peer));
                }
                Some((Transport::Kernel(stream), peer)) => {
                    stream.set_nonblocking(false)?;
                    return Ok((stream.into(), peer));
                }
                None if self.nonblocking.load(Relaxed) => return Err(would_block()),
                None => self.pause(twin.as_deref(), wait.get_or_insert_with(Wait::new)),
            }
        }
    }

    /// Waits until it is worth trying again.
    fn pause(&self, twin: Option<&Listener>, wait: &mut Wait) {
        let Some(twin) = twin else { return self.sleep(None, TICK) };
        let kernel_due = wait.now() + KERNEL_GAP;
        while wait.spin(twin.session()) {
            if twin.has_connection() || wait.now() >= kernel_due {
                return;
            }
        }
        let (watchers, handle) = (twin.accept_queue().watchers(), twin.handle());
        match twin.session().waiter().filter(|waiter| waiter.watch(watchers, handle, false)) {
            Some(waiter) => {
                waiter.drain(|_, _| ());
                if waiter.announce_sleep() && !twin.has_connection() {
                    self.sleep(Some(PollFd::from_borrowed_fd(waiter.bell(), PollFlags::IN)), TICK);
                }
                waiter.cancel_sleep();
                waiter.silence();
                waiter.unwatch(watchers, handle);
            }
            None => self.sleep(None, UNWATCHED_TICK),
        }
        wait.woke();
    }

    fn sleep(&self, bell: Option<PollFd<'_>>, most: Duration) {
        let mut fds = Vec::from_iter(bell);
        fds.push(PollFd::new(self.listening.kernel(), PollFlags::IN));
        let _ = poll(&mut fds, most.try_into().ok().as_ref());
    }

    /// Calls [`Self::accept`] for ever.
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming(self)
    }

    /// The address at which it listens.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listening.kernel().local_addr()
    }

    /// Another handle on the same listener and its settings.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { listening: self.listening.clone(), nonblocking: self.nonblocking.clone() })
    }

    /// Makes [`Self::accept`] fail with [`io::ErrorKind::WouldBlock`] where it would wait.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.nonblocking.store(nonblocking, Relaxed);
        Ok(())
    }

    /// What [`Self::set_ttl`] has set.
    pub fn ttl(&self) -> io::Result<u32> {
        self.listening.kernel().ttl()
    }

    /// Sets `IP_TTL`. The service cannot honour it, so the kernel carries all later connections.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.listening.set_ttl(ttl)
    }

    /// Takes the socket's pending error (`SO_ERROR`).
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.listening.kernel().take_error()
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
        self.listening.kernel().fmt(formatter)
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
