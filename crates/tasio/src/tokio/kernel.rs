//! Reading and writing a stream of tokio's own through a shared reference, which the halves of a stream need.

use std::io;
use std::task::{Context, Poll, ready};

use tokio::io::{Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::error::{unless_blocked, would_block};

pub(super) fn poll_read(
    stream: &TcpStream,
    context: &mut Context<'_>,
    buffer: &mut ReadBuf<'_>,
) -> Poll<io::Result<()>> {
    loop {
        ready!(stream.poll_read_ready(context))?;
        let mut count = None;
        // A short read has emptied the socket. Saying so spares the system call that would find that out.
        unless_blocked(stream.try_io(Interest::READABLE, || {
            let is_short = *count.insert(stream.try_read_buf(buffer)?) != 0 && buffer.remaining() != 0;
            if is_short { Err(would_block()) } else { Ok(()) }
        }))?;
        if count.is_some() {
            return Poll::Ready(Ok(()));
        }
    }
}

pub(super) fn poll_write(
    stream: &TcpStream,
    context: &mut Context<'_>,
    attempt: impl Fn() -> io::Result<usize>,
) -> Poll<io::Result<usize>> {
    loop {
        ready!(stream.poll_write_ready(context))?;
        if let Some(count) = unless_blocked(attempt())? {
            return Poll::Ready(Ok(count));
        }
    }
}
