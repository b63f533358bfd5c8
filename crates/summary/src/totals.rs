//! The sums over a program's processes, and the lines that say them.

use std::fmt::{self, Display};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Report, Topics};

/// Why a connection was left to the kernel, by its name in the report.
const REASONS: [(&str, &str); 20] = [
    ("short_lived", "too little was exchanged for a splice to pay"),
    ("bypassed", "the program reads, writes or waits for the socket where tasio cannot see"),
    ("switched_off", "`tasio off` was in force"),
    ("other_release", "the service is of another release: restart it, or the program"),
    ("no_service", "no service answered"),
    ("no_accelerated_listener", "the server on this host is not under tasio, or took no part"),
    (
        "peer_on_kernel",
        "the client is not under tasio, took no part, or did not come through the service's device",
    ),
    ("other_user", "the other end is another user's, and this service is for one user alone"),
    ("given_back", "its other end gave it back, or its reader stalled, or it was handed to another process"),
    ("no_route", "the service has no device that leads there: see `tasio serve --device`"),
    ("backlog_full", "the listener's queue was full"),
    ("bound_address", "the socket was bound to a port or an interface"),
    ("socket_option", "the socket has an option that tasio cannot honour"),
    ("shared_socket", "another process holds the socket too"),
    ("other_namespace", "the service cannot look into the socket's network namespace"),
    ("io_uring", "the process has an io_uring, and only the service could have carried the connection"),
    ("sandbox", "the process has a seccomp filter"),
    ("memory_limit", "the process locks its memory, or limits its address space"),
    ("out_of_resources", "descriptors, memory or ports ran out, or the user is at a limit"),
    ("draining", "the service was stopping"),
];

/// The words for one of the reasons in a report.
pub fn explain(reason: &str) -> Option<&'static str> {
    REASONS.into_iter().find_map(|(name, words)| (name == reason).then_some(words))
}

#[derive(Default)]
#[repr(transparent)]
struct SaturatingSum(AtomicU64);

impl Clone for SaturatingSum {
    fn clone(&self) -> Self {
        Self(self.get().into())
    }
}

impl SaturatingSum {
    fn add(&self, count: Option<u64>) {
        let _ = self.0.fetch_update(Relaxed, Relaxed, |sum| Some(sum.saturating_add(count?)));
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The sums. They are atomic integers alone and start as zeros, so they can lie in memory that processes share.
#[derive(Clone, Default)]
#[repr(C)]
pub struct Totals {
    processes: SaturatingSum,
    accelerated: SaturatingSum,
    fallbacks: [SaturatingSum; REASONS.len()],
    elided: SaturatingSum,
    filled: SaturatingSum,
    copied: SaturatingSum,
    /// How many processes ran under `--persist`.
    persisting: SaturatingSum,
    logged: SaturatingSum,
    logged_in_place: SaturatingSum,
}

/// The parts of a report that are words. They are printed as they are.
#[derive(Clone, Copy, Default)]
pub struct Remarks<'a> {
    /// Why the socket library was off.
    pub tcp_off: Option<&'a str>,
    /// An option for which a connection was left to the kernel.
    pub refused_option: Option<&'a str>,
    /// Why zIO was off.
    pub zio_off: Option<&'a str>,
    /// Why some appends were not logged.
    pub not_logged: Option<&'a str>,
}

impl<'a> Report<'a> {
    /// What it says in words.
    pub fn remarks(self) -> Remarks<'a> {
        let (tcp, zio) = self.sections();
        Remarks {
            tcp_off: tcp.text("off"),
            refused_option: tcp.text("refused_option"),
            zio_off: zio.text("off"),
            not_logged: zio.text("not_logged"),
        }
    }
}

impl Totals {
    /// Adds one process's figures.
    pub fn add(&self, report: Report<'_>) {
        self.processes.add(Some(1));
        self.accelerated.add(report.number("accelerated"));
        for (sum, (name, _)) in self.fallbacks.iter().zip(REASONS) {
            sum.add(report.number(name));
        }
        self.elided.add(report.number("elided_bytes"));
        self.filled.add(report.number("filled_bytes"));
        self.copied.add(report.number("copied_bytes"));
        self.persisting.add(report.number("logged_bytes").and(Some(1)));
        self.logged.add(report.number("logged_bytes"));
        self.logged_in_place.add(report.number("logged_in_place_bytes"));
    }

    /// Whether no process has reported.
    pub fn is_empty(&self) -> bool {
        self.processes.get() == 0
    }

    /// Whether any process has had a connection.
    pub fn has_connections(&self) -> bool {
        self.fallbacks.iter().chain([&self.accelerated]).any(|sum| sum.get() != 0)
    }

    /// Gives `say` each line of the summary.
    pub fn describe(&self, topics: Topics, remarks: Remarks<'_>, say: &mut dyn FnMut(fmt::Arguments<'_>)) {
        if topics.tcp {
            self.describe_tcp(remarks.refused_option, say);
            if let Some(reason) = remarks.tcp_off {
                say(format_args!("the socket library was off: {reason}"));
            }
        }
        if topics.zio {
            self.describe_zio(remarks.zio_off, say);
        }
        if self.persisting.get() != 0 {
            let [logged, in_place] = [&self.logged, &self.logged_in_place].map(|sum| ByteSize(sum.get()));
            say(format_args!("{logged} of appends went through the log, {in_place} of it without a copy"));
        }
        if let Some(reason) = remarks.not_logged {
            say(format_args!("some appends were not logged: {reason}"));
        }
    }

    fn describe_tcp(&self, refused_option: Option<&str>, say: &mut dyn FnMut(fmt::Arguments<'_>)) {
        let accelerated = self.accelerated.get();
        let fallbacks = self.fallbacks.each_ref().map(SaturatingSum::get);
        let total = fallbacks.into_iter().fold(accelerated, u64::saturating_add);
        let connections = WithNoun(total, "connection", "connections");
        let processes = WithNoun(self.processes.get(), "process", "processes");
        say(format_args!("accelerated {accelerated} of {connections}, in {processes}"));
        for (count, (name, reason)) in fallbacks.into_iter().zip(REASONS).filter(|&(count, _)| count != 0) {
            match refused_option.filter(|_| name == "socket_option") {
                Some(option) => say(format_args!("{count} went through the kernel: {reason}: {option}")),
                None => say(format_args!("{count} went through the kernel: {reason}")),
            }
        }
    }

    fn describe_zio(&self, why_off: Option<&str>, say: &mut dyn FnMut(fmt::Arguments<'_>)) {
        match (self.elided.get(), self.copied.get(), why_off) {
            (0, _, Some(reason)) => say(format_args!("zIO was off: {reason}")),
            (0, 0, None) => say(format_args!("zIO saved nothing: there were no large copies")),
            (0, copied, None) => say(format_args!(
                "zIO saved nothing: skipping {} of large copies would not have paid",
                ByteSize(copied)
            )),
            (elided, copied, _) => say(format_args!(
                "zIO skipped {} of {} in large copies, and had to copy {} later",
                ByteSize(elided),
                ByteSize(elided.saturating_add(copied)),
                ByteSize(self.filled.get())
            )),
        }
    }
}

/// A number, with its noun in the singular and in the plural.
struct WithNoun(u64, &'static str, &'static str);

impl Display for WithNoun {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self(count, one, many) = self;
        write!(out, "{count} {}", if count == 1 { one } else { many })
    }
}

/// A number of bytes.
pub struct ByteSize(pub u64);

impl Display for ByteSize {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = [(40, "TiB"), (30, "GiB"), (20, "MiB")].into_iter().find(|(bits, _)| self.0 >> bits != 0);
        let (bits, name) = unit.unwrap_or((10, "KiB"));
        // Formatting a float would take much of a signal stack.
        let tenths = (u128::from(self.0) * 10 + (1 << (bits - 1))) >> bits;
        write!(out, "{}.{} {name}", tenths / 10, tenths % 10)
    }
}
