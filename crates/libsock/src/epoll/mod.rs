//! `epoll`: the program's own kernel set, with the accelerated sockets kept beside it.
//!
//! A connection is only here, so `epoll_ctl` on one makes no system call. A listener, a socket that
//! has yet to connect, and a nested set are in the kernel's set as the program asked, and shadowed
//! here. The kernel's set also holds a doorbell, so that one sleep covers both.

mod control;
mod crowd;
mod interest;
mod item;
mod ready_list;
mod waiting;

use std::ffi::c_int;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tasio_client::lock;

pub(crate) use control::{after_kernel_control, control};
use interest::Interest;
pub(crate) use waiting::{Events, wait};

use crate::kernel;
use crate::object::{Kind, Object};
use crate::table;

pub(crate) struct Epoll {
    /// The descriptor by which it was last used.
    number: AtomicI32,
    interest: Mutex<Interest>,
}

impl Epoll {
    pub(crate) fn new(fd: c_int) -> Self {
        Self { number: fd.into(), interest: Mutex::default() }
    }

    pub(crate) fn last_number(&self) -> c_int {
        self.number.load(Relaxed)
    }

    /// Drops the items of something that has been closed.
    pub(crate) fn forget(&self, member: &Object) {
        let items = lock(&self.interest).remove_all(member);
        drop(items);
    }

    /// Drops every item, as the set itself has been closed.
    pub(crate) fn clear(&self) {
        let items = lock(&self.interest).clear();
        drop(items);
    }

    /// Whether it has sockets that cannot wake it, and must be looked at often.
    pub(crate) fn has_unwatched(&self) -> bool {
        lock(&self.interest).has_unwatched()
    }
}

/// Notes a descriptor that is an epoll set.
pub(crate) fn track(fd: c_int) -> Arc<Object> {
    let set = Object::new(Kind::Epoll(Box::new(Epoll::new(fd))));
    table::set(fd, Some(set.clone()));
    set
}

/// A descriptor of the kernel's set.
fn number_of(set: &Object) -> c_int {
    let found = set.epoll().and_then(|epoll| {
        table::numbers_of(set, epoll.last_number()).next().inspect(|&fd| epoll.number.store(fd, Relaxed))
    });
    found.unwrap_or(-1)
}

/// Makes a set's descriptor readable exactly when the set has an event, from now on.
pub(crate) fn expose(set: &Object, fd: c_int) {
    if let Some(epoll) = set.epoll() {
        let mut interest = lock(&epoll.interest);
        interest.exposed = true;
        interest.upkeep(fd, std::time::Instant::now());
        interest.expose_nested();
        interest.settle();
    }
}

/// Moves a socket's registrations over as it becomes another kind, or the kernel's alone.
pub(crate) fn transfer(set: &Arc<Object>, old: &Object, new: Option<&Arc<Object>>) {
    let (Some(epoll), epoll_fd) = (set.epoll(), number_of(set)) else { return };
    let is_stream = |object: &Object| matches!(object.kind, Kind::Stream(_));
    let mut interest = lock(&epoll.interest);
    for item in interest.remove_all(old).into_iter().filter(|item| item.registered) {
        let (fd, events, data) = (item.fd, item.events, item.data);
        let _ = match (is_stream(old), new.is_some_and(|new| is_stream(new))) {
            (false, true) => kernel::epoll_ctl(epoll_fd, libc::EPOLL_CTL_DEL, fd, 0, 0),
            (true, false) => kernel::epoll_ctl(epoll_fd, libc::EPOLL_CTL_ADD, fd, events, data),
            _ => Ok(0),
        };
        if let Some(new) = new {
            let key = interest.insert(set, fd, new);
            interest.register(key, epoll_fd, events, data);
            interest.items[key].armed = item.armed;
        }
    }
    interest.settle();
}

/// In a forked child, copies a set's items. They are subscribed if the child ever uses the set, for
/// the kernel's set is still its parent's too.
pub(crate) fn inherit_items(
    old: &Object,
    new: &Arc<Object>,
    successor: impl Fn(&Object) -> Option<Arc<Object>>,
) {
    // If another thread was in the middle of using the set, there is no telling what is in it.
    let (Some(Ok(old)), Some(epoll)) = (old.epoll().map(|old| old.interest.try_lock()), new.epoll()) else {
        return;
    };
    let mut interest = lock(&epoll.interest);
    for (_, item) in old.items.iter().filter(|(_, item)| item.registered) {
        if let Some(member) = successor(&item.object) {
            let key = interest.insert(new, item.fd, &member);
            let copy = &mut interest.items[key];
            (copy.events, copy.data, copy.armed, copy.registered) =
                (item.events, item.data, item.armed, true);
        }
    }
    interest.exposed = old.exposed;
    interest.stale = true;
}
