//! The echo servers. Each is a process of its own, which runs until it is killed.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::thread;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tasio::low::{EventKind, Input, Output, Poller};
use tasio::server::Server;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;

use super::MESSAGE;
use crate::tcp::testbed::Stack;
use crate::tcp::worker::{Address, Interface, Job, Task, in_process_poller, verify};

/// A row of the table.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub(super) enum Contender {
    /// `tasio::net` against `std::net`, with a thread for each connection
    Std,
    /// `tasio::tokio` against `tokio::net`, on the current-thread runtime
    Tokio,
    /// The same on the multi-threaded runtime
    TokioThreads,
    /// The low-level API, against epoll
    LowLevel,
    /// The work-stealing server with one worker, against epoll
    Server,
    /// The in-process mode on the server's host alone, against epoll
    InProcessServer,
    /// The in-process mode on both hosts, against epoll
    InProcess,
}

pub(crate) fn run(job: &str) -> Result<()> {
    let (contender, stack, address): (Contender, Stack, Address) = serde_json::from_str(job)?;
    let tcp = address.tcp()?;
    match (contender, stack) {
        (Contender::Std | Contender::Tokio | Contender::TokioThreads, Stack::Tasio) => {
            on_tasio(contender, tcp)
        }
        (Contender::Std | Contender::Tokio | Contender::TokioThreads, _) => on_kernel(contender, tcp),
        (Contender::LowLevel, Stack::Tasio) => poll(Poller::new()?, tcp),
        (Contender::InProcessServer | Contender::InProcess, Stack::Tasio) => poll(in_process_poller()?, tcp),
        (Contender::Server, Stack::Tasio) => {
            // It has one worker, as a side of the testbed has one CPU.
            let server = Server::start(tcp, 1, |_| {
                |input, output| answer(input, output).map(drop).map_err(io::Error::other)
            })?;
            Ok(server.wait()?)
        }
        _ => Job::server(Interface::Sockets, vec![address], Task::Echo(MESSAGE)).run(),
    }
}

/// Answers the first request, and returns whether all of it was there. Like the epoll server, it checks each.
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

fn poll(mut poller: Poller, address: SocketAddr) -> Result<()> {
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

/// The servers on tokio and on threads have one source for the kernel's sockets and for tasio's.
macro_rules! server {
    ($name:ident, $blocking:ty, $asynchronous:ty) => {
        fn $name(contender: Contender, address: SocketAddr) -> Result<()> {
            let runtime = match contender {
                Contender::Tokio => Builder::new_current_thread().enable_all().build()?,
                // The two workers share the server's one CPU.
                Contender::TokioThreads => {
                    Builder::new_multi_thread().worker_threads(2).enable_all().build()?
                }
                _ => {
                    let listener = <$blocking>::bind(address)?;
                    loop {
                        let (stream, _) = listener.accept()?;
                        stream.set_nodelay(true)?;
                        thread::spawn(move || echo_blocking(stream));
                    }
                }
            };
            runtime.block_on(async {
                let listener = <$asynchronous>::bind(address).await?;
                loop {
                    let (stream, _) = listener.accept().await?;
                    stream.set_nodelay(true)?;
                    tokio::spawn(echo(stream));
                }
            })
        }
    };
}

server!(on_kernel, std::net::TcpListener, tokio::net::TcpListener);
server!(on_tasio, tasio::net::TcpListener, tasio::tokio::TcpListener);

/// A read that leaves room tells tokio that the kernel has no more, which saves a system call.
const BUFFER: usize = 16 * MESSAGE;

async fn echo(mut stream: impl AsyncReadExt + AsyncWriteExt + Unpin) -> io::Result<()> {
    let mut buffer = [0; BUFFER];
    while let count @ 1.. = stream.read(&mut buffer).await? {
        stream.write_all(&buffer[..count]).await?;
    }
    Ok(())
}

fn echo_blocking(mut stream: impl Read + Write) -> io::Result<()> {
    let mut buffer = [0; BUFFER];
    while let count @ 1.. = stream.read(&mut buffer)? {
        stream.write_all(&buffer[..count])?;
    }
    Ok(())
}
