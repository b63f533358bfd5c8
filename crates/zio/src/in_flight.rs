//! What a read or write on a span holds while the kernel has it.
//!
//! A signal handler can jump out of a blocked call, and then nothing is dropped. So the call's originals are kept
//! where the thread can find them again. A handler can also switch to a coroutine and come back later, so they
//! are freed only once the call's stack frame has been overwritten, or its thread ends.

use std::hint::black_box;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU32};

use libc::iovec;
use rustix::io::Errno;
use smallvec::SmallVec;
use tasio_interpose::{Guard, syscall};

use crate::spans::Content;
use crate::sys::raw::BlockedSignals;

/// The value of a word in a call's stack frame. Any would do that is seldom on a stack.
const MARK: u32 = 0x7a10_c411;

pub(crate) type Vectors = SmallVec<[iovec; 8]>;

/// One call. A thread has at most one, since it holds the guard.
pub(crate) struct Call {
    /// The program's own buffers.
    pub(crate) wanted: Vectors,
    /// What stands in for them, and the buffers that this makes for the kernel.
    pub(crate) substitutes: SmallVec<[Option<Content>; 2]>,
    pub(crate) vectors: Vectors,
    mark_address: usize,
    _guard: Guard,
}

tasio_interpose::initial_exec! {
    /// The call that this thread is making or has jumped out of, or null.
    static CURRENT: AtomicPtr<Call>;
}

impl Call {
    /// `None` if the thread may still be in another call. That is so for good after a jump from outside
    /// [`Self::make`], which leaks, so a thread can leak only once.
    pub(crate) fn begin(buffers: &[iovec]) -> Option<Box<Self>> {
        if !CURRENT.with(|current| current.load(SeqCst)).is_null() {
            end_if_abandoned();
        }
        let guard = Guard::enter()?;
        Some(Box::new(Self {
            wanted: buffers.into(),
            substitutes: SmallVec::new(),
            vectors: Vectors::new(),
            mark_address: 0,
            _guard: guard,
        }))
    }

    /// Makes `call` with the vectors, and gives its result.
    #[inline(never)]
    pub(crate) fn make(mut self: Box<Self>, call: impl FnOnce(&[iovec]) -> isize) -> (Box<Self>, isize) {
        let mark = AtomicU32::new(MARK);
        self.mark_address = black_box(&mark).as_ptr().expose_provenance();
        let this = Box::into_raw(self);
        CURRENT.with(|current| current.store(this, SeqCst));
        let on_cancellation = End;
        // SAFETY: nothing frees the call while its mark stands.
        let result = call(unsafe { &(*this).vectors });
        std::mem::forget(on_cancellation);
        let this = take().expect("the call's mark still stands");
        black_box(&mark);
        (this, result)
    }
}

fn take() -> Option<Box<Call>> {
    let call = CURRENT.with(|current| current.swap(ptr::null_mut(), SeqCst));
    // SAFETY: `make` stored a box there, and the swap gives it out once.
    (!call.is_null()).then(|| unsafe { Box::from_raw(call) })
}

/// Frees the thread's call when dropped, as the thread ends or unwinds out of the call.
pub(crate) struct End;

impl Drop for End {
    fn drop(&mut self) {
        drop(take());
    }
}

#[cold]
fn end_if_abandoned() {
    let _signals = BlockedSignals::new();
    // SAFETY: no handler can free the call now.
    let Some(call) = (unsafe { CURRENT.with(|current| current.load(SeqCst)).as_ref() }) else { return };
    let address = call.mark_address;
    overwrite_free_stack();
    let compare = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: with no waiter to wake or move, this only compares. Unlike a load, it survives an unmapped stack.
    let compared = unsafe { syscall!(SYS_futex, address, compare, 0, 0, address, MARK) };
    if matches!(compared, Err(Errno::AGAIN | Errno::FAULT)) {
        drop(take());
    }
}

/// A program with timeouts makes its next call from the same place, so the old mark would lie just below.
#[inline(never)]
fn overwrite_free_stack() {
    black_box(&mut [0u8; 2048]);
}
