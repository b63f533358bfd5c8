//! What a process counts about its TCP connections, whichever way they go.
//!
//! The table has a row for each descriptor number, so threads that use different connections write different cache lines.
//! A row's counts only grow, over all the connections that have had its number. The process's totals are their sums.

mod cause;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

pub use self::cause::{Cause, OptionName, REASONS};
use crate::{ABI_VERSION, Shareable};

/// What carries a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// The kernel.
    Kernel = 1,
    /// Shared memory, within the host.
    Spliced,
    /// The service, which has taken it over through its device.
    TakenOver,
    /// The service, which has opened it.
    Carried,
}

/// The messages and bytes that a program has moved. A message is a call that moved any bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Moved {
    pub messages_received: u64,
    pub bytes_received: u64,
    pub messages_sent: u64,
    pub bytes_sent: u64,
}

impl Moved {
    fn of([messages_received, bytes_received, messages_sent, bytes_sent]: [u64; 4]) -> Self {
        Self { messages_received, bytes_received, messages_sent, bytes_sent }
    }

    /// Combines each count with the same one of `other`.
    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        let counts = |it: Self| [it.messages_received, it.bytes_received, it.messages_sent, it.bytes_sent];
        Self::of(std::array::from_fn(|index| combine(counts(self)[index], counts(other)[index])))
    }

    /// Adds `other` to it.
    pub fn add(&mut self, other: Self) {
        *self = self.zip(other, u64::saturating_add);
    }

    /// What has been moved since `before`.
    pub fn since(self, before: Self) -> Self {
        self.zip(before, u64::saturating_sub)
    }

    /// The messages in both directions.
    pub fn messages(self) -> u64 {
        self.messages_received.saturating_add(self.messages_sent)
    }

    /// The bytes in both directions.
    pub fn bytes(self) -> u64 {
        self.bytes_received.saturating_add(self.bytes_sent)
    }
}

/// Tells an accelerated connection from the others of its process: its two ports, and a hash of its two addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConnectionKey(u64);

impl ConnectionKey {
    /// That of the connection between these addresses.
    pub fn of(local: SocketAddr, remote: SocketAddr) -> Self {
        let octets = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let fnv = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let hash = [local, remote].into_iter().flat_map(octets).fold(0x811c_9dc5, fnv);
        Self(u64::from(local.port()) << 48 | u64::from(remote.port()) << 32 | u64::from(hash))
    }

    /// The local port and the remote one.
    pub fn ports(self) -> [u64; 2] {
        [self.0 >> 48, self.0 >> 32 & 0xffff]
    }
}

/// How a connection stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// What carries it.
    pub path: Path,
    /// Why, if that is the kernel.
    pub cause: Cause,
    /// Which it is, if it has ever been accelerated.
    pub key: Option<ConnectionKey>,
}

impl Status {
    fn decode(word: u64, key: u64) -> Option<Self> {
        let paths = [Path::Kernel, Path::Spliced, Path::TakenOver, Path::Carried];
        let path = paths.into_iter().find(|&path| path as u64 == word & 0xff & !COPY)?;
        Some(Self { path, cause: Cause(word & !0xff), key: (key != 0).then_some(ConnectionKey(key)) })
    }
}

#[derive(FromBytes)]
#[repr(C)]
struct Row<Word> {
    moved: [Word; 4],
    /// The path and the cause, or zero while the number stands for no connection.
    status: Word,
    key: Word,
    moved_at_open: [Word; 4],
    _padding: [Word; 6],
}

#[derive(FromBytes)]
#[repr(C)]
struct Header<Word> {
    magic: Word,
    /// No row from this one on has been used.
    end: Word,
    _rest_of_line: [Word; 6],
    takeovers: Word,
    give_backs: [Word; REASONS.len()],
    fallbacks: [Word; REASONS.len()],
    _padding: [Word; 55 - 2 * REASONS.len()],
}

/// The bit of a status which says that another row, here or in another process, is to count the fallback.
const COPY: u64 = 0x80;
const MAGIC: u64 = u64::from_le_bytes(*b"tasi\0\0\0\0") | (ABI_VERSION as u64) << 32;
const ROWS: usize = (Stats::LEN - size_of::<Header<u64>>()) / size_of::<Row<u64>>();

/// The table, as its process writes it.
#[repr(C)]
pub struct Stats {
    header: Header<AtomicU64>,
    rows: [Row<AtomicU64>; ROWS],
}

// SAFETY: `repr(C)`, and atomics alone.
unsafe impl Shareable for Stats {}

fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    from.iter().zip(to).for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
}

impl Stats {
    /// Its size. It takes memory only as far as it is used.
    pub const LEN: usize = 8 << 20;

    #[inline(always)]
    fn open_row(&self, fd: i32) -> Option<&Row<AtomicU64>> {
        let index = u64::from(fd.cast_unsigned());
        let row =
            self.rows.get(fd.cast_unsigned() as usize).filter(|_| index < self.header.end.load(Relaxed))?;
        (row.status.load(Relaxed) != 0).then_some(row)
    }

    /// Whether the number stands for a connection.
    #[inline(always)]
    pub fn is_open(&self, fd: i32) -> bool {
        self.open_row(fd).is_some()
    }

    /// Counts a message on a connection. Two threads that write to one number at once may count one message between them,
    /// which spares all others a locked instruction.
    #[inline(always)]
    pub fn count(&self, fd: i32, is_sent: bool, bytes: usize) {
        let Some(row) = self.rows.get(fd.cast_unsigned() as usize) else { return };
        for (count, more) in row.moved[2 * usize::from(is_sent)..].iter().zip([1, bytes as u64]) {
            count.store(count.load(Relaxed).wrapping_add(more), Relaxed);
        }
    }

    /// How the connection at this number stands, if there is one.
    #[inline]
    pub fn status(&self, fd: i32) -> Option<Status> {
        self.open_row(fd).and_then(|row| Status::decode(row.status.load(Relaxed), row.key.load(Relaxed)))
    }

    /// Each number that stands for a connection, and how that stands.
    pub fn statuses(&self) -> impl Iterator<Item = (i32, Status)> {
        (0..self.header.end.load(Relaxed).min(ROWS as u64))
            .filter_map(|index| index.try_into().ok())
            .filter_map(|fd| Some((fd, self.status(fd)?)))
    }

    /// Says how a connection stands. If the number stood for none, it is a new one. It keeps its key unless it is given one.
    pub fn set(&self, fd: i32, Status { path, cause, key }: Status) {
        let Some(row) = self.rows.get(fd.cast_unsigned() as usize) else { return };
        let end = u64::from(fd.cast_unsigned()) + 1;
        if self.header.end.load(Relaxed) < end {
            self.header.magic.store(MAGIC, Relaxed);
            self.header.end.fetch_max(end, Relaxed);
        }
        if row.status.load(Relaxed) == 0 {
            copy(&row.moved, &row.moved_at_open);
            row.key.store(0, Relaxed);
        }
        key.inspect(|key| row.key.store(key.0, Relaxed));
        row.status.store(cause.0 | path as u64 | row.status.load(Relaxed) & COPY, Relaxed);
    }

    /// Says that another row stands for the same connection, and will count it if it is a fallback.
    pub fn mark_as_copy(&self, fd: i32) {
        if let Some(row) = self.open_row(fd) {
            let _ = row.status.fetch_update(Relaxed, Relaxed, |word| (word != 0).then_some(word | COPY));
        }
    }

    /// Leaves a connection that has moved nothing yet for a child to count. It is false for any other.
    pub fn hand_over(&self, fd: i32) -> bool {
        let is_new = self.open_row(fd).is_some_and(|row| {
            row.status.load(Relaxed) & COPY == 0
                && row
                    .moved
                    .iter()
                    .zip(&row.moved_at_open)
                    .all(|(now, then)| now.load(Relaxed) == then.load(Relaxed))
        });
        is_new.then(|| self.mark_as_copy(fd)).is_some()
    }

    /// The number no longer stands for its connection, which is a fallback if it was never accelerated.
    #[inline]
    pub fn close(&self, fd: i32) {
        let Some((row, status)) = self.open_row(fd).zip(self.status(fd)) else { return };
        if row.status.swap(0, Relaxed) & COPY == 0 && status.key.is_none() {
            self.header.fallbacks[status.cause.index()].fetch_add(1, Relaxed);
        }
    }

    /// Counts a take-over.
    pub fn count_takeover(&self) {
        self.header.takeovers.fetch_add(1, Relaxed);
    }

    /// Counts a connection that has gone back to the kernel.
    pub fn count_give_back(&self, cause: Cause) {
        self.header.give_backs[cause.index()].fetch_add(1, Relaxed);
    }

    /// Copies all that it has into a table that is new.
    pub fn copy_to(&self, new: &Self) {
        let (from, to) = (&self.header, &new.header);
        for (from, to) in [(&from.magic, &to.magic), (&from.end, &to.end), (&from.takeovers, &to.takeovers)] {
            to.store(from.load(Relaxed), Relaxed);
        }
        copy(&from.give_backs, &to.give_backs);
        copy(&from.fallbacks, &to.fallbacks);
        for (from, to) in self.rows.iter().zip(&new.rows).take(to.end.load(Relaxed).try_into().unwrap_or(0)) {
            copy(&from.moved, &to.moved);
            copy(&from.moved_at_open, &to.moved_at_open);
            to.status.store(from.status.load(Relaxed), Relaxed);
            to.key.store(from.key.load(Relaxed), Relaxed);
        }
    }
}

/// One number's row, as another process has read it.
pub struct Reading {
    /// The number.
    pub fd: usize,
    /// What all of its connections have moved.
    pub total: Moved,
    /// The connection that it stands for now, and what that has moved.
    pub connection: Option<(Status, Moved)>,
}

/// Reads another process's table through a file. A mapping would make the reader pay for pages that were never written.
pub struct StatsReader<'a> {
    file: &'a std::fs::File,
    offset: u64,
    header: Header<u64>,
}

impl<'a> StatsReader<'a> {
    /// It is `None` unless a table of this release is at this offset, and has had a connection.
    pub fn new(file: &'a std::fs::File, offset: u64) -> Option<Self> {
        let header =
            Header::<u64>::read_from_bytes(&read(file, offset, size_of::<Header<u64>>()).ok()?).ok()?;
        (header.magic == MAGIC).then_some(Self { file, offset, header })
    }

    /// How many rows have been used.
    pub fn end(&self) -> usize {
        self.header.end.try_into().map_or(ROWS, |end: usize| end.min(ROWS))
    }

    /// How often connections have been taken over.
    pub fn takeovers(&self) -> u64 {
        self.header.takeovers
    }

    /// How often they have gone back to the kernel, and how many have closed without ever leaving it, by reason.
    pub fn give_backs_and_fallbacks(&self) -> [BTreeMap<&'static str, u64>; 2] {
        [self.header.give_backs, self.header.fallbacks]
            .map(|counts| REASONS.into_iter().zip(counts).filter(|&(_, count)| count != 0).collect())
    }

    /// At most this many rows, from `first` on.
    pub fn rows(&self, first: usize, most: usize) -> io::Result<Vec<Reading>> {
        const ROW: usize = size_of::<Row<u64>>();
        let start = self.offset + (size_of::<Header<u64>>() + first * ROW) as u64;
        let bytes = read(self.file, start, self.end().saturating_sub(first).min(most) * ROW)?;
        let rows = bytes.chunks(ROW).filter_map(|bytes| Row::<u64>::read_from_bytes(bytes).ok());
        let reading = |(fd, row): (usize, Row<u64>)| {
            let total = Moved::of(row.moved);
            let own = total.since(Moved::of(row.moved_at_open));
            Reading { fd, total, connection: Status::decode(row.status, row.key).map(|status| (status, own)) }
        };
        Ok((first..).zip(rows).map(reading).collect())
    }
}

fn read(file: &std::fs::File, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    std::os::unix::fs::FileExt::read_exact_at(file, &mut bytes, offset).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mapping;

    #[test]
    fn a_number_keeps_its_totals_and_each_of_its_connections_starts_from_nothing() {
        let [(private, _), (shared, file)] = [(); 2].map(|()| Mapping::create("test", Stats::LEN).unwrap());
        let stats = private.header::<Stats>();
        let kernel = Status { path: Path::Kernel, cause: Cause::named("no_route"), key: None };
        let key = ConnectionKey::of("10.0.0.1:1".parse().unwrap(), "[::ffff:10.0.0.2]:2".parse().unwrap());
        for fd in [-1, 7, i32::MAX] {
            assert!(!stats.is_open(fd));
            stats.set(fd, kernel);
            stats.count(fd, true, 10);
            stats.close(fd);
            stats.set(fd, Status { path: Path::Spliced, key: Some(key), ..kernel });
            stats.count(fd, false, 5);
            stats.set(fd, kernel);
        }
        stats.copy_to(shared.header());
        let file = file.into();
        let reader = StatsReader::new(&file, 0).unwrap();
        let [row] = &reader.rows(7, 100).unwrap()[..] else { panic!("only one row follows") };
        assert_eq!(row.total, Moved::of([1, 5, 1, 10]));
        assert_eq!(row.connection, Some((Status { key: Some(key), ..kernel }, Moved::of([1, 5, 0, 0]))));
        assert_eq!(reader.give_backs_and_fallbacks(), [[].into(), [("no_route", 1)].into()]);
        assert_eq!(key, ConnectionKey::of("10.0.0.1:1".parse().unwrap(), "10.0.0.2:2".parse().unwrap()));
    }
}
