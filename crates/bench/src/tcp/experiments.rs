//! The experiments, and the points at which each is measured.

use clap::ValueEnum;

use super::results::{BIT_RATE, BYTES_HELD, CPU, RATE, Shown};
use super::testbed::{Path, Stack, TakeOver};
use super::worker::{ECHO, Load, Pace, Protocol};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Experiment {
    /// RPC echo, by active connections
    Connections,
    /// Short-lived connections, by requests on each
    ShortLived,
    /// Pipelined RPCs, by size in bytes
    Pipelined,
    /// A key-value store with Zipf keys
    KeyValue,
    /// A three-stage pipeline of tuples
    Tuples,
    /// Open-loop latency, by share of the kernel's peak load
    Latency,
    /// The memory of an idle connection, by what it has carried
    Memory,
    /// One active connection, by idle ones beside it
    Idle,
    /// Eight busy client processes on two CPUs, by connections in each
    Crowd,
    /// Icecast serving a file
    Icecast,
    /// Redis GET
    Redis,
    /// iperf3
    Iperf,
}

#[derive(Clone, Copy)]
pub(super) enum Work {
    Rpc(Load),
    /// Open-loop, at this share of the rate that the kernel reaches in a closed loop.
    Paced(Load, f64),
    Memory(Load),
    Icecast {
        listeners: usize,
    },
    Redis {
        clients: usize,
        keep_alive: bool,
    },
    Iperf,
}

impl Work {
    pub(super) fn take_over(self) -> TakeOver {
        match self {
            Self::Rpc(Load { pace: Pace::Reconnecting(_), .. }) => TakeOver::Optional,
            Self::Rpc(Load { direct: true, .. } | Load { idle: 1.., .. }) | Self::Memory(_) => {
                TakeOver::Forced
            }
            Self::Rpc(_) | Self::Paced(..) | Self::Icecast { .. } => TakeOver::Earned,
            Self::Redis { .. } | Self::Iperf => TakeOver::EarnedButForControl,
        }
    }
}

pub(super) struct Case {
    pub(super) path: Path,
    pub(super) label: String,
    pub(super) work: Work,
}

impl Case {
    pub(super) fn stacks(&self) -> Vec<Stack> {
        let has_unix = self.path.is_on_one_host() && !matches!(self.work, Work::Icecast { .. } | Work::Iperf);
        Stack::ALL.into_iter().filter(|&stack| stack != Stack::Unix || has_unix).collect()
    }

    /// How many rounds to run. Memory needs only one, since it is the same every time.
    pub(super) fn rounds(&self, usual: u8) -> u8 {
        if matches!(self.work, Work::Memory(_)) { 1 } else { usual }
    }
}

const TUPLES: Load = Load { protocol: Protocol::Tuples, depth: 256, ..ECHO };

fn sweep<T: Copy + ToString>(values: &[T], load: impl Fn(T) -> Load) -> Vec<(String, Work)> {
    values.iter().map(|&value| (value.to_string(), Work::Rpc(load(value)))).collect()
}

impl Experiment {
    /// The figures in its table and its plot. The JSON has more.
    pub(super) fn shown(self) -> &'static [Shown] {
        match self {
            Self::Connections => &[RATE, ("share_of_peak", "share of its peak"), CPU],
            Self::Latency => &[
                ("latency_p50_us", "median, µs"),
                ("latency_p99_us", "99th percentile, µs"),
                ("latency_p999_us", "99.9th percentile, µs"),
                CPU,
            ],
            Self::Memory => &[(BYTES_HELD, "bytes on a host")],
            Self::Idle => &[RATE, ("empty_epoll_wait_ns", "empty epoll_wait, ns"), CPU],
            Self::Icecast | Self::Iperf => &[(BIT_RATE, "Gbit/s"), ("cpu_us_per_mebibyte", "CPU µs/MiB")],
            _ => &[RATE, CPU],
        }
    }

    pub(super) fn cases(self, path: Path, tiny: bool) -> Vec<Case> {
        let mut works = self.works(path, if tiny { 24 } else { usize::MAX });
        works.retain(|_| self.runs_on(path));
        if tiny && works.len() > 2 {
            works.drain(1..works.len() - 1);
        }
        works.into_iter().map(|(label, work)| Case { path, label, work }).collect()
    }

    /// Whether the experiment is run on this path. Those that would only measure a Linux client's own limit leave that
    /// path out.
    fn runs_on(self, path: Path) -> bool {
        match path {
            Path::Spliced => self != Self::Icecast,
            Path::Unspliced => self == Self::Redis,
            Path::Link => true,
            Path::Owned | Path::Users | Path::Containers => false,
            Path::Memif => matches!(self, Self::Redis | Self::Iperf),
            Path::Xdp => {
                !matches!(self, Self::Memory | Self::Idle | Self::Crowd | Self::Icecast | Self::Iperf)
            }
        }
    }

    /// No case has more than about `most` connections.
    fn works(self, path: Path, most: usize) -> Vec<(String, Work)> {
        let echo = |connections: usize| Load { connections: connections.min(most), ..ECHO };
        let store = |connections| Load { protocol: Protocol::KeyValue, ..echo(connections) };
        match self {
            Self::Connections => {
                let counts = [16, 128, 1000, 16_000, 64_000];
                let counts = match path {
                    Path::Xdp => &counts[..3],
                    // The service keeps a descriptor for each splice.
                    Path::Spliced => &counts[..4],
                    _ => &counts,
                };
                sweep(counts, |count| Load { direct: true, ..echo(count) })
            }
            Self::ShortLived => {
                sweep(&[1, 4, 64], |requests| Load { pace: Pace::Reconnecting(requests), ..echo(128) })
            }
            Self::Pipelined => {
                let deep = Load { depth: 16, ..echo(100) };
                sweep(&[64, 512, 4096], |size| Load { protocol: Protocol::Echo(size), ..deep })
            }
            Self::KeyValue => vec![("1000 connections".into(), Work::Rpc(store(1000)))],
            Self::Tuples => vec![("256 in flight".into(), Work::Rpc(TUPLES))],
            Self::Latency => {
                let all = [
                    ("echo", echo(64), 50),
                    ("echo", echo(64), 15),
                    ("store", store(64), 50),
                    ("tuples", TUPLES, 50),
                ];
                let paced = |&(name, load, percent): &(_, _, u8)| {
                    (format!("{name}, {percent}%"), Work::Paced(load, f64::from(percent) / 100.0))
                };
                all[..if path == Path::Link { all.len() } else { 1 }].iter().map(paced).collect()
            }
            Self::Memory => {
                let bulk = Load { protocol: Protocol::Echo(32 << 10), opening: 32, depth: 16, ..echo(1024) };
                vec![
                    ("64 bytes".into(), Work::Memory(Load { opening: 2, ..echo(4096) })),
                    ("1 MiB".into(), Work::Memory(bulk)),
                ]
            }
            Self::Idle => {
                // They are all in one process, where a spliced connection takes more descriptors.
                let many = if path == Path::Spliced { 4000 } else { 16_000 };
                sweep(&[1, 1000, many], |idle: usize| Load { idle: idle.min(most), ..ECHO })
            }
            Self::Crowd => sweep(&[1, 32], |count| Load { crowd: Some(8), ..echo(count) }),
            Self::Icecast => vec![("100 listeners".into(), Work::Icecast { listeners: most.min(100) })],
            Self::Redis => {
                let get = |label: &str, clients, keep_alive| {
                    (label.into(), Work::Redis { clients: most.min(clients), keep_alive })
                };
                let one = get("1 client", 1, true);
                let some = get("50 clients", 50, true);
                let many = get("256 clients", 256, true);
                match path {
                    Path::Spliced => vec![one, some],
                    Path::Unspliced => vec![some],
                    Path::Link | Path::Memif => vec![one, many, get("a connection each", 50, false)],
                    Path::Xdp => vec![many],
                    Path::Owned | Path::Users | Path::Containers => Vec::new(),
                }
            }
            Self::Iperf => vec![("1 stream".into(), Work::Iperf)],
        }
    }
}
