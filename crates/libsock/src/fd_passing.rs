//! Sockets that leave a process or arrive in one, through `exec` or `SCM_RIGHTS`.
//!
//! A spliced connection goes back to the kernel first, since the other process may lack the library. One that the
//! service carries is *exported*: the service starts asking the kernel whether it is still open. One that has arrived is
//! *adopted*: the service is shown it, and says which connection it is.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::{HashMap, HashSet};
use libc::{SOL_SOCKET, msghdr};
use rustix::io::{FdFlags, fcntl_getfd};
use tasio_client::{Candidate, Errno, Fallback, Ticket, Transit};
use tasio_interpose::hidden;

use crate::client::CLIENT;
use crate::kernel::{self, borrow};
use crate::object::{Kind, Object};
use crate::table::{self, Tag};
use crate::takeover::{self, Switching};
use crate::{epoll, listening, thread, transition, usage};

/// How a descriptor leaves the process.
#[derive(Clone, Copy)]
enum Departure {
    /// Another process gets it too.
    Shared(Ticket, Transit),
    /// This process goes on as another program.
    Exec,
    /// A `vfork` child does.
    ExecInVforkChild(Ticket),
}

impl Departure {
    fn by_exec() -> Self {
        if thread::is_vfork_child() { Self::ExecInVforkChild(thread::vfork_ticket()) } else { Self::Exec }
    }
}

/// Readies whatever `fd` stands for to be sent to another process by `channel`.
pub(crate) fn export(channel: c_int, fd: c_int) {
    if table::tag(fd).is_some() {
        depart(&Switching::lock(), fd, Departure::Shared(Ticket::unique(), transit_by(channel)));
    }
}

/// Follows an [`export`] whose message was not sent.
pub(crate) fn cancel_export(channel: c_int, fd: c_int) {
    if let Some(candidate) = table::get(fd).as_deref().and_then(Object::candidate) {
        candidate.unshare(borrow(fd), transit_by(channel));
    }
}

/// How a descriptor in a message on this channel travels. A seccomp filter may forbid the question.
pub(crate) fn transit_by(channel: c_int) -> Transit {
    if CLIENT.is_sandboxed() { Transit::Message(None) } else { Transit::by(borrow(channel)) }
}

/// Readies a descriptor that a `vfork` child is about to duplicate.
pub(crate) fn export_from_vfork_child(fd: c_int) {
    depart(&Switching::lock(), fd, Departure::by_exec());
}

/// Notes a descriptor that `posix_spawn` is going to duplicate, which libc does unseen.
pub(crate) fn note_file_action(fd: c_int) {
    if let Some(object) = table::get(fd) {
        object.is_spawned.store(true, Relaxed);
    }
}

fn depart(switching: &Switching, fd: c_int, departure: Departure) {
    let Some(object) = table::get(fd) else { return };
    match &object.kind {
        // If this fails, the other process gets a socket that only gives errors.
        Kind::Stream(stream) => _ = stream.export(borrow(fd)),
        Kind::Kernel(_) | Kind::Spliced(_) => {
            let Some(candidate) = object.any_candidate() else { return };
            match departure {
                // So it does here, and this process keeps the bytes.
                Departure::Exec if !takeover::give_back(switching, fd) => object.leave(fd, false),
                _ if !takeover::give_back(switching, fd) => {}
                Departure::Shared(ticket, transit) => candidate.hand_on(borrow(fd), ticket, transit),
                Departure::Exec => candidate.begin_exec(borrow(fd)),
                Departure::ExecInVforkChild(ticket) => {
                    candidate.share(borrow(fd), ticket);
                    candidate.begin_exec(borrow(fd));
                }
            }
        }
        Kind::Listening { listening, .. } => listening.export(),
        // The other process may connect it, so it stays the kernel's.
        Kind::Unconnected(socket) => socket.is_shared.store(true, Relaxed),
        Kind::Epoll(epoll) => {
            epoll.is_foreign.store(true, Relaxed);
            epoll.note_fork();
            for (_, member) in epoll::members(&object) {
                member.any_candidate().inspect(|candidate| candidate.forbid(&CLIENT, Fallback::Bypassed));
            }
            takeover::give_back_members(switching, &object);
            if thread::is_vfork_child() {
                epoll::restore_from_vfork_child(&object, fd);
            } else {
                epoll::release(&object, fd);
            }
        }
        Kind::Ring(_) => {}
    }
}

/// Readies the descriptors that a new program will have, the epoll sets first. Gives the kernel connections among them.
fn export_inheritable(
    departure: Departure,
    is_also_passed: fn(&Object) -> bool,
) -> HashSet<*const Candidate> {
    let switching = Switching::lock();
    let is_inheritable = |fd| fcntl_getfd(borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC));
    // A socket that has yet to connect is more likely left open by mistake than meant for the new program.
    let numbers = table::numbers().filter(|&fd| table::tag(fd) != Some(Tag::Unconnected));
    let mut numbers = Vec::from_iter(
        numbers.filter(|&fd| is_inheritable(fd) || table::get(fd).is_some_and(|it| is_also_passed(&it))),
    );
    numbers.sort_by_key(|&fd| table::tag(fd) != Some(Tag::Epoll));
    numbers.iter().for_each(|&fd| depart(&switching, fd, departure));
    numbers.into_iter().filter_map(|fd| table::get(fd)?.any_candidate().map(Arc::as_ptr)).collect()
}

/// Precedes a call that starts a program in a new process.
pub(crate) fn before_spawn() {
    export_inheritable(Departure::Shared(Ticket::unique(), Transit::Start), |object| {
        object.is_spawned.load(Relaxed)
    });
}

/// Precedes an `exec`, which closes the other descriptors unseen.
pub(crate) fn before_exec() {
    let kept = export_inheritable(Departure::by_exec(), |_| false);
    if !thread::is_vfork_child() {
        for (fd, object) in table::distinct_objects() {
            if object.any_candidate().is_some_and(|candidate| !kept.contains(&Arc::as_ptr(candidate))) {
                object.leave(fd, false);
            }
        }
    }
}

/// Finds out what a descriptor that came from elsewhere stands for.
pub(crate) fn adopt(fd: c_int, transit: Transit) {
    table::set(fd, None);
    if !table::fits(fd) || CLIENT.is_sandboxed() {
        return;
    }
    let Some(family) = kernel::tcp_family(fd) else { return };
    if rustix::net::sockopt::socket_acceptconn(borrow(fd)) == Ok(true) {
        listening::adopt(fd);
    } else if rustix::net::getpeername(borrow(fd)) != Err(Errno::NOTCONN) {
        usage::renew(fd);
        table::set(
            fd,
            CLIENT
                .follow_received(borrow(fd), transit)
                .map(|candidate| transition::accelerate(Kind::Kernel(candidate), false)),
        );
    } else if let Some(Ok(connection)) = CLIENT.session().map(|session| session.adopt(borrow(fd))) {
        connection.set_nonblocking(kernel::is_nonblocking(fd));
        table::set(fd, Some(transition::accelerate(Kind::Stream(connection), family == libc::AF_INET6)));
    }
}

/// Adopts the sockets that were open when the program started.
pub(crate) fn adopt_inherited(sockets: Vec<c_int>) {
    if sockets.is_empty() {
        return;
    }
    let mut numbers =
        Vec::from_iter(sockets.into_iter().filter(|&fd| !hidden::is_hidden(fd) && table::tag(fd).is_none()));
    // Duplicates of a kernel connection share one entry, which must have them all before it can be taken over.
    let mut first_of = HashMap::default();
    let mut duplicates = Vec::new();
    numbers.retain(|&fd| {
        let cookie = rustix::net::sockopt::socket_cookie(borrow(fd))
            .ok()
            .filter(|_| rustix::net::getpeername(borrow(fd)).is_ok());
        let first = cookie.map_or(fd, |cookie| *first_of.entry(cookie).or_insert(fd));
        duplicates.extend((first != fd).then_some((first, fd)));
        first == fd
    });
    numbers.into_iter().for_each(|fd| adopt(fd, Transit::Start));
    duplicates.into_iter().for_each(|(first, fd)| table::set(fd, table::get(first)));
}

/// Visits the descriptors in a message's `SCM_RIGHTS`.
///
/// # Safety
/// The message's control buffer is as long as it says.
pub(crate) unsafe fn for_each_right(message: &msghdr, mut visit: impl FnMut(c_int)) {
    const HEADER: usize = size_of::<libc::cmsghdr>();
    if message.msg_control.is_null() {
        return;
    }
    // SAFETY: the caller vouches for the length.
    let mut rest =
        unsafe { std::slice::from_raw_parts(message.msg_control.cast::<u8>(), message.msg_controllen) };
    while rest.len() >= HEADER {
        // SAFETY: there is room for a header, which is plain integers.
        let header = unsafe { rest.as_ptr().cast::<libc::cmsghdr>().read_unaligned() };
        let Some(data) = rest.get(HEADER..header.cmsg_len) else { return };
        if (header.cmsg_level, header.cmsg_type) == (SOL_SOCKET, libc::SCM_RIGHTS) {
            data.as_chunks().0.iter().for_each(|&fd| visit(c_int::from_ne_bytes(fd)));
        }
        rest = rest.get(header.cmsg_len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
    }
}
