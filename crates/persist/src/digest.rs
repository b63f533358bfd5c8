//! Moving a live log's appends into their files.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};

use crate::directory::{Descriptor, fingerprint};
use crate::header::{Checkpoint, Entry, MAX_FILES};
use crate::record::Record;
use crate::{Directory, Error, Extent, Identity, Log};

/// Names a file to the [`Appender`](crate::Appender), until the digester [releases](Digester::release) it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileNumber(pub(crate) usize);

struct OpenFile {
    /// Open for appending, so that bytes which something else has added are never overwritten.
    file: Descriptor,
    /// Its length with what has been written to it, which after an error may be part of a record.
    length: u64,
    is_dirty: bool,
}

/// The one reader of a live log's records.
///
/// An error loses nothing. A call that could not write, as on a full disk, may be tried again. After one
/// that could not sync, every call fails and the log is left for recovery.
pub struct Digester {
    log: Arc<Log>,
    directory: Directory,
    checkpoint: Box<Checkpoint>,
    /// In the order of the checkpoint's files.
    open_files: Vec<OpenFile>,
    /// The records before this position are in their files, though perhaps not durably.
    written: u64,
    /// The extents of the written records that the checkpoint has yet to pass.
    held: Vec<Extent>,
    has_seen_outside_change: bool,
    failed_sync: Option<Error>,
}

impl Digester {
    /// Starts on a new log in that directory.
    pub fn new(log: Arc<Log>, directory: Directory) -> Self {
        Self {
            log,
            directory,
            checkpoint: Checkpoint::empty(0),
            open_files: Vec::new(),
            written: 0,
            held: Vec::new(),
            has_seen_outside_change: false,
            failed_sync: None,
        }
    }

    /// The log.
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// Readies the file at `name`, a path from the directory, for appends through the log. Gives its number
    /// and length, or `None` if it is not that file, cannot be opened or synced, or is one too many.
    pub fn add(&mut self, name: &[u8], identity: Identity) -> Result<Option<(FileNumber, u64)>, Error> {
        let has_room = self.open_files.len() < MAX_FILES && !self.has_seen_outside_change();
        let Some((entry, open_file)) = has_room.then(|| self.open(name, identity)).flatten() else {
            return Ok(None);
        };
        let added = (FileNumber(self.open_files.len()), open_file.length);
        self.checkpoint.push(entry);
        self.open_files.push(open_file);
        self.digest().map(|()| Some(added))
    }

    /// Whether anybody has a lock of any kind on the file at `name`. The process's own record locks count only
    /// if the calling thread has a descriptor table of its own, and would otherwise be lost.
    pub fn is_locked(&self, name: &[u8]) -> bool {
        self.directory.open_file(name, OFlags::RDONLY).is_ok_and(|file| {
            // The only way to ask about `flock` is to try it. Closing the file releases it again.
            matches!(fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)), Ok(Some(_)))
                || fs::flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK)
        })
    }

    fn open(&self, name: &[u8], identity: Identity) -> Option<(Entry, OpenFile)> {
        let file = self.directory.open_file(name, OFlags::RDWR | OFlags::APPEND).ok()?;
        let status = fs::fstat(&file).ok().filter(|&status| identity == status.into())?;
        fs::fsync(&file).and_then(|()| self.directory.sync_way_to(name)).ok()?;
        Some((Entry::new(name)?, OpenFile { file, length: status.st_size.cast_unsigned(), is_dirty: true }))
    }

    /// Writes every record so far to its file, where reads then see it.
    pub fn catch_up(&mut self) -> Result<(), Error> {
        self.failed_sync.clone().map_or(Ok(()), Err)?;
        // Whatever a power cut makes of the file's new end, recovery then has the true bytes.
        self.log.sync()?;
        let end = self.log.synced.load(Acquire);
        while self.written < end {
            let record =
                self.log.ring.read(self.written).filter(|record| record.file < self.open_files.len());
            let corrupt = || Error::Corrupt(self.log.path.clone(), format!("record {}", self.written));
            let record = record.ok_or_else(corrupt)?;
            self.write(&record).map_err(|cause| self.failure(record.file, cause))?;
            self.written += record.len;
            self.held.extend(record.extents);
        }
        Ok(())
    }

    fn write(&mut self, record: &Record) -> Result<(), Errno> {
        let open_file = &mut self.open_files[record.file];
        let memory = &self.log.ring.memory;
        self.has_seen_outside_change |=
            fs::fstat(&open_file.file)?.st_size.cast_unsigned() != open_file.length;
        let mut slices =
            Vec::from_iter(record.extents.iter().map(|at| IoSlice::new(memory.bytes(at.clone()))));
        let mut rest = &mut slices[..];
        IoSlice::advance_slices(&mut rest, usize::try_from(open_file.length - record.offset).unwrap_or(0));
        while !rest.is_empty() {
            let count = rustix::io::writev(&open_file.file, rest)?;
            IoSlice::advance_slices(&mut rest, Some(count).filter(|&count| count != 0).ok_or(Errno::IO)?);
            open_file.length += count as u64;
            open_file.is_dirty = true;
        }
        Ok(())
    }

    /// Catches up, makes the files durable, and frees the records and their chunks.
    pub fn digest(&mut self) -> Result<(), Error> {
        self.settle_files()?;
        self.checkpoint.head = self.written.into();
        self.advance()
    }

    /// Digests, and makes the files plain again: recovery will not look at them.
    pub fn release(&mut self) -> Result<(), Error> {
        self.settle_files()?;
        self.checkpoint = Checkpoint::empty(self.written);
        self.open_files.clear();
        self.advance()
    }

    /// Takes the log out of the directory, if it is empty. Leases keep their bytes.
    pub fn remove_log_if_empty(&self) -> Result<(), Error> {
        if self.log.is_empty() { self.directory.remove_log(self.log.identity) } else { Ok(()) }
    }

    fn settle_files(&mut self) -> Result<(), Error> {
        self.catch_up()?;
        for index in 0..self.open_files.len() {
            let OpenFile { file, length, is_dirty } = &mut self.open_files[index];
            if std::mem::take(is_dirty) {
                let length = *length;
                let sum = fs::fdatasync(&file).and_then(|()| fingerprint(file, length));
                let sum = sum.map_err(|cause| self.failure(index, cause));
                // The kernel reports a lost write only once.
                let sum = sum.inspect_err(|error| self.failed_sync = Some(error.clone()))?;
                let entry = &mut self.checkpoint.entries[index];
                entry.length = length.into();
                entry.fingerprint = sum.into();
            }
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<(), Error> {
        self.log.write_checkpoint(&mut self.checkpoint)?;
        self.log.backlog.fetch_sub(self.held.iter().map(Extent::len).sum(), Relaxed);
        self.held.drain(..).for_each(|extent| self.log.chunks.release(&extent));
        self.log.head.store(self.written, Release);
        Ok(())
    }

    /// Whether something else has changed the length of one of the files, or taken the log away. Recovery
    /// cannot be relied on then, so nothing more should be logged.
    pub fn has_seen_outside_change(&self) -> bool {
        self.has_seen_outside_change || !self.directory.has_log(self.log.identity)
    }

    fn failure(&self, file: usize, cause: Errno) -> Error {
        Error::System("write", self.directory.path_of(self.checkpoint.files()[file].name()), cause)
    }
}
