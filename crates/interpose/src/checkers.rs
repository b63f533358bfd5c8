//! Valgrind and the sanitizers.
//!
//! They learn which bytes are defined, and which threads have synchronised, from the calls that tasio
//! would replace. So under one of them the libraries pass every call on.

use std::ffi::{c_int, c_void};

use libc::dl_phdr_info;

use crate::loader::{self, Object};
use crate::{lifecycle, next};

/// Whether the program runs under one.
pub(crate) fn is_present() -> bool {
    loader::objects().any(|object| is_valgrind(object) || is_sanitizer(object))
}

fn is_valgrind(object: Object) -> bool {
    let file = object.path().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    file.starts_with(b"vgpreload_core-")
}

/// A runtime that is linked statically exports none of its own names, so it is known by what it wraps.
fn is_sanitizer(object: Object) -> bool {
    object.symbols().is_some_and(|table| {
        [c"malloc", c"pthread_create", c"sigaction"].iter().all(|name| table.defines(name))
            && !table.defines(c"gnu_get_libc_version")
    })
}

/// The callback of `dl_iterate_phdr`.
pub type Visitor = unsafe extern "C-unwind" fn(*mut dl_phdr_info, usize, *mut c_void) -> c_int;

/// `dl_iterate_phdr`. As it starts, AddressSanitizer ends the program unless it is first in this list, for
/// fear of a library that takes calls from it. Ours take none, so they are left out until they have started.
///
/// # Safety
/// As `dl_iterate_phdr`.
#[inline]
pub unsafe fn iterate_objects(visit: Visitor, data: *mut c_void) -> c_int {
    unsafe extern "C-unwind" fn skip_own(
        info: *mut dl_phdr_info,
        size: usize,
        callers: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes an object, and the pair that it was given below.
        unsafe {
            let (visit, data) = callers.cast::<(Visitor, *mut c_void)>().read();
            let is_own =
                loader::own_and_later().next().is_some_and(|own| own.bias() as u64 == (*info).dlpi_addr);
            if is_own { 0 } else { visit(info, size, data) }
        }
    }
    let real = next!(dl_iterate_phdr: fn(Visitor, *mut c_void) -> c_int);
    // SAFETY: the caller vouches for its own callback, and ours is given the pair that it expects.
    unsafe {
        if lifecycle::has_started() || !loader::objects().any(is_sanitizer) {
            return real(visit, data);
        }
        real(skip_own, std::ptr::from_mut(&mut (visit, data)).cast())
    }
}
