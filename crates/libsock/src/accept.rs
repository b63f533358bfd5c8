//! `accept`, from the service's listener and the kernel's in turn.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::Arc;

use libc::{POLLIN, SOCK_CLOEXEC, SOCK_NONBLOCK, pollfd};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use tasio_client::{Errno, Listener, Listening, coarse_now};
use tasio_queues::{AcceptQueue, SocketOption};

use crate::address::OutParameter;
use crate::client::CLIENT;
use crate::kernel::{self, borrow};
use crate::object::{Kind, Object};
use crate::outcome::{Outcome, Stop};
use crate::wait::Wait;
use crate::{cancel, poll, table, takeover, thread};

/// If the result is [`Stop::Pass`], libc makes the call, and [`after_kernel`] follows.
pub(crate) fn accept(fd: c_int, peer: OutParameter, flags: c_int) -> Outcome<usize> {
    let object = table::get(fd).ok_or(Stop::Pass)?;
    let listening = object.listening().ok_or(Stop::Pass)?;
    if flags & !(SOCK_NONBLOCK | SOCK_CLOEXEC) != 0 {
        return Err(Errno::INVAL.into());
    }
    cancel::check()?;
    // A program that tries once and then waits in a way of its own is not accepting through the library.
    let mut listener = if object.is_in_an_epoll() {
        listening.start_accepting(&CLIENT, borrow(fd))
    } else {
        listening.current(&CLIENT, borrow(fd)).ok()
    };
    if listening.is_kernel_only()
        || CLIENT.disabled().is_some() && !listener.as_deref().is_some_and(Listener::has_connection)
    {
        return Err(Stop::Pass);
    }
    let mut wait = None;
    loop {
        let accepted = listening.accept_from_either(
            || from_service(listener.as_deref(), object.ipv6, peer, flags),
            || from_kernel(fd, listening, listener.as_deref(), peer, flags),
        )?;
        if let Some(accepted) = accepted {
            return Ok(accepted);
        }
        if wait.is_none() && kernel::is_nonblocking(fd) {
            return Err(Errno::AGAIN.into());
        }
        let wait = wait.get_or_insert_with(|| {
            Wait::on_socket(listening.settings.options.enabled(SocketOption::ReceiveTimeout))
        });
        wait.check()?;
        if poll::block(&mut [pollfd { fd, events: POLLIN, revents: 0 }], wait)? == 0 {
            return Err(Errno::AGAIN.into());
        }
        // The number may have been closed and reused meanwhile.
        if table::get(fd).is_none_or(|now| !Arc::ptr_eq(&now, &object)) {
            return Err(Errno::BADF.into());
        }
        listener = listening.current(&CLIENT, borrow(fd)).ok();
    }
}

fn from_service(
    listener: Option<&Listener>,
    ipv6: bool,
    peer: OutParameter,
    flags: c_int,
) -> Outcome<Option<usize>> {
    let Some(listener) = listener.filter(|listener| listener.has_connection()) else { return Ok(None) };
    // The descriptor comes first, so that running out of them leaves the connection waiting.
    let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket =
        socket_with(family, SocketType::STREAM, SocketFlags::from_bits_retain(flags.cast_unsigned()), None)?;
    let Some(connection) = CLIENT.accept(listener)? else { return Ok(None) };
    if !table::fits(socket.as_raw_fd()) {
        return Err(Errno::MFILE.into());
    }
    if !peer.is_null() {
        peer.put_address(connection.endpoint().addresses().1, ipv6)?;
    }
    connection.set_nonblocking(flags & SOCK_NONBLOCK != 0);
    let fd = socket.into_raw_fd();
    table::set(fd, Some(Object::new(Kind::Stream(connection), ipv6)));
    Ok(fd.try_into().ok())
}

/// A call that might block is left to libc, where a handler can run, and jump away, with nothing held.
fn from_kernel(
    fd: c_int,
    listening: &Listening,
    listener: Option<&Listener>,
    peer: OutParameter,
    flags: c_int,
) -> Outcome<Option<usize>> {
    if !kernel::is_ready(fd, POLLIN) {
        return Ok(None);
    }
    if !kernel::is_nonblocking(fd) {
        let Some(accept_queue) = listener.map(Listener::accept_queue) else { return Err(Stop::Pass) };
        let now = coarse_now();
        // A handler may have jumped out of this thread's last `accept`.
        end_own_lease(accept_queue);
        if !accept_queue.try_lock_kernel_accept(now) {
            return Ok(None);
        }
        if !kernel::is_ready(fd, POLLIN) {
            accept_queue.unlock_kernel_accept(now);
            return Ok(None);
        }
        thread::with(|thread| thread.kernel_accept_lease.set(now));
        return Err(Stop::Pass);
    }
    let (address, len) = peer.pointers();
    // SAFETY: the pointers are the program's own, for this purpose.
    let accepted = match unsafe { tasio_interpose::syscall!(SYS_accept4, fd, address, len, flags) } {
        Err(Errno::AGAIN) => return Ok(None),
        accepted => accepted?,
    };
    takeover::track(accepted.try_into().unwrap_or(-1), listening.follow_accepted(&CLIENT, borrow(fd)));
    Ok(Some(accepted))
}

/// Follows an `accept` that libc has made.
pub(crate) fn after_kernel(fd: c_int, accepted: c_int) {
    let object = table::get(fd);
    let Some(listening) = object.as_deref().and_then(Object::listening) else { return };
    if let Some(listener) = listening.known() {
        end_own_lease(listener.accept_queue());
    }
    if accepted >= 0 {
        takeover::track(accepted, listening.follow_accepted(&CLIENT, borrow(fd)));
    }
}

fn end_own_lease(accept_queue: &AcceptQueue) {
    accept_queue.unlock_kernel_accept(thread::with(|thread| thread.kernel_accept_lease.take()));
}
