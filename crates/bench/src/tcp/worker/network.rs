//! What a worker needs of sockets, of `tasio-client` and of the `tasio` crate alike.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

/// The most events that one wait gives.
pub(super) const BATCH: usize = 256;

pub(super) const BACKLOG: i32 = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    pub(crate) fn tcp(&self) -> Result<SocketAddr> {
        let Self::Tcp(address) = self else { bail!("this program has no use for Unix sockets") };
        Ok(*address)
    }
}

/// A small number that names a connection until it is closed.
pub(super) type Token = usize;

/// A hint that a connection is worth trying.
pub(super) struct Event {
    pub(super) token: Token,
    pub(super) readable: bool,
    pub(super) writable: bool,
}

/// Non-blocking connections with level-triggered readiness.
pub(super) trait Network {
    /// Connections to this address are accepted during [`Self::wait`].
    fn listen(&mut self, address: &Address) -> Result<()>;
    fn connect(&mut self, address: &Address) -> Result<Token>;
    fn wait(&mut self, timeout: Option<Duration>, events: &mut Vec<Event>) -> Result<()>;
    fn read(&mut self, token: Token, room: &mut [u8]) -> io::Result<usize>;
    fn write(&mut self, token: Token, bytes: &[u8]) -> io::Result<usize>;
    fn close(&mut self, token: Token);
    /// Turns events for room to write on or off. By default, a write that falls short has asked for one already.
    fn want_room(&mut self, _token: Token, _wanted: bool) -> io::Result<()> {
        Ok(())
    }
}
