//! The addresses and options that a blocking stream and one of tokio's have in common.

use std::net::{Shutdown, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, io};

use socket2::{SockRef, TcpKeepalive};
use tasio_client::{Errno, OwnedConnection};
use tasio_queues::SocketOption;

use crate::accelerated::{Accelerated, DEFAULT_TTL};

/// Linux's bounds on `TCP_KEEPIDLE`, in seconds.
const KEEP_IDLE: std::ops::RangeInclusive<u64> = 1..=32767;

/// A connection, whoever carries it.
pub(crate) enum Socket<'a> {
    Accelerated(&'a Accelerated),
    /// The kernel's socket answers for a connection that is spliced too. One of tokio's own never is.
    Kernel(SockRef<'a>, Option<&'a OwnedConnection>),
}

impl<'a> Socket<'a> {
    pub(crate) fn owned(connection: &'a OwnedConnection) -> Self {
        Self::Kernel(connection.socket().into(), Some(connection))
    }

    /// Makes a call on the kernel's socket.
    fn ask<T>(owned: Option<&OwnedConnection>, mut call: impl FnMut() -> T) -> T {
        match owned {
            Some(owned) => owned.with_socket(|_| call()),
            None => call(),
        }
    }

    /// The same, for an option that the service acts on as it takes a connection over.
    fn ask_thawed<T>(owned: Option<&OwnedConnection>, call: impl FnOnce() -> T) -> T {
        match owned {
            Some(owned) => owned.with_thawed_socket(|_| call()),
            None => call(),
        }
    }

    pub(crate) fn is_accelerated(&self) -> bool {
        match self {
            Self::Accelerated(_) => true,
            Self::Kernel(_, owned) => owned.is_some_and(OwnedConnection::is_spliced),
        }
    }

    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Accelerated(stream) => Ok(stream.local),
            Self::Kernel(socket, owned) => {
                Ok(Self::ask(*owned, || socket.local_addr())?.as_socket().ok_or(Errno::AFNOSUPPORT)?)
            }
        }
    }

    pub(crate) fn peer_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Accelerated(stream) if stream.connection.is_unconnected() => Err(Errno::NOTCONN.into()),
            Self::Accelerated(stream) => Ok(stream.peer),
            Self::Kernel(socket, owned) => {
                Ok(Self::ask(*owned, || socket.peer_addr())?.as_socket().ok_or(Errno::AFNOSUPPORT)?)
            }
        }
    }

    pub(crate) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        match self {
            Self::Accelerated(stream) => {
                Ok(stream.connection.shut_down(how != Shutdown::Write, how != Shutdown::Read)?)
            }
            Self::Kernel(_, Some(owned)) => owned.shut_down(how),
            Self::Kernel(socket, None) => socket.shutdown(how),
        }
    }

    pub(crate) fn take_error(&self) -> io::Result<Option<io::Error>> {
        match self {
            Self::Accelerated(stream) => {
                stream.connection.session().check_alive();
                Ok(stream.connection.take_error().map(Into::into))
            }
            Self::Kernel(_, Some(owned)) => Ok(owned.take_error()?.map(Into::into)),
            Self::Kernel(socket, None) => socket.take_error(),
        }
    }

    pub(crate) fn nodelay(&self) -> io::Result<bool> {
        match self {
            Self::Accelerated(stream) => Ok(stream.get(SocketOption::NoDelay).is_some_and(|on| on != 0)),
            Self::Kernel(socket, _) => socket.tcp_nodelay(),
        }
    }

    pub(crate) fn set_nodelay(&self, on: bool) -> io::Result<()> {
        match self {
            Self::Accelerated(stream) => stream.set(SocketOption::NoDelay, Some(on.into())),
            Self::Kernel(socket, _) => socket.set_tcp_nodelay(on)?,
        }
        Ok(())
    }

    pub(crate) fn ttl(&self) -> io::Result<u32> {
        match self {
            Self::Accelerated(stream) => Ok(stream.ttl.load(Relaxed)),
            Self::Kernel(socket, _) => socket.ttl_v4(),
        }
    }

    pub(crate) fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        match (self, ttl) {
            (Self::Accelerated(stream), 1..=255) => stream.ttl.store(ttl, Relaxed),
            // The kernel takes it for -1, which asks for the default.
            (Self::Accelerated(stream), u32::MAX) => stream.ttl.store(DEFAULT_TTL, Relaxed),
            (Self::Accelerated(_), _) => return Err(Errno::INVAL.into()),
            (Self::Kernel(socket, owned), _) => {
                socket.set_ttl_v4(ttl)?;
                if let Some(owned) = owned {
                    owned.note_option(libc::IPPROTO_IP, libc::IP_TTL);
                }
            }
        }
        Ok(())
    }

    pub(crate) fn linger(&self) -> io::Result<Option<Duration>> {
        match self {
            Self::Accelerated(stream) => Ok(stream.get(SocketOption::Linger).map(Duration::from_secs)),
            Self::Kernel(socket, owned) => Self::ask_thawed(*owned, || socket.linger()),
        }
    }

    pub(crate) fn set_linger(&self, time: Option<Duration>) -> io::Result<()> {
        match self {
            Self::Accelerated(stream) => stream.set(SocketOption::Linger, time.map(|time| time.as_secs())),
            Self::Kernel(socket, owned) => Self::ask_thawed(*owned, || socket.set_linger(time))?,
        }
        Ok(())
    }

    pub(crate) fn set_keepalive_time(&self, idle: Option<Duration>) -> io::Result<()> {
        if idle.is_some_and(|idle| !KEEP_IDLE.contains(&idle.as_secs())) {
            return Err(Errno::INVAL.into());
        }
        match (self, idle) {
            (Self::Accelerated(stream), _) => {
                stream.set(SocketOption::KeepIdle, idle.map(|idle| idle.as_secs()));
                stream.set(SocketOption::KeepAlive, Some(idle.is_some().into()));
                Ok(())
            }
            (Self::Kernel(socket, owned), Some(idle)) => {
                Self::ask_thawed(*owned, || socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle)))
            }
            (Self::Kernel(socket, _), None) => socket.set_keepalive(false),
        }
    }
}

impl Accelerated {
    pub(crate) fn get(&self, setting: SocketOption) -> Option<u64> {
        self.connection.endpoint().options.get(setting)
    }

    pub(crate) fn set(&self, setting: SocketOption, value: Option<u64>) {
        self.connection.set_option(setting, value);
    }
}

impl fmt::Debug for Socket<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("TcpStream");
        for (name, address) in [("addr", self.local_addr()), ("peer", self.peer_addr())] {
            if let Ok(address) = address {
                fields.field(name, &address);
            }
        }
        fields.field("accelerated", &self.is_accelerated()).finish()
    }
}

/// Gives a stream that has a `socket` method its public methods for addresses and options.
macro_rules! common_methods {
    ($stream:ty) => {
        impl $stream {
            /// Whether tasio carries this connection now, and not the kernel. Within a host that changes as the
            /// connection is taken over and given back.
            pub fn is_accelerated(&self) -> bool {
                self.socket().is_accelerated()
            }

            /// This end's address.
            pub fn local_addr(&self) -> std::io::Result<std::net::SocketAddr> {
                self.socket().local_addr()
            }

            /// The other end's address. It fails with `NotConnected` once the connection is over.
            pub fn peer_addr(&self) -> std::io::Result<std::net::SocketAddr> {
                self.socket().peer_addr()
            }

            /// Takes the error that the next read or write would have given (`SO_ERROR`).
            pub fn take_error(&self) -> std::io::Result<Option<std::io::Error>> {
                self.socket().take_error()
            }

            /// What [`Self::set_nodelay`] has set.
            pub fn nodelay(&self) -> std::io::Result<bool> {
                self.socket().nodelay()
            }

            /// Sets `TCP_NODELAY`. An accelerated connection never delays a write, whatever this says.
            pub fn set_nodelay(&self, nodelay: bool) -> std::io::Result<()> {
                self.socket().set_nodelay(nodelay)
            }

            /// What [`Self::set_ttl`] has set.
            pub fn ttl(&self) -> std::io::Result<u32> {
                self.socket().ttl()
            }

            /// Sets `IP_TTL`. A connection within the host then stays with the kernel. One that the service
            /// carries reads it back, and ignores it.
            pub fn set_ttl(&self, ttl: u32) -> std::io::Result<()> {
                self.socket().set_ttl(ttl)
            }

            /// What [`Self::set_linger`] has set.
            pub fn linger(&self) -> std::io::Result<Option<std::time::Duration>> {
                self.socket().linger()
            }

            /// Sets `SO_LINGER`, in whole seconds. With zero, dropping the stream resets the connection.
            /// Dropping one that the service carries never waits.
            pub fn set_linger(&self, linger: Option<std::time::Duration>) -> std::io::Result<()> {
                self.socket().set_linger(linger)
            }

            /// Probes the peer once the connection has been idle for this long, from 1 to 32,767 seconds,
            /// or stops doing so (`SO_KEEPALIVE` and `TCP_KEEPIDLE`).
            pub fn set_keepalive_time(&self, idle: Option<std::time::Duration>) -> std::io::Result<()> {
                self.socket().set_keepalive_time(idle)
            }
        }

        // As std's and tokio's are. Each change to a connection takes effect with one store.
        impl std::panic::UnwindSafe for $stream {}
        impl std::panic::RefUnwindSafe for $stream {}

        impl std::fmt::Debug for $stream {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.socket().fmt(formatter)
            }
        }
    };
}
pub(crate) use common_methods;
