//! A server's work: accepting connections, and giving each its turns with its handler.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::Instant;

use slab::Slab;
use tasio_client::{OwnedConnection, lock};

use super::scheduler::{Scheduler, Task};
use super::worker_pool::Work;
use crate::error::first_that_works;
use crate::listening::ListenSocket;
use crate::low::acceptor::Acceptor;
use crate::low::reactor::Reactor;
use crate::low::stream::Stream;
use crate::low::{Input, Output, Waker};

/// The reactor's key for the listener. A connection's is one more than its place in the table.
const LISTENER: usize = 0;

pub(super) type Handler = Box<dyn FnMut(&mut Input<'_>, &mut Output<'_>) -> io::Result<()> + Send>;
pub(super) type Factory = Box<dyn Fn(SocketAddr) -> Handler + Send + Sync>;

pub(super) struct Connection {
    key: usize,
    /// The scheduler lets one worker at a time have it, so this lock is never waited for.
    open: Mutex<Option<Open>>,
}

struct Open {
    stream: Stream,
    /// It is made in the first turn, so that a slow factory holds up nothing else.
    handler: Option<Handler>,
}

/// What comes after a turn.
#[derive(PartialEq, Eq)]
enum Next {
    Wait,
    Again,
    Close,
}

/// What a worker tells whichever next polls for events.
enum Notice {
    /// It has been taken over, or returned to the kernel.
    Switched(usize, Weak<OwnedConnection>),
    Closing(usize),
    Gone(usize),
}

struct Events {
    acceptor: Acceptor,
    reactor: Reactor,
    tasks: Slab<Arc<Task<Connection>>>,
    notices: mpsc::Receiver<Notice>,
}

pub(super) struct Connections {
    events: Mutex<Events>,
    notices: mpsc::Sender<Notice>,
    waker: Waker,
    factory: Factory,
    pub(super) address: SocketAddr,
}

impl Connections {
    pub(super) fn bind(address: impl ToSocketAddrs, factory: Factory) -> io::Result<Self> {
        let mut reactor = Reactor::new()?;
        let socket = first_that_works(address.to_socket_addrs()?, ListenSocket::bind)?;
        let address = socket.kernel.local_addr()?;
        let acceptor = Acceptor::new(socket, &mut reactor, LISTENER)?;
        let waker = reactor.waker.clone();
        let (sender, notices) = mpsc::channel();
        let events = Mutex::new(Events { acceptor, reactor, tasks: Slab::new(), notices });
        Ok(Self { events, notices: sender, waker, factory, address })
    }

    /// Ends a turn. It is true if the connection should have another at once.
    fn end_turn(&self, stream: &mut Stream, key: usize) -> bool {
        if let Some(connection) = stream.take_switch() {
            let _ = self.notices.send(Notice::Switched(key, Arc::downgrade(connection)));
            self.waker.wake();
        }
        stream.tidy()
    }

    fn serve(&self, Open { stream, handler }: &mut Open) -> Next {
        stream.refresh();
        let has_failed = stream.failure().is_some();
        let is_finished = stream.is_finished();
        if stream.is_full() && !has_failed {
            return Next::Wait;
        }
        let handler = handler.get_or_insert_with(|| (self.factory)(stream.peer));
        let (mut input, mut output) = stream.halves();
        let before = input.len();
        if handler(&mut input, &mut output).is_err() {
            return Next::Close;
        }
        let has_released = input.len() < before;
        let has_input = !input.is_empty();
        if has_failed {
            if has_released && has_input { Next::Again } else { Next::Close }
        } else if output.is_full() {
            Next::Wait
        } else if has_released && (has_input || is_finished) {
            Next::Again
        } else if is_finished {
            Next::Close
        } else {
            Next::Wait
        }
    }
}

impl Work for Connections {
    type Value = Connection;

    fn poll(&self, scheduler: &Scheduler<Connection>, may_wait: bool) -> io::Result<()> {
        let Events { acceptor, reactor, tasks, notices } = &mut *lock(&self.events);
        for notice in notices.try_iter() {
            match notice {
                Notice::Switched(key, connection) => {
                    if let Some(connection) = connection.upgrade() {
                        reactor.watch_splice(&connection, key);
                    }
                }
                Notice::Closing(key) => _ = reactor.ticking.insert(key),
                Notice::Gone(key) => {
                    reactor.ticking.remove(&key);
                    tasks.remove(key - 1);
                }
            }
        }
        reactor.poll(None, (!may_wait).then(Instant::now))?;
        for _ in 0..reactor.ready.len() {
            match reactor.ready.pop() {
                Some(LISTENER) => {
                    for stream in acceptor.accept(reactor) {
                        let key = tasks.vacant_key() + 1;
                        if reactor.watch(&stream, key).inspect_err(|_| stream.abort()).is_ok() {
                            let open = Mutex::new(Some(Open { stream, handler: None }));
                            tasks.insert(scheduler.task(Connection { key, open }));
                        }
                    }
                }
                key => {
                    if let Some(task) = key.and_then(|key| tasks.get(key - 1)) {
                        scheduler.wake(task);
                    }
                }
            }
        }
        Ok(())
    }

    fn wake(&self) {
        self.waker.wake();
    }

    fn run(&self, connection: &Connection) -> bool {
        let mut slot = lock(&connection.open);
        let Some(open) = &mut *slot else { return false };
        let was_closed = open.stream.is_closed();
        if !was_closed {
            match catch_unwind(AssertUnwindSafe(|| self.serve(open))) {
                Ok(Next::Close) => {}
                Ok(next) => return next == Next::Again || self.end_turn(&mut open.stream, connection.key),
                Err(_) => open.stream.abort(),
            }
            // Its destructor may panic too.
            let _ = catch_unwind(AssertUnwindSafe(|| open.handler = None));
        }
        if open.stream.close() {
            *slot = None;
            let _ = self.notices.send(Notice::Gone(connection.key));
            return false;
        }
        if !was_closed {
            let _ = self.notices.send(Notice::Closing(connection.key));
        }
        self.end_turn(&mut open.stream, connection.key)
    }
}
