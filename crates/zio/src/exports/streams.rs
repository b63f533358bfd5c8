//! Opening and closing stdio's streams, whose files must not be logged.

use std::ffi::{c_char, c_int};
use std::ptr;

use libc::{AT_FDCWD, FILE};
use tasio_interpose::{errno, exports};

use crate::persist::{self, Target};

/// # Safety
/// The stream is open or null.
unsafe fn descriptor_of(stream: *mut FILE) -> c_int {
    // SAFETY: the caller's promise.
    if stream.is_null() { -1 } else { errno::preserved(|| unsafe { libc::fileno(stream) }) }
}

#[inline]
fn open_with(target: Target, open: impl FnOnce() -> *mut FILE) -> *mut FILE {
    if !persist::is_on() {
        return open();
    }
    match persist::before_change(target) {
        Ok(_busy) => {
            let stream = open();
            // SAFETY: it has just been opened.
            persist::note_stream(unsafe { descriptor_of(stream) });
            stream
        }
        Err(error) => {
            errno::set(error.raw_os_error());
            ptr::null_mut()
        }
    }
}

exports! {
    fn fopen | fopen64(path: usize, mode: *const c_char) -> *mut FILE = |real| open_with(Target::Path(AT_FDCWD, path), real);

    fn freopen | freopen64(path: usize, mode: *const c_char, stream: *mut FILE) -> *mut FILE = |real|
        open_with(Target::Path(AT_FDCWD, path), real);

    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE = |real| open_with(Target::Descriptor(fd), real);

    fn fclose(stream: *mut FILE) -> c_int = |real| {
        let fd = if persist::is_on() { descriptor_of(stream) } else { -1 };
        persist::before_close(fd);
        // Closing writes what the stream has buffered. Its number may be another stream's by the time that it returns.
        let _busy = (fd >= 0).then(|| persist::before_change(Target::Descriptor(fd)));
        persist::forget_stream(fd);
        real()
    };
}
