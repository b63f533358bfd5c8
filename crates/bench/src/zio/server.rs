//! A server under test: on the loopback interface, on a CPU of its own, with or without zIO.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tasio_control::discovery::SOCKET_VARIABLE;
use tasio_rig::{Namespace, Process};
use tempfile::TempDir;

use crate::cpus::{CPUS, run_on};
use crate::tcp::cpu_time::used_by;

/// Moves to a network namespace of our own, where Reno can replace a default such as BBR, whose
/// pacing would be the bottleneck. Without the privilege, the host's loopback interface serves.
pub(super) fn isolate_network() -> Result<()> {
    let Some(namespace) = Namespace::new()? else {
        eprintln!("no permission to make a network namespace, so the host's congestion control applies");
        return Ok(());
    };
    Ok(namespace.enter()?)
}

/// It is set once the benchmark has started again under tasio.
const SPLICED: &str = "TASIO_BENCH_SPLICED";

pub(super) fn is_spliced() -> bool {
    std::env::var_os(SPLICED).is_some()
}

/// Starts a service, and runs the same command again with the socket library, which its servers then inherit.
pub(super) fn run_again_spliced() -> Result<()> {
    let program = std::env::current_exe()?;
    let directory = tempfile::tempdir()?;
    fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
    let tasio = || {
        let mut command = Command::new(program.with_file_name("tasio"));
        command.env(SOCKET_VARIABLE, directory.path().join("tasio.sock")).env(SPLICED, "1");
        command
    };
    let service = Process::start(tasio().arg("serve"))?;
    while !tasio().arg("stat").output()?.status.success() {
        ensure!(!service.has_exited(), "the service did not start: {}", service.stderr());
    }
    let status =
        tasio().args(["run", "--no-zio", "--"]).arg(&program).args(std::env::args_os().skip(1)).status()?;
    ensure!(status.success(), "the experiment failed");
    Ok(())
}

/// Where a server is to listen and keep its files.
pub(super) struct ServerHome {
    pub(super) port: u16,
    pub(super) directory: TempDir,
}

impl ServerHome {
    pub(super) fn new() -> Result<Rc<Self>> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        // In memory, so that the disk's speed is not what is measured.
        let directory = tempfile::tempdir_in("/dev/shm")?;
        // A server may drop root before it writes its report.
        fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
        Ok(Rc::new(Self { port, directory }))
    }
}

pub(super) struct ServerProcess {
    child: Child,
    report: Option<PathBuf>,
    home: Rc<ServerHome>,
}

impl ServerProcess {
    /// Starts `program` on the first half of the CPUs, and moves this thread to the rest.
    pub(super) fn start(
        home: &Rc<ServerHome>,
        program: impl AsRef<OsStr>,
        arguments: &[&str],
        zio: bool,
    ) -> Result<Self> {
        let mut command = Command::new(&program);
        command.args(arguments).current_dir(&home.directory).stdin(Stdio::null()).stdout(Stdio::null());
        let report = zio.then(|| home.directory.path().join("report"));
        if let Some(report) = &report {
            let library = std::env::current_exe()?.with_file_name("libtasio_zio.so");
            ensure!(library.exists(), "{} is missing: run `cargo build --release`", library.display());
            let inherited = std::env::var("LD_PRELOAD").unwrap_or_default();
            command
                .env("LD_PRELOAD", format!("{} {inherited}", library.display()))
                .env("TASIO_REPORT", report);
            fs::File::options()
                .create(true)
                .append(true)
                .open(report)?
                .set_permissions(Permissions::from_mode(0o666))?;
        }
        run_on(&CPUS[..CPUS.len().div_ceil(2)])?;
        let name = program.as_ref().display();
        let child = command.spawn().with_context(|| format!("cannot run {name} (is it installed?)"))?;
        let server = Self { child, report, home: Rc::clone(home) };
        run_on(&CPUS[CPUS.len() / 2..])?;
        Ok(server)
    }

    /// Connects, waiting for the server to listen.
    pub(super) fn connect(&self) -> Result<TcpStream> {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            match TcpStream::connect((Ipv4Addr::LOCALHOST, self.home.port)) {
                Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| stream)?),
                Err(error) if Instant::now() > deadline => bail!(error),
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// The seconds of CPU time that it has used.
    pub(super) fn cpu_time(&self) -> Result<f64> {
        Ok(used_by(self.child.id())?.as_secs_f64())
    }

    /// Asks the server to exit, and returns its [`elided_share`].
    pub(super) fn terminate(self) -> Result<f64> {
        kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        self.wait()
    }

    /// Waits for the server to exit, and returns its [`elided_share`].
    pub(super) fn wait(mut self) -> Result<f64> {
        self.child.wait()?;
        self.report.as_ref().map_or(Ok(0.0), |path| elided_share(path, self.child.id()))
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        // This fails only if the server has exited already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The share of the bytes in large copies that were skipped, less those that zIO copied for itself.
fn elided_share(report: &Path, pid: u32) -> Result<f64> {
    let text = fs::read_to_string(report)?;
    let lines = text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let line = lines.iter().rfind(|line| line["pid"] == pid).context("the server died without a report")?;
    ensure!(!is_spliced() || line["tcp"]["accelerated"] != 0, "the kernel carried every connection");
    let zio = &line["zio"];
    if let Some(reason) = zio["off"].as_str() {
        bail!("zIO was off: {reason}");
    }
    let bytes = |key| zio[key].as_u64().with_context(|| format!("the report has no {key}"));
    let elided = bytes("elided_bytes")?;
    Ok(elided.saturating_sub(bytes("snapshot_bytes")?) as f64
        / (elided + bytes("copied_bytes")?).max(1) as f64)
}
