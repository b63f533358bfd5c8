//! A set's descriptor, its nested sets, and members that change their kind.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tasio_client::Listener;
use tasio_client::epoll::{Interest, Member, Role};

use crate::client::CLIENT;
use crate::kernel::{self, borrow};
use crate::object::{Kind, Object};
use crate::table;

impl Member for Object {
    #[inline(always)]
    fn role(&self) -> Role<'_> {
        match &self.kind {
            Kind::Stream(connection) => Role::Connection(connection),
            Kind::Listening { .. } => Role::Listening,
            Kind::Epoll(_) => Role::Nested,
            Kind::Unconnected(_) => Role::Unconnected,
        }
    }

    fn start_accepting(&self, fd: c_int) -> Option<Arc<Listener>> {
        self.listening()?.start_accepting(&CLIENT, borrow(table::numbers_of(self, fd).next()?))
    }
}

/// Notes a descriptor that is an epoll set.
pub(crate) fn track(fd: c_int) -> Arc<Object> {
    let set = Object::new(Kind::epoll(fd), false);
    table::set(fd, Some(set.clone()));
    set
}

/// A descriptor of the kernel's set.
fn number_of(set: &Object) -> c_int {
    let Some(epoll) = set.epoll() else { return -1 };
    let found = table::numbers_of(set, epoll.number.load(Relaxed)).next();
    found.inspect(|&fd| epoll.number.store(fd, Relaxed)).unwrap_or(-1)
}

/// Makes a set's descriptor readable exactly when the set has an event, from now on.
pub(crate) fn expose(set: &Object, fd: c_int) {
    if let Some(epoll) = set.epoll() {
        let mut interest = epoll.interest.lock();
        interest.expose();
        interest.upkeep(borrow(fd), std::time::Instant::now());
        expose_nested(&interest);
        interest.settle();
    }
}

/// Brings the nested sets' descriptors up to date.
#[inline]
pub(super) fn expose_nested(interest: &Interest<Object>) {
    interest.nested().for_each(|set| expose(set, number_of(set)));
}

/// Moves a socket's registrations over as it becomes another kind, or the kernel's alone.
pub(crate) fn move_items(set: &Arc<Object>, old: &Object, new: Option<&Arc<Object>>) {
    let Some(epoll) = set.epoll() else { return };
    let epoll_fd = number_of(set);
    let mut interest = epoll.interest.lock();
    for item in interest.remove_all(old).into_iter().filter(|item| item.is_registered) {
        let _ = match (old.connection(), new.and_then(|new| new.connection())) {
            (None, Some(_)) => kernel::epoll_ctl(epoll_fd, libc::EPOLL_CTL_DEL, item.fd, 0, 0),
            (Some(_), None) => {
                kernel::epoll_ctl(epoll_fd, libc::EPOLL_CTL_ADD, item.fd, item.events, item.data)
            }
            _ => Ok(0),
        };
        if let Some(new) = new {
            new.join(set);
            interest.replace(&item, new, borrow(epoll_fd));
        }
    }
    interest.settle();
}
