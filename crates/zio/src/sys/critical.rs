//! A lock whose holder can never fault on the program's memory.
//!
//! A signal handler may touch anything, so the holder blocks signals. A coroutine's or a thread's
//! stack may be recycled memory that is still part of a span, so the holder runs on a stack of ours.

use std::cell::UnsafeCell;

use rustix_futex_sync::Mutex;

use super::raw::{self, BlockedSignals};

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

tasio_interpose::sparse! {
    static STACKS: Stacks = Stacks(UnsafeCell::new([0; ALL_STACKS]));
}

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

/// A value under such a lock. `std`'s mutex would wait through libc's `syscall`, which zIO replaces.
pub(crate) struct Critical<T>(Mutex<T>);

impl<T> Critical<T> {
    /// # Safety
    /// There is only one of these, since there is one stack for the lock's holder.
    pub(crate) const unsafe fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// Runs `work` under the lock, from one of the program's threads.
    #[inline(never)]
    pub(crate) fn enter<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let mut work = Some(work);
        let mut result = None;
        let _signals = BlockedSignals::new();
        touch_stack();
        let mut value = self.0.lock();
        // SAFETY: that stack belongs to the lock's holder.
        unsafe {
            raw::on_stack(Stack::Holder.top(), &mut || result = work.take().map(|work| work(&mut value)))
        };
        result.expect("the work ran")
    }

    /// Runs `work` under the lock, from the handler, which has no signals and a stack of its own.
    pub(crate) fn enter_as_handler<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut self.0.lock())
    }

    /// The value as it is, whoever holds the lock.
    ///
    /// # Safety
    /// No thread of this process can enter, and the caller copes with a change that was left half made.
    pub(crate) unsafe fn peek(&self) -> &T {
        // SAFETY: the caller's promise.
        unsafe { &*self.0.data_ptr() }
    }

    /// Starts again from `value`. If a thread that has not come through `fork` held the lock, the lock is freed,
    /// and the old value is leaked since it may be half changed.
    ///
    /// # Safety
    /// The process has one thread, which is not under the lock.
    pub(crate) unsafe fn reset_in_child(&self, value: T) {
        if self.0.is_locked() {
            // SAFETY: nobody else is left to use the value or the lock.
            unsafe {
                self.0.data_ptr().write(value);
                self.0.force_unlock();
            }
        } else {
            *self.0.lock() = value;
        }
    }
}

/// Touches the stack that taking and releasing the lock will use, so that any fault on it comes before the lock.
#[inline(never)]
fn touch_stack() {
    std::hint::black_box(&mut [0u8; 512]);
}
