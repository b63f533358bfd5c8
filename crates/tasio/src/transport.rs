//! What carries a connection: the service, or the kernel and its splices.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use tasio_client::{
    Client, Connect, Connection, Errno, Fallback, Opener, OwnedConnection, Route, Unconnected, Uninterrupted,
};

/// A connection that has just been accepted or started.
pub(crate) enum Transport {
    Accelerated(Connection),
    /// The kernel has opened it. It may be spliced, and given back, any number of times.
    Kernel(Arc<OwnedConnection>),
}

/// A kernel socket of the address's family.
///
/// It is made without libc, so under `tasio run` the preloaded library leaves it to this crate.
pub(crate) fn kernel_socket(address: SocketAddr, flags: SocketFlags) -> io::Result<OwnedFd> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    Ok(socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | flags, None)?)
}

/// Follows a `connect` that was left to the kernel for this reason.
pub(crate) fn follow(client: &Arc<Client>, socket: TcpStream, reason: Fallback) -> Arc<OwnedConnection> {
    OwnedConnection::new(socket, client, client.follow(Opener::Active, reason).ok())
}

/// Finds who is to carry a new connection. This may wait for the service, but not for the network. A thread can change
/// its network namespace, and only a new `socket` shows which it is in.
pub(crate) fn route(
    client: &Client,
    socket: &OwnedFd,
    to: SocketAddr,
    may_pause: bool,
) -> Result<Route, Errno> {
    let settings = &Unconnected::default();
    if let Err(reason) = client.session_for_connect(to, settings) {
        return Ok(Route::Kernel(reason));
    }
    let call = Connect { socket: socket.as_fd(), settings, is_bound: false, to, may_pause };
    client.connect::<Uninterrupted>(&call)
}

/// A connection's own address and its peer's. An `ipv6` socket gives IPv4 in its mapped form.
pub(crate) fn addresses(connection: &Connection, ipv6: bool) -> (SocketAddr, SocketAddr) {
    let in_family = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) if ipv6 => SocketAddr::new(ip.to_ipv6_mapped().into(), address.port()),
        _ => address,
    };
    let (local, peer) = connection.endpoint().addresses();
    (in_family(local), in_family(peer))
}
