//! PostgreSQL under pgbench's read-only load.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use tasio_rig::run_tool;

use super::installed::find;
use super::loads::{Finished, whole_seconds};
use crate::tcp::Settings;
use crate::tcp::cpu_time::used_by_machine;
use crate::tcp::results::Figures;
use crate::tcp::testbed::{Path, ProcessId, Role, Side, Stack, Testbed};
use crate::tcp::wait::wait_for;
use crate::tcp::worker::Address;

pub(super) const REQUESTS_PER_CPU_SECOND: &str = "requests_per_cpu_second";

/// A cluster with pgbench's tables, which has been shut down. Each round runs on a copy of it.
pub(super) struct Database<'a>(Testbed<'a>);

impl<'a> Database<'a> {
    pub(super) fn new(settings: &'a Settings) -> Result<Self> {
        let mut testbed = Testbed::new(settings, Path::Users, Stack::Unix, false)?;
        let mut initdb = testbed.command(Side::Server, find("initdb")?);
        run_tool(initdb.args(["--no-sync", "--username=postgres", "data"]))?;
        fs::write(testbed.file("data/pg_hba.conf"), "local all all trust\nhost all all samenet trust\n")?;
        let (server, mut pgbench) = start(&mut testbed)?;
        run_tool(pgbench.arg("--initialize"))?;
        let server = testbed.process(server);
        server.signal(Signal::INT)?;
        wait_for("PostgreSQL to stop", Duration::ZERO, || Ok(server.has_exited().then_some(())))?;
        Ok(Self(testbed))
    }

    pub(super) fn measure(
        &self,
        testbed: &mut Testbed<'_>,
        clients: u32,
        rate: Option<u32>,
    ) -> Result<Figures> {
        run_tool(testbed.command(Side::Server, "cp").arg("-a").arg(self.0.file("data")).arg("data"))?;
        let (_, mut pgbench) = start(testbed)?;
        pgbench
            .args(["--no-vacuum", "--select-only", "--protocol=prepared"])
            .arg(format!("--client={clients}"));
        pgbench.args(rate.map(|rate| format!("--rate={rate}")));
        if testbed.settings.tiny {
            pgbench.arg(format!("--transactions={}", 5 * testbed.settings.seconds.as_millis()));
        } else {
            pgbench.arg(format!("--time={}", whole_seconds(testbed)));
        }
        let before = used_by_machine()?;
        let finished = Finished::run(testbed, &mut pgbench)?;
        let cpu_seconds = used_by_machine()? - before;
        let requests = finished.number("actually processed:")?;
        let mut figures = finished.figures(requests, finished.number("tps =")?)?;
        if rate.is_some() {
            ensure!(cpu_seconds > 0.0, "the load took less CPU time than Linux counts; try more --seconds");
            figures.insert(REQUESTS_PER_CPU_SECOND.into(), requests / cpu_seconds);
        }
        Ok(figures)
    }
}

/// Starts a server on the testbed's `data`. Once that takes queries, it returns a pgbench command that reaches it.
fn start(testbed: &mut Testbed<'_>) -> Result<(ProcessId, Command)> {
    let (listen, host, port) = match testbed.address(Side::Server)? {
        Address::Tcp(to) => (to.ip().to_string(), PathBuf::from(to.ip().to_string()), to.port()),
        // PostgreSQL takes the socket's directory, and names the socket after the port.
        Address::Unix(_) => (String::new(), testbed.file(""), 5432),
    };
    let mut server = testbed.program(Side::Server, find("postgres")?);
    server.args(["-D", "data", "-h", &listen, "-p", &port.to_string(), "-k"]).arg(testbed.file(""));
    // By default its segments are in /dev/shm itself, where they would outlast a server that is killed.
    server.args(["-c", "dynamic_shared_memory_type=mmap"]);
    let server = testbed.start(Side::Server, Role::Server, &mut server)?;
    let status = || fs::read_to_string(testbed.file("data/postmaster.pid")).unwrap_or_default();
    testbed.wait_for("PostgreSQL to start", || Ok(status().contains("\nready").then_some(())))?;
    let mut pgbench = testbed.program(Side::Client, find("pgbench")?);
    // Unlike `-U`, the variable names the database too.
    pgbench.env("PGUSER", "postgres").args(["-p", &port.to_string(), "-h"]).arg(host);
    Ok((server, pgbench))
}
