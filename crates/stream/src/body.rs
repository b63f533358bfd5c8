//! One response's content: read as the window opens, and sent in order however the reads finish.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use tasio::low::{Buffer, Output};

use crate::access_log::Record;
use crate::background::Storage;
use crate::buffer::PieceBuffer;
use crate::channel::Channel;
use crate::disk::{ALIGNMENT, Read};
use crate::files::OpenFile;
use crate::tls;

/// A read lands this far into its buffer, which leaves room for the response's head.
const HEADROOM: usize = ALIGNMENT;
const MAX_READ: usize = Buffer::LARGEST - HEADROOM;

/// More reads at once than this would not make one client faster.
const MAX_PIECES: usize = 4;

pub(crate) struct Body {
    /// The response's head, which goes out with the first piece.
    head: Vec<u8>,
    file: Arc<OpenFile>,
    /// The part of the file that no read has been started for.
    unread: Range<u64>,
    pieces: VecDeque<Piece>,
    record: Option<Record>,
}

/// A read that has been started, and not sent.
struct Piece {
    /// Where in the file it starts.
    offset: u64,
    /// The bytes of it that the response is to have.
    wanted: Range<usize>,
    outcome: Option<io::Result<PieceBuffer>>,
}

/// What a client needs next.
pub(crate) enum Next {
    /// To wait for a network event, or for a disk read that is under way.
    Wait,
    /// To be queued for a disk read.
    Fetch(Storage),
    /// To have this file opened, which may take long.
    Open(PathBuf),
    Close,
}

pub(crate) enum Sent {
    None,
    Some,
    All,
    Failed,
}

impl Body {
    pub(crate) fn new(head: Vec<u8>, file: OpenFile, range: Range<u64>, record: Option<Record>) -> Self {
        Self { head, file: Arc::new(file), unread: range, pieces: VecDeque::new(), record }
    }

    pub(crate) fn next(&self) -> Next {
        if self.unread.is_empty() || self.pieces.len() == MAX_PIECES {
            Next::Wait
        } else {
            Next::Fetch(self.file.storage)
        }
    }

    pub(crate) fn is_local(&self) -> bool {
        self.file.storage == Storage::Local
    }

    pub(crate) fn is_reading(&self) -> bool {
        !self.pieces.is_empty()
    }

    /// Plans a read that fills the send window. It must not overfill it, or the few bytes that a slow client had no
    /// room for would keep all of a large buffer.
    pub(crate) fn plan_read(
        &mut self,
        channel: &Channel,
        output: &mut Output<'_>,
    ) -> io::Result<Option<Read>> {
        let promised = self
            .pieces
            .iter()
            .map(|piece| piece.wanted.len() + tls::most_framing_for(piece.wanted.len()))
            .sum();
        let room = if matches!(self.next(), Next::Fetch(_)) { output.room(promised) } else { 0 };
        if room == 0 {
            return Ok(None);
        }
        let room = room.saturating_sub(self.head.len() + tls::most_framing_for(room));
        let (offset, wanted) = next_read(&self.unread, room);
        let place = HEADROOM..HEADROOM + wanted.end.next_multiple_of(ALIGNMENT);
        let buffer = channel.buffer(output, place.end)?;
        self.unread.start = offset + wanted.end as u64;
        self.pieces.push_back(Piece { offset, wanted, outcome: None });
        Ok(Some(Read { file: self.file.clone(), offset, buffer, place }))
    }

    pub(crate) fn handle_read(&mut self, read: Read, outcome: io::Result<usize>) {
        let Some(piece) = self.pieces.iter_mut().find(|piece| piece.offset == read.offset) else { return };
        // A short read must fail, since the rest of the buffer holds what was last sent from it, perhaps to another
        // client.
        piece.outcome = Some(match outcome {
            Ok(count) if count < piece.wanted.end => Err(io::Error::other("it has shrunk")),
            outcome => outcome.map(|_| read.buffer),
        });
    }

    /// Sends the next piece, if it has been read.
    pub(crate) fn send(&mut self, channel: &mut Channel, output: &mut Output<'_>) -> Sent {
        let Some(outcome) = self.pieces.front_mut().and_then(|piece| piece.outcome.take()) else {
            return Sent::None;
        };
        let wanted = self.pieces.pop_front().map_or(0..0, |piece| piece.wanted);
        let is_last = self.pieces.is_empty() && self.unread.is_empty();
        // If the file has changed, the pieces may not belong together. Withholding the last is the only way left to say
        // so. A remote file is checked with each read.
        let checked = |buffer| {
            if is_last && self.is_local() { self.file.check_unchanged().map(|()| buffer) } else { Ok(buffer) }
        };
        let mut buffer = match outcome.and_then(checked) {
            Ok(buffer) => buffer,
            Err(error) => {
                tracing::warn!("the response with {:?} was cut short: {error}", self.file.path);
                return Sent::Failed;
            }
        };
        let head = std::mem::take(&mut self.head);
        let part = HEADROOM + wanted.start - head.len()..HEADROOM + wanted.end;
        if !head.is_empty() {
            buffer.write_at(part.start, &head);
        }
        channel.send(output, buffer, part);
        if let Some(record) = &mut self.record {
            record.add_sent(wanted.len());
        }
        if is_last { Sent::All } else { Sent::Some }
    }
}

/// Takes about `room` bytes from the front of `unread`. Returns the aligned offset to read at, and which bytes of
/// that read they are. Buffers come in powers of two, so a read that cannot finish the range stops where one is full.
fn next_read(unread: &Range<u64>, room: usize) -> (u64, Range<usize>) {
    let offset = unread.start - unread.start % ALIGNMENT as u64;
    let [start, end] =
        [unread.start, unread.end].map(|at| usize::try_from(at - offset).unwrap_or(usize::MAX));
    let reach = (start + room).min(MAX_READ);
    let filling = (1 << (HEADROOM + reach.max(ALIGNMENT)).ilog2()) - HEADROOM;
    (offset, start..if end <= reach { end } else { end.min(filling) })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn cuts_are_aligned_fit_their_room_and_cover_the_range(
            start in 0..1u64 << 40, len in 1..2_000_000u64, room in 0..400_000usize,
        ) {
            let mut unread = start..start + len;
            while !unread.is_empty() {
                let (offset, wanted) = next_read(&unread, room);
                prop_assert_eq!((offset % 4096, offset + wanted.start as u64), (0, unread.start));
                prop_assert!(!wanted.is_empty() && wanted.len() <= room.max(4096) && wanted.end <= MAX_READ);
                let is_last = offset + wanted.end as u64 == unread.end;
                prop_assert!(is_last || (HEADROOM + wanted.end).is_power_of_two());
                unread.start += wanted.len() as u64;
            }
            prop_assert_eq!(unread.start, start + len);
        }
    }
}
