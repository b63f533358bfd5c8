//! A worker's connections, with the buffering that partial reads and writes need.

use std::io::ErrorKind;
use std::mem::take;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::direct::Direct;
use super::entry;
use super::in_process::InProcess;
use super::network::{Address, Event, Network, Token};
use super::sockets::Sockets;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Interface {
    /// libc's sockets and epoll.
    Sockets,
    /// `tasio-client`, whose connections take no descriptor.
    Direct,
    /// The `tasio` crate, with a service on the same thread.
    InProcess,
}

/// A connection's partial input and output. Both are freed when they empty, so that an idle connection's memory is the
/// stack's alone.
#[derive(Default)]
struct Pending {
    unparsed: Vec<u8>,
    unsent: Vec<u8>,
}

pub(super) struct BufferedNetwork {
    network: Box<dyn Network>,
    pending: Vec<Pending>,
    events: Vec<Event>,
    scratch: Vec<u8>,
}

impl BufferedNetwork {
    pub(super) fn new(interface: Interface, listen: &[Address]) -> Result<Self> {
        let mut network: Box<dyn Network> = match interface {
            Interface::Sockets => Box::new(Sockets::new()?),
            Interface::Direct => Box::new(Direct::new()?),
            Interface::InProcess => Box::new(InProcess::new()?),
        };
        for address in listen {
            network.listen(address).with_context(|| format!("cannot listen on {address:?}"))?;
        }
        Ok(Self { network, pending: Vec::new(), events: Vec::new(), scratch: vec![1; 128 << 10] })
    }

    /// The connection can be sent to at once.
    pub(super) fn connect(&mut self, address: &Address) -> Result<Token> {
        self.network.connect(address).with_context(|| format!("cannot connect to {address:?}"))
    }

    pub(super) fn close(&mut self, token: Token) {
        *entry(&mut self.pending, token) = Pending::default();
        self.network.close(token);
    }

    /// Waits, sends what there is now room for, and lists the connections to receive from.
    pub(super) fn wait(&mut self, timeout: Option<Duration>, readable: &mut Vec<Token>) -> Result<()> {
        readable.clear();
        self.network.wait(timeout, &mut self.events)?;
        for event in self.events.drain(..) {
            if event.writable
                && let unsent = &mut entry(&mut self.pending, event.token).unsent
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
        let unsent = &mut entry(&mut self.pending, token).unsent;
        let was_empty = unsent.is_empty();
        let written =
            if was_empty && !bytes.is_empty() { write(&mut *self.network, token, bytes)? } else { 0 };
        unsent.extend_from_slice(&bytes[written..]);
        if was_empty && !unsent.is_empty() {
            self.network.want_room(token, true)?;
        }
        Ok(())
    }

    /// Reads once, and returns whether the connection is still open. `parse` is given what has arrived
    /// for as long as it takes a message from the front, and returns that message's length.
    pub(super) fn receive(
        &mut self,
        token: Token,
        mut parse: impl FnMut(&[u8]) -> Result<Option<usize>>,
    ) -> Result<bool> {
        let unparsed = &mut entry(&mut self.pending, token).unparsed;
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
