//! What differs between a program that links the client and one that has it preloaded.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::fallback::Fallback;

/// Arenas take addresses, though little memory. Under a lower limit they could starve the program.
const MIN_ADDRESS_SPACE: u64 = 1 << 40;

/// A descriptor that the client keeps open.
pub type KeptFd = Box<dyn AsFd + Send + Sync>;

/// What the kernel tells of rings whose requests the client cannot see.
#[derive(Clone, Copy, Default)]
pub struct HiddenRings {
    /// How many requests they have had, wrapping.
    pub requests: u64,
    /// Whether one of those waits for a descriptor. The kernel does not say for which.
    pub is_waiting: bool,
}

/// What becomes of a search for such rings, if it would cost too much just now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// The last search's result will do.
    Low,
    /// It is postponed.
    Normal,
    /// It is made anyway.
    High,
}

/// What a search for such rings has found.
#[derive(Clone, Copy)]
pub enum RingSearch {
    /// There is none.
    Nothing,
    /// There are some.
    Found(HiddenRings),
    /// It would cost too much just now.
    Postponed,
}

/// How the client lives in its process. The defaults suit a program that links it.
pub trait Adapter: Sync {
    /// Takes charge of a descriptor. A preloaded library hides it from the program.
    fn keep(&self, fd: OwnedFd) -> Result<KeptFd, Errno> {
        Ok(Box::new(fd))
    }

    /// Shows the service what the process counts about its connections, in the context of a session that is opening.
    fn share_stats(&self, _context: &tasio_queues::ContextMemory, _file: std::os::fd::BorrowedFd<'_>) {}

    /// Whether the program would not miss the descriptors that opening a session takes.
    fn has_room_for_session(&self) -> bool {
        true
    }

    /// Whether descriptors that are only for speed may be kept.
    fn has_room(&self) -> bool {
        true
    }

    /// Runs `work`, for which a descriptor was lacking, with a few more available if that can be.
    fn with_headroom(&self, work: &mut dyn FnMut()) {
        work();
    }

    /// Follows the opening of a session.
    fn session_opened(&self) {}

    /// Fails if the process as it is now should make no accelerated socket.
    fn check_process(&self) -> Result<(), Fallback> {
        match getrlimit(Resource::As).current {
            Some(..MIN_ADDRESS_SPACE) => Err(Fallback::MemoryLimit),
            _ => Ok(()),
        }
    }

    /// Whether the process has, or may make, an io_uring whose requests the client cannot see.
    fn has_hidden_io(&self) -> bool {
        false
    }

    /// Searches for such rings.
    fn hidden_rings(&self, _urgency: Urgency) -> RingSearch {
        RingSearch::Nothing
    }

    /// Runs one pass of a service that has no thread but the caller's. It is false if there is no such service.
    fn run_service(&self) -> bool {
        false
    }
}

/// The adapter of a program that links the client, and so closes only the descriptors that it owns.
pub struct Linked;

impl Adapter for Linked {}
