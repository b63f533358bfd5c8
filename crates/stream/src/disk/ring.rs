//! An io_uring that owns its reads, so that no buffer is reused while the kernel may write to it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use io_uring::{IoUring, opcode, types};
use rustix::io::Errno;
use slab::Slab;

use super::Read;
use super::registry::Registry;

pub(super) struct Ring<J> {
    ring: IoUring,
    registry: Registry,
    jobs: Slab<J>,
}

impl<J: AsMut<Read>> Ring<J> {
    /// One for up to `most` reads at a time.
    pub(super) fn new(most: u32) -> io::Result<Self> {
        // A finished read then waits for the thread's next system call, and does not interrupt it (Linux 5.19).
        let ring = IoUring::builder().setup_coop_taskrun().build(most).or_else(|_| IoUring::new(most))?;
        Ok(Self { registry: Registry::new(&ring.submitter()), ring, jobs: Slab::new() })
    }

    pub(super) fn push(&mut self, mut job: J) {
        let start = job.as_mut().destination();
        let Read { title, offset, buffer, place } = job.as_mut();
        let (file, index) =
            (types::Fd(title.as_fd().as_raw_fd()), self.registry.index_of(&self.ring.submitter(), buffer));
        let len = u32::try_from(place.len()).expect("buffers are small");
        let entry = match index {
            Some(index) => opcode::ReadFixed::new(file, start, len, index).offset(*offset).build(),
            None => opcode::Read::new(file, start, len).offset(*offset).build(),
        };
        let entry = entry.user_data(self.jobs.insert(job) as u64);
        // SAFETY: `jobs` keeps the file open, and the buffer in place and untouched, until the read has finished.
        unsafe { self.ring.submission().push(&entry) }.expect("the caller keeps within the ring's size");
    }

    /// What the kernel does not take stays for the next call.
    pub(super) fn submit(&mut self) {
        if self.has_unsubmitted() {
            let _ = self.ring.submit();
        }
    }

    pub(super) fn has_unsubmitted(&mut self) -> bool {
        !self.ring.submission().is_empty()
    }

    pub(super) fn has_finished(&mut self) -> bool {
        !self.ring.completion().is_empty()
    }

    pub(super) fn pop(&mut self) -> Option<(J, Result<usize, Errno>)> {
        let entry = self.ring.completion().next()?;
        let job = self.jobs.remove(usize::try_from(entry.user_data()).expect("it is a key"));
        Some((job, usize::try_from(entry.result()).map_err(|_| Errno::from_raw_os_error(-entry.result()))))
    }

    pub(super) fn tidy(&mut self) {
        self.registry.tidy(&self.ring.submitter());
    }
}

impl<J> AsFd for Ring<J> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns this descriptor for as long as it lasts.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl<J> Drop for Ring<J> {
    /// Closing a ring does not wait for its reads, so their buffers must never be reused.
    fn drop(&mut self) {
        self.jobs.drain().for_each(std::mem::forget);
    }
}
