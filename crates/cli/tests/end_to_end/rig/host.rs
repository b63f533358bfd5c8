//! A host: a network namespace, a folder to work in, and perhaps a service.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::process::Uid;
use rustix::thread::set_thread_res_uid;
use serde_json::Value;
use tasio_rig::Namespace;
use tempfile::TempDir;

use super::{LIBRARIES, Launch, PYTHON, Process, eventually, skip, source, tasio};

/// Runs the rest of a command line as an ordinary user.
pub(crate) const NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

/// What carries the connections within one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stack {
    Kernel,
    /// Every connection is spliced as it opens, under the policy `always`.
    Spliced,
    /// The default policy, which splices a connection once it has been used enough.
    Auto,
    Unspliced,
}

pub(crate) struct Host {
    pub(crate) service: Option<Process>,
    /// Whether `program` goes through `tasio run`.
    accelerated: bool,
    /// The `TASIO_TCP_POLICY` of every command, or `None` for the default.
    pub(crate) tcp_policy: Option<&'static str>,
    /// Whether its service takes connections on the wire over from the kernel.
    pub(crate) shares_addresses: bool,
    namespace: Option<Namespace>,
    folder: TempDir,
}

impl Host {
    /// A folder alone, which needs no privilege, for tests that make no connection.
    pub(crate) fn without_network() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        Self {
            service: None,
            accelerated: false,
            tcp_policy: Some("always"),
            shares_addresses: false,
            namespace: None,
            folder,
        }
    }

    /// Gives `None`, for the test to be skipped, without the privilege.
    pub(crate) fn new() -> Option<Self> {
        let Some(namespace) = Namespace::new().unwrap() else {
            skip("this test needs root");
            return None;
        };
        Some(Self { namespace: Some(namespace), ..Self::without_network() })
    }

    pub(crate) fn on(stack: Stack) -> Option<Self> {
        let mut host = Self::new()?;
        match stack {
            Stack::Kernel => {}
            Stack::Spliced => host.serve(""),
            Stack::Auto => {
                host.tcp_policy = None;
                host.serve("");
            }
            Stack::Unspliced => host.serve("--no-splice"),
        }
        Some(host)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        self.namespace.as_ref().unwrap()
    }

    fn command(&self, program: PathBuf, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(&self.folder).stdin(Stdio::null());
        command.env_clear().env("TASIO_SOCKET", self.path("tasio.sock"));
        command.env("PATH", tasio_rig::search_path());
        command.envs(self.tcp_policy.map(|policy| ("TASIO_TCP_POLICY", policy)));
        if let Some(namespace) = &self.namespace {
            namespace.confine(&mut command);
        }
        command
    }

    /// A command line, split at spaces, that never runs under tasio.
    pub(crate) fn plain(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        self.command(program.into(), arguments)
    }

    pub(crate) fn tasio(&self, arguments: &str) -> Command {
        self.command(tasio(), arguments)
    }

    /// A command line that runs under tasio if this host has had a service.
    pub(crate) fn program(&self, line: &str) -> Command {
        if self.accelerated { self.tasio(&format!("run -- {line}")) } else { self.plain(line) }
    }

    pub(crate) fn serve(&mut self, flags: &str) {
        self.adopt_service(self.tasio(&format!("serve {flags}")).start());
    }

    /// Makes this the host's service, once it is ready.
    pub(crate) fn adopt_service(&mut self, service: Process) {
        eventually("the service is ready", || {
            assert!(!service.has_exited(), "the service did not start");
            self.has_service()
        });
        (self.service, self.accelerated) = (Some(service), true);
    }

    pub(crate) fn has_service(&self) -> bool {
        self.tasio("stat").start().finish().status.success()
    }

    pub(crate) fn stat(&self) -> Value {
        serde_json::from_str(&self.tasio("stat --json").succeed()).unwrap()
    }

    /// One of the service's counters, by its path, such as `/tcp/bytes_sent`.
    pub(crate) fn counter(&self, path: &str) -> u64 {
        self.stat().pointer(path).and_then(Value::as_u64).unwrap_or_else(|| panic!("no counter {path}"))
    }

    pub(crate) fn await_no_flows(&self) {
        eventually("the service has let go of every flow", || self.counter("/flows") == 0);
    }

    /// How many connections the kernel has opened or been asked for. Those that are spliced or taken over are
    /// among them, and those on the service's own addresses are not.
    pub(crate) fn kernel_connections(&self) -> u64 {
        self.namespace().kernel_connections().unwrap()
    }

    /// How many ends the kernel has opened, less one for each time that an end was taken from it.
    pub(crate) fn left_to_kernel(&self) -> i128 {
        let (opened, stat) = (self.kernel_connections(), self.stat());
        let count = |name: &str| i128::from(stat["connections"][name].as_u64().unwrap());
        i128::from(opened) - 2 * count("spliced") - count("taken_over")
    }

    #[track_caller]
    pub(crate) fn assert_all_carried(&self) {
        assert!(self.left_to_kernel() <= 0, "the kernel carried some: {}", self.stat());
    }

    /// How many TCP segments the kernel has sent.
    pub(crate) fn kernel_segments(&self) -> u64 {
        self.namespace().kernel_segments().unwrap()
    }

    /// How many bytes the kernel has sent over IPv4, headers included.
    pub(crate) fn kernel_bytes(&self) -> u64 {
        self.kernel_counter("IpExtOutOctets")
    }

    pub(crate) fn kernel_counter(&self, name: &str) -> u64 {
        let counters = self.plain(&format!("nstat --ignore --noupdate --zeros --json {name}")).succeed();
        serde_json::from_str::<Value>(&counters).unwrap()["kernel"][name].as_u64().unwrap()
    }

    /// Builds a C file under `tests/` into the folder, and gives the command that runs it.
    pub(crate) fn compile(&self, name: &str) -> String {
        self.build(name, "compiled", "")
    }

    /// The same, under another name and with more flags.
    pub(crate) fn build(&self, name: &str, output: &str, flags: &str) -> String {
        let mut command = self.plain(&format!("cc -O1 -Wall -Wextra -pthread -o {output}"));
        command.arg(source(name)).args(flags.split_whitespace()).succeed();
        format!("./{output}")
    }

    /// Runs a role of `programs/tenants.py` under tasio as this user, after [`Self::hand_to_nobody`].
    pub(crate) fn tenant(&self, user: u32, role: &str) -> Process {
        // The source's own folder may be private.
        if !self.path("tenants.py").exists() {
            self.plain("install -t .").arg(source("programs/tenants.py")).succeed();
        }
        self.tasio_as(user, &format!("run --no-zio -- {PYTHON} tenants.py {role}")).start()
    }

    /// The command as this user, after [`Self::hand_to_nobody`].
    pub(crate) fn tasio_as(&self, user: u32, arguments: &str) -> Command {
        self.plain(&format!("setpriv --reuid={user} --regid={user} --clear-groups ./tasio {arguments}"))
    }

    /// Starts a role of `programs/holder.py`, as another user if one is given, and waits until it is ready.
    pub(crate) fn holder(&self, user: Option<u32>, role: &str) -> Process {
        if !self.path("holder.py").exists() {
            self.plain("install -t .").arg(source("programs/holder.py")).succeed();
        }
        let line = format!("{PYTHON} holder.py {role}");
        let process =
            user.map_or(self.program(&line), |user| self.tasio_as(user, &format!("run -- {line}"))).start();
        match role.split(' ').next() {
            Some("serve") => process.await_line("listening"),
            Some("hold") => process.await_line("holding"),
            _ => {}
        }
        process
    }

    /// Runs `work` in a thread that is in this host's network, and is this user to the kernel.
    pub(crate) fn as_user<T: Send>(&self, user: u32, work: impl FnOnce() -> T + Send) -> T {
        let (namespace, user) = (self.namespace.as_ref().unwrap(), Uid::from_raw(user));
        let enter = || {
            namespace.enter().unwrap();
            set_thread_res_uid(user, user, user).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    /// Gives the folder to an ordinary user, with a copy of tasio, whose own home may be private.
    pub(crate) fn hand_to_nobody(&self) {
        let files = LIBRARIES.map(|name| tasio().with_file_name(name));
        self.plain("install -t .").arg(tasio()).args(files).succeed();
        std::os::unix::fs::chown(&self.folder, Some(65534), Some(65534)).unwrap();
    }
}
