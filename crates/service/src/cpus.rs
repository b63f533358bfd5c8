//! Which CPUs a thread may run on.

use rustix::io::Result;
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

/// Those of a thread, or of the calling one.
pub(crate) fn allowed(thread: Option<Pid>) -> Result<Vec<usize>> {
    let set = sched_getaffinity(thread)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Keeps it to those of `cpus` that its cgroup has. There must be some.
pub(crate) fn confine(thread: Option<Pid>, cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    sched_setaffinity(thread, &set)
}
