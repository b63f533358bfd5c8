//! Starting Redis, nginx and memcached, and reading what their load generators print.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tcp::programs::{NGINX_TEMP_PATHS, grow_count, redis_rate, run_client, start_redis};
use crate::tcp::results::{Figures, REQUEST_RATE};
use crate::tcp::rpc::EXCHANGES_TO_SPLICE;
use crate::tcp::testbed::{Side, Testbed};

pub(super) const SEGMENTS: &str = "kernel_segments_per_request";

/// A load generator that has finished.
pub(super) struct Finished {
    output: String,
    /// How many TCP segments the kernel sent meanwhile.
    segments: u64,
}

impl Finished {
    pub(super) fn run(testbed: &mut Testbed<'_>, client: &mut Command) -> Result<Self> {
        let before = testbed.kernel_segments()?;
        let (output, _) = run_client(testbed, client, testbed.settings.seconds)?;
        Ok(Self { output, segments: testbed.kernel_segments()? - before })
    }

    /// The number that follows the last `label` in the output.
    pub(super) fn number(&self, label: &str) -> Result<f64> {
        let rest = self.output.rsplit_once(label).map(|(_, rest)| rest.trim_start());
        let number = rest.and_then(|rest| rest.split([' ', '/', '\n']).next()?.parse().ok());
        number.with_context(|| format!("no number follows {label:?} in {:?}", self.output))
    }

    pub(super) fn figures(&self, requests: f64, rate: f64) -> Result<Figures> {
        ensure!(requests > 0.0, "no request was answered; try more --seconds");
        Ok([(REQUEST_RATE.into(), rate), (SEGMENTS.into(), self.segments as f64 / requests)].into())
    }

    /// wrk and memcaslap exit with success even if their requests fail.
    fn check_free_of(&self, marks: &[&str]) -> Result<()> {
        let complaint = self.output.lines().find(|line| marks.iter().any(|mark| line.contains(mark)));
        ensure!(complaint.is_none(), "requests failed: {}", complaint.unwrap_or_default().trim());
        Ok(())
    }
}

/// wrk, memcaslap and pgbench take whole seconds only.
pub(super) fn whole_seconds(testbed: &Testbed<'_>) -> f64 {
    testbed.settings.seconds.as_secs_f64().ceil()
}

pub(super) fn redis(testbed: &mut Testbed<'_>, clients: u32, value_size: Option<usize>) -> Result<Figures> {
    let connect = start_redis(testbed)?;
    let length = testbed.settings.seconds;
    let mut run = |flags: String| {
        let mut client = testbed.program(Side::Client, "redis-benchmark");
        Finished::run(testbed, client.args(connect.split(' ')).args(flags.split(' ')))
    };
    if let Some(size) = value_size {
        run(format!("-t set -c 1 -n 1 -d {size}"))?;
    }
    grow_count(f64::from(4 * EXCHANGES_TO_SPLICE * clients), length, |requests| {
        let finished = run(format!("--csv -t get -c {clients} -n {requests}"))?;
        finished.figures(requests, redis_rate(&finished.output)?)
    })
}

pub(super) fn nginx(testbed: &mut Testbed<'_>, connections: u32, keep_alive: bool) -> Result<Figures> {
    let address = testbed.address(Side::Server)?;
    let place = address.tcp()?;
    let configuration = format!(
        "daemon off; worker_processes 2; pid nginx.pid; events {{}}
         http {{ access_log off; open_file_cache max=16; {NGINX_TEMP_PATHS} server {{ listen {place}; root .; }} }}"
    );
    fs::write(testbed.file("nginx.conf"), configuration)?;
    // This is about the size of nginx's own welcome page.
    fs::write(testbed.file("page.html"), [b'x'; 600])?;
    let mut server = testbed.program(Side::Server, "nginx");
    server.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(testbed.file(""));
    testbed.start_server(&mut server, &address)?;
    let flags = format!("-t 1 -c {connections} -d {} http://{place}/page.html", whole_seconds(testbed));
    let mut client = testbed.program(Side::Client, "wrk");
    if !keep_alive {
        client.args(["-H", "Connection: close"]);
    }
    let finished = Finished::run(testbed, client.args(flags.split(' ')))?;
    finished.check_free_of(&["Socket errors", "Non-2xx"])?;
    let rate = finished.number("Requests/sec:")?;
    finished.figures(rate * whole_seconds(testbed), rate)
}

pub(super) fn memcached(testbed: &mut Testbed<'_>, connections: u32) -> Result<Figures> {
    let address = testbed.address(Side::Server)?;
    let place = address.tcp()?;
    let flags = format!("-t 4 -l {} -p {}", place.ip(), place.port());
    testbed.start_server(testbed.program(Side::Server, "memcached").args(flags.split(' ')), &address)?;
    // Keys have 32 bytes and values 64, and one request in ten is a SET.
    let profile = ["key", "32 32 1", "value", "64 64 1", "cmd", "0 0.1", "1 0.9", ""];
    fs::write(testbed.file("memcaslap.cnf"), profile.join("\n"))?;
    let flags = format!("-s {place} -F memcaslap.cnf -T 4 -c {connections} -t {}s", whole_seconds(testbed));
    let finished = Finished::run(testbed, testbed.program(Side::Client, "memcaslap").args(flags.split(' ')))?;
    finished.check_free_of(&["ERROR"])?;
    finished.figures(finished.number("Ops:")?, finished.number("TPS:")?)
}

/// Each start counts as a request. The shell times the loop, so that its own start is left out.
pub(super) fn process_starts(testbed: &mut Testbed<'_>) -> Result<Figures> {
    const LOOP: &str = "began=${EPOCHREALTIME/./}
        while ((elapsed < $1)); do /bin/true || exit; ((starts++, elapsed = ${EPOCHREALTIME/./} - began)); done
        echo starts: $starts microseconds: $elapsed";
    let mut shell = testbed.program(Side::Client, "bash");
    shell.args(["-c", LOOP, "loop", &testbed.settings.seconds.as_micros().to_string()]);
    let finished = Finished::run(testbed, &mut shell)?;
    let starts = finished.number("starts:")?;
    finished.figures(starts, starts * 1e6 / finished.number("microseconds:")?)
}
