//! Why a connection is left to the kernel, and how often each reason has applied.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use tasio_queues::control::Refusal;
use tasio_queues::stats::{Cause, OptionName, REASONS};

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
    SocketOption(OptionName),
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
    /// Its other end is another user's, who cannot use this service.
    OtherUser,
    /// It was spliced, and has gone back to the kernel for none of the other reasons.
    GivenBack,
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
                | Self::SocketOption(_)
                | Self::SharedSocket
                | Self::Sandbox
                | Self::MemoryLimit
                | Self::Bypassed
        )
    }

    /// Its form in the [statistics](tasio_queues::stats).
    pub fn cause(self) -> Cause {
        let cause = Cause::named(self.name());
        if let Self::SocketOption(option) = self { cause.with_option(option) } else { cause }
    }

    /// The reason's stable name in counters.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Refused(Refusal::Unknown) | Self::NoService => "no_service",
            Self::Refused(refusal) => refusal.name(),
            Self::Unmapped => Refusal::Exhausted.name(),
            Self::OtherNamespace => "other_namespace",
            Self::SocketOption(_) => "socket_option",
            Self::SharedSocket | Self::HeldElsewhere => "shared_socket",
            Self::ShortLived => "short_lived",
            Self::Bypassed | Self::WaitsElsewhere => "bypassed",
            Self::OtherRelease => "other_release",
            Self::IoUring => "io_uring",
            Self::Sandbox => "sandbox",
            Self::MemoryLimit => "memory_limit",
            Self::PeerOnKernel => "peer_on_kernel",
            Self::OtherUser => "other_user",
            Self::GivenBack => "given_back",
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
    /// The last [`Cause`], whether or not that is counted.
    latest: AtomicU64,
}

impl Tally {
    pub(crate) fn latest(&self) -> Cause {
        Cause(self.latest.load(Relaxed))
    }

    pub(crate) fn note(&self, cause: Cause) {
        self.latest.store(cause.0, Relaxed);
    }
}

/// How many of a process's connections have taken each path.
pub struct Counts {
    accelerated: AtomicU64,
    fallbacks: [AtomicU64; REASONS.len()],
    refused_option: AtomicU32,
    resets: AtomicU64,
    /// It is called after each change.
    pub on_change: OnceLock<fn()>,
}

impl Counts {
    pub(crate) const fn new() -> Self {
        Self {
            accelerated: AtomicU64::new(0),
            fallbacks: [const { AtomicU64::new(0) }; _],
            refused_option: AtomicU32::new(0),
            resets: AtomicU64::new(0),
            on_change: OnceLock::new(),
        }
    }

    /// How many connections have been accelerated.
    pub fn accelerated(&self) -> u64 {
        self.accelerated.load(Relaxed)
    }

    /// The name and count of each reason that has applied.
    pub fn fallbacks(&self) -> impl Iterator<Item = (&'static str, u64)> + Clone + use<> {
        let counts = self.fallbacks.each_ref().map(|count| count.load(Relaxed));
        REASONS.into_iter().zip(counts).filter(|&(_, count)| count != 0)
    }

    /// The last option for which a connection was left to the kernel.
    pub fn refused_option(&self) -> Option<OptionName> {
        OptionName::from_bits(self.refused_option.load(Relaxed))
    }

    /// Starts again from zero, as a forked child does.
    pub fn reset(&self) {
        self.resets.fetch_add(1, Relaxed);
        self.refused_option.store(0, Relaxed);
        for count in self.fallbacks.iter().chain([&self.accelerated]) {
            count.store(0, Relaxed);
        }
    }

    fn add(&self, count: &AtomicU64) {
        count.fetch_add(1, Relaxed);
        self.on_change.get().inspect(|hook| hook());
    }

    pub(crate) fn add_accelerated(&self) {
        self.add(&self.accelerated);
    }

    pub(crate) fn add_fallback(&self, cause: Cause) {
        cause.option().inspect(|option| self.refused_option.store(option.bits(), Relaxed));
        self.add(&self.fallbacks[cause.index()]);
    }

    pub(crate) fn open_tally(&self, reason: Fallback) -> Tally {
        let cause = reason.cause();
        self.add_fallback(cause);
        Tally {
            reason: (cause.index() + 1).into(),
            is_accelerated: false.into(),
            resets: self.resets.load(Relaxed),
            latest: cause.0.into(),
        }
    }

    /// Keeps a tally from changing, and gives the index of its last reason, unless another process has counted that.
    pub(crate) fn close_tally(&self, tally: &Tally) -> Option<usize> {
        tally.reason.swap(0, Relaxed).checked_sub(1).filter(|_| tally.resets == self.resets.load(Relaxed))
    }

    pub(crate) fn move_tally(&self, tally: &Tally, reason: Fallback) {
        let cause = reason.cause();
        tally.note(cause);
        if tally.reason.load(Relaxed) != cause.index() + 1
            && let Some(before) = self.close_tally(tally)
        {
            self.fallbacks[before].fetch_sub(1, Relaxed);
            self.add_fallback(cause);
            tally.reason.store(cause.index() + 1, Relaxed);
        }
    }

    pub(crate) fn accelerate_tally(&self, tally: &Tally) {
        if !tally.is_accelerated.swap(true, Relaxed) {
            if let Some(before) = self.close_tally(tally) {
                self.fallbacks[before].fetch_sub(1, Relaxed);
            }
            self.add_accelerated();
        }
    }
}
