//! How much of the machine's memory connections may hold.

use std::fs::read_to_string;
use std::path::Path;

/// Linux's own sockets come under pressure at a sixteenth of the memory (`tcp_mem`).
const SHARE: u64 = 16;

/// The bytes of payload at which buffers begin to shrink, if the machine's memory can be learnt.
pub(crate) fn for_buffers() -> Option<u64> {
    available(Path::new("/")).map(|bytes| bytes / SHARE)
}

/// The machine's memory, or less in a container that has a limit. Linux shrinks its sockets' buffers at that limit,
/// and would kill a process to make room for ours.
fn available(root: &Path) -> Option<u64> {
    installed(root).into_iter().chain(cgroup_limits(root)).min()
}

fn installed(root: &Path) -> Option<u64> {
    let figures = read_to_string(root.join("proc/meminfo")).ok()?;
    let total = figures.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    let kibibytes: u64 = total.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes * 1024)
}

/// The limits of this process's cgroup and of those above it, in either version of cgroups.
fn cgroup_limits(root: &Path) -> Vec<u64> {
    let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut limits = Vec::new();
    for line in memberships.lines() {
        let membership = line.split_once(':').and_then(|(_, rest)| rest.split_once(":/"));
        let Some((controller, group)) = membership else { continue };
        let file = match controller {
            "" => "memory.max",
            "memory" => "memory.limit_in_bytes",
            _ => continue,
        };
        for group in Path::new(group).ancestors() {
            let text = read_to_string(root.join("sys/fs/cgroup").join(controller).join(group).join(file));
            limits.extend(text.ok().and_then(|text| text.trim().parse::<u64>().ok()));
        }
    }
    limits
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal:    8 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        available(root.path())
    }

    #[test]
    fn the_lowest_limit_above_the_process_counts() {
        assert_eq!(available_with(&[]), Some(8192));
        let nested = [
            ("proc/self/cgroup", "0::/pod/service\n"),
            ("sys/fs/cgroup/pod/service/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "4096\n"),
        ];
        assert_eq!(available_with(&nested), Some(4096));
        let container = [
            ("proc/self/cgroup", "5:pids:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "2048\n"),
        ];
        assert_eq!(available_with(&container), Some(2048));
    }
}
