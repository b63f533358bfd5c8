//! The read and receive families.

use std::ffi::{c_int, c_void};

use libc::{iovec, msghdr, off_t, sockaddr, socklen_t};
use tasio_interpose::{errno, exports};

use super::arguments::{Form, PLAIN_FILE_FLAGS, count_of, is_plausible, vectors};
use super::copies::__chk_fail;
use crate::guard::Guard;
use crate::input;
use crate::persist::{self, Target};
use crate::spans::hints;

/// With other flags, such as `MSG_TRUNC`, the result need not be the number of bytes stored.
const PLAIN_FLAGS: c_int =
    libc::MSG_DONTWAIT | libc::MSG_WAITALL | libc::MSG_PEEK | libc::MSG_NOSIGNAL | libc::MSG_CMSG_CLOEXEC;

/// Makes a call that fills `buffers()`. It is given substitutes for them, or `None` to use the
/// program's own arguments, which are not looked at unless they may be elided or the call succeeds.
///
/// The guard is held throughout, so that copies made by a library that is loaded after zIO are left alone.
#[inline]
unsafe fn receive<'a>(
    fd: c_int,
    form: Form,
    plain: bool,
    buffers: impl Fn() -> &'a [iovec],
    call: impl Fn(Option<&[iovec]>) -> isize,
) -> isize {
    if persist::any_logged()
        && let Err(error) = persist::before_read(Target::Descriptor(fd))
    {
        return errno::fail(error);
    }
    let guard = if form.goes_to_hooks(fd, true, &buffers) { None } else { Guard::enter() };
    let Some(_guard) = guard else { return call(None) };
    // SAFETY: the program passed these buffers to a call that fills them.
    let alias = || unsafe { input::try_alias(form.unknown(fd), buffers(), |vectors| call(Some(vectors))) };
    let result = (plain && hints::any_elided()).then(alias).flatten().unwrap_or_else(|| call(None));
    if let Ok(len @ 1..) = usize::try_from(result) {
        input::mark(buffers(), len);
    }
    result
}

/// Exports of `name(fd, buffer, len, ...)`, each with its `_FORTIFY_SOURCE` form, which takes the buffer's room after
/// any offset.
macro_rules! single {
    ($($name:ident, $checked:ident($($offset:ident: $width:ty)?; $($argument:ident: $type:ty),*) as $form:ident if $plain:expr;)*) => {$(
        exports! {
            fn $name(fd: c_int, buffer: *mut c_void, len: usize, $($offset: $width,)? $($argument: $type),*) -> isize = |_, next| {
                let own = [iovec { iov_base: buffer, iov_len: len }];
                receive(fd, Form::$form, $plain, || &own, |other| {
                    let one = other.unwrap_or(&own)[0];
                    next(fd, one.iov_base, one.iov_len, $($offset,)? $($argument),*)
                })
            };
        }

        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $checked(fd: c_int, buffer: *mut c_void, len: usize, $($offset: $width,)? room: usize, $($argument: $type),*) -> isize {
            // SAFETY: the program's arguments.
            unsafe { if len > room { __chk_fail() } else { $name(fd, buffer, len, $($offset,)? $($argument),*) } }
        }
    )*};
}

single! {
    read, __read_chk(;) as One if true;
    pread, __pread_chk(offset: off_t;) as One if true;
    pread64, __pread64_chk(offset: off_t;) as One if true;
    recv, __recv_chk(; flags: c_int) as OneOnSocket if flags & !PLAIN_FLAGS == 0;
    recvfrom, __recvfrom_chk(; flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) as OneOnSocket if flags & !PLAIN_FLAGS == 0;
}

/// Exports of `name(fd, buffers, count, ...)`.
macro_rules! vectored {
    ($($name:ident($($argument:ident: $type:ty),*) if $plain:expr;)*) => {$(exports! {
        fn $name(fd: c_int, buffers: *const iovec, count: c_int, $($argument: $type),*) -> isize = |_, next|
            receive(fd, Form::List, $plain, || vectors(buffers, count), |other| match other {
                Some(other) => next(fd, other.as_ptr(), count_of(other), $($argument),*),
                None => next(fd, buffers, count, $($argument),*),
            });
    })*};
}

vectored! {
    readv() if true;
    preadv(offset: off_t) if true;
    preadv64(offset: off_t) if true;
    preadv2(offset: off_t, flags: c_int) if flags & !PLAIN_FILE_FLAGS == 0;
    preadv64v2(offset: off_t, flags: c_int) if flags & !PLAIN_FILE_FLAGS == 0;
}

exports! {
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize = |real, next| {
        if !is_plausible(message) {
            return real();
        }
        let call = |other: Option<&[iovec]>| {
            let Some(other) = other else { return next(fd, message, flags) };
            let mut header = msghdr { msg_iov: other.as_ptr().cast_mut(), ..*message };
            let result = next(fd, &raw mut header, flags);
            *message = msghdr { msg_iov: (*message).msg_iov, ..header };
            result
        };
        let buffers = || vectors((*message).msg_iov, (*message).msg_iovlen);
        receive(fd, Form::ListOnSocket, flags & !PLAIN_FLAGS == 0, buffers, call)
    };
}
