//! A real service on a link, with a program that reads all that it is sent. This process is its peer.

use std::io::Read;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tasio_control::discovery::SOCKET_VARIABLE;
use tasio_nic::{Link, Queue};
use tasio_rig::{Namespace, Process};
use tempfile::TempDir;

use super::SAMPLES;
use super::loads::{LoadShape, Trace};
use super::peer::{CONNECTIONS, LoadPeer, SERVER};
use crate::cpus::{CPUS, run_on};
use crate::tcp::wait::{self, wait_for};

/// How long the peer and the reader sleep when they have nothing to do. They share the CPUs under test.
const PEER_SLEEP: Duration = Duration::from_micros(100);
const READER_SLEEP: Duration = Duration::from_millis(10);

/// How far the peer may fall behind.
const MAX_OWED: Duration = Duration::from_millis(20);

/// The program on the service's host.
pub(crate) fn read_for_ever() -> Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", SERVER.port()))?;
    let mut streams = listener.incoming().take(CONNECTIONS.into()).collect::<Result<Vec<_>, _>>()?;
    streams.iter().try_for_each(|stream| stream.set_nonblocking(true))?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        for stream in &mut streams {
            let _ = stream.read(&mut buffer);
        }
        std::thread::sleep(READER_SLEEP);
    }
}

struct ServiceHost {
    namespace: Namespace,
    folder: TempDir,
}

impl ServiceHost {
    /// A host whose `tasio.toml` has these keys, and a link as its device.
    fn new(keys: &str) -> Result<Self> {
        let namespace = Namespace::new()?.context("this needs root, to make a network namespace")?;
        let host = Self { namespace, folder: tempfile::tempdir_in("/dev/shm")? };
        let config = format!("device = 'link:{}'\nip = '{}/24'\n{keys}", host.cable().display(), SERVER.ip());
        std::fs::write(host.folder.path().join("tasio.toml"), config)?;
        Ok(host)
    }

    fn cable(&self) -> PathBuf {
        self.folder.path().join("cable")
    }

    fn start_reader(&self) -> Result<Process> {
        let reader = Process::start(self.tasio("run --").arg(std::env::current_exe()?).arg("reader"))?;
        wait_for("the reader", Duration::ZERO, || Ok((self.stat()?["listeners"] == 1).then_some(())))?;
        Ok(reader)
    }

    fn received(&self) -> Result<f64> {
        self.stat()?["tcp"]["segments_received"].as_f64().context("no count of segments")
    }

    /// The segments a second that the service takes while `load` runs.
    fn rate_during(&self, load: impl FnOnce() -> Result<()>) -> Result<f64> {
        let before = self.received()?;
        let began = Instant::now();
        load()?;
        Ok((self.received()? - before) / began.elapsed().as_secs_f64())
    }

    fn tasio(&self, arguments: &str) -> Command {
        let mut command = Command::new(crate::tcp::usual_tasio());
        command.args(arguments.split(' ')).current_dir(&self.folder);
        command.env(SOCKET_VARIABLE, self.folder.path().join("tasio.sock"));
        self.namespace.confine(&mut command);
        command
    }

    fn stat(&self) -> Result<Value> {
        serde_json::from_slice(&self.tasio("stat --json").output()?.stdout)
            .context("the service does not answer")
    }
}

/// The segments a second that a service with these keys takes from a device with two queues that makes them itself.
pub(super) fn capacity_in_process(keys: &str, length: Duration) -> Result<f64> {
    let host = ServiceHost::new(keys)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["generating-service", "tasio.toml", "tasio.sock"]).current_dir(&host.folder);
    host.namespace.confine(&mut command);
    let service = Process::start(&mut command)?;
    wait_for("the service", Duration::ZERO, || {
        ensure!(!service.has_exited(), "{}", service.stderr());
        Ok(host.stat().ok())
    })?;
    let _reader = host.start_reader()?;
    wait_for("the connections", Duration::ZERO, || Ok((host.stat()?["flows"] == CONNECTIONS).then_some(())))?;
    std::thread::sleep(length / 2);
    host.rate_during(|| {
        std::thread::sleep(length);
        wait::check()
    })
}

pub(super) struct ServiceUnderTest {
    _processes: [Process; 2],
    host: ServiceHost,
    cable: Link,
    peer: LoadPeer,
}

impl ServiceUnderTest {
    /// Starts a service with these keys. All else keeps to the last CPU, which the service takes last.
    pub(super) fn new(keys: &str) -> Result<Self> {
        let host = ServiceHost::new(keys)?;
        run_on(&CPUS[CPUS.len() - 1..])?;
        let mut cable = Link::open(&host.cable())?;
        let service = Process::start(&mut host.tasio("serve --config tasio.toml"))?;
        let mut mac = None;
        let mac = wait_for("the service", Duration::ZERO, || {
            ensure!(!service.has_exited(), "{}", service.stderr());
            cable.handle_readable();
            // It announces its address as the cable comes up.
            cable.receive(&mut |frames| mac = frames[0][6..12].try_into().ok().map(tasio_wire::Mac));
            Ok(mac)
        })?;
        let reader = host.start_reader()?;
        std::thread::sleep(READER_SLEEP * 10);
        let mut rig = Self { _processes: [reader, service], host, cable, peer: LoadPeer::new(mac) };
        wait_for("the connections", Duration::ZERO, || {
            rig.peer.send_syns(&mut rig.cable);
            rig.send_at(10_000.0, Duration::from_millis(50))?;
            Ok(rig.peer.is_connected().then_some(()))
        })?;
        Ok(rig)
    }

    /// Sends `rate` segments a second for `length`.
    pub(super) fn send_at(&mut self, rate: f64, length: Duration) -> Result<()> {
        drive(&mut self.peer, &mut self.cable, length, |_| rate, &AtomicU64::default())
    }

    /// The segments a second that the service takes when it is sent all that it will.
    pub(super) fn capacity(&mut self, length: Duration) -> Result<f64> {
        self.send_at(1e9, length / 2)?;
        self.host
            .rate_during(|| drive(&mut self.peer, &mut self.cable, length, |_| 1e9, &AtomicU64::default()))
    }

    pub(super) fn follow(mut self, load: LoadShape, peak: f64, length: Duration) -> Result<Trace> {
        let offered = AtomicU64::default();
        let has_ended = AtomicBool::default();
        let mut run = Trace::new(load);
        std::thread::sleep(length / 20);
        let mut before = [0.0, self.host.received()?];
        let began = Instant::now();
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| {
                let outcome =
                    drive(&mut self.peer, &mut self.cable, length, |at| peak * load.level(at), &offered);
                has_ended.store(true, Relaxed);
                outcome
            });
            for sample in (1..=SAMPLES).take_while(|_| !has_ended.load(Relaxed)) {
                std::thread::sleep((length * sample / SAMPLES).saturating_sub(began.elapsed()));
                let stat = self.host.stat()?;
                let number =
                    |path| stat.pointer(path).and_then(Value::as_u64).context("a counter is missing");
                let now = [offered.load(Relaxed) as f64, number("/tcp/segments_received")? as f64];
                let cores = number("/cores/active")?.try_into()?;
                run.note(began.elapsed(), [now[0] - before[0], now[1] - before[1]], cores);
                before = now;
                run.migrations = number("/cores/migrations")?;
            }
            sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        Ok(run)
    }
}

impl Drop for ServiceUnderTest {
    fn drop(&mut self) {
        let _ = run_on(&CPUS);
    }
}

/// Sends for `length` at the `rate` that each fraction of it calls for, and counts in `offered` what was due.
fn drive(
    peer: &mut LoadPeer,
    cable: &mut Link,
    length: Duration,
    rate: impl Fn(f64) -> f64,
    offered: &AtomicU64,
) -> Result<()> {
    let began = Instant::now();
    let mut then = Duration::ZERO;
    let mut total = 0.0;
    while let Some(now) = Some(began.elapsed()).filter(|&now| now < length) {
        wait::check()?;
        let rate = rate(now.div_duration_f64(length));
        let due = rate * (now - std::mem::replace(&mut then, now)).as_secs_f64();
        total += due;
        #[expect(clippy::cast_possible_truncation, reason = "whole segments are counted")]
        offered.store(total as u64, Relaxed);
        peer.owe(due, rate * MAX_OWED.as_secs_f64());
        let received = cable.receive(&mut |frames| frames.iter().for_each(|frame| peer.handle_frame(frame)));
        let has_more = peer.send(cable) && peer.is_behind();
        cable.flush();
        if received == 0 && !has_more {
            std::thread::sleep(PEER_SLEEP);
        }
    }
    Ok(())
}
