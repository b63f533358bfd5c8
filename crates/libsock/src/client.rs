//! The process's client, and what it needs from a preloaded library.

use std::os::fd::{BorrowedFd, OwnedFd};

use tasio_client::{Adapter, Client, Errno, KeptFd, RingSearch, Urgency};
use tasio_queues::ContextMemory;

use crate::headroom::{self, Headroom};
use crate::{hidden_rings, stats};

pub(crate) static CLIENT: Client = Client::new(&Preloaded);

/// Hides the client's descriptors from the program, and keeps them from using up its own.
struct Preloaded;

impl Adapter for Preloaded {
    fn keep(&self, fd: OwnedFd) -> Result<KeptFd, Errno> {
        headroom::hide(fd)
    }

    fn share_stats(&self, context: &ContextMemory, file: BorrowedFd<'_>) {
        stats::share(context, file);
    }

    fn has_room_for_session(&self) -> bool {
        headroom::is_ample()
    }

    fn has_room(&self) -> bool {
        headroom::is_below_quota() && headroom::is_ample()
    }

    fn with_headroom(&self, work: &mut dyn FnMut()) {
        let _headroom = Headroom::make();
        work();
    }

    fn session_opened(&self) {
        headroom::reserve();
    }

    fn has_hidden_io(&self) -> bool {
        hidden_rings::exist()
    }

    fn hidden_rings(&self, urgency: Urgency) -> RingSearch {
        hidden_rings::activity(urgency)
    }
}
