//! Whether each library works in this process, or passes every call on.

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering::Relaxed;

use crate::report::Section;
use crate::shared::SHARED;
use crate::{checkers, errno, loader, seccomp};

/// The name of the flag by which glibc, from 2.32, says that it has only ever counted one thread.
pub(crate) const SINGLE_THREADED: &CStr = c"__libc_single_threaded";

bitflags::bitflags! {
    /// What has been decided. It is empty until something has.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(crate) struct Mode: u8 {
        const TCP = 1;
        const ZIO = 1 << 1;
        const REPORT = 1 << 2;
        const SUMMARY = 1 << 3;
        const DECIDED = 1 << 4;
        /// The program started under a seccomp filter.
        const FILTERED = 1 << 5;
        /// It runs under valgrind or a sanitizer.
        const CHECKED = 1 << 6;
        /// Its glibc is older than 2.32, which zIO needs. The sockets need 2.17.
        const OLD_LIBC = 1 << 7;
    }
}

impl Mode {
    #[inline(always)]
    fn of(library: Section) -> Self {
        match library {
            Section::Tcp => Self::TCP,
            Section::Zio => Self::ZIO,
        }
    }

    #[inline(always)]
    fn stored() -> Self {
        Self::from_bits_retain(SHARED.mode.load(Relaxed))
    }

    /// Decides, unless that has been done. Threads that race here come to the same answer.
    pub(crate) fn decided() -> Self {
        if Self::stored().is_empty() {
            let mut mode = Self::DECIDED;
            // This function came with glibc 2.17.
            if loader::next_definition(c"secure_getenv").is_some() {
                mode |= errno::preserved(seccomp::allowed);
            }
            if loader::first_definition(SINGLE_THREADED).is_none() {
                mode = (mode | Self::OLD_LIBC) - Self::ZIO;
            }
            if checkers::is_present() {
                mode = (mode | Self::CHECKED) - (Self::TCP | Self::ZIO);
            }
            SHARED.mode.store(mode.bits(), Relaxed);
        }
        Self::stored()
    }

    /// The same, but empty while libc has yet to start, and so has no environment to give.
    #[cold]
    pub(crate) fn so_far() -> Self {
        unsafe extern "C" {
            static environ: *const *const c_char;
        }
        // SAFETY: only the pointer is read.
        if unsafe { environ.is_null() } { Self::stored() } else { Self::decided() }
    }

    /// Why a library passes every call on, if it does.
    pub(crate) fn reason_to_be_off(self, library: Section) -> Option<&'static str> {
        if self.contains(Self::of(library)) {
            None
        } else if self.contains(Self::CHECKED) {
            Some("the program runs under valgrind or a sanitizer")
        } else if self.contains(Self::OLD_LIBC) && library == Section::Zio {
            Some("the program's glibc is older than 2.32")
        } else {
            Some("an inherited seccomp filter kills for one of the library's system calls")
        }
    }
}

/// Whether this library may do more than pass calls on. Once true it stays so, and costs one load.
#[inline(always)]
pub fn is_active(library: Section) -> bool {
    let mode = Mode::stored();
    mode.contains(Mode::of(library)) || mode.is_empty() && Mode::so_far().contains(Mode::of(library))
}

/// Whether the program started under a seccomp filter. It does not kill for an active library's calls.
pub fn inherited_a_filter() -> bool {
    Mode::stored().contains(Mode::FILTERED)
}
