//! The memory that one client process shares with the service and nobody else.

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::{CommandQueue, CpuHandoff, Mailbox, ReadySet, Shareable};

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
    /// Commands, in order. The service is woken for them through the sleeper of `kicks`.
    pub commands: CommandQueue,
    /// The connections whose other end should look at their streams, as [`Change`](crate::Change)
    /// tokens.
    pub kicks: ReadySet,
    /// One request, which is handled after the commands. It uses the same sleeper.
    pub mailbox: Mailbox,
    /// Passes the CPU between the client and the service when they share one.
    pub handoff: CpuHandoff,
    /// How many connections the client has left to the kernel, for each of the [reasons](Self::FALLBACKS).
    pub fallbacks: [AtomicU64; Context::FALLBACKS.len()],
    terms: AtomicU32,
    matches: [AtomicU32; 256],
}

impl Context {
    /// The reasons that only the client can count.
    pub const FALLBACKS: [&str; 13] = [
        "peer_on_kernel",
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
