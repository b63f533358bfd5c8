//! A set's descriptor, and its nested sets.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tasio_client::Listener;
use tasio_client::epoll::{Interest, Member, Role};

use crate::client::CLIENT;
use crate::kernel::borrow;
use crate::object::{Kind, Object};
use crate::table;

impl Member for Object {
    #[inline(always)]
    fn role(&self) -> Role<'_> {
        match &self.kind {
            Kind::Stream(connection) => Role::Connection(connection),
            Kind::Listening { .. } => Role::Listening,
            Kind::Epoll(_) => Role::Nested,
            Kind::Spliced(spliced) => Role::Splice(&spliced.splice),
            Kind::Kernel(_) => Role::Candidate,
            Kind::Unconnected(_) | Kind::Ring(_) => Role::Unconnected,
        }
    }

    fn start_accepting(&self, fd: c_int) -> Option<Arc<Listener>> {
        self.listening()?.start_accepting(&CLIENT, borrow(table::numbers_of(self, fd).next()?))
    }
}

/// Notes a descriptor that is an epoll set. It is foreign unless the library has seen it made.
pub(crate) fn track(fd: c_int, is_foreign: bool) -> Arc<Object> {
    let set = Object::new(Kind::epoll(fd, is_foreign), false);

    table::set(fd, Some(set.clone()));
    set
}

/// A descriptor of the kernel's set.
pub(super) fn number_of(set: &Object) -> c_int {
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

/// Whether another process may have this set too, as it may any that the library has no entry for.
#[inline(always)]
pub(crate) fn is_forked(fd: c_int) -> bool {
    // SAFETY: this changes no entry of the table, and handlers do not run inside the library.
    unsafe {
        table::with(fd, |set| {
            set.and_then(|set| set.epoll()).is_none_or(|epoll| epoll.is_forked.load(Relaxed))
        })
    }
}

/// Takes the library's descriptors out of a set that has no accelerated member.
pub(crate) fn release(set: &Object, fd: c_int) {
    if let Some(epoll) = set.epoll() {
        epoll.interest.lock().release(borrow(fd));
    }
}
