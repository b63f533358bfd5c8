//! Reading and writing.

use std::ffi::{c_int, c_uint, c_void};
use std::time::Instant;

use libc::{MSG_DONTWAIT, MSG_WAITFORONE, iovec, mmsghdr, msghdr, sockaddr, socklen_t, timespec};
use tasio_client::{Direction, Errno, Fallback, Payload};

use crate::buffers::{Buffers, MAX_PARTS, is_plausible};
use crate::dispatch::{Stream, on_connection, transfer};
use crate::io::{self, taken};
use crate::outcome::{Outcome, Stop};
use crate::table::Tag;
use crate::takeover::{self, Switching};
use crate::{entry, fd_passing, files, table, thread, wait};

/// Passes on an output call, which may make one of the kernel's descriptors ready.
#[inline(always)]
fn noting_activity<R>(real: impl FnOnce() -> R) -> impl FnOnce() -> R {
    move || {
        thread::note_kernel_activity();
        real()
    }
}

const IN: Option<Direction> = Some(Direction::In);
const OUT: Option<Direction> = Some(Direction::Out);

/// Leaves a connection to the kernel for a call that only the kernel can serve.
fn leave_to_kernel(fd: c_int, reason: Fallback) {
    if matches!(table::tag(fd), Some(Tag::Kernel | Tag::Spliced)) {
        entry::inside_own_process(|| takeover::forbid(&Switching::lock(), fd, reason));
    }
}

/// Acts on the flags of a send that tasio does not carry out.
#[inline(always)]
fn before_flags(fd: c_int, flags: c_int) {
    if flags & libc::MSG_FASTOPEN != 0 {
        entry::inside_own_process(|| crate::connect::leave_to_fast_open(fd));
    }
    if flags & libc::MSG_OOB != 0 {
        leave_to_kernel(fd, Fallback::SocketOption(tasio_client::OptionName::URGENT));
    }
}

fn flags_of_vectored(flags: c_int) -> c_int {
    if flags & libc::RWF_NOWAIT != 0 { MSG_DONTWAIT } else { 0 }
}

/// # Safety
/// As `sendmsg` and `recvmsg`.
unsafe fn buffers_of<'a>(message: *const msghdr) -> Result<Buffers<'a>, Errno> {
    // SAFETY: the caller vouches for a message at a plausible address.
    unsafe {
        match is_plausible(message).then(|| &*message).ok_or(Errno::FAULT)? {
            message if message.msg_iovlen > MAX_PARTS => Err(Errno::MSGSIZE),
            message => Buffers::many(message.msg_iov, message.msg_iovlen),
        }
    }
}

/// # Safety
/// As `recvmsg`.
unsafe fn receive_message(stream: Stream<'_>, message: *mut msghdr, flags: c_int) -> Outcome<usize> {
    // SAFETY: the caller vouches for the message, whose address `buffers_of` has checked.
    unsafe {
        let count = io::receive(stream, buffers_of(message)?, flags)?;
        let message = &mut *message;
        message.msg_controllen = 0;
        message.msg_flags = flags & (libc::MSG_CMSG_CLOEXEC | libc::MSG_OOB);
        message.msg_namelen = if message.msg_name.is_null() { message.msg_namelen } else { 0 };
        Ok(count)
    }
}

/// # Safety
/// As `recvfrom`.
unsafe fn receive_from(
    stream: Stream<'_>,
    buffers: Buffers<'_>,
    flags: c_int,
    from: *mut sockaddr,
    len: *mut socklen_t,
) -> Outcome<usize> {
    let count = io::receive(stream, buffers, flags)?;
    if !from.is_null() {
        // SAFETY: the caller vouches for it. TCP gives no address.
        unsafe { crate::address::OutParameter::new(from, len) }.put_value(&[])?;
    }
    Ok(count)
}

/// Runs `each` on the messages of `sendmmsg` or `recvmmsg`, until it fails or says to stop.
///
/// # Safety
/// `messages` has `count` entries, if it is plausible.
unsafe fn each_message(
    messages: *mut mmsghdr,
    count: c_uint,
    mut each: impl FnMut(usize, &mut msghdr) -> Outcome<(usize, bool)>,
) -> Outcome<usize> {
    let count = (count as usize).min(MAX_PARTS);
    for index in 0..count {
        // SAFETY: the caller vouches for it.
        let entry =
            is_plausible(messages).then(|| unsafe { &mut *messages.add(index) }).ok_or(Errno::FAULT)?;
        match each(index, &mut entry.msg_hdr) {
            Ok((len, go_on)) => {
                entry.msg_len = len.try_into().unwrap_or(c_uint::MAX);
                if !go_on {
                    return Ok(index + 1);
                }
            }
            Err(stop) => return if index == 0 { Err(stop) } else { Ok(index) },
        }
    }
    Ok(count)
}

/// Visits the descriptors in a message that the program is sending.
///
/// # Safety
/// The message is valid, if it is plausible.
#[inline]
unsafe fn for_each_sent(channel: c_int, message: *const msghdr, visit: fn(c_int, c_int)) {
    // SAFETY: the caller vouches for it.
    unsafe {
        if table::end() != 0
            && is_plausible(message)
            && is_plausible((*message).msg_control)
            && (*message).msg_controllen < 1 << 20
        {
            entry::inside(|| fd_passing::for_each_right(&*message, |fd| visit(channel, fd)));
        }
    }
}

/// Adopts the sockets in a message that the kernel has just filled in.
///
/// # Safety
/// The message is valid.
#[inline]
unsafe fn after_receiving(channel: c_int, message: *const msghdr) {
    // SAFETY: the caller vouches for it.
    unsafe {
        if (*message).msg_controllen != 0 {
            let mut highest = -1;
            let adopt = |fd| {
                fd_passing::adopt(fd, fd_passing::transit_by(channel));
                highest = highest.max(fd);
            };
            entry::inside_own_process(|| fd_passing::for_each_right(&*message, adopt));
            super::opening::make_room(highest);
        }
    }
}

exports! {
    fn read | __read(fd: c_int, buffer: *mut c_void, len: usize) -> isize =
        |real| transfer(fd, IN, |stream| io::read(stream, Buffers::one(buffer, len), 0), real);

    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize =
        |real| transfer(fd, IN, |stream| io::read(stream, Buffers::many(parts, count)?, 0), real);

    fn preadv2 | preadv64v2(fd: c_int, parts: *const iovec, count: c_int, offset: i64, flags: c_int) -> isize = |real| {
        let read = |stream: Stream<'_>| io::read(stream, Buffers::many(parts, count)?, flags_of_vectored(flags));
        if offset == -1 { transfer(fd, IN, read, real) } else { real() }
    };

    fn recv | __recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize =
        |real| transfer(fd, taken(flags), |stream| io::receive(stream, Buffers::one(buffer, len), flags), real);

    fn recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> isize =
        |real| transfer(fd, taken(flags), |stream| receive_from(stream, Buffers::one(buffer, len), flags, from, from_len), real);

    // An overflow goes to libc, which ends the program for it.
    fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize) -> isize = |real| {
        let read = |stream: Stream<'_>| io::read(stream, Buffers::one(buffer, len), 0);
        if len <= room { transfer(fd, IN, read, real) } else { real() }
    };

    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int) -> isize = |real| {
        let receive = |stream: Stream<'_>| io::receive(stream, Buffers::one(buffer, len), flags);
        if len <= room { transfer(fd, taken(flags), receive, real) } else { real() }
    };

    fn __recvfrom_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t) -> isize = |real| {
        let receive = |stream: Stream<'_>| receive_from(stream, Buffers::one(buffer, len), flags, from, from_len);
        if len <= room { transfer(fd, taken(flags), receive, real) } else { real() }
    };

    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize =
        |real| transfer(fd, taken(flags), |stream| receive_message(stream, message, flags), || {
            let count = real();
            if count >= 0 {
                after_receiving(fd, message);
            }
            count
        });

    // The kernel's counts then differ from the library's, so a connection that is read this way stays with the kernel.
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int = |real| {
        let receive = |stream: Stream<'_>| {
            let timeout = wait::from_timespec(timeout)?;
            let began = Instant::now();
            // Alone among the receiving calls, this one reports an error ahead of the data.
            stream.take_error().map_or(Ok(()), Err)?;
            each_message(messages, count, |index, message| {
                let hurry = if index != 0 && flags & MSG_WAITFORONE != 0 { MSG_DONTWAIT } else { 0 };
                let len = receive_message(stream, message, flags | hurry)?;
                // The next read would use up an error that this call cannot report.
                let failing = stream.readable() == 0 && stream.has_error();
                Ok((len, !failing && timeout.is_none_or(|timeout| began.elapsed() < timeout)))
            })
        };
        transfer(fd, None, receive, || {
            let received = real();
            (0..received.try_into().unwrap_or(0)).for_each(|index| after_receiving(fd, &raw const (*messages.add(index)).msg_hdr));
            received
        })
    };

    fn write | __write(fd: c_int, buffer: *const c_void, len: usize) -> isize =
        |real| transfer(fd, OUT, |stream| io::send(stream, fd, Buffers::one(buffer, len), 0), noting_activity(real));

    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize =
        |real| transfer(fd, OUT, |stream| io::write_vectored(stream, fd, Buffers::many(parts, count)?, 0), noting_activity(real));

    fn pwritev2 | pwritev64v2(fd: c_int, parts: *const iovec, count: c_int, offset: i64, flags: c_int) -> isize = |real| {
        let write = |stream: Stream<'_>| io::write_vectored(stream, fd, Buffers::many(parts, count)?, flags_of_vectored(flags));
        if offset == -1 { transfer(fd, OUT, write, noting_activity(real)) } else { real() }
    };

    fn send | __send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize = |real| {
        before_flags(fd, flags);
        transfer(fd, OUT, |stream| io::send(stream, fd, Buffers::one(buffer, len), flags), noting_activity(real))
    };

    fn sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> isize = |real| {
        before_flags(fd, flags);
        transfer(fd, OUT, |stream| io::send(stream, fd, Buffers::one(buffer, len), flags), noting_activity(real))
    };

    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize = |real| {
        before_flags(fd, flags);
        transfer(fd, OUT, |stream| io::send(stream, fd, buffers_of(message)?, flags), || {
            for_each_sent(fd, message, fd_passing::export);
            let sent = noting_activity(real)();
            if sent < 0 {
                for_each_sent(fd, message, fd_passing::cancel_export);
            }
            sent
        })
    };

    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int = |real| {
        let send = |stream: Stream<'_>| {
            each_message(messages, count, |_, message| {
                let buffers = buffers_of(message)?;
                io::send(stream, fd, buffers, flags).map(|len| (len, len == buffers.left()))
            })
        };
        before_flags(fd, flags);
        transfer(fd, None, send, || {
            let plausible = if is_plausible(messages) { (count as usize).min(MAX_PARTS) } else { 0 };
            (0..plausible).for_each(|index| for_each_sent(fd, &raw const (*messages.add(index)).msg_hdr, fd_passing::export));
            noting_activity(real)()
        })
    };

    fn perror(prefix: *const libc::c_char) -> () = |real| match table::tag(libc::STDERR_FILENO) {
        Some(Tag::Stream | Tag::Spliced | Tag::Kernel) => crate::stdio::print_error(prefix),
        _ => real(),
    };

    // libc writes these by itself.
    fn backtrace_symbols_fd(frames: usize, count: c_int, fd: c_int) -> () = |real| {
        leave_to_kernel(fd, Fallback::Bypassed);
        real()
    };

    fn eventfd_write(fd: c_int, value: u64) -> c_int = |real| noting_activity(real)();

    fn sendfile | sendfile64(target: c_int, source: c_int, offset: *mut i64, count: usize) -> isize = |real| {
        let position = || if offset.is_null() || is_plausible(offset) { Ok(offset.as_mut()) } else { Err(Errno::FAULT) };
        let drain = |stream: Stream<'_>| {
            if offset.is_null() && files::is_pipe(target) { files::splice_to_pipe(stream, target, count, 0) } else { Err(Stop::Pass) }
        };
        let send = |stream: Stream<'_>| files::send_file(stream, target, source, position()?, count);
        leave_to_kernel(source, Fallback::Bypassed);
        on_connection(target, OUT, send, || {
            if table::tag(target) == Some(Tag::Spliced) {
                leave_to_kernel(target, Fallback::Bypassed);
            }
            on_connection(source, None, drain, noting_activity(real))
        })
    };

    // The kernel moves pages between its own socket and a pipe, where a splice would copy them.
    fn splice(source: c_int, source_at: *mut i64, target: c_int, target_at: *mut i64, count: usize, flags: c_uint) -> isize = |real| {
        // The kernel finds what is wrong with any other combination before it looks at the socket.
        let usable = |pipe| (count != 0 && source_at.is_null() && target_at.is_null() && files::is_pipe(pipe)).then_some(pipe).ok_or(Stop::Pass);
        let fill = |stream: Stream<'_>| files::splice_from_pipe(stream, target, usable(source)?, count, flags);
        let drain = |stream: Stream<'_>| files::splice_to_pipe(stream, usable(target)?, count, flags);
        leave_to_kernel(source, Fallback::Bypassed);
        leave_to_kernel(target, Fallback::Bypassed);
        transfer(target, None, fill, || transfer(source, None, drain, noting_activity(real)))
    };
}

/// Tells zIO, whose exports come first, whether this is an accelerated connection. It is 1 if so.
#[unsafe(no_mangle)]
extern "C-unwind" fn tasio_sock_is_accelerated(fd: c_int) -> c_int {
    matches!(table::tag(fd), Some(Tag::Stream | Tag::Spliced)).into()
}

/// Tells zIO whether to leave a call on such a connection to its hooks. It is 1 if so.
#[unsafe(no_mangle)]
extern "C-unwind" fn tasio_sock_can_elide(fd: c_int, is_read: bool) -> c_int {
    let can_elide = |stream: Stream<'_>| match stream {
        Stream::Carried(connection) => connection.can_elide(),
        Stream::Spliced(splice) => splice.can_elide(if is_read { Direction::In } else { Direction::Out }),
    };
    on_connection(fd, None, |stream| Ok(can_elide(stream).into()), || 0)
}
