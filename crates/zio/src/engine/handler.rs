//! The thread that serves faults and collects old spans.
//!
//! It is a [`BareThread`] with a descriptor table of its own, holding only the userfaultfds. However the
//! program closes its copies, spans keep their bytes.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{FdSetElement, Timespec, fd_set_insert, select};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use rustix::thread::futex;
use tasio_persist::Descriptor;

use crate::sys::Userfault;
use crate::sys::bare_thread::{self, BareThread};
use crate::sys::critical::Stack;

// SAFETY: the stack is this thread's alone, and it is started under the lock.
pub(super) static THREAD: BareThread = unsafe { BareThread::on(Stack::Handler) };
static STARTUP: AtomicU32 = AtomicU32::new(STARTING);

/// The thread's two descriptors, and one for a child's memory.
pub(crate) const DESCRIPTORS_NEEDED: u64 = 3;

const STARTING: u32 = 0;
const READY: u32 = 1;
const FAILED: u32 = 2;

/// What the handler does after a round.
pub(super) enum Next {
    /// Wait for a fault, for at most this many seconds.
    Tick(i64),
    Exit,
}

/// One round of the handler's work, on the spans' descriptor and the fork barrier.
type Serve = fn(Userfault<'_>, Option<Userfault<'_>>) -> Next;
type Arguments<'a> = (Userfault<'a>, Option<Userfault<'a>>, Serve);

/// Starts the thread, and returns false if it cannot. The caller holds the lock, so the thread inherits a mask that
/// blocks every signal.
pub(super) fn start(kernel: Userfault<'_>, barrier: Option<Userfault<'_>>, serve: Serve) -> bool {
    STARTUP.store(STARTING, SeqCst);
    let mut arguments: Arguments<'_> = (kernel, barrier, serve);
    if !THREAD.start(run, (&raw mut arguments).cast()) {
        return false;
    }
    while STARTUP.load(SeqCst) == STARTING {
        let _ = futex::wait(&STARTUP, futex::Flags::PRIVATE, STARTING, None);
    }
    STARTUP.load(SeqCst) == READY
}

extern "C" fn run(arguments: *mut c_void) -> c_int {
    let _ = rustix::thread::set_name(c"tasio-zio");
    // SAFETY: `start` keeps these until `STARTUP` changes.
    let (kernel, barrier, serve) = unsafe { *arguments.cast::<Arguments<'_>>() };
    let copies = take_private_copies(kernel, barrier);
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
        next = serve(kernel, barrier);
    }
    // The kernel would close them only after it has told `join` that the thread is gone.
    let _ = bare_thread::leave_shared_descriptors();
    0
}

fn take_private_copies<'a>(
    kernel: Userfault<'a>,
    barrier: Option<Userfault<'a>>,
) -> Result<(Userfault<'a>, Option<Userfault<'a>>), Errno> {
    bare_thread::leave_shared_descriptors()?;
    let process = Descriptor::from(pidfd_open(getpid(), PidfdFlags::empty())?);
    let take = |shared: Userfault<'_>| {
        let number = pidfd_getfd(&process, shared.0.as_raw_fd(), PidfdGetfdFlags::empty())?.into_raw_fd();
        // SAFETY: the copy stays open until the thread ends.
        let copy = Userfault(unsafe { BorrowedFd::borrow_raw(number) });
        // The copy comes from the first thread's table, which the thread that started this one may have left.
        if copy.probe() == Err(Errno::BADF) { Err(Errno::BADF) } else { Ok(copy) }
    };
    Ok((take(kernel)?, barrier.map(take).transpose()?))
}
