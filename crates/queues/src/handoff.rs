//! Hands a shared CPU back to a client when `sched_yield` will not.
//!
//! The scheduler divides a CPU evenly between runnable threads, and ignores `sched_yield` from one that has had less
//! than its share. A lightly loaded service would therefore spin through time that the client could use. So it sleeps
//! instead, until the client next has to wait.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::thread::futex::{self, Flags, Timespec};

use crate::kicks::LANES;
use crate::system::current_cpu;

/// The longest sleep, since a client may block elsewhere or compute for long without waking the service.
const MAX_SLEEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

/// What a client's thread does on one CPU. Threads that run at once therefore write different cache lines.
#[repr(C, align(64))]
struct OnCpu {
    /// One more than the number of the CPU, while a thread of the client is yielding there.
    yielding_on: AtomicU32,
    /// Whether that thread is in the middle of its work.
    is_busy: AtomicU32,
    /// Whether the client has rung the service since it last waited.
    has_rung: AtomicU32,
}

/// What a client and the service know of each other's CPU. The fields are hints: a wrong value costs the service at
/// most one short sleep.
#[repr(C)]
pub struct CpuHandoff {
    service_sleeps: AtomicU32,
    /// A bit for each CPU on which the service has lately taken the client's work.
    service_cpus: AtomicU64,
    cpus: [OnCpu; LANES],
}

fn bit_of(cpu: u32) -> u64 {
    1 << (cpu % u64::BITS)
}

impl CpuHandoff {
    #[inline]
    fn on(&self, cpu: u32) -> &OnCpu {
        &self.cpus[cpu as usize % LANES]
    }

    /// Records that the service's only thread is handling this client's work on the caller's CPU.
    #[inline]
    pub fn note_service(&self) {
        let bit = bit_of(current_cpu());
        if self.service_cpus.load(Relaxed) != bit {
            self.service_cpus.store(bit, Relaxed);
        }
    }

    /// The same for one of several threads, each of which keeps to its CPU.
    #[inline]
    pub fn note_worker(&self) {
        if !self.is_service_here() {
            self.service_cpus.fetch_or(bit_of(current_cpu()), Relaxed);
        }
    }

    /// Whether the service was last seen on the caller's CPU.
    pub fn is_service_here(&self) -> bool {
        self.service_cpus.load(Relaxed) & bit_of(current_cpu()) != 0
    }

    /// Wakes the service if it has lent its CPU, and returns whether it had. The client calls this when it is idle or
    /// has done a batch.
    #[inline]
    pub fn wake_service(&self) -> bool {
        let has_rung = &self.on(current_cpu()).has_rung;
        if has_rung.load(Relaxed) != 0 {
            has_rung.store(0, Relaxed);
        }
        self.service_sleeps.load(Relaxed) != 0
            && self.service_sleeps.swap(0, SeqCst) != 0
            && futex::wake(&self.service_sleeps, Flags::empty(), i32::MAX.cast_unsigned()).is_ok()
    }

    /// Runs `give_up`, which yields the CPU, and meanwhile shows the service that the client wants that CPU back.
    #[inline]
    pub fn while_yielding(&self, is_busy: bool, give_up: impl FnOnce()) {
        let cpu = current_cpu();
        let here = self.on(cpu);
        here.is_busy.store(is_busy.into(), Relaxed);
        here.yielding_on.store(cpu + 1, Relaxed);
        give_up();
        here.yielding_on.store(0, Relaxed);
    }

    /// Runs `ring`, which ends a deep sleep of the service's. A service on this CPU takes it at once, and would do so for
    /// each write of a batch. So from the second on, it is asked to lend the CPU back.
    pub fn while_ringing(&self, ring: impl FnOnce()) {
        if self.on(current_cpu()).has_rung.swap(1, Relaxed) == 0 {
            ring()
        } else {
            self.while_yielding(true, ring)
        }
    }

    /// Makes the service sleep if the client is waiting for its CPU, and either is busy or `has_work` that is worth a
    /// sleep. Returns whether it slept.
    pub fn lend_cpu(&self, has_work: bool) -> bool {
        let cpu = current_cpu();
        let here = self.on(cpu);
        let is_wanted =
            here.yielding_on.load(Relaxed) == cpu + 1 && (has_work || here.is_busy.load(Relaxed) != 0);
        if is_wanted {
            self.service_sleeps.store(1, SeqCst);
            let _ = futex::wait(&self.service_sleeps, Flags::empty(), 1, Some(&MAX_SLEEP));
            self.service_sleeps.store(0, Relaxed);
        }
        is_wanted
    }
}
