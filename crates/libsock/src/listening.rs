//! A listening socket: always the kernel's listener, and the service's too while there is one.
//!
//! The service's takes connections only while it is *attended*: some holder has been seen waiting
//! for it through the library. A program that waits in another way, or that inherits the socket
//! without the library, would never see them.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tasio_client::{Inheritance, Listener, lock};
use tasio_queues::SocketOptions;

use crate::kernel::{self, borrow};
use crate::object::{Kind, Object};
use crate::report::Fallback;
use crate::table::{self, Tag};
use crate::{options, service, stdio, travel};

/// A bit for each port that this process has listened on, modulo 64, to spare most connects a search.
static PORTS: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Listening {
    pub(crate) ipv6: bool,
    port: u16,
    /// Its options, kept here too for the next service.
    pub(crate) options: SocketOptions,
    /// Whether it has an option that tasio cannot honour.
    barred: AtomicBool,
    shut: AtomicBool,
    pub(crate) accepts: AtomicU32,
    accelerated: Mutex<Accelerated>,
}

#[derive(Clone)]
enum Accelerated {
    Yes(Arc<Listener>),
    /// With the time of the last try.
    No(Fallback, Option<Instant>),
}

const UNTRIED: Accelerated = Accelerated::No(Fallback::NoService, None);

impl Listening {
    fn new(ipv6: bool, port: u16, options: &SocketOptions, accelerated: Accelerated) -> Self {
        let (barred, shut, accepts, own) = <(_, _, _, SocketOptions)>::default();
        own.inherit(options);
        PORTS.fetch_or(1 << (port % 64), Relaxed);
        Self { ipv6, port, options: own, barred, shut, accepts, accelerated: Mutex::new(accelerated) }
    }

    /// The service's listener as it stands, even if that service has died.
    pub(crate) fn known(&self) -> Option<Arc<Listener>> {
        match &*lock(&self.accelerated) {
            Accelerated::Yes(listener) => Some(listener.clone()),
            Accelerated::No(..) => None,
        }
    }

    /// Why this socket takes no accelerated connection, whatever the service would say.
    fn objection(&self) -> Option<Fallback> {
        service::barred().or(self.barred.load(Relaxed).then_some(Fallback::SocketOption))
    }

    /// The service's listener, which is made if a service has come since the last try.
    pub(crate) fn current(&self, fd: c_int) -> Result<Arc<Listener>, Fallback> {
        match lock(&self.accelerated).clone() {
            Accelerated::Yes(listener) if listener.session().check_alive() => return Ok(listener),
            Accelerated::No(reason, Some(tried)) if tried.elapsed() < service::RETRY => return Err(reason),
            _ => {}
        }
        // Finding the session may bar every listener, so no listener's lock is held meanwhile.
        let session = self.objection().map_or_else(service::session_for_new_socket, Err);
        let mut accelerated = lock(&self.accelerated);
        if let Accelerated::Yes(listener) = &*accelerated
            && listener.session().is_alive()
        {
            return Ok(listener.clone());
        }
        let listener = session.and_then(|session| {
            session.serves(borrow(fd)).then_some(()).ok_or(Fallback::OtherNamespace)?;
            Ok(Arc::new(session.listen(borrow(fd))?))
        });
        listener.iter().for_each(|listener| listener.accept_queue().options.inherit(&self.options));
        *accelerated = listener
            .clone()
            .map_or_else(|reason| Accelerated::No(reason, Some(Instant::now())), Accelerated::Yes);
        listener
    }

    /// The service's listener, now that the program is seen to wait for it.
    pub(crate) fn attend(&self, fd: c_int) -> Option<Arc<Listener>> {
        self.current(fd).ok().inspect(|listener| listener.attend(self.objection().is_none()))
    }

    /// Why a connection has come through the kernel.
    pub(crate) fn excuse(&self, fd: c_int) -> Fallback {
        self.objection().or_else(|| self.current(fd).err()).unwrap_or(Fallback::PeerOnKernel)
    }

    /// Sends new connections to the kernel's listener. Those that wait can still be accepted.
    pub(crate) fn withdraw(&self) {
        self.known().inspect(|listener| listener.attend(false));
    }

    pub(crate) fn bar(&self) {
        self.barred.store(true, Relaxed);
        self.withdraw();
    }

    pub(crate) fn export(&self) {
        self.known().inspect(|listener| listener.export());
    }

    pub(crate) fn shut_down(&self) {
        self.known().inspect(|listener| listener.shut_down());
        self.shut.store(true, Relaxed);
    }

    /// This socket, for a forked child.
    pub(crate) fn inherit(&self, inheritance: Option<&mut Inheritance>) -> Self {
        let inherited = match (self.accelerated.try_lock().as_deref(), inheritance) {
            (Ok(Accelerated::Yes(listener)), Some(inheritance)) => listener.inherit(inheritance),
            _ => None,
        };
        let accelerated = inherited.map_or(UNTRIED, |listener| Accelerated::Yes(Arc::new(listener)));
        let barred = self.barred.load(Relaxed).into();
        Self { barred, ..Self::new(self.ipv6, self.port, &self.options, accelerated) }
    }
}

/// Follows a `listen` that the kernel has accepted.
pub(crate) fn after_listen(fd: c_int) {
    let Some(object) = table::get(fd) else { return adopt(fd) };
    let (ipv6, options, barred) = match &object.kind {
        Kind::Fresh(fresh) => (fresh.ipv6, &fresh.options, &fresh.barred),
        Kind::Listening(old) if old.shut.load(Relaxed) => (old.ipv6, &old.options, &old.barred),
        Kind::Listening(listening) => {
            return listening.known().into_iter().for_each(|known| known.refresh(borrow(fd)));
        }
        Kind::Stream(_) | Kind::Epoll(_) => return,
    };
    let listening = Listening::new(ipv6, port_of(fd), options, UNTRIED);
    listening.barred.store(barred.load(Relaxed) || options::signals_io(fd), Relaxed);
    service::look_again();
    let _ = listening.current(fd);
    stdio::reroute();
    object.turn_into(fd, Some(Kind::Listening(Box::new(listening))));
}

/// Takes up a listening socket whose past the library has not seen.
pub(crate) fn adopt(fd: c_int) {
    let Some(ipv6) = travel::tcp_family(fd).filter(|_| table::fits(fd)) else { return };
    tasio_client::note_sharing();
    let listening = Listening::new(ipv6, port_of(fd), &options::read_inheritable(fd), UNTRIED);
    let _ = listening.current(fd);
    stdio::reroute();
    table::set(fd, Some(Object::new(Kind::Listening(Box::new(listening)))));
}

fn port_of(fd: c_int) -> u16 {
    kernel::name(fd).map_or(0, |name| name.port())
}

pub(crate) fn for_each(mut visit: impl FnMut(c_int, &Listening)) {
    for fd in table::numbers().filter(|&fd| table::tag(fd) == Some(Tag::Listening)) {
        if let Some(Kind::Listening(listening)) = table::get(fd).as_deref().map(|object| &object.kind) {
            visit(fd, listening);
        }
    }
}

/// A process that connects to its own listener through the library will accept through it too,
/// unless it has handed the listener on.
pub(crate) fn expect_own_connection(port: u16) {
    if PORTS.load(Relaxed) >> (port % 64) & 1 != 0 {
        for_each(|fd, listening| {
            if listening.port == port
                && listening.known().is_none_or(|known| !known.accept_queue().is_handed_on())
            {
                listening.attend(fd);
            }
        });
    }
}
