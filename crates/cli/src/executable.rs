//! Where this command's own file is.

use std::ffi::{CStr, OsStr, c_char};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The command's path. Without `/proc` it is found from the name that `execve` was given, which holds because
/// the command never changes directory.
pub(crate) fn path() -> io::Result<PathBuf> {
    std::env::current_exe().or_else(|error| {
        // SAFETY: this entry is zero, or the address of a C string that lasts as long as the process.
        let name = unsafe {
            let name = libc::getauxval(libc::AT_EXECFN) as *const c_char;
            name.as_ref().map(|name| CStr::from_ptr(name))
        };
        Path::new(OsStr::from_bytes(name.ok_or(error)?.to_bytes())).canonicalize()
    })
}
