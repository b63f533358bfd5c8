//! Closing, duplicating and controlling descriptors.

use std::ffi::{c_int, c_uint, c_ulong};
use std::time::{Duration, Instant};

use tasio_client::Errno;
use tasio_interpose::{hidden, next};
use tasio_queues::SocketOption;

use crate::buffers::is_plausible;
use crate::door::{self, Outcome, Stop, fail};
use crate::object::{Kind, Object, Stream};
use crate::wait::{UNWATCHED_TICK, Wait};
use crate::{kernel, table, thread, travel};

/// The bytes that have not even been sent. Ours are counted with those not acknowledged.
const SIOCOUTQNSD: c_ulong = 0x894b;

/// The entry goes first, since the number can be reused as soon as the kernel has closed it. The
/// connection goes last, since the service may ask the kernel whether the socket is still open.
fn close_ours(fd: c_int) -> Outcome<usize> {
    let object = table::exchange(fd, None).ok_or(Stop::Pass)?;
    let result = kernel::close(fd);
    object.close_descriptor();
    linger(&object);
    Ok(result?)
}

/// `SO_LINGER`: the last close waits for the peer to acknowledge what was written.
fn linger(object: &Object) {
    let Kind::Stream(Stream { connection, .. }) = &object.kind else { return };
    let lingers = |_: &u64| object.is_closed() && connection.is_sole_holder() && connection.readable() == 0;
    let Some(seconds) = connection.endpoint().options.enabled(SocketOption::Linger).filter(lingers) else {
        return;
    };
    let _ = connection.shut_down(false, true);
    let mut wait = Wait::new(Instant::now(), Some(Duration::from_secs(seconds)));
    while connection.unacknowledged() != 0
        && !connection.has_failed()
        && !wait.has_expired()
        && wait.check().is_ok()
    {
        // SAFETY: there are no entries, and the time is valid.
        let _ = wait.nap(UNWATCHED_TICK, |time| unsafe { kernel::syscall!(SYS_ppoll, 0, 0, time, 0, 8) });
    }
}

/// Closes our descriptors in a range one by one, so that each connection ends as `close` would end it.
fn close_ours_between(first: c_uint, last: c_uint) {
    let inside = |fd: &c_int| (first..=last).contains(&fd.cast_unsigned());
    door::bookkeep(|| table::numbers().filter(inside).for_each(|fd| _ = close_ours(fd)));
}

/// # Safety
/// The program has asked for these descriptors to be closed.
unsafe fn close_between(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    let real = next!(close_range: fn(c_uint, c_uint, c_int) -> c_int);
    if flags & !libc::CLOSE_RANGE_UNSHARE.cast_signed() == 0 {
        close_ours_between(first, last);
    }
    // SAFETY: this is its signature.
    hidden::visible_ranges(first, last)
        .map(|(first, last)| unsafe { real(first, last, flags) })
        .find(|&result| result != 0)
        .unwrap_or(0)
}

/// Follows a call that has made `new` a duplicate of `old`.
fn duplicated(old: c_int, new: c_int) -> c_int {
    if new >= 0 && new != old && (table::tag(old).is_some() || table::tag(new).is_some()) {
        // A `vfork` child has no table of its own, and duplicates a socket only to leave it to `exec`.
        door::inside(|| {
            if thread::is_vfork_child() { travel::export(old) } else { table::set(new, table::get(old)) }
        });
    }
    new
}

fn duplicate_onto(old: c_int, new: c_int, real: impl FnOnce() -> c_int) -> c_int {
    if hidden::is_hidden(old) {
        return fail(Errno::BADF);
    }
    hidden::move_aside(new).map_or_else(fail, |()| duplicated(old, real()))
}

fn standard_streams_replaced_if_zero(result: c_int) -> c_int {
    if result == 0 {
        door::bookkeep(|| (0..3).for_each(|fd| table::set(fd, None)));
    }
    result
}

/// Follows a change of a socket's status flags.
fn flags_changed(fd: c_int) {
    let follow = || match table::get(fd).as_deref().map(|object| &object.kind) {
        Some(Kind::Stream(stream)) => stream.set_nonblocking(kernel::is_nonblocking(fd)),
        Some(Kind::Listening(listening)) if crate::options::signals_io(fd) => listening.bar(),
        _ => {}
    };
    if table::tag(fd).is_some_and(|tag| tag != table::Tag::Fresh) {
        door::bookkeep(follow);
    }
}

/// # Safety
/// `target` is valid, if it is plausible.
unsafe fn put_count(target: usize, count: u32) -> Outcome<usize> {
    let target = std::ptr::with_exposed_provenance_mut::<u32>(target);
    // SAFETY: the caller vouches for it.
    is_plausible(target)
        .then(|| unsafe { target.write_unaligned(count) })
        .map(|()| 0)
        .ok_or(Errno::FAULT.into())
}

doors! {
    fn close | __close(fd: c_int) -> c_int = |real| {
        thread::note_kernel_stirred();
        match table::tag(fd) {
            // The library's own closes must not be cancellation points, as libc's is.
            _ if tasio_interpose::Guard::is_held() => kernel::close(fd).map_or_else(fail, |_| 0),
            Some(_) => door::call(|| close_ours(fd)).unwrap_or_else(real),
            None if hidden::is_hidden(fd) => fail(Errno::BADF),
            None => real(),
        }
    };

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int = |real| close_between(first, last, flags);

    fn dup(old: c_int) -> c_int = |real| if hidden::is_hidden(old) { fail(Errno::BADF) } else { duplicated(old, real()) };

    fn dup2 | __dup2(old: c_int, new: c_int) -> c_int = |real| duplicate_onto(old, new, real);

    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int = |real| duplicate_onto(old, new, real);

    fn fcntl | fcntl64 | __fcntl(fd: c_int, command: c_int, argument: usize) -> c_int = |real| match command {
        // A loop that clears close-on-exec everywhere must not hand our descriptors to the next program.
        libc::F_SETFD | libc::F_SETFL if hidden::is_hidden(fd) && !tasio_interpose::Guard::is_held() => 0,
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicated(fd, real()),
        libc::F_SETFL => {
            let result = real();
            flags_changed(fd);
            result
        }
        _ => real(),
    };

    fn ioctl(fd: c_int, request: c_ulong, argument: usize) -> c_int = |real| match request & 0xffff_ffff {
        libc::FIONREAD => door::on_stream(fd, |stream| put_count(argument, stream.connection.readable())).unwrap_or_else(real),
        libc::TIOCOUTQ | SIOCOUTQNSD => {
            door::on_stream(fd, |stream| put_count(argument, stream.connection.unacknowledged())).unwrap_or_else(real)
        }
        libc::FIONBIO | libc::FIOASYNC => {
            let result = real();
            flags_changed(fd);
            result
        }
        _ => real(),
    };

    // These replace descriptors from inside libc.
    fn daemon(keep_directory: c_int, keep_streams: c_int) -> c_int = |real|
        if keep_streams == 0 { standard_streams_replaced_if_zero(real()) } else { real() };

    fn login_tty(terminal: c_int) -> c_int = |real| standard_streams_replaced_if_zero(real());

    fn forkpty(master: usize, name: usize, settings: usize, size: usize) -> c_int = |real|
        standard_streams_replaced_if_zero(real());

    fn freopen | freopen64(path: *const libc::c_char, mode: *const libc::c_char, stream: *mut libc::FILE) -> *mut libc::FILE = |real| {
        let (fd, result) = (tasio_interpose::errno::preserved(|| libc::fileno(stream)), real());
        if table::tag(fd).is_some() {
            door::bookkeep(|| table::set(fd, None));
        }
        result
    };
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn closefrom(first: c_int) {
    let first = first.max(0).cast_unsigned();
    // SAFETY: the program has asked for it, and this is `closefrom`'s signature.
    unsafe {
        if close_between(first, c_uint::MAX, 0) != 0 {
            // Before Linux 5.9, only the numbers past the last hidden one can be left to libc.
            let rest = hidden::visible_ranges(first, c_uint::MAX)
                .last()
                .map_or(first, |(rest, _)| rest)
                .cast_signed();
            (first.cast_signed()..rest).for_each(|fd| _ = close(fd));
            next!(closefrom: fn(c_int))(rest);
        }
    }
}
