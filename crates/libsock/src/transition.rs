//! A socket's change from one kind to another, in the table and in every epoll set that has it.

use std::ffi::c_int;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::object::{Kind, Object};
use crate::{epoll, stdio, table};

/// Makes a socket, of which `fd` is a descriptor, another kind, or the kernel's alone.
pub(crate) fn turn_into(socket: &Object, fd: c_int, kind: Option<Kind>) -> Option<Arc<Object>> {
    let new = kind.map(|kind| accelerate(kind, socket.ipv6));
    let sets = socket.take_epolls();
    for number in SmallVec::<[_; 2]>::from_iter(table::numbers_of(socket, fd)) {
        table::set(number, new.clone());
    }
    for set in sets {
        epoll::move_items(&set, socket, new.as_ref());
    }
    new
}

/// Makes the object for a socket that stdio may come to use.
pub(crate) fn accelerate(kind: Kind, ipv6: bool) -> Arc<Object> {
    stdio::reroute();
    Object::new(kind, ipv6)
}
