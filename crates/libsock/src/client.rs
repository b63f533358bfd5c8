//! The process's client, and what it needs from a preloaded library.

use std::os::fd::OwnedFd;

use tasio_client::{Adapter, Client, Errno, KeptFd};
use tasio_interpose::next;
use tasio_interpose::report::Fields;

use crate::headroom::{self, Headroom};
use crate::table::{self, Tag};
use crate::{entry, kernel, submission_queue};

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

/// Writes the `tcp` section of the report.
pub(crate) fn write_report(fields: &mut Fields) {
    // A peer may have taken its end over since the last call on this one.
    entry::inside(|| {
        for (_, object) in table::objects(Tag::Spliced) {
            object.splice().inspect(|splice| splice.count(&CLIENT));
        }
    });
    let fallbacks = CLIENT.counts.fallbacks();
    fields.number("accelerated", CLIENT.counts.accelerated());
    fields.number("kernel", fallbacks.clone().map(|(_, count)| count).sum());
    fields.object("fallbacks", |fields| {
        for (reason, count) in fallbacks {
            fields.number(reason, count);
        }
    });
}
