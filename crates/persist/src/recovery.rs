//! Finishing the work of a log whose process has gone.
//!
//! Everything is checked before anything is written, only the log's own bytes are written, and the log is
//! removed last. So recovery can be stopped anywhere and run again.

use std::os::fd::AsFd;
use std::path::PathBuf;

use rustix::fs::{self, FileType, FlockOperation, OFlags};
use rustix::io::Errno;

use crate::directory::{Descriptor, fingerprint, read_at};
use crate::header::{self, Checkpoint, Entry, Header};
use crate::mapping::Mapping;
use crate::record::Ring;
use crate::{Directory, Error, Extent, LOG_NAME};

/// What recovery did for one file.
#[derive(Debug, PartialEq, Eq)]
pub struct Restored {
    /// The file.
    pub path: PathBuf,
    /// The bytes that the log held for it, some of which it may have had already.
    pub bytes: u64,
}

/// What recovery did.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Recovered {
    /// The files that the log had appends for.
    pub files: Vec<Restored>,
    /// Whether the log ended in a record that was not whole, which was left out.
    pub was_torn: bool,
}

/// Puts every append that the directory's log holds into its file, and removes the log, if there is one.
pub fn recover(directory: &Directory) -> Result<Recovered, Error> {
    let path = directory.path_of(LOG_NAME);
    let failed = |cause| Error::System("open", path.clone(), cause);
    let log = match directory.open_file(LOG_NAME, OFlags::RDONLY) {
        Err(Errno::NOENT) => return Ok(Recovered::default()),
        opened => opened.map_err(failed)?,
    };
    match fs::flock(&log, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => return Err(Error::InUse(directory.path.clone())),
        locked => locked.map_err(failed)?,
    }
    let status = fs::fstat(&log).map_err(failed)?;
    if !directory.has_log(status.into()) {
        // Its last holder removed it while we were opening it.
        return recover(directory);
    }
    let len = usize::try_from(status.st_size).ok().filter(|&len| len != 0);
    let corrupt = |part: &str| Error::Corrupt(path.clone(), part.into());
    let memory =
        Mapping::for_reading(log.as_fd(), len.ok_or_else(|| corrupt("its length"))?).map_err(failed)?;
    let header = Header::read(&memory, &path)?;
    let checkpoint = Box::new(Checkpoint::read(&memory).ok_or_else(|| corrupt("its checkpoint"))?);
    let mark = header::read_mark(&memory, checkpoint.head.get()).ok_or_else(|| corrupt("its mark"))?;
    let ring = Ring::new(memory, &header);
    let (appends, end) =
        read_records(&ring, &checkpoint, mark).map_err(|position| corrupt(&format!("record {position}")))?;
    let files = checkpoint.files().iter().zip(appends).filter(|(_, extents)| !extents.is_empty());
    let repairs = files.map(|(entry, extents)| Repair::plan(directory, entry, &ring.memory, &extents));
    let repairs = repairs.collect::<Result<Vec<_>, _>>()?;
    let files = repairs.into_iter().map(Repair::carry_out).collect::<Result<_, _>>()?;
    directory.remove_log(status.into()).map(|()| Recovered { files, was_torn: ring.is_begun(end) })
}

/// The bytes that continue each of the checkpoint's files and the log's end, or where a record is corrupt.
///
/// The first record that fails its check ends the log, since no `fsync` can have covered a later one
/// without it. But if that record lies before the mark, it had been synced, and so is corrupt.
fn read_records(ring: &Ring, checkpoint: &Checkpoint, mark: u64) -> Result<(Vec<Vec<Extent>>, u64), u64> {
    let mut files = Vec::from_iter(checkpoint.files().iter().map(|entry| (entry.length.get(), Vec::new())));
    let mut position = checkpoint.head.get();
    while let Some(record) = ring.read(position) {
        let file = files.get_mut(record.file).filter(|(length, _)| *length == record.offset);
        let (length, extents) = file.ok_or(position)?;
        *length = record.end();
        position += record.len;
        extents.extend(record.extents);
    }
    let appends = files.into_iter().map(|(_, extents)| extents).collect();
    if position < mark { Err(position) } else { Ok((appends, position)) }
}

/// The new end of one file.
///
/// All of it is written, even what the file seems to have: after a failed sync, that may be in memory alone.
struct Repair<'a> {
    file: Descriptor,
    /// Bytes, and the offsets at which they belong, in rising order.
    pieces: Vec<(&'a [u8], u64)>,
    outcome: Restored,
}

impl<'a> Repair<'a> {
    fn plan(
        directory: &Directory,
        entry: &Entry,
        log: &'a Mapping,
        extents: &[Extent],
    ) -> Result<Self, Error> {
        let path = directory.path_of(entry.name());
        let start = entry.length.get();
        let failed = |cause| match cause {
            Errno::NOENT | Errno::NOTDIR | Errno::ISDIR | Errno::LOOP | Errno::XDEV => {
                Error::Changed(path.clone())
            }
            cause => Error::System("restore", path.clone(), cause),
        };
        let file = directory.open_file(entry.name(), OFlags::RDWR).map_err(failed)?;
        let status = fs::fstat(&file).map_err(failed)?;
        if !FileType::from_raw_mode(status.st_mode).is_file()
            || status.st_size.cast_unsigned() < start
            || entry.fingerprint != fingerprint(&file, start).map_err(failed)?
        {
            return Err(Error::Changed(path));
        }
        let (mut pieces, mut offset, mut buffer) = (Vec::new(), start, vec![0; 256 << 10]);
        for bytes in extents.iter().flat_map(|extent| log.bytes(extent.clone()).chunks(256 << 10)) {
            let found = read_at(&file, &mut buffer[..bytes.len()], offset).map_err(failed)?;
            // A power cut can leave zeros where a digest had been writing, and nothing else.
            if !bytes.starts_with(found)
                && found.iter().zip(bytes).any(|(&found, &byte)| found != byte && found != 0)
            {
                return Err(Error::Changed(path));
            }
            pieces.push((bytes, offset));
            offset += bytes.len() as u64;
        }
        Ok(Self { file, pieces, outcome: Restored { path, bytes: offset - start } })
    }

    fn carry_out(self) -> Result<Restored, Error> {
        let write = |&(mut bytes, mut offset): &(&[u8], u64)| {
            while !bytes.is_empty() {
                let count = rustix::io::pwrite(&self.file, bytes, offset)?;
                bytes = &bytes[count..];
                offset += count as u64;
            }
            Ok(())
        };
        match self.pieces.iter().try_for_each(write).and_then(|()| fs::fsync(&self.file)) {
            Ok(()) => Ok(self.outcome),
            Err(cause) => Err(Error::System("restore", self.outcome.path, cause)),
        }
    }
}
