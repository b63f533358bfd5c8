//! A listener, from which connections are accepted without a system call.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use tasio_queues::control::{Refusal, Request};
use tasio_queues::{AcceptQueue, Command, End, Handle, Shared};

use crate::session::{EXHAUSTED, Hold};
use crate::{Connection, Declined, Inheritance, Session, lock};

/// The accelerated side of a listening kernel socket.
pub struct Listener {
    hold: Hold,
    accept_queue: Arc<Shared<AcceptQueue>>,
}

impl Session {
    /// Accelerates a listening kernel socket. It takes no connection until [`Listener::attend`].
    pub fn listen(self: &Arc<Self>, socket: BorrowedFd<'_>) -> Result<Listener, Declined> {
        let (hold, _, [accept_queue, ..]) = self.acquire(Request::Listen, &[socket])?;
        let accept_queue = Shared::open(accept_queue.ok_or(EXHAUSTED)?.as_fd()).map_err(|_| EXHAUSTED)?;
        Ok(Listener { hold, accept_queue: Arc::new(accept_queue) })
    }
}

impl Listener {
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

    /// Says whether this process will accept through the library. If no holder will, connections
    /// must go to the kernel's listener, or they would wait for ever.
    pub fn attend(&self, attended: bool) {
        if self.accept_queue.is_unattended() == attended {
            self.accept_queue.set_unattended(!attended);
            self.session().command(Command::OptionsChanged(self.handle()));
        }
    }

    /// Tells the service that the kernel socket's backlog has changed.
    pub fn refresh(&self, socket: BorrowedFd<'_>) {
        let _ = self.session().call(&Request::Listen(self.handle()), &[socket]);
    }

    /// Says that the socket is about to be left to `exec` or sent away.
    pub fn export(&self) {
        let _ = self.session().call(&Request::Export(self.handle()), &[]);
    }

    /// Says that the kernel socket has been shut down.
    pub fn shut_down(&self) {
        let _ = self.session().call(&Request::Unlisten(self.handle()), &[]);
    }

    /// Whether a connection waits.
    #[inline]
    pub fn has_connection(&self) -> bool {
        self.accept_queue.peek().is_some() && self.session().is_alive()
    }

    /// Takes the oldest waiting connection. If this process cannot map it, it is left waiting.
    pub fn accept(&self) -> Result<Option<Connection>, Declined> {
        let session = self.session();
        while let Some(offer) = self.accept_queue.peek().filter(|_| session.is_alive()) {
            let arena = match session.arena(self.handle(), offer.place.arena) {
                // Another holder has taken the connection and closed it already.
                Err(Declined::Refused(Refusal::Unknown)) if self.accept_queue.peek() != Some(offer) => {
                    continue;
                }
                arena => arena?,
            };
            let mut books = lock(&session.books);
            let handle = books.ledger.reserve().ok_or(EXHAUSTED)?;
            if self.accept_queue.claim(offer.ticket, session.id) {
                session.push(
                    &mut books,
                    Command::Accepted { handle, listener: self.handle(), ticket: offer.ticket },
                );
                let end = End::new(arena, offer.place.slot, offer.place.side);
                return Ok(Some(Connection::new(session.hold(&mut books, handle), end)));
            }
            books.ledger.free(handle);
        }
        Ok(None)
    }

    /// This listener, for a forked child.
    pub fn inherit(&self, inheritance: &mut Inheritance) -> Option<Self> {
        Some(Self { hold: inheritance.claim(&self.hold)?, accept_queue: self.accept_queue.clone() })
    }
}

impl Drop for Listener {
    /// Once `close` returns, no process may get through to this listener.
    fn drop(&mut self) {
        self.hold.release_and_wait();
    }
}
