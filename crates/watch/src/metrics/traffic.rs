//! The series of what the programs have counted: in all, by process and by connection.

use std::cmp::Reverse;

use prometheus::{IntCounterVec, Result};
use tasio_queues::stats::Moved;

use super::MAX_SERIES;
use crate::snapshot::Snapshot;

/// Registers a family of counters, given its name, its help and its labels.
type Register<'a> = &'a dyn Fn(&str, &str, &[&str]) -> Result<IntCounterVec>;

fn busiest<T>(all: &[T], moved: impl Fn(&T) -> Moved) -> Vec<&T> {
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|it| Reverse(moved(it).messages()));
    all.truncate(MAX_SERIES);
    all
}

fn add_moved<const N: usize>(
    counter: Register<'_>,
    kind: &str,
    labels: [&str; N],
    series: impl Iterator<Item = ([String; N], Moved)>,
) -> Result<()> {
    let labels = [&labels[..], &["direction"]].concat();
    let messages = counter(&format!("{kind}_messages"), "Calls that moved bytes over TCP", &labels)?;
    let bytes = counter(&format!("{kind}_bytes"), "Bytes that those calls moved", &labels)?;
    for (values, moved) in series {
        let [received, sent] =
            ["received", "sent"].map(|direction| [&values[..], &[direction.into()]].concat());
        messages.with_label_values(&received).inc_by(moved.messages_received);
        messages.with_label_values(&sent).inc_by(moved.messages_sent);
        bytes.with_label_values(&received).inc_by(moved.bytes_received);
        bytes.with_label_values(&sent).inc_by(moved.bytes_sent);
    }
    Ok(())
}

pub(super) fn add(snapshot: &Snapshot, counter: Register<'_>) -> Result<()> {
    add_moved(counter, "program", [], [([], snapshot.moved())].into_iter())?;
    let connections = busiest(&snapshot.open_connections, |it| it.moved).into_iter().map(|it| {
        let [pid, name, local, remote, ..] = it.cells();
        ([pid, name, local, remote], it.moved)
    });
    add_moved(counter, "connection", ["pid", "process", "local", "remote"], connections)?;
    let processes = busiest(&snapshot.processes, |it| it.moved);
    add_moved(
        counter,
        "process",
        ["pid", "process"],
        processes.iter().map(|it| (it.owner.cells(), it.moved)),
    )?;
    let takeovers =
        counter("process_takeovers", "Times that a connection was taken over", &["pid", "process"])?;
    let labels = ["pid", "process", "reason"];
    let give_backs = counter("process_give_backs", "Times that one went back to the kernel", &labels)?;
    let fallbacks =
        counter("process_fallbacks", "Connections that closed without ever leaving the kernel", &labels)?;
    for process in processes {
        let [pid, name] = process.owner.cells();
        takeovers.with_label_values(&[&pid, &name]).inc_by(process.changes.takeovers);
        for (family, counts) in
            [(&give_backs, &process.changes.give_backs), (&fallbacks, &process.changes.fallbacks)]
        {
            counts
                .iter()
                .for_each(|(reason, &count)| family.with_label_values(&[&pid, &name, reason]).inc_by(count));
        }
    }
    Ok(())
}
