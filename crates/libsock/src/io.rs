//! Receiving and sending, with the flags of `recv` and `send`.

use std::ffi::c_int;

use libc::{
    MSG_DONTWAIT, MSG_ERRQUEUE, MSG_FASTOPEN, MSG_MORE, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_TRUNC,
    MSG_WAITALL,
};
use rustix::net::{RecvFlags, SendFlags};
use tasio_client::{Connection, Direction, Errno, Payload, ReadFlags, ReadMode, Room, Splice};

use crate::buffers::Buffers;
use crate::dispatch::Stream;
use crate::kernel;
use crate::outcome::Outcome;
use crate::wait::{Call, Interruptible};

/// Whether a receiving call with these flags uses up the bytes that it gives.
#[inline(always)]
pub(crate) fn taken(flags: c_int) -> Option<Direction> {
    (flags & (MSG_PEEK | MSG_OOB | MSG_ERRQUEUE) == 0).then_some(Direction::In)
}

/// `read` and `readv`, which do nothing if there is no room.
#[inline(always)]
pub(crate) fn read(stream: Stream<'_>, buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
    if buffers.left() == 0 { Ok(0) } else { receive(stream, buffers, flags) }
}

/// `writev`, which unlike `write` does nothing if there are no bytes.
#[inline(always)]
pub(crate) fn write_vectored(
    stream: Stream<'_>,
    fd: c_int,
    buffers: Buffers<'_>,
    flags: c_int,
) -> Outcome<usize> {
    if buffers.left() == 0 { Ok(0) } else { send(stream, fd, buffers, flags) }
}

#[inline]
pub(crate) fn receive(stream: Stream<'_>, mut buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
    match stream {
        Stream::Spliced(splice) if flags & (MSG_OOB | MSG_ERRQUEUE) != 0 => {
            receive_out_of_band(splice, buffers, flags)
        }
        Stream::Spliced(splice) => {
            splice.receive::<Interruptible, _>(&mut buffers, ReadFlags::from_bits_truncate(flags))
        }
        Stream::Carried(connection) => receive_carried(connection, buffers, flags),
    }
}

/// Urgent data is only ever the kernel's, and a read of it never blocks.
#[cold]
fn receive_out_of_band(splice: &Splice, mut buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
    // SAFETY: only the kernel's bytes are written there.
    let first = unsafe { buffers.parts_mut(0) }.next().unwrap_or_default();
    let flags = RecvFlags::from_bits_retain(flags.cast_unsigned()) | RecvFlags::DONTWAIT;
    Ok(rustix::net::recv(splice.socket(), first, flags)?.1)
}

#[inline]
fn receive_carried(connection: &Connection, mut buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
    if flags & (MSG_OOB | MSG_ERRQUEUE) != 0 {
        return Err(if flags & MSG_ERRQUEUE != 0 { Errno::AGAIN } else { Errno::INVAL }.into());
    }
    let reading = if flags & MSG_PEEK != 0 { ReadMode::Peek } else { ReadMode::Take };
    let mut call = Call::new(connection, flags & MSG_DONTWAIT != 0);
    call.receive(buffers.left(), flags & MSG_WAITALL != 0, reading, |run| {
        if flags & MSG_TRUNC != 0 { run.len() } else { buffers.fill(connection, run) }
    })
}

#[inline]
pub(crate) fn send(stream: Stream<'_>, fd: c_int, mut buffers: Buffers<'_>, flags: c_int) -> Outcome<usize> {
    let sent = match stream {
        _ if flags & MSG_FASTOPEN != 0 => Err(Errno::ISCONN.into()),
        Stream::Spliced(splice) => match splice
            .send::<Interruptible>(&mut buffers, SendFlags::from_bits_retain(flags.cast_unsigned()))
        {
            Ok(0) if buffers.left() != 0 => Err(Errno::FAULT.into()),
            sent => sent,
        },
        Stream::Carried(_) if flags & MSG_OOB != 0 => Err(Errno::OPNOTSUPP.into()),
        Stream::Carried(connection) => {
            Call::new(connection, flags & MSG_DONTWAIT != 0).send(buffers, flags & MSG_MORE != 0)
        }
    };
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
