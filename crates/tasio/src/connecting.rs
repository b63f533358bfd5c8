//! Opening a connection: through the service if it will, and otherwise through the kernel.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use tasio_client::{Connection, Declined, Errno};
use tasio_queues::State;
use tasio_queues::control::Refusal;

use crate::{pace, service, transport};

/// How long to leave a listener that has only just been made or handed on, before asking again.
pub(crate) const PAUSE: Duration = Duration::from_millis(1);
pub(crate) const MAX_PAUSES: u32 = 250;

/// What the service made of a destination.
pub(crate) enum Dialled {
    /// The handshake is under way, or done: see [`handshake`]. Its end is a change to writability.
    Accelerated(Connection),
    /// Ask again after a [`PAUSE`], or use the kernel.
    TooSoon,
    /// The kernel must carry it.
    Declined,
}

/// Asks the service for a connection. This waits for its answer, but not for the network.
pub(crate) fn dial(to: SocketAddr) -> io::Result<Dialled> {
    // A second try follows the first sign of a service's death, as another may have taken its place.
    for _ in 0..2 {
        let Some(session) = service::session() else { break };
        // A thread can change its network namespace, and only a new socket says which it is in.
        if !session.serves(std::os::fd::AsFd::as_fd(&transport::kernel_socket(to)?)) {
            break;
        }
        match session.connect(to, None) {
            Ok(connection) => {
                if !connection.is_spliced() {
                    pace::note_connect(&session);
                }
                return Ok(Dialled::Accelerated(connection));
            }
            Err(Declined::Refused(Refusal::Unattended)) => return Ok(Dialled::TooSoon),
            // What connect(2) says of a local firewall's rule.
            Err(Declined::Refused(Refusal::Denied)) => return Err(Errno::PERM.into()),
            // The peer has seen a connection already, and must not be sent a second.
            Err(Declined::Unmapped) => return Err(Errno::NOBUFS.into()),
            Err(Declined::Refused(_)) => break,
            Err(Declined::NoService) => {}
        }
    }
    Ok(Dialled::Declined)
}

/// How an accelerated connection's handshake went, once it is over.
pub(crate) fn handshake(connection: &Connection) -> Option<io::Result<()>> {
    let (state, lost) = (connection.endpoint().state(), connection.is_lost());
    // A reset that follows the handshake is for the first read or write to report.
    if lost || state.contains(State::REFUSED) {
        Some(Err(connection.take_error().unwrap_or(Errno::CONNABORTED).into()))
    } else {
        (!state.contains(State::CONNECTING)).then_some(Ok(()))
    }
}

/// Starts a kernel connection that does not block. Once it is writable, `take_error` says how it went.
pub(crate) fn dial_kernel(to: SocketAddr) -> io::Result<TcpStream> {
    let socket = transport::kernel_socket(to)?;
    match rustix::net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}
