//! The calls that could close a hidden descriptor, zIO's or another library's.

use std::ffi::{c_int, c_uint};

use rustix::io::Errno;
use tasio_interpose::errno::fail;
use tasio_interpose::{exports, hidden, next};

use super::files;
use crate::engine;

pub(super) fn close_with(fd: c_int, close: impl FnOnce() -> c_int) -> c_int {
    if hidden::is_hidden(fd) { fail(Errno::BADF) } else { close() }
}

pub(super) fn duplicate_with(old: c_int, new: c_int, duplicate: impl FnOnce() -> c_int) -> c_int {
    if hidden::is_hidden(old) {
        return fail(Errno::BADF);
    }
    if hidden::is_hidden(new)
        && let Err(error) = engine::exclusively(|| hidden::move_aside(new))
    {
        return fail(error);
    }
    duplicate()
}

exports! {
    fn close(fd: c_int) -> c_int = |real| files::like(libc::SYS_close, [fd, 0], || close_with(fd, real));

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int = |_, next| {
        let close = |first, last| next(first, last, flags);
        files::like(libc::SYS_close_range, [0, 0], || hidden::close_visible(first, last, close))
    };

    fn closefrom(first: c_int) -> () = |_, next| {
        files::like(libc::SYS_close_range, [0, 0], || 0);
        for (first, last) in hidden::visible_ranges(first.max(0).cast_unsigned(), c_uint::MAX) {
            if last == c_uint::MAX {
                next(first.cast_signed());
            } else if next!(close_range: fn(c_uint, c_uint, c_int) -> c_int)(first, last, 0) != 0 {
                (first..=last).for_each(|fd| _ = next!(close: fn(c_int) -> c_int)(fd.cast_signed()));
            }
        }
    };

    fn dup2(old: c_int, new: c_int) -> c_int = |real|
        files::like(libc::SYS_dup3, [old, new], || duplicate_with(old, new, real));

    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int = |real|
        files::like(libc::SYS_dup3, [old, new], || duplicate_with(old, new, real));
}
