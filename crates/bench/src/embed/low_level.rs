//! The echo servers on the low-level API. Like the epoll server, they check each request.

use std::io;
use std::net::SocketAddr;

use anyhow::Result;
use tasio::low::{EventKind, Input, Output, Poller};
use tasio::server::Server;

use super::MESSAGE;
use crate::tcp::worker::verify;

/// Answers the first request, and returns whether all of it was there.
#[inline]
fn answer(input: &mut Input<'_>, output: &mut Output<'_>) -> Result<bool> {
    let request = input.peek(MESSAGE);
    if request.len() < MESSAGE {
        return Ok(false);
    }
    verify(request)?;
    output.write(request);
    input.release(MESSAGE);
    Ok(true)
}

pub(super) fn poll(mut poller: Poller, address: SocketAddr) -> Result<()> {
    poller.listen(address, 0)?;
    let mut events = Vec::new();
    loop {
        poller.poll(&mut events, None)?;
        for event in &events {
            match event.kind {
                EventKind::Received | EventKind::Sent => {
                    let (mut input, mut output) = poller.stream(event.id)?;
                    while !input.is_empty() && !output.is_full() && answer(&mut input, &mut output)? {}
                }
                EventKind::Closed(_) => poller.close(event.id),
                _ => {}
            }
        }
    }
}

/// It has one worker, as a side of the testbed has one CPU.
pub(super) fn serve(address: SocketAddr) -> Result<()> {
    let server = Server::start(address, 1, |_| {
        |input, output| answer(input, output).map(drop).map_err(io::Error::other)
    })?;
    Ok(server.wait()?)
}
