//! Keeps a library loadable with any glibc, whichever it was built with, and without `libgcc_s`.
//!
//! The loader ends a program whose preloaded library needs a symbol version or another library that is not there. So
//! each such function is defined here, for this library alone, and finds the real one at run time.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::{loader, next};

/// Defines functions, of at most six words, that only the calling library's own code reaches. `$find` is a macro that
/// gives the real function for a name.
#[macro_export]
macro_rules! bind_late {
    ($find:ident => $($name:ident),*) => {$(
        mod $name {
            unsafe extern "C-unwind" fn forward(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
                let real = $crate::$find!($name: fn(usize, usize, usize, usize, usize, usize) -> usize);
                // SAFETY: these are the caller's arguments, and a function ignores those that it does not take.
                unsafe { real(a, b, c, d, e, f) }
            }

            $crate::alias!($name => forward);
        }
    )*};
}

/// Defines a symbol that is not exported, as a jump to a function. It is in assembly, so that the compiler does not
/// compare its signature with its callers'.
#[macro_export]
macro_rules! alias {
    ($name:ident => $target:path) => {
        #[cfg(target_arch = "x86_64")]
        $crate::alias!(@with "jmp", $name, $target);
        #[cfg(target_arch = "aarch64")]
        $crate::alias!(@with "b", $name, $target);
    };
    (@with $jump:literal, $name:ident, $target:path) => {
        ::std::arch::global_asm!(
            concat!(".pushsection .text.tasio_", stringify!($name), ", \"ax\""),
            concat!(".weak ", stringify!($name)),
            concat!(".hidden ", stringify!($name)),
            concat!(stringify!($name), ": ", $jump, " {}"),
            ".popsection",
            sym $target,
        );
    };
}

/// Like [`next!`], for a function of the unwinder's.
#[doc(hidden)]
#[macro_export]
macro_rules! of_unwinder {
    ($name:ident: fn $($signature:tt)*) => {{
        let address = $crate::macro_support::find_in_unwinder(concat!(stringify!($name), "\0"));
        // SAFETY: the address is a function's, and whoever calls it vouches for its signature.
        unsafe { ::std::mem::transmute::<*mut ::std::ffi::c_void, unsafe extern "C-unwind" fn $($signature)*>(address) }
    }};
}

/// Binds what every library needs.
#[doc(hidden)]
#[macro_export]
macro_rules! bind_common {
    () => {
        #[allow(non_snake_case)]
        mod late_bound {
            $crate::bind_late!(next => __cxa_thread_atexit_impl, clock_gettime, getauxval, gettid, pthread_key_create,
                pthread_key_delete, pthread_setspecific, sched_getcpu, secure_getenv);
            $crate::bind_late!(of_unwinder => _Unwind_Backtrace, _Unwind_DeleteException, _Unwind_GetDataRelBase,
                _Unwind_GetIP, _Unwind_GetIPInfo, _Unwind_GetLanguageSpecificData, _Unwind_GetRegionStart,
                _Unwind_GetTextRelBase, _Unwind_RaiseException, _Unwind_Resume, _Unwind_SetGR, _Unwind_SetIP);
        }
    };
}

/// A function of the unwinder's, whose `name` ends in a NUL. Whatever unwinds through the library has loaded the
/// unwinder, unless that is a panic of the library's own.
#[cold]
pub fn find_in_unwinder(name: &str) -> *mut c_void {
    let find = || loader::first_definition(CStr::from_bytes_with_nul(name.as_bytes()).ok()?);
    let load = || {
        // SAFETY: this is its signature, and the name is a C string.
        unsafe {
            next!(dlopen: fn(*const c_char, c_int) -> *mut c_void)(c"libgcc_s.so.1".as_ptr(), libc::RTLD_NOW)
        };
        find()
    };
    find().or_else(load).unwrap_or_else(|| std::process::abort())
}
