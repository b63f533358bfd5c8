//! Sockets that leave a process or arrive in one, through `exec` or `SCM_RIGHTS`.
//!
//! One that is leaving *is exported*: the service starts asking the kernel whether it is still open.
//! One that has arrived is *adopted*: the service is shown it, and says which connection it is.

use std::ffi::c_int;

use libc::{SO_ACCEPTCONN, SO_DOMAIN, SO_PROTOCOL, SO_TYPE, SOL_SOCKET, msghdr};
use rustix::io::{FdFlags, fcntl_getfd};
use tasio_client::Errno;
use tasio_interpose::hidden;

use crate::kernel::{self, borrow};
use crate::object::{Kind, Object, Stream};
use crate::{listening, service, stdio, table, thread};

/// Without `/proc`, inherited sockets are looked for below this number.
const SEARCHED: c_int = 1024;

/// Readies whatever `fd` stands for to be held by another process.
pub(crate) fn export(fd: c_int) {
    let Some(object) = table::get(fd) else { return };
    match &object.kind {
        // If this fails, the other process gets a socket that only gives errors.
        Kind::Stream(stream) => _ = stream.connection.export(borrow(fd)),
        Kind::Listening(listening) => listening.export(),
        // The other process may connect it, so it stays the kernel's.
        Kind::Fresh(_) if !thread::is_vfork_child() => _ = object.turn_into(fd, None),
        Kind::Fresh(_) | Kind::Epoll(_) => {}
    }
}

/// Readies every socket that `exec` would leave open.
pub(crate) fn export_inheritable() {
    let inheritable =
        |&fd: &c_int| fcntl_getfd(borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC));
    table::numbers()
        .filter(|&fd| table::tag(fd) != Some(table::Tag::Fresh))
        .filter(inheritable)
        .for_each(export);
}

/// Whether a descriptor is a TCP socket, and if so whether it is an IPv6 one.
pub(crate) fn tcp_family(fd: c_int) -> Option<bool> {
    let option = |name| kernel::int_option(fd, SOL_SOCKET, name);
    let is_tcp = option(SO_PROTOCOL)? == libc::IPPROTO_TCP && option(SO_TYPE)? == libc::SOCK_STREAM;
    is_tcp.then(|| option(SO_DOMAIN) == Some(libc::AF_INET6))
}

/// Finds out what a descriptor that came from elsewhere stands for.
pub(crate) fn adopt(fd: c_int) {
    table::set(fd, None);
    let Some(ipv6) = (table::fits(fd) && !service::is_confined()).then(|| tcp_family(fd)).flatten() else {
        return;
    };
    if kernel::int_option(fd, SOL_SOCKET, SO_ACCEPTCONN) == Some(1) {
        listening::adopt(fd);
    } else if rustix::net::getpeername(borrow(fd)) == Err(Errno::NOTCONN)
        && let Some(Ok(connection)) = service::session().map(|session| session.adopt(borrow(fd)))
    {
        let stream = Stream::new(connection, ipv6);
        stream.set_nonblocking(kernel::is_nonblocking(fd));
        stdio::reroute();
        table::set(fd, Some(Object::new(Kind::Stream(stream))));
    }
}

/// Adopts the sockets that were open when the program started.
pub(crate) fn adopt_inherited() {
    let sockets = kernel::descriptors_of_kind(b"socket:").unwrap_or_else(|| (0..SEARCHED).collect());
    sockets.into_iter().filter(|&fd| !hidden::is_hidden(fd) && table::tag(fd).is_none()).for_each(adopt);
}

/// Visits the descriptors in a message's `SCM_RIGHTS`.
///
/// # Safety
/// The message's control buffer is as long as it says.
pub(crate) unsafe fn for_each_right(message: &msghdr, mut visit: impl FnMut(c_int)) {
    const HEADER: usize = size_of::<libc::cmsghdr>();
    if message.msg_control.is_null() {
        return;
    }
    // SAFETY: the caller vouches for the length.
    let mut rest =
        unsafe { std::slice::from_raw_parts(message.msg_control.cast::<u8>(), message.msg_controllen) };
    while rest.len() >= HEADER {
        // SAFETY: there is room for a header, which is plain integers.
        let header = unsafe { rest.as_ptr().cast::<libc::cmsghdr>().read_unaligned() };
        let Some(data) = rest.get(HEADER..header.cmsg_len) else { return };
        if (header.cmsg_level, header.cmsg_type) == (SOL_SOCKET, libc::SCM_RIGHTS) {
            data.as_chunks().0.iter().for_each(|&fd| visit(c_int::from_ne_bytes(fd)));
        }
        rest = rest.get(header.cmsg_len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
    }
}
