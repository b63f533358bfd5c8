//! Reading a connection that other processes may be reading too.

use tasio_queues::{Announcement, Bytes, Change, Corrupt, ReadMode, ReadScratch, SharedRead};

use super::{Backoff, SLEEPS_BEFORE_OVERTAKING, await_idle};
use crate::transfer::clamp;
use crate::{Connection, Errno};

/// A sink that has been overtaken has about a second to take the rest of its bytes.
const SLEEPS_FOR_A_SINK: u32 = 16_000;

impl Connection {
    /// Does the work of [`Self::receive`].
    #[inline(never)]
    pub(crate) fn receive_shared(
        &self,
        most: usize,
        reading: ReadMode,
        sink: &mut dyn FnMut(Bytes<'_>) -> usize,
    ) -> Result<usize, Errno> {
        let stream = self.end.incoming();
        let mut scratch = ReadScratch::default();
        let outcome = loop {
            if !self.may_read() {
                return Err(Errno::CONNRESET);
            }
            let observe = || stream.announcement();
            let last = await_idle(self.session(), SLEEPS_BEFORE_OVERTAKING, observe, Announcement::is_open);
            if last.is_open() {
                stream.overtake(last);
                continue;
            }
            // An end is looked for first, since data can only have come before it.
            let state = self.endpoint().state();
            let finished = stream.is_finished();
            match stream.lease(last, clamp(most), reading, &mut scratch).map_err(|_| Errno::CONNRESET)? {
                None => {}
                Some(_) if most == 0 && stream.readable() != 0 => break Ok(0),
                Some(read) if read.is_empty() => break self.explain_empty_read(state, finished),
                Some(read) => break self.hand_over(read, sink).map_err(|_| Errno::CONNRESET),
            }
        };
        stream.report_room(|| self.signal_peer(Change::WRITABLE));
        // The service frees an evicted client's memory at once, and those bytes were not the stream's.
        if self.is_current() { outcome } else { Err(Errno::CONNRESET) }
    }

    fn hand_over(
        &self,
        mut read: SharedRead<'_>,
        sink: &mut dyn FnMut(Bytes<'_>) -> usize,
    ) -> Result<usize, Corrupt> {
        let mut delivered = read.deliver(0, &mut *sink)?;
        let gone = read.settle(delivered)?;
        let mut backoff = Backoff::default();
        while delivered < gone {
            // No other holder can have these bytes now, so the connection must not carry on without them.
            if backoff.sleeps() >= SLEEPS_FOR_A_SINK {
                self.endpoint().abort(Errno::CONNRESET);
                self.signal_holders(Change::all());
                return Err(Corrupt("bytes that nobody took"));
            }
            backoff.pause(self.session());
            delivered = read.deliver(delivered, &mut *sink)?;
        }
        Ok(delivered as usize)
    }
}
