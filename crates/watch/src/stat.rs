//! `tasio stat`.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufWriter, Write};

use ratatui::text::Span;
use serde_json::Value;
use tasio_queues::stats::Moved;
use tasio_service::Error;

use crate::Observer;
use crate::names::{ascii_json, printable};
use crate::snapshot::{ConnectionRow, ProcessEntry, Snapshot};

/// Prints what the service shows this user.
pub fn show(json: bool) -> Result<(), Error> {
    let snapshot = Observer::find()?.snapshot()?;
    let mut out = BufWriter::new(io::stdout().lock());
    let written = if json { write_json(&snapshot, &mut out) } else { write_text(&snapshot, &mut out) };
    written
        .and_then(|()| out.flush())
        .map_err(|error| Error::new("print the figures", error.kind(), "check where the output goes"))
}

fn write_json(snapshot: &Snapshot, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{}", ascii_json(&serde_json::to_string(snapshot)?))
}

fn write_text(snapshot: &Snapshot, out: &mut impl Write) -> io::Result<()> {
    snapshot.totals.iter().try_for_each(|(name, value)| write_figure(name, value, out))?;
    let mut held = HashMap::<_, u64>::new();
    for found in &snapshot.open_connections {
        *held.entry(found.owner.pid).or_default() += 1;
    }
    let processes = snapshot.processes.iter().map(|ProcessEntry { owner, moved, changes, .. }| {
        let counts = [owner.user.into(), *held.get(&owner.pid).unwrap_or(&0), changes.takeovers];
        [&owner.cells()[..], &counts.map(|count| count.to_string()), &cells_of(*moved)].concat()
    });
    let heads = [
        "PID",
        "PROCESS",
        "USER",
        "CONNECTIONS",
        "TAKEOVERS",
        "MSGS-IN",
        "BYTES-IN",
        "MSGS-OUT",
        "BYTES-OUT",
    ];
    write_table(heads, processes, out)?;
    let reasons = snapshot.processes.iter().flat_map(|ProcessEntry { owner, changes, .. }| {
        let reasons = BTreeSet::from_iter(changes.give_backs.keys().chain(changes.fallbacks.keys()));
        reasons.into_iter().map(|reason| {
            let counts = [&changes.give_backs, &changes.fallbacks]
                .map(|all| all.get(reason).unwrap_or(&0).to_string());
            [&owner.cells()[..], &[printable(reason)], &counts].concat()
        })
    });
    write_table(["PID", "PROCESS", "REASON", "GIVE-BACKS", "FALLBACKS"], reasons, out)?;
    let listeners = snapshot.listening.iter().map(|listener| {
        let [pid, name] = listener.owner.cells();
        let accelerated = if listener.accelerated { "yes" } else { "no" };
        [pid, name, listener.address.to_string(), accelerated.into(), listener.waiting.to_string()]
    });
    write_table(["PID", "PROCESS", "LISTENING", "ACCELERATED", "WAITING"], listeners, out)?;
    let row = |found: &ConnectionRow| {
        [&found.cells()[..], &found.counts().map(|count| count.to_string()), &cells_of(found.moved)].concat()
    };
    let heads = [
        "PID",
        "PROCESS",
        "LOCAL",
        "REMOTE",
        "STATE",
        "PATH",
        "RTT",
        "RETRANS",
        "UNREAD",
        "UNACKED",
        "MSGS-IN",
        "BYTES-IN",
        "MSGS-OUT",
        "BYTES-OUT",
    ];
    write_table(heads, snapshot.open_connections.iter().map(row), out)
}

fn cells_of(moved: Moved) -> [String; 4] {
    [moved.messages_received, moved.bytes_received, moved.messages_sent, moved.bytes_sent]
        .map(|count| count.to_string())
}

/// Prints each figure on a line, under its path in the JSON.
fn write_figure(name: &str, value: &Value, out: &mut impl Write) -> io::Result<()> {
    match value {
        Value::Object(fields) => {
            fields.iter().try_for_each(|(key, value)| write_figure(&format!("{name}.{key}"), value, out))
        }
        Value::Array(items) => items.iter().try_for_each(|item| write_figure(name, item, out)),
        Value::String(text) => writeln!(out, "{name:<34} {}", printable(text)),
        Value::Null => writeln!(out, "{name:<34} none"),
        figure => writeln!(out, "{name:<34} {figure}"),
    }
}

/// Prints nothing if there are no rows.
fn write_table<const N: usize>(
    heads: [&str; N],
    rows: impl Iterator<Item = impl Into<Vec<String>>>,
    out: &mut impl Write,
) -> io::Result<()> {
    let rows =
        Vec::<Vec<_>>::from_iter(std::iter::once(heads.map(String::from).into()).chain(rows.map(Into::into)));
    if rows.len() == 1 {
        return Ok(());
    }
    let width = |cell: &str| Span::raw(cell).width();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| width(&row[column])).fold(0, usize::max));
    writeln!(out)?;
    rows.iter().try_for_each(|row| {
        let padded =
            row.iter().zip(widths).map(|(cell, max)| format!("{cell}{:1$}", "", max + 2 - width(cell)));
        writeln!(out, "{}", String::from_iter(padded).trim_end())
    })
}
