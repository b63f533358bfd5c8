//! Hands a shared CPU back to a client when `sched_yield` will not.
//!
//! The scheduler divides a CPU evenly between threads that stay runnable. A service that needs less
//! than its half has its yields refused, and would spin through time that the client could use. So
//! it sleeps instead, until the client next has to wait.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::thread::futex::{self, Flags, Timespec};
use rustix::thread::sched_getcpu;

/// A client may go off and block elsewhere, or compute for long, without passing the handoff back.
const MAX_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

/// The words are hints: whatever they hold costs the service one short nap at most.
#[derive(Default)]
#[repr(C, align(64))]
pub struct CpuHandoff {
    /// One more than the CPU on which a thread of the client is yielding, if one is.
    yielding_on: AtomicU32,
    /// Whether that thread is in the middle of its work.
    is_busy: AtomicU32,
    service_naps: AtomicU32,
    /// One more than the CPU on which the service last took the client's work.
    service_on: AtomicU32,
}

fn this_cpu() -> u32 {
    u32::try_from(sched_getcpu() + 1).unwrap_or(0)
}

impl CpuHandoff {
    /// The service is taking the client's work.
    #[inline]
    pub fn note_service(&self) {
        let cpu = this_cpu();
        if self.service_on.load(Relaxed) != cpu {
            self.service_on.store(cpu, Relaxed);
        }
    }

    /// Whether the service was last seen on the caller's CPU.
    pub fn is_service_here(&self) -> bool {
        self.service_on.load(Relaxed) == this_cpu()
    }

    /// The client has nothing to do, or has done a batch. Says whether that woke the service.
    #[inline]
    pub fn wake_service(&self) -> bool {
        self.service_naps.load(Relaxed) != 0
            && self.service_naps.swap(0, SeqCst) != 0
            && futex::wake(&self.service_naps, Flags::empty(), 1).is_ok()
    }

    /// The client gives up the CPU through `give_up`, and wants it back.
    #[inline]
    pub fn while_yielding(&self, is_busy: bool, give_up: impl FnOnce()) {
        self.is_busy.store(is_busy.into(), Relaxed);
        self.yielding_on.store(this_cpu(), Relaxed);
        give_up();
        self.yielding_on.store(0, Relaxed);
    }

    /// Sleeps if the client waits for the service's CPU, and is busy or `has_work` that is worth the
    /// cost of a nap. Says whether it did.
    pub fn lend_cpu(&self, has_work: bool) -> bool {
        let is_wanted =
            self.yielding_on.load(Relaxed) == this_cpu() && (has_work || self.is_busy.load(Relaxed) != 0);
        if is_wanted {
            self.service_naps.store(1, SeqCst);
            let _ = futex::wait(&self.service_naps, Flags::empty(), 1, Some(&MAX_NAP));
            self.service_naps.store(0, Relaxed);
        }
        is_wanted
    }
}
