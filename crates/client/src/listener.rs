//! A listener, from which connections are accepted without a system call.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use tasio_queues::control::{Refusal, Request};
use tasio_queues::{AcceptQueue, Command, End, Handle, Shared, Side};

use crate::session::Hold;
use crate::{Connection, Fallback, Inheritance, Session, lock};

/// The accelerated side of a listening kernel socket.
pub struct Listener {
    hold: Hold,
    accept_queue: Arc<Shared<AcceptQueue>>,
}

impl Session {
    /// Accelerates a listening kernel socket. It takes no connection until [`Listener::set_accepting`].
    pub(crate) fn listen(self: &Arc<Self>, socket: BorrowedFd<'_>) -> Result<Listener, Fallback> {
        let (hold, _, [accept_queue, ..]) = self.acquire(Request::Listen, &[socket])?;
        let accept_queue = Shared::open(accept_queue.ok_or(Fallback::EXHAUSTED)?.as_fd())
            .map_err(|_| Fallback::EXHAUSTED)?;
        Ok(Listener::new(hold, Arc::new(accept_queue)))
    }

    /// Sends the new connections of all this process's listeners to the kernel.
    pub(crate) fn stop_accepting(&self) {
        if self.is_alive() {
            for (handle, accept_queue) in lock(&self.listeners).iter() {
                self.set_accepting(*handle, accept_queue, false);
            }
        }
    }

    /// A forked child that has lost the listener must leave its parent's accept queue alone.
    fn set_accepting(&self, listener: Handle, accept_queue: &AcceptQueue, is_accepting: bool) {
        if accept_queue.is_unattended() == is_accepting && self.is_alive() {
            accept_queue.set_unattended(!is_accepting);
            self.command(Command::OptionsChanged(listener));
        }
    }
}

impl Listener {
    fn new(hold: Hold, accept_queue: Arc<Shared<AcceptQueue>>) -> Self {
        lock(&hold.session.listeners).push((hold.handle, accept_queue.clone()));
        Self { hold, accept_queue }
    }

    /// The session that holds it.
    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.hold.session
    }

    /// Its name in ready sets.
    pub fn handle(&self) -> Handle {
        self.hold.handle
    }

    /// Its shared state.
    #[inline]
    pub fn accept_queue(&self) -> &AcceptQueue {
        &self.accept_queue
    }

    /// Tells the service whether this process will accept through the library. If no holder will, connections
    /// must go to the kernel's listener, or they would wait for ever.
    pub(crate) fn set_accepting(&self, is_accepting: bool) {
        self.session().set_accepting(self.handle(), &self.accept_queue, is_accepting);
    }

    /// Whether a connection waits.
    #[inline]
    pub fn has_connection(&self) -> bool {
        self.accept_queue.peek().is_some() && self.session().is_alive()
    }

    /// Takes the oldest waiting connection. If this process cannot map it, it is left waiting.
    pub(crate) fn accept(&self) -> Result<Option<Connection>, Fallback> {
        let session = self.session();
        while let Some(offer) = self.accept_queue.peek().filter(|_| session.is_alive()) {
            let arena = match session.arena(self.handle(), offer.place.arena) {
                // Another holder has taken the connection and closed it already.
                Err(Fallback::Refused(Refusal::Unknown)) if self.accept_queue.peek() != Some(offer) => {
                    continue;
                }
                arena => arena?,
            };
            let mut commands = lock(&session.commands);
            let handle = commands.handles.reserve().ok_or(Fallback::EXHAUSTED)?;
            if self.accept_queue.claim(offer.ticket, session.id) {
                let accepted = Command::Accepted { handle, listener: self.handle(), ticket: offer.ticket };
                session.push(&mut commands, accepted);
                let end = End::new(arena, offer.place.slot, Side::First);
                return Ok(Some(Connection::new(session.hold(&mut commands, handle), end)));
            }
            commands.handles.free(handle);
        }
        Ok(None)
    }

    /// This listener, for a forked child.
    pub(crate) fn inherit(&self, inheritance: &mut Inheritance) -> Option<Self> {
        Some(Self::new(inheritance.claim(&self.hold)?, self.accept_queue.clone()))
    }
}

impl Drop for Listener {
    /// Once `close` returns, no process may get through to this listener.
    fn drop(&mut self) {
        if self.session().is_alive() {
            lock(&self.session().listeners).retain(|&(handle, _)| handle != self.handle());
        }
        self.hold.release_and_wait();
    }
}
