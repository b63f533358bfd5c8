//! The process's client, and what it needs from a preloaded library.

use std::os::fd::OwnedFd;

use tasio_client::{Adapter, Client, Errno, KeptFd};
use tasio_interpose::next;

use crate::headroom::{self, Headroom};
use crate::{kernel, submission_queue};

pub(crate) static CLIENT: Client = Client::new(&Preloaded);

/// Hides the client's descriptors from the program, and keeps them from using up its own.
struct Preloaded;

impl Adapter for Preloaded {
    fn keep(&self, fd: OwnedFd) -> Result<KeptFd, Errno> {
        headroom::hide(fd)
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

    /// liburing makes its system calls without libc.
    fn has_hidden_io(&self) -> bool {
        let is_linked =
            next!(io_uring_queue_init: fn()) as usize != next!(tasio_no_such_symbol: fn()) as usize;
        let rings = || kernel::descriptors_of_kind(b"anon_inode:[io_uring]").unwrap_or_default();
        is_linked || rings().len() > submission_queue::count()
    }
}
