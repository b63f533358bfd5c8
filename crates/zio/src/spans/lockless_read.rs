//! Using the index without the lock, and so without a system call and without waiting for another thread.
//!
//! Any number of threads may use the index at once, with their signals on. The lock's holder *closes* it only for the
//! moment in which it adds or removes a span, and not for the system calls around that. A reader may never finish,
//! since a signal handler can interrupt it and fault on a span. The holder therefore waits only briefly. After that it
//! carries on with a duplicate of the index, and leaves the old one to the reader, which finds at its end that it was
//! evicted and starts again under the lock.

use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicUsize};

use super::index::Index;
use crate::sys::lanes::{self, Lane, Lanes};
use crate::sys::raw;

/// The index's address while it is open, and otherwise zero.
static OPEN_INDEX: AtomicUsize = AtomicUsize::new(0);
/// The userfaultfd's number when the index was opened.
static DESCRIPTOR: AtomicI32 = AtomicI32::new(0);
tasio_interpose::sparse! {
    /// The address of the index that each reader is in, or zero. The bits above it count the lane's readers.
    static READERS: Lanes<AtomicUsize> = [const { Lane(AtomicUsize::new(0)) }; _];
}
const ADDRESS: usize = (1 << 48) - 1;
/// How often the lock's holder yields to readers before evicting them, which comes to about 2 ms.
const MAX_YIELDS: u32 = 70;
/// How often a reader yields to a holder that has closed the index, before it waits for the lock instead.
const YIELDS_FOR_OPENING: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    /// No reader has ever been let in.
    Private,
    Open,
    Closed,
}

/// An index that can be opened to lockless readers. Changing it closes it.
pub(crate) struct SharedIndex {
    index: Arc<Index>,
    access: Access,
}

impl SharedIndex {
    pub(crate) fn new(index: Index) -> Self {
        Self { index: Arc::new(index), access: Access::Private }
    }

    fn address(&self) -> usize {
        Arc::as_ptr(&self.index).expose_provenance()
    }

    pub(crate) fn open(&mut self, userfault: RawFd) {
        if self.access != Access::Open {
            DESCRIPTOR.store(userfault, Relaxed);
            self.access = Access::Closed;
            self.reopen();
        }
    }

    /// Undoes [`Self::close`].
    pub(crate) fn reopen(&mut self) {
        if self.access == Access::Closed {
            self.access = Access::Open;
            OPEN_INDEX.store(self.address(), SeqCst);
        }
    }

    pub(crate) fn close(&mut self) {
        if self.access != Access::Open {
            return;
        }
        self.access = Access::Closed;
        OPEN_INDEX.store(0, SeqCst);
        let mut yields = 0..MAX_YIELDS;
        let mut has_evicted = false;
        for Lane(reader) in &READERS {
            while let word = reader.load(SeqCst)
                && word & ADDRESS == self.address()
            {
                match yields.next() {
                    Some(attempt) => raw::yield_cpu(attempt),
                    None => has_evicted |= self.evict(reader, word),
                }
            }
        }
        if has_evicted {
            self.index = Arc::new(self.index.duplicate());
        }
    }

    /// Gives a reader a share in the index, unless it has just left.
    fn evict(&self, reader: &AtomicUsize, word: usize) -> bool {
        let share = Arc::clone(&self.index);
        let is_evicted = reader.compare_exchange(word, word & !ADDRESS, SeqCst, SeqCst).is_ok();
        if is_evicted {
            std::mem::forget(share);
        }
        is_evicted
    }
}

impl Deref for SharedIndex {
    type Target = Index;

    fn deref(&self) -> &Index {
        &self.index
    }
}

impl DerefMut for SharedIndex {
    fn deref_mut(&mut self) -> &mut Index {
        self.close();
        Arc::get_mut(&mut self.index).expect("only an index that has been replaced is shared")
    }
}

impl Drop for SharedIndex {
    fn drop(&mut self) {
        self.close();
    }
}

pub(crate) enum Attempt<R> {
    Done(R),
    /// The index has stayed closed, or every lane is taken.
    Closed,
    /// What the work changed may or may not have been kept. The lock's holder may still be reading both of
    /// these, so drop them only after taking the lock.
    Evicted(Option<R>, Arc<Index>),
}

/// Runs `work` on the index and the userfaultfd's number, if the index is open or soon opens.
#[inline]
pub(crate) fn attempt<R>(work: impl Fn(&Index, RawFd) -> R) -> Attempt<R> {
    for yields in 0..YIELDS_FOR_OPENING {
        match attempt_once(&work) {
            Attempt::Closed => raw::yield_cpu(yields),
            outcome => return outcome,
        }
    }
    Attempt::Closed
}

#[inline]
fn attempt_once<R>(work: impl FnOnce(&Index, RawFd) -> R) -> Attempt<R> {
    let open = OPEN_INDEX.load(Relaxed);
    let enter = |reader: &'static AtomicUsize| {
        let free = reader.load(Relaxed) & !ADDRESS;
        let word = free.wrapping_add(ADDRESS + 1) | open;
        reader.compare_exchange(free, word, SeqCst, Relaxed).is_ok().then_some((reader, word))
    };
    let entered = (1..=ADDRESS).contains(&open).then(|| lanes::from_own(&READERS).find_map(enter));
    let Some((reader, word)) = entered.flatten() else { return Attempt::Closed };
    let index = ptr::with_exposed_provenance::<Index>(open);
    // SAFETY: the index was open after the lane was taken. Its owner will wait for the lane, or give it a share.
    let result =
        (OPEN_INDEX.load(SeqCst) == open).then(|| work(unsafe { &*index }, DESCRIPTOR.load(Relaxed)));
    match reader.compare_exchange(word, word & !ADDRESS, SeqCst, SeqCst) {
        Ok(_) => result.map_or(Attempt::Closed, Attempt::Done),
        // SAFETY: this is the share that `evict` forgot.
        Err(_) => Attempt::Evicted(result, unsafe { Arc::from_raw(index) }),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::spans::Content;

    #[test]
    fn readers_do_not_shut_each_other_out_and_those_that_do_not_leave_are_left_with_the_old_index() {
        let owned = RefCell::new(SharedIndex::new(Index::default()));
        owned.borrow_mut().insert(0..10, Content::vacant(10).into(), 0);
        owned.borrow_mut().reopen();
        assert!(matches!(attempt(|_, _| ()), Attempt::Closed));
        owned.borrow_mut().open(0);
        assert!(matches!(
            attempt(|_, _| attempt(|index, _| index.bytes())),
            Attempt::Done(Attempt::Done(10))
        ));
        let outer = attempt(|index, _| {
            let inner = attempt(|_, _| owned.borrow_mut().remove(&(0..4)).len());
            assert!(matches!(inner, Attempt::Evicted(Some(1), _)));
            owned.borrow_mut().reopen();
            assert!(matches!(attempt(|index, _| index.bytes()), Attempt::Done(6)));
            index.bytes()
        });
        let Attempt::Evicted(Some(10), old) = outer else { panic!("the outer reader was not evicted") };
        assert_eq!(Arc::strong_count(&old), 1);
    }
}
