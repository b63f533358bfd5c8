//! Telling a library's own calls from the program's.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};

crate::initial_exec! {
    static INSIDE: AtomicBool;
}

/// Marks this thread as inside this library until dropped. Each library has its own mark.
pub struct Guard(PhantomData<*const ()>);

impl Guard {
    /// `None` if the thread is inside already: the library called one of its own exports, or a signal
    /// handler interrupted it.
    #[inline(always)]
    pub fn enter() -> Option<Self> {
        if Self::is_held() {
            return None;
        }
        INSIDE.with(|inside| inside.store(true, Relaxed));
        compiler_fence(SeqCst);
        Some(Self(PhantomData))
    }

    /// Whether this thread is inside the library.
    #[inline(always)]
    pub fn is_held() -> bool {
        INSIDE.with(|inside| inside.load(Relaxed))
    }
}

impl Drop for Guard {
    #[inline(always)]
    fn drop(&mut self) {
        compiler_fence(SeqCst);
        INSIDE.with(|inside| inside.store(false, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_enters_once_and_does_not_keep_others_out() {
        let guard = Guard::enter().unwrap();
        assert!(Guard::enter().is_none());
        assert!(std::thread::spawn(|| Guard::enter().is_some()).join().unwrap());
        drop(guard);
        assert!(Guard::enter().is_some());
    }
}
