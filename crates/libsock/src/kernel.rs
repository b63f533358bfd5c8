//! System calls on the program's descriptors that must neither reach our own exports nor be cancelled.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use rustix::fs::{OFlags, fcntl_getfl};
use tasio_client::Errno;
use tasio_interpose::syscall;

/// A descriptor that the program has named, for the length of its call.
#[inline]
pub(crate) fn borrow<'a>(fd: c_int) -> BorrowedFd<'a> {
    // SAFETY: a number that is not open only gives `EBADF`. No negative one is ever open.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { c_int::MAX } else { fd }) }
}

pub(crate) fn close(fd: c_int) -> Result<usize, Errno> {
    // SAFETY: the program has asked for it, or the library has just opened it.
    unsafe { syscall!(SYS_close, fd) }
}

pub(crate) fn is_nonblocking(fd: c_int) -> bool {
    fcntl_getfl(borrow(fd)).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
}

/// What a socket is bound to.
pub(crate) fn name(fd: c_int) -> Option<std::net::SocketAddr> {
    rustix::net::getsockname(borrow(fd)).ok()?.try_into().ok()
}

/// Whether the socket has `O_ASYNC`, whose signals only the kernel can send.
pub(crate) fn signals_io(fd: c_int) -> bool {
    fcntl_getfl(borrow(fd)).is_ok_and(|flags| flags.contains(OFlags::ASYNC))
}

/// The address family of a descriptor that is a TCP socket.
pub(crate) fn tcp_family(fd: c_int) -> Option<c_int> {
    use rustix::net::{SocketType, ipproto, sockopt};
    let is_tcp = sockopt::socket_protocol(borrow(fd)) == Ok(Some(ipproto::TCP))
        && sockopt::socket_type(borrow(fd)) == Ok(SocketType::STREAM);
    is_tcp.then(|| sockopt::socket_domain(borrow(fd)).ok())?.map(|family| family.as_raw().into())
}

pub(crate) fn epoll_ctl(
    epoll: c_int,
    operation: c_int,
    fd: c_int,
    events: u32,
    data: u64,
) -> Result<usize, Errno> {
    let event = libc::epoll_event { events, u64: data };
    // SAFETY: the kernel only reads the event.
    unsafe { syscall!(SYS_epoll_ctl, epoll, operation, fd, &raw const event) }
}

/// Whether a descriptor is ready for any of `events`, or has failed.
pub(crate) fn is_ready(fd: c_int, events: i16) -> bool {
    let (mut entry, instant) = (libc::pollfd { fd, events, revents: 0 }, [0i64; 2]);
    // SAFETY: the pointers are to one entry and to a `timespec`.
    unsafe { syscall!(SYS_ppoll, &raw mut entry, 1, &raw const instant, 0, 8) == Ok(1) }
}

/// The open descriptors that may be sockets.
pub(crate) fn open_sockets() -> Vec<c_int> {
    /// Asking about up to this many numbers is quicker than listing them.
    const FEW: c_int = 64;
    /// Without `/proc`, sockets are looked for below this number.
    const SEARCHED: c_int = 1024;
    // Since Linux 6.2 the directory's size is the number of open descriptors.
    let mut unseen = rustix::fs::stat("/proc/self/fd").map_or(0, |directory| directory.st_size);
    let mut found = Vec::new();
    for fd in 0..if unseen == 0 { 0 } else { FEW } {
        match rustix::net::sockopt::socket_type(borrow(fd)) {
            Err(Errno::BADF) => continue,
            kind => found.extend(kind.is_ok().then_some(fd)),
        }
        unseen -= 1;
        if unseen == 0 {
            return found;
        }
    }
    listed_sockets().unwrap_or_else(|| (0..SEARCHED).collect())
}

fn listed_sockets() -> Option<Vec<c_int>> {
    use rustix::fs::{Mode, RawDir, open, readlinkat_raw};
    let directory = open("/proc/self/fd", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut space = Vec::with_capacity(4096);
    let mut found = Vec::new();
    let mut entries = RawDir::new(&directory, space.spare_capacity_mut());
    while let Some(Ok(entry)) = entries.next() {
        let mut link = [0; 32];
        let Some(fd) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) else { continue };
        if readlinkat_raw(&directory, entry.file_name(), &mut link).is_ok() && link.starts_with(b"socket:") {
            found.push(fd);
        }
    }
    Some(found)
}
