//! Opening, naming, configuring and shutting down sockets.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use libc::{SHUT_RD, SHUT_RDWR, SHUT_WR, sockaddr, socklen_t};
use rustix::net::Shutdown;
use tasio_client::{Connection, Errno};
use tasio_interpose::errno;
use tasio_queues::State;

use super::opening::{forget_stale, make_room};
use crate::address::{GivenAddress, OutParameter};
use crate::buffers::is_plausible;
use crate::client::CLIENT;
use crate::dispatch::{Stream, on_connection, on_parked, on_socket};
use crate::outcome::{Outcome, Stop};
use crate::table::{self, Tag};
use crate::{accept, connect, entry, listening, options, takeover, thread};

fn accept_with(fd: c_int, peer: OutParameter, flags: c_int, real: impl FnOnce() -> c_int) -> c_int {
    crate::unseen_close::check_last_used();
    let ours = table::tag(fd) == Some(Tag::Listening);
    let accepted = ours.then(|| entry::call(|| accept::accept(fd, peer, flags))).flatten();
    make_room(accepted.unwrap_or_else(|| {
        let accepted = forget_stale(real());
        if ours {
            entry::inside_own_process(|| accept::after_kernel(fd, accepted));
        }
        accepted
    }))
}

fn shut_down(stream: Stream<'_>, how: c_int) -> Outcome<usize> {
    let how = match how {
        SHUT_RD => Shutdown::Read,
        SHUT_WR => Shutdown::Write,
        SHUT_RDWR => Shutdown::Both,
        _ => return Err(Errno::INVAL.into()),
    };
    match stream {
        Stream::Carried(connection) => connection.shut_down(how != Shutdown::Write, how != Shutdown::Read)?,
        Stream::Spliced(splice) => splice.shut_down(&CLIENT, how)?,
    }
    Ok(0)
}

fn is_ipv6(fd: c_int) -> bool {
    table::get(fd).is_some_and(|socket| socket.ipv6)
}

fn peer_name(stream: &Connection, fd: c_int, wanted: OutParameter) -> Outcome<usize> {
    if stream.is_unconnected() {
        return Err(Errno::NOTCONN.into());
    }
    Ok(wanted.put_address(stream.endpoint().addresses().1, is_ipv6(fd))?)
}

/// The kernel would bind, or listen on, the socket that stands for a connection.
fn refuse_unless_failed(stream: &Connection) -> Outcome<usize> {
    Err(if stream.endpoint().state().contains(State::REFUSED) { Stop::Pass } else { Errno::INVAL.into() })
}

/// # Safety
/// As `connect`.
unsafe fn connect_with(
    fd: c_int,
    address: *const sockaddr,
    len: socklen_t,
    real: impl Fn(c_int) -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    let given = unsafe { GivenAddress::new(address, len) };
    match table::tag(fd) {
        Some(Tag::Kernel | Tag::Spliced) => {
            if given.and_then(GivenAddress::family) == Some(libc::AF_UNSPEC) {
                entry::inside_own_process(|| takeover::abandon(fd));
            }
            on_socket(fd, crate::dispatch::pass, real)
        }
        Some(Tag::Unconnected | Tag::Stream) => {
            let reason = Cell::new(None);
            entry::call(|| connect::connect(fd, given, &reason)).unwrap_or_else(|| {
                let result = real(fd);
                if let Some(reason) = reason.get()
                    && (result == 0 || [libc::EINPROGRESS, libc::EINTR].contains(&errno::get()))
                {
                    entry::inside_own_process(|| connect::after_kernel(fd, reason));
                }
                result
            })
        }
        _ => real(fd),
    }
}

exports! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int = |real| {
        let fd = real();
        if fd >= 0 {
            entry::inside_own_process(|| connect::track(fd, domain, kind, protocol));
        }
        make_room(fd)
    };

    fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int = |real, next| {
        let result = on_socket(fd, refuse_unless_failed, |fd| next(fd, address, len));
        let foreign = result != 0 && errno::get() == libc::EADDRNOTAVAIL;
        let allow = || connect::allow_owned_address(fd, GivenAddress::new(address, len));
        if foreign && entry::inside_own_process(allow) == Some(true) { real() } else { result }
    };

    fn listen(fd: c_int, backlog: c_int) -> c_int = |real, next| {
        let result = on_socket(fd, refuse_unless_failed, |fd| next(fd, backlog));
        if result == 0 {
            entry::inside_own_process(|| listening::after_listen(fd));
        }
        result
    };

    fn connect | __connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int = |real, next| {
        thread::note_kernel_activity();
        connect_with(fd, address, len, |fd| next(fd, address, len))
    };

    fn accept(fd: c_int, peer: *mut sockaddr, len: *mut socklen_t) -> c_int =
        |real| accept_with(fd, OutParameter::new(peer, len), 0, real);

    fn accept4(fd: c_int, peer: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int =
        |real| accept_with(fd, OutParameter::new(peer, len), flags, real);

    fn shutdown(fd: c_int, how: c_int) -> c_int = |real| {
        thread::note_kernel_activity();
        if table::tag(fd) == Some(Tag::Listening) && [SHUT_RD, SHUT_RDWR].contains(&how) {
            entry::inside_own_process(|| listening::before_shutdown(fd));
        }
        on_connection(fd, None, |stream| shut_down(stream, how), real)
    };

    fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int = |real, next| {
        let name = |stream: &Connection| Ok(OutParameter::new(address, len).put_address(stream.endpoint().addresses().0, is_ipv6(fd))?);
        on_socket(fd, name, |fd| next(fd, address, len))
    };

    fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int =
        |real, next| on_socket(fd, |stream| peer_name(stream, fd, OutParameter::new(address, len)), |fd| next(fd, address, len));

    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int = |real, next| {
        let wanted = OutParameter::new(value, len);
        let answer = match (level, name, table::tag(fd)) {
            (libc::IPPROTO_TCP, libc::TCP_INFO, Some(Tag::Listening)) => entry::call(|| options::listener_info(fd, wanted)),
            (libc::IPPROTO_TCP, libc::TCP_CONGESTION, Some(_)) => entry::call(|| options::congestion(fd, wanted)),
            _ => None,
        };
        if table::tag(fd) == Some(Tag::Spliced) {
            entry::inside_own_process(|| options::before_get_spliced(fd, level, name));
        }
        let get = |stream: Stream<'_>| match stream {
            Stream::Carried(connection) => options::get(connection, fd, level, name, wanted),
            Stream::Spliced(_) if (level, name) == (libc::SOL_SOCKET, libc::SO_ERROR) => options::get_error(stream, wanted),
            Stream::Spliced(splice) => on_parked(splice, |fd| next(fd, level, name, value, len)),
        };
        let result = answer.unwrap_or_else(|| on_connection(fd, None, get, real));
        if (level, name, result) == (libc::IPPROTO_TCP, libc::TCP_INFO, 0) && table::tag(fd).is_some() {
            entry::inside_own_process(|| options::add_carried(fd, std::slice::from_raw_parts_mut(value.cast(), *len as usize)));
        }
        result
    };

    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int = |real, next| {
        let Some(tag) = table::tag(fd) else { return real() };
        let is_negative = options::is_timeout(level, name) && is_plausible(value) && len >= 8 && value.cast::<i64>().read_unaligned() < 0;
        if tag == Tag::Spliced {
            entry::inside_own_process(|| options::before_set_spliced(fd, level, name, is_negative));
        }
        let result = on_socket(fd, |_| options::check_set(level, name), |fd| next(fd, level, name, value, len));
        let name_was_read = || result == 0 || [libc::ENOENT, libc::EPERM].contains(&errno::get());
        if (level, name) == (libc::IPPROTO_TCP, libc::TCP_CONGESTION) && name_was_read() {
            let given = (0..(len as usize).min(options::NAME_LEN - 1)).map(|at| value.cast::<u8>().add(at).read());
            let set = || options::set_congestion(fd, &given.take_while(|&byte| byte != 0).collect::<Vec<_>>(), result == 0);
            if entry::inside_own_process(set) == Some(true) {
                return 0;
            }
        }
        if result == 0 {
            entry::inside_own_process(|| options::after_set(fd, level, name, is_negative));
        }
        result
    };
}
