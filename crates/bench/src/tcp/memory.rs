//! The memory that idle connections hold, in every process and in the kernel, each page once.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::results::{BYTES_HELD, Figures};
use super::rpc;
use super::testbed::{Role, Testbed};
use super::wait::sleep_until;
use super::worker::{Load, Pace, now};

/// The service frees a pool's pages when it has been unused for two seconds, and looks now and then.
const SETTLING: Duration = Duration::from_millis(4500);

/// The figures are for one host: both ends of a connection within it, or the mean of two hosts' ends.
pub(super) fn measure(testbed: &mut Testbed<'_>, load: Load) -> Result<Figures> {
    let mut generators = rpc::start(testbed, Load { pace: Pace::Once, ..load })?;
    let before = bytes_held(testbed, |_| true)?;
    generators.open_connections(testbed)?;
    if testbed.process_ids().any(|(role, ..)| role == Role::Service) && !testbed.settings.tiny {
        sleep_until(now() + SETTLING)?;
    }
    let mut figures = bytes_held(testbed, |_| true)?;
    // Connections that had been dropped would hold nothing, so they must be shown to work.
    generators.load(testbed, Duration::ZERO)?;
    generators.finish(testbed)?;
    let hosts = if testbed.path.is_on_one_host() { 1.0 } else { 2.0 };
    for (name, bytes) in &mut figures {
        *bytes = (*bytes - before.get(name).unwrap_or(&0.0)) / hosts / load.connections as f64;
    }
    figures.insert(BYTES_HELD.into(), figures.values().sum());
    Ok(figures)
}

pub(super) fn bytes_held(testbed: &Testbed<'_>, counts: impl Fn(Role) -> bool) -> Result<Figures> {
    let mut figures = Figures::new();
    let mut memfds = BTreeMap::new();
    let mut add = |name: &str, bytes: u64| *figures.entry(name.into()).or_default() += bytes as f64;
    let sizes = KernelSizes::read();
    for (role, _, id) in testbed.process_ids().filter(|&(role, ..)| counts(role)) {
        let process = PathBuf::from(format!("/proc/{id}"));
        let private = if role == Role::Service { "service_bytes" } else { "program_bytes" };
        add(private, bytes_in(&process.join("smaps_rollup"), "Anonymous:")?);
        add("page_table_bytes", bytes_in(&process.join("status"), "VmPTE:")?);
        // A memfd's pages count whether or not any process has touched them through its mapping.
        for (link, target) in links(&process.join("fd")).chain(links(&process.join("map_files"))) {
            if target.starts_with("/memfd:") {
                memfds.extend(fs::metadata(&link).map(|file| (file.ino(), file.blocks() * 512)));
            } else if let Some(sizes) = &sizes {
                add("kernel_object_bytes", sizes.behind(&process, &link, &target));
            }
        }
    }
    add("shared_bytes", memfds.values().sum());
    Ok(figures)
}

pub(super) fn bytes_in(file: &Path, field: &str) -> Result<u64> {
    let text = fs::read_to_string(file)?;
    let kibibytes = |line: &str| line.strip_prefix(field)?.trim_end_matches("kB").trim().parse::<u64>().ok();
    Ok(text.lines().find_map(kibibytes).with_context(|| format!("{} has no {field}", file.display()))? << 10)
}

/// The links in a directory that can be read, with their targets.
fn links(directory: &Path) -> impl Iterator<Item = (PathBuf, String)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), fs::read_link(entry.path()).ok()?.to_str()?.to_owned())))
}

/// The sizes of kernel objects. They are multiplied by counts, since the kernel's own totals move with all else on the
/// machine.
struct KernelSizes {
    tcp_socket: u64,
    unix_socket: u64,
    epoll_item: u64,
}

impl KernelSizes {
    /// Only root may read them.
    fn read() -> Option<Self> {
        let size = |cache: &str| -> Option<u64> {
            fs::read_to_string(format!("/sys/kernel/slab/{cache}/slab_size")).ok()?.trim().parse().ok()
        };
        let file = size("sock_inode_cache")? + size("dentry")? + size("filp")?;
        Some(Self {
            tcp_socket: file + size("TCP")?,
            unix_socket: file + size("UNIX-STREAM")?,
            epoll_item: size("eventpoll_epi")? + size("eventpoll_pwq")? + size("ep_head")?,
        })
    }

    /// What one of a process's descriptors takes.
    fn behind(&self, process: &Path, link: &Path, target: &str) -> u64 {
        if target.starts_with("socket:") {
            let mut protocol = [0; 32];
            let _ = rustix::fs::getxattr(link, "system.sockprotoname", &mut protocol);
            if protocol.starts_with(b"TCP") { self.tcp_socket } else { self.unix_socket }
        } else if target == "anon_inode:[eventpoll]" {
            let items = fs::read_to_string(process.join("fdinfo").join(link.file_name().unwrap_or_default()));
            items.unwrap_or_default().matches("tfd:").count() as u64 * self.epoll_item
        } else {
            0
        }
    }
}
