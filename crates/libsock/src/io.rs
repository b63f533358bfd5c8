//! Receiving and sending, with the flags of `recv` and `send`.

use std::ffi::c_int;

use libc::{
    MSG_DONTWAIT, MSG_ERRQUEUE, MSG_FASTOPEN, MSG_MORE, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_TRUNC,
    MSG_WAITALL,
};
use tasio_client::{Connection, Errno, Payload, ReadMode};

use crate::buffers::Buffers;
use crate::outcome::{Outcome, Stop};
use crate::table::{self, Tag};
use crate::wait::Call;
use crate::{cancel, entry, kernel};

/// Makes a call on an accelerated connection. For any other descriptor this costs one load.
#[inline(always)]
pub(crate) fn on_stream<R: TryFrom<usize> + From<i8>>(
    fd: c_int,
    mut work: impl FnMut(&Connection) -> Outcome<usize>,
) -> Option<R> {
    if table::settled_tag(fd) != Some(Tag::Stream) {
        return None;
    }
    // SAFETY: work on a connection changes no entry of the table, and handlers do not run inside the library.
    entry::call(|| unsafe {
        table::with(fd, |object| work(object.and_then(|it| it.connection()).ok_or(Stop::Pass)?))
    })
}

/// Like [`on_stream`], for a call that POSIX makes a cancellation point.
#[inline(always)]
pub(crate) fn transfer<R: TryFrom<usize> + From<i8>>(
    fd: c_int,
    mut work: impl FnMut(&Connection) -> Outcome<usize>,
) -> Option<R> {
    on_stream(fd, |stream| cancel::check().and_then(|()| work(stream)))
}

/// `read` and `readv`, which do nothing if there is no room.
#[inline]
pub(crate) fn read(stream: &Connection, buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
    if buffers.left() == 0 { Ok(0) } else { receive(stream, buffers, flags) }
}

/// `writev`, which unlike `write` does nothing if there are no bytes.
#[inline]
pub(crate) fn write_vectored(
    stream: &Connection,
    fd: c_int,
    buffers: Buffers<'_>,
    flags: c_int,
) -> Outcome<usize> {
    if buffers.left() == 0 { Ok(0) } else { send(stream, fd, buffers, flags) }
}

#[inline]
pub(crate) fn receive(stream: &Connection, mut buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
    if flags & (MSG_OOB | MSG_ERRQUEUE) != 0 {
        return Err(if flags & MSG_ERRQUEUE != 0 { Errno::AGAIN } else { Errno::INVAL }.into());
    }
    let reading = if flags & MSG_PEEK != 0 { ReadMode::Peek } else { ReadMode::Take };
    let mut call = Call::new(stream, flags & MSG_DONTWAIT != 0);
    call.receive(buffers.left(), flags & MSG_WAITALL != 0, reading, |run| {
        if flags & MSG_TRUNC != 0 { run.len() } else { buffers.fill(stream, run) }
    })
}

#[inline]
pub(crate) fn send(stream: &Connection, fd: c_int, buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
    if flags & (MSG_OOB | MSG_FASTOPEN) != 0 {
        return Err(if flags & MSG_OOB != 0 { Errno::OPNOTSUPP } else { Errno::ISCONN }.into());
    }
    let sent = Call::new(stream, flags & MSG_DONTWAIT != 0).send(buffers, flags & MSG_MORE != 0);
    if flags & MSG_NOSIGNAL == 0 { with_sigpipe(fd, sent) } else { sent }
}

/// If a write has failed with `EPIPE`, has the kernel raise the signal, by writing nothing to the unconnected socket.
#[inline]
pub(crate) fn with_sigpipe(fd: c_int, sent: Outcome<usize>) -> Outcome<usize> {
    if sent == Err(Errno::PIPE.into()) {
        let _ = rustix::io::write(kernel::borrow(fd), &[]);
    }
    sent
}
