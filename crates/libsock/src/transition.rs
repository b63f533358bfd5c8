//! A socket's change from one kind to another, in the table and in every epoll set that has it.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use crate::object::{Kind, Object};
use crate::{epoll, table};

/// Called whenever a socket that stdio could come to use gets an entry.
pub(crate) static ON_SOCKET: OnceLock<fn()> = OnceLock::new();

/// Makes a socket, of which `fd` is a descriptor, another kind, or the kernel's alone.
pub(crate) fn turn_into(socket: &Object, fd: c_int, kind: Option<Kind>) -> Option<Arc<Object>> {
    let new = kind.map(|kind| accelerate(kind, socket.ipv6));
    if let Some(new) = &new {
        new.is_spawned.store(socket.is_spawned.load(Relaxed), Relaxed);
    }
    let sets = socket.take_epolls();
    socket.is_replaced.store(true, Release);
    for number in SmallVec::<[_; 2]>::from_iter(table::numbers_of(socket, fd)) {
        table::replace(number, new.clone());
    }
    epoll::move_items(&sets, socket, new.as_ref());
    new
}

/// Makes the object for a socket that stdio may come to use.
pub(crate) fn accelerate(kind: Kind, ipv6: bool) -> Arc<Object> {
    if let Some(hook) = ON_SOCKET.get() {
        hook();
    }
    Object::new(kind, ipv6)
}
