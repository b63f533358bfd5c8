//! Receiving and sending: the flags, the blocking, the timeouts and `SIGPIPE`.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use libc::{
    MSG_DONTWAIT, MSG_ERRQUEUE, MSG_FASTOPEN, MSG_MORE, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_TRUNC,
    MSG_WAITALL,
};
use tasio_client::{Errno, ReadMode, Readiness};
use tasio_queues::{Bytes, SocketOption};

use crate::buffers::Buffers;
use crate::door::{Outcome, Stop};
use crate::object::Stream;
use crate::wait::Wait;
use crate::{batch, kernel};

/// A call that has moved some bytes reports those, and leaves the trouble for the next.
#[inline]
fn partial(done: usize, stop: impl Into<Stop>) -> Outcome<usize> {
    if done != 0 { Ok(done) } else { Err(stop.into()) }
}

impl Stream {
    /// Blocks until `ready`, for as long as the socket's timeout for that direction allows. A read says
    /// how much `room` it has.
    #[cold]
    pub(crate) fn block(
        &self,
        wait: &mut Option<Wait>,
        direction: Readiness,
        room: usize,
        ready: impl Fn() -> bool,
    ) -> Outcome<()> {
        let endpoint = self.connection.endpoint();
        let (timeout, wait_queue) = if direction == Readiness::READABLE {
            (SocketOption::ReceiveTimeout, &endpoint.readers)
        } else {
            (SocketOption::SendTimeout, &endpoint.writers)
        };
        wait.iter_mut().for_each(Wait::renew);
        let wait = wait.get_or_insert_with(|| Wait::on_socket(endpoint.options.enabled(timeout)));
        let is_bulk = !self.connection.is_spliced() && batch::forbids_spinning(self.connection.session());
        wait.bulk = is_bulk.then(|| self.connection.wake_threshold_for(room));
        if wait.until(&self.connection, wait_queue, ready)? { Ok(()) } else { Err(Errno::AGAIN.into()) }
    }

    #[inline]
    pub(crate) fn may_block(&self, flags: c_int) -> bool {
        flags & MSG_DONTWAIT == 0 && !self.is_nonblocking()
    }

    /// Blocks until `count` bytes can be read, or no more will come.
    pub(crate) fn block_for_bytes(&self, wait: &mut Option<Wait>, count: usize) -> Outcome<()> {
        self.block_to_fill(wait, count, 0)
    }

    /// The same, for a call that has room for `room` bytes.
    fn block_to_fill(&self, wait: &mut Option<Wait>, count: usize, room: usize) -> Outcome<()> {
        let connection = &self.connection;
        self.block(wait, Readiness::READABLE, room, || {
            connection.readable() as usize >= count || connection.is_drained_for_good()
        })
    }

    /// `read` and `readv`, for which no room means no call.
    #[inline]
    pub(crate) fn read(&self, buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
        if buffers.left() == 0 { Ok(0) } else { self.receive(buffers, flags) }
    }

    /// `writev`, for which no bytes mean no call, though for `write` they do not.
    #[inline]
    pub(crate) fn write_vectored(&self, fd: c_int, buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
        if buffers.left() == 0 { Ok(0) } else { self.send(fd, buffers, flags) }
    }

    #[inline]
    pub(crate) fn receive(&self, mut buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
        if flags & (MSG_OOB | MSG_ERRQUEUE) != 0 {
            return Err(if flags & MSG_ERRQUEUE != 0 { Errno::AGAIN } else { Errno::INVAL }.into());
        }
        let (connection, wanted) = (&self.connection, buffers.left());
        let enough =
            if flags & MSG_WAITALL != 0 { wanted } else { wanted.min(connection.low_water() as usize) };
        let (mut done, mut wait) = (0, None);
        let reading = if flags & MSG_PEEK != 0 { ReadMode::Peek } else { ReadMode::Take };
        // A peek cannot go on from where it stopped, so it waits first.
        if reading == ReadMode::Peek && enough > 1 && self.may_block(flags) {
            self.block_for_bytes(&mut wait, enough)
                .or_else(|stop| partial(connection.readable() as usize, stop).map(drop))?;
        }
        loop {
            let mut offered = false;
            let sink = |bytes: Bytes<'_>| {
                offered = true;
                if flags & MSG_TRUNC != 0 { bytes.len() } else { buffers.fill(connection, bytes) }
            };
            match connection.receive(wanted - done, reading, sink) {
                Ok(0) if offered => return partial(done, Errno::FAULT),
                Ok(0) => return Ok(done),
                Ok(count) => {
                    batch::note_read(if connection.is_spliced() { 0 } else { count });
                    done += count;
                }
                Err(Errno::AGAIN) => {}
                Err(error) => return partial(done, error),
            }
            if done >= enough.max(1) || done != 0 && reading == ReadMode::Peek {
                return Ok(done);
            }
            if !self.may_block(flags) {
                return partial(done, Errno::AGAIN);
            }
            if let Err(stop) = self.block_to_fill(&mut wait, 1, wanted - done) {
                return partial(done, stop);
            }
            // Reading on would use up an error that this call cannot report.
            if done != 0 && connection.readable() == 0 && connection.is_drained_for_good() {
                return Ok(done);
            }
        }
    }

    #[inline]
    pub(crate) fn send(&self, fd: c_int, mut buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
        if flags & (MSG_OOB | MSG_FASTOPEN) != 0 {
            return Err(if flags & MSG_OOB != 0 { Errno::OPNOTSUPP } else { Errno::ISCONN }.into());
        }
        if self.connection.can_elide() && self.is_elided(&buffers) {
            return self.send_elided(fd, &buffers, flags);
        }
        match self.send_from(fd, buffers.left(), flags, |bytes| buffers.drain(bytes))? {
            0 if buffers.left() != 0 => Err(Errno::FAULT.into()),
            sent => Ok(sent),
        }
    }

    #[inline]
    fn is_elided(&self, buffers: &Buffers<'_>) -> bool {
        buffers.parts(0).any(|part| self.connection.elides(part))
            && buffers.parts(0).map(<[u8]>::len).sum::<usize>() == buffers.left()
    }

    #[inline(never)]
    fn send_elided(&self, fd: c_int, buffers: &Buffers<'_>, flags: c_int) -> Outcome<usize> {
        let attempt = |done, more| {
            let sent = self.connection.send_elided(buffers.parts(done), more);
            sent.iter().for_each(|sent| {
                batch::note_write(self.connection.session(), sent.len, sent.len - sent.by_reference)
            });
            (sent.map(|sent| sent.len), false)
        };
        self.send_by(fd, buffers.left(), flags, attempt)
    }

    /// Sends `wanted` bytes, or as many as `source` has before it leaves part of a run unfilled.
    #[inline]
    pub(crate) fn send_from(
        &self,
        fd: c_int,
        wanted: usize,
        flags: c_int,
        mut source: impl FnMut(Bytes<'_>) -> usize,
    ) -> Outcome<usize> {
        self.send_by(fd, wanted, flags, |done, more| {
            let mut ran_dry = false;
            let fill = |bytes: Bytes<'_>| {
                let filled = source(bytes);
                ran_dry = filled < bytes.len();
                filled
            };
            let sent = self.connection.send(wanted - done, more, fill);
            if let (Ok(count), false) = (sent, self.connection.is_spliced()) {
                batch::note_write(self.connection.session(), count, count);
            }
            (sent, ran_dry)
        })
    }

    /// Makes attempts until `wanted` bytes have gone, blocking between them if the call may. Each is told
    /// how many have, and says too whether there are no more.
    #[inline]
    fn send_by(
        &self,
        fd: c_int,
        wanted: usize,
        flags: c_int,
        mut attempt: impl FnMut(usize, bool) -> (Result<usize, Errno>, bool),
    ) -> Outcome<usize> {
        let (connection, mut done, mut wait) = (&self.connection, 0, None);
        loop {
            let (sent, ran_dry) = attempt(done, flags & MSG_MORE != 0);
            match sent {
                Ok(count) if ran_dry || done + count == wanted => return Ok(done + count),
                Ok(count) => done += count,
                Err(Errno::AGAIN) => _ = self.refused_writes.fetch_add(1, Relaxed),
                Err(Errno::PIPE) if done == 0 && flags & MSG_NOSIGNAL == 0 => return Err(raise_sigpipe(fd)),
                Err(error) => return partial(done, error),
            }
            if !self.may_block(flags) {
                return partial(done, Errno::AGAIN);
            }
            if let Err(stop) = self.block(&mut wait, Readiness::WRITABLE, 0, || {
                !connection.readiness(Readiness::WRITABLE).is_empty()
            }) {
                return partial(done, stop);
            }
            if done != 0 && connection.is_unconnected() {
                return Ok(done);
            }
        }
    }
}

/// Has the kernel raise the signal, by writing nothing to the unconnected socket.
#[cold]
fn raise_sigpipe(fd: c_int) -> Stop {
    let _ = rustix::io::write(kernel::borrow(fd), &[]);
    Errno::PIPE.into()
}
