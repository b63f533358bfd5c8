//! The errors that std's sockets give. An `Errno` becomes one through `From`, with the right kind.

use std::io;
use std::net::SocketAddr;

use tasio_client::Errno;

/// Turns `WouldBlock` into `None`.
#[inline]
pub(crate) fn unless_blocked<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

pub(crate) fn would_block() -> io::Error {
    Errno::AGAIN.into()
}

pub(crate) fn invalid(reason: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason)
}

pub(crate) fn no_address() -> io::Error {
    invalid("the name stands for no address")
}

/// Tries addresses until one works. The error is that of the last.
pub(crate) fn first_that_works<T>(
    addresses: impl IntoIterator<Item = SocketAddr>,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut last = None;
    for address in addresses {
        match attempt(address) {
            Ok(done) => return Ok(done),
            Err(error) => last = Some(error),
        }
    }
    Err(last.unwrap_or_else(no_address))
}
