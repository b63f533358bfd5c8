//! The calls that could close a hidden descriptor, zIO's or another library's.

use std::ffi::{c_int, c_uint};

use rustix::io::Errno;
use tasio_interpose::{hidden, next};

use super::arguments::fail;
use super::files;
use crate::engine;

pub(super) fn close_with(fd: c_int, close: impl FnOnce() -> c_int) -> c_int {
    if hidden::is_hidden(fd) { fail(Errno::BADF) } else { close() }
}

pub(super) fn close_range_with(
    first: c_uint,
    last: c_uint,
    close: impl Fn(c_uint, c_uint) -> c_int,
) -> c_int {
    let mut results = hidden::visible_ranges(first, last).map(|(first, last)| close(first, last));
    results.find(|&result| result != 0).unwrap_or(0)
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

#[unsafe(no_mangle)]
extern "C-unwind" fn close(fd: c_int) -> c_int {
    // SAFETY: the program's argument.
    let close = || unsafe { next!(close: fn(c_int) -> c_int)(fd) };
    files::like(libc::SYS_close, [fd, 0], || close_with(fd, close))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    let next = next!(close_range: fn(c_uint, c_uint, c_int) -> c_int);
    // SAFETY: part of the program's range.
    let close = |first, last| unsafe { next(first, last, flags) };
    files::like(libc::SYS_close_range, [0, 0], || close_range_with(first, last, close))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn closefrom(first: c_int) {
    files::like(libc::SYS_close_range, [0, 0], || 0);
    for (first, last) in hidden::visible_ranges(first.max(0).cast_unsigned(), c_uint::MAX) {
        // SAFETY: part of the program's range.
        unsafe {
            if last == c_uint::MAX {
                next!(closefrom: fn(c_int))(first.cast_signed());
            } else if next!(close_range: fn(c_uint, c_uint, c_int) -> c_int)(first, last, 0) != 0 {
                (first..=last).for_each(|fd| _ = next!(close: fn(c_int) -> c_int)(fd.cast_signed()));
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn dup2(old: c_int, new: c_int) -> c_int {
    // SAFETY: the program's arguments.
    let duplicate = || unsafe { next!(dup2: fn(c_int, c_int) -> c_int)(old, new) };
    files::like(libc::SYS_dup3, [old, new], || duplicate_with(old, new, duplicate))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int {
    // SAFETY: the program's arguments.
    let duplicate = || unsafe { next!(dup3: fn(c_int, c_int, c_int) -> c_int)(old, new, flags) };
    files::like(libc::SYS_dup3, [old, new], || duplicate_with(old, new, duplicate))
}
