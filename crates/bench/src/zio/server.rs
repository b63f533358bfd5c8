//! A server under test: on the loopback interface, on a CPU of its own, with or without zIO.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use tasio_rig::Namespace;
use tempfile::TempDir;

use crate::cpus::{CPUS, run_on};

/// zIO's part of a process's report.
#[derive(Default, Deserialize)]
pub(super) struct ZioReport {
    elided_bytes: u64,
    copied_bytes: u64,
    snapshot_bytes: u64,
    off: Option<String>,
}

impl ZioReport {
    /// The share of the bytes in large copies that were skipped, less those that zIO copied for itself.
    pub(super) fn elided_share(&self) -> f64 {
        self.elided_bytes.saturating_sub(self.snapshot_bytes) as f64
            / (self.elided_bytes + self.copied_bytes).max(1) as f64
    }
}

#[derive(Deserialize)]
struct ReportLine {
    pid: u32,
    zio: ZioReport,
}

/// Moves to a network namespace of our own, where Reno can replace a default such as BBR, whose
/// pacing would be the bottleneck. Without the privilege, the host's loopback interface serves.
pub(super) fn isolate_network() -> Result<()> {
    let Some(namespace) = Namespace::new()? else {
        eprintln!("no permission to make a network namespace, so the host's congestion control applies");
        return Ok(());
    };
    Ok(namespace.enter()?)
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
        Ok(Rc::new(Self { port, directory: tempfile::tempdir_in("/dev/shm")? }))
    }
}

pub(super) struct ServerProcess {
    child: Child,
    port: u16,
    report: Option<PathBuf>,
    /// Keeps the directory while the server runs.
    _site: Rc<ServerHome>,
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
            command.env("LD_PRELOAD", library()?).env("TASIO_REPORT", report);
        }
        run_on(&CPUS[..CPUS.len().div_ceil(2)])?;
        let name = program.as_ref().display();
        let child = command.spawn().with_context(|| format!("cannot run {name} (is it installed?)"))?;
        let server = Self { child, port: home.port, report, _site: Rc::clone(home) };
        run_on(&CPUS[CPUS.len() / 2..])?;
        Ok(server)
    }

    /// Connects, waiting for the server to listen.
    pub(super) fn connect(&self) -> Result<TcpStream> {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            match TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)) {
                Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| stream)?),
                Err(error) if Instant::now() > deadline => bail!(error),
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// Asks the server to exit, and returns its report.
    pub(super) fn terminate(self) -> Result<ZioReport> {
        kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        self.wait()
    }

    /// Waits for the server to exit, and returns its report.
    pub(super) fn wait(mut self) -> Result<ZioReport> {
        self.child.wait()?;
        self.report.as_ref().map_or(Ok(ZioReport::default()), |path| read_report(path, self.child.id()))
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        // This fails only if the server has exited already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn library() -> Result<PathBuf> {
    let library = std::env::current_exe()?.with_file_name("libtasio_zio.so");
    ensure!(library.exists(), "{} is missing: run `cargo build --release`", library.display());
    Ok(library)
}

fn read_report(path: &Path, pid: u32) -> Result<ZioReport> {
    let text = std::fs::read_to_string(path)?;
    let lines = text.lines().map(serde_json::from_str).collect::<Result<Vec<ReportLine>, _>>()?;
    match lines.into_iter().rfind(|line| line.pid == pid).map(|line| line.zio) {
        None => bail!("the server died without a report"),
        Some(ZioReport { off: Some(reason), .. }) => bail!("zIO was off: {reason}"),
        Some(report) => Ok(report),
    }
}
