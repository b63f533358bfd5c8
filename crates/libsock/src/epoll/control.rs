//! `epoll_ctl`.

use std::ffi::c_int;
use std::sync::{Arc, MutexGuard};

use libc::{
    EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLERR, EPOLLET, EPOLLEXCLUSIVE, EPOLLHUP, EPOLLIN,
    EPOLLOUT, EPOLLWAKEUP, epoll_event,
};
use tasio_client::{Errno, lock};

use super::interest::Interest;
use super::item::EXCLUSIVE;
use crate::door::Outcome;
use crate::object::Object;
use crate::{kernel, table};

const BESIDE_EXCLUSIVE: u32 =
    (EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE).cast_unsigned();

/// `epoll_ctl` on an accelerated connection, with Linux's errors in Linux's order.
#[inline]
pub(crate) fn control(
    epoll_fd: c_int,
    operation: c_int,
    fd: c_int,
    event: Option<epoll_event>,
) -> Outcome<usize> {
    let event = if operation == EPOLL_CTL_DEL { None } else { Some(event.ok_or(Errno::FAULT)?) };
    let change = |set: &Arc<Object>| change(set, epoll_fd, operation, fd, event);
    // SAFETY: an entry is made only if there is none, and nothing here lets signals in.
    unsafe { table::with(epoll_fd, |set| set.map_or_else(|| change(&discover(epoll_fd, fd)?), change)) }
}

#[inline]
fn change(
    set: &Arc<Object>,
    epoll_fd: c_int,
    operation: c_int,
    fd: c_int,
    event: Option<epoll_event>,
) -> Outcome<usize> {
    let epoll = set.epoll().ok_or(Errno::INVAL)?;
    let events = event.map_or(0, |event| event.events);
    if events & EXCLUSIVE != 0 && (operation == EPOLL_CTL_MOD || events & !BESIDE_EXCLUSIVE != 0) {
        return Err(Errno::INVAL.into());
    }
    let interest = lock(&epoll.interest);
    let key = interest.find(fd);
    match (operation, key.map(|key| &interest.items[key]).filter(|item| item.registered)) {
        (EPOLL_CTL_ADD, Some(_)) => return Err(Errno::EXIST.into()),
        (EPOLL_CTL_MOD | EPOLL_CTL_DEL, None) => return Err(Errno::NOENT.into()),
        (EPOLL_CTL_MOD, Some(item)) if item.events & EXCLUSIVE != 0 => return Err(Errno::INVAL.into()),
        (EPOLL_CTL_ADD | EPOLL_CTL_MOD | EPOLL_CTL_DEL, _) => {}
        _ => return Err(Errno::INVAL.into()),
    }
    apply(interest, set, epoll_fd, key, fd, event);
    Ok(0)
}

/// Takes up a set that was inherited, or made without passing a door.
#[cold]
fn discover(epoll_fd: c_int, absent: c_int) -> Result<Arc<Object>, Errno> {
    match kernel::epoll_ctl(epoll_fd, EPOLL_CTL_DEL, absent, 0, 0) {
        Ok(_) | Err(Errno::NOENT) => Ok(super::track(epoll_fd)),
        Err(error) => Err(error),
    }
}

/// Shadows an `epoll_ctl` that the kernel has accepted.
pub(crate) fn after_kernel_control(epoll_fd: c_int, operation: c_int, fd: c_int, event: Option<epoll_event>) {
    let set = table::get(epoll_fd).unwrap_or_else(|| super::track(epoll_fd));
    let Some(epoll) = set.epoll() else { return };
    let interest = lock(&epoll.interest);
    let key = interest.find(fd);
    apply(interest, &set, epoll_fd, key, fd, event.filter(|_| operation != EPOLL_CTL_DEL));
    lock(&epoll.interest).expose_nested();
}

/// Registers an item for `event`, or deletes it if there is none.
#[inline]
fn apply(
    mut interest: MutexGuard<'_, Interest>,
    set: &Arc<Object>,
    epoll_fd: c_int,
    key: Option<usize>,
    fd: c_int,
    event: Option<epoll_event>,
) {
    let newcomer = (key.is_none() && event.is_some()).then(|| table::get(fd)).flatten();
    match (key.or_else(|| newcomer.as_ref().map(|member| interest.insert(set, fd, member))), event) {
        (Some(key), Some(event)) => interest.register(key, epoll_fd, event.events, event.u64),
        (Some(key), None) => interest.deregister(key),
        (None, _) => {}
    }
    interest.settle();
    drop(interest);
    // Another thread may have closed the socket just before its item was made.
    if let Some((member, epoll)) = newcomer.filter(|member| member.is_closed()).zip(set.epoll()) {
        epoll.forget(&member);
    }
}
