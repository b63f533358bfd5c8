//! The bytes that a connection has received, and the program has not released.

use std::cell::Cell;
use std::net::TcpStream;
use std::{fmt, io};

use rustix::buffer::spare_capacity;
use rustix::net::sockopt;
use tasio_client::{Errno, Receiving};

/// How much is read from a kernel socket ahead of the program.
const READ_AHEAD: usize = 256 << 10;
const LEAST_READ: usize = 2 << 10;

/// An emptied buffer keeps no more memory than this.
pub(super) const KEPT: usize = 16 << 10;

/// What has arrived: first the bytes that were copied here, then those still in the stream.
#[derive(Default)]
pub(super) struct Inbox {
    copied: Vec<u8>,
    /// How many of those have been released.
    start: usize,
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
        (self.in_stream, self.finished) = (readable, finished);
    }

    /// Reads until the socket is empty, as its events are edges, or until enough is waiting.
    pub(super) fn read_from(&mut self, socket: &TcpStream) -> Result<(), Errno> {
        self.compact();
        self.throttled = false;
        let mut outcome = Ok(());
        while !self.finished {
            // A read would give an error only after the bytes, and this event is the last for both.
            if outcome.is_ok() && self.has_enough() {
                outcome = sockopt::socket_error(socket)?;
                self.throttled = outcome.is_ok();
                if self.throttled {
                    break;
                }
            }
            self.copied.reserve(LEAST_READ);
            match rustix::io::read(socket, spare_capacity(&mut self.copied)) {
                Ok(count) => self.finished = count == 0,
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR) => {}
                Err(error) => return Err(error),
            }
        }
        outcome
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
        self.in_stream != 0 && self.wanted > self.len()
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
/// A service that cuts this process off takes the memory back, and a slice may then change. The
/// release or write that follows fails the connection.
///
/// A slice borrows the `Input`, so it cannot be used once its bytes may have been overwritten:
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
    /// The kernel's connections have none.
    pub(super) stream: Option<Receiving<'a>>,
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
        let Some(stream) = self.stream.as_ref().filter(|_| self.inbox.copied().is_empty()) else {
            return self.inbox.copied();
        };
        stream.front(self.inbox.in_stream).unwrap_or_else(|error| {
            self.inbox.in_stream = 0;
            self.failure.set(Some(error));
            &[]
        })
    }

    /// The first `count` bytes as one slice, or all that there are if that is fewer.
    ///
    /// They are copied only if they do not lie together, or if some are still to come. Asking also
    /// makes room for that many, however small the window: so wait for a message with this and not
    /// with [`len`](Self::len), and put a limit on a `count` that the peer chooses.
    #[inline]
    pub fn peek(&mut self, count: usize) -> &[u8] {
        self.inbox.wanted = count;
        let present = count.min(self.len());
        if self.front().len() < present {
            self.copy_out(present);
        }
        let front = self.front();
        &front[..present.min(front.len())]
    }

    /// Takes bytes out of the stream until the first `count` are all in the inbox.
    pub(super) fn copy_out(&mut self, count: usize) {
        let (Some(stream), inbox) = (&mut self.stream, &mut *self.inbox) else { return };
        inbox.compact();
        while inbox.copied().len() < count && inbox.in_stream != 0 {
            let (before, most) = (inbox.copied.len(), inbox.in_stream.min(count - inbox.copied().len()));
            let copied = stream.front(most).map(|run| inbox.copied.extend_from_slice(run));
            let length = inbox.copied.len() - before;
            match copied
                .and_then(|()| if length == 0 { Err(Errno::CONNRESET) } else { stream.release(length) })
            {
                Ok(()) => inbox.in_stream -= length,
                Err(error) => {
                    inbox.copied.truncate(before);
                    inbox.in_stream = 0;
                    self.failure.set(Some(error));
                }
            }
        }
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
        if from_copy != 0 && inbox.copied().is_empty() {
            inbox.compact();
            inbox.copied.shrink_to(KEPT);
        }
        let from_stream = inbox.in_stream.min(count - from_copy);
        inbox.in_stream -= from_stream;
        if from_stream != 0
            && let Some(Err(error)) = self.stream.as_mut().map(|stream| stream.release(from_stream))
        {
            inbox.in_stream = 0;
            self.failure.set(Some(error));
        }
    }
}

impl fmt::Debug for Input<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Input").field("len", &self.len()).finish_non_exhaustive()
    }
}
