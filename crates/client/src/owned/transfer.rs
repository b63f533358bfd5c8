//! The reads and writes of an owned connection, which go to its splice or else to the kernel.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};

use rustix::net::SendFlags;
use socket2::SockRef;

use crate::{Candidate, Direction, Errno, ReadFlags, ReadMode, Room, Splice, Uninterrupted, Unsent};

/// The most buffers that the kernel takes in one call.
const MAX_BUFFERS: usize = libc::UIO_MAXIOV as usize;

/// How the caller waits for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    /// In the call, unless the socket has been set not to block.
    InCall,
    /// Between calls. The socket does not block.
    Outside,
    /// The same, and it [reports](Splice::note_kernel_event) the kernel's events, so that no call need poll for them.
    Watched,
}

/// The right to read and write, during which the connection is not switched.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub(super) socket: &'a TcpStream,
    pub(super) candidate: Option<&'a Candidate>,
    pub(super) splice: Option<&'a Splice>,
    pub(super) waiting: Waiting,
}

pub(super) fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

impl<'a> Transfer<'a> {
    /// The splice, if there is one.
    #[inline]
    pub fn splice(self) -> Option<&'a Splice> {
        self.splice
    }

    /// Reads into memory that need not be initialised. As many bytes as the result says then are.
    #[inline]
    pub fn read_uninit(self, buffer: &mut [MaybeUninit<u8>], mode: ReadMode) -> Result<usize, Errno> {
        let is_peek = mode == ReadMode::Peek;
        let flags = if is_peek { ReadFlags::PEEK } else { ReadFlags::empty() };
        if let Some(splice) = self.splice {
            return self.receive(splice, buffer, flags);
        }
        let start = buffer.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most the buffer's length.
        let count = unsafe { libc::recv(self.socket.as_raw_fd(), start, buffer.len(), flags.bits()) };
        let result = usize::try_from(count).map_err(|_| io::Error::last_os_error());
        if is_peek { result.map_err(errno_of) } else { self.noted(Direction::In, result) }
    }

    /// `recv`.
    #[inline]
    pub fn read(self, buffer: &mut [u8], mode: ReadMode) -> Result<usize, Errno> {
        // SAFETY: the layouts are equal, and a read writes only initialised bytes.
        self.read_uninit(unsafe { &mut *(std::ptr::from_mut(buffer) as *mut [MaybeUninit<u8>]) }, mode)
    }

    /// Reads into the spare capacity of `bytes`, and lengthens it.
    #[inline]
    pub fn read_onto(self, bytes: &mut Vec<u8>) -> Result<usize, Errno> {
        let count = self.read_uninit(bytes.spare_capacity_mut(), ReadMode::Take)?;
        // SAFETY: the read has initialised so many bytes of the spare capacity.
        unsafe { bytes.set_len(bytes.len() + count) };
        Ok(count)
    }

    /// `readv`. Unlike `recv`, it does not look at the connection if there is no room.
    pub fn read_vectored(mut self, buffers: &mut [IoSliceMut<'_>]) -> Result<usize, Errno> {
        let count = buffers.len().min(MAX_BUFFERS);
        let buffers = &mut buffers[..count];
        match self.splice {
            Some(_) if buffers.size() == 0 => Ok(0),
            Some(splice) => self.receive(splice, buffers, ReadFlags::empty()),
            None => {
                let result = self.socket.read_vectored(buffers);
                self.noted(Direction::In, result)
            }
        }
    }

    /// `send`.
    #[inline]
    pub fn write(self, bytes: &[u8]) -> Result<usize, Errno> {
        match self.splice {
            Some(splice) => self.send(splice, Unsent::new(bytes, &[])),
            None => self.noted(Direction::Out, { self.socket }.write(bytes)),
        }
    }

    /// `writev`.
    #[inline]
    pub fn write_vectored(self, buffers: &[IoSlice<'_>]) -> Result<usize, Errno> {
        let buffers = &buffers[..buffers.len().min(MAX_BUFFERS)];
        match self.splice {
            Some(splice) => self.send(splice, Unsent::new(&[], buffers)),
            // std's `writev` would raise `SIGPIPE`, which its `write` does not.
            None => {
                let sent = SockRef::from(self.socket).send_vectored_with_flags(buffers, libc::MSG_NOSIGNAL);
                self.noted(Direction::Out, sent)
            }
        }
    }

    #[inline]
    fn receive<R: Room + ?Sized>(
        self,
        splice: &Splice,
        room: &mut R,
        flags: ReadFlags,
    ) -> Result<usize, Errno> {
        match self.waiting {
            Waiting::InCall => splice.receive::<Uninterrupted, R>(room, flags),
            Waiting::Outside | Waiting::Watched => splice.try_receive(room, 0, flags),
        }
    }

    #[inline]
    fn send(self, splice: &Splice, mut bytes: Unsent<'_>) -> Result<usize, Errno> {
        match self.waiting {
            Waiting::InCall => splice.send::<Uninterrupted>(&mut bytes, SendFlags::empty()),
            Waiting::Outside | Waiting::Watched => splice.try_send(&mut bytes, 0, SendFlags::empty()),
        }
    }

    /// Counts what a call of the kernel's has moved.
    #[inline]
    fn noted(self, direction: Direction, result: io::Result<usize>) -> Result<usize, Errno> {
        if let (Some(candidate), Ok(count @ 1..)) = (self.candidate, &result) {
            candidate.note(self.socket.as_fd(), direction, *count);
        }
        result.map_err(errno_of)
    }
}
