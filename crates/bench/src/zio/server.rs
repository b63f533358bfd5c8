//! A server under test: on the loopback interface, on a CPU of its own, with or without zIO.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tasio_rig::Namespace;
use tempfile::TempDir;

use crate::cpus::{CPUS, run_on};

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
            command.env("LD_PRELOAD", library).env("TASIO_REPORT", report);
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
    let text = std::fs::read_to_string(report)?;
    let lines = text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let zio =
        &lines.iter().rfind(|line| line["pid"] == pid).context("the server died without a report")?["zio"];
    if let Some(reason) = zio["off"].as_str() {
        bail!("zIO was off: {reason}");
    }
    let bytes = |key| zio[key].as_u64().with_context(|| format!("the report has no {key}"));
    let elided = bytes("elided_bytes")?;
    Ok(elided.saturating_sub(bytes("snapshot_bytes")?) as f64
        / (elided + bytes("copied_bytes")?).max(1) as f64)
}
