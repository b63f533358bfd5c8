//! Asks a service for its figures and its connections.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tasio_control::discovery::{self, Credentials};
use tasio_control::{self as control, ReplyTimeout};
use tasio_queues::ABI_VERSION;
use tasio_queues::control::{Reply, Request};
use tasio_queues::stats::Moved;
use tasio_service::Error;

use crate::names::{is_proc_for_own_namespace, name_of, printable};
use crate::traffic::Changes;

/// Who has a socket.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ProcessRow {
    pub(crate) process: Option<String>,
    pub(crate) pid: Option<u32>,
    pub(crate) user: u32,
}

impl ProcessRow {
    /// Its pid and its name, for a table.
    pub(crate) fn cells(&self) -> [String; 2] {
        let pid = self.pid.map(|pid| pid.to_string());
        [pid, self.process.as_deref().map(printable)].map(|cell| cell.unwrap_or("-".into()))
    }
}

/// A process that is attached, and what it has counted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProcessEntry {
    /// The service's number for it.
    #[serde(default, skip_serializing)]
    pub(crate) client: u32,
    #[serde(flatten)]
    pub(crate) owner: ProcessRow,
    #[serde(flatten)]
    pub(crate) moved: Moved,
    #[serde(flatten)]
    pub(crate) changes: Changes,
    /// How many of its connections are accelerated now.
    #[serde(skip)]
    pub(crate) accelerated: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ListenerRow {
    #[serde(flatten)]
    pub(crate) owner: ProcessRow,
    pub(crate) address: SocketAddr,
    pub(crate) accelerated: bool,
    pub(crate) waiting: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ConnectionRow {
    #[serde(flatten)]
    pub(crate) owner: ProcessRow,
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    pub(crate) state: String,
    pub(crate) path: String,
    pub(crate) rtt_us: Option<u32>,
    pub(crate) retransmissions: u32,
    pub(crate) unread: u32,
    pub(crate) unacknowledged: u32,
    #[serde(flatten)]
    pub(crate) moved: Moved,
}

impl ConnectionRow {
    /// Its owner, addresses, state, path and round-trip time, for a table.
    pub(crate) fn cells(&self) -> [String; 7] {
        let [pid, name] = self.owner.cells();
        let [local, remote] = [self.local, self.remote].map(|address| address.to_string());
        [pid, name, local, remote, printable(&self.state), printable(&self.path), self.rtt()]
    }

    /// The figures that follow its [cells](Self::cells).
    pub(crate) fn counts(&self) -> [u32; 3] {
        [self.retransmissions, self.unread, self.unacknowledged]
    }

    /// Its round-trip time, in at most six characters.
    fn rtt(&self) -> String {
        match self.rtt_us {
            None => "-".into(),
            Some(micros @ ..1000) => format!("{micros}us"),
            Some(micros @ ..99_950) => format!("{:.1}ms", f64::from(micros) / 1e3),
            Some(micros @ ..1_000_000) => format!("{}ms", micros / 1000),
            Some(micros) => format!("{:.1}s", f64::from(micros) / 1e6),
        }
    }
}

/// All that a service shows one user. The connections are listed over a moment, not at an instant.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    #[serde(flatten)]
    pub(crate) totals: Map<String, Value>,
    pub(crate) processes: Vec<ProcessEntry>,
    pub(crate) listening: Vec<ListenerRow>,
    #[serde(default)]
    pub(crate) open_connections: Vec<ConnectionRow>,
    /// Whether it is the view of root, or of the user who runs the service.
    #[serde(skip)]
    pub(crate) has_every_user: bool,
}

impl Snapshot {
    /// One of the totals, by its path, such as `tcp.bytes_sent`.
    pub(crate) fn total(&self, path: &str) -> &Value {
        let mut keys = path.split('.');
        let first = keys.next().and_then(|key| self.totals.get(key)).unwrap_or(&Value::Null);
        keys.fold(first, |value, key| &value[key])
    }

    pub(crate) fn count(&self, path: &str) -> u64 {
        self.total(path).as_u64().unwrap_or(0)
    }

    /// The service's.
    pub(crate) fn pid(&self) -> Option<u32> {
        self.total("pid").as_u64()?.try_into().ok()
    }

    /// What all programs have moved.
    pub(crate) fn moved(&self) -> Moved {
        Moved::deserialize(self.total("traffic")).unwrap_or_default()
    }

    /// The counts in one of the totals' objects.
    pub(crate) fn counts(&self, path: &str) -> impl Iterator<Item = (&str, u64)> {
        let fields = self.total(path).as_object().into_iter().flatten();
        fields.filter_map(|(name, count)| Some((name.as_str(), count.as_u64()?)))
    }

    /// The part of its time that each core is busy, if there are several.
    pub(crate) fn busy(&self) -> impl Iterator<Item = f64> {
        self.total("cores.busy").as_array().into_iter().flatten().filter_map(Value::as_f64)
    }

    fn name_processes(&mut self) {
        let mut names = HashMap::new();
        let listeners = self.listening.iter_mut().map(|listener| &mut listener.owner);
        let connections = self.open_connections.iter_mut().map(|connection| &mut connection.owner);
        for owner in
            self.processes.iter_mut().map(|process| &mut process.owner).chain(listeners).chain(connections)
        {
            owner.process =
                owner.pid.and_then(|pid| names.entry(pid).or_insert_with(|| name_of(pid)).clone());
        }
    }
}

/// A connection to a service's control socket.
pub struct Observer {
    pub(crate) socket: OwnedFd,
    /// The socket's path.
    pub path: PathBuf,
}

impl Observer {
    /// Finds the service that a program would use. It never starts one.
    pub fn find() -> Result<Self, Error> {
        Self::at(&discovery::candidates())
    }

    /// Connects to the first of these sockets at which a service listens.
    pub fn at(paths: &[PathBuf]) -> Result<Self, Error> {
        let mut cause = ErrorKind::NotFound;
        for path in paths {
            match discovery::connect(path) {
                Ok(socket) => return Ok(Self { socket, path: path.clone() }),
                Err(error) => cause = error.kind(),
            }
        }
        let places = Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(" or ");
        let remedy = "start one with `tasio serve`, or set TASIO_SOCKET";
        Err(Error::new(format!("reach a service at {places}"), cause, remedy))
    }

    pub(crate) fn failure(&self, cause: impl std::fmt::Display) -> Error {
        let remedy = "its log may say why; after an upgrade, restart it";
        Error::new(format!("hear from the service at {}", self.path.display()), cause, remedy)
    }

    /// The descriptor that a request is answered with, unless the service refuses it.
    pub(crate) fn request(&self, request: Request) -> io::Result<Option<OwnedFd>> {
        control::send(self.socket.as_fd(), &request, &[])?;
        let (reply, [granted, ..]) = control::await_reply(self.socket.as_fd(), ReplyTimeout::Long)?;
        Ok(granted.filter(|_| reply == Reply::Done))
    }

    /// Makes a request that only a command of the service's own release may.
    pub fn order(&self, request: Request) -> Result<Reply, Errno> {
        control::send(self.socket.as_fd(), &Request::Hello(ABI_VERSION), &[])?;
        control::send(self.socket.as_fd(), &request, &[])?;
        control::await_reply(self.socket.as_fd(), ReplyTimeout::Long).map(|(reply, _)| reply)
    }

    pub(crate) fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        let ask = || -> io::Result<T> {
            let mut file = File::from(self.request(request)?.ok_or(ErrorKind::ResourceBusy)?);
            file.rewind()?;
            Ok(serde_json::from_str(&io::read_to_string(file)?)?)
        };
        ask().map_err(|error| self.failure(error.kind()))
    }

    /// The totals of `tasio stat --json`.
    pub fn totals(&self) -> Result<Value, Error> {
        self.ask(Request::Stat)
    }

    /// Whether the service is in the caller's pid namespace, given the pid that it reports for itself. If not, the pids
    /// that it lists name other processes here.
    pub fn shares_pids(&self, service: &Value) -> bool {
        Credentials::of(self.socket.as_fd()).is_ok_and(|peer| peer.pid.is_some_and(|pid| *service == pid))
    }

    pub(crate) fn can_name(&self, snapshot: &Snapshot) -> bool {
        self.shares_pids(snapshot.total("pid")) && is_proc_for_own_namespace()
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot, Error> {
        self.gather(Some(0))
    }

    /// A snapshot without the connections.
    pub(crate) fn processes(&self) -> Result<Snapshot, Error> {
        self.gather(None)
    }

    fn gather(&self, mut next: Option<u32>) -> Result<Snapshot, Error> {
        let mut snapshot: Snapshot = self.ask(Request::Stat)?;
        while let Some(from) = next {
            let page: Vec<ConnectionRow>;
            (page, next) = self.ask(Request::Connections(from))?;
            snapshot.open_connections.extend(page);
        }
        self.add_traffic(&mut snapshot)?;
        if self.can_name(&snapshot) {
            snapshot.name_processes();
        }
        snapshot.processes.sort_by(|one, other| one.owner.cmp(&other.owner));
        snapshot.listening.sort_by_key(|found| (found.address.port(), found.address, found.owner.pid));
        snapshot.open_connections.sort_by_key(|found| (found.owner.pid, found.local, found.remote));
        Ok(snapshot)
    }
}

#[cfg(test)]
impl Snapshot {
    /// A service with this many connections, all of one process.
    pub(crate) fn sample(process: &str, connections: u16) -> Self {
        let owner = ProcessRow { process: Some(process.into()), pid: Some(4_194_303), user: 0 };
        let connection = |index: u16| ConnectionRow {
            owner: owner.clone(),
            local: "192.168.100.200:65535".parse().unwrap(),
            remote: ([192, 168, 100, 201], 10_000 + index).into(),
            state: "established".into(),
            path: "loopback".into(),
            rtt_us: Some(12_345),
            retransmissions: u32::from(index == 77) * 1234,
            unread: 0,
            unacknowledged: 0,
            moved: Moved {
                messages_sent: index.into(),
                bytes_sent: 100 * u64::from(index),
                ..Moved::default()
            },
        };
        let totals = serde_json::json!({
            "pid": 1, "device": "xdp:eth0", "clients": 1, "tcp": {"bytes_sent": 1000}, "traffic": {"bytes_sent": 1000},
            "cores": {"threads": 2, "active": 1, "busy": [0.5, 0.0]}, "drops": {"denied": 3},
        });
        Self {
            totals: totals.as_object().unwrap().clone(),
            open_connections: (0..connections).map(connection).collect(),
            processes: vec![ProcessEntry {
                owner,
                changes: Changes { takeovers: 2, ..Changes::default() },
                ..ProcessEntry::default()
            }],
            listening: Vec::new(),
            has_every_user: true,
        }
    }
}
