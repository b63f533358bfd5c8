//! The first 12 KiB of a log: its header, its mark, and the two copies of its checkpoint.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::mapping::Mapping;
use crate::{Error, Extent};

const MAGIC: [u8; 8] = *b"tasiolog";
const VERSION: u32 = 1;

/// In a sector of its own, since it is rewritten and the header never is.
const MARK: Extent = 512..520;
const CHECKPOINTS: [usize; 2] = [4096, 8192];
pub(crate) const RING_START: usize = 12288;

/// How many files a log can have at once.
pub const MAX_FILES: usize = 8;
const MAX_NAME: usize = 488;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    magic: [u8; 8],
    version: U32,
    /// Of the fields below.
    checksum: U32,
    /// Random, so that input left in the ring cannot pass for a record.
    pub(crate) salt: U64,
    pub(crate) ring: U64,
    size: U64,
}

impl Header {
    pub(crate) fn new(salt: u64, ring: usize, size: usize) -> Self {
        let [salt, ring, size] = [salt, ring as u64, size as u64].map(U64::new);
        let header = Self { magic: MAGIC, version: VERSION.into(), checksum: U32::ZERO, salt, ring, size };
        Self { checksum: header.sum().into(), ..header }
    }

    fn sum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[16..])
    }

    pub(crate) fn read(log: &Mapping, path: &Path) -> Result<Self, Error> {
        let corrupt = |part: &str| Error::Corrupt(path.into(), part.into());
        let header = Self::read_from_bytes(log.bytes(0..size_of::<Self>().min(log.len()))).ok();
        let header = header.filter(|header| header.magic == MAGIC).ok_or_else(|| corrupt("its header"))?;
        if header.version != VERSION {
            return Err(Error::Version(path.into(), header.version.get()));
        }
        if header.checksum != header.sum() || header.ring == 0 {
            return Err(corrupt("its header"));
        }
        let is_whole = header.size == log.len() as u64 && log.len() > RING_START;
        is_whole.then_some(header).ok_or_else(|| corrupt("its length"))
    }

    pub(crate) fn write(&self, log: &Mapping) {
        log.write(0..size_of::<Self>(), |bytes| bytes.copy_from_slice(self.as_bytes()));
        log.flush(0..size_of::<Self>());
    }
}

/// The low half of a position, below its checksum.
#[expect(clippy::cast_possible_truncation, reason = "see above")]
fn mark_for(position: u64) -> u64 {
    let low = position as u32;
    u64::from(crc32fast::hash(&low.to_le_bytes())) << 32 | u64::from(low)
}

/// Notes that the record at `position`, and so every earlier one, has been synced. The mark itself may reach
/// the disk late, and then only claims less.
pub(crate) fn write_mark(log: &Mapping, position: u64) {
    log.word(MARK.start).store(mark_for(position).to_le(), Relaxed);
    log.flush(MARK);
}

/// The marked position, which is within 2 GiB of `head`, unless the mark is corrupt.
#[expect(clippy::cast_possible_truncation, reason = "only the low halves are compared")]
pub(crate) fn read_mark(log: &Mapping, head: u64) -> Option<u64> {
    let mark = U64::read_from_bytes(log.bytes(MARK)).map_or(0, U64::get);
    let position = head.saturating_add_signed((mark.wrapping_sub(head) as i32).into());
    (mark == mark_for(mark)).then_some(position)
}

/// A file whose appends go through the log.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Entry {
    /// How much of it is durable. Its records continue from there.
    pub(crate) length: U64,
    pub(crate) fingerprint: U32,
    name_len: U32,
    name: [u8; MAX_NAME],
}

impl Entry {
    /// Gives `None` for a name that is too long.
    pub(crate) fn new(name: &[u8]) -> Option<Self> {
        let mut entry = Self { name_len: u32::try_from(name.len()).ok()?.into(), ..Self::new_zeroed() };
        entry.name.get_mut(..name.len())?.copy_from_slice(name);
        Some(entry)
    }

    /// Its path from the directory.
    pub(crate) fn name(&self) -> &[u8] {
        self.name.get(..self.name_len.get() as usize).unwrap_or_default()
    }
}

/// Where recovery starts.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Checkpoint {
    /// Of all the other fields.
    checksum: U32,
    count: U32,
    /// The position of the first record that may not be durable in its file.
    pub(crate) head: U64,
    pub(crate) entries: [Entry; MAX_FILES],
}

impl Checkpoint {
    pub(crate) fn empty(head: u64) -> Box<Self> {
        Box::new(Self { head: head.into(), ..Self::new_zeroed() })
    }

    pub(crate) fn files(&self) -> &[Entry] {
        self.entries.get(..self.count.get() as usize).unwrap_or_default()
    }

    /// Adds a file. The caller has checked that there is room.
    pub(crate) fn push(&mut self, entry: Entry) {
        self.entries[self.count.get() as usize] = entry;
        self.count += 1;
    }

    fn sum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[4..])
    }

    /// Reads the first whole copy. The first copy is written first, so it is never the older. The older one is safe
    /// too, since its records are kept until it has been replaced.
    pub(crate) fn read(log: &Mapping) -> Option<Self> {
        let copy = |start| Self::read_from_bytes(log.bytes(start..start + size_of::<Self>())).ok();
        let mut copies = CHECKPOINTS.into_iter().filter_map(copy);
        copies.find(|copy| copy.checksum == copy.sum())
    }

    /// Writes one copy and then the other, with `sync` after each, so that a crash tears at most one.
    pub(crate) fn write<E>(&mut self, log: &Mapping, sync: impl Fn() -> Result<(), E>) -> Result<(), E> {
        self.checksum = self.sum().into();
        CHECKPOINTS.into_iter().try_for_each(|start| {
            log.write(start..start + size_of::<Self>(), |bytes| bytes.copy_from_slice(self.as_bytes()));
            log.flush(start..start + size_of::<Self>());
            sync()
        })
    }
}
