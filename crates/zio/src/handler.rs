//! The thread that serves faults and collects old spans.
//!
//! It is a [`BareThread`] with a descriptor table of its own, holding only the userfaultfd. However the
//! program closes its copy, spans keep their bytes.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{FdSetElement, Timespec, fd_set_insert, select};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use rustix::thread::futex;

use crate::bare_thread::{self, BareThread};
use crate::critical::Stack;
use crate::engine::{self, Next};
use crate::raw;
use crate::userfault::Userfault;

// SAFETY: the stack is this thread's alone, and it is started under the lock.
static THREAD: BareThread = unsafe { BareThread::on(Stack::Handler) };
static STARTUP: AtomicU32 = AtomicU32::new(STARTING);

const STARTING: u32 = 0;
const READY: u32 = 1;
const FAILED: u32 = 2;

/// Starts the thread. The caller holds the lock, so the thread inherits a mask that blocks every signal.
pub(crate) fn start(kernel: Userfault<'_>) -> bool {
    STARTUP.store(STARTING, SeqCst);
    if !THREAD.start(run, ptr::without_provenance_mut(kernel.0.as_raw_fd().cast_unsigned() as usize)) {
        return false;
    }
    while STARTUP.load(SeqCst) == STARTING {
        let _ = futex::wait(&STARTUP, futex::Flags::PRIVATE, STARTING, None);
    }
    STARTUP.load(SeqCst) == READY
}

pub(crate) fn join() {
    THREAD.join();
}

pub(crate) fn forget_in_child() {
    THREAD.forget_in_child();
}

extern "C" fn run(number: *mut c_void) -> c_int {
    let _ = rustix::thread::set_name(c"tasio-zio");
    let own = RawFd::try_from(number.addr()).map_err(|_| Errno::BADF).and_then(take_private_copy);
    STARTUP.store(if own.is_ok() { READY } else { FAILED }, SeqCst);
    let _ = futex::wake(&STARTUP, futex::Flags::PRIVATE, 1);
    let Ok(own) = own else { return 0 };
    let mut next = Next::Tick(1);
    while let Next::Tick(seconds) = next {
        // Unlike `poll`, this works when the program has set its limit on descriptors to zero.
        let mut readable = [FdSetElement::default(); 1];
        fd_set_insert(&mut readable, own.as_raw_fd());
        let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
        // SAFETY: the descriptor is open, and one of the first two in its table.
        let _ = unsafe { select(own.as_raw_fd() + 1, Some(&mut readable), None, None, Some(&timeout)) };
        next = engine::serve(Userfault(own.as_fd()));
    }
    raw::close(own);
    0
}

fn take_private_copy(number: RawFd) -> Result<OwnedFd, Errno> {
    bare_thread::leave_shared_descriptors()?;
    let process = pidfd_open(getpid(), PidfdFlags::empty())?;
    let copy = pidfd_getfd(&process, number, PidfdGetfdFlags::empty());
    raw::close(process);
    // That was the first thread's table, which the thread that started us may have left.
    let copy = copy?;
    if Userfault(copy.as_fd()).probe() == Err(Errno::BADF) {
        raw::close(copy);
        return Err(Errno::BADF);
    }
    Ok(copy)
}
