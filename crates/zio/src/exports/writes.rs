//! The write and send families. A call with one buffer becomes its vectored relative.

use std::ffi::{c_int, c_void};
use std::ptr;

use libc::{iovec, msghdr, off_t, sockaddr, socklen_t};
use tasio_interpose::errno::fail;
use tasio_interpose::{exports, next};

use super::arguments::{Form, PLAIN_FILE_FLAGS, count_of, is_plausible, vectors};
use crate::guard::Guard;
use crate::output;
use crate::persist::{self, Position, Target};
use crate::spans::hints;

/// With other flags, such as `MSG_ZEROCOPY`, the kernel may go on reading after the call returns.
const PLAIN_FLAGS: c_int = libc::MSG_DONTWAIT
    | libc::MSG_NOSIGNAL
    | libc::MSG_MORE
    | libc::MSG_EOR
    | libc::MSG_CONFIRM
    | libc::MSG_DONTROUTE;

/// Makes `gathered` with substitutes for `buffers()` if any is elided, and otherwise `unchanged`.
///
/// The guard is held throughout, so that copies made by a library that is loaded after zIO are left alone.
#[inline]
fn transmit<'a>(
    fd: c_int,
    form: Form,
    plain: bool,
    buffers: impl Fn() -> &'a [iovec],
    gathered: impl FnOnce(&[iovec]) -> isize,
    unchanged: impl FnOnce() -> isize,
) -> isize {
    if form.goes_to_hooks(fd, false, &buffers) {
        return unchanged();
    }
    let guard = Guard::enter();
    let possible = plain && guard.is_some() && hints::any_elided();
    possible
        .then(|| output::try_gather(form.unknown(fd), buffers(), gathered))
        .flatten()
        .unwrap_or_else(unchanged)
}

/// Makes `plain`, unless the write is an append that goes to the log instead.
#[inline]
fn store<'a>(fd: c_int, at: Position, buffers: impl Fn() -> &'a [iovec], plain: impl Fn() -> isize) -> isize {
    if persist::is_on() { persist::write(fd, at, buffers, plain).unwrap_or_else(fail) } else { plain() }
}

/// Where `pwritev2` writes.
fn position_of(offset: off_t, flags: c_int) -> Position {
    match (offset, flags) {
        (-1, 0) => Position::Current,
        (_, 0) => Position::At(offset),
        _ => Position::Special,
    }
}

/// Exports of `name(fd, buffer, len, ...)` that gather with `relative(fd, buffers, count, ...)`.
macro_rules! single {
    ($($name:ident, $relative:ident($($argument:ident: $type:ty),*) at $position:expr;)*) => {$(exports! {
        fn $name(fd: c_int, buffer: *const c_void, len: usize, $($argument: $type),*) -> isize = |real| {
            let own = [iovec { iov_base: buffer.cast_mut(), iov_len: len }];
            let gathered = |other: &[iovec]| {
                next!($relative: fn(c_int, *const iovec, c_int, $($type),*) -> isize)(fd, other.as_ptr(), count_of(other), $($argument),*)
            };
            store(fd, $position, || &own, || transmit(fd, Form::One, true, || &own, gathered, real))
        };
    })*};
}

single! {
    write, writev() at Position::Current;
    pwrite, pwritev(offset: off_t) at Position::At(offset);
    pwrite64, pwritev64(offset: off_t) at Position::At(offset);
}

/// Exports of `name(fd, buffers, count, ...)`.
macro_rules! vectored {
    ($($name:ident($($argument:ident: $type:ty),*) at $position:expr, if $plain:expr;)*) => {$(exports! {
        fn $name(fd: c_int, buffers: *const iovec, count: c_int, $($argument: $type),*) -> isize = |real, next| {
            let gathered = |other: &[iovec]| next(fd, other.as_ptr(), count_of(other), $($argument),*);
            let own = || vectors(buffers, count);
            store(fd, $position, own, || transmit(fd, Form::List, $plain, own, gathered, real))
        };
    })*};
}

vectored! {
    writev() at Position::Current, if true;
    pwritev(offset: off_t) at Position::At(offset), if true;
    pwritev64(offset: off_t) at Position::At(offset), if true;
    pwritev2(offset: off_t, flags: c_int) at position_of(offset, flags), if flags & !PLAIN_FILE_FLAGS == 0;
    pwritev64v2(offset: off_t, flags: c_int) at position_of(offset, flags), if flags & !PLAIN_FILE_FLAGS == 0;
}

/// Sends `buffers` with the address and control data of `header`.
unsafe fn send_instead(fd: c_int, header: msghdr, buffers: &[iovec], flags: c_int) -> isize {
    let header = msghdr { msg_iov: buffers.as_ptr().cast_mut(), msg_iovlen: buffers.len(), ..header };
    // SAFETY: the caller answers for the header and the buffers.
    unsafe { next!(sendmsg: fn(c_int, *const msghdr, c_int) -> isize)(fd, &raw const header, flags) }
}

fn addressed_to(to: *const sockaddr, len: socklen_t) -> msghdr {
    // SAFETY: zeros are an empty header.
    msghdr { msg_name: to.cast_mut().cast(), msg_namelen: len, ..unsafe { std::mem::zeroed() } }
}

exports! {
    fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize = |real| {
        let own = [iovec { iov_base: buffer.cast_mut(), iov_len: len }];
        let gathered = |other: &[iovec]| send_instead(fd, addressed_to(ptr::null(), 0), other, flags);
        transmit(fd, Form::OneOnSocket, flags & !PLAIN_FLAGS == 0, || &own, gathered, real)
    };

    fn sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> isize = |real| {
        let own = [iovec { iov_base: buffer.cast_mut(), iov_len: len }];
        // `sendmsg` forgives lengths that `sendto` refuses.
        let same_meaning = to.is_null() || (1..=size_of::<libc::sockaddr_storage>()).contains(&(to_len as usize));
        let gathered = |other: &[iovec]| send_instead(fd, addressed_to(to, to_len), other, flags);
        transmit(fd, Form::OneOnSocket, same_meaning && flags & !PLAIN_FLAGS == 0, || &own, gathered, real)
    };

    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize = |real| {
        if !is_plausible(message) {
            return real();
        }
        // It may be passing a logged file to another process.
        if persist::any_logged() && (*message).msg_controllen != 0 {
            persist::try_release(Target::Everything);
        }
        let buffers = || vectors((*message).msg_iov, (*message).msg_iovlen);
        let gathered = |other: &[iovec]| send_instead(fd, *message, other, flags);
        transmit(fd, Form::ListOnSocket, flags & !PLAIN_FLAGS == 0, buffers, gathered, real)
    };
}
