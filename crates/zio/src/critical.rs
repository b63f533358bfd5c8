//! A lock whose holder can never fault on the program's memory.
//!
//! A signal handler may touch anything, so the holder blocks signals. A coroutine's or a thread's
//! stack may be recycled memory that is still part of a span, so the holder runs on a stack of ours.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex;

use crate::raw::{self, BlockedSignals};

const STACK_SIZE: usize = 128 << 10;

/// Who each of our stacks is for.
#[derive(Clone, Copy)]
pub(crate) enum Stack {
    /// Whichever of the program's threads holds the lock.
    Holder,
    Handler,
    Digest,
}

const ALL_STACKS: usize = 3 * STACK_SIZE;

#[repr(align(16))]
struct Stacks(UnsafeCell<[u8; ALL_STACKS]>);

// SAFETY: the bytes are only ever used as stacks, each by one thread at a time.
unsafe impl Sync for Stacks {}

static STACKS: Stacks = Stacks(UnsafeCell::new([0; ALL_STACKS]));
static STATE: AtomicU32 = AtomicU32::new(FREE);

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

impl Stack {
    pub(crate) fn top(self) -> usize {
        STACKS.0.get().expose_provenance() + (self as usize + 1) * STACK_SIZE
    }
}

/// Whether this is zIO's own code, under the lock or in one of its threads.
#[inline]
pub(crate) fn on_own_stack() -> bool {
    raw::stack_pointer().wrapping_sub(STACKS.0.get().addr()) < ALL_STACKS
}

/// A value that the one lock guards.
pub(crate) struct Critical<T>(UnsafeCell<T>);

// SAFETY: the value is reached only under the lock.
unsafe impl<T: Send> Sync for Critical<T> {}

impl<T> Critical<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// Runs `work` under the lock, from one of the program's threads.
    #[inline(never)]
    pub(crate) fn enter<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let (mut work, mut result) = (Some(work), None);
        // SAFETY: this runs under the lock.
        let mut call = || result = work.take().map(|work| work(unsafe { &mut *self.0.get() }));
        let signals = BlockedSignals::new();
        touch_stack();
        acquire();
        // SAFETY: the first stack belongs to the lock's holder.
        unsafe { raw::on_stack(Stack::Holder.top(), &mut call) };
        release();
        drop(signals);
        result.expect("the work ran")
    }

    /// Runs `work` under the lock, from the handler, which has no signals and a stack of its own.
    pub(crate) fn enter_as_handler<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        acquire();
        // SAFETY: we hold the lock.
        let result = work(unsafe { &mut *self.0.get() });
        release();
        result
    }

    /// The value as it is, whoever holds the lock.
    ///
    /// # Safety
    /// No thread of this process can enter, and the caller copes with a change that was left half made.
    pub(crate) unsafe fn peek(&self) -> &T {
        // SAFETY: the caller's promise.
        unsafe { &*self.0.get() }
    }

    /// Frees the lock, whose holder may not have come through `fork`, and starts again from `value`.
    /// Returns the old value unless it was being changed.
    ///
    /// # Safety
    /// The process has one thread, which is not under the lock.
    pub(crate) unsafe fn replace_in_child(&self, value: T) -> Option<T> {
        // SAFETY: nobody else is left to use it.
        let old = std::mem::ManuallyDrop::new(unsafe { self.0.get().replace(value) });
        (STATE.swap(FREE, Relaxed) == FREE).then(|| std::mem::ManuallyDrop::into_inner(old))
    }
}

/// Takes any fault now that the few calls made on this stack with the lock held could take.
#[inline(never)]
fn touch_stack() {
    std::hint::black_box(&mut [0u8; 512]);
}

/// `std`'s mutex will not do: it waits through libc's `syscall`, which is a door and sets `errno`.
fn acquire() {
    for _ in 0..200 {
        if STATE.load(Relaxed) == FREE && STATE.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok() {
            return;
        }
        std::hint::spin_loop();
    }
    while STATE.swap(CONTENDED, Acquire) != FREE {
        let _ = futex::wait(&STATE, futex::Flags::PRIVATE, CONTENDED, None);
    }
}

fn release() {
    if STATE.swap(FREE, Release) == CONTENDED {
        let _ = futex::wake(&STATE, futex::Flags::PRIVATE, 1);
    }
}
