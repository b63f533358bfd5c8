//! Closing, duplicating and controlling descriptors.

use std::ffi::{c_int, c_uint, c_ulong};

use tasio_client::{Errno, Fallback, OptionName};
use tasio_interpose::errno::fail;
use tasio_interpose::{hidden, next};

use super::opening::{forget_stale, make_room};
use crate::buffers::is_plausible;
use crate::dispatch::{Stream, on_connection, on_parked, on_socket, pass};
use crate::object::Kind;
use crate::outcome::Outcome;
use crate::table::Tag;
use crate::takeover::{self, Switching};
use crate::{entry, fd_passing, kernel, stats, table, thread, usage};

/// The bytes that have not even been sent. Ours are counted with those not acknowledged.
const SIOCOUTQNSD: c_ulong = 0x894b;

/// Closes our descriptors in a range one by one, so that each connection ends as `close` would end it.
fn close_ours_between(first: c_uint, last: c_uint) {
    let inside = |fd: &c_int| (first..=last).contains(&fd.cast_unsigned());
    entry::inside_own_process(|| {
        // The epoll sets go first, so that no connection is given back for their sake.
        let sets = table::numbers().filter(|&fd| table::tag(fd) == Some(Tag::Epoll));
        sets.chain(table::numbers()).filter(inside).for_each(|fd| _ = takeover::close(fd));
        stats::close_between(first, last);
    });
}

/// # Safety
/// The program has asked for these descriptors to be closed.
unsafe fn close_between(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    let real = next!(close_range: fn(c_uint, c_uint, c_int) -> c_int);
    if flags & !libc::CLOSE_RANGE_UNSHARE.cast_signed() == 0 {
        close_ours_between(first, last);
    }
    // SAFETY: this is its signature.
    hidden::close_visible(first, last, |first, last| unsafe { real(first, last, flags) })
}

/// Runs a call that makes a duplicate of `old`.
fn duplicate(old: c_int, real: impl FnOnce() -> c_int) -> c_int {
    // A `vfork` child has no table of its own, and duplicates a socket only to leave it to `exec`.
    if thread::is_vfork_child() {
        table::tag(old).and_then(|_| entry::inside(|| fd_passing::export_from_vfork_child(old)));
        return real();
    }
    let new = usage::during(old, || {
        let new = real();
        if new >= 0 && new != old && (table::tag(old).is_some() || table::tag(new).is_some()) {
            entry::inside(|| {
                usage::renew(new);
                table::set(new, table::get(old));
            });
        }
        if new >= 0 && new != old {
            stats::duplicate(old, new, table::tag(old).is_some());
        }
        new
    });
    super::opening::make_room(new)
}

fn duplicate_onto(old: c_int, new: c_int, real: impl FnOnce() -> c_int) -> c_int {
    if hidden::is_hidden(old) {
        return fail(Errno::BADF);
    }
    if let Err(error) = hidden::move_aside(new) {
        return fail(error);
    }
    usage::during(new, || {
        if table::tag(new) == Some(Tag::Kernel) && old != new {
            let last = || table::get(new).filter(|object| object.descriptor_count() == 1);
            entry::inside_own_process(|| last().inspect(|object| object.leave(new, false)).map(drop));
        }
        duplicate(old, real)
    })
}

fn standard_streams_replaced_if_zero(result: c_int) -> c_int {
    if result == 0 {
        entry::inside_own_process(|| (0..3).for_each(|fd| table::set(fd, None)));
    }
    result
}

/// Makes a call that changes a socket's status flags. Only the kernel can send the signals of `O_ASYNC`.
fn change_flags(fd: c_int, sets_async: bool, real: impl Fn(c_int) -> c_int) -> c_int {
    if sets_async && matches!(table::tag(fd), Some(Tag::Kernel | Tag::Spliced)) {
        entry::inside_own_process(|| {
            takeover::forbid(&Switching::lock(), fd, Fallback::SocketOption(OptionName::ASYNC))
        });
    }
    let result = on_socket(fd, pass, real);
    let follow = || match table::get(fd).as_deref().map(|object| &object.kind) {
        Some(Kind::Stream(stream)) => stream.set_nonblocking(kernel::is_nonblocking(fd)),
        Some(Kind::Spliced(spliced)) => spliced.splice.refresh_settings(),
        Some(Kind::Listening { listening, .. }) if kernel::signals_io(fd) => {
            listening.note_unsupported_option(OptionName::ASYNC)
        }
        _ => {}
    };
    if matches!(table::tag(fd), Some(Tag::Stream | Tag::Spliced | Tag::Listening)) {
        entry::inside_own_process(follow);
    }
    result
}

/// `SIOCOUTQ` and `SIOCOUTQNSD`.
///
/// # Safety
/// `target` is valid, if it is plausible.
unsafe fn put_unsent(
    stream: Stream<'_>,
    target: usize,
    real: impl Fn(c_int, usize) -> c_int,
) -> Outcome<usize> {
    let count = match stream {
        Stream::Carried(connection) => connection.unacknowledged(),
        Stream::Spliced(splice) => {
            let mut in_kernel = 0u32;
            on_parked(splice, |socket| real(socket, (&raw mut in_kernel).expose_provenance()))?;
            in_kernel.saturating_add(splice.unsent())
        }
    };
    // SAFETY: the caller's promise.
    unsafe { put_count(target, count) }
}

/// # Safety
/// `target` is valid, if it is plausible.
unsafe fn put_count(target: usize, count: u32) -> Outcome<usize> {
    let target = std::ptr::with_exposed_provenance_mut::<u32>(target);
    // SAFETY: the caller vouches for it.
    is_plausible(target).then(|| unsafe { target.write_unaligned(count) }).ok_or(Errno::FAULT)?;
    Ok(0)
}

exports! {
    fn close | __close(fd: c_int) -> c_int = |real| {
        thread::note_kernel_activity();
        match table::tag(fd) {
            // The library's own closes must not be cancellation points, as libc's is.
            _ if tasio_interpose::Guard::is_held() => kernel::close(fd).map_or_else(fail, |_| 0),
            Some(_) => entry::call(|| takeover::close(fd)).unwrap_or_else(real),
            None if hidden::is_hidden(fd) => fail(Errno::BADF),
            None => {
                stats::close(fd);
                real()
            }
        }
    };

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int = |real| close_between(first, last, flags);

    fn dup(old: c_int) -> c_int = |real| if hidden::is_hidden(old) { fail(Errno::BADF) } else { make_room(duplicate(old, real)) };

    fn dup2 | __dup2(old: c_int, new: c_int) -> c_int = |real| duplicate_onto(old, new, real);

    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int = |real| duplicate_onto(old, new, real);

    fn fcntl | fcntl64 | __fcntl(fd: c_int, command: c_int, argument: usize) -> c_int = |real, next| match command {
        _ if tasio_interpose::Guard::is_held() => real(),
        // A loop that clears close-on-exec everywhere must not hand our descriptors to the next program.
        libc::F_SETFD | libc::F_SETFL if hidden::is_hidden(fd) => 0,
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(fd, real),
        libc::F_GETFD | libc::F_SETFD => usage::during(fd, real),
        libc::F_SETFL => change_flags(fd, argument & libc::O_ASYNC as usize != 0, |fd| next(fd, command, argument)),
        // A process group is given as a negative number, which is no error.
        libc::F_GETOWN => {
            let owner = std::cell::Cell::new(0);
            let result = on_socket(fd, pass, |fd| {
                owner.set(next(fd, command, argument));
                -c_int::from(owner.get() == -1)
            });
            if result == 0 { owner.get() } else { result }
        }
        _ => on_socket(fd, pass, |fd| next(fd, command, argument)),
    };

    fn ioctl(fd: c_int, request: c_ulong, argument: usize) -> c_int = |real, next| match request & 0xffff_ffff {
        libc::FIONREAD => on_connection(fd, None, |stream| put_count(argument, stream.readable()), real),
        libc::TIOCOUTQ | SIOCOUTQNSD => {
            on_connection(fd, None, |stream| put_unsent(stream, argument, |fd, target| next(fd, request, target)), real)
        }
        libc::FIOCLEX | libc::FIONCLEX => usage::during(fd, real),
        kind @ (libc::FIONBIO | libc::FIOASYNC) => change_flags(fd, kind == libc::FIOASYNC, |fd| next(fd, request, argument)),
        _ => on_socket(fd, pass, |fd| next(fd, request, argument)),
    };

    fn fstat | fstat64(fd: c_int, status: usize) -> c_int = |real, next| on_socket(fd, pass, |fd| next(fd, status));

    // Programs that were built with glibc before 2.33 call this for `fstat`.
    fn __fxstat | __fxstat64(version: c_int, fd: c_int, status: usize) -> c_int =
        |real, next| on_socket(fd, pass, |fd| next(version, fd, status));

    fn sockatmark(fd: c_int) -> c_int = |real, next| on_socket(fd, pass, |fd| next(fd));

    // These replace descriptors from inside libc.
    fn daemon(keep_directory: c_int, keep_streams: c_int) -> c_int = |real| {
        let result = if keep_streams == 0 { standard_streams_replaced_if_zero(real()) } else { real() };
        // The parent has ended inside libc, unseen.
        entry::inside_own_process(|| takeover::for_each_splice(tasio_client::Splice::name_holder));
        result
    };

    fn login_tty(terminal: c_int) -> c_int = |real| standard_streams_replaced_if_zero(real());

    fn forkpty(master: usize, name: usize, settings: usize, size: usize) -> c_int = |real|
        standard_streams_replaced_if_zero(real());

    fn freopen | freopen64(path: *const libc::c_char, mode: *const libc::c_char, stream: *mut libc::FILE) -> *mut libc::FILE = |real| {
        let fd = tasio_interpose::errno::preserved(|| libc::fileno(stream));
        let result = real();
        forget_stale(fd);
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
            let last_range = hidden::visible_ranges(first, c_uint::MAX).last();
            let rest = last_range.map_or(first, |(rest, _)| rest).cast_signed();
            (first.cast_signed()..rest).for_each(|fd| _ = close(fd));
            next!(closefrom: fn(c_int))(rest);
        }
    }
}
