//! The thread that serves faults and collects old spans.
//!
//! It is a [`BareThread`] with a descriptor table of its own, holding only the userfaultfds. However the
//! program closes its copies, spans keep their bytes.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};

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
/// The program's numbers for the spans' descriptor and for the fork barrier, which is -1 if there is none.
static NUMBERS: [AtomicI32; 2] = [const { AtomicI32::new(0) }; 2];

/// The thread's two descriptors, and one for a child's memory.
pub(crate) const DESCRIPTORS_NEEDED: u64 = 3;

const STARTING: u32 = 0;
const READY: u32 = 1;
const FAILED: u32 = 2;

/// Starts the thread. The caller holds the lock, so the thread inherits a mask that blocks every signal.
pub(crate) fn start(kernel: Userfault<'_>, barrier: Option<Userfault<'_>>) -> bool {
    STARTUP.store(STARTING, SeqCst);
    NUMBERS[0].store(kernel.0.as_raw_fd(), SeqCst);
    NUMBERS[1].store(barrier.map_or(-1, |barrier| barrier.0.as_raw_fd()), SeqCst);
    if !THREAD.start(run, ptr::null_mut()) {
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

extern "C" fn run(_: *mut c_void) -> c_int {
    let _ = rustix::thread::set_name(c"tasio-zio");
    let copies = take_private_copies();
    STARTUP.store(if copies.is_ok() { READY } else { FAILED }, SeqCst);
    let _ = futex::wake(&STARTUP, futex::Flags::PRIVATE, 1);
    let Ok((kernel, barrier)) = copies else { return 0 };
    let mut next = Next::Tick(1);
    while let Next::Tick(seconds) = next {
        // Unlike `poll`, this works when the program has set its limit on descriptors to zero.
        let mut readable = [FdSetElement::default(); 1];
        for own in [kernel].into_iter().chain(barrier) {
            fd_set_insert(&mut readable, own.0.as_raw_fd());
        }
        let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
        // SAFETY: the descriptors are open, and among the first three in their table.
        let _ = unsafe { select(3, Some(&mut readable), None, None, Some(&timeout)) };
        next = engine::serve(kernel, barrier);
    }
    // The kernel would close them only after it has told `join` that the thread is gone.
    let _ = bare_thread::leave_shared_descriptors();
    0
}

fn take_private_copies() -> Result<(Userfault<'static>, Option<Userfault<'static>>), Errno> {
    bare_thread::leave_shared_descriptors()?;
    let process = pidfd_open(getpid(), PidfdFlags::empty())?;
    let [kernel, barrier] = NUMBERS.each_ref().map(|number| number.load(SeqCst));
    let kernel = take_private_copy(&process, kernel);
    let barrier = (barrier >= 0).then(|| take_private_copy(&process, barrier)).transpose();
    raw::close(process);
    Ok((kernel?, barrier?))
}

fn take_private_copy(process: &OwnedFd, number: RawFd) -> Result<Userfault<'static>, Errno> {
    let number = pidfd_getfd(process, number, PidfdGetfdFlags::empty())?.into_raw_fd();
    // SAFETY: the copy stays open until the thread ends.
    let copy = Userfault(unsafe { BorrowedFd::borrow_raw(number) });
    // That was the first thread's table, which the thread that started us may have left.
    if copy.probe() == Err(Errno::BADF) { Err(Errno::BADF) } else { Ok(copy) }
}
