//! A whole read or write, which blocks as Linux's would: for how long, and with how many bytes it returns.

use std::io::IoSlice;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tasio_queues::{Bytes, ReadMode, SocketOption};

use crate::{Caller, Connection, Errno, Readiness, UNWATCHED_TICK, Wait};

/// The buffers of one write.
pub trait Payload {
    /// How many bytes have yet to be copied.
    fn left(&self) -> usize;

    /// Those bytes, but for the first `skip`. They end early at one that cannot be read.
    fn parts(&self, skip: usize) -> impl Iterator<Item = &[u8]>;

    /// Copies the next bytes into `run`, and gives their number.
    fn copy_into(&mut self, run: Bytes<'_>) -> usize;
}

/// What is left of one write's buffers, if those are Rust's slices.
pub struct Unsent<'a> {
    first: &'a [u8],
    rest: &'a [IoSlice<'a>],
    len: usize,
}

impl<'a> Unsent<'a> {
    /// The bytes of `first`, and then those of the `rest`.
    #[inline]
    pub fn new(first: &'a [u8], rest: &'a [IoSlice<'a>]) -> Self {
        Self { first, rest, len: rest.iter().fold(first.len(), |sum, part| sum.saturating_add(part.len())) }
    }
}

impl Payload for Unsent<'_> {
    #[inline]
    fn left(&self) -> usize {
        self.len
    }

    fn parts(&self, mut skip: usize) -> impl Iterator<Item = &[u8]> {
        std::iter::once(self.first).chain(self.rest.iter().map(|part| &**part)).map(move |part| {
            let skipped = part.len().min(skip);
            skip -= skipped;
            &part[skipped..]
        })
    }

    #[inline]
    fn copy_into(&mut self, run: Bytes<'_>) -> usize {
        let mut done = 0;
        loop {
            let count = run.skip(done).fill_from(self.first);
            self.first = &self.first[count..];
            done += count;
            match self.rest {
                [next, rest @ ..] if done < run.len() => (self.first, self.rest) = (next, rest),
                _ => break,
            }
        }
        self.len -= done;
        done
    }
}

/// One call on a connection. All its waits share the socket's timeout.
pub struct Call<'a, C: Caller> {
    connection: &'a Connection,
    dont_wait: bool,
    wait: Option<Wait<C>>,
}

/// What one attempt at sending achieved.
struct Attempt {
    sent: Result<usize, Errno>,
    /// Whether the source had fewer bytes than were asked of it.
    ran_dry: bool,
}

/// A call that has moved some bytes reports those, and leaves the error for the next call.
#[inline]
fn partial<E>(done: usize, error: impl Into<E>) -> Result<usize, E> {
    if done != 0 { Ok(done) } else { Err(error.into()) }
}

impl<'a, C: Caller> Call<'a, C> {
    /// Starts a call. With `dont_wait` it never blocks, even on a blocking socket.
    #[inline]
    pub fn new(connection: &'a Connection, dont_wait: bool) -> Self {
        Self { connection, dont_wait, wait: None }
    }

    #[inline]
    fn may_block(&self) -> bool {
        !self.dont_wait && !self.connection.is_nonblocking()
    }

    /// Blocks until `ready`. The error is `AGAIN` if the call may not block, or has timed out. A read gives the
    /// `room` in its buffers.
    #[inline]
    fn block(&mut self, direction: Readiness, room: usize, ready: impl Fn() -> bool) -> Result<(), C::Stop> {
        if self.may_block() { self.wait_until(direction, room, ready) } else { Err(Errno::AGAIN.into()) }
    }

    #[cold]
    fn wait_until(
        &mut self,
        direction: Readiness,
        room: usize,
        ready: impl Fn() -> bool,
    ) -> Result<(), C::Stop> {
        let connection = self.connection;
        let endpoint = connection.endpoint();
        let (timeout, wait_queue) = if direction == Readiness::READABLE {
            (SocketOption::ReceiveTimeout, &endpoint.readers)
        } else {
            (SocketOption::SendTimeout, &endpoint.writers)
        };
        if let Some(wait) = &mut self.wait {
            wait.renew();
        }
        let wait = self.wait.get_or_insert_with(|| Wait::on_socket(endpoint.options.enabled(timeout)));
        let is_bulk = C::with_pacing(|pacing| pacing.forbids_spinning(connection.session()));
        wait.until(connection, wait_queue, is_bulk.then(|| connection.wake_threshold_for(room)), ready)
    }

    /// Blocks until `count` bytes can be read, or no more will come. The call has `room` for so many.
    #[inline]
    pub fn await_bytes(&mut self, count: usize, room: usize) -> Result<(), C::Stop> {
        let connection = self.connection;
        self.block(Readiness::READABLE, room, || {
            connection.readable() as usize >= count || connection.is_read_closed()
        })
    }

    /// Blocks until the handshake is over. The error is `AGAIN` if it is not.
    pub fn await_handshake(&mut self) -> Result<(), C::Stop> {
        let connection = self.connection;
        let is_over = || !connection.is_connecting() || !connection.session().check_alive();
        if is_over() { Ok(()) } else { self.block(Readiness::WRITABLE, 0, is_over) }
    }

    /// Gives `sink` up to `wanted` bytes, as [`Connection::receive`] does, and waits for all of them or else for the
    /// socket's low-water mark. The error is `FAULT` if the sink takes none.
    #[inline]
    pub fn receive(
        &mut self,
        wanted: usize,
        wait_for_all: bool,
        reading: ReadMode,
        mut sink: impl FnMut(Bytes<'_>) -> usize,
    ) -> Result<usize, C::Stop> {
        let connection = self.connection;
        let enough = if wait_for_all { wanted } else { wanted.min(connection.low_water() as usize) };
        // A peek cannot go on from where it stopped, so it waits first.
        if reading == ReadMode::Peek
            && enough > 1
            && self.may_block()
            && let Err(stop) = self.await_bytes(enough, 0)
            && connection.readable() == 0
        {
            return Err(stop);
        }
        let mut done = 0;
        loop {
            let mut was_offered = false;
            let received = connection.receive(wanted - done, reading, |run| {
                was_offered = true;
                sink(run)
            });
            match received {
                Ok(0) if was_offered => return partial(done, Errno::FAULT),
                Ok(0) => return Ok(done),
                Ok(count) => {
                    C::with_pacing(|pacing| pacing.note_transfer(count));
                    done += count;
                }
                Err(Errno::AGAIN) => {}
                Err(error) => return partial(done, error),
            }
            if done >= enough.max(1) || done != 0 && reading == ReadMode::Peek {
                return Ok(done);
            }
            if let Err(stop) = self.await_bytes(1, wanted - done) {
                return partial(done, stop);
            }
            // Reading on would use up an error that this call cannot report.
            if done != 0 && connection.readable() == 0 && connection.is_read_closed() {
                return Ok(done);
            }
        }
    }

    /// Sends all of `payload`, with no copy of what zIO knows to lie in the arena. With `more`, a small write is held
    /// back for the next. The error is `FAULT` if none of it can be read.
    #[inline]
    pub fn send(&mut self, mut payload: impl Payload, more: bool) -> Result<usize, C::Stop> {
        let connection = self.connection;
        let wanted = payload.left();
        if connection.can_elide()
            && payload.parts(0).any(|part| connection.elides(part))
            && payload.parts(0).map(<[u8]>::len).sum::<usize>() == wanted
        {
            return self.send_elided(&payload, more);
        }
        match self.send_from(wanted, more, |run| payload.copy_into(run))? {
            0 if wanted != 0 => Err(Errno::FAULT.into()),
            sent => Ok(sent),
        }
    }

    #[inline(never)]
    fn send_elided(&mut self, payload: &impl Payload, more: bool) -> Result<usize, C::Stop> {
        let connection = self.connection;
        self.repeat(payload.left(), |done| {
            let sent = connection.send_elided(payload.parts(done), more).map(|sent| {
                C::with_pacing(|pacing| {
                    pacing.note_write(connection.session(), sent.len, sent.len - sent.by_reference)
                });
                sent.len
            });
            Attempt { sent, ran_dry: false }
        })
    }

    /// Sends `wanted` bytes, or as many as `source` has before it leaves part of a run unfilled.
    #[inline]
    pub fn send_from(
        &mut self,
        wanted: usize,
        more: bool,
        mut source: impl FnMut(Bytes<'_>) -> usize,
    ) -> Result<usize, C::Stop> {
        let connection = self.connection;
        self.repeat(wanted, |done| {
            let mut ran_dry = false;
            let sent = connection.send(wanted - done, more, |run| {
                let filled = source(run);
                ran_dry = filled < run.len();
                filled
            });
            if let Ok(count) = sent {
                C::with_pacing(|pacing| pacing.note_write(connection.session(), count, count));
            }
            Attempt { sent, ran_dry }
        })
    }

    /// Makes attempts until `wanted` bytes have gone, and blocks between them. Each is told how many have gone so far.
    #[inline]
    fn repeat(&mut self, wanted: usize, mut attempt: impl FnMut(usize) -> Attempt) -> Result<usize, C::Stop> {
        let connection = self.connection;
        let mut done = 0;
        loop {
            let Attempt { sent, ran_dry } = attempt(done);
            match sent {
                Ok(count) if ran_dry || done + count == wanted => return Ok(done + count),
                Ok(count) => done += count,
                Err(Errno::AGAIN) => _ = connection.refused_writes.fetch_add(1, Relaxed),
                Err(error) => return partial(done, error),
            }
            let has_room = || !connection.readiness(Readiness::WRITABLE).is_empty();
            if let Err(stop) = self.block(Readiness::WRITABLE, 0, has_room) {
                return partial(done, stop);
            }
            // Writing on would use up an error that this call cannot report.
            if done != 0 && connection.is_unconnected() {
                return Ok(done);
            }
        }
    }
}

impl Connection {
    /// Carries out `SO_LINGER` at a process's last `close`, by waiting for the peer to acknowledge what was written.
    pub fn linger<C: Caller>(&self) {
        let Some(seconds) = self.endpoint().options.enabled(SocketOption::Linger) else { return };
        if !self.is_sole_holder() || self.readable() != 0 {
            return;
        }
        let _ = self.shut_down(false, true);
        let mut wait = Wait::<C>::new(Instant::now(), Some(Duration::from_secs(seconds)));
        while self.unacknowledged() != 0 && !self.has_failed() && !wait.has_expired() && wait.check().is_ok()
        {
            wait.pause(UNWATCHED_TICK);
        }
    }
}
