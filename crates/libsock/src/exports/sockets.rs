//! Opening, naming, configuring and shutting down sockets.

use std::ffi::{c_int, c_void};

use libc::{SHUT_RD, SHUT_RDWR, SHUT_WR, sockaddr, socklen_t};
use tasio_client::{Connection, Errno};
use tasio_interpose::errno;
use tasio_queues::State;

use super::opening::forget_stale;
use crate::address::{GivenAddress, OutParameter};
use crate::io::on_stream;
use crate::object::Kind;
use crate::outcome::{Outcome, Stop};
use crate::table::{self, Tag};
use crate::{accept, connect, entry, listening, options, thread};

fn accept_with(fd: c_int, peer: OutParameter, flags: c_int, real: impl FnOnce() -> c_int) -> c_int {
    let ours = table::tag(fd) == Some(Tag::Listening);
    ours.then(|| entry::call(|| accept::accept(fd, peer, flags))).flatten().unwrap_or_else(|| {
        let accepted = real();
        if ours {
            entry::inside_own_process(|| accept::after_kernel(fd, accepted));
        }
        forget_stale(accepted)
    })
}

fn shut_down(fd: c_int, how: c_int) -> Outcome<usize> {
    let object = table::get(fd).ok_or(Stop::Pass)?;
    match (&object.kind, how) {
        (Kind::Stream(stream), SHUT_RD | SHUT_WR | SHUT_RDWR) => {
            stream.shut_down(how != SHUT_WR, how != SHUT_RD)?
        }
        (Kind::Listening { listening, .. }, SHUT_RD | SHUT_RDWR) => {
            listening.shut_down();
            return Err(Stop::Pass);
        }
        _ => return Err(Stop::Pass),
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
fn refuse_if_connected(fd: c_int) -> Option<c_int> {
    let failed = |stream: &Connection| stream.endpoint().state().contains(State::REFUSED);
    on_stream(fd, |stream| Err(if failed(stream) { Stop::Pass } else { Errno::INVAL.into() }))
}

exports! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int = |real| {
        let fd = real();
        if fd >= 0 {
            entry::inside_own_process(|| connect::track(fd, domain, kind, protocol));
        }
        fd
    };

    fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int = |real| refuse_if_connected(fd).unwrap_or_else(|| {
        let result = real();
        let foreign = result != 0 && errno::get() == libc::EADDRNOTAVAIL;
        let allow = || connect::allow_owned_address(fd, GivenAddress::new(address, len));
        if foreign && entry::inside_own_process(allow) == Some(true) { real() } else { result }
    });

    fn listen(fd: c_int, backlog: c_int) -> c_int = |real| refuse_if_connected(fd).unwrap_or_else(|| {
        let result = real();
        if result == 0 {
            entry::inside_own_process(|| listening::after_listen(fd));
        }
        result
    });

    fn connect | __connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int = |real| {
        thread::note_kernel_activity();
        table::tag(fd).and_then(|_| entry::call(|| connect::connect(fd, GivenAddress::new(address, len)))).unwrap_or_else(real)
    };

    fn accept(fd: c_int, peer: *mut sockaddr, len: *mut socklen_t) -> c_int = |real| accept_with(fd, OutParameter::new(peer, len), 0, real);

    fn accept4(fd: c_int, peer: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int = |real|
        accept_with(fd, OutParameter::new(peer, len), flags, real);

    fn shutdown(fd: c_int, how: c_int) -> c_int = |real| {
        thread::note_kernel_activity();
        table::tag(fd).and_then(|_| entry::call(|| shut_down(fd, how))).unwrap_or_else(real)
    };

    fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int = |real| {
        let name = |stream: &Connection| Ok(OutParameter::new(address, len).put_address(stream.endpoint().addresses().0, is_ipv6(fd))?);
        on_stream(fd, name).unwrap_or_else(real)
    };

    fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int = |real|
        on_stream(fd, |stream| peer_name(stream, fd, OutParameter::new(address, len))).unwrap_or_else(real);

    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int = |real| {
        let wanted = OutParameter::new(value, len);
        if (level, name, table::tag(fd)) == (libc::IPPROTO_TCP, libc::TCP_INFO, Some(Tag::Listening)) {
            return entry::call(|| options::listener_info(fd, wanted)).unwrap_or_else(real);
        }
        if (level, name) == (libc::IPPROTO_TCP, libc::TCP_CONGESTION) && table::tag(fd).is_some() {
            return entry::call(|| options::congestion(fd, wanted)).unwrap_or_else(real);
        }
        on_stream(fd, |stream| options::get(stream, fd, level, name, wanted)).unwrap_or_else(real)
    };

    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int = |real|
        on_stream(fd, |_| options::check_set(level, name)).unwrap_or_else(|| {
            let result = real();
            let name_was_read = || result == 0 || [libc::ENOENT, libc::EPERM].contains(&errno::get());
            if (level, name) == (libc::IPPROTO_TCP, libc::TCP_CONGESTION) && table::tag(fd).is_some() && name_was_read() {
                let given = (0..(len as usize).min(options::NAME_LEN - 1)).map(|at| value.cast::<u8>().add(at).read());
                let set = || options::set_congestion(fd, &given.take_while(|&byte| byte != 0).collect::<Vec<_>>(), result == 0);
                if entry::inside_own_process(set) == Some(true) {
                    return 0;
                }
            }
            if result == 0 && table::tag(fd).is_some() {
                entry::inside_own_process(|| options::after_set(fd, level, name));
            }
            result
        });
}
