//! The hosts of one measurement, and the processes on them. All of it ends when it is dropped.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tasio_control::discovery::SOCKET_VARIABLE;
use tasio_rig::{Namespace, Process};
use tempfile::TempDir;

use super::wait::{sleep_until, wait_for};
use super::worker::{Address, CONFIG_VARIABLE, Interface, Job, now};
use super::{Settings, isolation};
use crate::cpus::{CPUS, run_on};

/// By [`Side`].
const ADDRESSES: [&str; 2] = ["10.9.0.1", "10.9.0.2"];

/// On [`Path::Owned`], the address of the server's kernel.
const BESIDE_OWNED: &str = "10.9.0.3";

/// On [`Path::Containers`], the namespace that has the bridge and the service.
const OUTSIDE: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Path {
    /// One host, against the kernel's loopback and Unix sockets.
    Spliced,
    /// The same, through the fast path.
    Unspliced,
    /// TCP between two services on a link, against two kernels on a veth pair.
    Link,
    /// TCP between a service on AF_XDP and a Linux client, against two kernels on the same veth pair.
    Xdp,
    /// Like link, on DPDK's memif. It needs a tasio built with DPDK, so it is measured only if named.
    Memif,
    /// Like xdp, at an address that only the service has.
    #[value(skip)]
    Owned,
    /// One host, on which the server and the client are different unprivileged users.
    #[value(skip)]
    Users,
    /// The same two users, in two network namespaces on a bridge. The service is outside both.
    #[value(skip)]
    Containers,
}

impl Path {
    /// Whether the kernel opens the connections.
    pub(super) fn takes_over(self) -> bool {
        matches!(self, Self::Spliced | Self::Xdp | Self::Users | Self::Containers)
    }

    /// A container counts as a host.
    pub(super) fn is_on_one_host(self) -> bool {
        matches!(self, Self::Spliced | Self::Unspliced | Self::Users)
    }

    /// Whether programs run as a machine's services do: in sessions of their own, on any CPU, and with no report.
    fn is_deployed(self) -> bool {
        matches!(self, Self::Users | Self::Containers)
    }

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Spliced => "Spliced",
            Self::Unspliced => "Fast path, one host",
            Self::Link => "Two services",
            Self::Xdp => "Linux client",
            Self::Memif => "Two services, DPDK",
            Self::Owned => "Linux client, own address",
            Self::Users => "Two users",
            Self::Containers => "Two containers",
        }
    }
}

/// What carries the connections.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Stack {
    Kernel,
    Unix,
    Tasio,
}

impl Stack {
    pub(super) const ALL: [Self; 3] = [Self::Kernel, Self::Unix, Self::Tasio];

    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Kernel => "Kernel",
            Self::Unix => "Unix sockets",
            Self::Tasio => "tasio",
        }
    }
}

/// One side of a measurement. It has its own CPU, and on a path between hosts its own host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Server,
    Client,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Server,
    Client,
    Service,
}

/// Which connections on [`Path::Spliced`] must be taken over. The kernel opens them all.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TakeOver {
    /// All, under the policy `always`, since they are used too little for the default one.
    Forced,
    /// All, under the default policy.
    Earned,
    /// The same, but for one in each client that only controls the test.
    EarnedButForControl,
    /// None, since they may rightly end before the default policy acts.
    Optional,
}

/// Names a process of a testbed.
#[derive(Clone, Copy)]
pub(crate) struct ProcessId(usize);

pub(crate) struct Testbed<'a> {
    pub(super) settings: &'a Settings,
    pub(super) path: Path,
    pub(super) take_over: TakeOver,
    stack: Stack,
    /// Whether each side keeps to its own CPU, or all share the two.
    pinned: bool,
    members: Vec<(Role, Side, Process)>,
    /// By host. Without root there are none, and the machine's own loopback serves.
    namespaces: Vec<Namespace>,
    folder: TempDir,
    last_port: u16,
    /// Whether anything has gone through `tasio run`.
    preloaded: Cell<bool>,
}

impl<'a> Testbed<'a> {
    pub(crate) fn new(settings: &'a Settings, path: Path, stack: Stack, pinned: bool) -> Result<Self> {
        let mut testbed = Self::unwired(settings, path, stack, pinned)?;
        testbed.wire()?;
        Ok(testbed)
    }

    /// Hosts with nothing between them, and no service.
    pub(crate) fn unwired(settings: &'a Settings, path: Path, stack: Stack, pinned: bool) -> Result<Self> {
        let hosts = match path {
            Path::Containers => 0..OUTSIDE + 1,
            _ if path.is_on_one_host() => 0..1,
            _ => 0..2,
        };
        let namespaces: Vec<_> =
            hosts.filter_map(|_| Namespace::new().transpose()).collect::<Result<_, _>>()?;
        for namespace in &namespaces {
            // Otherwise the kernel's figures for many connections would be those of its search for a port.
            namespace.set("ipv4/ip_local_port_range", "10000 65535")?;
            namespace.set("ipv4/tcp_tw_reuse", "1")?;
        }
        // In memory, and open to a server that drops root.
        let mode = Permissions::from_mode(0o755);
        let folder =
            tempfile::Builder::new().prefix("tasio-bench-").permissions(mode).tempdir_in("/dev/shm")?;
        if path.is_deployed() {
            isolation::give_to_server(folder.path())?;
        }
        Ok(Self {
            settings,
            path,
            take_over: TakeOver::Earned,
            stack,
            pinned,
            members: Vec::new(),
            namespaces,
            folder,
            last_port: 7000,
            preloaded: Cell::new(false),
        })
    }

    fn wire(&mut self) -> Result<()> {
        match (self.path, self.stack, &self.namespaces[..]) {
            (Path::Spliced | Path::Users, Stack::Tasio, _) => self.serve(Side::Server, ""),
            (Path::Unspliced, Stack::Tasio, _) => self.serve(Side::Server, "--no-splice"),
            (Path::Spliced | Path::Unspliced | Path::Users, ..) => Ok(()),
            (Path::Containers, stack, [server, client, outside]) => {
                isolation::bridge(outside, [server, client], ADDRESSES)?;
                if stack == Stack::Tasio { self.serve(Side::Server, "") } else { Ok(()) }
            }
            (Path::Link, Stack::Tasio, [_, _]) => {
                [Side::Server, Side::Client].into_iter().try_for_each(|side| self.serve_on_link(side))
            }
            (Path::Memif, Stack::Tasio, [_, _]) => self.join_by_memif(),
            (Path::Xdp, Stack::Tasio, [server, client]) => {
                server.join(client, ADDRESSES)?;
                client.turn_off_offloads()?;
                self.serve(Side::Server, "--device xdp:eth0")
            }
            (Path::Owned, Stack::Tasio, [server, client]) => {
                server.join(client, [BESIDE_OWNED, ADDRESSES[Side::Client as usize]])?;
                client.turn_off_offloads()?;
                self.serve(
                    Side::Server,
                    &format!("--device xdp:eth0 --ip {}/24", ADDRESSES[Side::Server as usize]),
                )
            }
            (.., [server, client]) => Ok(server.join(client, ADDRESSES)?),
            _ => bail!("cannot make a network namespace (are there too many?)"),
        }
    }

    /// The device and the address of this side's end of the link.
    fn link(&self, side: Side) -> (String, String) {
        (format!("link:{}", self.file("cable").display()), format!("{}/24", ADDRESSES[side as usize]))
    }

    pub(crate) fn serve_on_link(&mut self, side: Side) -> Result<()> {
        let (device, ip) = self.link(side);
        self.serve(side, &format!("--device {device} --ip {ip}"))
    }

    fn join_by_memif(&mut self) -> Result<()> {
        for (side, role) in [(Side::Server, "server"), (Side::Client, "client")] {
            let socket = self.file("memif");
            let ip = ADDRESSES[side as usize];
            let device = format!("net_memif0,role={role},socket={},socket-abstract=no", socket.display());
            self.serve(side, &format!("--device dpdk:{device} --ip {ip}/24"))?;
        }
        self.wait_for("the memif", || Ok(self.process(ProcessId(0)).stderr().contains("is up").then_some(())))
    }

    fn serve(&mut self, side: Side, flags: &str) -> Result<()> {
        let mut command = self.command_on(self.service_for(self.host(side)), None, &self.settings.tasio);
        self.start(side, Role::Service, command.arg("serve").args(flags.split_whitespace()))?;
        let mut probe = self.command(side, &self.settings.tasio);
        probe.arg("stat");
        self.wait_for("the service", || Ok(probe.output()?.status.success().then_some(())))
    }

    fn host(&self, side: Side) -> usize {
        if self.path.is_on_one_host() { 0 } else { side as usize }
    }

    /// The host of the service that this host's programs use.
    fn service_for(&self, host: usize) -> usize {
        if self.path == Path::Containers { OUTSIDE } else { host }
    }

    pub(super) fn is_accelerated(&self, side: Side) -> bool {
        self.stack == Stack::Tasio && !matches!((self.path, side), (Path::Xdp | Path::Owned, Side::Client))
    }

    pub(super) fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Changes a setting of this side's network namespace.
    pub(super) fn set(&self, side: Side, setting: &str, value: &str) -> Result<()> {
        Ok(self.namespaces.get(self.host(side)).context("it needs root")?.set(setting, value)?)
    }

    /// A new address for a server on this side.
    pub(crate) fn address(&mut self, side: Side) -> Result<Address> {
        self.last_port += 1;
        Ok(match self.namespaces.len() {
            _ if self.stack == Stack::Unix => Address::Unix(self.file(&format!("{}.sock", self.last_port))),
            0 => Address::Tcp(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?),
            1 => Address::Tcp((Ipv4Addr::LOCALHOST, self.last_port).into()),
            _ => Address::Tcp(SocketAddr::new(ADDRESSES[side as usize].parse()?, self.last_port)),
        })
    }

    pub(crate) fn command(&self, side: Side, program: impl AsRef<OsStr>) -> Command {
        self.command_on(self.host(side), Some(side), program)
    }

    /// On a deployed path it runs as the user of the side `owner`, or as root if there is none.
    fn command_on(&self, host: usize, owner: Option<Side>, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).stdin(Stdio::piped());
        command.env_clear().env("PATH", tasio_rig::search_path());
        command.env(SOCKET_VARIABLE, self.file(&format!("tasio-{}.sock", self.service_for(host))));
        if let Some(namespace) = self.namespaces.get(host) {
            namespace.confine(&mut command);
        }
        if self.path.is_deployed() {
            isolation::detach(&mut command, owner);
        }
        command
    }

    /// A command whose program runs this side's end of the link in its own process.
    pub(crate) fn with_own_service(&self, side: Side, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(side, program);
        let (device, ip) = self.link(side);
        command.env(CONFIG_VARIABLE, format!("device = '{device}'\nip = ['{ip}']"));
        command
    }

    /// A command that goes through `tasio run` if this side is tasio's.
    pub(super) fn program(&self, side: Side, program: impl AsRef<OsStr>) -> Command {
        self.program_with(side, &[], program)
    }

    /// The same, with flags for `tasio run`.
    pub(super) fn program_with(&self, side: Side, flags: &[&str], program: impl AsRef<OsStr>) -> Command {
        if !self.is_accelerated(side) {
            return self.command(side, program);
        }
        self.preloaded.set(true);
        let mut command = self.command(side, &self.settings.tasio);
        command.arg("run").args(flags);
        if !self.path.is_deployed() {
            command.arg("--report").arg(self.file("report"));
        }
        if self.path.takes_over() && self.take_over == TakeOver::Forced {
            command.args(["--tcp-policy", "always"]);
        }
        command.arg("--").arg(program);
        command
    }

    pub(crate) fn start(&mut self, side: Side, role: Role, command: &mut Command) -> Result<ProcessId> {
        let cpus = [CPUS[0], CPUS[1 % CPUS.len()]];
        if !self.path.is_deployed() {
            run_on(if self.pinned { &cpus[side as usize..][..1] } else { &cpus })?;
        }
        let process = Process::start(command);
        run_on(&CPUS)?;
        self.members.push((role, side, process?));
        Ok(ProcessId(self.members.len() - 1))
    }

    /// Starts a server on the server's side, and waits until it listens.
    pub(crate) fn start_server(&mut self, command: &mut Command, address: &Address) -> Result<()> {
        let server = self.start(Side::Server, Role::Server, command)?;
        self.await_server(server, address)
    }

    pub(crate) fn start_worker(&mut self, side: Side, role: Role, job: &Job) -> Result<ProcessId> {
        let program = std::env::current_exe()?;
        let mut command = match job.interface {
            Interface::Sockets => self.program(side, program),
            Interface::Direct => self.command(side, program),
            Interface::InProcess => self.with_own_service(side, program),
        };
        self.start(side, role, command.arg("tcp-worker").arg(serde_json::to_string(job)?))
    }

    pub(super) fn process(&self, member: ProcessId) -> &Process {
        &self.members[member.0].2
    }

    pub(super) fn process_ids(&self) -> impl Iterator<Item = (Role, Side, u32)> {
        self.members.iter().map(|(role, side, process)| (*role, *side, process.id()))
    }

    /// Polls for something, and fails if any process has ended meanwhile.
    pub(super) fn wait_for<T>(&self, what: &str, mut ask: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        wait_for(what, Duration::ZERO, || self.check_running(|_| true).and_then(|()| ask()))
    }

    fn check_running(&self, matters: impl Fn(Role) -> bool) -> Result<()> {
        let ended = self.members.iter().filter(|(role, _, process)| matters(*role) && process.has_exited());
        let complaints = Vec::from_iter(ended.map(|(.., process)| exit_message(process)));
        ensure!(complaints.is_empty(), "{}", complaints.join("; "));
        Ok(())
    }

    /// Waits until a server listens and has gone to sleep. Until it waits for its listener, a service
    /// that carries connections leaves that listener's to the kernel.
    pub(crate) fn await_server(&self, server: ProcessId, address: &Address) -> Result<()> {
        let read = |name| fs::read_to_string(format!("/proc/{}/{name}", self.process(server).id()));
        let mut sightings = 0;
        self.wait_for("a server to listen", || {
            let listens = match address {
                Address::Unix(path) => path.exists(),
                Address::Tcp(address) => {
                    read("net/tcp")?.contains(&format!(":{:04X} 00000000:0000 0A", address.port()))
                }
            };
            sightings = if listens && read("status")?.contains("State:\tS") { sightings + 1 } else { 0 };
            sleep_until(now() + Duration::from_millis(3))?;
            Ok((sightings == 4).then_some(()))
        })
    }

    /// Waits for a client to exit. Its CPU time can be read until [`Self::reap_client`].
    pub(super) fn await_exit(&self, client: ProcessId, expected: Duration) -> Result<()> {
        wait_for("a client to finish", expected, || {
            self.check_running(|role| role != Role::Client)?;
            Ok(self.process(client).has_exited().then_some(()))
        })
    }

    /// Reaps the client that was started last, which must have succeeded, and returns its output.
    pub(super) fn reap_client(&mut self) -> Result<String> {
        let (.., mut process) = self.members.pop().context("no process is left")?;
        ensure!(process.end()?.success(), "{}", exit_message(&process));
        Ok(process.stdout())
    }

    /// How many TCP segments the kernel has sent, on all hosts together.
    pub(super) fn kernel_segments(&self) -> Result<u64> {
        self.namespaces.iter().map(|namespace| Ok(namespace.kernel_segments()?)).sum()
    }

    /// Fails if the kernel carried what was meant for tasio. It reads the reports, which a deployed path lacks.
    pub(crate) fn check_accelerated(&self) -> Result<()> {
        self.check_running(|_| true)?;
        // There the service leaves the kernel whatever that does better, and its choice is part of what is measured.
        if self.path == Path::Xdp {
            return Ok(());
        }
        let report = fs::read_to_string(self.file("report")).unwrap_or_default();
        let lines = report.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        let counts = |name| lines.iter().map(move |line| line["tcp"][name].as_u64().unwrap_or(0));
        let is_known =
            !self.preloaded.get() || counts("accelerated").chain(counts("kernel")).any(|count| count != 0);
        // Without a namespace the kernel's count includes other programs', and it includes spliced connections
        // anyway. Then only the clients' reports can be used.
        let is_spliced = self.path == Path::Spliced;
        let namespaces = if is_spliced { &[] } else { &self.namespaces[..] };
        ensure!(
            is_known || !namespaces.is_empty(),
            "the kernel carried every connection: no client ran with tasio's socket library"
        );
        let mut unwanted = 0;
        for (namespace, side) in namespaces.iter().zip([Side::Server, Side::Client]) {
            unwanted += if self.is_accelerated(side) { namespace.kernel_connections()? } else { 0 };
        }
        let allowed = match self.take_over {
            TakeOver::EarnedButForControl if is_spliced => 1,
            TakeOver::Optional if is_spliced => u64::MAX,
            _ => 0,
        };
        unwanted += counts("kernel").map(|count| count.saturating_sub(allowed)).sum::<u64>();
        // A take-over does not wait for the service, which a busy machine may keep from running.
        let remedy =
            if is_spliced && self.take_over != TakeOver::Forced { "; try more --seconds" } else { "" };
        ensure!(unwanted == 0, "the kernel carried connections that were meant for tasio{remedy} {report}");
        Ok(())
    }
}

fn exit_message(process: &Process) -> String {
    let words = process.stderr() + &process.stdout();
    format!("`{}` ended: {}", process.description(), Vec::from_iter(words.lines().take(4)).join(" / "))
}
