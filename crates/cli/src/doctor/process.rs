//! Whether a running process has the libraries and a service, and how each of its connections stands.
//!
//! The library's table of statistics is read from the process's memory, so this works without a service too.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::PathBuf;

use procfs::ProcError;
use procfs::net::TcpState;
use procfs::process::{FDTarget, MMapPath, MemoryMap, Process};
use tasio_control::discovery::{self, SOCKET_VARIABLE};
use tasio_queues::stats::{Cause, ConnectionKey, Moved, Path, Stats, StatsReader, Status};
use tasio_summary::ByteSize;
use tasio_watch::Observer;

use super::{Finding, Severity, fine, note, problem};
use crate::libraries::{SOCKETS, ZIO};
use crate::preload_check::ElfProgram;

type Findings = Vec<(&'static str, Finding)>;

const RESTART: &str = "start it with `tasio run`, or run `tasio enable UNIT` and restart the unit";

pub(super) fn examine(pid: i32) -> Findings {
    Process::new(pid).and_then(|process| examine_process(&process)).unwrap_or_else(|error| {
        let cause = match error {
            ProcError::NotFound(_) => "there is no such process".into(),
            ProcError::PermissionDenied(_) => "only root may look into it".into(),
            other => other.to_string(),
        };
        vec![(
            "process",
            Finding { severity: Severity::Problem, text: format!("pid {pid}: {cause}"), remedy: None },
        )]
    })
}

fn examine_process(process: &Process) -> Result<Findings, ProcError> {
    let maps = process.maps()?.0;
    if maps.is_empty() {
        return Err(ProcError::Other("it has ended, or is a thread of the kernel's".into()));
    }
    let has = |library| {
        maps.iter().any(
            |map| matches!(&map.pathname, MMapPath::Path(path) if path.to_string_lossy().contains(library)),
        )
    };
    let program = ElfProgram::read(format!("/proc/{}/exe", process.pid).as_ref());
    if let Some(obstacle) = program.and_then(|program| program.obstacle) {
        return Ok(vec![(
            "program",
            problem(format!("it cannot gain: it {}", obstacle.explain()), obstacle.remedy()),
        )]);
    } else if !has(SOCKETS) {
        return Ok(vec![(
            "libraries",
            problem(format!("it does not have {SOCKETS}, so its TCP is the kernel's"), RESTART),
        )]);
    }
    let zio = if has(ZIO) { "and" } else { "but not" };
    let mut findings =
        vec![("libraries", fine(format!("it has {SOCKETS}, {zio} {ZIO}"))), ("service", service(process)?)];
    let table = read_table(&process.mem()?, &maps);
    findings.extend(connections(process, table)?.into_iter().map(|finding| ("connection", finding)));
    Ok(findings)
}

fn service(process: &Process) -> Result<Finding, ProcError> {
    // A program may have overwritten its environment, with its title for one.
    let named = process.environ()?.remove(std::ffi::OsStr::new(SOCKET_VARIABLE)).map(PathBuf::from);
    let paths = named.clone().into_iter().chain(discovery::candidates());
    let services = Vec::from_iter(paths.filter_map(|path| Observer::at(&[path]).ok()));
    for service in &services {
        let Ok(totals) = service.totals() else { continue };
        if totals["processes"].as_array().into_iter().flatten().any(|found| found["pid"] == process.pid) {
            let text = format!("it is attached to the one at {}", service.path.display());
            return Ok(if totals["switched_off"] == true {
                note(text + ", which is switched off", "`tasio on`")
            } else {
                fine(text)
            });
        }
    }
    Ok(match services.first().filter(|service| named.as_ref().is_none_or(|named| *named == service.path)) {
        Some(service) => {
            let text = format!("it is not attached to the one at {}", service.path.display());
            note(
                text,
                "it attaches once it has a busy connection, unless its sandbox hides that socket or forbids the library's calls",
            )
        }
        None => {
            let place = named.map_or(String::new(), |path| format!(" at {}", path.display()));
            problem(
                format!("none answers{place}"),
                "`systemctl start tasio`, or `tasio serve`; the process will find it",
            )
        }
    })
}

/// Each number that stands for a connection. It is empty if the process has no table of this release.
fn read_table(memory: &File, maps: &[MemoryMap]) -> BTreeMap<usize, (Status, Moved)> {
    let candidates = maps.iter().filter(|map| map.address.1 - map.address.0 == Stats::LEN as u64);
    let tables = candidates.filter_map(|map| StatsReader::new(memory, map.address.0));
    let rows = tables.flat_map(|table| table.rows(0, usize::MAX).unwrap_or_default());
    rows.filter_map(|row| Some((row.fd, row.connection?))).collect()
}

/// Connections that stand alike come together, and share one remedy.
fn connections(
    process: &Process,
    mut table: BTreeMap<usize, (Status, Moved)>,
) -> Result<Vec<Finding>, ProcError> {
    let all = process.tcp()?.into_iter().chain(process.tcp6().unwrap_or_default());
    let mut sockets =
        HashMap::<_, _>::from_iter(all.filter(|it| it.state != TcpState::Listen).map(|it| (it.inode, it)));
    let is_accelerated = |(_, (status, _)): &(_, &(Status, Moved))| status.path != Path::Kernel;
    let keys = table.iter().filter(is_accelerated).filter_map(|(&fd, (status, _))| Some((status.key?, fd)));
    let mut accelerated = HashMap::<_, _>::from_iter(keys);
    let unknown = unfollowed(process)?;
    let mut findings = Vec::new();
    for open in process.fd()?.flatten() {
        let FDTarget::Socket(inode) = open.target else { continue };
        let Some(socket) = sockets.remove(&inode) else { continue };
        let (local, remote) = (socket.local_address, socket.remote_address);
        // While a connection is accelerated, its socket is at another number than the program's.
        let fd = accelerated.remove(&ConnectionKey::of(local, remote)).or(open.fd.try_into().ok());
        let name = format!("{local} to {remote}");
        findings.push(match fd.and_then(|fd| table.remove(&fd)) {
            Some(found) => describe(&name, found),
            None => note(format!("{name} is the kernel's: {}", unknown.0), unknown.1),
        });
    }
    for (key, fd) in accelerated {
        let [local, remote] = key.ports();
        findings.extend(
            table.remove(&fd).map(|found| describe(&format!("port {local} to port {remote}"), found)),
        );
    }
    findings.sort_by(|one, other| (&one.remedy, &one.text).cmp(&(&other.remedy, &other.text)));
    for index in 1..findings.len() {
        if findings[index - 1].remedy == findings[index].remedy {
            findings[index - 1].remedy = None;
        }
    }
    findings.extend(findings.is_empty().then(|| fine("it has none over TCP just now; its children may")));
    Ok(findings)
}

/// The reason and the remedy for a connection that is not in the table.
fn unfollowed(process: &Process) -> Result<(&'static str, &'static str), ProcError> {
    let status = process.status()?;
    let limit = process.limits()?.max_address_space.soft_limit;
    let is_limited = matches!(limit, procfs::process::LimitValue::Value(..super::host::MIN_ADDRESS_SPACE));
    // After `mlockall`, at least all that is resident is locked.
    Ok(
        if is_limited || status.vmlck.zip(status.rssanon).is_some_and(|(locked, resident)| locked >= resident)
        {
            (tasio_summary::explain("memory_limit").unwrap_or_default(), remedy("memory_limit"))
        } else if status.seccomp.is_some_and(|mode| mode != 0) {
            (
                "the library does not follow it, probably because of the process's seccomp filter",
                remedy("sandbox"),
            )
        } else {
            let why = "it was opened where the library cannot see, or by a process without it, or the library is of another release";
            (why, "after an upgrade, restart the program")
        },
    )
}

fn describe(name: &str, (status, moved): (Status, Moved)) -> Finding {
    let name = format!("{name} ({} messages, {})", moved.messages(), ByteSize(moved.bytes()));
    match status.path {
        Path::Spliced => fine(format!("{name} is accelerated: it is spliced")),
        Path::TakenOver => fine(format!("{name} is accelerated: it is taken over through the device")),
        Path::Carried => fine(format!("{name} is accelerated: the service carries it")),
        Path::Kernel => {
            note(format!("{name} is the kernel's: {}", explain(status.cause)), remedy(status.cause.name()))
        }
    }
}

fn explain(cause: Cause) -> String {
    let words = tasio_summary::explain(cause.name()).unwrap_or(cause.name());
    cause.option().map_or(words.into(), |option| format!("{words}: {option}"))
}

fn remedy(reason: &str) -> &'static str {
    match reason {
        "short_lived" | "given_back" => "keep connections open and in use, as a pool does",
        "switched_off" => "`tasio on`",
        "bypassed" | "io_uring" => "have the program use libc's calls and epoll, if it has such a setting",
        "other_release" => "restart the service, and then the program",
        "no_service" | "draining" => "`systemctl restart tasio`, or `tasio serve`",
        "no_accelerated_listener" | "peer_on_kernel" => {
            "run the other end under tasio too, with the same service"
        }
        "other_user" => {
            "start root's service, which joins users: `systemctl start tasio`, or `sudo tasio serve`"
        }
        "no_route" => {
            "give the service a `device`, or put a peer on this host under tasio; `tasio stat` has `not_taken_over`"
        }
        "backlog_full" => "raise the listener's backlog",
        "out_of_resources" => {
            "raise LimitNOFILE, or the service's [limits]; `tasio stat` has `limits_reached`"
        }
        "bound_address" => "let the kernel choose the port and the interface",
        "socket_option" => "turn off the program's setting for that option",
        "shared_socket" => "close the socket in the processes that do not use it",
        "other_namespace" => "allow the process AF_NETLINK, in RestrictAddressFamilies=",
        "sandbox" => "turn off the program's own filter, or allow the calls that `tasio run` names under it",
        "memory_limit" => "lift the limit on its address space, or turn off its locking of memory",
        _ => "`tasio run --summary` may say more",
    }
}
