//! `epoll_ctl`: which half of the set a descriptor belongs in, and what must happen to its connection first.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLLONESHOT};
use tasio_client::{Errno, Fallback, Splice};
use tasio_interpose::is_single_threaded;

use crate::epoll::{self, Registration};
use crate::kernel::borrow;
use crate::object::{Epoll, Object};
use crate::table::{self, Tag};
use crate::takeover::{self, Switching};
use crate::{thread, usage};

/// Makes a call on a descriptor that has an entry. `in_kernel` makes it on the kernel's half.
#[inline(always)]
pub(crate) fn control(
    call: Registration,
    in_kernel: impl FnOnce() -> Result<(), Errno>,
) -> Result<(), Errno> {
    // Some programs make four calls for each request, so the usual case takes no lock.
    if is_single_threaded() && is_accelerated(call) && !epoll::is_forked(call.epoll_fd) {
        return epoll::control(call);
    }
    let Registration { epoll_fd, operation, fd, events, data } = call;
    control_any(epoll_fd, operation, fd, events, data, in_kernel)
}

/// It takes the call's words one by one, so that the usual case need not put them in memory.
#[inline(never)]
fn control_any(
    epoll_fd: c_int,
    operation: c_int,
    fd: c_int,
    events: u32,
    data: u64,
    in_kernel: impl FnOnce() -> Result<(), Errno>,
) -> Result<(), Errno> {
    let call = Registration { epoll_fd, operation, fd, events, data };
    prepare(call);
    usage::during(call.fd, || {
        if is_accelerated(call) {
            return epoll::control(call);
        }
        thread::note_kernel_activity();
        in_kernel().map(|()| epoll::after_kernel_control(call))
    })
}

#[inline(always)]
fn is_accelerated(call: Registration) -> bool {
    matches!(table::tag(call.fd), Some(Tag::Stream | Tag::Spliced))
}

fn is_shared_with_parent(call: Registration) -> bool {
    let is_parents = |set: Arc<Object>| set.epoll().is_some_and(|epoll| epoll.is_parents.load(Relaxed));
    let is_shared = |member: Arc<Object>| {
        let socket = member.splice().map_or(borrow(call.fd), Splice::socket);
        member.any_candidate().is_some_and(|candidate| candidate.is_shared(socket))
    };
    table::get(call.epoll_fd).is_some_and(is_parents) && table::get(call.fd).is_some_and(is_shared)
}

fn prepare(call: Registration) {
    match table::tag(call.fd) {
        // The library cannot tell whether the kernel's one-shot item is armed, so this is the moment to take it over.
        Some(Tag::Kernel)
            if call.operation == EPOLL_CTL_MOD && call.events & EPOLLONESHOT.cast_unsigned() != 0 =>
        {
            takeover::review(call.fd, Some(call.epoll_fd));
        }
        // The parent would not know of this item, and so must not take the connection over.
        Some(Tag::Kernel | Tag::Spliced)
            if call.operation == EPOLL_CTL_ADD && is_shared_with_parent(call) =>
        {
            takeover::forbid(&Switching::lock(), call.fd, Fallback::Bypassed);
        }
        // Another process that has both the set and the socket would not see a change to this one's half.
        Some(Tag::Spliced) if epoll::is_forked(call.epoll_fd) => {
            if let Some(set) = table::get(call.epoll_fd) {
                takeover::claim_set(&set);
                let must_give_back = |member: Arc<Object>| {
                    call.operation == EPOLL_CTL_ADD
                        && set.epoll().is_some_and(Epoll::may_be_waited_on_elsewhere)
                        || !epoll::share_change(&set, &member, call) && epoll::is_shared_member(&set, &member)
                };
                if table::get(call.fd).is_some_and(must_give_back) {
                    takeover::give_back(&Switching::lock(), call.fd);
                }
            }
        }
        _ => {}
    }
}
