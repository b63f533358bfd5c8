//! Taking over a kernel connection at its descriptors, and giving it back.
//!
//! A process cannot make a live socket refuse I/O. So while a connection is spliced its socket is parked at a hidden
//! number, and the program's numbers hold a *placeholder*: an unconnected socket, on which I/O that passes the library
//! by fails.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::{DupFlags, FdFlags, dup3, fcntl_getfd};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use tasio_client::{Candidate, Direction, Errno, Fallback, Review, Splice, lock};

use crate::client::CLIENT;
use crate::kernel::borrow;
use crate::object::{Kind, Object, Spliced};
use crate::outcome::Outcome;
use crate::table::{self, Tag};
use crate::transition::{accelerate, turn_into};
use crate::usage::{self, Idle};
use crate::{epoll, parking, stats, thread};

/// How often a give-back tries to find no other thread in a call on the socket's numbers. Such calls never block.
const ATTEMPTS: u32 = 2000;

/// Held while a socket is parked or put back, and while one is given to another process.
static SWITCHING: Mutex<()> = Mutex::new(());

/// Shows that no other thread is switching a socket.
pub(crate) struct Switching(#[expect(dead_code, reason = "it is only held")] MutexGuard<'static, ()>);

impl Switching {
    pub(crate) fn lock() -> Self {
        Self(lock(&SWITCHING))
    }

    pub(crate) fn try_lock() -> Option<Self> {
        SWITCHING.try_lock().ok().map(Self)
    }
}

/// Gives a new kernel connection its entry.
pub(crate) fn track(fd: c_int, candidate: Result<Arc<Candidate>, Fallback>) {
    usage::renew(fd);
    let reason = candidate.as_ref().err().copied();
    table::set(fd, candidate.ok().map(|candidate| accelerate(Kind::Kernel(candidate), false)));
    reason.inspect(|&reason| stats::left_for_good(fd, reason));
    hasten(fd);
}

/// Under the policy `always`, takes a connection over now if that can be.
#[inline]
pub(crate) fn hasten(fd: c_int) {
    if CLIENT.is_eager() {
        review_splice(fd);
        review(fd, None);
    }
}

/// Takes the next step towards splicing a kernel connection, if that is due. A one-shot item for it is about to be armed
/// in the set `rearmed`, so it does not matter whether it is now.
#[cold]
pub(crate) fn review(fd: c_int, rearmed: Option<c_int>) {
    let Some(object) = table::get(fd) else { return };
    let Some(candidate) = object
        .candidate()
        .filter(|candidate| candidate.is_due() || rearmed.is_some() && candidate.is_ready())
    else {
        return;
    };
    let Some(idle) = Idle::try_lock(table::numbers_of(&object, fd)).filter(|idle| stands_at(&object, idle))
    else {
        return candidate.postpone();
    };
    if idle.0.iter().any(|&fd| usage::take_polled(fd)) {
        candidate.note_poll();
    }
    let review = candidate.review(&CLIENT, borrow(fd));
    idle.0.iter().for_each(|&fd| object.publish(fd));
    match review {
        Review::Wait => {}
        Review::Ready => match park(&object, candidate, &idle, rearmed) {
            Ok(()) | Err(None) => {}
            Err(Some(reason)) => {
                candidate.decline(&CLIENT, reason);
                object.publish(fd);
            }
        },
        // The entry stays only for `TCP_INFO`.
        Review::Never if candidate.carried(Direction::In) | candidate.carried(Direction::Out) != 0 => {}
        Review::Never => drop(turn_into(&object, fd, None)),
    }
}

/// Whether these numbers are all that stand for the object.
fn stands_at(object: &Object, idle: &Idle) -> bool {
    !idle.0.is_empty()
        && idle.0.len() == object.descriptor_count()
        && idle.0.iter().all(|&fd| std::ptr::eq(table::identity(fd), object))
}

/// Puts a file at one of the program's numbers, which keeps its close-on-exec flag.
fn replace(fd: c_int, file: BorrowedFd<'_>) -> Result<(), Errno> {
    let flags = if fcntl_getfd(borrow(fd))?.contains(FdFlags::CLOEXEC) {
        DupFlags::CLOEXEC
    } else {
        DupFlags::empty()
    };
    // SAFETY: the number is open, and the owner made here is never dropped.
    dup3(file, &mut ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) }), flags)
}

/// The error is the reason not to try again soon, if there is one.
fn park(
    object: &Object,
    candidate: &Arc<Candidate>,
    idle: &Idle,
    rearmed: Option<c_int>,
) -> Result<(), Option<Fallback>> {
    let fd = idle.0[0];
    // A thread that has the lock may be waiting for these numbers.
    let _switching = Switching::try_lock().ok_or(None)?;
    if candidate.is_shared(borrow(fd)) || candidate.is_forbidden() || CLIENT.shut_out().is_some() {
        return Err(None);
    }
    epoll::check_items(object, &idle.0, rearmed)?;
    // A number may have been closed unseen, and given out again.
    let cookie = sockopt::socket_cookie(borrow(fd));
    if idle.0[1..].iter().any(|&other| sockopt::socket_cookie(borrow(other)) != cookie) {
        return Err(Some(Fallback::Bypassed));
    }
    let exhausted = Some(Fallback::EXHAUSTED);
    let placeholder = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)
        .map_err(|_| exhausted)?;
    let placeholder_cookie = sockopt::socket_cookie(&placeholder).map_err(|_| exhausted)?;
    let parked = parking::park(idle.0.iter().copied().max().unwrap_or(fd), placeholder.as_raw_fd())
        .ok_or(exhausted)?;
    let splice = candidate.take_over(parked).ok_or(None)?;
    if !epoll::leave_kernel(object) {
        splice.give_back();
        return Err(Some(Fallback::Bypassed));
    }
    for &fd in &idle.0 {
        // This cannot fail, since the number is open and below the limit.
        let _ = replace(fd, placeholder.as_fd());
    }
    turn_into(object, fd, Some(Kind::Spliced(Spliced { splice: splice.clone(), placeholder_cookie })));
    splice.begin(&CLIENT);
    stats::get().inspect(|stats| stats.count_takeover());
    Ok(())
}

/// Ends a splice that has had its day.
#[cold]
pub(crate) fn review_splice(fd: c_int) {
    if let Some(object) = table::get(fd)
        && object.splice().is_some_and(|splice| splice.review(&CLIENT))
        && let Some(switching) = Switching::try_lock()
    {
        unpark(&switching, &object, fd);
    }
}

/// Puts the kernel's socket back at the program's numbers. A `vfork` child changes only its own descriptors.
fn unpark(_: &Switching, object: &Object, hint: c_int) -> bool {
    let Kind::Spliced(Spliced { splice, placeholder_cookie }) = &object.kind else { return true };
    let try_lock = |_| {
        let idle = Idle::try_lock(table::numbers_of(object, hint));
        if idle.is_none() {
            table::pause();
        }
        idle
    };
    let Some(idle) = (0..ATTEMPTS).find_map(try_lock) else { return false };
    let Some(&fd) = idle.0.first() else { return true };
    let placeholders =
        idle.0.iter().filter(|&&fd| sockopt::socket_cookie(borrow(fd)) == Ok(*placeholder_cookie));
    if placeholders.copied().try_for_each(|fd| replace(fd, splice.socket())).is_err() {
        return false;
    }
    if !thread::is_vfork_child() {
        splice.finish(&CLIENT);
        stats::get().inspect(|stats| stats.count_give_back(splice.candidate().cause()));
        turn_into(object, fd, Some(Kind::Kernel(splice.candidate().clone())));
    }
    true
}

/// Returns a connection to the kernel, with all its bytes. It is false if some could not be returned, and the socket
/// stays parked.
pub(crate) fn give_back(switching: &Switching, fd: c_int) -> bool {
    let Some(object) = table::get(fd) else { return true };
    object.splice().is_none_or(|splice| splice.give_back_wholly() && unpark(switching, &object, fd))
}

/// Like [`give_back`], for a connection that is about to be disconnected, and so loses its bytes anyway.
pub(crate) fn abandon(fd: c_int) {
    let switching = Switching::lock();
    if let Some(object) = table::get(fd)
        && let Some(splice) = object.splice()
    {
        splice.give_back();
        // The service would thaw the old connection, or reset the next.
        if splice.is_on_device() {
            splice.give_back_wholly();
        }
        unpark(&switching, &object, fd);
    }
    forbid(&switching, fd, Fallback::Bypassed);
}

/// Leaves a connection to the kernel for good.
pub(crate) fn forbid(switching: &Switching, fd: c_int, reason: Fallback) {
    if let Some(object) = table::get(fd)
        && let Some(candidate) = object.any_candidate()
    {
        // A writer that has been waited for in vain is not waited for again.
        let was_tried =
            candidate.is_forbidden() && object.splice().is_some_and(|splice| splice.is_stranded());
        candidate.forbid(&CLIENT, reason);
        object.publish(fd);
        if !was_tried {
            give_back(switching, fd);
        }
    }
}

pub(crate) fn for_each_splice(visit: impl Fn(&Splice)) {
    for (_, object) in table::objects(Tag::Spliced) {
        object.splice().inspect(|splice| visit(splice));
    }
}

/// Returns every connection to the kernel. Each peer is asked first, so that they all resend at once.
pub(crate) fn give_back_all(switching: &Switching) {
    parking::vacate();
    for_each_splice(Splice::give_back);
    for (fd, _) in table::objects(Tag::Spliced) {
        give_back(switching, fd);
    }
}

/// Stops following kernel connections, since that takes system calls which a seccomp filter may forbid.
pub(crate) fn forget_all() {
    let switching = Switching::lock();
    give_back_all(&switching);
    for (fd, object) in table::objects(Tag::Kernel) {
        if let Some(candidate) = object.candidate() {
            candidate.forbid(&CLIENT, Fallback::Sandbox);
            candidate.review(&CLIENT, borrow(fd));
            object.publish(fd);
            turn_into(&object, fd, None);
        }
    }
    table::objects(Tag::Epoll).for_each(|(fd, set)| epoll::release(&set, fd));
}

/// Has every spliced member of a set go back to the kernel's half, which another process is to use too.
pub(crate) fn give_back_members(switching: &Switching, set: &Object) {
    for (fd, member) in epoll::members(set) {
        if let Some(fd) = table::numbers_of(&member, fd).next().filter(|_| member.splice().is_some()) {
            give_back(switching, fd);
        }
    }
}

/// Readies a set for use, if a `fork` has left it to this process with members that only its parent's half had.
#[inline]
pub(crate) fn claim_set(set: &Object) {
    if set.epoll().is_some_and(|epoll| epoll.take_inherited()) {
        give_back_members(&Switching::lock(), set);
    }
}

/// Precedes a wait on a set.
#[inline]
pub(crate) fn before_waiting(set: &Object) {
    claim_set(set);
    let Some((epoll, waiters)) = set.epoll().and_then(|epoll| Some((epoll, epoll.waiters.get()?))) else {
        return;
    };
    waiters.join();
    if waiters.are_several() && !epoll.is_foreign.swap(true, Relaxed) {
        give_back_members(&Switching::lock(), set);
    }
}

/// Closes a number that has an entry. A connection that another process keeps open stays in the sets that they share,
/// where this one may go on waiting for it.
pub(crate) fn close(fd: c_int) -> Outcome<usize> {
    let stays_in_a_set = |object: Arc<Object>| {
        let has_item = |set: &Arc<Object>| {
            let epoll = set.epoll().filter(|epoll| epoll.is_forked.load(Relaxed) && !set.is_closed());
            epoll.is_some_and(|epoll| epoll.interest.lock().items_of(&object).next().is_some())
        };
        object.descriptor_count() == 1
            && object.epolls().iter().any(has_item)
            && !CLIENT.is_sandboxed()
            && object.splice().is_some_and(|splice| splice.candidate().is_shared(splice.socket()))
    };
    if table::tag(fd) == Some(Tag::Spliced) && table::get(fd).is_some_and(stays_in_a_set) {
        give_back(&Switching::lock(), fd);
    }
    usage::during(fd, || table::close(fd))
}

/// Tells the other holders and the peers that this process is about to end.
pub(crate) fn leave_all() {
    for (fd, object) in table::distinct_objects() {
        object.leave(fd, true);
        if let Some(waiters) = object.epoll().and_then(|epoll| epoll.waiters.get()) {
            waiters.step_back();
        }
    }
}
