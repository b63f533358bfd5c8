//! The C functions that the library exports. Each converts its arguments and passes them on.
//!
//! They all have the contract of the libc function whose name they bear.

mod copies;
mod descriptors;
mod files;
mod heap;
mod precautions;
mod reads;
mod signals;
mod streams;
mod writes;

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use copies::real_copy;
use libc::iovec;
use rustix::io::Errno;
use tasio_interpose::errno;

use crate::buffers::MOST_BUFFERS;

static HAS_STARTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn start() {
    copies::start();
    heap::start();
    HAS_STARTED.store(true, Relaxed);
}

/// False while other libraries' constructors run before ours, which reads the settings. It stays so
/// if the library is not active.
pub(crate) fn has_started() -> bool {
    HAS_STARTED.load(Relaxed)
}

/// An argument of type `int`, whose register's upper half means nothing.
#[expect(clippy::cast_possible_truncation, reason = "see above")]
fn int(word: usize) -> c_int {
    word as c_int
}

/// What a read or a write returns.
fn count_or_minus_one(result: Result<isize, Errno>) -> isize {
    result.inspect_err(|error| errno::set(error.raw_os_error())).unwrap_or(-1)
}

/// How a call names its buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    One,
    List,
}

/// The program's array of buffers, or none if the kernel is going to refuse it.
unsafe fn vectors<'a>(first: *const iovec, count: impl TryInto<usize>) -> &'a [iovec] {
    match count.try_into() {
        // SAFETY: the program passed this array.
        Ok(count @ ..=MOST_BUFFERS) if is_plausible(first) => unsafe {
            std::slice::from_raw_parts(first, count)
        },
        _ => &[],
    }
}

/// Catches the bad pointers that programs pass on purpose, to see `EFAULT`.
fn is_plausible<T>(pointer: *const T) -> bool {
    pointer.is_aligned() && (4096..1 << 56).contains(&pointer.addr())
}

fn count_of(buffers: &[iovec]) -> c_int {
    c_int::try_from(buffers.len()).unwrap_or(c_int::MAX)
}

/// The flags of `preadv2` and `pwritev2` that are known not to depend on the buffers.
const PLAIN_FILE_FLAGS: c_int =
    libc::RWF_HIPRI | libc::RWF_DSYNC | libc::RWF_SYNC | libc::RWF_NOWAIT | libc::RWF_APPEND;
