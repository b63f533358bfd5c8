//! Wakes a thread that sleeps in `poll` or `epoll_wait`.
//!
//! A doorbell is a socket pair and not an eventfd because the service rings for clients that it
//! does not trust. A client could make a shared eventfd block; it cannot undo `MSG_DONTWAIT`.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

/// Makes a doorbell: the end that becomes readable, then the end that rings.
pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

/// Rings without blocking. An error is ignored: a full socket is readable already, and a closed one has no sleeper.
pub fn ring(ringer: BorrowedFd<'_>) {
    let _ = net::send(ringer, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

/// Stops the bell from being readable.
pub fn drain(bell: BorrowedFd<'_>) {
    let _ = rustix::io::read(bell, &mut [0; 512]);
}
