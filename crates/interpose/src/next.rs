//! Finding the definition that an interposed function hides.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::{errno, loader};

/// The next definition of a C function, as an `unsafe extern "C-unwind" fn`.
///
/// It costs one load once resolved, and works before any constructor has run. If nothing defines the
/// function, the result returns -1 with `ENOSYS`.
///
/// ```
/// use std::ffi::c_int;
/// use tasio_interpose::next;
///
/// let fcntl = next!(fcntl: fn(c_int, c_int, ...) -> c_int);
/// // SAFETY: this is fcntl's signature, and F_GETFD takes no argument.
/// assert_eq!(unsafe { fcntl(-1, libc::F_GETFD) }, -1);
/// ```
#[macro_export]
macro_rules! next {
    ($name:ident: fn $($signature:tt)*) => {{
        // Without this the optimiser may split the static, and the section would be no array.
        #[used]
        #[unsafe(link_section = "tasio_next")]
        static SYMBOL: $crate::macro_support::Symbol =
            $crate::macro_support::Symbol::new(concat!(stringify!($name), "\0"));
        SYMBOL.function::<unsafe extern "C-unwind" fn $($signature)*>()
    }};
}

/// One cached look-up. The linker gathers them all in the section `tasio_next`.
#[repr(C)]
pub struct Symbol {
    address: AtomicPtr<c_void>,
    name: &'static CStr,
}

impl Symbol {
    /// `name` ends in a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("the name is no C string") };
        Self { address: AtomicPtr::new(ptr::null_mut()), name }
    }

    /// The address as `F`, which [`next!`] makes an `unsafe` function pointer.
    #[inline(always)]
    pub fn function<F: Copy>(&self) -> F {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let mut address = self.address.load(Relaxed);
        if address.is_null() {
            address = self.resolve();
        }
        // SAFETY: the address is a function's, and whoever calls `F` vouches for its signature.
        unsafe { std::mem::transmute_copy(&address) }
    }

    #[cold]
    fn resolve(&self) -> *mut c_void {
        let address = loader::next_definition(self.name).unwrap_or(missing as *mut c_void);
        // Another thread may have resolved it, and then redirected the symbol that this one has just read.
        self.address.compare_exchange(ptr::null_mut(), address, SeqCst, SeqCst).err().unwrap_or(address)
    }
}

extern "C" fn missing() -> isize {
    errno::set(libc::ENOSYS);
    -1
}

// Each library must see its own section's bounds, never another's.
std::arch::global_asm!(".hidden __start_tasio_next", ".hidden __stop_tasio_next");

/// Resolves every symbol that this library names, before the program can load and unload libraries.
pub(crate) fn resolve_all() {
    resolve_if(|_| true);
}

pub(crate) fn resolve_if(is_wanted: impl Fn(&CStr) -> bool) {
    unsafe extern "C" {
        static __start_tasio_next: u8;
        static __stop_tasio_next: u8;
    }
    // The linker defines the bounds only for a section that is in use.
    std::hint::black_box(next!(getpid: fn() -> libc::pid_t));
    let mut symbol = (&raw const __start_tasio_next).cast::<Symbol>();
    while symbol.addr() < (&raw const __stop_tasio_next).addr() {
        // SAFETY: only `next!` puts anything in the section, so it is an array of `Symbol`.
        unsafe {
            if is_wanted((*symbol).name) {
                (*symbol).function::<unsafe extern "C" fn()>();
            }
            symbol = symbol.add(1);
        }
    }
}
