//! The `tcp` section of the report: how many connections were accelerated, and why the rest were not.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tasio_client::Declined;
use tasio_interpose::report::{self, Fields, Section};
use tasio_queues::control::Refusal;

use crate::service::{LINK, Link};

/// Why a connection is the kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fallback {
    Refused(Refusal),
    NoService,
    OtherNamespace,
    SocketOption,
    SharedSocket,
    IoUring,
    Sandbox,
    MemoryLimit,
    /// It was accepted from the kernel's listener.
    PeerOnKernel,
    /// No fallback at all: the connection was made, and its memory could not be mapped.
    Unmapped,
}

impl Fallback {
    const ALL: [Self; 14] = [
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

    fn name(self) -> &'static str {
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

    pub(crate) fn count(self) {
        let named = Self::ALL.iter().zip(&FALLBACKS).find(|(reason, _)| reason.name() == self.name());
        named.into_iter().for_each(|(_, count)| _ = count.fetch_add(1, Relaxed));
        // This may be in a signal handler, whose thread has the lock.
        if let Ok(Link::Open(session)) = LINK.try_lock().as_deref() {
            session.count_fallback(self.name());
        }
    }
}

impl From<Declined> for Fallback {
    fn from(declined: Declined) -> Self {
        match declined {
            Declined::Refused(refusal) => Self::Refused(refusal),
            Declined::NoService => Self::NoService,
            Declined::Unmapped => Self::Unmapped,
        }
    }
}

static ACCELERATED: AtomicU64 = AtomicU64::new(0);
static FALLBACKS: [AtomicU64; Fallback::ALL.len()] = [const { AtomicU64::new(0) }; Fallback::ALL.len()];

pub(crate) fn start() {
    report::register(Section::Tcp, write);
}

pub(crate) fn count_accelerated() {
    ACCELERATED.fetch_add(1, Relaxed);
}

/// A forked child counts its own connections.
pub(crate) fn reset() {
    FALLBACKS.iter().chain([&ACCELERATED]).for_each(|count| count.store(0, Relaxed));
}

fn write(fields: &mut Fields) {
    let counts = FALLBACKS.each_ref().map(|count| count.load(Relaxed));
    fields.number("accelerated", ACCELERATED.load(Relaxed)).number("kernel", counts.iter().sum());
    fields.object("fallbacks", |fields| {
        for (reason, count) in Fallback::ALL.iter().zip(counts).filter(|&(_, count)| count != 0) {
            fields.number(reason.name(), count);
        }
    });
}
