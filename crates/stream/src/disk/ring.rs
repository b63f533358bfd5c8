//! An io_uring that owns its reads, so that no buffer is reused while the kernel may write to it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use io_uring::{IoUring, opcode, types};
use slab::Slab;

use super::registry::Registry;
use super::{PendingRead, Read};

pub(super) struct ReadRing<T> {
    ring: IoUring,
    registry: Registry,
    jobs: Slab<PendingRead<T>>,
}

impl<T> ReadRing<T> {
    /// A ring for up to `max` reads at a time.
    pub(super) fn new(max: u32) -> io::Result<Self> {
        // A finished read then waits for the thread's next system call, and does not interrupt it (Linux 5.19).
        let ring = IoUring::builder().setup_coop_taskrun().build(max).or_else(|_| IoUring::new(max))?;
        Ok(Self { registry: Registry::new(&ring.submitter()), ring, jobs: Slab::new() })
    }

    pub(super) fn push(&mut self, mut job: PendingRead<T>) {
        let start = job.read.destination();
        let Read { file, offset, buffer, place } = &job.read;
        let fd = types::Fd(file.as_fd().as_raw_fd());
        let index = self.registry.index_of(&self.ring.submitter(), buffer);
        let len = u32::try_from(place.len()).expect("buffers are small");
        let entry = match index {
            Some(index) => opcode::ReadFixed::new(fd, start, len, index).offset(*offset).build(),
            None => opcode::Read::new(fd, start, len).offset(*offset).build(),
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

    pub(super) fn pop(&mut self) -> Option<(PendingRead<T>, io::Result<usize>)> {
        let entry = self.ring.completion().next()?;
        let job = self.jobs.remove(usize::try_from(entry.user_data()).expect("it is a key"));
        Some((
            job,
            usize::try_from(entry.result()).map_err(|_| io::Error::from_raw_os_error(-entry.result())),
        ))
    }

    pub(super) fn unregister_freed(&mut self) {
        self.registry.unregister_freed(&self.ring.submitter());
    }
}

impl<T> AsFd for ReadRing<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns this descriptor for as long as it lasts.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl<T> Drop for ReadRing<T> {
    /// Closing a ring does not wait for its reads, so their buffers must never be reused.
    fn drop(&mut self) {
        self.jobs.drain().for_each(std::mem::forget);
    }
}
