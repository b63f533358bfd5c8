//! `sendfile` and `splice`: the kernel reads or writes the stream's memory directly.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{POLLIN, POLLOUT, RWF_NOWAIT, SPLICE_F_MORE, SPLICE_F_NONBLOCK, iovec, pollfd};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};
use rustix::net::SendFlags;
use tasio_client::{Errno, Feed, ReadFlags, ReadMode, Splice, TICK, Unsent};
use tasio_interpose::syscall;
use tasio_queues::Bytes;

use crate::buffers::MAX_BYTES;
use crate::dispatch::Stream;
use crate::io::with_sigpipe;
use crate::kernel::{self, borrow};
use crate::outcome::{Outcome, Stop};
use crate::wait::{self, Call, Interruptible, Wait};

/// What a pipe that polls writable always has room for.
const PIPE_BUF: usize = 4096;
/// How much of a file is read at a time for the kernel's socket.
const FILE_PIECE: usize = 256 << 10;

fn kind_of(fd: c_int) -> Result<FileType, Errno> {
    Ok(FileType::from_raw_mode(fstat(borrow(fd))?.st_mode))
}

pub(crate) fn is_pipe(fd: c_int) -> bool {
    kind_of(fd) == Ok(FileType::Fifo)
}

/// Turns a system call that moves a run of bytes into a source or a sink, keeping its error.
fn noting<'a>(
    error: &'a mut Option<Errno>,
    mut call: impl FnMut(Bytes<'_>) -> Result<usize, Errno> + 'a,
) -> impl FnMut(Bytes<'_>) -> usize + 'a {
    move |bytes| call(bytes).inspect_err(|&failure| *error = Some(failure)).unwrap_or(0)
}

/// Reads or writes a pipe without blocking, whatever its mode.
fn try_pipe(pipe: c_int, bytes: Bytes<'_>, events: i16) -> Result<usize, Errno> {
    let number = if events == POLLIN { libc::SYS_preadv2 } else { libc::SYS_pwritev2 };
    let call = |len, flags: c_int| {
        let part = iovec { iov_base: bytes.as_ptr().cast(), iov_len: len };
        let arguments = [pipe as usize, (&raw const part).addr(), 1, usize::MAX, 0, flags as usize];
        // SAFETY: the range is shared memory that this call has reserved, or holds.
        unsafe { tasio_interpose::raw::syscall(number, &arguments) }
    };
    match call(bytes.len(), RWF_NOWAIT) {
        // Named pipes, and all before Linux 6.4, must be asked first.
        Err(Errno::OPNOTSUPP) if !kernel::is_ready(pipe, events) => Err(Errno::AGAIN),
        Err(Errno::OPNOTSUPP) => {
            call(if events == POLLIN { bytes.len() } else { bytes.len().min(PIPE_BUF) }, 0)
        }
        result => result,
    }
}

fn await_pipe(pipe: c_int, events: i16, flags: c_uint) -> Outcome<()> {
    let mut wait = None;
    while !kernel::is_ready(pipe, events) {
        if flags & SPLICE_F_NONBLOCK != 0 || kernel::is_nonblocking(pipe) {
            return Err(Errno::AGAIN.into());
        }
        let wait = wait.get_or_insert_with(|| Wait::on_socket(None));
        let mut entry = pollfd { fd: pipe, events, revents: 0 };
        wait.check()?;
        // SAFETY: the pointers are to one entry and to a valid time.
        let poll = |time| unsafe { syscall!(SYS_ppoll, &raw mut entry, 1, time, 0, 8) };
        let _ = wait.sleep(TICK, |length| wait::sleep(length, poll));
    }
    Ok(())
}

/// Only what the stream has room for is read, so the file's position follows what was sent.
pub(crate) fn send_file(
    stream: Stream<'_>,
    fd: c_int,
    file: c_int,
    mut offset: Option<&mut i64>,
    count: usize,
) -> Outcome<usize> {
    let flags = fcntl_getfl(borrow(file))?;
    if flags & OFlags::ACCMODE == OFlags::WRONLY {
        return Err(Errno::BADF.into());
    }
    match kind_of(file)? {
        FileType::Fifo | FileType::Socket if offset.is_some() => return Err(Errno::SPIPE.into()),
        FileType::Fifo | FileType::Socket | FileType::Directory => return Err(Errno::INVAL.into()),
        _ if count == 0 => return Ok(0),
        _ => {}
    }
    let stream = match stream {
        Stream::Carried(connection) => connection,
        // A ring has no aligned room, so the caller gives the connection back.
        Stream::Spliced(_) if flags.contains(OFlags::DIRECT) => return Err(Stop::Pass),
        Stream::Spliced(splice) => return with_sigpipe(fd, send_file_spliced(splice, file, offset, count)),
    };
    let mut error = None;
    // SAFETY: the range is shared memory that this call has reserved.
    let read = noting(&mut error, |bytes| unsafe {
        let Some(offset) = offset.as_deref_mut() else {
            return syscall!(SYS_read, file, bytes.as_ptr(), bytes.len());
        };
        let position = usize::try_from(*offset).map_err(|_| Errno::INVAL)?;
        let count = syscall!(SYS_pread64, file, bytes.as_ptr(), bytes.len(), position)?;
        *offset += count as i64;
        Ok(count)
    });
    let sent = with_sigpipe(fd, Call::new(stream, false).send_from(count.min(MAX_BYTES), false, read))?;
    error.filter(|_| sent == 0).map_or(Ok(sent), |error| Err(error.into()))
}

/// Part of a file, which a spliced write may ask for more than once.
struct FilePart {
    file: c_int,
    start: u64,
    len: usize,
    error: Option<Errno>,
}

impl Feed for FilePart {
    fn size(&self) -> usize {
        self.len
    }

    fn copy(&mut self, skip: usize, run: Bytes<'_>) -> usize {
        let position = usize::try_from(self.start).unwrap_or(usize::MAX).saturating_add(skip);
        // SAFETY: the range is shared memory that this call has reserved.
        let read = unsafe { syscall!(SYS_pread64, self.file, run.as_ptr(), run.len(), position) };
        read.inspect_err(|&error| self.error = Some(error)).unwrap_or(0)
    }

    /// The kernel's own `sendfile` would block.
    fn send(
        &mut self,
        skip: usize,
        most: usize,
        socket: BorrowedFd<'_>,
        flags: SendFlags,
    ) -> Result<usize, Errno> {
        let mut piece = Vec::with_capacity(most.min(self.len - skip).min(FILE_PIECE));
        let read = rustix::io::pread(
            borrow(self.file),
            rustix::buffer::spare_capacity(&mut piece),
            self.start + skip as u64,
        );
        if read.inspect_err(|&error| self.error = Some(error)).unwrap_or(0) == 0 {
            return Ok(0);
        }
        Unsent::new(&piece, &[]).send(0, most.min(self.len - skip), socket, flags)
    }
}

fn send_file_spliced(splice: &Splice, file: c_int, offset: Option<&mut i64>, count: usize) -> Outcome<usize> {
    let start = match &offset {
        Some(offset) => u64::try_from(**offset).map_err(|_| Errno::INVAL)?,
        None => rustix::fs::tell(borrow(file)).map_err(|_| Errno::INVAL)?,
    };
    let mut part = FilePart { file, start, len: count.min(MAX_BYTES), error: None };
    let sent = splice.send::<Interruptible>(&mut part, SendFlags::empty())?;
    match offset {
        Some(offset) => *offset += sent as i64,
        None => _ = rustix::fs::seek(borrow(file), rustix::fs::SeekFrom::Start(start + sent as u64)),
    }
    part.error.filter(|_| sent == 0).map_or(Ok(sent), |error| Err(error.into()))
}

/// What a pipe holds, for a splice that still serves its reads, and has given its writes back.
struct PipeContents {
    pipe: c_int,
    len: usize,
}

impl Feed for PipeContents {
    fn size(&self) -> usize {
        self.len
    }

    fn copy(&mut self, _: usize, run: Bytes<'_>) -> usize {
        try_pipe(self.pipe, run, POLLIN).unwrap_or(0)
    }

    fn send(
        &mut self,
        skip: usize,
        most: usize,
        socket: BorrowedFd<'_>,
        _: SendFlags,
    ) -> Result<usize, Errno> {
        if !kernel::is_ready(socket.as_raw_fd(), POLLOUT) {
            return Err(Errno::AGAIN);
        }
        // SAFETY: no pointer is passed.
        unsafe {
            syscall!(
                SYS_splice,
                self.pipe,
                0,
                socket.as_raw_fd(),
                0,
                most.min(self.len - skip),
                SPLICE_F_NONBLOCK
            )
        }
    }
}

pub(crate) fn splice_from_pipe(
    stream: Stream<'_>,
    fd: c_int,
    pipe: c_int,
    count: usize,
    flags: c_uint,
) -> Outcome<usize> {
    loop {
        await_pipe(pipe, POLLIN, flags)?;
        let mut error = None;
        let waiting = usize::try_from(rustix::io::ioctl_fionread(borrow(pipe))?).unwrap_or(usize::MAX);
        let stream = match stream {
            Stream::Carried(connection) => connection,
            Stream::Spliced(splice) => {
                let mut contents = PipeContents { pipe, len: count.min(waiting.clamp(1, PIPE_BUF)) };
                return splice.send::<Interruptible>(&mut contents, SendFlags::empty());
            }
        };
        let read = noting(&mut error, |bytes| try_pipe(pipe, bytes, POLLIN));
        let sent =
            Call::new(stream, false).send_from(count.min(waiting.max(1)), flags & SPLICE_F_MORE != 0, read);
        match (with_sigpipe(fd, sent)?, error) {
            (0, Some(Errno::AGAIN)) => {}
            (0, Some(error)) => return Err(error.into()),
            (sent, _) => return Ok(sent),
        }
    }
}

/// For a splice whose unread bytes could not be given back.
fn copy_to_pipe(splice: &Splice, pipe: c_int, count: usize, flags: c_uint) -> Outcome<usize> {
    await_pipe(pipe, POLLOUT, flags)?;
    let piece = &mut [0; PIPE_BUF][..count.min(PIPE_BUF)];
    let len = splice.receive::<Interruptible, _>(piece, ReadFlags::PEEK)?;
    let written = rustix::io::write(borrow(pipe), &piece[..len])?;
    if written != 0 {
        splice.receive::<Interruptible, _>(&mut piece[..written], ReadFlags::WAIT_FOR_ALL)?;
    }
    Ok(written)
}

pub(crate) fn splice_to_pipe(stream: Stream<'_>, pipe: c_int, count: usize, flags: c_uint) -> Outcome<usize> {
    let stream = match stream {
        Stream::Carried(connection) => connection,
        Stream::Spliced(splice) => return copy_to_pipe(splice, pipe, count, flags),
    };
    let flags = if stream.is_nonblocking() { flags | SPLICE_F_NONBLOCK } else { flags };
    let mut call = Call::new(stream, false);
    loop {
        await_pipe(pipe, POLLOUT, flags)?;
        let mut error = None;
        let write = noting(&mut error, |bytes| try_pipe(pipe, bytes, POLLOUT));
        // Another holder could go on after these bytes before the pipe had taken them all.
        let count = if stream.has_other_readers() { count.min(PIPE_BUF) } else { count };
        match (stream.receive(count, ReadMode::Take, write), error) {
            (Ok(0), Some(Errno::AGAIN)) => {}
            (Ok(0), Some(error)) => return Err(error.into()),
            (Err(Errno::AGAIN), _) => call.await_bytes(1, 0)?,
            (result, _) => return result.map_err(Stop::Error),
        }
    }
}
