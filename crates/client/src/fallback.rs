//! Why a connection is left to the kernel, and how often each reason has applied.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use tasio_queues::control::Refusal;

/// Why a connection is not accelerated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// The service said no.
    Refused(Refusal),
    /// No service answers.
    NoService,
    /// The socket is in a network namespace that the service opens no connection in, or cannot look into.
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
    /// The connection has not been used enough to be worth splicing.
    ShortLived,
    /// Another process holds the connection too.
    HeldElsewhere,
    /// Some of the connection's bytes have moved without the client, or may.
    Bypassed,
    /// The socket does not block, and the program has not waited for it through the client.
    WaitsElsewhere,
    /// The service is of another release.
    OtherRelease,
    /// The service has made the connection, and this process cannot map its memory.
    Unmapped,
}

impl Fallback {
    /// This process has run out of descriptors, addresses or handles.
    pub const EXHAUSTED: Self = Self::Refused(Refusal::Exhausted);

    /// One reason for each name.
    const COUNTED: [Self; 18] = [
        Self::Refused(Refusal::Off),
        Self::ShortLived,
        Self::Bypassed,
        Self::OtherRelease,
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

    /// Whether a connection that was left to the kernel for this reason, as it opened, can never be spliced.
    pub(crate) fn is_final(self) -> bool {
        match self {
            // The service opens no connection there, but may yet find both of its ends on this host.
            Self::OtherNamespace | Self::Refused(Refusal::NoRoute) => false,
            Self::Refused(refusal) => ![Refusal::Local, Refusal::Exhausted, Refusal::Off].contains(&refusal),
            _ => self.is_lasting(),
        }
    }

    /// Whether offering the connection again would be no use.
    pub(crate) fn is_lasting(self) -> bool {
        matches!(
            self,
            Self::Refused(Refusal::NoRoute)
                | Self::OtherNamespace
                | Self::SocketOption
                | Self::SharedSocket
                | Self::Sandbox
                | Self::MemoryLimit
                | Self::Bypassed
        )
    }

    fn index(self) -> usize {
        Self::COUNTED.iter().position(|counted| counted.name() == self.name()).unwrap_or(0)
    }

    /// The reason's stable name in counters.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Refused(Refusal::Unknown) | Self::NoService => "no_service",
            Self::Refused(refusal) => refusal.name(),
            Self::Unmapped => Refusal::Exhausted.name(),
            Self::OtherNamespace => "other_namespace",
            Self::SocketOption => "socket_option",
            Self::SharedSocket | Self::HeldElsewhere => "shared_socket",
            Self::ShortLived => "short_lived",
            Self::Bypassed | Self::WaitsElsewhere => "bypassed",
            Self::OtherRelease => "other_release",
            Self::IoUring => "io_uring",
            Self::Sandbox => "sandbox",
            Self::MemoryLimit => "memory_limit",
            Self::PeerOnKernel => "peer_on_kernel",
        }
    }
}

/// Under which count one kernel connection stands. That changes as more becomes known of it.
#[derive(Default)]
pub(crate) struct Tally {
    /// One more than the index of its reason, or zero for none.
    reason: AtomicUsize,
    is_accelerated: AtomicBool,
    /// The value of [`Counts::resets`] when it was counted.
    resets: u64,
}

/// How many of a process's connections have taken each path.
pub struct Counts {
    accelerated: AtomicU64,
    fallbacks: [AtomicU64; Fallback::COUNTED.len()],
    resets: AtomicU64,
}

impl Counts {
    pub(crate) const fn new() -> Self {
        Self {
            accelerated: AtomicU64::new(0),
            fallbacks: [const { AtomicU64::new(0) }; _],
            resets: AtomicU64::new(0),
        }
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
        self.resets.fetch_add(1, Relaxed);
        for count in self.fallbacks.iter().chain([&self.accelerated]) {
            count.store(0, Relaxed);
        }
    }

    pub(crate) fn add_accelerated(&self) {
        self.accelerated.fetch_add(1, Relaxed);
    }

    pub(crate) fn add_fallback(&self, reason: Fallback) {
        self.fallbacks[reason.index()].fetch_add(1, Relaxed);
    }

    pub(crate) fn open_tally(&self, reason: Fallback) -> Tally {
        self.add_fallback(reason);
        Tally {
            reason: (reason.index() + 1).into(),
            is_accelerated: false.into(),
            resets: self.resets.load(Relaxed),
        }
    }

    /// Takes a tally's reason, unless another process has counted that.
    fn take_reason(&self, tally: &Tally) -> Option<usize> {
        tally.reason.swap(0, Relaxed).checked_sub(1).filter(|_| tally.resets == self.resets.load(Relaxed))
    }

    pub(crate) fn move_tally(&self, tally: &Tally, reason: Fallback) {
        if let Some(before) = self.take_reason(tally) {
            self.fallbacks[before].fetch_sub(1, Relaxed);
            self.add_fallback(reason);
            tally.reason.store(reason.index() + 1, Relaxed);
        }
    }

    pub(crate) fn accelerate_tally(&self, tally: &Tally) {
        if !tally.is_accelerated.swap(true, Relaxed) {
            self.add_accelerated();
            if let Some(before) = self.take_reason(tally) {
                self.fallbacks[before].fetch_sub(1, Relaxed);
            }
        }
    }

    /// Keeps a tally from changing, and gives its last reason.
    pub(crate) fn close_tally(&self, tally: &Tally) -> Option<Fallback> {
        self.take_reason(tally).map(|index| Fallback::COUNTED[index])
    }
}
