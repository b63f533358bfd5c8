//! The memory that one client process shares with the service and nobody else.

use std::num::NonZeroU32;
use std::sync::atomic::AtomicU64;

use crate::{CommandQueue, CpuHandoff, Mailbox, ReadySet, Shareable};

/// Names a client process. A service never uses one twice.
pub type ClientId = NonZeroU32;

/// A client's queues to the service.
#[repr(C)]
pub struct Context {
    /// Commands, in order. The service is woken for them through the sleeper of `kicks`.
    pub commands: CommandQueue,
    /// The connections whose other end should look at their streams, as [`Change`](crate::Change)
    /// tokens. For a spliced connection, a kick asks the service to pass the signal on.
    pub kicks: ReadySet,
    /// One request, which is handled after the commands. It uses the same sleeper.
    pub mailbox: Mailbox,
    /// Passes the CPU between the client and the service when they share one.
    pub handoff: CpuHandoff,
    /// How many connections the client has left to the kernel, for each of the [reasons](Self::FALLBACKS).
    pub fallbacks: [AtomicU64; Context::FALLBACKS.len()],
}

impl Context {
    /// The reasons for which a client uses the kernel without asking the service.
    pub const FALLBACKS: [&str; 7] = [
        "peer_on_kernel",
        "socket_option",
        "shared_socket",
        "other_namespace",
        "io_uring",
        "sandbox",
        "memory_limit",
    ];
}

// SAFETY: `repr(C)`, and atomics alone.
unsafe impl Shareable for Context {}
