//! Settings from the environment.

use std::ffi::{CStr, c_char};

/// A variable of the environment, unless the process is privileged over whoever set it.
pub fn variable(name: &CStr) -> Option<&'static CStr> {
    unsafe extern "C" {
        fn secure_getenv(name: *const c_char) -> *const c_char;
    }
    // SAFETY: the name is a C string, and so is the result unless it is null.
    unsafe { secure_getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) }
}
