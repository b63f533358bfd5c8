//! `tasio run --summary`.
//!
//! `tasio run` becomes the program, so a helper of its own adds up the processes' reports, and prints them as the
//! program ends. Where no helper can be started, the program's libraries do that. Their side is in `tasio-interpose`.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::process::Stdio;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{SendFlags, SocketAddrUnix, sockopt};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use tasio_control::ancillary;
use tasio_summary::{Collector, Remarks, Report, SummaryRequest, Topics, Totals};
use tasio_watch::printable;

use crate::arguments::SummarizeArgs;
use crate::{daemon, say};

/// Starts the helper if it can, and returns the value of the variable that the program needs.
pub(crate) fn start(topics: Topics) -> String {
    let request = |collector| SummaryRequest { program: getpid().as_raw_pid(), collector }.to_string();
    let helper = start_helper(topics);
    if let Ok(socket) = &helper {
        return request(Collector::Helper { socket });
    }
    let stderr = rustix::fs::fstat(io::stderr()).map_or([0; 2], |file| [file.st_dev, file.st_ino]);
    let path = format!("/dev/shm/tasio-summary-{:016x}", RandomState::new().hash_one(()));
    request(Collector::Program { topics, stderr, path: &path })
}

/// Returns the abstract name of the helper's socket.
fn start_helper(topics: Topics) -> io::Result<String> {
    daemon::check_permitted()?;
    // The helper needs such a descriptor to learn of the program's end.
    drop(pidfd_open(getpid(), PidfdFlags::empty())?);
    let socket = UnixDatagram::unbound()?;
    // The kernel picks a name of five hexadecimal digits.
    rustix::net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
    sockopt::set_socket_passcred(&socket, true)?;
    let address = SocketAddrUnix::try_from(rustix::net::getsockname(&socket)?)?;
    let flags =
        [("--no-tcp", topics.tcp), ("--no-zio", topics.zio)].into_iter().filter(|(_, is_used)| !is_used);
    daemon::spawn(|command| {
        command.args(["summarize", &getpid().as_raw_pid().to_string()]).args(flags.map(|(flag, _)| flag));
        command.stdin(OwnedFd::from(socket)).stderr(Stdio::inherit())
    })?;
    Ok(address.abstract_name().unwrap_or_default().escape_ascii().to_string())
}

/// The helper. Its standard input is the socket.
pub(crate) fn follow(arguments: &SummarizeArgs) -> io::Result<()> {
    let socket = io::stdin();
    let program = Pid::from_raw(arguments.pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let mut has_ended = program.is_none();
    let mut aggregate = Aggregate::default();
    let mut bytes = [0; 4096];
    loop {
        while let Ok((message, sender)) = ancillary::receive(socket.as_fd(), &mut bytes, drop) {
            let Some(report) = bytes.get(..message.bytes).and_then(Report::new) else { continue };
            aggregate.add(report);
            if report.pid() != u64::try_from(arguments.pid).ok() {
                continue;
            }
            // A descendant in another pid namespace may have the program's number there, and then waits too.
            let is_program = sender.and_then(|sender| sender.pid) == u32::try_from(arguments.pid).ok();
            if is_program {
                aggregate.print(arguments);
            }
            if let Some(address) = message.address {
                let _ = rustix::net::sendto(&socket, b"\n", SendFlags::DONTWAIT, &address);
            }
            if is_program {
                return Ok(());
            }
        }
        let Some(program) = program.as_ref().filter(|_| !has_ended) else { break };
        let mut awaited = [PollFd::new(program, PollFlags::IN), PollFd::new(&socket, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut awaited, None))?;
        has_ended = !awaited[0].revents().is_empty();
    }
    say("the program gave no figures: a signal ended it, or it ran without the libraries");
    if !aggregate.totals.is_empty() {
        aggregate.print(arguments);
    }
    Ok(())
}

/// The totals, and the first remark of each kind that any process made.
#[derive(Default)]
struct Aggregate {
    totals: Totals,
    tcp_off: Option<String>,
    zio_off: Option<String>,
    not_logged: Option<String>,
}

impl Aggregate {
    fn add(&mut self, report: Report<'_>) {
        let remarks = report.remarks();
        self.totals.add(report);
        self.tcp_off = self.tcp_off.take().or(remarks.tcp_off.map(printable));
        self.zio_off = self.zio_off.take().or(remarks.zio_off.map(printable));
        self.not_logged = self.not_logged.take().or(remarks.not_logged.map(printable));
    }

    fn print(&self, arguments: &SummarizeArgs) {
        let topics = Topics { tcp: !arguments.no_tcp, zio: !arguments.no_zio };
        let remarks = Remarks {
            tcp_off: self.tcp_off.as_deref(),
            zio_off: self.zio_off.as_deref(),
            not_logged: self.not_logged.as_deref(),
        };
        self.totals.describe(topics, remarks, &mut |line| say(line));
    }
}
