//! One append: which file, at which offset, and where in the log its bytes are.
//!
//! A *position* counts the bytes of all records so far. A record starts at its position modulo the ring's
//! size, and is never split: one that starts near the end runs on into spare room behind the ring.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Extent;
use crate::header::{Header, RING_START};
use crate::mapping::Mapping;

/// `IOV_MAX`, so that one call digests a record.
pub(crate) const MAX_EXTENTS: usize = 1024;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RecordHeader {
    /// Of the fields below, the table of extents, and the bytes that they point to.
    checksum: U32,
    file: U16,
    extents: U16,
    salted_position: U64,
    offset: U64,
    /// Of the whole record, with any bytes that follow its table.
    len: U64,
}

/// An extent's start and length.
type Row = [U32; 2];

/// The length of a record's header and table.
pub(crate) fn table_len(extents: usize) -> usize {
    size_of::<RecordHeader>() + extents * size_of::<Row>()
}

pub(crate) struct Record {
    /// An index into the checkpoint's files.
    pub(crate) file: usize,
    pub(crate) offset: u64,
    pub(crate) extents: Vec<Extent>,
    /// How far it is to the next record.
    pub(crate) len: u64,
}

impl Record {
    /// The file's length after it.
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.extents.iter().map(|extent| extent.len() as u64).sum::<u64>()
    }
}

/// The log's file, seen as records.
pub(crate) struct Ring {
    pub(crate) memory: Mapping,
    salt: u64,
    pub(crate) size: u64,
}

impl Ring {
    pub(crate) fn new(memory: Mapping, header: &Header) -> Self {
        Self { memory, salt: header.salt.get(), size: header.ring.get() }
    }

    /// Where in the file the record at `position` starts.
    pub(crate) fn place(&self, position: u64) -> usize {
        usize::try_from(position % self.size).unwrap_or(usize::MAX).saturating_add(RING_START)
    }

    fn sum(&self, place: usize, extents: &[Extent]) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        sum.update(self.memory.bytes(place + 4..place + table_len(extents.len())));
        extents.iter().for_each(|extent| sum.update(self.memory.bytes(extent.clone())));
        sum.finalize()
    }

    /// Writes a record whose bytes are in place, and flushes it and them.
    #[expect(clippy::cast_possible_truncation, reason = "a log is under 4 GiB, and the counts are capped")]
    pub(crate) fn write(&self, position: u64, record: &Record) {
        let place = self.place(position);
        let header = RecordHeader {
            checksum: U32::ZERO,
            file: (record.file as u16).into(),
            extents: (record.extents.len() as u16).into(),
            salted_position: (position ^ self.salt).into(),
            offset: record.offset.into(),
            len: record.len.into(),
        };
        let table = place..place + table_len(record.extents.len());
        self.memory.write(table.clone(), |bytes| {
            let (first, rows) = bytes.split_at_mut(size_of::<RecordHeader>());
            first.copy_from_slice(header.as_bytes());
            for (row, extent) in rows.chunks_exact_mut(size_of::<Row>()).zip(&record.extents) {
                let fields = [extent.start, extent.len()].map(|field| U32::new(field as u32));
                row.copy_from_slice(fields.as_bytes());
            }
        });
        let sum = self.sum(place, &record.extents);
        self.memory.write(place..place + 4, |bytes| bytes.copy_from_slice(&sum.to_le_bytes()));
        record.extents.iter().cloned().chain([table]).for_each(|extent| self.memory.flush(extent));
    }

    /// The record at `position`, if it and all the bytes that it points to are whole.
    pub(crate) fn read(&self, position: u64) -> Option<Record> {
        let header = self.header_at(position)?;
        let table = self.within(self.place(position), table_len(header.extents.get().into()))?;
        let len = header.len.get();
        let is_plausible = (table.len() as u64..=self.size).contains(&len)
            && position.checked_add(len).is_some()
            && i64::try_from(header.offset.get()).is_ok();
        let rows = <[Row]>::ref_from_bytes(&self.memory.bytes(table)[size_of::<RecordHeader>()..]).ok();
        let extent_of = |[start, len]: &Row| self.within(start.get() as usize, len.get() as usize);
        let extents = rows.filter(|_| is_plausible)?.iter().map(extent_of).collect::<Option<_>>()?;
        let record = Record { file: header.file.get().into(), offset: header.offset.get(), extents, len };
        (header.checksum == self.sum(self.place(position), &record.extents)).then_some(record)
    }

    /// Whether the writing of a record at `position` had begun.
    pub(crate) fn is_begun(&self, position: u64) -> bool {
        self.header_at(position).is_some()
    }

    fn within(&self, start: usize, len: usize) -> Option<Extent> {
        Some(start..start.checked_add(len)?).filter(|extent| extent.end <= self.memory.len())
    }

    fn header_at(&self, position: u64) -> Option<RecordHeader> {
        let bytes = self.memory.bytes(self.within(self.place(position), size_of::<RecordHeader>())?);
        let header = RecordHeader::read_from_bytes(bytes).ok()?;
        (header.salted_position == position ^ self.salt).then_some(header)
    }
}
