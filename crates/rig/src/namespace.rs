//! A network namespace, which lasts as long as this value or a process in it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// A host's network stack, with its loopback interface up and Reno for its congestion control.
#[derive(Clone)]
pub struct Namespace(Arc<File>);

impl Namespace {
    /// Gives `None` without the privilege.
    pub fn new() -> io::Result<Option<Self>> {
        let file = on_another_thread(|| {
            // SAFETY: only the network namespace is unshared, and the thread ends here.
            let unshared = unsafe { unshare_unsafe(UnshareFlags::NEWNET) };
            unshared.ok().map(|()| File::open("/proc/thread-self/ns/net")).transpose()
        })?;
        let Some(namespace) = file.map(Arc::new).map(Self) else { return Ok(None) };
        // Other algorithms pace, which makes even the loopback's deliveries depend on timers.
        namespace.set("ipv4/tcp_congestion_control", "reno")?;
        namespace.administer("ip link set lo up")?;
        Ok(Some(namespace))
    }

    /// Moves the calling thread in.
    pub fn enter(&self) -> io::Result<()> {
        Ok(move_into_link_name_space(self.0.as_fd(), None)?)
    }

    /// Makes a command start inside.
    pub fn confine(&self, command: &mut Command) {
        let namespace = self.clone();
        // SAFETY: the closure makes one system call and nothing else.
        unsafe { command.pre_exec(move || namespace.enter()) };
    }

    /// Changes one of this namespace's own settings, named by its path under `/proc/sys/net`.
    pub fn set(&self, setting: &str, value: &str) -> io::Result<()> {
        on_another_thread(|| self.enter().and_then(|()| fs::write(format!("/proc/sys/net/{setting}"), value)))
    }

    /// A name for it that `ip` takes.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Joins two namespaces by a veth pair. Each end is `eth0`, with one of the addresses in a /24.
    pub fn join(&self, peer: &Self, addresses: [&str; 2]) -> io::Result<()> {
        self.administer(&format!("ip link add eth0 type veth peer name eth0 netns {}", peer.path()))?;
        [self, peer].into_iter().zip(addresses).try_for_each(|(side, address)| {
            side.administer(&format!("ip address add {address}/24 dev eth0"))?;
            side.administer("ip link set eth0 up")
        })
    }

    /// Makes `eth0` send frames as a cable would carry them: cut to size, with their checksums.
    pub fn turn_off_offloads(&self) -> io::Result<()> {
        self.administer("ethtool -K eth0 tx off tso off gso off")?;
        self.administer("ip link set eth0 gso_max_segs 1")
    }

    /// How many connections the kernel has opened or been asked for. Those that a service opens are not among them.
    pub fn kernel_connections(&self) -> io::Result<u64> {
        self.tcp_counters("Opens")
    }

    /// How many TCP segments the kernel has sent.
    pub fn kernel_segments(&self) -> io::Result<u64> {
        self.tcp_counters("OutSegs")
    }

    /// The sum of TCP's counters whose names end so.
    fn tcp_counters(&self, ending: &str) -> io::Result<u64> {
        let read = || self.enter().and_then(|()| fs::read_to_string("/proc/thread-self/net/snmp"));
        let table = on_another_thread(read)?;
        let mut rows = table.lines().filter(|row| row.starts_with("Tcp:")).map(str::split_whitespace);
        let (names, counts) = rows.next().zip(rows.next()).ok_or(io::ErrorKind::InvalidData)?;
        let wanted = names.zip(counts).filter(|(name, _)| name.ends_with(ending));
        wanted.map(|(_, count)| count.parse::<u64>().map_err(io::Error::other)).sum()
    }

    fn administer(&self, line: &str) -> io::Result<()> {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap_or_default());
        self.confine(command.args(words));
        crate::run_tool(&mut command)
    }
}

/// A namespace belongs to a thread, and the caller's is to stay where it is.
pub fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        scope.spawn(work).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
