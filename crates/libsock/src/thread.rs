//! What the library keeps for each thread.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use tasio_client::{Pacing, Ticket};
use zerocopy::FromZeros;

#[derive(FromZeros)]
pub(crate) struct Thread {
    /// The `timespec` of a sleep. A signal zeroes it, so one that comes just before is not slept through.
    pub(crate) sleep_time: [AtomicI64; 2],
    pub(crate) cancellation: Cancellation,
    /// Whether the program has asked for it to be cancellable anywhere.
    pub(crate) cancels_anywhere: Cell<bool>,
    /// How often the thread has done something that may have made a kernel descriptor ready.
    pub(crate) kernel_activity: Cell<u32>,
    /// One more than the number of the connection that its call is using, or the negative of that once the call is over.
    pub(crate) connection: Cell<i32>,
    /// How much of its allowance for noticing unseen closes it has used or let lapse.
    pub(crate) spent_checks: Cell<u64>,
    /// When it took the lease on a blocking kernel listener, in milliseconds, or zero.
    pub(crate) kernel_accept_lease: Cell<u64>,
    pub(crate) pacing: Pacing,
    /// The process in which this thread last called `vfork`, until it is known to be that one again.
    vforked_in: Cell<i32>,
    /// The ticket of that child, which may try `exec` several times.
    vfork_ticket: Cell<Ticket>,
}

/// The part that a thread which cancels this one uses too.
#[derive(FromZeros)]
pub(crate) struct Cancellation {
    pub(crate) requested: AtomicBool,
    /// Whether the thread is asleep inside the library.
    pub(crate) is_asleep: AtomicBool,
}

tasio_interpose::initial_exec! {
    static THREAD: Thread;
}

#[inline(always)]
pub(crate) fn with<R>(work: impl FnOnce(&Thread) -> R) -> R {
    THREAD.with(work)
}

/// Another thread's part.
///
/// # Safety
/// The thread lasts for as long as the result is used.
pub(crate) unsafe fn cancellation_of<'a>(other: libc::pthread_t) -> &'a Cancellation {
    // SAFETY: a thread's identity is the address of its control block, and an initial-exec variable
    // lies at the same distance from that in every thread. The fields are atomic.
    with(|thread| unsafe {
        let distance = other.wrapping_sub(libc::pthread_self()).cast_signed().try_into().unwrap_or(0);
        let address = (&raw const thread.cancellation).expose_provenance().wrapping_add_signed(distance);
        &*std::ptr::with_exposed_provenance(address)
    })
}

/// Makes the sleep that this thread is about to begin end at once.
pub(crate) fn cut_sleep_short() {
    with(|thread| thread.sleep_time.iter().for_each(|part| part.store(0, Relaxed)));
}

fn pid() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// Notes that the thread is about to lend its memory to a child.
pub(crate) fn note_vfork() {
    if !is_vfork_child() {
        with(|thread| {
            thread.vforked_in.set(pid());
            thread.vfork_ticket.set(Ticket::unique());
        });
    }
}

pub(crate) fn vfork_ticket() -> Ticket {
    with(|thread| thread.vfork_ticket.get())
}

/// Whether this is a `vfork` child, whose descriptors are its own but whose table is its parent's.
#[inline(always)]
pub(crate) fn is_vfork_child() -> bool {
    with(|thread| {
        if thread.vforked_in.get() != 0 && thread.vforked_in.get() == pid() {
            thread.vforked_in.set(0);
        }
        thread.vforked_in.get() != 0
    })
}

#[inline(always)]
pub(crate) fn note_kernel_activity() {
    with(|thread| thread.kernel_activity.set(thread.kernel_activity.get().wrapping_add(1)));
}
