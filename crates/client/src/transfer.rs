//! Reading and writing a connection's streams, with Linux's order of data, ends and errors.

use tasio_queues::{
    Bytes, Change, Command, Corrupt, Cursor, MAX_BACKLOG, MappedStream, ReadMode, SocketOption, State,
};

use crate::{Connection, Direction, Errno};

/// A long write is shown to the reader in pieces of this size, so that the two copies overlap.
pub(crate) const PIECE: u32 = 64 << 10;

/// A cork holds back fewer bytes than this, which fill an Ethernet segment.
pub(crate) const SEGMENT: u32 = 1448;

pub(crate) fn clamp(count: usize) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX).min(MAX_BACKLOG)
}

/// Hands up to `count` bytes at `cursor` to `transfer`, until it does less than all of a run.
/// Gives the number done, and moves the cursor past them.
#[inline]
fn pump(
    stream: MappedStream<'_>,
    cursor: &mut Cursor,
    count: u32,
    transfer: &mut impl FnMut(Bytes<'_>) -> usize,
) -> Result<u32, Corrupt> {
    let start = *cursor;
    while cursor.since(start) < count {
        let before = *cursor;
        let run = stream.next(cursor, count - before.since(start))?;
        let done = transfer(run);
        if done < run.len() {
            *cursor = before;
            stream.walk(cursor, clamp(done), |_| ())?;
            break;
        }
    }
    Ok(cursor.since(start))
}

impl Connection {
    /// Gives `sink` up to `most` bytes, in runs; it says how much of each it took. The result is
    /// zero at the end of the stream, and `AGAIN` if nothing has arrived.
    #[inline]
    pub fn receive(
        &self,
        most: usize,
        reading: ReadMode,
        mut sink: impl FnMut(Bytes<'_>) -> usize,
    ) -> Result<usize, Errno> {
        let stream = self.end.incoming();
        let access = self.access(Direction::In)?;
        if access.is_shared() {
            return self.receive_shared(most, reading, &mut sink);
        }
        // An end is looked for first, since data can only have come before it.
        let state = self.endpoint().state();
        let finished = stream.is_finished();
        let mut cursor = stream.released();
        let available = stream.written().since(cursor);
        if !self.may_read() || available > 2 * MAX_BACKLOG {
            return Err(Errno::CONNRESET);
        }
        if available == 0 {
            return self.explain_empty_read(state, finished);
        }
        let mut ahead = cursor;
        let taken =
            pump(stream, &mut ahead, available.min(clamp(most)), &mut sink).map_err(|_| Errno::CONNRESET)?;
        if reading == ReadMode::Take {
            stream.release(&mut cursor, taken).map_err(|_| Errno::CONNRESET)?;
            drop(access);
            if stream.should_wake_writer(cursor) {
                self.signal_peer(Change::WRITABLE);
            }
        }
        // The service frees an evicted client's memory at once, and those bytes were not the stream's.
        if self.is_current() { Ok(taken as usize) } else { Err(Errno::CONNRESET) }
    }

    #[inline]
    pub(crate) fn explain_empty_read(&self, state: State, finished: bool) -> Result<usize, Errno> {
        if finished {
            Ok(0)
        } else if state.contains(State::ABORTED) {
            self.endpoint().take_error().map_or(Ok(0), Err)
        } else if state.contains(State::READ_SHUT) {
            Ok(0)
        } else {
            Err(self.session().again_unless_dead())
        }
    }

    /// Lets `source` fill up to `wanted` bytes, in runs; it says how much of each it filled. With
    /// `more`, a small write is held back for the next. The result is `AGAIN` if there is no room.
    #[inline]
    pub fn send(
        &self,
        wanted: usize,
        more: bool,
        mut source: impl FnMut(Bytes<'_>) -> usize,
    ) -> Result<usize, Errno> {
        let stream = self.end.outgoing();
        let access = self.access(Direction::Out)?;
        if access.is_shared() {
            return self.send_shared(wanted, more, &mut source);
        }
        self.check_writable()?;
        let corked = self.is_corked(more);
        let mut cursor = stream.staged();
        let mut sent = 0;
        while sent < wanted {
            let allowed = stream.allowance(cursor, clamp(wanted - sent).min(PIECE));
            let room = stream.reserve(cursor, allowed).map_err(|_| Errno::CONNRESET)?;
            // Asking whether it is writable also asks the reader to say when it becomes so.
            if room == 0 && !stream.is_writable() {
                self.flush();
                return if sent != 0 { Ok(sent) } else { Err(self.session().again_unless_dead()) };
            }
            let filled = pump(stream, &mut cursor, room, &mut source).map_err(|_| Errno::CONNRESET)?;
            if filled != 0 {
                self.commit(cursor, corked);
            }
            sent += filled as usize;
            if filled < room {
                break;
            }
        }
        Ok(sent)
    }

    #[inline]
    pub(crate) fn is_corked(&self, more: bool) -> bool {
        more || self.endpoint().options.enabled(SocketOption::Cork).is_some()
    }

    #[inline]
    pub(crate) fn check_writable(&self) -> Result<(), Errno> {
        let is_connecting = self.is_connecting();
        // A program that only writes would otherwise not learn that the service has gone.
        if self.has_failed() {
            Err(self.take_error().unwrap_or(Errno::PIPE))
        } else if self.end.outgoing().is_finished() {
            Err(Errno::PIPE)
        } else if is_connecting {
            Err(Errno::AGAIN)
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(crate) fn commit(&self, end: Cursor, corked: bool) {
        let stream = self.end.outgoing();
        if corked && end.since(stream.written()) < SEGMENT {
            let before = stream.staged();
            stream.stage(end);
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            if stream.written() == before {
                self.session().command(Command::Corked(self.handle()));
            }
        } else {
            stream.publish(end);
            self.signal_peer(Change::READABLE);
        }
    }

    pub(crate) fn flush(&self) {
        if self.end.outgoing().flush() {
            self.signal_peer(Change::READABLE);
        }
    }
}
