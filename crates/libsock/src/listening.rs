//! `listen`, and listening sockets that come from elsewhere.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tasio_client::Listening;

use crate::client::CLIENT;
use crate::kernel::{self, borrow};
use crate::object::{Kind, Object};
use crate::table::{self, Tag};
use crate::transition;

/// A bit for each port that this process has listened on, modulo 64, to spare most connects a search.
static PORTS: AtomicU64 = AtomicU64::new(0);

/// Follows a `listen` that the kernel has accepted.
pub(crate) fn after_listen(fd: c_int) {
    let Some(object) = table::get(fd) else { return adopt(fd) };
    let listening = match &object.kind {
        Kind::Unconnected(socket) => Listening::new(socket),
        Kind::Listening { listening, .. } if listening.is_shut_down() => Listening::new(&listening.settings),
        Kind::Listening { listening, .. } => return listening.refresh_backlog(borrow(fd)),
        // Its `connect` has failed.
        Kind::Kernel(_) => Listening::adopt(borrow(fd)),
        _ => return,
    };
    if kernel::signals_io(fd) {
        listening.note_unsupported_option(tasio_client::OptionName::ASYNC);
    }
    CLIENT.recheck_process();
    transition::turn_into(&object, fd, Some(offer(fd, listening)));
}

/// Precedes a `shutdown` that ends a listener.
pub(crate) fn before_shutdown(fd: c_int) {
    if let Some(listening) = table::get(fd).as_deref().and_then(Object::listening) {
        listening.shut_down();
    }
}

/// Takes up a listening socket whose past the library has not seen.
pub(crate) fn adopt(fd: c_int) {
    if let Some(family) = kernel::tcp_family(fd).filter(|_| table::fits(fd)) {
        let kind = offer(fd, Listening::adopt(borrow(fd)));
        table::set(fd, Some(transition::accelerate(kind, family == libc::AF_INET6)));
    }
}

fn offer(fd: c_int, listening: Listening) -> Kind {
    let port = kernel::name(fd).map_or(0, |name| name.port());
    PORTS.fetch_or(1 << (port % 64), Relaxed);
    let _ = listening.current(&CLIENT, borrow(fd));
    Kind::Listening { listening: Box::new(listening), port }
}

/// A process that connects to its own listener through the library will accept through it too,
/// unless it has handed the listener on.
pub(crate) fn expect_own_connection(to_port: u16) {
    if PORTS.load(Relaxed) >> (to_port % 64) & 1 == 0 {
        return;
    }
    for (fd, object) in table::objects(Tag::Listening) {
        if let Kind::Listening { listening, port } = &object.kind
            && *port == to_port
            && listening.known().is_none_or(|known| !known.accept_queue().is_handed_on())
        {
            listening.start_accepting(&CLIENT, borrow(fd));
        }
    }
}
