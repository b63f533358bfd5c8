//! The arguments and results of the exported functions.

use std::ffi::c_int;

use libc::iovec;

use crate::buffers::{MAX_BUFFERS, range_of};
use crate::sockets;
use crate::sys::libraries;

/// An argument of type `int`, whose register's upper half means nothing.
#[expect(clippy::cast_possible_truncation, reason = "see above")]
pub(super) fn int(word: usize) -> c_int {
    word as c_int
}

/// How a call names its buffers, and whether it works only on sockets.
#[derive(Clone, Copy)]
pub(super) enum Form {
    One,
    List,
    OneOnSocket,
    ListOnSocket,
}

impl Form {
    /// The call's descriptor, unless its kind is known.
    pub(super) fn unknown(self, fd: c_int) -> Option<c_int> {
        matches!(self, Self::One | Self::List).then_some(fd)
    }

    /// Whether the call should be passed on untouched, because the socket library will call zIO's hooks for it.
    #[inline]
    pub(super) fn goes_to_hooks<'a>(
        self,
        fd: c_int,
        is_read: bool,
        buffers: impl FnOnce() -> &'a [iovec],
    ) -> bool {
        let are_of_interest = || buffers().iter().any(|buffer| sockets::is_of_interest(&range_of(buffer)));
        let is_candidate = match self {
            Self::One | Self::OneOnSocket => are_of_interest() && libraries::is_accelerated(fd),
            // The list is read last, since it may be unreadable, which the kernel would answer with an error.
            Self::List | Self::ListOnSocket => libraries::is_accelerated(fd) && are_of_interest(),
        };
        is_candidate && libraries::is_hooked_socket(fd, is_read)
    }
}

/// The program's array of buffers, or none if the kernel is going to refuse it.
pub(super) unsafe fn vectors<'a>(first: *const iovec, count: impl TryInto<usize>) -> &'a [iovec] {
    match count.try_into() {
        // SAFETY: the program passed this array.
        Ok(count @ ..=MAX_BUFFERS) if is_plausible(first) => unsafe {
            std::slice::from_raw_parts(first, count)
        },
        _ => &[],
    }
}

/// Catches the bad pointers that programs pass on purpose, to see `EFAULT`.
pub(super) fn is_plausible<T>(pointer: *const T) -> bool {
    pointer.is_aligned() && (4096..1 << 56).contains(&pointer.addr())
}

pub(super) fn count_of(buffers: &[iovec]) -> c_int {
    c_int::try_from(buffers.len()).unwrap_or(c_int::MAX)
}

/// The flags of `preadv2` and `pwritev2` that are known not to depend on the buffers.
pub(super) const PLAIN_FILE_FLAGS: c_int =
    libc::RWF_HIPRI | libc::RWF_DSYNC | libc::RWF_SYNC | libc::RWF_NOWAIT | libc::RWF_APPEND;
