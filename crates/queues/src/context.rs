//! The memory that one client process shares with the service and nobody else.

use std::io;
use std::num::NonZeroU32;
use std::ops::Deref;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::kicks::{KickHeader, KickLanes};
use crate::stats::Stats;
use crate::{CommandQueue, CpuHandoff, KickSet, Mailbox, Mapping, Shareable, Sleeper};

/// Names a client process. A service never uses one twice.
pub type ClientId = NonZeroU32;

bitflags::bitflags! {
    /// What a service wants to be asked.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Terms: u32 {
        /// It owns addresses on a device, and opens the connections that go through that.
        const DEVICE = 1;
        /// It splices nothing, and opens the connections within the host too.
        const NO_SPLICE = 1 << 1;
        /// It has rules, which may deny any `connect`.
        const RULES = 1 << 2;
        /// It has been switched off for this client's user.
        const OFF = 1 << 3;
        /// It shares the kernel's addresses on a device, and takes over connections that go through that.
        const TAKES_OVER = 1 << 4;
        /// It limits the bandwidth of this client's user, and so wants their bulk connections too.
        const PACED = 1 << 5;
    }
}

impl Terms {
    /// Whether `listen` and `connect` need never wait for the service.
    pub fn is_passive(self) -> bool {
        !self.intersects(Self::DEVICE | Self::NO_SPLICE | Self::RULES)
    }

    /// Whether the service takes connections for listeners.
    pub fn has_listeners(self) -> bool {
        self.intersects(Self::DEVICE | Self::NO_SPLICE)
    }
}

/// A client's queues to the service.
#[repr(C)]
pub struct Context {
    /// Commands, in order. The service is woken for them through [`Self::sleeper`].
    pub commands: CommandQueue,
    /// One request, which is handled after the commands. It uses the same sleeper.
    pub mailbox: Mailbox,
    /// Passes the CPU between the client and the service when they share one.
    pub handoff: CpuHandoff,
    /// How many connections the client has left to the kernel, for each of the [reasons](Self::FALLBACKS).
    pub fallbacks: [AtomicU64; Context::FALLBACKS.len()],
    terms: AtomicU32,
    matches: [AtomicU32; 256],
    kicks: [KickHeader; Context::MAX_SHARDS],
}

impl Context {
    /// A service has at most this many shards, its first thread's included.
    pub const MAX_SHARDS: usize = 129;

    /// Besides its first thread's bell, a service has at most this many. Further threads share them.
    pub const MAX_WORKER_BELLS: usize = 8;

    /// The reasons that only the client can count.
    pub const FALLBACKS: [&str; 14] = [
        "peer_on_kernel",
        "other_user",
        "socket_option",
        "shared_socket",
        "other_namespace",
        "io_uring",
        "sandbox",
        "memory_limit",
        "short_lived",
        "bypassed",
        "no_route",
        "out_of_resources",
        "draining",
        "switched_off",
    ];

    /// A count that grows when the other end of the socket with this cookie has been offered. Several sockets share each.
    pub fn matches(&self, cookie: u64) -> &AtomicU32 {
        &self.matches[usize::from(cookie.to_le_bytes()[0])]
    }

    /// Whether the service's first thread must be rung. That thread also has the first shard.
    #[inline]
    pub fn sleeper(&self) -> &Sleeper {
        &self.kicks[0].sleeper
    }

    /// The service's terms as they are now.
    #[inline]
    pub fn terms(&self) -> Terms {
        Terms::from_bits_truncate(self.terms.load(Relaxed))
    }

    /// Sets [`Self::terms`].
    pub fn set_terms(&self, terms: Terms) {
        self.terms.store(terms.bits(), Relaxed);
    }
}

// SAFETY: `repr(C)`, and atomics alone.
unsafe impl Shareable for Context {}

/// A mapping of a [`Context`], and of the [`Stats`] and the kick sets that follow it.
pub struct ContextMemory(Mapping);

impl ContextMemory {
    /// Where the [`Stats`] are, which is at the start of a page on any machine.
    pub const STATS_OFFSET: usize = size_of::<Context>().next_multiple_of(64 << 10);

    const fn offset_of(shard: usize) -> usize {
        Self::STATS_OFFSET + Stats::LEN + shard * size_of::<KickLanes>()
    }

    /// The most bytes that a service with this many shards may come to touch.
    pub const fn touched(shards: usize) -> usize {
        size_of::<Context>() + shards * KickLanes::TOUCHED
    }

    /// Makes one for a service with this many shards, and the descriptor that grants it.
    pub fn create(shards: usize) -> io::Result<(Self, OwnedFd)> {
        Mapping::create("tasio-context", Self::offset_of(shards)).map(|(mapping, fd)| (Self(mapping), fd))
    }

    /// Maps one that the service has granted.
    pub fn open(fd: BorrowedFd<'_>) -> io::Result<Self> {
        let len = usize::try_from(rustix::fs::fstat(fd)?.st_size).unwrap_or(0);
        Mapping::open(fd, len.max(Self::offset_of(1))).map(Self)
    }

    /// The client's counts. The service reads them through the file instead.
    pub fn stats(&self) -> &Stats {
        self.0.at(Self::STATS_OFFSET).expect("a context is never shorter")
    }

    /// The kicks for a shard, if the service has that one.
    #[inline]
    pub fn kicks(&self, shard: u8) -> Option<KickSet<'_>> {
        let shard = usize::from(shard);
        Some(KickSet { header: self.kicks.get(shard)?, body: self.0.at(Self::offset_of(shard))? })
    }
}

impl Deref for ContextMemory {
    type Target = Context;

    #[inline]
    fn deref(&self) -> &Context {
        self.0.header()
    }
}
