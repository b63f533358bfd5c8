//! Writing a connection that other processes may be writing too.

use std::sync::atomic::{Ordering, fence};

use tasio_queues::{Bytes, Change, Command, Cursor, Tail, WriteLimit};

use super::{Backoff, SLEEPS_BEFORE_OVERTAKING, await_idle};
use crate::transfer::{SEGMENT, clamp};
use crate::{Connection, Errno};

type Source<'a> = &'a mut dyn FnMut(Bytes<'_>) -> usize;

/// How one claim on the stream's end turned out.
enum Attempt {
    /// So many bytes were added, and the source may have more.
    Added(usize),
    /// So many were, and no more can be.
    Last(usize),
    /// The stream is full, and its reader will say when it is not.
    NoRoom,
    /// The stream lacked an extent or a chunk, and is empty by now.
    Starved,
    /// The claim was revoked after these bytes had left the source.
    Revoked(Vec<u8>),
}

impl Connection {
    /// Does the work of [`Self::send`]. Each claim adds its bytes in one piece, which no other holder's can split.
    #[inline(never)]
    pub(crate) fn send_shared(&self, wanted: usize, more: bool, source: Source<'_>) -> Result<usize, Errno> {
        self.check_writable()?;
        let corked = self.is_corked(more);
        let mut has_run_dry = false;
        let mut has_starved = false;
        let mut sent = 0;
        while sent < wanted && !has_run_dry {
            let watched = &mut |run: Bytes<'_>| {
                let filled = source(run);
                has_run_dry = filled < run.len();
                filled
            };
            let mut attempt =
                self.attempt(wanted - sent, WriteLimit::Normal, SLEEPS_BEFORE_OVERTAKING, corked, watched);
            if let Ok(Attempt::Revoked(bytes)) = attempt {
                attempt = self.resend(&bytes, corked);
            }
            match attempt {
                Ok(Attempt::Added(count)) => sent += count,
                Ok(Attempt::Last(count)) => return Ok(sent + count),
                Ok(Attempt::Starved) if !has_starved => has_starved = true,
                _ if sent != 0 => break,
                Err(error) => return Err(error),
                Ok(_) => return Err(self.session().again_unless_dead()),
            }
        }
        Ok(sent)
    }

    /// Adds bytes whose claim was revoked. They cannot go back to their source, so they may use the stream's reserve,
    /// and wait if several such writes have used that up.
    #[cold]
    fn resend(&self, bytes: &[u8], corked: bool) -> Result<Attempt, Errno> {
        let mut timeout = SLEEPS_BEFORE_OVERTAKING;
        let mut backoff = Backoff::default();
        let mut done = 0;
        while done < bytes.len() && !self.has_failed() {
            let mut rest = &bytes[done..];
            let source = &mut |run: Bytes<'_>| {
                let count = run.fill_from(rest);
                rest = &rest[count..];
                count
            };
            match self.attempt(bytes.len() - done, WriteLimit::Reserve, timeout, corked, source) {
                Ok(Attempt::Added(count)) => done += count,
                Ok(Attempt::Last(count)) => return Ok(Attempt::Last(done + count)),
                Ok(Attempt::NoRoom | Attempt::Starved) => backoff.pause(self.session()),
                // Two slow writers would otherwise revoke each other's claims for ever.
                Ok(Attempt::Revoked(_)) => timeout = (2 * timeout).min(64 * SLEEPS_BEFORE_OVERTAKING),
                Err(_) if done != 0 => return Ok(Attempt::Last(done)),
                Err(error) => return Err(error),
            }
        }
        // A connection that has failed loses what it had taken on, and the next call says so.
        Ok(if done == bytes.len() { Attempt::Added(done) } else { Attempt::Last(bytes.len()) })
    }

    fn attempt(
        &self,
        wanted: usize,
        room: WriteLimit,
        timeout: u32,
        corked: bool,
        source: Source<'_>,
    ) -> Result<Attempt, Errno> {
        let stream = self.end.outgoing();
        let (mut write, allowed) = loop {
            let tail = await_idle(self.session(), timeout, || stream.tail(), Tail::is_claimed);
            let allowed = stream.room_at(tail, room).min(clamp(wanted));
            if !self.is_current() {
                return Err(Errno::CONNRESET);
            }
            if allowed == 0 && stream.tail() == tail {
                // Asking whether it is writable also asks the reader to say when it becomes so.
                if !stream.is_writable() {
                    self.flush();
                    return Ok(Attempt::NoRoom);
                }
            } else if let Some(write) = stream.claim(tail) {
                break (write, allowed);
            }
        };
        if stream.is_closing() {
            drop(write);
            self.finish();
            return Err(Errno::PIPE);
        }
        let mut was_asked = false;
        let source = |run: Bytes<'_>| {
            was_asked = true;
            source(run)
        };
        let count = write.fill(allowed, room, source).map_err(|_| Errno::CONNRESET)? as usize;
        if !was_asked {
            // The stream has no extent to spare, and says when it has drained.
            drop(write);
            self.flush();
            return Ok(if stream.is_writable() { Attempt::Starved } else { Attempt::NoRoom });
        }
        if count == 0 {
            return Ok(Attempt::Last(0));
        }
        let end = match write.commit().map_err(|_| Errno::CONNRESET)? {
            Ok(end) => end,
            Err(bytes) => return Ok(Attempt::Revoked(bytes)),
        };
        self.show(end, corked);
        Ok(Attempt::Added(count))
    }

    /// Shows the reader what has been staged up to `end`, unless a cork holds it back. Neither the signal nor the
    /// cork's timer is left to another writer, who may have stopped.
    fn show(&self, end: Cursor, corked: bool) {
        let stream = self.end.outgoing();
        if corked && end.since(stream.written()) < SEGMENT {
            fence(Ordering::SeqCst);
            self.session().command(Command::Corked(self.handle()));
        } else {
            stream.flush();
            self.signal_peer(Change::READABLE);
        }
    }

    /// Ends the stream after every write that has been committed. Any that is under way fails.
    pub(crate) fn finish_shared(&self) {
        let stream = self.end.outgoing();
        stream.begin_closing();
        loop {
            let tail =
                await_idle(self.session(), SLEEPS_BEFORE_OVERTAKING, || stream.tail(), Tail::is_claimed);
            if let Some(write) = stream.claim(tail) {
                drop(write);
                return self.finish();
            }
        }
    }
}
