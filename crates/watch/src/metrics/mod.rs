//! The Prometheus endpoint.

mod http;
mod traffic;

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};
use tasio_service::Error;

use crate::Observer;
use crate::names::printable;
use crate::snapshot::Snapshot;

/// Each is a name, the path of its total, and its help.
const GAUGES: [(&str, &str, &str); 7] = [
    ("clients", "clients", "Programs that are attached"),
    ("listeners", "listeners", "Listening sockets"),
    ("sockets", "sockets", "Ends of connections, spliced or not"),
    ("flows", "flows", "TCP connections on the fast path"),
    ("arenas", "arenas", "Arenas of shared memory"),
    ("threads", "cores.threads", "Fast-path threads"),
    ("active_threads", "cores.active", "Fast-path threads that the load needs"),
];
const COUNTERS: [(&str, &str, &str); 18] = [
    ("received_segments", "tcp.segments_received", "TCP segments received"),
    ("sent_segments", "tcp.segments_sent", "TCP segments sent"),
    ("received_bytes", "tcp.bytes_received", "TCP payload received"),
    ("sent_bytes", "tcp.bytes_sent", "TCP payload sent"),
    ("out_of_order_segments", "tcp.out_of_order", "Segments that came out of order"),
    ("retransmissions", "tcp.retransmissions", "Segments sent again"),
    ("timeouts", "tcp.timeouts", "Retransmission timeouts"),
    ("received_resets", "tcp.resets_received", "Connections that a peer reset"),
    ("sent_resets", "tcp.resets_sent", "Resets sent"),
    ("sent_syn_cookies", "tcp.syn_cookies_sent", "SYNs answered with a cookie"),
    ("accepted_syn_cookies", "tcp.syn_cookies_accepted", "Connections made from a cookie"),
    ("evictions", "evictions", "Clients cut off for breaking the protocol"),
    ("migrations", "cores.migrations", "Moves of queues between threads"),
    ("migrated_flows", "cores.migrated_flows", "Flows of those queues"),
    (
        "notifications",
        "cores.notifications",
        "Notices of a write or a read that came straight to a flow's thread",
    ),
    ("forwarded_notifications", "cores.forwarded_notifications", "Notices that went through a second thread"),
    (
        "forwarded_frames",
        "cores.forwarded_frames",
        "Frames of established flows that went through a second thread",
    ),
    ("requeued_flows", "cores.requeued_flows", "Flows that followed their frames to another queue"),
];

/// Each is the name of a total that is true or false and of its metric, and its help.
const FLAGS: [(&str, &str); 2] = [
    ("draining", "Whether the service is about to stop"),
    ("switched_off", "Whether `tasio off` is in force for every user"),
];

/// Each is the name of an object of totals and of its metric, the label for its keys, and its help.
const FAMILIES: [(&str, &str, &str); 7] = [
    (
        "connections",
        "kind",
        "Connections accepted, connected, spliced, taken over through the device, or denied",
    ),
    ("given_back", "cause", "Connections through the device that have gone back to the kernel"),
    ("not_taken_over", "reason", "Times that a connection was not taken over through the device"),
    ("frames", "event", "What the device has carried and lost"),
    ("drops", "reason", "Frames dropped"),
    ("fallbacks", "reason", "Connections left to the kernel"),
    ("limits_reached", "resource", "Times that a user was refused something"),
];

/// Any user can make processes and connections, so only this many of each get series of their own.
const MAX_SERIES: usize = 100;

/// Takes the address, for [`serve`].
pub fn bind(address: SocketAddr) -> Result<TcpListener, Error> {
    let remedy = "give `metrics` a free port, on an address of the kernel's";
    TcpListener::bind(address)
        .map_err(|error| Error::new(format!("serve metrics on {address}"), error.kind(), remedy))
}

/// Answers for the service at `socket`, for ever.
pub fn serve(listener: &TcpListener, socket: PathBuf) {
    http::serve(listener, || {
        let snapshot = Observer::at(std::slice::from_ref(&socket)).and_then(|service| service.snapshot());
        render(&snapshot.map_err(|error| error.to_string())?).map_err(|error| error.to_string())
    });
}

fn render(snapshot: &Snapshot) -> prometheus::Result<String> {
    let registry = Registry::new_custom(Some("tasio".into()), None)?;
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let family = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(family.clone())).map(|()| family)
    };
    let counter = |name: &str, help: &str, labels: &[&str]| {
        let family = IntCounterVec::new(Opts::new(format!("{name}_total"), help), labels)?;
        registry.register(Box::new(family.clone())).map(|()| family)
    };
    const NO_LABELS: &[&str] = &[];
    for (name, path, help) in GAUGES {
        gauge(name, help, NO_LABELS)?.with_label_values(NO_LABELS).set(snapshot.count(path) as f64);
    }
    for (name, path, help) in COUNTERS {
        counter(name, help, NO_LABELS)?.with_label_values(NO_LABELS).inc_by(snapshot.count(path));
    }
    for (name, label, help) in FAMILIES {
        let family = counter(name, help, &[label])?;
        for (key, count) in snapshot.counts(name) {
            family.with_label_values(&[key]).inc_by(count);
        }
    }
    for (name, help) in FLAGS {
        gauge(name, help, NO_LABELS)?
            .with_label_values(NO_LABELS)
            .set((*snapshot.total(name) == true).into());
    }
    let busy =
        gauge("thread_busy_ratio", "The part of its time that each of several threads works", &["thread"])?;
    for (thread, part) in snapshot.busy().enumerate() {
        busy.with_label_values(&[thread.to_string()]).set(part);
    }
    let open = gauge("open_connections", "Ends of connections, by program", &["process", "path"])?;
    for ((process, path), count) in by_program(snapshot) {
        open.with_label_values(&[printable(process).as_str(), path]).set(count.into());
    }
    traffic::add(snapshot, &counter)?;
    TextEncoder.encode_to_string(&registry.gather())
}

/// Counts connections by program name, since pids would make ever more series. Any user can invent names, so the rarest
/// share one series.
fn by_program(snapshot: &Snapshot) -> BTreeMap<(&str, &str), u32> {
    let mut counts = BTreeMap::<_, u32>::new();
    for found in &snapshot.open_connections {
        *counts.entry((found.owner.process.as_deref().unwrap_or("-"), found.path.as_str())).or_default() += 1;
    }
    let mut largest = Vec::from_iter(std::mem::take(&mut counts));
    largest.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    for (rank, ((process, path), count)) in largest.into_iter().enumerate() {
        *counts.entry((if rank < MAX_SERIES { process } else { "-" }, path)).or_default() += count;
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_become_series_and_a_name_cannot_make_one() {
        let text = render(&Snapshot::sample("a\"} 1\nevil{", 5)).unwrap();
        for line in [
            "tasio_sent_bytes_total 1000",
            r#"tasio_program_bytes_total{direction="sent"} 1000"#,
            r#"tasio_process_takeovers_total{pid="4194303",process="a\"} 1\\nevil{"} 2"#,
            r#"tasio_drops_total{reason="denied"} 3"#,
            r#"tasio_thread_busy_ratio{thread="0"} 0.5"#,
            r#"tasio_open_connections{path="loopback",process="a\"} 1\\nevil{"} 5"#,
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in:\n{text}");
        }
        assert!(text.lines().all(|line| line.starts_with("# ") || line.starts_with("tasio_")));
    }
}
