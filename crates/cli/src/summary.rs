//! `tasio run --summary`.
//!
//! `tasio run` becomes the program, so a helper of its own adds up the processes' reports, and prints
//! them as the program ends. The libraries' side is in `tasio-interpose`.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::process::Stdio;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::SocketAddrUnix;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde_json::Value;
use tasio_service::Error;
use tasio_watch::printable;

use crate::arguments::Summarize;
use crate::{autostart, say};

/// Why a connection was left to the kernel, by its name in the report.
const REASONS: [(&str, &str); 14] = [
    ("no_service", "no service answered"),
    ("no_accelerated_listener", "nothing under tasio listens there on this host"),
    ("peer_on_kernel", "the client is not under tasio, or did not come through the service's device"),
    ("no_route", "the service has no device that leads there: see `tasio serve --device`"),
    ("backlog_full", "the listener's queue was full"),
    ("bound_address", "the socket was bound to a port or an interface"),
    ("socket_option", "the socket has an option that tasio cannot honour"),
    ("shared_socket", "the process forked between socket and connect"),
    ("other_namespace", "the socket is in another network namespace than the service"),
    ("io_uring", "the process uses io_uring"),
    ("sandbox", "the process has a seccomp filter"),
    ("memory_limit", "the process locks its memory, or limits its address space"),
    ("out_of_resources", "descriptors, memory or ports ran out, or the user is at a limit"),
    ("draining", "the service was stopping"),
];

/// Starts the helper, and gives the value of `TASIO_SUMMARY`.
pub(crate) fn start(tcp: bool, zio: bool) -> Result<String, Error> {
    if std::process::id() == 1 {
        let cause = "as pid 1 the program would adopt the helper, and might wait for it";
        return Err(Error::new(
            "prepare the summary",
            cause,
            "use --report, or an init as in `docker run --init`",
        ));
    }
    let start = || -> io::Result<String> {
        let socket = UnixDatagram::unbound()?;
        // The kernel picks a name of five hexadecimal digits.
        rustix::net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        let address = SocketAddrUnix::try_from(rustix::net::getsockname(&socket)?)?;
        let (name, pid) = (address.abstract_name().unwrap_or_default().escape_ascii(), std::process::id());
        let flags = [("--no-tcp", tcp), ("--no-zio", zio)].into_iter().filter(|(_, is_used)| !is_used);
        autostart::spawn_detached(|command| {
            command.args(["summarize", &pid.to_string()]).args(flags.map(|(flag, _)| flag));
            command.stdin(OwnedFd::from(socket)).stderr(Stdio::inherit())
        })?;
        Ok(format!("{pid}:{name}"))
    };
    start().map_err(|error| {
        Error::new("prepare the summary", error, "check the limit on processes, or use --report")
    })
}

/// The helper. Its standard input is the socket.
pub(crate) fn follow(arguments: &Summarize) -> io::Result<()> {
    let socket = UnixDatagram::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let program = Pid::from_raw(arguments.pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let (mut sum, mut bytes, mut has_ended) = (Sum::default(), [0; 4096], program.is_none());
    loop {
        while let Ok((length, sender)) = socket.recv_from(&mut bytes) {
            let Ok(report) = serde_json::from_slice::<Value>(&bytes[..length]) else { continue };
            sum.add(&report);
            if report["pid"] == arguments.pid {
                sum.print(arguments);
                return socket.send_to_addr(b"\n", &sender).map(drop);
            }
        }
        let Some(program) = program.as_ref().filter(|_| !has_ended) else { break };
        let mut awaited = [PollFd::new(program, PollFlags::IN), PollFd::new(&socket, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut awaited, None))?;
        has_ended = !awaited[0].revents().is_empty();
    }
    say("the program gave no figures: a signal ended it, or it ran without the libraries");
    if sum.processes != 0 {
        sum.print(arguments);
    }
    Ok(())
}

#[derive(Default)]
struct Sum {
    processes: u64,
    accelerated: u64,
    fallbacks: BTreeMap<&'static str, u64>,
    elided: u64,
    filled: u64,
    copied: u64,
    /// Why zIO was off, in some process.
    off: Option<String>,
    /// Under `--persist`, the bytes that were logged, and those of them that were in place.
    logged: Option<[u64; 2]>,
    not_logged: Option<String>,
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn size(bytes: u64) -> String {
    let unit = [(40, "TiB"), (30, "GiB"), (20, "MiB")].into_iter().find(|(bits, _)| bytes >> bits != 0);
    let (bits, name) = unit.unwrap_or((10, "KiB"));
    format!("{:.1} {name}", bytes as f64 / (1u64 << bits) as f64)
}

impl Sum {
    fn add(&mut self, report: &Value) {
        let add = |sum: &mut u64, count: &Value| *sum = sum.saturating_add(count.as_u64().unwrap_or(0));
        let (tcp, zio) = (&report["tcp"], &report["zio"]);
        self.processes += 1;
        add(&mut self.accelerated, &tcp["accelerated"]);
        for (name, reason) in REASONS {
            add(self.fallbacks.entry(reason).or_default(), &tcp["fallbacks"][name]);
        }
        add(&mut self.elided, &zio["elided_bytes"]);
        add(&mut self.filled, &zio["filled_bytes"]);
        add(&mut self.copied, &zio["copied_bytes"]);
        self.off = self.off.take().or(zio["off"].as_str().map(printable));
        if zio["logged_bytes"].is_u64() {
            let [logged, in_place] = self.logged.get_or_insert_default();
            add(logged, &zio["logged_bytes"]);
            add(in_place, &zio["logged_in_place_bytes"]);
        }
        self.not_logged = self.not_logged.take().or(zio["not_logged"].as_str().map(printable));
    }

    fn print(&self, arguments: &Summarize) {
        let processes = counted(self.processes, "process", "processes");
        if !arguments.no_tcp {
            let total =
                self.fallbacks.values().fold(self.accelerated, |total, &count| total.saturating_add(count));
            say(format!(
                "accelerated {} of {}, in {processes}",
                self.accelerated,
                counted(total, "connection", "connections")
            ));
            for (reason, count) in self.fallbacks.iter().filter(|(_, count)| **count != 0) {
                say(format!("{count} went through the kernel: {reason}"));
            }
        }
        if !arguments.no_zio {
            say(self.zio());
        }
        if let Some([logged, in_place]) = self.logged.map(|counts| counts.map(size)) {
            say(format!("{logged} of appends went through the log, {in_place} of it without a copy"));
        }
        self.not_logged.iter().for_each(|reason| say(format!("some appends were not logged: {reason}")));
    }

    fn zio(&self) -> String {
        match (self.elided, &self.off) {
            (0, Some(reason)) => format!("zIO was off: {reason}"),
            (0, None) if self.copied == 0 => "zIO saved nothing: there were no large copies".into(),
            (0, None) => format!(
                "zIO saved nothing: skipping {} of large copies would not have paid",
                size(self.copied)
            ),
            (elided, _) => format!(
                "zIO skipped {} of {} in large copies, and had to copy {} later",
                size(elided),
                size(elided.saturating_add(self.copied)),
                size(self.filled)
            ),
        }
    }
}
