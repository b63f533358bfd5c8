//! A hidden descriptor that is opened at load and used at exit, by whichever library gets there first.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crate::hidden::{self, HiddenFd};

#[derive(zerocopy::FromZeros)]
#[repr(C)]
pub(crate) struct ExitFd {
    /// One more than its hidden slot, or zero.
    slot: AtomicUsize,
    /// Its file's device and inode. A raw system call can close even a hidden descriptor.
    identity: [AtomicU64; 2],
    is_trusted: AtomicBool,
}

pub(crate) fn identity_of(file: BorrowedFd<'_>) -> Option<[u64; 2]> {
    rustix::fs::fstat(file).ok().map(|status| [status.st_dev, status.st_ino])
}

impl ExitFd {
    pub(crate) fn keep(&self, file: OwnedFd) {
        let Ok(slot) = HiddenFd::new(file).map(HiddenFd::leak) else { return };
        let identity = identity_of(hidden::in_slot(slot)).unwrap_or_default();
        for (stored, value) in self.identity.iter().zip(identity) {
            stored.store(value, SeqCst);
        }
        self.slot.store(slot + 1, SeqCst);
    }

    pub(crate) fn was_kept(&self) -> bool {
        self.slot.load(SeqCst) != 0
    }

    /// The descriptor, if it is still the one that was kept.
    pub(crate) fn get(&self) -> Option<BorrowedFd<'_>> {
        let identity = self.identity.each_ref().map(|part| part.load(SeqCst));
        let file = self.slot.load(SeqCst).checked_sub(1).map(hidden::in_slot);
        file.filter(|&file| self.is_trusted.load(SeqCst) || identity_of(file) == Some(identity))
    }

    /// Checks the descriptor for the last time, since a seccomp filter might kill the process for that.
    pub(crate) fn before_seccomp_filter(&self) {
        self.is_trusted.store(self.get().is_some(), SeqCst);
    }
}
