//! A listener that a reactor follows, through the comings and goings of services.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use tasio_client::Listener;

use super::reactor::Reactor;
use super::stream::Stream;
use crate::listening::Listening;

/// How many connections are accepted before the others have a turn.
const BATCH: usize = 32;

pub(crate) struct Acceptor {
    listening: Listening,
    /// The twin that the reactor follows.
    twin: Option<Arc<Listener>>,
    /// Whether it can. If not, that is tried again at each tick.
    is_watched: bool,
    key: usize,
}

impl Acceptor {
    pub(crate) fn new(listening: Listening, reactor: &mut Reactor, key: usize) -> io::Result<Self> {
        reactor.watch_kernel(listening.kernel().as_fd(), key)?;
        reactor.ticking.insert(key);
        Ok(Self { listening, twin: None, is_watched: false, key })
    }

    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listening.kernel().local_addr()
    }

    /// Takes a batch of the waiting connections. After an error, such as a lack of descriptors,
    /// the rest wait for the next tick.
    pub(crate) fn accept(&mut self, reactor: &mut Reactor) -> Vec<Stream> {
        self.follow_twin(reactor);
        let (mut accepted, mut errors) = (Vec::new(), 0);
        // A failure of one queue must not close the other, and the two take turns to go first.
        while errors < 2 {
            match self.listening.try_accept(self.twin.as_deref()) {
                Ok(Some((transport, peer))) => accepted.push(Stream::new(transport, peer)),
                Ok(None) => break,
                Err(_) => errors += 1,
            }
            if accepted.len() == BATCH {
                break;
            }
        }
        if accepted.len() == BATCH || errors != 0 && !accepted.is_empty() {
            reactor.ready.push(self.key);
        }
        accepted
    }

    fn follow_twin(&mut self, reactor: &mut Reactor) {
        let twin = self.listening.twin();
        if self.is_watched && twin.as_ref().map(Arc::as_ptr) == self.twin.as_ref().map(Arc::as_ptr) {
            return;
        }
        if let Some(twin) = &twin {
            let watchers = twin.accept_queue().watchers();
            self.is_watched =
                reactor.watch_accelerated(twin.session(), watchers, twin.handle(), self.key).is_ok();
            self.listening.attend(twin, self.is_watched);
        }
        self.twin = twin;
    }
}
