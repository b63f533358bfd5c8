//! Writing a record.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::record::{MAX_EXTENTS, Record, table_len};
use crate::{Extent, FileNumber, Lease, Log};

/// Some of an append's bytes. No part is empty.
pub enum Part<'a> {
    /// These bytes of a lease. The record only points to them.
    Leased(&'a Lease, Range<usize>),
    /// This many bytes from anywhere else, which are copied into the log.
    Other(usize),
}

impl Part<'_> {
    /// How many bytes it is.
    #[expect(clippy::len_without_is_empty, reason = "none is")]
    pub fn len(&self) -> usize {
        match self {
            Self::Leased(_, within) => within.len(),
            Self::Other(len) => *len,
        }
    }
}

/// Why an append was not logged. Nothing of it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A digest may make room.
    Full,
    /// It has more parts than a record can.
    TooManyParts,
    /// The bytes that were to be copied could not be read.
    Unreadable,
}

/// The one writer of a log's records.
pub struct Appender {
    log: Arc<Log>,
}

impl Appender {
    /// Starts writing a new log.
    pub fn new(log: Log) -> Self {
        Self { log: Arc::new(log) }
    }

    /// The log, for leases, syncs and a digester.
    pub fn log(&self) -> &Arc<Log> {
        &self.log
    }

    /// Logs that `parts` continue `file`, which is `offset` bytes long with its records so far.
    ///
    /// `copy` fills its argument with all the [`Part::Other`]s, one after another, and returns false if it cannot.
    pub fn append(
        &mut self,
        file: FileNumber,
        offset: u64,
        parts: &[Part<'_>],
        copy: impl FnOnce(&mut [u8]) -> bool,
    ) -> Result<(), Refusal> {
        let log = &self.log;
        let position = self.log.tail.load(Relaxed);
        let table = table_len(parts.len());
        let max_len = log.capacity.max_record();
        if parts.len() > MAX_EXTENTS || table > max_len {
            return Err(Refusal::TooManyParts);
        }
        let other =
            parts.iter().map(|part| if let Part::Other(len) = part { *len } else { 0 }).sum::<usize>();
        let is_inline = table + other <= max_len;
        let len = if is_inline { (table + other).next_multiple_of(8) } else { table } as u64;
        if position + len - log.head.load(Acquire) > log.ring.size
            || log.backlog.load(Relaxed) >= log.capacity.max_backlog()
        {
            return Err(Refusal::Full);
        }
        let lease = (!is_inline).then(|| Lease::take(log, other).ok_or(Refusal::Full)).transpose()?;
        let room = lease.as_ref().map_or(log.ring.place(position) + table, |lease| lease.extent.start);
        if other != 0 && !log.ring.memory.write(room..room + other, copy) {
            return Err(Refusal::Unreadable);
        }
        let record = Record { file: file.0, offset, extents: self.extents(parts, room), len };
        record.extents.iter().for_each(|extent| log.chunks.retain(extent));
        log.ring.write(position, &record);
        log.backlog.fetch_add(record.extents.iter().map(Extent::len).sum(), Relaxed);
        log.tail.store(position + len, Release);
        log.newest.store(position, Release);
        Ok(())
    }

    /// Where each part is, if the others have been copied to `room`.
    fn extents(&self, parts: &[Part<'_>], mut room: usize) -> Vec<Extent> {
        let extent = |part: &Part<'_>| match part {
            Part::Leased(lease, within) => {
                assert!(lease.is_of(&self.log) && within.end <= lease.extent.len());
                lease.extent.start + within.start..lease.extent.start + within.end
            }
            Part::Other(len) => {
                room += len;
                room - len..room
            }
        };
        parts.iter().map(extent).collect()
    }
}
