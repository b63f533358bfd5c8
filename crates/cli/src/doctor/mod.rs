//! `tasio doctor`: what this host allows, and what to do about the rest.

mod host;
mod network;
mod process;
mod program;

use std::ffi::{OsStr, c_int};
use std::fmt::Display;
use std::io::Write;
use std::path::Path;

use tasio_watch::printable;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Severity {
    Fine,
    /// Some part of tasio is not available, or needs care.
    Note,
    /// What has been set up does not work.
    Problem,
}

struct Finding {
    severity: Severity,
    text: String,
    remedy: Option<String>,
}

fn fine(text: impl Display) -> Finding {
    Finding { severity: Severity::Fine, text: text.to_string(), remedy: None }
}

fn note(text: impl Display, remedy: impl Display) -> Finding {
    Finding { severity: Severity::Note, text: text.to_string(), remedy: Some(remedy.to_string()) }
}

fn problem(text: impl Display, remedy: impl Display) -> Finding {
    Finding { severity: Severity::Problem, ..note(text, remedy) }
}

/// Prints the findings, and returns 1 if any is a problem.
pub(crate) fn examine(attach: Option<&Path>, pid: Option<i32>, program: Option<&OsStr>) -> c_int {
    let topics =
        pid.map(process::examine).or(program.map(program::examine)).unwrap_or_else(|| examine_host(attach));
    let mut out = std::io::stdout().lock();
    for (topic, Finding { severity, text, remedy }) in &topics {
        let word = match severity {
            Severity::Fine => "ok",
            Severity::Note => "note",
            Severity::Problem => "PROBLEM",
        };
        let _ = writeln!(out, "{word:<8}{topic:<13}{}", printable(text));
        if let Some(remedy) = remedy {
            let _ = writeln!(out, "{:21}remedy: {}", "", printable(remedy));
        }
    }
    topics.iter().any(|(_, finding)| finding.severity == Severity::Problem).into()
}

fn examine_host(attach: Option<&Path>) -> Vec<(&'static str, Finding)> {
    let (service, totals) = host::service();
    let (libraries, report) = host::libraries();
    let interface = totals["device"].as_str().and_then(|device| device.strip_prefix("xdp:"));
    let links = network::links(interface);
    let topics = [
        ("libraries", vec![libraries]),
        ("service", service),
        ("userfaultfd", Vec::from_iter(report.as_ref().map(host::userfaultfd))),
        ("XDP", network::xdp(interface, &totals["xdp"], links.as_deref())),
        ("XDP", Vec::from_iter(attach.filter(|_| interface.is_none()).map(network::attachment))),
        ("offloads", network::offloads(links.as_deref())),
        ("firewall", network::firewall()),
        ("limits", host::limits()),
        ("DPDK", host::dpdk()),
    ];
    let label = |(topic, findings): (_, Vec<_>)| findings.into_iter().map(move |found| (topic, found));
    topics.into_iter().flat_map(label).collect()
}
