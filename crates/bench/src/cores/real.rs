//! A real service on a link, with a program that reads all that it is sent. This process is its peer.

use std::io::Read;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tasio_control::discovery::SOCKET_VARIABLE;
use tasio_fastpath::FrameSink;
use tasio_nic::{Device, Link};
use tasio_rig::{Namespace, Process};
use tempfile::TempDir;

use super::SAMPLES;
use super::loads::{Load, Run};
use super::peer::{CONNECTIONS, Peer, SERVER};
use crate::cpus::{CPUS, run_on};
use crate::tcp::patience::{self, wait_for};

/// How long the peer and the reader rest when they have nothing to do. They share the CPUs under test.
const PEER_REST: Duration = Duration::from_micros(100);
const READER_REST: Duration = Duration::from_millis(10);

/// How far the peer may fall behind.
const MAX_OWED: Duration = Duration::from_millis(20);

/// The program on the service's host.
pub(super) fn read_for_ever() -> Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", SERVER.port()))?;
    let mut streams = listener.incoming().take(CONNECTIONS.into()).collect::<Result<Vec<_>, _>>()?;
    streams.iter().try_for_each(|stream| stream.set_nonblocking(true))?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        streams.iter_mut().for_each(|stream| _ = stream.read(&mut buffer));
        std::thread::sleep(READER_REST);
    }
}

struct Cable(Link);

impl FrameSink for Cable {
    fn next_frame(&mut self) -> Option<&mut [u8]> {
        self.0.next_frame()
    }

    fn commit(&mut self, len: usize) {
        self.0.commit(len);
    }
}

struct Host<'a> {
    tasio: &'a Path,
    namespace: Namespace,
    folder: TempDir,
}

impl Host<'_> {
    fn tasio(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.tasio);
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

pub(super) struct Rig<'a> {
    _processes: [Process; 2],
    host: Host<'a>,
    cable: Cable,
    peer: Peer,
}

impl<'a> Rig<'a> {
    /// Starts a service with these keys. All else keeps to the last CPU, which the service takes last.
    pub(super) fn new(tasio: &'a Path, keys: &str) -> Result<Self> {
        let namespace = Namespace::new()?.context("this needs root, to make a network namespace")?;
        let host = Host { tasio, namespace, folder: tempfile::tempdir_in("/dev/shm")? };
        let (cable, ip) = (host.folder.path().join("cable"), SERVER.ip());
        let config = format!("device = 'link:{}'\nip = '{ip}/24'\n{keys}", cable.display());
        std::fs::write(host.folder.path().join("tasio.toml"), config)?;
        run_on(&CPUS[CPUS.len() - 1..])?;
        let mut cable = Cable(Link::open(&cable)?);
        let service = Process::start(&mut host.tasio("serve --config tasio.toml"))?;
        let mut mac = None;
        let mac = wait_for("the service", Duration::ZERO, || {
            ensure!(!service.has_exited(), "{}", service.stderr());
            cable.0.handle_readable();
            // It announces its address as the cable comes up.
            cable.0.receive(&mut |frames| mac = frames[0][6..12].try_into().ok().map(tasio_wire::Mac));
            Ok(mac)
        })?;
        let reader = Process::start(
            host.tasio("run --").arg(std::env::current_exe()?).args(["cores", "--be", "reader"]),
        )?;
        wait_for("the reader", Duration::ZERO, || Ok((host.stat()?["listeners"] == 1).then_some(())))?;
        std::thread::sleep(READER_REST * 10);
        let mut rig = Self { _processes: [reader, service], host, cable, peer: Peer::new(mac) };
        wait_for("the connections", Duration::ZERO, || {
            rig.peer.call(&mut rig.cable);
            rig.drive(Duration::from_millis(50), |_| 10_000.0, &AtomicU64::default())?;
            Ok(rig.peer.is_connected().then_some(()))
        })?;
        Ok(rig)
    }

    /// Sends for `length` at the `rate` that each part of it calls for, and counts what was due.
    pub(super) fn drive(
        &mut self,
        length: Duration,
        rate: impl Fn(f64) -> f64,
        offered: &AtomicU64,
    ) -> Result<()> {
        drive(&mut self.peer, &mut self.cable, length, rate, offered)
    }

    fn received(&self) -> Result<f64> {
        self.host.stat()?["tcp"]["segments_received"].as_f64().context("no count of segments")
    }

    /// The segments a second that the service takes when it is sent all that it will.
    pub(super) fn capacity(&mut self, length: Duration) -> Result<f64> {
        self.drive(length / 2, |_| 1e9, &AtomicU64::default())?;
        let (before, began) = (self.received()?, Instant::now());
        self.drive(length, |_| 1e9, &AtomicU64::default())?;
        Ok((self.received()? - before) / began.elapsed().as_secs_f64())
    }

    pub(super) fn follow(mut self, load: Load, peak: f64, length: Duration) -> Result<Run> {
        let (offered, has_ended, mut run) = (AtomicU64::default(), AtomicBool::default(), Run::new(load));
        std::thread::sleep(length / 20);
        let (mut before, began) = ([0.0, self.received()?], Instant::now());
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
                run.note(
                    began.elapsed(),
                    [now[0] - before[0], now[1] - before[1]],
                    number("/cores/active")?.try_into()?,
                );
                (before, run.migrations) = (now, number("/cores/migrations")?);
            }
            sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        Ok(run)
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        let _ = run_on(&CPUS);
    }
}

fn drive(
    peer: &mut Peer,
    cable: &mut Cable,
    length: Duration,
    rate: impl Fn(f64) -> f64,
    offered: &AtomicU64,
) -> Result<()> {
    let (began, mut then, mut total) = (Instant::now(), Duration::ZERO, 0.0);
    while let Some(now) = Some(began.elapsed()).filter(|&now| now < length) {
        patience::check()?;
        let rate = rate(now.div_duration_f64(length));
        let due = rate * (now - std::mem::replace(&mut then, now)).as_secs_f64();
        total += due;
        #[expect(clippy::cast_possible_truncation, reason = "whole segments are counted")]
        offered.store(total as u64, Relaxed);
        peer.owe(due, rate * MAX_OWED.as_secs_f64());
        let heard = cable.0.receive(&mut |frames| frames.iter().for_each(|frame| peer.handle_frame(frame)));
        let has_more = peer.send(cable) && peer.is_behind();
        cable.0.flush();
        if heard == 0 && !has_more {
            std::thread::sleep(PEER_REST);
        }
    }
    Ok(())
}
