//! Which processes wait on an epoll set that a `fork` has shared.
//!
//! Only a process that holds a spliced socket can report its events. So a member of such a set is spliced only by a
//! process that waits on the set, and only while no other does.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use tasio_interpose::address_aside;

const NOBODY: i32 = 0;
const SEVERAL: i32 = -1;

/// A word that parent and child share.
struct SharedWord(NonNull<AtomicI32>);

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for SharedWord {}
// SAFETY: the word is atomic.
unsafe impl Sync for SharedWord {}

impl SharedWord {
    fn new() -> Option<Self> {
        let hint = std::ptr::without_provenance_mut(address_aside(size_of::<AtomicI32>())?);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let start = unsafe { mmap_anonymous(hint, size_of::<AtomicI32>(), access, MapFlags::SHARED) };
        NonNull::new(start.ok()?.cast()).map(Self)
    }

    fn get(&self) -> &AtomicI32 {
        // SAFETY: the mapping is aligned, began as zeros, and lasts as long as `self`.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedWord {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), size_of::<AtomicI32>()) };
    }
}

/// One process's view of who has waited on the set: nobody, one process by its id, or several.
pub(crate) struct SetWaiters {
    word: Arc<SharedWord>,
    own: i32,
}

impl SetWaiters {
    pub(crate) fn new() -> Option<Self> {
        Some(Self::viewing(Arc::new(SharedWord::new()?)))
    }

    fn viewing(word: Arc<SharedWord>) -> Self {
        Self { word, own: rustix::process::getpid().as_raw_pid() }
    }

    /// A forked child's view.
    pub(crate) fn inherit(&self) -> Self {
        Self::viewing(self.word.clone())
    }

    /// Precedes an exit, or a `fork` after which this process may leave the set to its child for good.
    pub(crate) fn step_back(&self) {
        let _ = self.word.get().compare_exchange(self.own, NOBODY, SeqCst, SeqCst);
    }

    /// Whether this process has waited, and no other.
    #[inline]
    pub(crate) fn is_alone(&self) -> bool {
        self.word.get().load(SeqCst) == self.own
    }

    /// Notes that this process waits.
    #[inline]
    pub(crate) fn join(&self) {
        let joined =
            |waiter| (waiter != self.own).then_some(if waiter == NOBODY { self.own } else { SEVERAL });
        let _ = self.word.get().fetch_update(SeqCst, SeqCst, joined);
    }

    /// Whether more than one process has.
    #[inline]
    pub(crate) fn are_several(&self) -> bool {
        self.word.get().load(SeqCst) == SEVERAL
    }
}
