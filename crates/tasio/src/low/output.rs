//! Writing to a connection, and what becomes of the bytes that it has no room for.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::{fmt, io};

use tasio_client::{Caller, Connection, Errno, OwnedConnection, Payload, Uninterrupted, Unsent, Waiting};

use super::buffer::Location;
use super::flight::Flight;
use super::input::KEPT;
use super::{Buffer, RawBuffer, buffer_cache};

thread_local! {
    /// Private memory for bytes that are on their way into a stream.
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Lends `count` zeros.
#[inline]
fn with_scratch(count: usize, work: impl FnOnce(&mut [u8])) {
    let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
    scratch.resize(count, 0);
    work(&mut scratch);
    scratch.clear();
    scratch.shrink_to(Buffer::LARGEST);
    let _ = SCRATCH.try_with(|kept| kept.set(scratch));
}

#[derive(Default)]
pub(super) struct Outbox {
    /// What was written while the connection had no room.
    pub(super) backlog: VecDeque<u8>,
    /// Whether a write has fallen short, and the program has yet to hear of room.
    pub(super) full: bool,
    pub(super) finished: bool,
    /// There is no room until the handshake is over. A kernel socket shows that by being writable, and
    /// an early write could fill it, or take its error.
    pub(super) connecting: bool,
    /// It is made for a program that follows the window, or sends buffers.
    pub(super) flight: Option<Box<Flight>>,
}

pub(super) enum Sink<'a> {
    /// With whether a service in another process sends the bytes, and may need this CPU for it.
    Accelerated(&'a Connection, bool),
    Kernel(&'a OwnedConnection),
}

impl Sink<'_> {
    /// Falls short only if the connection is full, which then reports room when there is some.
    #[inline]
    fn send(&self, bytes: &[u8]) -> Result<usize, Errno> {
        let mut sent = 0;
        while sent < bytes.len() {
            let result = match self {
                Self::Accelerated(stream, _) => stream.send_slice(&bytes[sent..]),
                Self::Kernel(connection) => {
                    connection.transfer(Waiting::Watched, |transfer| transfer.write(&bytes[sent..]))
                }
            };
            match result {
                Ok(count) => sent += count,
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR) => {}
                Err(error) => return Err(error),
            }
        }
        self.pace(sent);
        Ok(sent)
    }

    /// Like [`Self::send`], for several parts.
    fn send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<usize, Errno> {
        let mut parts = parts.to_vec();
        let mut rest = &mut parts[..];
        let mut sent = 0;
        IoSlice::advance_slices(&mut rest, 0);
        while !rest.is_empty() {
            let result = match self {
                Self::Accelerated(stream, _) => {
                    let mut unsent = Unsent::new(&[], rest);
                    stream.send(unsent.left(), false, |run| unsent.copy_into(run))
                }
                Self::Kernel(connection) => {
                    connection.transfer(Waiting::Watched, |transfer| transfer.write_vectored(rest))
                }
            };
            match result {
                Ok(count) => {
                    sent += count;
                    IoSlice::advance_slices(&mut rest, count);
                }
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR) => {}
                Err(error) => return Err(error),
            }
        }
        self.pace(sent);
        Ok(sent)
    }

    #[inline]
    fn pace(&self, sent: usize) {
        if let Self::Accelerated(stream, true) = self {
            Uninterrupted::with_pacing(|pacing| pacing.note_write(stream.session(), sent, sent));
        }
    }
}

/// The sending side of one connection.
///
/// No write waits, and a failure is reported as the end of the connection, not by the write.
/// [`try_write`](Self::try_write) takes only what there is room for. The other writes take a whole
/// reply, and keep what does not fit until it does. Either way the output is then
/// [full](Self::is_full), and the program should write no more until it is told of room.
pub struct Output<'a> {
    pub(super) outbox: &'a mut Outbox,
    pub(super) sink: Sink<'a>,
    pub(super) failure: &'a Cell<Option<Errno>>,
}

impl Output<'_> {
    /// Whether a write has found too little room, or the connection has failed.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.outbox.full || self.failure.get().is_some()
    }

    /// Sends as many of these bytes as there is room for, and says how many.
    #[inline]
    pub fn try_write(&mut self, bytes: &[u8]) -> usize {
        if bytes.is_empty() || !self.may_send() {
            return 0;
        }
        let sent = self.sink.send(bytes).inspect_err(|&error| self.failure.set(Some(error))).unwrap_or(0);
        self.outbox.full |= sent < bytes.len();
        sent
    }

    /// Sends all of these bytes: now, or as room comes.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) {
        let sent = self.try_write(bytes);
        if sent < bytes.len() && self.failure.get().is_none() {
            self.outbox.backlog.extend(&bytes[sent..]);
        }
    }

    /// Sends the `count` bytes that `fill` writes, which start as zeros.
    ///
    /// `fill` is given private memory, which is then copied into the stream.
    ///
    /// ```
    /// fn reply(output: &mut tasio::low::Output<'_>, number: u64) {
    ///     output.write_with(8, |room| room.copy_from_slice(&number.to_be_bytes()));
    /// }
    /// ```
    #[inline]
    pub fn write_with(&mut self, count: usize, fill: impl FnOnce(&mut [u8])) {
        with_scratch(count, |room| {
            fill(room);
            self.write(room);
        });
    }

    /// How many more bytes TCP could send at once, after the `promised` ones that the program has yet to
    /// write. A program that makes no more than this keeps almost nothing waiting in memory.
    ///
    /// It is zero until there is room for about ten segments, and [`Sent`](super::EventKind::Sent) or the
    /// writing of the promised bytes is the time to ask again. With nothing promised or in flight it is
    /// never zero, since TCP probes a closed window only for bytes that wait.
    ///
    /// A connection through the kernel is offered ten segments more than fit, and may become
    /// [full](Self::is_full) until the next `Sent`.
    pub fn room(&mut self, promised: usize) -> usize {
        if !self.may_send() {
            return 0;
        }
        self.outbox.flight.get_or_insert_default().room(&self.sink, promised)
    }

    /// About how many written bytes wait for the service or its device, and not for the peer. It is always zero for a
    /// connection that is spliced or the kernel's, and no event says that it has fallen.
    ///
    /// A program that is faster than the device would otherwise fill the [room](Self::room) of all its connections.
    pub fn queued(&self) -> usize {
        match &self.sink {
            Sink::Accelerated(stream, _) => stream.queued() as usize,
            Sink::Kernel(_) => 0,
        }
    }

    /// At least `len` bytes to fill and [send](Self::send). Fewer are given only if that is over
    /// [`Buffer::LARGEST`]. It fails only if the process has run out of memory.
    pub fn buffer(&mut self, len: usize) -> io::Result<Buffer> {
        Buffer::take(len)
    }

    /// Sends a part of `buffer`, as [`Self::write`] would, and gives the buffer back for reuse.
    ///
    /// ```
    /// fn reply(output: &mut tasio::low::Output<'_>, mut file: &std::fs::File) -> std::io::Result<()> {
    ///     let room = output.room(0).min(tasio::low::Buffer::LARGEST);
    ///     let mut buffer = output.buffer(room)?;
    ///     let count = std::io::Read::read(&mut file, &mut buffer[..room])?;
    ///     output.send(buffer, 0..count);
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Panics
    /// If `part` is not within the buffer.
    pub fn send(&mut self, buffer: Buffer, part: Range<usize>) {
        self.write(&buffer[part]);
    }

    /// Like [`Self::buffer`], for bytes that the program does not look at, and that this connection can then
    /// [send](Self::send_raw) with no copy.
    pub fn raw_buffer(&mut self, len: usize) -> io::Result<RawBuffer> {
        match &self.sink {
            Sink::Accelerated(stream, _) => buffer_cache::take(stream.arena_to_send_from(), len),
            Sink::Kernel(_) => buffer_cache::take(None, len),
        }
    }

    /// Sends a part of `buffer`, as [`Self::write`] would. The fast path reads it where it lies, also to
    /// retransmit, and it is reused once it has been acknowledged. Other connections copy it.
    ///
    /// # Panics
    /// If `part` is not within the buffer.
    pub fn send_raw(&mut self, buffer: RawBuffer, part: Range<usize>) {
        let (chunk, mut part) = match buffer.locate(part) {
            Location::Private(bytes) => return self.write(bytes),
            Location::Shared(chunk, part) => (chunk, part),
        };
        let referred = self.attempt(|stream| stream.send_from(chunk, part.clone())).flatten();
        if let Some((count, _)) = referred {
            self.sink.pace(count);
            part.start += count;
        }
        if !part.is_empty() {
            with_scratch(part.len(), |rest| {
                chunk.bytes().skip(part.start).copy_to(rest);
                let sent = self.attempt(|stream| stream.send_between_references(rest)).unwrap_or(0);
                self.sink.pace(sent);
                self.write(&rest[sent..]);
            });
        }
        if let Some((_, receipt)) = referred {
            self.outbox.flight.get_or_insert_default().held.push_back((receipt, buffer));
        }
    }

    /// Makes a write to an accelerated connection that is not full. Any error but a lack of room fails the connection.
    fn attempt<T>(&mut self, write: impl FnOnce(&Connection) -> Result<T, Errno>) -> Option<T> {
        let (true, Sink::Accelerated(stream, _)) = (self.may_send(), &self.sink) else { return None };
        write(stream)
            .inspect_err(|&error| self.failure.set(Some(error).filter(|_| error != Errno::AGAIN)))
            .ok()
    }

    /// Ends the stream after what has been written, as `shutdown` does. The peer can go on sending.
    /// A later write fails the connection with [`BrokenPipe`](io::ErrorKind::BrokenPipe).
    pub fn finish(&mut self) {
        self.outbox.finished = true;
    }

    #[inline]
    fn may_send(&mut self) -> bool {
        if self.outbox.finished && self.failure.get().is_none() {
            self.failure.set(Some(Errno::PIPE));
        }
        self.outbox.full |= self.outbox.connecting;
        !self.is_full()
    }

    /// Takes back the buffers that have been acknowledged. It is true if awaited room has come. Whichever
    /// of the two is next will be reported.
    #[inline]
    pub(super) fn follow_flight(&mut self) -> bool {
        let is_full = self.is_full();
        self.outbox.flight.as_mut().is_some_and(|flight| flight.follow(&self.sink, is_full))
    }

    /// Sends what it can of the backlog.
    pub(super) fn send_backlog(&mut self) -> Result<(), Errno> {
        let backlog = &mut self.outbox.backlog;
        while !backlog.is_empty() {
            let (first, _) = backlog.as_slices();
            let length = first.len();
            let sent = self.sink.send(first)?;
            backlog.drain(..sent);
            if sent < length {
                return Ok(());
            }
        }
        backlog.shrink_to(KEPT);
        Ok(())
    }
}

/// Every write is whole, as [`Output::write`] is.
impl io::Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Output::write(self, bytes);
        self.failure.get().map_or(Ok(bytes.len()), |error| Err(error.into()))
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let whole = Unsent::new(&[], parts);
        let may_send = whole.left() != 0 && self.may_send();
        let outcome = if may_send { self.sink.send_vectored(parts) } else { Ok(0) };
        let sent = outcome.inspect_err(|&error| self.failure.set(Some(error)))?;
        if let Some(error) = self.failure.get() {
            return Err(error.into());
        }
        self.outbox.full |= sent < whole.left();
        for rest in whole.parts(sent) {
            self.outbox.backlog.extend(rest);
        }
        Ok(whole.left())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Output<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Output").field("is_full", &self.is_full()).finish_non_exhaustive()
    }
}
