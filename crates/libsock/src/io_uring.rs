//! Requests that a program submits to an io_uring through libc's `syscall`, as libuv does.
//!
//! A change to an epoll set is made here instead, since the library keeps half of each set. Any other request that names a
//! connection leaves that to the kernel.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use libc::epoll_event;
use tasio_client::{Errno, Fallback};

use crate::client::CLIENT;
use crate::epoll::Registration;
use crate::object::{Kind, Object};
use crate::submission_queue::{Parameters, Request, SubmissionQueue};
use crate::table::{self, Tag};
use crate::takeover::{self, Switching};
use crate::transition::turn_into;
use crate::{epoll_control, kernel};

const OP_CLOSE: u8 = 19;
const OP_EPOLL_CTL: u8 = 29;
const OP_SPLICE: u8 = 30;
/// The request's descriptor is an index into the ring's own table.
const FIXED_FILE: u8 = 1;

/// Follows an `io_uring_setup` that has given this ring.
pub(crate) fn track(fd: c_int, parameters: Parameters) {
    let queue = SubmissionQueue::map(fd, parameters);
    if queue.is_none() {
        CLIENT.recheck_process();
    }
    table::set(fd, queue.map(|queue| Object::new(Kind::Ring(Arc::new(queue)), false)));
}

/// Leaves a socket to the kernel, since a ring is about to use it.
pub(crate) fn release(fd: c_int) {
    match table::tag(fd) {
        Some(Tag::Kernel | Tag::Spliced) => takeover::forbid(&Switching::lock(), fd, Fallback::IoUring),
        Some(Tag::Unconnected) => _ = table::get(fd).map(|object| turn_into(&object, fd, None)),
        _ => {}
    }
}

/// Precedes an `io_uring_enter` that submits up to `count` requests.
pub(crate) fn before_submitting(ring: c_int, count: u32) {
    if let Some(Kind::Ring(queue)) = table::get(ring).as_deref().map(|object| &object.kind) {
        // SAFETY: the program has asked for these requests to be submitted.
        unsafe { queue.for_each(count, |request| inspect(request)) };
    }
}

/// # Safety
/// The request's pointers are valid, if they are plausible.
unsafe fn inspect(request: &mut Request) {
    if request.opcode == OP_EPOLL_CTL {
        // SAFETY: the caller's promise.
        return unsafe { control(request) };
    }
    if request.flags & FIXED_FILE == 0 {
        release(request.fd);
    }
    if request.opcode == OP_SPLICE {
        release(request.splice_fd);
    }
    if request.opcode == OP_CLOSE && request.splice_fd == 0 {
        table::set(request.fd, None);
    }
}

/// Makes the change now. The kernel is left with a request that gives the same result.
///
/// # Safety
/// As [`inspect`].
unsafe fn control(request: &mut Request) {
    let Some(fd) = c_int::try_from(request.offset).ok().filter(|&fd| table::tag(fd).is_some()) else {
        return;
    };
    let event = std::ptr::with_exposed_provenance::<epoll_event>(request.address.try_into().unwrap_or(0));
    // SAFETY: the caller's promise.
    let Ok(call) = (unsafe { Registration::new(request.fd, request.len.cast_signed(), fd, event) }) else {
        return;
    };
    match epoll_control::control(call, || {
        kernel::epoll_ctl(call.epoll_fd, call.operation, fd, call.events, call.data).map(drop)
    }) {
        Ok(()) => request.make_nop(),
        // The placeholder is not in the kernel's set, and would be added.
        Err(Errno::EXIST) if table::tag(fd) == Some(Tag::Spliced) => {
            let set = table::get(call.epoll_fd);
            let own = set
                .as_deref()
                .and_then(Object::epoll)
                .and_then(|epoll| Some(epoll.interest.lock().own_descriptor()?.as_raw_fd()));
            request.offset = own.unwrap_or(-1).cast_unsigned().into();
        }
        Err(_) => {}
    }
}
