//! A listener that a reactor follows, through the comings and goings of services.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::net::SocketFlags;
use tasio_client::{Listener, Watchable};

use super::reactor::Reactor;
use super::stream::Stream;
use crate::listening::ListenSocket;

/// How many connections are accepted before the others have a turn.
const BATCH: usize = 32;

pub(crate) struct Acceptor {
    pub(super) socket: ListenSocket,
    /// The service's listener.
    listener: Option<Arc<Listener>>,
    /// Whether the reactor follows it. If not, that is tried again at each tick.
    is_watched: bool,
    key: usize,
}

impl Acceptor {
    pub(crate) fn new(socket: ListenSocket, reactor: &mut Reactor, key: usize) -> io::Result<Self> {
        reactor.watch_kernel(socket.kernel.as_fd(), key)?;
        reactor.ticking.insert(key);
        Ok(Self { socket, listener: None, is_watched: false, key })
    }

    /// Takes a batch of the waiting connections. After an error, such as a lack of descriptors,
    /// the rest wait for the next tick.
    pub(crate) fn accept(&mut self, reactor: &mut Reactor) -> Vec<Stream> {
        self.follow_listener(reactor);
        let mut accepted = Vec::new();
        let mut errors = 0;
        // A failure of one queue must not close the other, and the two take turns to go first.
        while errors < 2 && accepted.len() < BATCH {
            match self.socket.try_accept(self.listener.as_deref(), SocketFlags::NONBLOCK) {
                Ok(Some((transport, peer))) => accepted.push(Stream::new(transport, peer)),
                Ok(None) => break,
                Err(_) => errors += 1,
            }
        }
        if accepted.len() == BATCH || errors != 0 && !accepted.is_empty() {
            reactor.ready.push(self.key);
        }
        accepted
    }

    fn follow_listener(&mut self, reactor: &mut Reactor) {
        let listener = self.socket.current();
        if self.is_watched && listener.as_ref().map(Arc::as_ptr) == self.listener.as_ref().map(Arc::as_ptr) {
            return;
        }
        if let Some(listener) = &listener {
            self.is_watched = reactor.watch_accelerated(Watchable::Listener(listener), self.key).is_ok();
            self.socket.set_accepting(listener, self.is_watched);
        }
        self.listener = listener;
    }
}
