//! Why a connection is left to the kernel, and how often each reason has applied.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tasio_queues::control::Refusal;

/// Why a connection is not accelerated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// The service said no.
    Refused(Refusal),
    /// No service answers.
    NoService,
    /// The socket is in a network namespace that the service does not serve.
    OtherNamespace,
    /// The socket has an option that tasio cannot carry out.
    SocketOption,
    /// Another process holds the unconnected socket too, and would not see it connect.
    SharedSocket,
    /// The process has an io_uring.
    IoUring,
    /// The process has installed a seccomp filter.
    Sandbox,
    /// The process limits its address space, or locks its memory.
    MemoryLimit,
    /// The connection was accepted from the kernel's listener.
    PeerOnKernel,
    /// The service has made the connection, and this process cannot map its memory.
    Unmapped,
}

impl Fallback {
    /// This process has run out of descriptors, addresses or handles.
    pub(crate) const EXHAUSTED: Self = Self::Refused(Refusal::Exhausted);

    /// One reason for each name.
    const COUNTED: [Self; 14] = [
        Self::Refused(Refusal::NoListener),
        Self::Refused(Refusal::NoRoute),
        Self::Refused(Refusal::Backlog),
        Self::Refused(Refusal::Exhausted),
        Self::Refused(Refusal::Unsuitable),
        Self::Refused(Refusal::Draining),
        Self::NoService,
        Self::OtherNamespace,
        Self::SocketOption,
        Self::SharedSocket,
        Self::IoUring,
        Self::Sandbox,
        Self::MemoryLimit,
        Self::PeerOnKernel,
    ];

    /// The reason's stable name in counters.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Refused(Refusal::Unknown) | Self::NoService => "no_service",
            Self::Refused(refusal) => refusal.name(),
            Self::Unmapped => Refusal::Exhausted.name(),
            Self::OtherNamespace => "other_namespace",
            Self::SocketOption => "socket_option",
            Self::SharedSocket => "shared_socket",
            Self::IoUring => "io_uring",
            Self::Sandbox => "sandbox",
            Self::MemoryLimit => "memory_limit",
            Self::PeerOnKernel => "peer_on_kernel",
        }
    }
}

/// How many of a process's connections have taken each path.
pub struct Counts {
    accelerated: AtomicU64,
    fallbacks: [AtomicU64; Fallback::COUNTED.len()],
}

impl Counts {
    pub(crate) const fn new() -> Self {
        Self { accelerated: AtomicU64::new(0), fallbacks: [const { AtomicU64::new(0) }; _] }
    }

    /// How many connections have been accelerated.
    pub fn accelerated(&self) -> u64 {
        self.accelerated.load(Relaxed)
    }

    /// The name and count of each reason that has applied.
    pub fn fallbacks(&self) -> impl Iterator<Item = (&'static str, u64)> + Clone + use<> {
        let counts = self.fallbacks.each_ref().map(|count| count.load(Relaxed));
        Fallback::COUNTED.map(Fallback::name).into_iter().zip(counts).filter(|&(_, count)| count != 0)
    }

    /// Starts again from zero, as a forked child does.
    pub fn reset(&self) {
        for count in self.fallbacks.iter().chain([&self.accelerated]) {
            count.store(0, Relaxed);
        }
    }

    pub(crate) fn add_accelerated(&self) {
        self.accelerated.fetch_add(1, Relaxed);
    }

    pub(crate) fn add_fallback(&self, reason: Fallback) {
        if let Some(index) = Fallback::COUNTED.iter().position(|counted| counted.name() == reason.name()) {
            self.fallbacks[index].fetch_add(1, Relaxed);
        }
    }
}
