//! How much of the machine's memory connections may hold.

/// Linux's own sockets come under pressure at a sixteenth of the memory (`tcp_mem`).
const SHARE: u64 = 16;

/// The bytes of payload at which buffers begin to shrink, if the machine's memory can be learnt.
pub(crate) fn for_buffers() -> Option<u64> {
    let figures = std::fs::read_to_string("/proc/meminfo").ok()?;
    let total = figures.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    let kibibytes: u64 = total.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes * 1024 / SHARE)
}
