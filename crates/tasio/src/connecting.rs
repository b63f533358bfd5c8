//! Opening a connection with no kernel socket of its own.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};

use tasio_client::{Client, Connect, Errno, Route, Unconnected, Uninterrupted};

use crate::transport;

/// The attempts at one connection.
pub(crate) struct Connecting {
    /// A thread can change its network namespace, and only a new socket shows which it is in.
    socket: OwnedFd,
    to: SocketAddr,
    pub(crate) pauses_left: u32,
}

impl Connecting {
    pub(crate) fn new(to: SocketAddr, pauses_left: u32) -> io::Result<Self> {
        Ok(Self { socket: transport::kernel_socket(to)?, to, pauses_left })
    }

    /// Asks the service. This waits for its answer, but not for the network.
    pub(crate) fn attempt(&mut self, client: &Client) -> Result<Route, Errno> {
        let Self { ref socket, to, pauses_left } = *self;
        let settings = &Unconnected::default();
        let mut call = Connect { socket: socket.as_fd(), settings, is_bound: false, to, pauses_left };
        let route = client.connect::<Uninterrupted>(&mut call);
        self.pauses_left = call.pauses_left;
        route
    }

    /// Starts a kernel connection that does not block. Once it is writable, `take_error` says how it went.
    pub(crate) fn through_kernel(self) -> io::Result<TcpStream> {
        match rustix::net::connect(&self.socket, &self.to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(self.socket.into()),
            Err(error) => Err(error.into()),
        }
    }
}
