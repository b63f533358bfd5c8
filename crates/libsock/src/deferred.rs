//! The signals that have arrived inside the library, and whose handlers have yet to run.
//!
//! The first is kept here, and all others are blocked until its handler starts. They wait in the kernel's
//! queues meanwhile, and so keep their order. There are several here only if the kernel delivered them at once.
//!
//! The one system call that this takes is `rt_sigprocmask`, so it works under a seccomp filter too.

mod stack;

use std::alloc::{Layout, alloc};
use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, compiler_fence};

use libc::{SA_NODEFER, SA_ONSTACK, SA_RESTART, sighandler_t, siginfo_t, stack_t, ucontext_t};
use tasio_interpose::errno;
use tasio_interpose::signal::{Handler, LIBC_SIGNALS, bit, change_mask};
use zerocopy::FromZeros;

use crate::thread;

/// What the program has asked to happen at a signal.
#[derive(Clone, Copy)]
pub(crate) struct Action {
    pub(crate) handler: sighandler_t,
    pub(crate) flags: c_int,
    /// The signals that are blocked while the handler runs, one bit each.
    pub(crate) mask: u64,
}

/// The part of a set that the kernel uses.
pub(crate) fn bits_of(set: &libc::sigset_t) -> u64 {
    // SAFETY: a set is an array of words, of which the first holds every signal.
    unsafe { ptr::from_ref(set).cast::<u64>().read() }
}

/// The signals that an instruction can raise.
pub(crate) const FAULTS: u64 = bit(libc::SIGSEGV)
    | bit(libc::SIGBUS)
    | bit(libc::SIGILL)
    | bit(libc::SIGFPE)
    | bit(libc::SIGTRAP)
    | bit(libc::SIGSYS);

/// A blocked fault would kill. Other threads wait for the effect of libc's own signals.
const BLOCKABLE: u64 = !(FAULTS | LIBC_SIGNALS);

#[derive(Clone, Copy)]
struct Signal {
    number: c_int,
    action: Action,
    info: siginfo_t,
    alternate_stack: stack_t,
    earlier: *mut Signal,
}

/// A thread's deferred signals. Only the thread and its handlers touch them.
#[derive(FromZeros)]
struct Deferred {
    latest: AtomicPtr<Signal>,
    /// Whether the thread's mask is ours, and must be put back.
    is_masked: AtomicBool,
    /// The signals that the program had not blocked.
    unblocked: AtomicU64,
}

tasio_interpose::initial_exec! {
    static DEFERRED: Deferred;
}

impl Deferred {
    /// Notes a mask that is being replaced. Each has at least the signals that the program had blocked.
    fn note_mask(&self, mask: u64) {
        self.unblocked.fetch_or(!mask, Relaxed);
        self.is_masked.store(true, Relaxed);
    }
}

/// Defers a signal, unless there is no memory for it.
///
/// # Safety
/// `context` is the one that the kernel gave the running handler.
#[inline(never)]
pub(crate) unsafe fn push(number: c_int, action: Action, info: &siginfo_t, context: *mut ucontext_t) -> bool {
    // SAFETY: the library's allocator takes no lock. The kernel's context has both fields, and the mask in
    // it becomes the thread's as the handler returns.
    unsafe {
        let signal = alloc(Layout::new::<Signal>()).cast::<Signal>();
        if signal.is_null() {
            return false;
        }
        let mask = (&raw mut (*context).uc_sigmask).cast::<u64>();
        DEFERRED.with(|deferred| {
            let earlier = deferred.latest.swap(signal, Relaxed);
            let alternate_stack = (*context).uc_stack;
            signal.write(Signal { number, action, info: *info, alternate_stack, earlier });
            deferred.note_mask(*mask);
        });
        *mask |= BLOCKABLE;
    }
    thread::cut_sleep_short();
    true
}

/// Runs a system call that is given the program's `mask`, if there is one. The contexts of the signals that it
/// lets in together have that mask, and not the thread's own.
#[inline]
pub(crate) fn under_mask<T>(mask: *const libc::sigset_t, call: impl FnOnce() -> T) -> T {
    if mask.is_null() {
        return call();
    }
    let own = change_mask(libc::SIG_BLOCK, 0);
    DEFERRED.with(|deferred| {
        let unblocked = !own | deferred.unblocked.load(Relaxed);
        let result = call();
        if deferred.is_masked.load(Relaxed) {
            deferred.unblocked.store(unblocked, Relaxed);
        }
        result
    })
}

/// Keeps signals from arriving until [`deliver`], so that all those deferred at a `fork` are the parent's.
pub(crate) fn block_until_exit() {
    let old = change_mask(libc::SIG_BLOCK, BLOCKABLE);
    DEFERRED.with(|deferred| deferred.note_mask(old));
}

/// Drops the parent's signals.
pub(crate) fn forget_in_child() {
    DEFERRED.with(|deferred| deferred.latest.store(ptr::null_mut(), Relaxed));
}

/// Whether a signal has interrupted the present call.
#[inline(always)]
pub(crate) fn interrupted() -> bool {
    compiler_fence(SeqCst);
    DEFERRED.with(|deferred| !deferred.latest.load(Relaxed).is_null())
}

/// Whether every signal that interrupted the present call asks for it to be restarted.
pub(crate) fn all_restart() -> bool {
    let latest = DEFERRED.with(|deferred| deferred.latest.load(Relaxed));
    // SAFETY: the list's entries are whole outside a handler, and last until they are delivered.
    let mut signals = unsafe { std::iter::successors(latest.as_ref(), |signal| signal.earlier.as_ref()) };
    signals.all(|signal| signal.action.flags & SA_RESTART != 0)
}

/// Runs the deferred signals' handlers, which may not return. The thread has left the library.
#[inline(always)]
pub(crate) fn deliver() {
    #[cold]
    fn deliver_all() {
        let (latest, mask) = DEFERRED.with(|deferred| {
            deferred.is_masked.store(false, Relaxed);
            (deferred.latest.swap(ptr::null_mut(), Relaxed), !deferred.unblocked.swap(0, Relaxed))
        });
        change_mask(libc::SIG_SETMASK, errno::preserved(|| run_oldest_first(latest, mask, 0)));
    }
    compiler_fence(SeqCst);
    if DEFERRED.with(|deferred| deferred.is_masked.load(Relaxed)) {
        deliver_all();
    }
}

/// Runs a list's handlers, and gives the mask that the program is left with. The signals in `later` stay
/// blocked meanwhile. Every entry is freed before the first handler runs, since that may jump away.
fn run_oldest_first(latest: *mut Signal, mask: u64, later: u64) -> u64 {
    if latest.is_null() {
        return mask;
    }
    // SAFETY: `push` allocated the entry as a box would, and the list has been taken from the thread.
    let signal = *unsafe { Box::from_raw(latest) };
    let mask = run_oldest_first(signal.earlier, mask, later | bit(signal.number));
    signal.run(mask, later)
}

impl Signal {
    /// Calls the handler as the kernel would have done here: with its mask, its stack and a context.
    fn run(mut self, mask: u64, later: u64) -> u64 {
        let own = if self.action.flags & SA_NODEFER == 0 { bit(self.number) } else { 0 };
        let top = stack::top_of(&self.alternate_stack).filter(|_| self.action.flags & SA_ONSTACK != 0);
        // SAFETY: zeros are a context, and the first word of its mask holds every signal. The address was
        // installed as a handler, and the program set the stack aside for handlers.
        unsafe {
            let mut context: ucontext_t = std::mem::zeroed();
            libc::getcontext(&mut context);
            context.uc_stack = self.alternate_stack;
            (&raw mut context.uc_sigmask).cast::<u64>().write(mask);
            change_mask(libc::SIG_SETMASK, mask | self.action.mask | own | later);
            let handler = std::mem::transmute::<usize, Handler>(self.action.handler);
            let info = &raw mut self.info;
            let argument = (&raw mut context).cast();
            match top {
                Some(top) => stack::call_on(self.number, info, argument, handler, top),
                None => handler(self.number, info, argument),
            }
            bits_of(&context.uc_sigmask)
        }
    }
}
