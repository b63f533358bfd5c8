//! Wakes a thread that sleeps in `poll` or `epoll_wait`.
//!
//! A doorbell is a socket pair and not an eventfd because the service rings for clients that it
//! does not trust. A client could make a shared eventfd block; it cannot undo `MSG_DONTWAIT`.

use std::io::{self, IoSliceMut};
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvFlags, ReturnFlags, SendFlags, Shutdown, SocketFlags,
    SocketType,
};

/// An edge-triggered set hears every ring, so its bell needs draining only after this many.
pub const RINGS_PER_DRAIN: u32 = 16;

/// A bell holds several times that many, at under 1 KiB each, and fewer than one drain takes.
const ROOM: usize = 64 << 10;

/// Makes a doorbell: the end that becomes readable, then the end that rings.
pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (bell, ringer) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // Descriptors that were sent to the ringer would be closed by its last holder, and a close can block.
    net::shutdown(&ringer, Shutdown::Read)?;
    net::sockopt::set_socket_send_buffer_size(&ringer, ROOM)?;
    Ok((bell, ringer))
}

/// Rings without blocking. An error is ignored: a full socket is readable already, and a closed one has no sleeper.
pub fn ring(ringer: BorrowedFd<'_>) {
    let _ = net::send(ringer, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

/// Stops the bell from being readable.
pub fn drain(bell: BorrowedFd<'_>) {
    let _ = rustix::io::read(bell, &mut [0; 512]);
}

/// Like [`drain`], for a bell whose ringer another user has. It fails if the ringer has been shut down or has sent
/// descriptors. The bell then stays readable, and closing it could block.
pub fn drain_untrusted(bell: BorrowedFd<'_>) -> Result<(), Errno> {
    let mut rings = [0; 512];
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
    match net::recvmsg(bell, &mut [IoSliceMut::new(&mut rings)], &mut RecvAncillaryBuffer::default(), flags) {
        Ok(seen) if seen.bytes != 0 && !seen.flags.contains(ReturnFlags::CTRUNC) => {
            let _ = rustix::io::read(bell, &mut rings[..seen.bytes]);
            Ok(())
        }
        Err(Errno::AGAIN) => Ok(()),
        _ => Err(Errno::PROTO),
    }
}
