//! Waiting for a connection that the service carries. Its readiness is read from shared memory, and never cached.

use std::io;
use std::task::{Context, Poll, ready};

use bytes::BufMut;
use tasio_client::{Errno, ReadMode, Readiness, Watchable};
use tasio_queues::Change;
use tokio::io::{Interest, ReadBuf, Ready};
use tokio::task::coop;

use super::reactor::Registration;
use super::wakers::WakerSlot;
use crate::accelerated::Accelerated;

pub(super) type Watched = Registration<Accelerated>;

impl Watched {
    /// Runs `attempt`, or asks to be woken when it may no longer fail with `AGAIN`.
    #[inline]
    pub(super) fn poll_io<T>(
        &self,
        slot: WakerSlot,
        context: &mut Context<'_>,
        mut attempt: impl FnMut(&Accelerated) -> Result<T, Errno>,
    ) -> Poll<io::Result<T>> {
        // A connection that is always ready must not keep its thread from other tasks.
        let budget = ready!(coop::poll_proceed(context));
        let mut result = attempt(&self.socket);
        if matches!(result, Err(Errno::AGAIN)) {
            self.wakers.register(slot, context.waker());
            result = attempt(&self.socket);
            if matches!(result, Err(Errno::AGAIN)) {
                return if self.wakers.is_watched() {
                    Poll::Pending
                } else {
                    Poll::Ready(Err(runtime_gone()))
                };
            }
        }
        budget.made_progress();
        Poll::Ready(result.map_err(Into::into))
    }

    #[inline]
    pub(super) fn poll_read(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
        reading: ReadMode,
    ) -> Poll<io::Result<usize>> {
        self.poll_io(WakerSlot::Reader, context, |stream| {
            let before = buffer.filled().len();
            let result = stream.connection.receive(buffer.remaining(), reading, |run| {
                // Zeroing a buffer first would undo what zIO saves.
                let count = if buffer.initialized().len() == buffer.capacity() {
                    stream.connection.deliver(run, buffer.initialize_unfilled())
                } else {
                    run.copy_to(buffer.initialize_unfilled_to(run.len()))
                };
                buffer.advance(count);
                count
            });
            result.inspect_err(|_| buffer.set_filled(before))
        })
    }

    /// Safe code can fill a `BufMut` only from a slice, so the bytes go by way of the stack.
    pub(super) fn read_buf(&self, buffer: &mut impl BufMut) -> Result<usize, Errno> {
        let (room, mut piece) = (buffer.chunk_mut().len(), [0; 2048]);
        self.socket.connection.receive(room, ReadMode::Take, |run| {
            for offset in (0..run.len()).step_by(piece.len()) {
                let count = run.skip(offset).copy_to(&mut piece);
                buffer.put_slice(&piece[..count]);
            }
            run.len()
        })
    }

    pub(super) fn poll_ready(&self, context: &mut Context<'_>, interest: Interest) -> Poll<io::Result<()>> {
        let slot = if interest.is_writable() { WakerSlot::Writer } else { WakerSlot::Reader };
        self.poll_io(slot, context, |stream| readiness(Watchable::Connection(&stream.connection), interest))
            .map_ok(drop)
    }

    /// [`Self::poll_io`], for a future that others may wait beside.
    pub(super) async fn io<T>(
        &self,
        awaited: Change,
        mut attempt: impl FnMut(&Accelerated) -> Result<T, Errno>,
    ) -> io::Result<T> {
        self.wakers.with_own_slot(awaited, |slot, context| self.poll_io(slot, context, &mut attempt)).await
    }

    pub(super) async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        self.io(change_for(interest), |stream| readiness(Watchable::Connection(&stream.connection), interest))
            .await
    }
}

/// The changes that can bring an event of interest.
pub(super) fn change_for(interest: Interest) -> Change {
    match interest {
        Interest::READABLE => Change::READABLE,
        Interest::WRITABLE => Change::WRITABLE,
        _ => Change::all(),
    }
}

/// What tokio would make of `epoll`'s events, or `AGAIN` if that is nothing.
pub(super) fn readiness(socket: Watchable<'_>, interest: Interest) -> Result<Ready, Errno> {
    let mut wanted = Readiness::READABLE | Readiness::READ_CLOSED;
    wanted.set(Readiness::WRITABLE, interest.is_writable());
    let events = socket.readiness(wanted);
    let meanings = [
        (Readiness::READABLE, interest.is_readable(), Ready::READABLE),
        (Readiness::READ_CLOSED, interest.is_readable() || interest.is_priority(), Ready::READ_CLOSED),
        (Readiness::WRITABLE, interest.is_writable(), Ready::WRITABLE),
        (Readiness::HUNG_UP, interest.is_writable(), Ready::WRITE_CLOSED),
        (Readiness::ERROR, interest.is_error(), Ready::ERROR),
    ];
    let present = meanings.into_iter().filter(|&(event, is_wanted, _)| is_wanted && events.contains(event));
    present.map(|(.., ready)| ready).reduce(|all, ready| all | ready).ok_or(Errno::AGAIN)
}

#[cold]
fn runtime_gone() -> io::Error {
    io::Error::other("the runtime that this socket was made in has shut down")
}
