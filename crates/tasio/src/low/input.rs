//! The bytes that a connection has received, and the program has not released.
//!
//! They are lent from a private copy, since other processes can write the stream's own memory.

use std::cell::Cell;
use std::{fmt, io};

use tasio_client::{Connection, Errno, OwnedConnection, Waiting};

/// How much is read from a kernel socket or its splice ahead of the program.
const READ_AHEAD: usize = 256 << 10;
const MIN_READ: usize = 2 << 10;

/// An emptied buffer keeps no more memory than this.
pub(super) const KEPT: usize = 16 << 10;

/// How much is copied from a stream when the program has not asked for more. It stays in the cache while it is parsed.
const COPY_AHEAD: usize = KEPT;

/// What has arrived: first the bytes that were copied here, then those that are only in the stream.
#[derive(Default)]
pub(super) struct Inbox {
    copied: Vec<u8>,
    /// How many of those have been released.
    start: usize,
    /// How many of the last copied bytes the stream still holds, so that they take up the window.
    held: usize,
    /// How many bytes of the stream follow those.
    in_stream: usize,
    /// How many bytes the program has asked to see at once.
    wanted: usize,
    /// Whether the kernel's socket may hold more.
    throttled: bool,
    pub(super) finished: bool,
}

impl Inbox {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.copied().len() + self.in_stream
    }

    #[inline]
    fn copied(&self) -> &[u8] {
        &self.copied[self.start..]
    }

    #[inline]
    pub(super) fn note_stream(&mut self, readable: usize, finished: bool) {
        self.in_stream = readable.saturating_sub(self.held);
        self.finished = finished;
    }

    /// Reads until the socket is empty, as its events are edges, or until enough is waiting.
    #[inline]
    pub(super) fn read_from(&mut self, connection: &OwnedConnection) -> Result<(), Errno> {
        self.compact();
        self.throttled = false;
        self.read_until(connection, Self::has_enough)?;
        if !self.finished && self.has_enough() {
            // A read would give an error only after the bytes, and this event is the last for both.
            if let Some(error) = connection.take_error()? {
                self.read_until(connection, |_| false)?;
                return Err(error);
            }
            self.throttled = true;
        }
        Ok(())
    }

    #[inline]
    fn read_until(&mut self, connection: &OwnedConnection, is_done: fn(&Self) -> bool) -> Result<(), Errno> {
        connection.transfer(Waiting::Watched, |transfer| {
            // The peer may have asked for this end's bytes to be resent.
            if let Some(splice) = transfer.splice() {
                splice.tend();
            }
            while !self.finished && !is_done(self) {
                self.copied.reserve(MIN_READ);
                match transfer.read_onto(&mut self.copied) {
                    Ok(count) => self.finished = count == 0,
                    Err(Errno::AGAIN) => break,
                    Err(Errno::INTR) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })
    }

    fn has_enough(&self) -> bool {
        self.len() >= self.wanted.max(READ_AHEAD)
    }

    /// Whether reading has stopped, and should now go on.
    #[inline]
    pub(super) fn can_read_on(&self) -> bool {
        self.throttled && !self.has_enough()
    }

    /// Whether the stream holds the start of a message, of which the program awaits the rest.
    #[inline]
    pub(super) fn holds_part(&self) -> bool {
        self.held + self.in_stream != 0 && self.wanted > self.len()
    }

    /// Moves bytes only once as many have been released, so each is moved about once.
    fn compact(&mut self) {
        if self.start >= self.copied().len() {
            self.copied.drain(..std::mem::take(&mut self.start));
        }
    }
}

/// The received bytes of one connection, which stay until they are [released](Self::release).
///
/// Unreleased bytes take up the receive window, so a program slows a sender by not releasing them.
///
/// A slice is this process's own memory, which no peer or service can change. It borrows the `Input`, so it cannot be
/// used once its bytes have been released:
///
/// ```compile_fail,E0499
/// fn first_byte(input: &mut tasio::low::Input<'_>) -> u8 {
///     let bytes = input.front();
///     input.release(1);
///     bytes[0]
/// }
/// ```
///
/// The other way round is fine:
///
/// ```
/// fn first_byte(input: &mut tasio::low::Input<'_>) -> u8 {
///     let byte = input.front()[0];
///     input.release(1);
///     byte
/// }
/// ```
pub struct Input<'a> {
    pub(super) inbox: &'a mut Inbox,
    /// Only a connection that the service carries has one.
    pub(super) stream: Option<&'a Connection>,
    pub(super) failure: &'a Cell<Option<Errno>>,
}

impl Input<'_> {
    /// How many bytes there are. It does not grow while the `Input` lasts.
    #[inline]
    pub fn len(&self) -> usize {
        self.inbox.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the peer has ended its stream in good order, so that these bytes are its last.
    pub fn is_finished(&self) -> bool {
        self.inbox.finished
    }

    /// Why the connection has failed, if it has. The bytes that came before can still be read.
    pub fn error(&self) -> Option<io::Error> {
        self.failure.get().map(Into::into)
    }

    /// The first bytes, as many as lie together. It is empty only if there are none.
    #[inline]
    pub fn front(&mut self) -> &[u8] {
        if self.inbox.copied().len() < COPY_AHEAD / 2 {
            self.copy_in(COPY_AHEAD);
        }
        self.inbox.copied()
    }

    /// The first `count` bytes as one slice, or all that there are if that is fewer.
    ///
    /// Asking also makes room for that many, however small the window: so wait for a message with this and not
    /// with [`len`](Self::len), and put a limit on a `count` that the peer chooses.
    #[inline]
    pub fn peek(&mut self, count: usize) -> &[u8] {
        self.inbox.wanted = count;
        if self.inbox.copied().len() < count {
            self.copy_in(count.max(COPY_AHEAD));
        }
        let copied = self.inbox.copied();
        &copied[..count.min(copied.len())]
    }

    /// Copies from the stream until the inbox has the first `count` bytes, or all that there are.
    #[inline]
    fn copy_in(&mut self, count: usize) {
        let inbox = &mut *self.inbox;
        let missing = count.saturating_sub(inbox.copied().len()).min(inbox.in_stream);
        let Some(stream) = self.stream.filter(|_| missing != 0) else { return };
        inbox.compact();
        match stream.copy_unreleased(inbox.held..inbox.held + missing, &mut inbox.copied) {
            Ok(()) => {
                inbox.held += missing;
                inbox.in_stream -= missing;
            }
            Err(error) => self.fail(error),
        }
    }

    /// Moves all that has arrived out of the stream, which opens the window.
    pub(super) fn empty_stream(&mut self) {
        self.copy_in(usize::MAX);
        let held = std::mem::take(&mut self.inbox.held);
        self.release_in_stream(held);
    }

    #[inline]
    fn release_in_stream(&mut self, count: usize) {
        if count != 0
            && let Some(Err(error)) = self.stream.map(|stream| stream.release(count))
        {
            self.fail(error);
        }
    }

    /// Only the bytes that have been copied can still be read.
    fn fail(&mut self, error: Errno) {
        self.inbox.held = 0;
        self.inbox.in_stream = 0;
        self.failure.set(Some(error));
    }

    /// Gives up the first `count` bytes, which makes room for more.
    ///
    /// # Panics
    /// If there are fewer, on a connection that has not failed.
    #[inline]
    pub fn release(&mut self, count: usize) {
        assert!(
            count <= self.len() || self.failure.get().is_some(),
            "cannot release bytes that have not come"
        );
        let inbox = &mut *self.inbox;
        inbox.wanted = inbox.wanted.saturating_sub(count);
        let from_copy = count.min(inbox.copied().len());
        inbox.start += from_copy;
        let from_held = inbox.held.saturating_sub(inbox.copied().len());
        inbox.held -= from_held;
        if from_copy != 0 && inbox.copied().is_empty() {
            inbox.compact();
            inbox.copied.shrink_to(KEPT);
        }
        let from_stream = inbox.in_stream.min(count - from_copy);
        inbox.in_stream -= from_stream;
        self.release_in_stream(from_held + from_stream);
    }
}

impl fmt::Debug for Input<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Input").field("len", &self.len()).finish_non_exhaustive()
    }
}
