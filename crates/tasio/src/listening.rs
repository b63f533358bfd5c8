//! A listening kernel socket that this crate owns, with the service's listener beside it.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::net::{self, SocketFlags, sockopt};
use tasio_client::{
    Candidate, Client, Errno, Listener, Listening, OwnedConnection, Unconnected, hold_off_forks,
};

use crate::client::client;
use crate::error::unless_blocked;
use crate::transport::{self, Transport};

/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = i32::MAX;

pub(crate) type Accepted = (Transport, SocketAddr);

pub(crate) struct ListenSocket {
    /// It does not block.
    pub(crate) kernel: TcpListener,
    /// Whether its connections' addresses are IPv6 ones.
    pub(crate) ipv6: bool,
    /// Its lock is taken only while forks are held off, since a child goes on using it.
    pub(crate) listening: Listening,
    client: Arc<Client>,
}

impl ListenSocket {
    /// Listens at an address of the kernel's, or at one that only the service owns.
    pub(crate) fn bind(address: SocketAddr) -> io::Result<Self> {
        Self::bind_for(client(), transport::kernel_socket(address, SocketFlags::NONBLOCK)?, address)
    }

    /// The same, for a given client and a socket that may have options.
    pub(crate) fn bind_for(client: &Arc<Client>, socket: OwnedFd, address: SocketAddr) -> io::Result<Self> {
        sockopt::set_socket_reuseaddr(&socket, true)?;
        match net::bind(&socket, &address) {
            Err(Errno::ADDRNOTAVAIL) if client.allow_owned_address(socket.as_fd(), address.ip()) => {
                net::bind(&socket, &address)?;
            }
            bound => bound?,
        }
        net::listen(&socket, BACKLOG)?;
        Self::new(client, socket.into(), Listening::new(&Unconnected::default()))
    }

    /// Takes over a socket that listens already, and stops it from blocking.
    pub(crate) fn adopt(given: TcpListener) -> io::Result<Self> {
        // Under `tasio run` the preloaded library has accelerated it too, and nobody would accept from that
        // listener. It goes when the number that the library knows is closed.
        let kernel = TcpListener::from(rustix::io::fcntl_dupfd_cloexec(&given, 0)?);
        drop(given);
        kernel.set_nonblocking(true)?;
        let client = client();
        let listening = Listening::adopt(kernel.as_fd());
        Self::new(client, kernel, listening)
    }

    fn new(client: &Arc<Client>, kernel: TcpListener, listening: Listening) -> io::Result<Self> {
        let socket = Self { ipv6: kernel.local_addr()?.is_ipv6(), kernel, listening, client: client.clone() };
        socket.start_accepting();
        Ok(socket)
    }

    /// See [`Listening::current`].
    pub(crate) fn current(&self) -> Option<Arc<Listener>> {
        let _no_fork = hold_off_forks();
        self.listening.current(&self.client, self.kernel.as_fd()).ok()
    }

    /// See [`Listening::start_accepting`].
    pub(crate) fn start_accepting(&self) -> Option<Arc<Listener>> {
        let _no_fork = hold_off_forks();
        self.listening.start_accepting(&self.client, self.kernel.as_fd())
    }

    /// See [`Listening::set_accepting`].
    pub(crate) fn set_accepting(&self, listener: &Listener, is_able: bool) {
        let _no_fork = hold_off_forks();
        self.listening.set_accepting(&self.client, listener, is_able);
    }

    /// `IP_TTL`, which the service cannot honour.
    pub(crate) fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        let _no_fork = hold_off_forks();
        self.kernel.set_ttl(ttl).map(|()| {
            self.listening
                .note_unsupported_option(tasio_client::OptionName::of(libc::IPPROTO_IP, libc::IP_TTL))
        })
    }

    /// Takes a waiting connection from either queue. One of the kernel's gets these flags.
    pub(crate) fn try_accept(
        &self,
        listener: Option<&Listener>,
        flags: SocketFlags,
    ) -> io::Result<Option<Accepted>> {
        let from_service = || listener.map_or(Ok(None), |listener| self.accept_from_service(listener));
        self.listening.accept_from_either(from_service, || self.accept_from_kernel(flags))
    }

    pub(crate) fn accept_from_service(&self, listener: &Listener) -> io::Result<Option<Accepted>> {
        Ok(self.client.accept(listener)?.map(|connection| {
            let (_, peer) = transport::addresses(&connection, self.ipv6);
            (Transport::Accelerated(connection), peer)
        }))
    }

    pub(crate) fn accept_from_kernel(&self, flags: SocketFlags) -> io::Result<Option<Accepted>> {
        let accepted = net::acceptfrom_with(&self.kernel, SocketFlags::CLOEXEC | flags);
        let Some((socket, peer)) = unless_blocked(accepted)? else { return Ok(None) };
        let peer = peer.ok_or(Errno::CONNABORTED)?.try_into()?;
        let connection = OwnedConnection::new(socket.into(), &self.client, self.follow_accepted());
        Ok(Some((Transport::Kernel(connection), peer)))
    }

    fn follow_accepted(&self) -> Option<Arc<Candidate>> {
        let _no_fork = hold_off_forks();
        self.listening.follow_accepted(&self.client, self.kernel.as_fd()).ok()
    }
}
