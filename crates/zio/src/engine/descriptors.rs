//! The process's userfaultfds, and whether it may have any.

use std::os::fd::{AsFd, IntoRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tasio_interpose::hidden::HiddenFd;
use tasio_persist::Descriptor;

use super::status::Off;
use crate::mappings::move_safety::{self, Safety};
use crate::sys::{Userfault, userfault};

pub(super) static EVER_OPENED: AtomicBool = AtomicBool::new(false);

pub(super) struct Descriptors {
    pub(super) spans: HiddenFd,
    /// Present if the kernel reports forks. See [`userfault::open_fork_barrier`].
    pub(super) fork_barrier: Option<HiddenFd>,
}

/// Originals would take address space that the program may need, and count against the same limits.
pub(crate) fn is_memory_limited() -> bool {
    [Resource::As, Resource::Data].into_iter().any(|resource| getrlimit(resource).current.is_some())
}

/// A bare system call can close even a hidden descriptor, whose number is then not ours to close.
fn is_lost(descriptor: &HiddenFd) -> bool {
    Userfault(descriptor.as_fd()).probe() == Err(Errno::BADF)
}

fn check_limits() -> Result<(), Off> {
    // SAFETY: this only asks.
    let mode = unsafe { tasio_interpose::syscall!(SYS_prctl, libc::PR_GET_SECCOMP) };
    if mode.is_ok_and(|mode| mode != 0) && !tasio_interpose::inherited_a_filter() {
        return Err(Off::Seccomp);
    }
    if is_memory_limited() { Err(Off::Memory) } else { Ok(()) }
}

/// Whether the process could make spans, but would be told of no forks. It is left with no descriptor.
pub(super) fn would_miss_forks() -> bool {
    check_limits().is_ok()
        && matches!(userfault::open_fork_barrier().map(Descriptor::from), Err(Errno::PERM))
        && userfault::open(false).map(Descriptor::from).is_ok()
        && matches!(move_safety::of_kernel(), Safety::Safe | Safety::SafeUnlessAdvised)
}

impl Descriptors {
    /// Gives `None` during a shortage that may pass.
    pub(super) fn open() -> Result<Option<Self>, Off> {
        check_limits()?;
        // Opening comes before the check of the kernel, so that a process with no privilege reads nothing in `/sys`.
        let opened = match Self::open_both() {
            Ok(opened) => opened,
            Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => return Ok(None),
            Err(Errno::NOSYS | Errno::INVAL) => return Err(Off::Unsupported),
            Err(_) => return Err(Off::Refused),
        };
        match move_safety::of_kernel() {
            Safety::MayCrash => return Err(Off::Unsupported),
            Safety::MaySpin => return Err(Off::HugePages),
            Safety::Safe | Safety::SafeUnlessAdvised => EVER_OPENED.store(true, SeqCst),
        }
        Ok(Some(opened))
    }

    fn open_both() -> Result<Self, Errno> {
        let fork_barrier = match userfault::open_fork_barrier() {
            Ok(barrier) => Some(HiddenFd::new(barrier)?),
            Err(Errno::PERM) => None,
            Err(error) => return Err(error),
        };
        Ok(Self { spans: HiddenFd::new(userfault::open(fork_barrier.is_some())?)?, fork_barrier })
    }

    pub(super) fn kernel(&self) -> Userfault<'_> {
        Userfault(self.spans.as_fd())
    }

    pub(super) fn barrier(&self) -> Option<Userfault<'_>> {
        self.fork_barrier.as_ref().map(|barrier| Userfault(barrier.as_fd()))
    }

    /// Returns the descriptors if the program has closed neither. Otherwise it closes whichever is left.
    pub(super) fn unless_lost(self) -> Option<Self> {
        if !is_lost(&self.spans) && !self.fork_barrier.as_ref().is_some_and(is_lost) {
            return Some(self);
        }
        for lost in [self.spans].into_iter().chain(self.fork_barrier).filter(is_lost) {
            let _ = lost.into_owned().into_raw_fd();
        }
        None
    }
}
