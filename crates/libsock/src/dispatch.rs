//! Sends a call on a descriptor to whatever carries its connection now: the service, a splice or the kernel.

use std::ffi::c_int;
use std::os::fd::AsRawFd;

use tasio_client::{Connection, Direction, Errno, Readiness, Splice};
use tasio_interpose::{Guard, errno};

use crate::client::CLIENT;
use crate::kernel::borrow;
use crate::object::Kind;
use crate::outcome::{Outcome, Stop};
use crate::table::{self, Tag};
use crate::{cancel, entry, stats, takeover, unseen_close, usage};

/// An accelerated connection.
#[derive(Clone, Copy)]
pub(crate) enum Stream<'a> {
    Carried(&'a Connection),
    Spliced(&'a Splice),
}

impl Stream<'_> {
    /// `FIONREAD`.
    pub(crate) fn readable(self) -> u32 {
        match self {
            Self::Carried(connection) => connection.readable(),
            Self::Spliced(splice) => splice.readable(),
        }
    }

    /// `SO_ERROR`.
    pub(crate) fn take_error(self) -> Option<Errno> {
        match self {
            Self::Carried(connection) => connection.take_error(),
            Self::Spliced(splice) => splice.take_error(),
        }
    }

    pub(crate) fn has_error(self) -> bool {
        match self {
            Self::Carried(connection) => connection.endpoint().has_error(),
            Self::Spliced(splice) => splice.readiness(Readiness::empty()).contains(Readiness::ERROR),
        }
    }
}

/// What a function returns to the program.
pub(crate) trait Count: TryFrom<usize> + TryInto<usize> + From<i8> + Copy {}

impl Count for isize {}
impl Count for c_int {}

/// Makes a call that moves bytes, or asks about them. For a descriptor that is not a TCP socket this costs one load.
///
/// `work` serves an accelerated connection, and otherwise `real` is libc's function. If `moves` is given, the result of
/// that counts bytes in this direction.
#[inline(always)]
pub(crate) fn on_connection<R: Count>(
    fd: c_int,
    moves: Option<Direction>,
    mut work: impl FnMut(Stream<'_>) -> Outcome<usize>,
    real: impl FnOnce() -> R,
) -> R {
    if table::tag(fd) == Some(Tag::Spliced) && unseen_close::is_due() {
        entry::inside_own_process(|| unseen_close::check(fd));
    }
    let counted = |result: R, is_accelerated| {
        stats::count(fd, moves.zip(result.try_into().ok()), is_accelerated);
        result
    };
    loop {
        match table::settled_tag(fd) {
            Some(Tag::Stream | Tag::Spliced) => {
                let (mut has_changed, mut wants_review) = (false, false);
                // SAFETY: work on a connection changes no entry of the table, and handlers do not run inside the library.
                let result = entry::call(|| unsafe {
                    table::with(fd, |object| match object.map(|object| &object.kind) {
                        Some(Kind::Spliced(spliced)) => {
                            let outcome =
                                unseen_close::while_using(fd, || work(Stream::Spliced(&spliced.splice)));
                            wants_review = spliced.splice.wants_review();
                            outcome
                        }
                        Some(Kind::Stream(connection)) => work(Stream::Carried(connection)),
                        _ => {
                            has_changed = true;
                            Err(Stop::Pass)
                        }
                    })
                });
                if wants_review {
                    review_splice(fd);
                }
                match result {
                    Some(result) => return counted(result, true),
                    None if has_changed => {}
                    None => return counted(real(), false),
                }
            }
            Some(Tag::Kernel | Tag::Unconnected) if !Guard::is_held() => {
                let Some(in_use) = enter_kernel(fd, moves.is_some()) else { continue };
                let result = real();
                leave_kernel(fd, in_use, moves.zip(result.try_into().ok()));
                return counted(result, false);
            }
            _ => {
                if moves == Some(Direction::In) {
                    unseen_close::check_last_used();
                }
                return counted(real(), false);
            }
        }
    }
}

#[cold]
fn review_splice(fd: c_int) {
    entry::inside_own_process(|| {
        takeover::review_splice(fd);
        takeover::hasten(fd);
        unseen_close::take_turn();
    });
}

/// Counts a call that is to go to the kernel, unless the connection has been taken over meanwhile.
#[inline(never)]
fn enter_kernel(fd: c_int, moves_bytes: bool) -> Option<usage::InUse> {
    if moves_bytes && CLIENT.is_eager() {
        entry::inside_own_process(|| takeover::review(fd, None));
    }
    let in_use = usage::enter(fd);
    if matches!(table::tag(fd), Some(Tag::Stream | Tag::Spliced)) {
        in_use.leave();
        return None;
    }
    Some(in_use)
}

#[inline(never)]
fn leave_kernel(fd: c_int, in_use: usage::InUse, moved: Option<(Direction, usize)>) {
    let Some((direction, count @ 1..)) = moved else { return in_use.leave() };
    let note = || {
        // SAFETY: this changes no entry of the table, and handlers do not run inside the library.
        let is_due = unsafe {
            table::with(fd, |object| {
                let candidate = object?.candidate()?;
                candidate.note(borrow(fd), direction, count);
                Some(candidate.is_due())
            })
        };
        in_use.leave();
        if is_due == Some(true) {
            takeover::review(fd, None);
        }
    };
    entry::inside_own_process(note).unwrap_or_else(|| in_use.leave());
}

/// Like [`on_connection`], for a call that POSIX makes a cancellation point.
#[inline(always)]
pub(crate) fn transfer<R: Count>(
    fd: c_int,
    moves: Option<Direction>,
    mut work: impl FnMut(Stream<'_>) -> Outcome<usize>,
    real: impl FnOnce() -> R,
) -> R {
    on_connection(fd, moves, |stream| cancel::check().and_then(|()| work(stream)), real)
}

/// Makes a call that the kernel's socket answers, wherever that is. `real` is given its number, and must not block.
/// `carried` answers for a connection that has none.
#[inline]
pub(crate) fn on_socket(
    fd: c_int,
    mut carried: impl FnMut(&Connection) -> Outcome<usize>,
    real: impl Fn(c_int) -> c_int,
) -> c_int {
    let work = |stream: Stream<'_>| match stream {
        Stream::Carried(connection) => carried(connection),
        Stream::Spliced(splice) => on_parked(splice, &real),
    };
    on_connection(fd, None, work, || real(fd))
}

/// Makes a call of libc's on a parked socket.
pub(crate) fn on_parked(splice: &Splice, mut real: impl FnMut(c_int) -> c_int) -> Outcome<usize> {
    let failure = |_| Errno::from_raw_os_error(errno::get().clamp(1, 4095)).into();
    splice.between_thaws(|| real(splice.socket().as_raw_fd()).try_into().map_err(failure))
}

/// For [`on_socket`], where the socket that stands for a connection of the service's gives the right answer.
pub(crate) fn pass(_: &Connection) -> Outcome<usize> {
    Err(Stop::Pass)
}
