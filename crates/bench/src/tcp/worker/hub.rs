//! A worker's connections, with the buffering that partial reads and writes need.

use std::io::{self, ErrorKind};
use std::mem::take;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::direct::Direct;
use super::entry;
use super::in_process::InProcess;
use super::sockets::Sockets;

/// The most events that one wait gives.
pub(super) const BATCH: usize = 256;

pub(super) const BACKLOG: i32 = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Interface {
    /// libc's sockets and epoll.
    Sockets,
    /// `tasio-client`, whose connections take no descriptor.
    Direct,
    /// The `tasio` crate, with a service on the same thread.
    InProcess,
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
    fn want_room(&mut self, token: Token, wanted: bool) -> io::Result<()>;
    fn close(&mut self, token: Token);
}

/// Both are freed when they empty, so that an idle connection's memory is the stack's alone.
#[derive(Default)]
struct Leftovers {
    unparsed: Vec<u8>,
    unsent: Vec<u8>,
}

pub(super) struct Hub {
    network: Box<dyn Network>,
    leftovers: Vec<Leftovers>,
    events: Vec<Event>,
    scratch: Vec<u8>,
}

impl Hub {
    pub(super) fn new(interface: Interface, listen: &[Address]) -> Result<Self> {
        let mut network: Box<dyn Network> = match interface {
            Interface::Sockets => Box::new(Sockets::new()?),
            Interface::Direct => Box::new(Direct::new()?),
            Interface::InProcess => Box::new(InProcess::new()?),
        };
        for address in listen {
            network.listen(address).with_context(|| format!("cannot listen on {address:?}"))?;
        }
        Ok(Self { network, leftovers: Vec::new(), events: Vec::new(), scratch: vec![1; 128 << 10] })
    }

    /// The connection can be sent to at once.
    pub(super) fn connect(&mut self, address: &Address) -> Result<Token> {
        self.network.connect(address).with_context(|| format!("cannot connect to {address:?}"))
    }

    pub(super) fn close(&mut self, token: Token) {
        *entry(&mut self.leftovers, token) = Leftovers::default();
        self.network.close(token);
    }

    /// Waits, sends what there is now room for, and lists the connections to receive from.
    pub(super) fn wait(&mut self, timeout: Option<Duration>, readable: &mut Vec<Token>) -> Result<()> {
        readable.clear();
        self.network.wait(timeout, &mut self.events)?;
        for event in self.events.drain(..) {
            if event.writable
                && let unsent = &mut entry(&mut self.leftovers, event.token).unsent
                && !unsent.is_empty()
            {
                unsent.drain(..write(&mut *self.network, event.token, unsent)?);
                if unsent.is_empty() {
                    take(unsent);
                    self.network.want_room(event.token, false)?;
                }
            }
            readable.extend(event.readable.then_some(event.token));
        }
        Ok(())
    }

    /// Writes now what fits, and the rest later.
    pub(super) fn send(&mut self, token: Token, bytes: &[u8]) -> Result<()> {
        let unsent = &mut entry(&mut self.leftovers, token).unsent;
        let was_empty = unsent.is_empty();
        let written =
            if was_empty && !bytes.is_empty() { write(&mut *self.network, token, bytes)? } else { 0 };
        unsent.extend_from_slice(&bytes[written..]);
        if was_empty && !unsent.is_empty() {
            self.network.want_room(token, true)?;
        }
        Ok(())
    }

    /// Reads once, and says whether the connection is still open. `parse` is given what has arrived
    /// for as long as it takes a message from the front, and gives that message's length.
    pub(super) fn receive(
        &mut self,
        token: Token,
        mut parse: impl FnMut(&[u8]) -> Result<Option<usize>>,
    ) -> Result<bool> {
        let unparsed = &mut entry(&mut self.leftovers, token).unparsed;
        let count = match self.network.read(token, &mut self.scratch[unparsed.len()..]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
            Ok(0) => return Ok(false),
            count => count.context("cannot read")?,
        };
        self.scratch[..unparsed.len()].copy_from_slice(unparsed);
        let mut input = &self.scratch[..unparsed.len() + count];
        while !input.is_empty()
            && let Some(length) = parse(input)?
        {
            input = &input[length..];
        }
        *unparsed = input.to_vec();
        Ok(true)
    }
}

fn write(network: &mut dyn Network, token: Token, bytes: &[u8]) -> Result<usize> {
    match network.write(token, bytes) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        written => written.context("cannot write"),
    }
}
