//! `epoll_ctl`.

use std::ffi::c_int;
use std::sync::Arc;

use libc::{
    EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLERR, EPOLLET, EPOLLEXCLUSIVE, EPOLLHUP, EPOLLIN,
    EPOLLOUT, EPOLLWAKEUP, epoll_event,
};
use tasio_client::Errno;
use tasio_client::epoll::Interest;

use super::sets::{expose_nested, track};
use crate::buffers::is_plausible;
use crate::kernel::{self, borrow};
use crate::object::Object;
use crate::table;

const EXCLUSIVE: u32 = EPOLLEXCLUSIVE.cast_unsigned();
const BESIDE_EXCLUSIVE: u32 =
    (EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE).cast_unsigned();

/// The arguments of one call. They are plain words, since a copy of the packed `epoll_event` stalls the processor.
#[derive(Clone, Copy)]
pub(crate) struct Registration {
    pub(crate) epoll_fd: c_int,
    pub(crate) operation: c_int,
    pub(crate) fd: c_int,
    pub(crate) events: u32,
    pub(crate) data: u64,
}

impl Registration {
    /// # Safety
    /// `event` is valid, if it is plausible.
    #[inline(always)]
    pub(crate) unsafe fn new(
        epoll_fd: c_int,
        operation: c_int,
        fd: c_int,
        event: *const epoll_event,
    ) -> Result<Self, Errno> {
        let (events, data) = match operation {
            EPOLL_CTL_DEL => (0, 0),
            _ if !is_plausible(event) => return Err(Errno::FAULT),
            // SAFETY: the caller vouches for it.
            _ => unsafe {
                ((&raw const (*event).events).read_unaligned(), (&raw const (*event).u64).read_unaligned())
            },
        };
        Ok(Self { epoll_fd, operation, fd, events, data })
    }

    /// Gives Linux's errors in Linux's order. `current` is the events that the descriptor is registered for.
    #[inline(always)]
    fn check(self, current: Option<u32>) -> Result<(), Errno> {
        if self.events & EXCLUSIVE != 0
            && (self.operation == EPOLL_CTL_MOD || self.events & !BESIDE_EXCLUSIVE != 0)
        {
            return Err(Errno::INVAL);
        }
        match (self.operation, current) {
            (EPOLL_CTL_ADD, Some(_)) => Err(Errno::EXIST),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, None) => Err(Errno::NOENT),
            (EPOLL_CTL_MOD, Some(events)) if events & EXCLUSIVE != 0 => Err(Errno::INVAL),
            (EPOLL_CTL_ADD | EPOLL_CTL_MOD | EPOLL_CTL_DEL, _) => Ok(()),
            _ => Err(Errno::INVAL),
        }
    }

    /// Changes the set, if `check` allows that.
    #[inline(always)]
    fn apply(
        self,
        set: &Arc<Object>,
        check: impl FnOnce(Option<u32>) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let shared = &set.epoll().ok_or(Errno::INVAL)?.interest;
        // Locking is a quarter of this call's time, and some programs make four such calls for each request.
        let guard = (!tasio_interpose::is_single_threaded()).then(|| shared.lock());
        // SAFETY: either the lock is held, or there is no other thread and this one is inside the library only once.
        let interest = unsafe { &mut *shared.data_ptr() };
        let found = interest.find(self.fd, table::identity(self.fd));
        check(found.filter(|(_, item)| item.is_registered).map(|(_, item)| item.events))?;
        let mut newcomer = None;
        match found.map(|(key, _)| key) {
            Some(key) if self.operation == EPOLL_CTL_DEL => interest.deregister(key),
            Some(key) => interest.register(key, borrow(self.epoll_fd), self.events, self.data),
            None if self.operation == EPOLL_CTL_DEL => {}
            None => newcomer = self.add(set, interest),
        }
        interest.settle();
        drop(guard);
        if let Some(member) = newcomer {
            welcome(set, &member);
        }
        Ok(())
    }

    #[inline(never)]
    fn add(self, set: &Arc<Object>, interest: &mut Interest<Object>) -> Option<Arc<Object>> {
        let member = table::get(self.fd)?;
        member.join(set);
        if let Some(candidate) = member.any_candidate() {
            candidate.note_wait();
        }
        let key = interest.insert(self.fd, &member);
        interest.register(key, borrow(self.epoll_fd), self.events, self.data);
        Some(member)
    }
}

/// Follows a member's first addition to a set, which is no longer locked.
#[inline(never)]
fn welcome(set: &Arc<Object>, member: &Object) {
    // Another thread may have closed the socket just before its item was made.
    if member.is_closed() {
        return set.forget(member);
    }
    for epoll in
        member.epolls().iter().filter(|other| !Arc::ptr_eq(other, set)).filter_map(|other| other.epoll())
    {
        epoll.interest.lock().unwatch_deleted(member);
    }
}

/// `epoll_ctl` on an accelerated connection.
#[inline(always)]
pub(crate) fn control(call: Registration) -> Result<(), Errno> {
    if table::tag(call.epoll_fd).is_none() {
        discover(call.epoll_fd, call.fd)?;
    }
    // SAFETY: nothing here changes the table, or lets signals in.
    unsafe {
        table::with(
            call.epoll_fd,
            #[inline(always)]
            |set| call.apply(set.ok_or(Errno::BADF)?, |current| call.check(current)),
        )
    }
}

/// Takes up a set that was inherited, or made by a bare system call.
#[cold]
fn discover(epoll_fd: c_int, absent: c_int) -> Result<(), Errno> {
    match kernel::epoll_ctl(epoll_fd, EPOLL_CTL_DEL, absent, 0, 0) {
        Ok(_) | Err(Errno::NOENT) => drop(track(epoll_fd, true)),
        Err(error) => return Err(error),
    }
    Ok(())
}

/// Repeats in our half of a set an `epoll_ctl` that the kernel has accepted.
pub(crate) fn after_kernel_control(call: Registration) {
    if table::tag(call.fd).is_none_or(|tag| tag == table::Tag::Ring) {
        return;
    }
    let set = table::get(call.epoll_fd).unwrap_or_else(|| track(call.epoll_fd, true));
    let _ = call.apply(&set, |_| Ok(()));
    if let Some(epoll) = set.epoll() {
        expose_nested(&epoll.interest.lock());
    }
}
