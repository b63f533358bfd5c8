//! Echo servers on tokio and on threads. Each has one source for the kernel's sockets and for tasio's.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::thread;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;

use super::MESSAGE;

/// What runs the connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Runner {
    CurrentThread,
    /// Two workers, which share the server's one CPU.
    MultiThread,
    ThreadEach,
}

macro_rules! server {
    ($name:ident, $blocking:ty, $asynchronous:ty) => {
        pub(super) fn $name(runner: Runner, address: SocketAddr) -> Result<()> {
            let runtime = match runner {
                Runner::CurrentThread => Builder::new_current_thread().enable_all().build()?,
                Runner::MultiThread => Builder::new_multi_thread().worker_threads(2).enable_all().build()?,
                Runner::ThreadEach => {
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
