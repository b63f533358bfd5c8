//! Connections of a service that runs on the load generator's own thread.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use slab::Slab;
use tasio::low::{self, EventKind, Id, Poller};

use super::network::{Address, Event, Network, Token};

/// The variable that holds an in-process service's configuration.
pub(crate) const CONFIG_VARIABLE: &str = "TASIO_BENCH_SERVICE";

pub(crate) fn in_process_poller() -> Result<Poller> {
    Ok(Poller::in_process(&std::env::var(CONFIG_VARIABLE).context(CONFIG_VARIABLE)?)?)
}

pub(super) struct InProcess {
    poller: Poller,
    /// By token.
    ids: Slab<Id>,
    events: Vec<low::Event>,
    /// Those whose last read left bytes behind, which get no other event.
    unread: Vec<Token>,
}

impl InProcess {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { poller: in_process_poller()?, ids: Slab::new(), events: Vec::new(), unread: Vec::new() })
    }
}

impl Network for InProcess {
    fn listen(&mut self, _: &Address) -> Result<()> {
        bail!("the in-process interface is for load generators")
    }

    fn connect(&mut self, address: &Address) -> Result<Token> {
        let id = self.poller.connect(address.tcp()?, self.ids.vacant_key() as u64)?;
        Ok(self.ids.insert(id))
    }

    fn wait(&mut self, timeout: Option<Duration>, events: &mut Vec<Event>) -> Result<()> {
        self.poller
            .poll(&mut self.events, if self.unread.is_empty() { timeout } else { Some(Duration::ZERO) })?;
        events.extend(self.unread.drain(..).map(|token| Event { token, readable: true, writable: false }));
        for event in &self.events {
            let readable = matches!(event.kind, EventKind::Received | EventKind::Closed(_));
            events.push(Event { token: event.token.try_into()?, readable, writable: !readable });
        }
        Ok(())
    }

    fn read(&mut self, token: Token, room: &mut [u8]) -> io::Result<usize> {
        let (mut input, _) = self.poller.stream(self.ids[token])?;
        if input.is_empty() && !input.is_finished() {
            return Err(input.error().unwrap_or(io::ErrorKind::WouldBlock.into()));
        }
        let count = io::Read::read(&mut input.front(), room)?;
        input.release(count);
        self.unread.extend((!input.is_empty()).then_some(token));
        Ok(count)
    }

    fn write(&mut self, token: Token, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.poller.stream(self.ids[token])?.1.try_write(bytes))
    }

    fn close(&mut self, token: Token) {
        self.unread.retain(|&unread| unread != token);
        self.poller.close(self.ids.remove(token));
    }
}
