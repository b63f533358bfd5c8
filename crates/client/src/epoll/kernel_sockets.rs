//! A private epoll set for the kernel sockets of spliced members, which still bring their ends, and any bytes that have
//! been given back. It is itself in the program's set.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::{Errno, KeptFd, Splice};

/// Its data in the program's set.
pub const KERNEL_SOCKETS: u64 = super::DOORBELL + 1;

const EVENTS: EventFlags = EventFlags::IN
    .union(EventFlags::OUT)
    .union(EventFlags::PRI)
    .union(EventFlags::RDHUP)
    .union(EventFlags::ET);

#[derive(Default)]
pub(super) struct KernelSockets(Option<KeptFd>);

impl KernelSockets {
    /// Follows a splice's socket under the address of its member.
    pub(super) fn add(
        &mut self,
        splice: &Splice,
        member: usize,
        epoll_fd: BorrowedFd<'_>,
    ) -> Result<(), Errno> {
        let set = match &self.0 {
            Some(set) => set,
            None => {
                let set = splice.session().attachment.adapter.keep(epoll::create(CreateFlags::CLOEXEC)?)?;
                epoll::add(epoll_fd, set.as_fd(), EventData::new_u64(KERNEL_SOCKETS), EventFlags::IN)?;
                self.0.insert(set)
            }
        };
        match epoll::add(set.as_fd(), splice.socket(), EventData::new_u64(member as u64), EVENTS) {
            Err(Errno::EXIST) => Ok(()),
            result => result,
        }
    }

    pub(super) fn remove(&self, splice: &Splice) {
        if let Some(set) = &self.0 {
            let _ = epoll::delete(set.as_fd(), splice.socket());
        }
    }

    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(|set| set.as_fd())
    }

    /// The members whose sockets have had an event, in order.
    pub(super) fn take_events(&self) -> Vec<usize> {
        let mut room = [MaybeUninit::uninit(); 64];
        let events =
            self.descriptor().and_then(|set| epoll::wait(set, &mut room, Some(&Timespec::default())).ok());
        events
            .into_iter()
            .flat_map(|(events, _)| events)
            .filter_map(|event| event.data.u64().try_into().ok())
            .collect()
    }
}
