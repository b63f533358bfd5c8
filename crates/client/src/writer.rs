//! A write whose pieces are copied into the stream, or referred to where they lie in its arena.

use std::io::IoSlice;

use tasio_elision::Taken;
use tasio_queues::{Corrupt, Cursor, MappedStream};

use crate::transfer::{PIECE, clamp};
use crate::{Connection, Direction, Errno, Payload, Unsent};

impl Connection {
    /// Writes `pieces` in order, each with `put`, which says how much of it was taken. Fewer than
    /// `least_reference` bytes in a row are always copied, and so is all on a connection that several processes
    /// hold. The result is `AGAIN` if there is no room.
    pub(crate) fn write_by_pieces<'a>(
        &self,
        more: bool,
        least_reference: u32,
        pieces: impl Iterator<Item = &'a [u8]>,
        mut put: impl FnMut(&mut Writer<'_>, &[u8]) -> usize,
    ) -> Result<Taken, Errno> {
        let stream = self.end.outgoing();
        let access = self.access(Direction::Out)?;
        if access.is_shared() {
            let pieces = Vec::from_iter(pieces.map(IoSlice::new));
            let mut unsent = Unsent::new(&[], &pieces);
            let len = self.send_shared(unsent.left(), more, &mut |run| unsent.copy_into(run))?;
            return Ok(Taken { len, by_reference: 0 });
        }
        self.check_writable()?;
        let connection = self;
        let end = stream.staged();
        let corked = self.is_corked(more);
        let mut writer =
            Writer { connection, stream, end, corked, least_reference, by_reference: 0, is_corrupt: false };
        let mut sent = 0;
        for piece in pieces {
            let count = put(&mut writer, piece);
            sent += count;
            if count < piece.len() {
                break;
            }
        }
        if writer.is_corrupt {
            return Err(Errno::CONNRESET);
        }
        writer.commit();
        if sent == 0 { Err(Errno::AGAIN) } else { Ok(Taken { len: sent, by_reference: writer.by_reference }) }
    }
}

/// One write, which holds its stream's lock.
pub(crate) struct Writer<'a> {
    connection: &'a Connection,
    stream: MappedStream<'a>,
    /// The end of what has been written, which the stream knows of only once it is committed.
    end: Cursor,
    corked: bool,
    least_reference: u32,
    by_reference: usize,
    is_corrupt: bool,
}

impl Writer<'_> {
    /// Adds a piece. Unless `offset` is zero, that is where it lies in a chunk that the caller has pinned.
    pub(crate) fn put(&mut self, piece: &[u8], offset: u32) -> Taken {
        let taken = if offset == 0 { Ok(Taken::default()) } else { self.refer(piece, offset) };
        let taken =
            taken.and_then(|taken| Ok(Taken { len: taken.len + self.copy(&piece[taken.len..])?, ..taken }));
        taken.inspect_err(|_| self.is_corrupt = true).unwrap_or_default()
    }

    /// Takes as much of a piece as is worth a reference.
    fn refer(&mut self, piece: &[u8], offset: u32) -> Result<Taken, Corrupt> {
        let allowed = self.stream.allowance(self.end, clamp(piece.len()));
        if allowed < self.least_reference || !self.stream.has_spare_extents(self.end) {
            return Ok(Taken::default());
        }
        let lead = self.stream.close_extent(self.end)?;
        let rest = allowed.checked_sub(lead).ok_or(Corrupt("an extent"))?;
        self.stream.write(&mut self.end, &piece[..lead as usize])?;
        self.stream.append_reference(&mut self.end, offset + lead, rest)?;
        self.by_reference += rest as usize;
        Ok(Taken { len: allowed as usize, by_reference: rest as usize })
    }

    /// Falls short only if the stream is full, whose reader has then been asked to say when it is not.
    fn copy(&mut self, bytes: &[u8]) -> Result<usize, Corrupt> {
        if (1..self.least_reference as usize).contains(&bytes.len()) {
            self.stream.open_short_extent(self.end);
        }
        let mut done = 0;
        while done < bytes.len() {
            let allowed = self.stream.allowance(self.end, clamp(bytes.len() - done).min(PIECE));
            let room = self.stream.reserve(self.end, allowed)? as usize;
            self.stream.write(&mut self.end, &bytes[done..][..room])?;
            done += room;
            if room == 0 || self.end.since(self.stream.staged()) >= PIECE {
                self.commit();
            }
            if room == 0 && !self.stream.is_writable() {
                self.connection.flush();
                break;
            }
        }
        Ok(done)
    }

    fn commit(&self) {
        if self.end != self.stream.staged() {
            self.connection.commit(self.end, self.corked);
        }
    }
}
