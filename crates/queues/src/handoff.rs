//! Hands a shared CPU back to a client when `sched_yield` will not.
//!
//! The scheduler divides a CPU evenly between runnable threads, and ignores `sched_yield` from one that has had less
//! than its share. A lightly loaded service would therefore spin through time that the client could use. So it sleeps
//! instead, until the client next has to wait.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::thread::futex::{self, Flags, Timespec};

use crate::system::current_cpu;

/// The longest sleep, since a client may block elsewhere or compute for long without waking the service.
const MAX_SLEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

/// What a client and the service know of each other's CPU. The fields are hints: a wrong value costs the service at
/// most one short sleep.
#[derive(Default)]
#[repr(C, align(64))]
pub struct CpuHandoff {
    /// One more than the CPU on which a thread of the client is yielding, if one is.
    yielding_on: AtomicU32,
    /// Whether that thread is in the middle of its work.
    is_busy: AtomicU32,
    service_sleeps: AtomicU32,
    /// Whether the client has rung the service since it last waited.
    has_rung: AtomicU32,
    /// One more than the CPU on which the service last took the client's work.
    service_on: AtomicU32,
}

fn this_cpu() -> u32 {
    current_cpu().map_or(0, |cpu| cpu + 1)
}

impl CpuHandoff {
    /// Records the CPU on which the service is handling this client's work.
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

    /// Wakes the service if it has lent its CPU, and returns whether it had. The client calls this when it is idle or
    /// has done a batch.
    #[inline]
    pub fn wake_service(&self) -> bool {
        if self.has_rung.load(Relaxed) != 0 {
            self.has_rung.store(0, Relaxed);
        }
        self.service_sleeps.load(Relaxed) != 0
            && self.service_sleeps.swap(0, SeqCst) != 0
            && futex::wake(&self.service_sleeps, Flags::empty(), 1).is_ok()
    }

    /// Runs `give_up`, which yields the CPU, and meanwhile shows the service that the client wants that CPU back.
    #[inline]
    pub fn while_yielding(&self, is_busy: bool, give_up: impl FnOnce()) {
        self.is_busy.store(is_busy.into(), Relaxed);
        self.yielding_on.store(this_cpu(), Relaxed);
        give_up();
        self.yielding_on.store(0, Relaxed);
    }

    /// Runs `ring`, which ends a deep sleep of the service's. A service on this CPU takes it at once, and would do so for
    /// each write of a batch. So from the second on, it is asked to lend the CPU back.
    pub fn while_ringing(&self, ring: impl FnOnce()) {
        if self.has_rung.swap(1, Relaxed) == 0 { ring() } else { self.while_yielding(true, ring) }
    }

    /// Makes the service sleep if the client is waiting for its CPU, and either is busy or `has_work` that is worth a
    /// sleep. Returns whether it slept.
    pub fn lend_cpu(&self, has_work: bool) -> bool {
        let is_wanted =
            self.yielding_on.load(Relaxed) == this_cpu() && (has_work || self.is_busy.load(Relaxed) != 0);
        if is_wanted {
            self.service_sleeps.store(1, SeqCst);
            let _ = futex::wait(&self.service_sleeps, Flags::empty(), 1, Some(&MAX_SLEEP));
            self.service_sleeps.store(0, Relaxed);
        }
        is_wanted
    }
}
