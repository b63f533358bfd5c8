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
use super::{calls, files, home};
use crate::buffers::{self, Vectors, range_of};
use crate::content::{Content, Piece};
use crate::guard::Guard;
use crate::policy::{self, Cost};
use crate::stats::{self, Counter};
use crate::{Range, engine, hints, output, pages};

/// Where a write asks for its bytes to go.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    /// At the descriptor's offset, which then moves on.
    Current,
    At(i64),
    /// It has flags that the log does not model.
    Special,
}

/// Logs a write of `buffers()` if it is an append that should be, and otherwise makes it with `plain`.
pub(crate) fn write<'a>(
    fd: c_int,
    place: Place,
    buffers: impl FnOnce() -> &'a [iovec],
    plain: impl FnOnce() -> isize,
) -> Result<isize, Errno> {
    let Some(inode) = files::inode_of(fd) else { return Ok(plain()) };
    // SAFETY: the descriptor is open, and if the program closes it meanwhile our calls fail as its own would.
    let file = unsafe { BorrowedFd::borrow_raw(fd) };
    if let Some(len) = try_log(file, inode, place, buffers())? {
        return Ok(len.cast_signed());
    }
    calls::change_inode(inode).map(|_busy| plain())
}

/// `write` and `fsync` are cancellation points, and a thread may have no other.
pub(super) fn allow_cancellation() {
    unsafe extern "C-unwind" {
        safe fn pthread_testcancel();
    }
    pthread_testcancel();
}

fn try_log(
    file: BorrowedFd<'_>,
    inode: u64,
    place: Place,
    buffers: &[iovec],
) -> Result<Option<usize>, Errno> {
    let len = buffers.iter().fold(0usize, |len, buffer| len.saturating_add(buffer.iov_len));
    if !(1..=policy::LARGEST_COPY).contains(&len) || !buffers::are_plausible(buffers) {
        return Ok(None);
    }
    let is_logged = files::is_logged(inode);
    let may_start = !is_logged && len >= policy::threshold() && engine::may_elide() && !state::is_resting();
    let name = may_start.then(|| home::name_of(file)).flatten();
    let request = (is_logged || name.is_some()).then(|| Request::new(file, inode, place)).flatten();
    let Some(request) = request.filter(|request| is_logged || request.is_at_end()) else { return Ok(None) };
    allow_cancellation();
    let content = view(&Vectors::from(buffers));
    if !is_logged && content.is_all_in_program() {
        return Ok(None);
    }
    let log = state::with(|state| {
        name.into_iter().for_each(|name| state.take_on(inode, name));
        request.log(state, &content)
    })?;
    match log {
        Some(log) if request.flags.contains(OFlags::DSYNC) => calls::sync_log(&log).map(|()| Some(len)),
        log => Ok(log.map(|_| len)),
    }
}

/// What the program would read in `buffers`. Input that is appended again and again from the same place is
/// adopted, so that the next lands in the log even if the program never copies it.
fn view(buffers: &[iovec]) -> Content {
    let in_place = || buffers.iter().map(|buffer| Piece::in_program(range_of(buffer))).collect();
    let Some(_guard) = Guard::enter() else { return in_place() };
    let look = || output::view(buffers).unwrap_or_else(in_place);
    let content = look();
    let is_worth_adopting = |buffer: &Range| {
        (policy::threshold()..=policy::LARGEST_MESSAGE).contains(&buffer.len())
            && hints::is_input(buffer)
            && !pages::on_callers_stack(buffer)
            && policy::admits(buffer.len())
    };
    if !content.has_run_in_program(policy::shortest_span()) || !engine::may_elide() {
        return content;
    }
    for buffer in buffers.iter().map(range_of).filter(is_worth_adopting) {
        engine::start_and_step(|steps| steps.consider_adopting(&buffer));
    }
    look()
}

/// A write of a kind that the log models, if it turns out to be at the end.
struct Request<'a> {
    file: BorrowedFd<'a>,
    inode: u64,
    place: Place,
    flags: OFlags,
}

impl<'a> Request<'a> {
    fn new(file: BorrowedFd<'a>, inode: u64, place: Place) -> Option<Self> {
        let flags = fs::fcntl_getfl(file).ok()?;
        let is_modelled = matches!(place, Place::Current | Place::At(0..))
            && flags.intersects(OFlags::WRONLY | OFlags::RDWR)
            && !flags.contains(OFlags::DIRECT);
        is_modelled.then_some(Self { file, inode, place, flags })
    }

    /// Whether it would continue a file of this length. With `O_APPEND`, even `pwrite` always does.
    fn continues(&self, length: u64) -> bool {
        self.flags.contains(OFlags::APPEND)
            || match self.place {
                Place::At(offset) => offset.cast_unsigned() == length,
                _ => fs::tell(self.file) == Ok(length),
            }
    }

    /// The same, for a file that is not logged.
    fn is_at_end(&self) -> bool {
        fs::fstat(self.file).is_ok_and(|status| self.continues(status.st_size.cast_unsigned()))
    }

    /// Gives the log if it has taken the write.
    fn log(&self, state: &mut State, content: &Content) -> Result<Option<Arc<Log>>, Errno> {
        let found = state.log_of(self.inode)?.filter(|&(_, length)| self.continues(length));
        let Some((log, length)) = found else { return Ok(None) };
        let (mut parts, mut others) = (Vec::with_capacity(content.pieces().len()), Vectors::new());
        for piece in content.pieces() {
            let leased =
                piece.original().and_then(|original| original.part_of(&log, piece.address, piece.len));
            others.extend(leased.is_none().then(|| buffers::vector(piece.address, piece.len)));
            parts.push(leased.unwrap_or(Part::Other(piece.len)));
        }
        if !state.append(self.inode, &parts, |room| gather(&others, room))? {
            return Ok(None);
        }
        if matches!(self.place, Place::Current) {
            // The offset may lie past the real file's end. This fails only if the descriptor has been closed.
            let _ = fs::seek(self.file, SeekFrom::Start(length + content.len() as u64));
        }
        let in_place = content.len() - others.iter().map(|other| other.iov_len).sum::<usize>();
        policy::charge(Cost::Elision { skipped: in_place, snapshot: 0 });
        policy::charge(Cost::Crossing(in_place));
        stats::add(Counter::LoggedBytes, content.len());
        stats::add(Counter::LoggedInPlaceBytes, in_place);
        Ok(Some(log))
    }
}

/// Fills `room` from `buffers`. The kernel does it, so that a bad address is an error and not a crash.
fn gather(buffers: &[iovec], room: &mut [u8]) -> bool {
    let (own, room) =
        (rustix::thread::gettid(), iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() });
    // SAFETY: only the room is written to.
    let read = || unsafe {
        libc::process_vm_readv(
            own.as_raw_nonzero().get(),
            &room,
            1,
            buffers.as_ptr(),
            buffers.len() as u64,
            0,
        )
    };
    errno::preserved(read) == room.iov_len.cast_signed()
}
