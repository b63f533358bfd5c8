//! Reads that go to the disk in batches, and finish in any order.

mod registry;
mod ring;

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Once};
use std::time::Duration;

use rustix::io::Errno;
use tasio::low::Waker;

use self::ring::ReadRing;
use crate::background::{Completions, Storage};
use crate::buffer::PieceBuffer;
use crate::files::OpenFile;

/// What direct I/O asks of offsets, lengths and addresses, on any common disk.
pub(crate) const ALIGNMENT: usize = 4 << 10;

/// The most reads and bytes that a thread has in flight, to each kind of storage. More would only queue at the disk, and hold memory meanwhile.
const MAX_READS: u32 = 64;
const MAX_BYTES: usize = 4 << 20;

/// The wait before another try at reads that the kernel had no memory to take.
const RETRY: Duration = Duration::from_millis(1);

pub(crate) struct Read {
    pub(crate) file: Arc<OpenFile>,
    pub(crate) offset: u64,
    pub(crate) buffer: PieceBuffer,
    /// The part of the buffer to fill.
    pub(crate) place: Range<usize>,
}

impl Read {
    /// The address of the part to fill.
    fn destination(&mut self) -> *mut u8 {
        let memory = self.buffer.as_mut_ptr();
        assert!(self.place.start <= self.place.end && self.place.end <= memory.len());
        memory.cast::<u8>().wrapping_add(self.place.start)
    }
}

/// A read, with the tag by which its owner identifies it.
struct PendingRead<T> {
    tag: T,
    read: Read,
    is_second_try: bool,
}

/// The reads that have been started and not yet returned, and their bytes.
#[derive(Default)]
struct InFlight {
    reads: u32,
    bytes: usize,
}

pub(crate) struct Disk<T> {
    ring: Option<ReadRing<T>>,
    /// For remote files, and for all if there is no ring.
    pool: Completions<(PendingRead<T>, io::Result<usize>)>,
    /// By [`Storage`].
    in_flight: [InFlight; 2],
}

impl<T: Send + 'static> Disk<T> {
    pub(crate) fn new(waker: Waker) -> Self {
        static WARNED: Once = Once::new();
        let warn = |error: &io::Error| {
            WARNED.call_once(|| {
                tracing::warn!(
                    "io_uring is refused ({error}), so a pool of threads makes the reads \
                     (see kernel.io_uring_disabled, and any seccomp filter)"
                );
            });
        };
        let ring = ReadRing::new(MAX_READS).inspect_err(warn).ok();
        Self { ring, pool: Completions::new(waker), in_flight: Default::default() }
    }

    /// A descriptor that becomes readable when a read finishes.
    pub(crate) fn completion_fd(&self) -> Option<BorrowedFd<'_>> {
        self.ring.as_ref().map(ReadRing::as_fd)
    }

    pub(crate) fn has_room(&self, storage: Storage) -> bool {
        let in_flight = &self.in_flight[storage as usize];
        in_flight.reads < MAX_READS && in_flight.bytes < MAX_BYTES
    }

    /// There must be [room](Self::has_room).
    pub(crate) fn start(&mut self, tag: T, read: Read) {
        self.enqueue(PendingRead { tag, read, is_second_try: false });
    }

    fn enqueue(&mut self, job: PendingRead<T>) {
        let storage = job.read.file.storage;
        let in_flight = &mut self.in_flight[storage as usize];
        in_flight.reads += 1;
        in_flight.bytes += job.read.place.len();
        if let (Some(ring), Storage::Local) = (&mut self.ring, storage) {
            return ring.push(job);
        }
        let completer = self.pool.completer();
        storage.run(move || completer.complete(read_now(job)));
    }

    pub(crate) fn submit(&mut self) {
        if let Some(ring) = &mut self.ring {
            ring.submit();
        }
    }

    /// For how long the thread may sleep on [`Self::completion_fd`].
    pub(crate) fn longest_wait(&mut self) -> Duration {
        if self.ring.as_mut().is_some_and(ReadRing::has_finished) {
            Duration::ZERO
        } else if self.ring.as_mut().is_some_and(ReadRing::has_unsubmitted) {
            RETRY
        } else {
            Duration::MAX
        }
    }

    /// Takes a finished read, with its tag and how many bytes it read.
    pub(crate) fn next_finished(&mut self) -> Option<(T, Read, io::Result<usize>)> {
        loop {
            let (job, outcome) = self.ring.as_mut().and_then(ReadRing::pop).or_else(|| self.pool.pop())?;
            let in_flight = &mut self.in_flight[job.read.file.storage as usize];
            in_flight.reads -= 1;
            in_flight.bytes -= job.read.place.len();
            // A file system may take O_DIRECT, and then want a wider alignment than ours.
            let is_refused =
                outcome.as_ref().is_err_and(|error| Errno::from_io_error(error) == Some(Errno::INVAL));
            if is_refused && !job.is_second_try && job.read.file.use_page_cache().is_ok() {
                self.enqueue(PendingRead { is_second_try: true, ..job });
            } else {
                return Some((job.tag, job.read, outcome));
            }
        }
    }

    /// Unregisters the blocks of memory that have been freed.
    pub(crate) fn unregister_freed(&mut self) {
        if let Some(ring) = &mut self.ring {
            ring.unregister_freed();
        }
    }
}

fn read_now<T>(mut job: PendingRead<T>) -> (PendingRead<T>, io::Result<usize>) {
    let start = job.read.destination();
    let Read { file, offset, place, .. } = &job.read;
    let outcome = rustix::io::retry_on_intr(|| {
        // SAFETY: the destination has room for the part, and nothing refers to it meanwhile.
        let count =
            unsafe { libc::pread(file.as_fd().as_raw_fd(), start.cast(), place.len(), offset.cast_signed()) };
        usize::try_from(count)
            .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
    });
    // The worker checks a local file itself, once all of it has been read.
    let check = |count| {
        if file.storage == Storage::Local { Ok(count) } else { file.check_unchanged().map(|()| count) }
    };
    let outcome = outcome.map_err(io::Error::from).and_then(check);
    (job, outcome)
}
