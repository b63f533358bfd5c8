//! One write to what may be a file in the directory.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use libc::iovec;
use rustix::fs::{self, OFlags, SeekFrom};
use rustix::io::Errno;
use tasio_interpose::errno;
use tasio_persist::{Log, Part};

use super::state::{self, State};
use super::{calls, eligibility, files};
use crate::buffers::{self, Vectors};
use crate::guard::Guard;
use crate::policy::{self, Sites};
use crate::spans::{Content, hints};
use crate::stats::{self, Counter};
use crate::{engine, output};

/// Where a write asks for its bytes to go.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    /// At the descriptor's offset, which then moves on.
    Current,
    At(i64),
    /// It has flags that the log does not model.
    Special,
}

/// Logs a write of `buffers()` if it is an append that should be, and otherwise makes it with `plain`.
pub(crate) fn write<'a>(
    fd: c_int,
    position: Position,
    buffers: impl FnOnce() -> &'a [iovec],
    plain: impl FnOnce() -> isize,
) -> Result<isize, Errno> {
    let Some(inode) = files::inode_of(fd) else { return Ok(plain()) };
    if let Some(len) = try_log(fd, inode, position, buffers())? {
        return Ok(len.cast_signed());
    }
    calls::before_change_of(inode).map(|_busy| plain())
}

fn try_log(fd: c_int, inode: u64, position: Position, buffers: &[iovec]) -> Result<Option<usize>, Errno> {
    // SAFETY: the descriptor is open, and if the program closes it meanwhile our calls fail as its own would.
    let file = unsafe { BorrowedFd::borrow_raw(fd) };
    let len = buffers.iter().fold(0usize, |len, buffer| len.saturating_add(buffer.iov_len));
    if !(1..=policy::MAX_COPY).contains(&len) || !buffers::are_plausible(buffers) {
        return Ok(None);
    }
    let is_logged = files::is_logged(inode);
    let may_start = !is_logged && len >= policy::threshold() && engine::may_elide() && !state::is_resting();
    let name = may_start.then(|| eligibility::name_of(fd)).flatten();
    let request = (is_logged || name.is_some()).then(|| Request::new(file, inode, position)).flatten();
    let Some(request) = request.filter(|request| is_logged || request.is_at_end()) else { return Ok(None) };
    calls::pthread_testcancel();
    let content = match Guard::enter() {
        // Once a buffer is adopted, the next input for it lands in the log even if the program never copies it.
        Some(_guard) => {
            if len >= policy::threshold() {
                policy::note_work(Sites::APPEND, len);
            }
            let is_wanted = |buffer: &_| policy::allows(Sites::APPEND) && hints::is_input(buffer);
            output::view_and_adopt(&Vectors::from(buffers), is_wanted)
        }
        None => output::in_place(buffers),
    };
    if !is_logged && content.is_all_in_program() {
        return Ok(None);
    }
    let log = state::with(|state| {
        if let Some(name) = name {
            state.start_logging(inode, name);
        }
        request.log(state, &content)
    })?;
    match log {
        Some(log) if request.flags.contains(OFlags::DSYNC) => calls::sync_log(&log).map(|()| Some(len)),
        log => Ok(log.map(|_| len)),
    }
}

/// A write of a kind that the log models, if it turns out to be at the end.
struct Request<'a> {
    file: BorrowedFd<'a>,
    inode: u64,
    position: Position,
    flags: OFlags,
}

impl<'a> Request<'a> {
    fn new(file: BorrowedFd<'a>, inode: u64, position: Position) -> Option<Self> {
        let flags = fs::fcntl_getfl(file).ok()?;
        let is_modelled = matches!(position, Position::Current | Position::At(0..))
            && flags.intersects(OFlags::WRONLY | OFlags::RDWR)
            && !flags.contains(OFlags::DIRECT);
        is_modelled.then_some(Self { file, inode, position, flags })
    }

    /// Whether it would continue a file of this length. With `O_APPEND`, even `pwrite` always does.
    fn continues(&self, length: u64) -> bool {
        self.flags.contains(OFlags::APPEND)
            || match self.position {
                Position::At(offset) => offset.cast_unsigned() == length,
                _ => fs::tell(self.file) == Ok(length),
            }
    }

    /// Whether it would continue the file, which is not logged.
    fn is_at_end(&self) -> bool {
        fs::fstat(self.file).is_ok_and(|status| self.continues(status.st_size.cast_unsigned()))
    }

    /// Logs the write and returns the log, or `None` if the write must be a plain one.
    fn log(&self, state: &mut State, content: &Content) -> Result<Option<Arc<Log>>, Errno> {
        let found = state.log_of(self.inode)?.filter(|&(_, length)| self.continues(length));
        let Some((log, length)) = found else { return Ok(None) };
        let mut parts = Vec::with_capacity(content.pieces().len());
        let mut others = Vectors::new();
        for piece in content.pieces() {
            let leased =
                piece.original().and_then(|original| original.part_of(&log, piece.address, piece.len));
            others.extend(leased.is_none().then(|| buffers::vector(piece.address, piece.len)));
            parts.push(leased.unwrap_or(Part::Other(piece.len)));
        }
        if !state.append(self.inode, &parts, |room| gather(&others, room))? {
            return Ok(None);
        }
        if matches!(self.position, Position::Current) {
            // The offset may lie past the real file's end. This fails only if the descriptor has been closed.
            let _ = fs::seek(self.file, SeekFrom::Start(length + content.len() as u64));
        }
        let in_place = content.len() - others.iter().map(|other| other.iov_len).sum::<usize>();
        stats::add(Counter::LoggedBytes, content.len());
        stats::add(Counter::LoggedInPlaceBytes, in_place);
        Ok(Some(log))
    }
}

/// Fills `room` from `buffers`. The kernel does it, so that a bad address is an error and not a crash.
fn gather(buffers: &[iovec], room: &mut [u8]) -> bool {
    let own = rustix::thread::gettid().as_raw_pid();
    let room = iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
    // SAFETY: only the room is written to.
    let read = || unsafe { libc::process_vm_readv(own, &room, 1, buffers.as_ptr(), buffers.len() as u64, 0) };
    errno::preserved(read) == room.iov_len.cast_signed()
}
