//! Sockets that leave a process or arrive in one, through `exec` or `SCM_RIGHTS`.
//!
//! One that is leaving is *exported*: the service starts asking the kernel whether it is still open.
//! One that has arrived is *adopted*: the service is shown it, and says which connection it is.

use std::ffi::c_int;

use libc::{SOL_SOCKET, msghdr};
use rustix::io::{FdFlags, fcntl_getfd};
use tasio_client::Errno;
use tasio_interpose::hidden;

use crate::client::CLIENT;
use crate::kernel::{self, borrow};
use crate::object::Kind;
use crate::{listening, table, thread, transition};

/// Without `/proc`, inherited sockets are looked for below this number.
const SEARCHED: c_int = 1024;

/// Readies whatever `fd` stands for to be held by another process.
pub(crate) fn export(fd: c_int) {
    let Some(object) = table::get(fd) else { return };
    match &object.kind {
        // If this fails, the other process gets a socket that only gives errors.
        Kind::Stream(stream) => _ = stream.export(borrow(fd)),
        Kind::Listening { listening, .. } => listening.export(),
        // The other process may connect it, so it stays the kernel's.
        Kind::Unconnected(_) if !thread::is_vfork_child() => _ = transition::turn_into(&object, fd, None),
        Kind::Unconnected(_) | Kind::Epoll(_) => {}
    }
}

/// Readies every socket that `exec` would leave open.
pub(crate) fn export_inheritable() {
    let is_inheritable = |fd| fcntl_getfd(borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC));
    let sockets = table::numbers().filter(|&fd| table::tag(fd) != Some(table::Tag::Unconnected));
    sockets.filter(|&fd| is_inheritable(fd)).for_each(export);
}

/// Finds out what a descriptor that came from elsewhere stands for.
pub(crate) fn adopt(fd: c_int) {
    table::set(fd, None);
    if !table::fits(fd) || CLIENT.is_sandboxed() {
        return;
    }
    let Some(family) = kernel::tcp_family(fd) else { return };
    if rustix::net::sockopt::socket_acceptconn(borrow(fd)) == Ok(true) {
        listening::adopt(fd);
    } else if rustix::net::getpeername(borrow(fd)) == Err(Errno::NOTCONN)
        && let Some(Ok(connection)) = CLIENT.session().map(|session| session.adopt(borrow(fd)))
    {
        connection.set_nonblocking(kernel::is_nonblocking(fd));
        table::set(fd, Some(transition::accelerate(Kind::Stream(connection), family == libc::AF_INET6)));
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
