//! A log that this process has made and is writing.

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustix::fs::{self, AtFlags, CWD, FallocateFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix_futex_sync::Mutex;

use crate::chunks::{CHUNK, Chunks};
use crate::directory::Descriptor;
use crate::header::{self, Checkpoint, Header, RING_START};
use crate::mapping::Mapping;
use crate::record::Ring;
use crate::{Directory, Error, Extent, Identity, LOG_NAME};

/// The bytes that a log has for each of its parts. Together they are under 2 GiB.
#[derive(Clone, Copy)]
pub struct Capacity {
    /// For records. It is a multiple of 8.
    pub ring: usize,
    /// For the data that they point to.
    pub chunks: usize,
}

impl Capacity {
    /// That of `tasio run --persist`. Its chunks hold a full backlog, and the 128 MiB that zIO may keep.
    pub const STANDARD: Self = Self { ring: 4 << 20, chunks: 192 << 20 };

    /// No append is taken while this many bytes await a digest.
    pub(crate) fn max_backlog(self) -> usize {
        self.chunks / 3
    }

    pub(crate) fn max_record(self) -> usize {
        (self.ring / 4).min(64 << 10)
    }

    fn chunk_area(self) -> Extent {
        let start = (RING_START + self.ring + self.max_record()).next_multiple_of(CHUNK);
        start..start + self.chunks.next_multiple_of(CHUNK)
    }
}

/// A mapped and locked log. Its positions only rise, and `head <= synced <= tail`.
pub struct Log {
    pub(crate) ring: Ring,
    pub(crate) chunks: Chunks,
    pub(crate) capacity: Capacity,
    /// The records before this have been digested for good.
    pub(crate) head: AtomicU64,
    pub(crate) synced: AtomicU64,
    /// Where the next record goes.
    pub(crate) tail: AtomicU64,
    /// Where the newest record starts. It is stored after `tail`.
    pub(crate) newest: AtomicU64,
    /// The bytes that the records between `head` and `tail` append.
    pub(crate) backlog: AtomicUsize,
    /// The kernel reports a failed write once and then calls its pages clean. So one thread syncs at a
    /// time, and a failure is for good.
    failure: Mutex<Option<Errno>>,
    pub(crate) identity: Identity,
    pub(crate) path: PathBuf,
}

/// A file with no name and all its blocks, so that a full disk is an error now and never a `SIGBUS`.
fn allocate(directory: &Directory, size: usize) -> Result<Descriptor, Error> {
    directory.check_file_system()?;
    let allocate = || {
        // Past the limit, `fallocate` would raise a fatal signal.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size as u64) {
            return Err(Errno::FBIG);
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = Descriptor::from(fs::openat(directory, c".", flags, Mode::RUSR | Mode::WUSR)?);
        rustix::io::retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), 0, size as u64))?;
        Ok(file)
    };
    allocate().map_err(|cause| Error::System("make room for the log in", directory.path.clone(), cause))
}

impl Log {
    /// Fails as [`Self::create`] would for want of room or rights, and leaves nothing behind.
    pub fn check_room(directory: &Directory, capacity: Capacity) -> Result<(), Error> {
        allocate(directory, capacity.chunk_area().end).map(drop)
    }

    /// Makes an empty log, mapped at the address that `place` gives for its size if that is free. It gets
    /// its name only when it is whole, durable and locked.
    pub fn create(
        directory: &Directory,
        capacity: Capacity,
        place: impl FnOnce(usize) -> usize,
    ) -> Result<Self, Error> {
        let area = capacity.chunk_area();
        let path = directory.path_of(LOG_NAME);
        let file = allocate(directory, area.end)?;
        let format = || {
            let mut salt = [0; 8];
            getrandom(&mut salt, GetRandomFlags::empty())?;
            let header = Header::new(u64::from_ne_bytes(salt), capacity.ring, area.end);
            let memory = Mapping::for_writing(file.as_fd(), area.end, place(area.end))?;
            header.write(&memory);
            header::write_mark(&memory, 0);
            Checkpoint::empty(0).write(&memory, || Ok::<_, Errno>(()))?;
            fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
            fs::fsync(&file)?;
            let unnamed = format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd());
            fs::linkat(CWD, unnamed, directory, LOG_NAME, AtFlags::SYMLINK_FOLLOW)?;
            fs::fsync(&file).and_then(|()| fs::fsync(directory))?;
            Ok((Ring::new(memory, &header), fs::fstat(&file)?.into()))
        };
        let (ring, identity) = format().map_err(|cause| match cause {
            Errno::EXIST => Error::InUse(directory.path.clone()),
            cause => Error::System("create", path.clone(), cause),
        })?;
        let [head, synced, tail, newest] = [0; 4].map(AtomicU64::new);
        let chunks = Chunks::new(area);
        let backlog = AtomicUsize::new(0);
        let failure = Mutex::new(None);
        Ok(Self { ring, chunks, capacity, head, synced, tail, newest, backlog, failure, identity, path })
    }

    /// Makes every record so far durable, with the bytes that it points to.
    ///
    /// The disk may take them in any order: a record that arrives before its bytes fails its checksum.
    pub fn sync(&self) -> Result<(), Error> {
        let wanted = self.tail.load(Acquire);
        self.exclusively(|| {
            if self.synced.load(Acquire) < wanted {
                let newest = self.newest.load(Acquire);
                let tail = self.tail.load(Acquire);
                self.ring.memory.sync(self.ring.memory.len())?;
                header::write_mark(&self.ring.memory, newest);
                self.synced.store(tail, Release);
            }
            Ok(())
        })
    }

    pub(crate) fn write_checkpoint(&self, checkpoint: &mut Checkpoint) -> Result<(), Error> {
        checkpoint.write(&self.ring.memory, || self.exclusively(|| self.ring.memory.sync(RING_START)))
    }

    fn exclusively(&self, sync: impl FnOnce() -> Result<(), Errno>) -> Result<(), Error> {
        let mut failure = self.failure.lock();
        *failure = failure.or_else(|| sync().err());
        failure.map_or(Ok(()), |cause| Err(Error::System("write", self.path.clone(), cause)))
    }

    /// Whether every record has been digested for good.
    pub fn is_empty(&self) -> bool {
        self.head.load(Acquire) == self.tail.load(Acquire)
    }

    /// Whether it is full enough that a digest should not wait.
    pub fn is_filling(&self) -> bool {
        let records = self.tail.load(Acquire).saturating_sub(self.head.load(Acquire));
        records > self.ring.size / 4 || self.backlog.load(Relaxed) > self.capacity.max_backlog() / 4
    }
}
