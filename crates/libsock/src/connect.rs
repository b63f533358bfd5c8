//! A socket's first steps: `socket`, `bind` and `connect`.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use tasio_client::{Connection, Declined, Errno, Readiness};
use tasio_queues::control::Refusal;
use tasio_queues::{SocketOption, State};

use crate::address::Given;
use crate::door::{Outcome, Stop};
use crate::kernel::{self, borrow};
use crate::object::{Fresh, Kind, Object, Stream};
use crate::report::{self, Fallback};
use crate::{batch, listening, service, signals, stdio, table};

/// How long to leave a listener that has only just been made or handed on, before asking again.
const UNATTENDED_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSES: u32 = 250;
const NONBLOCKING_PAUSES: u32 = 3;

/// Notes a descriptor that `socket` has just returned.
pub(crate) fn track(fd: c_int, domain: c_int, kind: c_int, protocol: c_int) {
    let is_tcp = [libc::AF_INET, libc::AF_INET6].contains(&domain)
        && kind & 0xf == libc::SOCK_STREAM
        && [0, libc::IPPROTO_TCP].contains(&protocol);
    let fresh =
        || Object::new(Kind::Fresh(Box::new(Fresh { ipv6: domain == libc::AF_INET6, ..Fresh::default() })));
    table::set(fd, is_tcp.then(fresh));
}

/// The kernel refuses an address that only the service has, until the socket is told to bind freely.
/// Says whether it has been.
pub(crate) fn allow_owned_address(fd: c_int, address: Option<Given<'_>>) -> bool {
    let Some(object) = table::get(fd) else { return false };
    let Kind::Fresh(fresh) = &object.kind else { return false };
    let address = address.and_then(|address| address.parse(fresh.ipv6));
    address.is_some_and(|address| {
        service::session_for_new_socket().is_ok_and(|session| session.owns(address.ip()))
    }) && rustix::net::sockopt::set_ip_freebind(borrow(fd), true).is_ok()
}

/// `MSG_FASTOPEN` connects a socket as it sends, which only the kernel does.
pub(crate) fn leave_to_fast_open(fd: c_int) {
    if let Some(object) = table::get(fd).filter(|object| matches!(object.kind, Kind::Fresh(_))) {
        Fallback::SocketOption.count();
        object.turn_into(fd, None);
    }
}

pub(crate) fn connect(fd: c_int, address: Option<Given<'_>>) -> Outcome<usize> {
    let (object, address) = table::get(fd).zip(address).ok_or(Stop::Pass)?;
    match &object.kind {
        Kind::Fresh(fresh) => {
            let to = address.parse(fresh.ipv6).ok_or(Stop::Pass)?;
            let opened = match open(fd, fresh, to) {
                // The peer has seen a connection already, and must not be sent a second.
                Err(Fallback::Unmapped) => return Err(Errno::NOBUFS.into()),
                // What connect(2) says of a local firewall's rule.
                Err(Fallback::Refused(Refusal::Denied)) => return Err(Errno::PERM.into()),
                opened => opened.inspect_err(|reason| reason.count()).ok(),
            };
            let object = object.turn_into(fd, opened.map(Kind::Stream)).ok_or(Stop::Pass)?;
            finish(fd, &object, Errno::INPROGRESS)
        }
        Kind::Stream(stream) if address.family() == Some(libc::AF_UNSPEC) => {
            revert(fd, &object, stream);
            if !stream.connection.is_lost() {
                stream.connection.endpoint().options.set(SocketOption::Linger, Some(0));
            }
            Ok(0)
        }
        Kind::Stream(_) => finish(fd, &object, Errno::ALREADY),
        Kind::Listening(_) | Kind::Epoll(_) => Err(Stop::Pass),
    }
}

/// Starts an accelerated connection, or says why the kernel must.
fn open(fd: c_int, fresh: &Fresh, to: SocketAddr) -> Result<Stream, Fallback> {
    let session = service::session_for_new_socket()?;
    let flags = fcntl_getfl(borrow(fd)).map_err(|_| Fallback::SocketOption)?;
    let wrong_family =
        to.ip().to_canonical().is_ipv4() && fresh.options.enabled(SocketOption::Ipv6Only).is_some();
    if fresh.barred.load(Relaxed) || flags.contains(OFlags::ASYNC) || wrong_family {
        return Err(Fallback::SocketOption);
    }
    if fresh.shared.load(Relaxed) {
        return Err(Fallback::SharedSocket);
    }
    if !session.serves(borrow(fd)) {
        return Err(Fallback::OtherNamespace);
    }
    listening::expect_own_connection(to.port());
    let name = kernel::name(fd);
    let bound = name.is_some_and(|name| name.port() != 0 || !name.ip().is_unspecified());
    let mut pauses = 0..if flags.contains(OFlags::NONBLOCK) { NONBLOCKING_PAUSES } else { MAX_PAUSES };
    let connection = loop {
        match session.connect(to, bound.then(|| borrow(fd))) {
            Err(Declined::Refused(Refusal::Unattended))
                if !signals::interrupted() && pauses.next().is_some() =>
            {
                let _ = rustix::event::poll(&mut [], UNATTENDED_PAUSE.try_into().ok().as_ref());
            }
            opened => break opened?,
        }
    };
    inherit_options(&connection, fresh);
    connection.endpoint().set(State::CONNECT_UNREPORTED, true);
    let stream = Stream::new(connection, fresh.ipv6);
    stream.set_nonblocking(flags.contains(OFlags::NONBLOCK));
    stdio::reroute();
    report::count_accelerated();
    if !stream.connection.is_spliced() {
        batch::note_connect(&session);
    }
    Ok(stream)
}

fn inherit_options(connection: &Connection, fresh: &Fresh) {
    connection.endpoint().options.inherit(&fresh.options);
    for setting in [
        SocketOption::SendBuffer,
        SocketOption::ReceiveBuffer,
        SocketOption::KeepAlive,
        SocketOption::UserTimeout,
        SocketOption::Congestion,
    ] {
        if fresh.options.get(setting).is_some() {
            connection.apply(setting);
        }
    }
}

/// Reports how the handshake went, waiting for it if the socket blocks.
fn finish(fd: c_int, object: &Arc<Object>, unfinished: Errno) -> Outcome<usize> {
    let Kind::Stream(stream) = &object.kind else { return Err(Stop::Pass) };
    let (connection, endpoint) = (&stream.connection, stream.connection.endpoint());
    if !endpoint.state().contains(State::CONNECT_UNREPORTED) {
        return Err(Errno::ISCONN.into());
    }
    let is_settled = || !endpoint.state().contains(State::CONNECTING) || !connection.session().check_alive();
    if stream.is_nonblocking() && (unfinished == Errno::INPROGRESS || !is_settled()) {
        return Err(unfinished.into());
    }
    if !is_settled() {
        let timed_out = |stop| if stop == Errno::AGAIN.into() { unfinished.into() } else { stop };
        stream.block(&mut None, Readiness::WRITABLE, 0, is_settled).map_err(timed_out)?;
    }
    // A reset that follows the handshake is for the first read or write to report.
    if !endpoint.state().intersects(State::CONNECTING | State::REFUSED) && !connection.is_lost() {
        endpoint.set(State::CONNECT_UNREPORTED, false);
        return Ok(0);
    }
    let error = connection.take_error().unwrap_or(Errno::CONNABORTED);
    revert(fd, object, stream);
    Err(error.into())
}

/// Makes the socket one that can connect again.
fn revert(fd: c_int, object: &Object, stream: &Stream) {
    let fresh = Fresh { ipv6: stream.ipv6, ..Fresh::default() };
    fresh.options.inherit(&stream.connection.endpoint().options);
    object.turn_into(fd, Some(Kind::Fresh(Box::new(fresh))));
}
