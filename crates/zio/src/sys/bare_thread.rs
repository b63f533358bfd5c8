//! A thread that libc does not know of.
//!
//! It is made by a bare `clone`, because it may first be needed inside an allocator or a signal
//! handler, where `pthread_create` can deadlock. So it must use no thread-local storage, not even `errno`.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::process::getpid;
use rustix::thread::{Timespec, futex};
use tasio_interpose::{next, syscall};

use super::critical::Stack;
use super::raw;

pub(crate) type ThreadMain = extern "C" fn(*mut c_void) -> c_int;

/// A stack, and the one thread at a time that runs on it.
pub(crate) struct BareThread {
    stack: Stack,
    /// The thread's id, which the kernel clears when it has left its stack.
    alive: AtomicU32,
    /// The id of a thread that may still be counted as one of the process's.
    last: AtomicU32,
}

impl BareThread {
    /// # Safety
    /// Nothing else uses that stack, and calls of `start` never overlap.
    pub(crate) const unsafe fn on(stack: Stack) -> Self {
        Self { stack, alive: AtomicU32::new(0), last: AtomicU32::new(0) }
    }

    /// Starts a thread once the previous one has ended, and returns false if the kernel refuses. The thread inherits
    /// the caller's signal mask, which must block every signal.
    pub(crate) fn start(&'static self, main: ThreadMain, argument: *mut c_void) -> bool {
        self.join();
        let shared = libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_FILES | libc::CLONE_SIGHAND;
        let flags = shared | libc::CLONE_THREAD | libc::CLONE_PARENT_SETTID | libc::CLONE_CHILD_CLEARTID;
        let stack = ptr::with_exposed_provenance_mut(self.stack.top());
        let alive = self.alive.as_ptr();
        let clone = next!(__clone: fn(ThreadMain, *mut c_void, c_int, *mut c_void, ...) -> c_int);
        // SAFETY: the previous thread has left the stack, and `alive` is static.
        let id = unsafe { clone(main, stack, flags, argument, alive, ptr::null_mut::<c_void>(), alive) };
        u32::try_from(id).inspect(|&id| self.last.store(id, SeqCst)).is_ok()
    }

    /// Waits until a thread that is ending no longer counts, as `unshare` and `setns` require.
    pub(crate) fn join(&self) {
        while let id @ 1.. = self.alive.load(SeqCst) {
            // The kernel wakes only one waiter, and through a shared futex.
            let moment = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
            let _ = futex::wait(&self.alive, futex::Flags::empty(), id, Some(&moment));
        }
        let process = getpid().as_raw_pid();
        let thread = self.last.load(SeqCst);
        // SAFETY: signal 0 only asks whether the thread exists.
        let exists = || unsafe { syscall!(SYS_tgkill, process, thread) }.is_ok();
        // A debugger can keep a dead thread listed, so the wait is bounded.
        (0..2000).take_while(|_| thread != 0 && exists()).for_each(raw::yield_cpu);
        self.last.store(0, SeqCst);
    }

    pub(crate) fn forget_in_child(&self) {
        self.alive.store(0, SeqCst);
        self.last.store(0, SeqCst);
    }
}

/// Gives the calling thread an empty descriptor table of its own, out of the program's reach. The shared one
/// is not copied, which would keep the program's files open for a moment.
pub(crate) fn leave_shared_descriptors() -> Result<(), Errno> {
    // SAFETY: with this flag the descriptors are closed for this thread alone.
    unsafe { syscall!(SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) }.map(drop)
}
