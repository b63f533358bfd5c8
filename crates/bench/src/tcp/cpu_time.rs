//! The CPU time of a testbed's processes, in user space and in the kernel.
//!
//! Linux does a packet's work in whichever process is running, so that is included. What it defers
//! to threads of its own is not, which flatters the kernel if anything.

use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use rustix::param::clock_ticks_per_second;

use super::results::Figures;
use super::testbed::{Role, Side, Testbed};

const ROLES: [(Role, &str); 3] =
    [(Role::Server, "server"), (Role::Client, "client"), (Role::Service, "service")];

/// Seconds, for each of [`ROLES`] and for each [`Side`].
#[derive(Clone, Copy)]
pub(super) struct CpuTime([f64; 3], [f64; 2]);

impl CpuTime {
    pub(super) fn so_far(testbed: &Testbed<'_>) -> Result<Self> {
        let mut time = Self([0.0; 3], [0.0; 2]);
        for (role, side, id) in testbed.process_ids() {
            let seconds = used_by(id)?.as_secs_f64();
            time.0[role as usize] += seconds;
            time.1[side as usize] += seconds;
        }
        Ok(time)
    }

    /// The seconds that one side's programs and service have used since `earlier`.
    pub(super) fn on(&self, side: Side, earlier: &Self) -> f64 {
        self.1[side as usize] - earlier.1[side as usize]
    }

    /// The time since `earlier`, in all and by role, for each of `count` units of work.
    pub(super) fn per(self, earlier: Self, count: f64, unit: &str) -> Figures {
        let share = |role: Role| (self.0[role as usize] - earlier.0[role as usize]) * 1e6 / count;
        let mut figures =
            Figures::from(ROLES.map(|(role, name)| (format!("{name}_cpu_us_per_{unit}"), share(role))));
        figures.insert(format!("cpu_us_per_{unit}"), figures.values().sum());
        figures
    }
}

/// The seconds for which all of the machine's CPUs have been busy, with the kernel's own threads and interrupts.
pub(super) fn used_by_machine() -> Result<f64> {
    let table = fs::read_to_string("/proc/stat")?;
    let ticks = Vec::from_iter(table.split_whitespace().skip(1).map_while(|word| word.parse::<f64>().ok()));
    let [user, nice, system, _idle, _iowait, irq, softirq] =
        ticks.first_chunk().context("/proc/stat has too few columns")?;
    Ok((user + nice + system + irq + softirq) / clock_ticks_per_second() as f64)
}

/// The CPU time of all of a process's threads. It can be read until the process is reaped.
pub(crate) fn used_by(id: u32) -> Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: the pointer is to a value of the right type.
    let error = unsafe { libc::clock_getcpuclockid(id.cast_signed(), &mut clock) };
    if error != 0 {
        return Err(io::Error::from_raw_os_error(error).into());
    }
    // SAFETY: as above.
    if unsafe { libc::clock_gettime(clock, &mut time) } != 0 {
        return Err(io::Error::last_os_error().into());
    }
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}
