//! `accept`, from the service's listener and the kernel's in turn.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{POLLIN, SOCK_CLOEXEC, SOCK_NONBLOCK, pollfd};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::time::{ClockId, clock_gettime};
use tasio_client::{Declined, Errno, Listener};
use tasio_queues::{AcceptQueue, SocketOption};

use crate::address::Wanted;
use crate::door::{Outcome, Stop};
use crate::listening::Listening;
use crate::object::{Kind, Object, Stream};
use crate::wait::Wait;
use crate::{cancel, kernel, poll, report, table, thread};

/// Every so many accepts the kernel's queue goes first, so that a busy accept queue cannot starve it.
const KERNEL_FIRST_EVERY: u32 = 8;

/// If the result is [`Stop::Pass`], libc makes the call, and [`after_kernel`] follows.
pub(crate) fn accept(fd: c_int, peer: Wanted, flags: c_int) -> Outcome<usize> {
    let object = table::get(fd).ok_or(Stop::Pass)?;
    let Kind::Listening(listening) = &object.kind else { return Err(Stop::Pass) };
    if flags & !(SOCK_NONBLOCK | SOCK_CLOEXEC) != 0 {
        return Err(Errno::INVAL.into());
    }
    cancel::check()?;
    // A program that tries once and then waits in a way of its own is not attending.
    let mut listener =
        if object.is_in_an_epoll() { listening.attend(fd) } else { listening.current(fd).ok() };
    if crate::service::barred().is_some() && !listener.as_deref().is_some_and(Listener::has_connection) {
        return Err(Stop::Pass);
    }
    let mut kernel_first =
        listening.accepts.fetch_add(1, Relaxed) % KERNEL_FIRST_EVERY == KERNEL_FIRST_EVERY - 1;
    let mut wait = None;
    loop {
        let from_accept_queue = || {
            listener
                .as_deref()
                .map_or(Ok(None), |listener| from_accept_queue(listener, listening, peer, flags))
        };
        let from_kernel = || from_kernel(fd, listening, listener.as_deref(), peer, flags);
        let order: [&dyn Fn() -> Outcome<Option<usize>>; 2] = if std::mem::take(&mut kernel_first) {
            [&from_kernel, &from_accept_queue]
        } else {
            [&from_accept_queue, &from_kernel]
        };
        let accepted = order.into_iter().find_map(|source| source().transpose()).transpose();
        if let Some(accepted) = accepted? {
            return Ok(accepted);
        }
        if wait.is_none() && kernel::is_nonblocking(fd) {
            return Err(Errno::AGAIN.into());
        }
        let wait = wait
            .get_or_insert_with(|| Wait::on_socket(listening.options.enabled(SocketOption::ReceiveTimeout)));
        wait.check()?;
        if poll::block(&mut [pollfd { fd, events: POLLIN, revents: 0 }], wait)? == 0 {
            return Err(Errno::AGAIN.into());
        }
        // The number may have been closed and reused meanwhile.
        if table::get(fd).is_none_or(|now| !Arc::ptr_eq(&now, &object)) {
            return Err(Errno::BADF.into());
        }
        listener = listening.current(fd).ok();
    }
}

fn from_accept_queue(
    listener: &Listener,
    listening: &Listening,
    peer: Wanted,
    flags: c_int,
) -> Outcome<Option<usize>> {
    if !listener.has_connection() {
        return Ok(None);
    }
    // The descriptor comes first, so that running out of them leaves the connection waiting.
    let family = if listening.ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket =
        socket_with(family, SocketType::STREAM, SocketFlags::from_bits_retain(flags.cast_unsigned()), None)?;
    let connection = match listener.accept() {
        Err(Declined::NoService) => None,
        accepted => accepted.map_err(|_| Errno::NOMEM)?,
    };
    let Some(connection) = connection else { return Ok(None) };
    if !table::fits(socket.as_raw_fd()) {
        return Err(Errno::MFILE.into());
    }
    if !peer.is_null() {
        peer.put_address(connection.endpoint().addresses().1, listening.ipv6)?;
    }
    let (stream, fd) = (Stream::new(connection, listening.ipv6), socket.into_raw_fd());
    stream.set_nonblocking(flags & SOCK_NONBLOCK != 0);
    table::set(fd, Some(Object::new(Kind::Stream(stream))));
    report::count_accelerated();
    Ok(fd.try_into().ok())
}

/// A call that might block is left to libc, where a handler can run, and jump away, with nothing held.
fn from_kernel(
    fd: c_int,
    listening: &Listening,
    listener: Option<&Listener>,
    peer: Wanted,
    flags: c_int,
) -> Outcome<Option<usize>> {
    if !kernel::is_ready(fd, POLLIN) {
        return Ok(None);
    }
    if !kernel::is_nonblocking(fd) {
        let Some(accept_queue) = listener.map(Listener::accept_queue) else { return Err(Stop::Pass) };
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let now = (now.tv_sec * 1000 + now.tv_nsec / 1_000_000).cast_unsigned();
        // A handler may have jumped out of the last one.
        end_own_turn(accept_queue);
        if !accept_queue.try_lock_kernel_accept(now) {
            return Ok(None);
        }
        if !kernel::is_ready(fd, POLLIN) {
            accept_queue.unlock_kernel_accept(now);
            return Ok(None);
        }
        thread::with(|thread| thread.kernel_turn.set(now));
        return Err(Stop::Pass);
    }
    let (address, len) = peer.pointers();
    // SAFETY: the pointers are the program's own, for this purpose.
    let accepted = match unsafe { kernel::syscall!(SYS_accept4, fd, address, len, flags) } {
        Err(Errno::AGAIN) => return Ok(None),
        accepted => accepted?,
    };
    table::set(accepted.try_into().unwrap_or(-1), None);
    listening.excuse(fd).count();
    Ok(Some(accepted))
}

/// Follows an `accept` that libc has made.
pub(crate) fn after_kernel(fd: c_int, accepted: c_int) {
    let object = table::get(fd);
    let Some(Kind::Listening(listening)) = object.as_deref().map(|object| &object.kind) else { return };
    if let Some(listener) = listening.known() {
        end_own_turn(listener.accept_queue());
    }
    if accepted >= 0 {
        listening.excuse(fd).count();
    }
}

fn end_own_turn(accept_queue: &AcceptQueue) {
    accept_queue.unlock_kernel_accept(thread::with(|thread| thread.kernel_turn.take()));
}
