//! Measuring with stock programs: Redis, iperf3 and Icecast.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::cpu_time::CpuTime;
use super::results::{BIT_RATE, Figures, REQUEST_RATE};
use super::rpc::{EXCHANGES_TO_SPLICE, Generators};
use super::testbed::{Path, Role, Side, Testbed};
use super::worker::{Address, FILE_NAME, Interface, Job, Task, file_contents};

const MEBIBYTE: f64 = 1_048_576.0;

/// Keeps nginx from making its directories outside the testbed's folder.
pub(super) const NGINX_TEMP_PATHS: &str = "client_body_temp_path temp; proxy_temp_path temp; \
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;";

/// Returns a client's output, and the CPU time before and after it.
pub(super) fn run_client(
    testbed: &mut Testbed<'_>,
    command: &mut Command,
    expected: Duration,
) -> Result<(String, [CpuTime; 2])> {
    let before = CpuTime::so_far(testbed)?;
    let client = testbed.start(Side::Client, Role::Client, command)?;
    testbed.await_exit(client, expected)?;
    let after = CpuTime::so_far(testbed)?;
    Ok((testbed.reap_client()?, [before, after]))
}

/// The requests a second in the output of `redis-benchmark --csv`.
pub(super) fn redis_rate(output: &str) -> Result<f64> {
    let rate = output.lines().last().and_then(|line| line.split('"').nth(3)?.parse().ok());
    rate.with_context(|| format!("redis-benchmark said {output:?}"))
}

/// Starts Redis, and returns the flags with which a client reaches it.
pub(super) fn start_redis(testbed: &mut Testbed<'_>) -> Result<String> {
    let address = testbed.address(Side::Server)?;
    let (listen, connect) = match &address {
        Address::Tcp(to) => {
            (format!("--bind {} --port {}", to.ip(), to.port()), format!("-h {} -p {}", to.ip(), to.port()))
        }
        Address::Unix(path) => {
            let path = path.display();
            (format!("--port 0 --unixsocket {path} --unixsocketperm 666"), format!("-s {path}"))
        }
    };
    let mut server = testbed.program(Side::Server, "redis-server");
    server.args(["--save", "", "--protected-mode", "no"]).args(listen.split(' '));
    testbed.start_server(&mut server, &address)?;
    Ok(connect)
}

/// redis-benchmark runs for a count, not a time, so the count grows from `fewest` until it takes about `length`.
pub(super) fn grow_count(
    fewest: f64,
    length: Duration,
    mut run: impl FnMut(f64) -> Result<Figures>,
) -> Result<Figures> {
    let mut requests = fewest.max(500.0);
    let mut is_warm = false;
    loop {
        let figures = run(requests)?;
        let wanted = figures[REQUEST_RATE] * length.as_secs_f64();
        if is_warm && requests >= wanted / 2.0 {
            return Ok(figures);
        }
        // It times in milliseconds, so a very short run's rate may be infinite.
        requests = wanted.clamp(requests, requests * 100.0).ceil();
        is_warm = true;
    }
}

/// GETs of a key that is not set.
pub(super) fn redis(testbed: &mut Testbed<'_>, clients: usize, keep_alive: bool) -> Result<Figures> {
    let connect = start_redis(testbed)?;
    let length = testbed.settings.seconds * 2;
    let fewest_each = if testbed.path == Path::Spliced { 4 * EXCHANGES_TO_SPLICE } else { 4 };
    grow_count(f64::from(fewest_each) * clients as f64, length, |requests| {
        let flags = format!("{connect} --csv -t get -c {clients} -k {} -n {requests}", u8::from(keep_alive));
        let mut client = testbed.program(Side::Client, "redis-benchmark");
        let (output, [before, after]) = run_client(testbed, client.args(flags.split(' ')), length)?;
        let mut figures = after.per(before, requests, "request");
        figures.insert(REQUEST_RATE.into(), redis_rate(&output)?);
        Ok(figures)
    })
}

pub(super) fn iperf(testbed: &mut Testbed<'_>) -> Result<Figures> {
    let address = testbed.address(Side::Server)?;
    let (ip, port) = address.tcp().map(|to| (to.ip().to_string(), to.port().to_string()))?;
    let mut server = testbed.program(Side::Server, "iperf3");
    testbed.start_server(server.args(["-s", "-B", &ip, "-p", &port]), &address)?;
    // It takes whole seconds only.
    let seconds = (testbed.settings.seconds * 4).as_secs() + 1;
    let length =
        if testbed.settings.tiny { ["-n".into(), "64M".into()] } else { ["-t".into(), seconds.to_string()] };
    let mut client = testbed.program(Side::Client, "iperf3");
    client.args(["--json", "-c", &ip, "-p", &port]).args(length);
    let (output, [before, after]) = run_client(testbed, &mut client, Duration::from_secs(seconds))?;
    let output: Value = serde_json::from_str(&output)?;
    let sums = &output["end"]["sum_received"];
    let received = |name| sums[name].as_f64().with_context(|| format!("iperf3 said {}", output["error"]));
    let mut figures = after.per(before, received("bytes")? / MEBIBYTE, "mebibyte");
    figures.insert(BIT_RATE.into(), received("bits_per_second")? / 1e9);
    Ok(figures)
}

pub(super) fn icecast(testbed: &mut Testbed<'_>, listeners: usize) -> Result<Figures> {
    let address = testbed.address(Side::Server)?;
    fs::write(testbed.file(FILE_NAME), file_contents())?;
    fs::write(testbed.file("icecast.xml"), icecast_configuration(address.tcp()?, listeners))?;
    testbed.start_server(testbed.program(Side::Server, "icecast2").args(["-c", "icecast.xml"]), &address)?;
    let task = Task::Audience(listeners);
    let mut audience = Generators::start(testbed, &[&Job::client(Interface::Sockets, vec![address], task)])?;
    audience.open_connections(testbed)?;
    let length = testbed.settings.seconds * 4;
    let (tally, [before, after]) = audience.load(testbed, length)?;
    audience.finish(testbed)?;
    let mut figures = after.per(before, tally.received as f64 / MEBIBYTE, "mebibyte");
    figures.insert(BIT_RATE.into(), tally.received as f64 * 8e-9 / length.as_secs_f64());
    figures.insert("share_of_connections_served".into(), tally.served as f64 / listeners as f64);
    Ok(figures)
}

/// `source:source`, in Base64.
pub(crate) const ICECAST_SOURCE_LOGIN: &str = "c291cmNlOnNvdXJjZQ==";

pub(crate) fn icecast_configuration(address: SocketAddr, listeners: usize) -> String {
    // Icecast refuses to stay root.
    let owner = "<changeowner><user>nobody</user><group>nogroup</group></changeowner>";
    let owner = if rustix::process::geteuid().is_root() { owner } else { "" };
    let (ip, port) = (address.ip(), address.port());
    // A listener that has just finished may still be counted when it comes back.
    let clients = 4 * listeners;
    format!(
        "<icecast>
           <fileserve>1</fileserve>
           <limits><clients>{clients}</clients><queue-size>16000000</queue-size></limits>
           <authentication><source-password>source</source-password></authentication>
           <listen-socket><bind-address>{ip}</bind-address><port>{port}</port></listen-socket>
           <paths><webroot>.</webroot><adminroot>.</adminroot><logdir>.</logdir></paths>
           <logging><loglevel>1</loglevel><errorlog>-</errorlog><accesslog>-</accesslog></logging>
           <security>{owner}</security>
         </icecast>"
    )
}
