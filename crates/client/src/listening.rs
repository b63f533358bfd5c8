//! A listening socket: always the kernel's listener, and the service's too while one owns addresses or splices nothing.
//!
//! The service's listener takes connections only while some holder is *accepting*, that is, has been seen to wait
//! for it through this crate. A program that waits in another way, or inherits the socket without the library,
//! would never see them.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tasio_queues::control::Request;
use tasio_queues::stats::OptionName;
use tasio_queues::{Handle, SocketOption};

use crate::attachment::RETRY;
use crate::kernel::Opener;
use crate::session::BRIEF_WAIT;
use crate::splice::Record;
use crate::{Candidate, Client, Connection, Errno, Fallback, Inheritance, Listener, Unconnected, lock};

/// Every so many accepts the kernel's queue goes first, so that a busy accept queue cannot starve it.
const KERNEL_FIRST_EVERY: u32 = 8;

/// What the client keeps beside a kernel socket that listens. It outlasts any one service.
pub struct Listening {
    /// What has been set on the socket. Its connections inherit the options.
    pub settings: Unconnected,
    is_shut_down: AtomicBool,
    accepts: AtomicU32,
    accelerated: Mutex<Accelerated>,
}

enum Accelerated {
    Yes(Arc<Listener>),
    /// The service takes no connections for listeners, and only knows of this one.
    Declared(Record),
    No {
        reason: Fallback,
        tried_at: Instant,
    },
    Untried,
}

impl Listening {
    /// Follows a `listen` on this socket. The service is not asked yet.
    pub fn new(socket: &Unconnected) -> Self {
        Self {
            settings: socket.inherit(),
            is_shut_down: AtomicBool::new(false),
            accepts: AtomicU32::new(0),
            accelerated: Mutex::new(Accelerated::Untried),
        }
    }

    /// Takes up a socket that listens already, and that other processes may hold too.
    pub fn adopt(socket: BorrowedFd<'_>) -> Self {
        crate::note_sharing();
        Self::new(&Unconnected::with_options(&crate::options::read_inheritable(socket)))
    }

    /// Changes one of the options that its connections inherit.
    pub fn set_option(&self, setting: SocketOption, value: Option<u64>) {
        self.settings.options.set(setting, value);
        if let Some(listener) = self.known().filter(|listener| listener.session().is_alive()) {
            listener.accept_queue().options.set(setting, value);
        }
    }

    /// Sends new connections to the kernel's listener. Those that wait can still be accepted.
    pub fn note_unsupported_option(&self, option: OptionName) {
        let accelerated = lock(&self.accelerated);
        self.settings.note_unsupported_option(option);
        if let Accelerated::Yes(listener) = &*accelerated {
            listener.set_accepting(false);
        }
    }

    /// Why this socket takes no accelerated connection, whatever the service would say.
    fn unsupported(&self, client: &Client) -> Option<Fallback> {
        client.disabled().or(self.settings.refusal())
    }

    /// Whether the service that was last asked takes no connections for listeners.
    pub fn is_kernel_only(&self) -> bool {
        matches!(*lock(&self.accelerated), Accelerated::Declared(_))
    }

    /// The service's listener as it stands, even if that service has died.
    pub fn known(&self) -> Option<Arc<Listener>> {
        if let Accelerated::Yes(listener) = &*lock(&self.accelerated) { Some(listener.clone()) } else { None }
    }

    /// The service's listener, which is made if a service has come since the last try. So a thread that waits for
    /// connections asks again after each [`TICK`](crate::TICK).
    pub fn current(&self, client: &Client, socket: BorrowedFd<'_>) -> Result<Arc<Listener>, Fallback> {
        let mut accelerated = lock(&self.accelerated);
        match &*accelerated {
            Accelerated::Yes(listener) if listener.session().check_alive() => return Ok(listener.clone()),
            Accelerated::Declared(record) if record.session.check_alive() => {
                return Err(Fallback::ShortLived);
            }
            Accelerated::No { reason, tried_at } if tried_at.elapsed() < RETRY => return Err(*reason),
            _ => {}
        }
        // The service's first answer is worth a moment, since a server may make no other call until a client comes.
        let offered = client.session_for_new_socket(BRIEF_WAIT).and_then(|_| {
            client.offer(socket, |session| match self.unsupported(client) {
                _ if !session.terms().has_listeners() => session.declare(socket).map(Accelerated::Declared),
                // The rules for connections within the host still need to know of it.
                Some(Fallback::IoUring) => session.declare(socket).map(Accelerated::Declared),
                Some(reason) => Err(reason),
                None => session.listen(socket).map(|listener| Accelerated::Yes(Arc::new(listener))),
            })
        });
        *accelerated = offered.unwrap_or_else(|reason| Accelerated::No { reason, tried_at: Instant::now() });
        match &*accelerated {
            Accelerated::Yes(listener) => {
                listener.accept_queue().options.inherit(&self.settings.options);
                Ok(listener.clone())
            }
            Accelerated::No { reason, .. } => Err(*reason),
            Accelerated::Declared(_) | Accelerated::Untried => Err(Fallback::ShortLived),
        }
    }

    /// Like [`Self::current`], for a caller that is about to wait for the listener.
    pub fn start_accepting(&self, client: &Client, socket: BorrowedFd<'_>) -> Option<Arc<Listener>> {
        self.current(client, socket).ok().inspect(|listener| self.set_accepting(client, listener, true))
    }

    /// Tells the service whether this process can wait for `listener`. While it cannot, connections go to the kernel.
    pub fn set_accepting(&self, client: &Client, listener: &Listener, is_able: bool) {
        let _unchanging = lock(&self.accelerated);
        listener.set_accepting(is_able && self.unsupported(client).is_none());
    }

    /// Tries the service's queue and the kernel's, in the order that is due, until one gives a connection or fails.
    pub fn accept_from_either<T, E>(
        &self,
        service: impl FnOnce() -> Result<Option<T>, E>,
        kernel: impl FnOnce() -> Result<Option<T>, E>,
    ) -> Result<Option<T>, E> {
        let service = || service().transpose();
        let kernel = || kernel().transpose();
        let is_kernel_first =
            self.accepts.fetch_add(1, Relaxed) % KERNEL_FIRST_EVERY == KERNEL_FIRST_EVERY - 1;
        if is_kernel_first { kernel().or_else(service) } else { service().or_else(kernel) }.transpose()
    }

    /// [Follows](Client::follow) a connection that has been accepted from the kernel's queue.
    pub fn follow_accepted(
        &self,
        client: &Client,
        socket: BorrowedFd<'_>,
    ) -> Result<Arc<Candidate>, Fallback> {
        let reason = match self.current(client, socket) {
            Ok(_) => Fallback::PeerOnKernel,
            Err(Fallback::Refused(_)) => Fallback::EXHAUSTED,
            Err(reason) => reason,
        };
        client.follow(Opener::Passive, self.settings.refusal().unwrap_or(reason))
    }

    /// Follows a second `listen`, which may have changed the kernel socket's backlog.
    pub fn refresh_backlog(&self, socket: BorrowedFd<'_>) {
        self.tell_service(Request::Listen, &[socket]);
    }

    /// Says that the socket is about to be left to `exec` or sent away.
    pub fn export(&self) {
        self.tell_service(Request::Export, &[]);
    }

    /// Says that the kernel socket is about to be shut down.
    pub fn shut_down(&self) {
        self.tell_service(Request::Unlisten, &[]);
        self.is_shut_down.store(true, Relaxed);
    }

    /// Whether it has been shut down, so that a `listen` starts afresh.
    pub fn is_shut_down(&self) -> bool {
        self.is_shut_down.load(Relaxed)
    }

    fn tell_service(&self, request: fn(Handle) -> Request, fds: &[BorrowedFd<'_>]) {
        if let Some(listener) = self.known() {
            let _ = listener.session().call(&request(listener.handle()), fds);
        }
    }

    /// This socket, for a forked child.
    pub fn inherit(&self, inheritance: Option<&mut Inheritance>) -> Self {
        let mut child = Self::new(&self.settings);
        if let Ok(Accelerated::Yes(listener)) = self.accelerated.try_lock().as_deref()
            && let Some(listener) = inheritance.and_then(|inheritance| listener.inherit(inheritance))
        {
            child.accelerated = Mutex::new(Accelerated::Yes(Arc::new(listener)));
        }
        child
    }
}

impl Client {
    /// Takes the oldest connection from the service's queue, and counts it.
    pub fn accept(&self, listener: &Listener) -> Result<Option<Connection>, Errno> {
        match listener.accept() {
            Ok(connection) => Ok(connection.inspect(|_| self.counts.add_accelerated())),
            Err(Fallback::NoService) => Ok(None),
            Err(_) => Err(Errno::NOMEM),
        }
    }
}
