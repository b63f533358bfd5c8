//! A socket's first steps: `socket`, `bind` and `connect`.

use std::cell::Cell;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::fs::{OFlags, fcntl_getfl};
use tasio_client::{Connect, Connection, Errno, Fallback, Opener, OptionName, Route, Unconnected};
use tasio_queues::{SocketOption, State};

use crate::address::GivenAddress;
use crate::client::CLIENT;
use crate::kernel::{self, borrow};
use crate::object::{Kind, Object};
use crate::outcome::{Outcome, Stop};
use crate::transition::turn_into;
use crate::wait::{Call, Interruptible};
use crate::{deferred, listening, stats, table, takeover, usage};

/// Notes a descriptor that `socket` has just returned.
pub(crate) fn track(fd: c_int, domain: c_int, kind: c_int, protocol: c_int) {
    let is_tcp = [libc::AF_INET, libc::AF_INET6].contains(&domain)
        && kind & 0xf == libc::SOCK_STREAM
        && [0, libc::IPPROTO_TCP].contains(&protocol);
    if is_tcp {
        usage::renew(fd);
    }
    table::set(fd, is_tcp.then(|| Object::new(Kind::Unconnected(Box::default()), domain == libc::AF_INET6)));
}

/// Follows a `bind` to an address that the kernel does not have. It is true if the `bind` is worth making again.
pub(crate) fn allow_owned_address(fd: c_int, address: Option<GivenAddress<'_>>) -> bool {
    let socket = table::get(fd).filter(|object| matches!(object.kind, Kind::Unconnected(_)));
    let address = socket.zip(address).and_then(|(socket, address)| address.parse(socket.ipv6));
    address.is_some_and(|address| CLIENT.allow_owned_address(borrow(fd), address.ip()))
}

/// `MSG_FASTOPEN` connects a socket as it sends, which only the kernel does.
pub(crate) fn leave_to_fast_open(fd: c_int) {
    if let Some(object) = table::get(fd).filter(|object| matches!(object.kind, Kind::Unconnected(_))) {
        let reason = Fallback::SocketOption(OptionName::FAST_OPEN);
        CLIENT.count_fallback(reason);
        turn_into(&object, fd, None);
        stats::left_for_good(fd, reason);
    }
}

/// Says that a `connect` is asking the service, until it is dropped.
struct Connecting<'a>(&'a Object);

impl Drop for Connecting<'_> {
    fn drop(&mut self) {
        self.0.is_connecting.store(false, Release);
    }
}

/// If the result is [`Stop::Pass`], libc makes the call. If this has set `kernel_reason`, [`after_kernel`] follows.
pub(crate) fn connect(
    fd: c_int,
    address: Option<GivenAddress<'_>>,
    kernel_reason: &Cell<Option<Fallback>>,
) -> Outcome<usize> {
    let (object, address) = table::get(fd).zip(address).ok_or(Stop::Pass)?;
    match &object.kind {
        Kind::Unconnected(settings) => {
            let to = address.parse(object.ipv6).ok_or(Stop::Pass)?;
            let leave_to_kernel = |reason| {
                kernel_reason.set(Some(reason));
                Stop::Pass
            };
            CLIENT.session_for_connect(to, settings).map_err(leave_to_kernel)?;
            object.is_connecting.store(true, Relaxed);
            let connecting = Connecting(&object);
            let connection = open(fd, settings, to)?.map_err(leave_to_kernel)?;
            let stream = turn_into(&object, fd, Some(Kind::Stream(connection))).ok_or(Stop::Pass)?;
            drop(connecting);
            finish(fd, &stream, Errno::INPROGRESS)
        }
        Kind::Stream(connection) if address.family() == Some(libc::AF_UNSPEC) => {
            revert(fd, &object, connection);
            connection.set_option(SocketOption::Linger, Some(0));
            Ok(0)
        }
        Kind::Stream(_) => finish(fd, &object, Errno::ALREADY),
        _ => Err(Stop::Pass),
    }
}

/// Follows a `connect` that the kernel has made or begun.
pub(crate) fn after_kernel(fd: c_int, reason: Fallback) {
    let Some(object) = table::get(fd) else { return };
    let Kind::Unconnected(settings) = &object.kind else { return };
    let reason = if settings.is_shared.load(Relaxed) { Fallback::SharedSocket } else { reason };
    let candidate =
        CLIENT.follow(Opener::Active, reason).inspect_err(|&reason| stats::left_for_good(fd, reason)).ok();
    if let Some(candidate) = candidate.as_ref().filter(|_| object.is_in_an_epoll()) {
        candidate.note_wait();
    }
    turn_into(&object, fd, candidate.map(Kind::Kernel));
    takeover::hasten(fd);
}

/// Has the service start a connection, or gives the reason why the kernel must.
fn open(fd: c_int, settings: &Unconnected, to: SocketAddr) -> Result<Result<Connection, Fallback>, Errno> {
    let socket = borrow(fd);
    let flags = fcntl_getfl(socket).unwrap_or(OFlags::ASYNC);
    if flags.contains(OFlags::ASYNC) {
        settings.note_unsupported_option(OptionName::ASYNC);
    }
    listening::expect_own_connection(to.port());
    let is_nonblocking = flags.contains(OFlags::NONBLOCK);
    let is_bound = kernel::name(fd).is_some_and(|name| name.port() != 0 || !name.ip().is_unspecified());
    let mut pauses = 0..if is_nonblocking { Connect::NONBLOCKING_PAUSES } else { Connect::BLOCKING_PAUSES };
    loop {
        let may_pause = pauses.next().is_some() && !deferred::interrupted();
        match CLIENT.connect::<Interruptible>(&Connect { socket, settings, is_bound, to, may_pause })? {
            Route::Accelerated(connection) => {
                connection.endpoint().set(State::CONNECT_UNREPORTED, true);
                connection.set_nonblocking(is_nonblocking);
                return Ok(Ok(connection));
            }
            Route::Pause => _ = rustix::event::poll(&mut [], Connect::PAUSE.try_into().ok().as_ref()),
            Route::Kernel(reason) => return Ok(Err(reason)),
        }
    }
}

/// Reports how the handshake went, waiting for it if the socket blocks.
fn finish(fd: c_int, object: &Object, unfinished: Errno) -> Outcome<usize> {
    let connection = object.connection().ok_or(Stop::Pass)?;
    if !connection.endpoint().state().contains(State::CONNECT_UNREPORTED) {
        return Err(Errno::ISCONN.into());
    }
    if connection.is_nonblocking() && unfinished == Errno::INPROGRESS {
        return Err(unfinished.into());
    }
    match Call::new(connection, false).await_handshake() {
        Err(Stop::Error(Errno::AGAIN)) => return Err(unfinished.into()),
        waited => waited?,
    }
    connection.handshake().ok_or(unfinished)?.inspect_err(|_| revert(fd, object, connection))?;
    connection.endpoint().set(State::CONNECT_UNREPORTED, false);
    Ok(0)
}

/// Makes the socket one that can connect again.
fn revert(fd: c_int, object: &Object, connection: &Connection) {
    let settings = Unconnected::with_options(&connection.endpoint().options);
    turn_into(object, fd, Some(Kind::Unconnected(Box::new(settings))));
}
